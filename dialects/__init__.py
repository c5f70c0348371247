"""Each op as linalg on tensors. Nothing here knows a target."""

from ck_mlir.dialects.module import build

__all__ = ["build"]
