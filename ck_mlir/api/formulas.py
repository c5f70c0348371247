"""Eager calls of formulas: `ck.fuse`, and the reductions, norms and pooling that are stated in the same way."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ck_mlir.api import graphs
from ck_mlir.api.specialization import Scheduled, run
from ck_mlir.arguments import refuse
from ck_mlir.ops.batch_norm import BatchNorm, BatchNormBackward
from ck_mlir.ops.calls import Call, Slot, split_call
from ck_mlir.ops.columns import Col2im, Im2col
from ck_mlir.ops.formula import Formula, Fused
from ck_mlir.ops.group_norm import GroupNorm, GroupNormBackward
from ck_mlir.ops.layer_norm import LayerNorm, LayerNormBackward
from ck_mlir.ops.pool import Pool, PoolBackward
from ck_mlir.ops.quantize import Quantize
from ck_mlir.ops.reduce import Reduce, ReduceBackward
from ck_mlir.ops.rms_norm import RmsNorm, RmsNormBackward
from ck_mlir.ops.softmax import Softmax, SoftmaxBackward
from ck_mlir.tracing import Traced

_REMEMBERED_FORMS = 64


def fuse(function: Callable[..., Any]) -> Any:
    """A function of numpy's element-wise operations, reductions, `@`, reshapes, slices and joins, as one op.

    Call the result as you would `function`, with `device=`, `schedule=`, `out=` and `out_dtype=` besides. Its `like`
    gives the op for `ck.compile`. Tensors, and numbers given by position, are the kernel's arguments. Anything else
    is compiled in.
    """
    if not callable(function):
        refuse(function, "the argument of ck.fuse", "a function")

    def like(*arguments: Any, out: Any = None, out_dtype: Any = None, dynamic: Any = (), **options: Any) -> Fused:
        """The op that a call with these arguments runs. `dynamic` lists the first tensor's run-time axes."""
        operands, slots, constants = split_call(function, arguments, options)
        return Fused._describe(operands, Call(function, slots, constants), out, out_dtype, dynamic)

    call = _eager(Fused, function)
    call.like = like
    return call


def _eager(op: type[Formula], function: Callable[..., Any]) -> Any:
    """Inside a fused function, the call is traced into that."""
    keyed = {"function": function} if op is Fused else {}  # only a user's function can change between calls

    @functools.lru_cache(_REMEMBERED_FORMS)
    def describer(slots: tuple[Slot, ...], names: tuple[Slot, ...]) -> Callable[..., Formula]:
        """One for each form of call. It is part of a call's key, so that need not spell out the form."""

        def describe(*operands: Any, values: tuple[Any, ...], out: Any, out_dtype: Any, **_: Any) -> Formula:
            return op._describe(operands, Call(function, slots, dict(zip(names, values, strict=True))), out, out_dtype)

        return describe

    @functools.wraps(function)
    def call(
        *arguments: Any,
        out: Any = None,
        out_dtype: Any = None,
        device: str = "auto",
        schedule: Scheduled = None,
        **options: Any,
    ) -> Any:
        if graphs.is_traced():
            common = {"out": out, "out_dtype": out_dtype, "device": device, "schedule": schedule}
            return graphs.record(itself, arguments, {**options, **common}, *keyed.values())
        operands, slots, constants = split_call(function, arguments, options)
        for operand in operands:
            if isinstance(operand, Traced):
                return _inlined(function, arguments, options, out=out, out_dtype=out_dtype, schedule=schedule)
        settings = {"values": tuple(constants.values()), "out_dtype": out_dtype, **keyed}
        return run(describer(slots, tuple(constants)), operands, settings, out, device, schedule)

    itself = graphs.Whole(call)
    return call


def _inlined(function: Callable[..., Any], arguments: Sequence[Any], options: Mapping[str, Any], **unset: Any) -> Any:
    for name, value in unset.items():
        if value is not None:
            refuse(value, name, "left out inside a fused function, which is one kernel")
    return function(*arguments, **options)


def _built_in(op: type[Formula]) -> Callable[..., Any]:
    """With the signature that `help` should show: the formula's, then the keywords of every eager call."""
    call = _eager(op, op._formula)
    own, common = inspect.signature(op._formula), inspect.signature(call, follow_wrapped=False)
    keywords = [p for p in common.parameters.values() if p.kind is p.KEYWORD_ONLY]
    call.__signature__, call.__module__ = own.replace(parameters=[*own.parameters.values(), *keywords]), __name__
    return call


reduce, reduce_backward = _built_in(Reduce), _built_in(ReduceBackward)
softmax, softmax_backward = _built_in(Softmax), _built_in(SoftmaxBackward)
rms_norm, rms_norm_backward = _built_in(RmsNorm), _built_in(RmsNormBackward)
layer_norm, layer_norm_backward = _built_in(LayerNorm), _built_in(LayerNormBackward)
group_norm, group_norm_backward = _built_in(GroupNorm), _built_in(GroupNormBackward)
batch_norm, batch_norm_backward = _built_in(BatchNorm), _built_in(BatchNormBackward)
pool, pool_backward = _built_in(Pool), _built_in(PoolBackward)
im2col, col2im = _built_in(Im2col), _built_in(Col2im)
quantize = _built_in(Quantize)
