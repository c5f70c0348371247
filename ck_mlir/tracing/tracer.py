"""Calling a function on traced values, and saying where it went wrong."""

from __future__ import annotations

import inspect
import os
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ck_mlir.dtypes import DType, boolean, i32
from ck_mlir.errors import OperandError
from ck_mlir.tracing import promotion
from ck_mlir.tracing.steps import Function
from ck_mlir.tracing.tape import Tape, real_for
from ck_mlir.tracing.traced import Traced

_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (Path(__file__).parents[1], Path(np.__file__).parent))
_MISUSES = (TypeError, AttributeError, ValueError, IndexError, OverflowError, RecursionError)


def trace(function: Callable[..., Any] | None, dtypes: Sequence[DType], accumulator: DType, what: str) -> Function:
    """Record what an element-wise `function` does to arguments of `dtypes`. None stands for the identity."""
    tape = Tape(real_for([accumulator]), accumulator)
    arguments = [tape.argument(dtype) for dtype in dtypes]
    result = apply_elementwise(function, arguments, accumulator, what)
    return Function(tuple(tape.steps), (result.position,))


def apply_elementwise(
    function: Callable[..., Any] | None, arguments: Sequence[Traced], accumulator: DType, what: str
) -> Traced:
    """`function(*arguments)` by the rules of an epilogue. Its value is an f32, an f64 or an i32."""
    if function is None:
        if len(arguments) > 1:
            raise OperandError(f"there are {len(arguments) - 1} extra operands but no {what} to use them.")
        return arguments[0]
    tape = arguments[0].tape
    outer, tape.accumulator = tape.accumulator, accumulator
    remedy = "It may use arithmetic, comparisons, and ck's or numpy's element-wise functions."
    failure = f"the {what} failed on its {len(arguments)} traced argument(s)"
    try:
        result = guarded(lambda: tape.lift(function(*map(tape.widen, arguments))), failure, remedy)
    except OperandError:
        _check_parameters(function, len(arguments), failure)
        raise
    tape.accumulator = outer
    dtype = result.step.dtype
    if not (dtype.is_float or i32.holds(dtype) or dtype is accumulator):
        raise OperandError(f"the {what} returns {dtype}, which i32 does not hold. End it with astype(np.int32).")
    return tape.convert(result, accumulator if dtype is boolean else promotion.working(promotion.common([dtype, i32])))


def _check_parameters(function: Any, count: int, failure: str) -> None:
    """Where it could not even be called, what it may compute is beside the point."""
    remedy = f"Pass a function with {count} parameter(s), one for each value that it is given."
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError as misfit:
        raise OperandError(f"{failure}: {misfit}. {remedy}") from None
    except ValueError:  # some that are written in C have no signature
        pass


def guarded(call: Callable[[], Any], failure: str, remedy: str) -> Any:
    """`call()`. What it cannot trace becomes a refusal that quotes the user's line."""
    try:
        return call()
    except OperandError as error:
        message, cause = str(error), error
    except _MISUSES as error:
        message, cause = f"{failure}: {str(error).rstrip('.')}. {remedy}", error  # type: ignore[assignment]
    frames = [x for x in traceback.extract_tb(cause.__traceback__) if not x.filename.startswith(_LIBRARIES)]
    if frames and "\n" not in message:
        message += f"\n  at {frames[-1].filename}:{frames[-1].lineno}" + f": {frames[-1].line}" * bool(frames[-1].line)
    raise OperandError(message) from cause
