"""Ops that are stated once, as a function in numpy. Their linalg and their check both follow from its trace."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from ck_mlir import dtypes
from ck_mlir.dtypes import DType, as_dtype, i32
from ck_mlir.errors import OperandError
from ck_mlir.ops import run_time_axes
from ck_mlir.ops.base import Op
from ck_mlir.ops.calls import Call, split_call
from ck_mlir.ops.operands import is_scalar, output_type, tensor_type
from ck_mlir.signature import Parameter, Role, Signature, TensorType
from ck_mlir.tracing import Function, Tape, Traced, guarded, promotion
from ck_mlir.tracing.steps import RunTimeLength, Shape
from ck_mlir.tracing.tape import real_for


@dataclass(frozen=True)
class _Description:
    """What `like` was given, with types in place of values. Run-time sizes take another trace of it."""

    call: Call
    signature: Signature  # with fixed sizes
    integers: tuple[DType | None, ...]  # the type of each input that is one of numpy's integers
    function: Function | None = None  # its trace with those sizes
    ties: Sequence[set[run_time_axes.Origin]] = ()  # axes that must be as long as each other


@dataclass(frozen=True, repr=False)
class Formula(Op):
    """A subclass states `_formula`, which is called with traced tensors. Its parameters are the op's."""

    _inputs: tuple[Parameter, ...]
    _function: Function
    _outputs: tuple[TensorType, ...]
    _description: _Description | None = field(compare=False, default=None)

    _TYPES = dtypes.IN_TENSORS
    _formula: ClassVar[Callable[..., Any]]

    @classmethod
    def like(cls, *arguments: Any, out: Any = None, out_dtype: Any = None, dynamic: Any = (), **options: Any) -> Self:
        """The op that the eager call runs for these arguments. Its kernel takes the tensors and the extra operands.

        `dynamic` lists the axes of the first tensor whose lengths are left to run time.
        """
        operands, slots, constants = split_call(cls._formula, arguments, options)
        return cls._describe(operands, Call(cls._formula, slots, constants), out, out_dtype, dynamic)

    @classmethod
    def _describe(cls, operands: Sequence[Any], call: Call, out: Any, out_dtype: Any, dynamic: Any = ()) -> Self:
        description = _described(operands, call)
        tape, results = _trace(description, {})
        function, inputs = _function(tape, results), description.signature.parameters
        outs = _per_result(out, "out", len(results), to_all=False)
        out_dtypes = _per_result(out_dtype, "out_dtype", len(results), to_all=cls is Fused)
        outputs = tuple(
            output_type(given, dtype, x.nominal, _plain(x.lengths), _order(x.ndim, inputs, function))
            for x, given, dtype in zip(results, outs, out_dtypes, strict=True)
        )
        op = cls(inputs, function, outputs)
        return replace(
            op, _description=replace(description, signature=op._signature, function=function, ties=tape.ties)
        )._left_to_run_time(dynamic)

    def _left_to_run_time(self, dynamic: Any) -> Self:
        """The op that serves all lengths of these axes of the first tensor, and of the axes that must match them."""
        if not (axes := run_time_axes.chosen(dynamic, self._inputs)):
            return self
        if (description := self._description) is None:
            raise OperandError("an op that was pickled no longer has its function. Describe it again with like.")
        tape, results = _trace(description, run_time_axes.tied(axes, description.ties))
        steps = [*tape.steps[: len(self._inputs)], *(x.step for x in results)]
        parameters = [
            replace(p, type=run_time_axes.loosened(p, step.shape)) if isinstance(p.type, TensorType) else p
            for p, step in zip(description.signature, steps, strict=True)
        ]
        outputs = tuple(p.tensor for p in parameters[len(self._inputs) :])
        return type(self)(tuple(parameters[: len(self._inputs)]), _function(tape, results), outputs, description)

    def _traces_as_before(self) -> bool:
        """A value that the function closes over may have changed since."""
        return bool(self._description and _function(*_trace(self._description, {})) == self._description.function)

    @property
    def _run_time_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, n in enumerate(self._signature.tensors[0].tensor.shape) if isinstance(n, str))

    def _generalizations(self) -> Iterator[tuple[Self, int]]:
        shape = self._signature.tensors[0].tensor.shape_at({})
        for axes, patience in run_time_axes.candidates(shape):
            with contextlib.suppress(Exception):  # it ran on these lengths as numbers, so it needs one of them
                yield self._left_to_run_time(axes), patience

    def _random_indices(self, shapes: Mapping[str, tuple[int, ...]], random: np.random.Generator) -> dict[str, Any]:
        """For a check, values of the inputs that must be positions. `shapes` are the inputs'."""
        return {}

    @property
    def _name(self) -> str:
        """Of its kernels. A user's own name for a function need not be one that a symbol can have."""
        return "fused" if type(self) is Fused else self._formula.__name__

    @property
    def _signature(self) -> Signature:
        outputs = (Parameter(f"out{i or ''}", x, Role.OUTPUT) for i, x in enumerate(self._outputs))
        return Signature((*self._inputs, *outputs))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._inputs, self._function, self._outputs)  # a lambda cannot be pickled

    def __init_subclass__(cls) -> None:
        if "_formula" in vars(cls):
            cls.__doc__ = cls.__doc__ or inspect.getdoc(cls._formula)


class Fused(Formula):
    """A user's function, from `ck.fuse`."""


def _described(operands: Sequence[Any], call: Call) -> _Description:
    names = call.operand_names()
    tensors = {name: tensor_type(x, name) for name, x in zip(names, operands, strict=True) if not is_scalar(x)}
    if not tensors:
        raise OperandError("no argument is a tensor. Pass a numpy array, or a tensor with DLPack.")
    real = real_for([x.dtype for x in tensors.values()])
    inputs = (
        Parameter(name, tensors.get(name) or (i32 if isinstance(x, int | np.integer) else real))
        for name, x in zip(names, operands, strict=True)
    )
    integers = tuple(as_dtype(x.dtype) if isinstance(x, np.integer) else None for x in operands)
    return _Description(call, Signature(tuple(inputs)), integers)


def _function(tape: Tape, results: Sequence[Traced]) -> Function:
    return Function(tuple(tape.steps), tuple(x.position for x in results)).simplified()


def _trace(description: _Description, names: Mapping[tuple[int, int], str]) -> tuple[Tape, list[Traced]]:
    """`names` has the run-time size of some axes, by argument and axis."""
    inputs = description.signature.inputs
    tape = Tape(real_for([p.dtype for p in inputs]))
    values = []
    for i, p in enumerate(inputs):
        shape = p.type.shape_at({}) if isinstance(p.type, TensorType) else ()
        lengths = (RunTimeLength((names[i, axis],)) if (i, axis) in names else n for axis, n in enumerate(shape))
        values.append(tape.argument(p.dtype, tuple(lengths)))
        values[i].is_weak = not isinstance(p.type, TensorType)
        for axis, stride in enumerate(p.type.strides_at({}) if isinstance(p.type, TensorType) else ()):
            if stride == 1 and shape[axis] > 1:
                tape.contiguous_axes[i] = axis
    values = [tape.convert(x, dtype) if dtype else x for x, dtype in zip(values, description.integers, strict=True)]
    floats = [p.dtype for p in inputs if isinstance(p.type, TensorType) and p.dtype.is_float]

    def results() -> list[Traced]:
        returned = description.call(values)
        if isinstance(returned, tuple | list) and len(returned) < 2:
            raise OperandError(f"the function returns {len(returned)} values in a list. Return one tensor, or several.")
        lifted = map(tape.lift, returned if isinstance(returned, tuple | list) else [returned])
        return [x.typed(promotion.common(floats)) if x.is_weak and x.nominal.is_float and floats else x for x in lifted]

    remedy = "A fused function may use numpy's element-wise functions, reductions, @, reshapes, slices and joins."
    return tape, guarded(results, f"{description.call.name} cannot be fused", remedy)


def _per_result(value: Any, name: str, count: int, to_all: bool) -> Sequence[Any]:
    if not isinstance(value, tuple):
        return [value] + [value if to_all else None] * (count - 1)
    if len(value) != count:
        raise OperandError(
            f"{name} has {len(value)} entries for {count} result(s). Give one each; None is the default."
        )
    return value


def _plain(shape: Shape) -> tuple[int, ...]:
    return tuple(int(n) for n in shape if isinstance(n, int))


def _order(rank: int, inputs: Sequence[Parameter], function: Function) -> list[int] | None:
    """A result's axes lie in memory as those of the first tensor do, so channels last stays channels last."""
    first = next(p.type for p in inputs if isinstance(p.type, TensorType))
    shape, strides = first.shape_at({}), first.strides_at({})
    long = [axis for axis, n in enumerate(shape) if n > 1]
    if len(shape) != rank or any(strides[axis] == 0 for axis in long):
        return None
    if any(step.operation in ("transpose", "matmul") for step in function.steps):
        return None
    by_stride = iter(sorted(long, key=lambda axis: -strides[axis]))
    return [next(by_stride) if axis in long else axis for axis in range(rank)]
