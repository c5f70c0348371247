"""CK's programs that reorder axes: the transpose, and attention on tensors whose heads are interleaved."""

from __future__ import annotations

import math

import ck_mlir as ck
from ck_mlir.cli.parsing.positionals import Values, integer, real
from ck_mlir.cli.problems.problem import NamedTensor, Problem, packed
from ck_mlir.targets import Target

TRANSPOSE_SIZES = tuple(integer(size, "a length") for size in "NCDHW")
ATTENTION_SIZES = (
    integer("M", "queries"),
    integer("N", "keys"),
    integer("K", "the head size of the queries and keys"),
    integer("O", "the head size of the values"),
    integer("G0", "the batch"),
    integer("G1", "heads"),
)
ALPHA = real("alpha", "scales the scores, but not the bias")


def transpose(values: Values, target: Target) -> Problem:
    """NCDHW to NDHWC. CK counts two operations per element."""
    sizes, dtype = {axis: values[axis] for axis in "NCDHW"}, values["dtype"].on(target)[0]
    a, b = (NamedTensor(name, packed(dtype, sizes, axes, axes)) for name, axes in (("a", "NCDHW"), ("b", "NDHWC")))
    op = ck.Permute.like(a.type, (0, 2, 3, 4, 1), out=b.type)
    return Problem(op, (a,), b, 2 * math.prod(sizes.values()), a.nbytes + b.nbytes)


def attention(values: Values, target: Target) -> Problem:
    """Each tensor is stored as [G0, rows, G1, columns]."""
    sizes = {axis: values[field.name] for axis, field in zip("mnkogh", ATTENTION_SIZES, strict=True)}
    dtype = values["dtype"].on(target)[0]

    def tensor(name: str, rows: str, columns: str) -> NamedTensor:
        layout = packed(dtype, sizes, f"gh{rows}{columns}", f"g{rows}h{columns}")
        return NamedTensor(f"{name}_gs_{rows}s_{columns}s", layout)

    inputs = tensor("a", *"mk"), tensor("b0", *"nk"), tensor("b1", *"no"), tensor("d0", *"mn")
    (q, k, v, bias), c = (x.type for x in inputs), tensor("c", *"mo")
    op = ck.Attention.like(q, k, v, bias, values["alpha"], out=c.type)
    flop = 2 * math.prod(sizes[axis] for axis in "ghmn") * (sizes["k"] + sizes["o"])
    return Problem(op, (*inputs, values["alpha"]), c, flop, sum(x.nbytes for x in (*inputs, c)))
