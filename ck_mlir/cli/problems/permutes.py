"""CK's programs that reorder axes: the transpose, and the scaled permutation."""

from __future__ import annotations

import math

import ck_mlir as ck
from ck_mlir.cli.parsing.options import UsageError
from ck_mlir.cli.parsing.positionals import Values, integer, per_axis
from ck_mlir.cli.problems.problem import NamedTensor, Problem, packed
from ck_mlir.signature import TensorType, packed_strides
from ck_mlir.targets import Target

TRANSPOSE_SIZES = tuple(integer(size, "a length") for size in "NCDHW")
ORDERS = (
    per_axis(integer("lengths", "the length of each axis")),
    *(per_axis(integer(f"{x}_order", f"the {x}'s axes in memory, slowest first")) for x in ("input", "output")),
)


def transpose(values: Values, target: Target) -> Problem:
    """NCDHW to NDHWC. CK counts two operations per element."""
    sizes, dtype = {axis: values[axis] for axis in "NCDHW"}, values["dtype"].on(target)[0]
    a, b = (NamedTensor(name, packed(dtype, sizes, axes, axes)) for name, axes in (("a", "NCDHW"), ("b", "NDHWC")))
    op = ck.Permute.like(a.type, (0, 2, 3, 4, 1), out=b.type)
    return Problem(op, (a,), b, 2 * math.prod(sizes.values()), a.nbytes + b.nbytes)


def permute_scale(values: Values, target: Target) -> Problem:
    """Twice the input, with its axes in another order in memory. CK divides its count of flop by the element size."""
    lengths, dtype = values["lengths"], values["dtype"].on(target)[0]

    def tensor(name: str, key: str) -> NamedTensor:
        if sorted(order := values[key]) != list(range(len(lengths))):
            raise UsageError(f"{key} is {list(order)}. List each axis from 0 to {len(lengths) - 1} once.")
        return NamedTensor(name, TensorType(dtype, lengths, packed_strides(lengths, order)))

    a, b = tensor("A", "input_order"), tensor("B", "output_order")
    op = ck.Permute.like(a.type, tuple(range(len(lengths))), lambda x: 2 * x, out=b.type)
    return Problem(op, (a,), b, 2 * math.prod(lengths) // dtype.size, a.nbytes + b.nbytes)
