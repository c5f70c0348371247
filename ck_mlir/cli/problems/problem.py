"""A problem as CK states it: an op, its named tensors, and the work that its rates are quoted for."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import ck_mlir as ck
from ck_mlir import dtypes
from ck_mlir.cli.parsing.positionals import Values
from ck_mlir.dtypes import DType
from ck_mlir.ops.base import Op
from ck_mlir.signature import TensorType, packed_strides
from ck_mlir.targets import Target

_TYPES = {
    "f64": dtypes.f64,
    "f32": dtypes.f32,
    "f16": dtypes.f16,
    "bf16": dtypes.bf16,
    "int8": dtypes.i8,
    "int32": dtypes.i32,
    "int4": dtypes.u8,  # two to a byte
}
_FNUZ = {"f8": dtypes.fp8_fnuz, "bf8": dtypes.bf8_fnuz}
_OCP = {"f8": dtypes.fp8_ocp, "bf8": dtypes.bf8_ocp}


def element_type(name: str, target: Target) -> DType:
    """The type that CK's name stands for. Its 8-bit floats are FNUZ up to gfx942, and OCP everywhere else."""
    is_fnuz = target.family == "cdna" and dtypes.fp8_ocp not in target.fp8
    return (_TYPES | (_FNUZ if is_fnuz else _OCP))[name]


def rounded(tensor: TensorType, dtype: DType) -> Any:
    """An operand that is converted to `dtype` before it is multiplied."""
    return tensor if tensor.dtype is dtype else ck.elementwise(lambda value: value, tensor, dtype=dtype)


@dataclass(frozen=True)
class Types:
    """What one of CK's dtype codes stands for."""

    a: str
    b: str
    out: str
    compute: tuple[str, str] | None = None  # what A and B are rounded to before they are multiplied
    d: str | None = None  # of the epilogue's tensors, if that is not the result's

    @classmethod
    def all(cls, name: str) -> Types:
        return cls(name, name, name)

    def on(self, target: Target) -> tuple[DType, DType, DType]:
        return element_type(self.a, target), element_type(self.b, target), element_type(self.out, target)

    def operands(self, a: NamedTensor, b: NamedTensor, target: Target) -> list[Any]:
        """A and B as an op's `like` takes them."""
        computed = (element_type(name, target) for name in self.compute or (self.a, self.b))
        return [rounded(x.type, dtype) for x, dtype in zip((a, b), computed, strict=True)]

    def __str__(self) -> str:
        stored = self.a if self.a == self.b == self.out else f"{self.a} x {self.b} -> {self.out}"
        return f"{stored} computed in {' x '.join(dict.fromkeys(self.compute))}" if self.compute else stored


@dataclass(frozen=True)
class NamedTensor:
    name: str
    type: TensorType
    shown: Sequence[int] | None = None  # its axes in the order that CK prints, if that is another

    @property
    def lengths(self) -> list[int]:
        return self._as_shown(self.type.shape_at({}))

    @property
    def strides(self) -> list[int]:
        return self._as_shown(self.type.strides_at({}))

    @property
    def nbytes(self) -> int:
        """Of its distinct elements."""
        sizes = (size for size, stride in zip(self.lengths, self.strides, strict=True) if stride or not size)
        return math.prod(sizes) * self.type.dtype.size

    def _as_shown(self, values: Sequence[int]) -> list[int]:
        return [values[axis] for axis in self.shown or range(len(values))]

    def __str__(self) -> str:
        return f"{self.name}: dim {len(self.lengths)}, lengths {braced(self.lengths)}, strides {braced(self.strides)}"


def packed(dtype: DType, sizes: Mapping[str, int], axes: str, memory: str) -> TensorType:
    """A tensor with a letter for each axis and no gaps. `memory` has the same letters, slowest first."""
    shape = tuple(sizes[axis] for axis in axes)
    return TensorType(dtype, shape, packed_strides(shape, [axes.index(axis) for axis in memory]))


def dense(name: str, dtype: DType, shape: Sequence[int]) -> NamedTensor:
    return NamedTensor(name, TensorType(dtype, tuple(shape), packed_strides(shape)))


def braced(values: Sequence[int]) -> str:
    return "{" + ", ".join(map(str, values)) + "}"


Input = NamedTensor | list[NamedTensor] | float  # a list has one tensor per group
Draw = Callable[[int, np.random.Generator], np.ndarray]  # gives so many elements


@dataclass(frozen=True)
class Problem:
    op: Op
    arguments: tuple[Input, ...]  # A, B, and then the epilogue's
    out: NamedTensor | list[NamedTensor] | tuple[NamedTensor, ...]  # a tuple has one per result
    flop: int
    nbytes: int
    typical_sizes: Mapping[str, int] = field(default_factory=dict)  # of those that the op leaves to run time
    drawn: Mapping[str, Draw] = field(default_factory=dict)  # the inputs that the init mode does not decide
    first: Problem | None = None  # runs beforehand, as its results are the inputs here of the same names

    @property
    def tensors(self) -> list[NamedTensor]:
        return tensors_among([*self.arguments, self.out])


Builder = Callable[[Values, Target], Problem]


def fused_problem(
    function: Callable[..., Sequence[Any]],
    inputs: Sequence[NamedTensor],
    outputs: Sequence[NamedTensor],
    uncounted: Container[str] = (),
    drawn: Mapping[str, Draw] = {},
) -> Problem:
    """`function` gives a sequence of results. CK's rates for these count no flop, and the bytes of most tensors."""
    if len(outputs) == 1:
        op = ck.fuse(lambda *tensors: function(*tensors)[0]).like(*(x.type for x in inputs), out=outputs[0].type)
    else:
        op = ck.fuse(function).like(*(x.type for x in inputs), out=tuple(x.type for x in outputs))
    nbytes = sum(x.nbytes for x in (*inputs, *outputs) if x.name not in uncounted)
    return Problem(op, tuple(inputs), outputs[0] if len(outputs) == 1 else tuple(outputs), 0, nbytes, drawn=drawn)


def tensors_among(arguments: Sequence[Any]) -> list[Any]:
    """Without the scalars, and with the tensors of groups or results in a row."""
    several = (x if isinstance(x, list | tuple) else [x] for x in arguments if not isinstance(x, float))
    return [tensor for tensors in several for tensor in tensors]
