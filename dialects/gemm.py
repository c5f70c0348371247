"""The GEMM family."""

from __future__ import annotations

from iree.compiler.dialects import arith

from ck_mlir import mlir
from ck_mlir.dialects import scalar, tensors
from ck_mlir.dialects.body import Body
from ck_mlir.dialects.positions import number
from ck_mlir.dialects.tensors import Indexed
from ck_mlir.mlir import Value
from ck_mlir.ops.gemm import Contraction, GemmReduce, TracedReduction
from ck_mlir.ops.labels import Labels
from ck_mlir.tracing.steps import neutral

_COMBINERS = {"sum": "add", "mean": "add", "max": "maximum", "min": "minimum"}


def contraction(op: Contraction, body: Body) -> list[Value]:
    return [_fused_product(op, body, into=body.out)]


def gemm_reduce(op: GemmReduce, body: Body) -> list[Value]:
    loops = op._labels[2]
    unrounded = _fused_product(op, body, into=tensors.empty(tensors.sizes(body.out), op._epilogue.dtype))
    c = tensors.generic(
        [Indexed(unrounded, loops)], Indexed(body.out, loops), lambda x, _: scalar.convert(x, op._out.dtype)
    )
    rows = zip(op._reductions, body.more_outputs, strict=True)
    return [c, *(_reduce_rows(reduction, unrounded, loops, out) for reduction, out in rows)]


def _fused_product(op: Contraction, body: Body, into: Value) -> Value:
    a_loops, b_loops, loops = op._labels
    a, shape = Indexed(body.a, a_loops), tensors.sizes(body.out)
    product, *more = (body.multiply(a, Indexed(b, b_loops), shape, loops) for b in body.factors[1:])
    return body.epilogue(product, [*(Indexed(x, loops) for x in more), *body.broadcast_extras(loops)], loops, into)


def _reduce_rows(reduction: TracedReduction, c: Value, loops: Labels, out: Value) -> Value:
    combine, dtype = _COMBINERS[reduction.kind], reduction.dtype
    *rows, columns = tensors.sizes(c)

    def step(x: Value, total: Value) -> Value:
        return scalar.apply(combine, total, scalar.convert(scalar.call(reduction.function, [x]), dtype))

    def finish(total: Value, _: Value) -> Value:
        if reduction.kind == "mean":
            total = arith.divf(total, scalar.convert(arith.index_cast(mlir.integer(32), number(columns)), dtype))
        return scalar.convert(total, reduction.out.dtype)

    start = tensors.filled(tensors.empty(rows, dtype), neutral(combine, dtype))
    totals = tensors.generic([Indexed(c, loops)], Indexed(start, loops[:-1]), step)
    return tensors.generic([Indexed(totals, loops[:-1])], Indexed(out, loops[:-1]), finish)
