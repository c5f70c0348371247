"""Which kernels serve a function with run-time sizes: variants by what divides the sizes, classes by how large."""
