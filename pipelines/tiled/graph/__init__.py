"""linalg as one graph of loads, element-wise ops and reductions."""
