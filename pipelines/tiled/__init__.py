"""The `tiled` pipeline: our own lowering of linalg to per-thread kernels."""

from ck_mlir.pipelines.tiled.lowering import Source, default_schedule, lower, standalone_schedules

__all__ = ["Source", "default_schedule", "lower", "standalone_schedules"]
