"""The arith and math ops that IREE cannot compile well for a GPU, in terms of those that it can."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import ml_dtypes
from iree.compiler.dialects import arith

from ck_mlir import mlir
from ck_mlir.dtypes import f32
from ck_mlir.pipelines.tiled.graph.expressions import apply, compared, is_op, widened
from ck_mlir.pipelines.tiled.graph.nodes import Apply, Constant, Node

# These have no short equivalent.
REFUSED = (
    "arith.convertf",
    "arith.flush_denormals",
    "arith.maximumnumf",
    "arith.minimumnumf",
    "arith.scaling_extf",
    "arith.scaling_truncf",
    "math.fpowi",
    "math.ipowi",
)
_EXACT = ("math.absf", "math.ceil", "math.copysign", "math.floor", "math.fma", "math.roundeven", "math.trunc")


def _magnitude_is(x: Node, predicate: arith.CmpFPredicate, limit: float) -> Node:
    return compared(predicate, apply("math.absf", x), Constant(x.type, limit))


def _is_finite(x: Node) -> Node:
    return _magnitude_is(x, arith.CmpFPredicate.OLT, math.inf)


def _is_normal(x: Node) -> Node:
    smallest = float(ml_dtypes.finfo(mlir.dtype_of(x.type).numpy).smallest_normal)
    return apply("arith.andi", _is_finite(x), _magnitude_is(x, arith.CmpFPredicate.OGE, smallest))


REWRITES: dict[str, Callable[..., Node]] = {
    "math.clampf": lambda x, low, high: apply("arith.maximumf", apply("arith.minimumf", x, high), low),
    "math.isnan": lambda x: compared(arith.CmpFPredicate.UNO, x, x),
    "math.isinf": lambda x: _magnitude_is(x, arith.CmpFPredicate.OEQ, math.inf),
    "math.isfinite": _is_finite,
    "math.isnormal": _is_normal,
}


def mended(node: Apply) -> Node:
    """The same op, in a form that avoids the known faults of LLVM and of the vendors' libraries."""
    if node.name == "arith.truncf" and str(node.type) == "f16":
        return replace(node, operands=tuple(map(_extended_by_bits, node.operands)))
    if node.name == "math.powf" and node.operands[1] == Constant(node.type, 2.0):  # a hundred instructions otherwise
        return apply("arith.mulf", node.operands[0], node.operands[0])
    return _in_f32(_with_a_run(node) if node.name == "math.atan2" else node)


def _with_a_run(angle: Apply) -> Apply:
    """MLIR folds the angle of two constant zeros to NaN. A run of 1 gives the angle that C does."""
    rise, run = angle.operands
    are_zero = [compared(arith.CmpFPredicate.OEQ, x, Constant(x.type, 0.0)) for x in (rise, run)]
    choices = apply("arith.andi", *are_zero), apply("math.copysign", Constant(run.type, 1.0), run), run
    return replace(angle, operands=(rise, Apply(run.type, "arith.select", operands=choices)))


def _extended_by_bits(node: Node) -> Node:
    """LLVM traces an f16's sign back through conversions, and aborts on a copysign if it arrives at a bf16."""
    if not (is_op(node, "arith.extf") and str(node.operands[0].type) == "bf16"):
        return node
    half = Apply(mlir.integer(16), "arith.bitcast", operands=node.operands)
    word = Apply(mlir.integer(32), "arith.extui", operands=(half,))
    return Apply(mlir.element(f32), "arith.bitcast", operands=(apply("arith.shli", word, Constant(word.type, 16)),))


def _in_f32(node: Apply) -> Node:
    """A function of 16-bit floats, computed in f32 and rounded once. The libraries' own versions are coarse."""
    if not (node.name.startswith("math.") and str(node.type) in ("f16", "bf16")) or node.name in _EXACT:
        return node
    wide = replace(node, type=mlir.element(f32), operands=tuple(widened(x, f32) for x in node.operands))
    return Apply(node.type, "arith.truncf", operands=(wide,))
