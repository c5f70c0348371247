"""Our kernels as torch operators, with autograd, and the report of `torch.compile(backend="ck_mlir")`."""

from ck_mlir.torch.backend.reports import report
from ck_mlir.torch.functional import (
    batch_norm,
    conv2d,
    group_norm,
    layer_norm,
    linear,
    rms_norm,
    scaled_dot_product_attention,
)

__all__ = [
    "batch_norm",
    "conv2d",
    "group_norm",
    "layer_norm",
    "linear",
    "report",
    "rms_norm",
    "scaled_dot_product_attention",
]
