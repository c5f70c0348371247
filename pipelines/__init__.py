"""From linalg to a module that iree-compile can finish. All that is known of an op is read from its IR."""

from ck_mlir.pipelines.foreign import adopt
from ck_mlir.pipelines.selection import check_applied, lower, schedule_for
from ck_mlir.pipelines.tiled import Ranked, ranked
from ck_mlir.pipelines.tiled.graph.function import Unsupported
from ck_mlir.pipelines.tiled.sizes.samples import rounded_up
from ck_mlir.pipelines.tiled.sizes.variants import are_aligned

__all__ = [
    "Ranked",
    "Unsupported",
    "adopt",
    "are_aligned",
    "check_applied",
    "lower",
    "ranked",
    "rounded_up",
    "schedule_for",
]
