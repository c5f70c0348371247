"""The `iree` pipeline: IREE tiles each contraction by a spec, and everything else runs as plain loops."""

from ck_mlir.pipelines.iree.lowering import check_applied, lower

__all__ = ["check_applied", "lower"]
