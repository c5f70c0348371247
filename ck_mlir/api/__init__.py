"""Compiling ops into kernels, and calling them."""
