"""A product that feeds sums which no kernel can fuse with it, as two steps with a workspace between."""
