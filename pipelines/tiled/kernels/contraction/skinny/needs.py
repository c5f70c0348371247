"""What one step of the skinny loop takes of a lane, as far as that shows before it is compiled."""

from __future__ import annotations

import math
from typing import NamedTuple

from ck_mlir.pipelines.tiled.graph.expressions import is_op
from ck_mlir.pipelines.tiled.graph.gemm import GemmView, K, N
from ck_mlir.pipelines.tiled.graph.nodes import Load, Node, loads, walk
from ck_mlir.pipelines.tiled.kernels.contraction.skinny.shape import SkinnyShape
from ck_mlir.pipelines.tiled.lang.memory import WIDEST
from ck_mlir.pipelines.tiled.lang.view import access_of, shared_by

# What ptxas was seen to take: so many registers, and so many for each word of A, word of B, and sum.
_REGISTERS = 17, 1.15, 0.8, 2.0
_LEAST_RUN, _WHOLE_RUN = 4, 8  # positions in a load: of weights that are unpacked, and of 16-bit numbers
_MOST_PLAIN_ROWS = 16  # beyond that, only sparing an unpacked B its way through LDS pays


class Needs(NamedTuple):
    unpacking: float  # operations on single elements
    mmas: int
    loads: float
    a_bytes: float
    b_bytes: float
    registers: int
    are_usual: bool  # whether the operands are like those that the model was fitted to


def needs_of(problem: GemmView, shape: SkinnyShape) -> Needs:
    assert problem.operands
    (a, b), products, slices = problem.operands, len(problem.products), shape.depth // shape.slice_depth
    of_a, of_b = shape.a.register_count * slices, shape.b.register_count * slices * products
    a_bits, b_bits = of_a * _bits(a, K), of_b * _bits(b, K, N)
    a_run, along_k, along_n = _run(a, K, shape.k_run), _run(b, K, shape.k_run), _run(b, N, shape.n_run)
    b_loads = of_b / min(along_k * along_n, WIDEST * 8 / max(_bits(b, K, N), 1))
    held = a_bits / 32, max(b_bits / 32, b_loads), shape.sums.register_count * products
    are_matrices = problem.routing is not None or all(x.mask.is_always for x in loads(a, b))
    is_plain_usual = along_k >= _WHOLE_RUN and shape.rows <= _MOST_PLAIN_ROWS
    is_b_usual = max(along_k, along_n) >= _LEAST_RUN if _operations(b) else is_plain_usual
    return Needs(
        unpacking=of_a * _operations(a) + of_b * _operations(b),
        mmas=shape.rows * shape.columns * shape.depth * products // math.prod(shape.instruction.mma.shape),
        loads=of_a / a_run + b_loads,
        a_bytes=a_bits / 8,
        b_bytes=b_bits / 8,
        registers=round(_REGISTERS[0] + sum(x * y for x, y in zip(_REGISTERS[1:], held, strict=True))),
        are_usual=are_matrices and isinstance(a, Load) and a_run >= _WHOLE_RUN and is_b_usual,
    )


def _bits(operand: Node, *axes: str) -> float:
    """That are loaded for each element."""
    return sum(x.type.width / math.prod(shared_by(x, axis) for axis in axes) for x in loads(operand))


def _operations(operand: Node) -> int:
    """Those that each element needs for itself."""
    return sum(shared_by(x, K, 2) == 1 for x in walk([operand]) if x.operands and not is_op(x, "arith.bitcast"))


def _run(operand: Node, axis: str, limit: int) -> int:
    """The positions that one load of its data serves."""
    return next((access_of(x, axis, limit).positions for x in loads(operand)), 1)
