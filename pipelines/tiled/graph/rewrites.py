"""The arith and math ops that IREE cannot compile for a GPU, in terms of those that it can."""

from __future__ import annotations

import math
from collections.abc import Callable

import ml_dtypes
from iree.compiler.dialects import arith

from ck_mlir import mlir
from ck_mlir.pipelines.tiled.graph.nodes import Apply, Constant, Node, compared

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


def _apply(name: str, *operands: Node) -> Node:
    return Apply(operands[0].type, name, operands=operands)


def _magnitude_is(x: Node, predicate: arith.CmpFPredicate, limit: float) -> Node:
    return compared(predicate, _apply("math.absf", x), Constant(x.type, limit))


def _is_finite(x: Node) -> Node:
    return _magnitude_is(x, arith.CmpFPredicate.OLT, math.inf)


def _is_normal(x: Node) -> Node:
    smallest = float(ml_dtypes.finfo(mlir.dtype_of(x.type).numpy).smallest_normal)
    return _apply("arith.andi", _is_finite(x), _magnitude_is(x, arith.CmpFPredicate.OGE, smallest))


REWRITES: dict[str, Callable[..., Node]] = {
    "math.clampf": lambda x, low, high: _apply("arith.maximumf", _apply("arith.minimumf", x, high), low),
    "math.isnan": lambda x: compared(arith.CmpFPredicate.UNO, x, x),
    "math.isinf": lambda x: _magnitude_is(x, arith.CmpFPredicate.OEQ, math.inf),
    "math.isfinite": _is_finite,
    "math.isnormal": _is_normal,
}
