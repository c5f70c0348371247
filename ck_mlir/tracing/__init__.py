"""The tracer: from a plain function of numpy's operations to a list of steps. Epilogues and fused ops share it."""

from ck_mlir.tracing.axes import as_axes, as_axis
from ck_mlir.tracing.dispatch import IMPLEMENTED
from ck_mlir.tracing.elementwise import primitive
from ck_mlir.tracing.products import matmul
from ck_mlir.tracing.reductions import first_position, flat_positions
from ck_mlir.tracing.slices import fixed_length, gather, windows
from ck_mlir.tracing.steps import PRIMITIVES, Function, Step
from ck_mlir.tracing.tape import Tape, as_whole
from ck_mlir.tracing.traced import ATTRIBUTES, Traced
from ck_mlir.tracing.tracer import apply_elementwise, guarded, trace

__all__ = [
    "ATTRIBUTES",
    "IMPLEMENTED",
    "PRIMITIVES",
    "Function",
    "Step",
    "Tape",
    "Traced",
    "apply_elementwise",
    "as_axes",
    "as_axis",
    "as_whole",
    "first_position",
    "fixed_length",
    "flat_positions",
    "gather",
    "guarded",
    "matmul",
    "primitive",
    "trace",
    "windows",
]
