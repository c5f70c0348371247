"""From linalg to a module that iree-compile can finish. All that is known of an op is read from its IR."""

from ck_mlir.pipelines.selection import check_applied, lower, schedule_for
from ck_mlir.pipelines.tiled import Ranked, ranked
from ck_mlir.pipelines.tiled.graph.function import Unsupported

__all__ = ["Ranked", "Unsupported", "check_applied", "lower", "ranked", "schedule_for"]
