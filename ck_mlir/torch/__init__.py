"""`linear` and `conv2d` as torch operators, with autograd. They work under `torch.func` and `torch.compile`."""

from ck_mlir.torch.functional import conv2d, linear

__all__ = ["conv2d", "linear"]
