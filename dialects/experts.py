"""Products with experts. Their offsets and ids are clamped, so no value of those leads outside a tensor."""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler.dialects import arith, tensor

from ck_mlir import mlir
from ck_mlir.dialects import scalar, tensors
from ck_mlir.dialects.body import Body, multiply, prologue
from ck_mlir.dialects.positions import Place, clamped, is_below, looked_up, number, stored
from ck_mlir.dialects.tensors import Indexed
from ck_mlir.dtypes import f32
from ck_mlir.mlir import Value
from ck_mlir.ops.base import by_operand
from ck_mlir.ops.experts import Moe, RaggedGemm


def ragged_gemm(op: RaggedGemm, body: Body) -> list[Value]:
    """Each expert multiplies the rows from its group's first on, and those that are in its group are stored."""
    ends, (out,) = body.out, body.more_outputs  # the offsets follow the extras, where `Body` expects the result
    (rows, columns), experts = tensors.sizes(out), op._offsets.shape_at({})[0]
    if 0 in out.type.shape:
        return [out]

    def end(expert: Value) -> Value:
        return clamped(looked_up(ends, expert), number(rows))

    def start(expert: Value) -> Value:
        before = end(arith.maxsi(arith.subi(expert, number(1)), number(0)))
        return arith.muli(before, arith.minsi(expert, number(1)))

    def in_groups(source: Value) -> Indexed:
        """A scalar, or a tensor that broadcasts to [rows, any]."""
        if len(shape := list(getattr(source.type, "shape", []))) < 2 or shape[0] == 1:
            return Indexed(
                source, ["" if n == 1 else x for n, x in zip(shape, ("m", "n")[2 - len(shape) :], strict=True)]
            )

        def element(expert: Value, row: Value, column: Value) -> Value:
            last = arith.subi(number(rows), number(1))
            return tensor.extract(source, [arith.minsi(arith.addi(start(expert), row), last), column])

        gathered = tensors.generated([experts, *tensors.sizes(source)], mlir.dtype_of(source.type), element)
        return Indexed(gathered, ("e", "m", "" if shape[1] == 1 else "n"))

    loops, shape, a = ("e", "m", "n"), (experts, rows, columns), in_groups(body.a)
    a_loops = ("e", "m", "k")[-len(a.subscripts) :]
    sums = body.multiply(Indexed(a.value, a_loops), Indexed(body.b, ("e", "k", "n")), shape, loops)
    results = body.epilogue(sums, list(map(in_groups, body.extras)), loops, tensors.empty(shape, op._out.dtype))

    def place(expert: Value, row: Value, column: Value) -> Place:
        count = arith.maxsi(arith.subi(end(expert), start(expert)), number(0))
        return [arith.addi(start(expert), row), column], [is_below(row, count)]

    return [stored(results, out, place)]


def moe(op: Moe, arguments: Sequence[Value]) -> list[Value]:
    """What an expert gives is rounded to x's type twice: after the activation, and after the token's weight."""
    *own, (weights, ids, out) = by_operand(op._factors, arguments)
    x, w1, w2 = map(prologue, op._factors, own)
    (experts, hidden, inner), (tokens, chosen), dtype = op._w2.shape, tensors.sizes(ids), op._x.dtype
    if 0 in (*out.type.shape, inner):
        return [tensors.filled(out, 0)]

    def product(a: Indexed, weight: Value, first: int, count: int) -> Indexed:
        def element(token: Value, slot: Value, row: Value, k: Value) -> Value:
            expert = clamped(looked_up(ids, token, slot), number(experts - 1))
            return tensor.extract(weight, [expert, arith.addi(row, number(first)), k])

        b = tensors.generated([tokens, chosen, count, weight.type.shape[2]], mlir.dtype_of(weight.type), element)
        return Indexed(multiply(a, Indexed(b, "tsnk"), [tokens, chosen, count], list("tsn"), f32), "tsn")

    def activated(gate: Value, up: Value, _: Value) -> Value:
        return scalar.convert(scalar.call(op._activation, [gate, up]), dtype)

    def weighted(y: Value, weight: Value, expert: Value, _: Value) -> Value:
        exists = is_below(expert, mlir.constant(experts, expert.type))
        return scalar.convert(
            arith.select(exists, arith.mulf(y, scalar.convert(weight, f32)), mlir.constant(0, y.type)), dtype
        )

    def each_slot(count: int) -> Indexed:
        return Indexed(tensors.empty([tokens, chosen, count], dtype), list("tsn"))

    h = tensors.generic(
        [product(Indexed(x, "tk"), w1, first, inner) for first in (0, inner)], each_slot(inner), activated
    )
    routed = [product(Indexed(h, "tsk"), w2, 0, hidden), Indexed(weights, "ts"), Indexed(ids, "ts")]
    parts = Indexed(tensors.generic(routed, each_slot(hidden), weighted), "tsn")
    zeros = Indexed(tensors.filled(tensors.empty([tokens, hidden], f32), 0), list("tn"))
    sums = tensors.generic([parts], zeros, lambda part, total: arith.addf(total, scalar.convert(part, f32)))
    return [
        tensors.generic([Indexed(sums, "tn")], Indexed(out, list("tn")), lambda y, _: scalar.convert(y, op._out.dtype))
    ]
