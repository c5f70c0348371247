"""The `tiled` pipeline: our own lowering of linalg to per-thread kernels."""

from ck_mlir.pipelines.tiled.lowering import Ranked, lower, ranked

__all__ = ["Ranked", "lower", "ranked"]
