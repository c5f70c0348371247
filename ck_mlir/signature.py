"""What a kernel takes: tensors in memory, scalars, and the sizes that are left to run time."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ck_mlir.dtypes import DType

Extent = int | str  # a constant, or the name of a run-time value

# Kernels get each tensor's address rounded down to this, the widest access, and an offset from there.
ALIGNMENT = 16
MAX_EXTENT = 2**31 - 1


@dataclass(frozen=True)
class TensorType:
    """A strided tensor. Strides and the offset count elements."""

    dtype: DType
    shape: tuple[Extent, ...]
    strides: tuple[Extent, ...]
    offset: Extent = 0

    @property
    def extents(self) -> tuple[Extent, ...]:
        return (*self.shape, *self.strides, self.offset)

    @property
    def is_static(self) -> bool:
        return all(isinstance(extent, int) for extent in self.extents)

    def shape_at(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return _resolve_all(self.shape, sizes)

    def strides_at(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return _resolve_all(self.strides, sizes)

    def span_at(self, sizes: Mapping[str, int]) -> int:
        """The number of elements from the aligned address to the end of the tensor."""
        return span(self.shape_at(sizes), self.strides_at(sizes), resolve(self.offset, sizes))

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


class Role(enum.Enum):
    INPUT = "input"
    OUTPUT = "output"
    ACCUMULATE = "accumulate"  # an output that is added to


@dataclass(frozen=True)
class Parameter:
    name: str
    type: TensorType | DType
    role: Role = Role.INPUT

    @property
    def tensor(self) -> TensorType:
        assert isinstance(self.type, TensorType)
        return self.type

    @property
    def dtype(self) -> DType:
        return self.type.dtype if isinstance(self.type, TensorType) else self.type


@dataclass(frozen=True)
class SizePromise:
    """What holds of a run-time size or stride in every call. A call that breaks it is refused."""

    name: str
    multiple: int | None = None  # what divides it. If that is given, even as 1, no variant asks for more.
    most: int | None = None


@dataclass(frozen=True)
class Signature:
    parameters: tuple[Parameter, ...]
    grouped: bool = False  # one call takes a list of argument sets
    promises: tuple[SizePromise, ...] = ()

    def __iter__(self) -> Iterator[Parameter]:
        return iter(self.parameters)

    @cached_property
    def inputs(self) -> list[Parameter]:
        return [p for p in self if p.role is Role.INPUT]

    @cached_property
    def outputs(self) -> list[Parameter]:
        return [p for p in self if p.role is not Role.INPUT]

    @cached_property
    def tensors(self) -> list[Parameter]:
        return [p for p in self if isinstance(p.type, TensorType)]

    @cached_property
    def scalars(self) -> list[Parameter]:
        return [p for p in self if isinstance(p.type, DType)]

    @cached_property
    def symbols(self) -> list[str]:
        """The run-time sizes, strides and offsets, in the order in which they are passed."""
        extents = (extent for p in self.tensors for extent in p.tensor.extents)
        return list(dict.fromkeys(extent for extent in extents if isinstance(extent, str)))


def resolve(extent: Extent, sizes: Mapping[str, int]) -> int:
    return sizes[extent] if isinstance(extent, str) else extent


def _resolve_all(extents: Sequence[Extent], sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple([sizes[x] if isinstance(x, str) else x for x in extents])  # every call comes here several times


def span(shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> int:
    if 0 in shape:
        return 0
    return offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def packed_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """The strides of a tensor with no gaps. `order` lists its axes from slowest to fastest."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = stride
        stride *= max(shape[axis], 1)
    return tuple(strides)
