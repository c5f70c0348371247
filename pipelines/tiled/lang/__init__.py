"""The language that kernels are written in: indices, layouts, tiles and memory."""
