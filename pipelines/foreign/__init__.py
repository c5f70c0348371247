"""From linalg as other tools write it, to the form that the pipelines read."""

from ck_mlir.pipelines.foreign.adoption import Adopted, adopt

__all__ = ["Adopted", "adopt"]
