"""The kernel families. None imports another."""
