"""Matrix products, as the matrix cores compute them: from factors in their own types, into a wider sum."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from ck_mlir.dtypes import CK_TYPES, i8, i32
from ck_mlir.errors import OperandError
from ck_mlir.tracing import promotion
from ck_mlir.tracing.axes import check_lengths, reshape
from ck_mlir.tracing.dispatch import implements
from ck_mlir.tracing.tape import tape_of
from ck_mlir.tracing.traced import Traced


@implements(np.matmul)
def matmul(x1: Any, x2: Any) -> Traced:
    tape = tape_of(x1, x2)
    a, b = tape.lift(x1), tape.lift(x2)
    shapes = f"shapes {a.lengths} and {b.lengths}"
    if not a.ndim or not b.ndim:
        raise OperandError(f"{shapes} have no matrix product. Use * with a scalar.")
    rows, columns = a.lengths[-2:-1], b.lengths[1:][-1:]  # a vector has none
    a, b = (a if rows else reshape(a, (1, *a.lengths))), (b if columns else reshape(b, (*b.lengths, 1)))
    if not tape.are_equal(a.lengths[-1], b.lengths[-2]):
        raise OperandError(
            f"{shapes} have no matrix product: K is {a.lengths[-1]} and {b.lengths[-2]}. Pass b as [K, N]."
        )
    batch = tape.broadcast_shapes(a.lengths[:-2], b.lengths[:-2])
    check_lengths(shape := (*batch, a.lengths[-2], b.lengths[-1]))

    nominal, factors = promotion.common([a.nominal, b.nominal]), (_factor(a), _factor(b))
    kinds = [x.step.dtype for x in factors]
    if kinds != [i8, i8] and not all(x.is_float and x in CK_TYPES for x in kinds):
        raise OperandError(f"cannot multiply {a.nominal} by {b.nominal}. Make both floats or both int8, with astype.")
    accumulator = i32 if kinds == [i8, i8] else promotion.working(nominal)
    if a.lengths[-1] == 0:
        sums = tape.rearrange("broadcast", tape.lift(0, accumulator), shape=shape)
    else:
        sums = tape.record("matmul", accumulator, *factors, shape=shape)
    return reshape(tape.convert(sums, promotion.working(nominal)).typed(nominal), (*batch, *rows, *columns))


def _factor(x: Traced) -> Traced:
    """Rounded to its type. One that was only widened is taken as it was, which gives the same products."""
    x = x.tape.convert(x, x.nominal)
    while x.step.operation == "convert":
        source = x.tape.steps[x.step.operands[0]].dtype
        if source not in CK_TYPES or source.is_float != x.nominal.is_float or not x.nominal.holds(source):
            break
        x = Traced(x.tape, x.step.operands[0], source)
    return x


@implements(np.dot, np.einsum, np.tensordot)
def _other_product(*_: Any, **__: Any) -> NoReturn:
    raise OperandError("of numpy's products only @ can be traced. Use that with transposes, or ck.contract.")
