"""linalg on tensors, run in numpy. It gives every value that a right kernel may compute.

It shares no code with the pipelines, so that it can judge them.
"""

from ck_mlir.interpreter.bounds import Bounds
from ck_mlir.interpreter.elements import Leeway
from ck_mlir.interpreter.machine import interpret

__all__ = ["Bounds", "Leeway", "interpret"]
