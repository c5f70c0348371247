"""GEMMs and convolutions, with all that is fused to them."""
