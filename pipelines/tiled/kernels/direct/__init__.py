"""Convolutions with too few channels in a group to feed a matrix instruction. Each thread sums its own products."""
