"""What a kernel takes: tensors in memory, scalars, and the sizes that are left to run time."""

from __future__ import annotations

import enum
import graphlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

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
    least: int | None = None
    # With `factors` it follows from earlier sizes, as (their product * times + plus) // over.
    factors: tuple[str, ...] = ()
    times: int = 1
    plus: int = 0
    over: int = 1

    def derived(self, sizes: Mapping[str, Any]) -> Any:
        """From numbers, or from anything else with their arithmetic."""
        return (math.prod(sizes[name] for name in self.factors) * self.times + self.plus) // self.over

    @property
    def stated(self) -> dict[str, Any]:
        """The fields that are not at their defaults."""
        return {x.name: getattr(self, x.name) for x in fields(self)[1:] if getattr(self, x.name) != x.default}

    def breach(self, sizes: Mapping[str, int]) -> str | None:
        """What the size must be, if it is not."""
        size = sizes[self.name]
        if self.factors and size != self.derived(sizes):
            return f"{self.derived(sizes)}, as {' and '.join(f'{x} is {sizes[x]}' for x in self.factors)}"
        if size % (self.multiple or 1):
            return f"a multiple of {self.multiple}"
        if size < (self.least or 0):
            return f"at least {self.least or 0}" + "".join(
                f", which {x}={sizes[x]} is too small for" for x in self.factors
            )
        return f"at most {self.most or MAX_EXTENT}" if size > (self.most or MAX_EXTENT) else None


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

    @cached_property
    def free_sizes(self) -> list[str]:
        """The run-time lengths of axes that follow from no others."""
        lengths = dict.fromkeys(size for p in self.tensors for size in p.tensor.shape if isinstance(size, str))
        return [name for name in lengths if not self.promise(name).factors]

    def promise(self, name: str) -> SizePromise:
        return next((x for x in self.promises if x.name == name), None) or SizePromise(name)

    def completed(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """With those that follow from them."""
        known = dict(sizes)
        for promise in self.promises:
            if promise.factors and known.keys() >= set(promise.factors):
                known.setdefault(promise.name, promise.derived(known))
        return known

    def nearest(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """Free sizes near these that keep the promises, with those that follow from them."""

        def kept(promise: SizePromise, size: int) -> int:
            unit, size = promise.multiple or 1, max(size, promise.least or 0)
            for other in self.promises:
                if other.factors == (promise.name,):
                    size = max(size, -((other.plus - (other.least or 0) * other.over) // other.times))
            return min(-(-size // unit), (promise.most or MAX_EXTENT) // unit) * unit

        free = {name: self.promise(name) for name in sizes if not self.promise(name).factors}
        return self.completed({name: kept(promise, sizes[name]) for name, promise in free.items()})


def checked_promises(promises: Sequence[SizePromise], symbols: Sequence[str]) -> tuple[SizePromise, ...]:
    """Each after those that it follows from. Raises ValueError or TypeError if they make no sense."""
    for promise in promises:
        numbers = {name: x for name, x in promise.stated.items() if name != "factors"}
        fit = (type(x) is int and (x > 0 or name == "plus") and abs(x) <= MAX_EXTENT for name, x in numbers.items())
        if not (all(fit) and isinstance(promise.factors, tuple) and {promise.name, *promise.factors} <= set(symbols)):
            raise ValueError(f"{promise} is not about the run-time sizes, or has a number out of range")
    by_name = {x.name: x for x in promises}
    order = graphlib.TopologicalSorter({name: by_name[name].factors for name in sorted(by_name)}).static_order()
    return tuple(by_name[name] for name in order if name in by_name)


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


def slowest_first(strides: Sequence[int]) -> list[int]:
    """The order of the axes in memory."""
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])
