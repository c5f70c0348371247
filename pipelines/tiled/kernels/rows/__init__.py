"""Reductions, norms, softmax, pooling, and any other function of element-wise ops and reductions."""
