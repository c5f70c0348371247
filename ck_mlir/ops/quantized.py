"""Quantised operands: `ck.scaled` and `ck.packed`, and what an op knows of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ck_mlir import dtypes
from ck_mlir.arguments import as_flag, as_integer, is_real, refuse
from ck_mlir.dtypes import DType, bf16, check_among, e8m0, f16, f32, i8, u8
from ck_mlir.errors import OperandError
from ck_mlir.ops.operands import (
    Composite,
    Elementwise,
    Operand,
    check_extents,
    describe_operand,
    is_scalar,
    tensor_type,
)
from ck_mlir.signature import Extent, TensorType

Block = tuple[int | None, ...]  # how many elements share a scale along each of the last axes; None is all

WHOLE = 0  # in `Spread.blocks`, where one element serves the whole axis
_LARGEST_ZERO = f32.largest
_FORMATS = ("int4", "uint4", "fp4")
_FLOATS = (f32, f16, bf16, *(x for x in dtypes.ALL if x.is_fp8))
_INTEGERS = tuple(x for x in dtypes.ALL if not x.is_float and x is not dtypes.boolean)


@dataclass(frozen=True)
class Packing:
    format: str
    axis: int
    interleaved: bool


@dataclass(frozen=True)
class Packed(Composite):
    """What `ck.packed` returns."""

    words: Any
    packing: Packing

    @property
    def arguments(self) -> tuple[Any, ...]:
        return (self.words,)

    @property
    def settings(self) -> Packing:
        return self.packing


@dataclass(frozen=True)
class Scaled(Composite):
    """What `ck.scaled` returns."""

    data: Any
    scales: Any
    block: Block | None
    zero: Any

    @property
    def arguments(self) -> tuple[Any, ...]:
        given = (
            (self.data, self.scales)
            if self.zero is None or is_scalar(self.zero)
            else (self.data, self.scales, self.zero)
        )
        return tuple([x.words if type(x) is Packed else x for x in given])

    @property
    def settings(self) -> tuple[Any, ...]:
        data, zero = (x.packing if type(x) is Packed else None for x in (self.data, self.zero))
        return self.block, data, float(self.zero) if is_scalar(self.zero) else zero


def packed(words: Any, format: str, axis: int = -1, *, interleaved: bool = False) -> Packed:
    """4-bit numbers in a tensor of integers, as A or B of a GEMM or as the data or the zero points of `ck.scaled`.

    `format` is "int4", "uint4" or "fp4" (E2M1). Each word holds consecutive numbers along `axis`, the first in its
    lowest bits. With `interleaved` it holds its even ones and then its odd ones, as AWQ's words do.
    """
    if not isinstance(format, str) or format not in _FORMATS:
        refuse(format, "format", " or ".join(map(repr, _FORMATS)))
    axis = axis if type(axis) is int else as_integer(axis, "axis", least=-64)
    return Packed(words, Packing(format, axis, interleaved is not False and as_flag(interleaved, "interleaved")))


def scaled(data: Any, scales: Any, block: Sequence[int | None] | None = None, zero: Any = None) -> Scaled:
    """`(data - zero) * scales` as A or B of a GEMM, with one scale and zero point for each block of the data.

    `block` is a block's extent along each of the last axes, or None for all of an axis. The last blocks may be
    ragged. Without it, the scales broadcast as in numpy. A number as `zero` is compiled in.
    """
    if isinstance(data, Scaled | Elementwise):
        refuse(data, "the data of ck.scaled", "a tensor, or ck.packed of one")
    if is_scalar(zero) and not (is_real(zero) and abs(float(zero)) <= _LARGEST_ZERO):
        refuse(zero, "zero", "a finite number that float32 holds, or a tensor")
    return Scaled(data, scales, None if block is None else as_block(block), zero)


def as_block(block: Any) -> Block:
    if not isinstance(block, tuple | list):
        refuse(block, "block", "a tuple with an extent for each of the last axes, such as (1, 128)")
    return tuple(
        [x if x is None or (type(x) is int and x > 0) else as_integer(x, "a block's extent", 1) for x in block]
    )


@dataclass(frozen=True)
class Spread:
    """How an input covers its operand's last axes."""

    blocks: tuple[int, ...]  # along each, how many positions one of its numbers serves
    packing: Packing | None = None  # whose axis counts from the first

    def follows(self, axis: int) -> bool:
        """Whether it is as long as the operand along that axis of its own."""
        return self.blocks[axis] == 1 and not (self.packing and self.packing.axis == axis)

    def unpacked(self, shape: Sequence[int], word: DType) -> tuple[int, ...]:
        return tuple(n * word.bits // 4 if self.packing and self.packing.axis == i else n for i, n in enumerate(shape))


@dataclass(frozen=True, kw_only=True)
class Quantized(Operand):
    """Its inputs are the data, then any scales, then any tensor of zero points. Its value is an f32."""

    spreads: tuple[Spread, ...]  # of each input
    zero: float = 0.0  # if that is no tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spreads[0].unpacked(self.tensor.shape_at({}), self.tensor.dtype)

    def labels_of(self, number: int, labels: Sequence[str], fixed: str) -> tuple[str, ...]:
        """An input's, given the operand's. An axis that is packed or in blocks gets the label `fixed`."""
        spread = self.spreads[number]
        own = zip(spread.blocks, labels[len(labels) - len(spread.blocks) :], strict=True)
        return tuple("" if not (block and x) else x if spread.follows(i) else fixed for i, (block, x) in enumerate(own))

    def fixed_labels(self, labels: Sequence[str]) -> Iterator[str]:
        """Those whose size cannot be left to run time, since an input's size is a fraction of it."""
        for spread in self.spreads:
            own = zip(spread.blocks, labels[len(labels) - len(spread.blocks) :], strict=True)
            yield from (x for i, (block, x) in enumerate(own) if block and not spread.follows(i))


def describe_factors(a: Any, b: Any, names: Sequence[str] = "ab") -> tuple[Operand, Operand]:
    """A and B of a GEMM, either of which may be quantised."""
    if not any(isinstance(x, Scaled | Packed) for x in (a, b)):
        return describe_operand(a, names[0]), describe_operand(b, names[1])
    first, second = (_beside_quantized(x, name) for x, name in zip((a, b), names, strict=True))
    return first, second


def result_type(a: Operand, b: Operand) -> DType | None:
    """Beside quantised weights, the activations' type. None leaves it to the usual rule."""
    plain = [x.dtype for x in (a, b) if not isinstance(x, Quantized)]
    return plain[0] if len(plain) == 1 and plain[0].bits >= 16 else None


def _beside_quantized(value: Any, name: str) -> Operand:
    if isinstance(value, Scaled):
        return _describe_scaled(value, name)
    if not isinstance(value, Packed) and (plain := describe_operand(value, name)).dtype is not i8:
        check_among(plain.dtype, _FLOATS, f"{name}, beside a quantised operand")
        return plain
    if isinstance(value, Elementwise):
        raise OperandError(f"{name} is rounded to i8 beside a quantised operand. Give ck.elementwise a float dtype=.")
    tensor, packing, shape = _stored(value, name, (i8,))
    return Quantized((tensor,), f32, spreads=(Spread((1,) * len(shape), packing),))


def _stored(value: Any, name: str, types: Sequence[DType]) -> tuple[TensorType, Packing | None, tuple[int, ...]]:
    """A tensor as it lies in memory, how it is packed, and the shape of the numbers that it holds."""
    tensor = tensor_type(value.words if isinstance(value, Packed) else value, name)
    shape = tensor.shape_at({})
    if not isinstance(value, Packed):
        check_among(tensor.dtype, types, name)
        return tensor, None, shape
    check_among(tensor.dtype, _INTEGERS, f"{name}, in ck.packed")
    if not -len(shape) <= value.packing.axis < len(shape):
        raise OperandError(f"{name} has shape {shape}, so it cannot be packed along axis {value.packing.axis}.")
    packing = Packing(value.packing.format, value.packing.axis % len(shape), value.packing.interleaved)
    shape = Spread((), packing).unpacked(shape, tensor.dtype)
    check_extents(shape, f"{name}, unpacked,")
    return tensor, packing, shape


def _describe_scaled(value: Scaled, name: str) -> Quantized:
    data, packing, shape = _stored(value.data, name, (*_FLOATS, i8, u8))
    if value.block is not None and len(value.block) > len(shape):
        raise OperandError(f"{name} has shape {shape}, but block={value.block} has {len(value.block)} axes.")
    inputs: list[TensorType | DType] = [data]
    spreads = [Spread((1,) * len(shape), packing)]
    if isinstance(value.scales, Composite):
        refuse(value.scales, f"{name}'s scales", "a tensor or a number")
    scales = f32 if is_scalar(value.scales) else tensor_type(value.scales, f"{name}'s scales")
    if isinstance(scales, TensorType) and scales.dtype not in (*_FLOATS, e8m0):
        remedy = "View MX's bytes as float8_e8m0fnu." if scales.dtype is u8 else "Convert them to float32."
        raise OperandError(f"{name}'s scales are {scales.dtype}, and must be floats of up to 32 bits. {remedy}")
    inputs.append(scales)
    spreads.append(Spread(_blocks(getattr(scales, "shape", ()), shape, value.block, f"{name}'s scales", False)))
    if value.zero is None or is_scalar(value.zero):
        return Quantized(tuple(inputs), f32, spreads=tuple(spreads), zero=float(value.zero or 0))
    zeros, packing, counts = _stored(value.zero, f"{name}'s zero points", (*_INTEGERS, f32, f16, bf16))
    spreads.append(Spread(_blocks(counts, shape, value.block, f"{name}'s zero points", True), packing))
    return Quantized((*inputs, zeros), f32, spreads=tuple(spreads))


def _blocks(
    given: Sequence[Extent], shape: Sequence[int], block: Block | None, what: str, broadcasts: bool
) -> tuple[int, ...]:
    """For `Spread`. Along the axes that `block` leaves out, and with `broadcasts` along all, a size may be 1."""
    named = len(block or ())
    extents = [*[1] * (len(shape) - named), *(x or WHOLE for x in block or ())]
    counts = [-(-n // x) if x else 1 for n, x in zip(shape, extents, strict=True)]
    skipped, found = len(shape) - len(given), []
    for axis, size in enumerate([*[1] * skipped, *given][: len(shape)]):
        may_be_one = broadcasts or axis < len(shape) - named
        found.append(extents[axis] if size == counts[axis] else WHOLE if size == 1 and may_be_one else -1)
    if skipped >= 0 and -1 not in found:
        return tuple(found[skipped:])
    if block is None:
        raise OperandError(
            f"{what} have shape {tuple(given)}, which does not broadcast to the data's {tuple(shape)}. "
            "For one in each block of the data, pass block=."
        )
    is_transposed = tuple(given[-2:]) == tuple(counts[:-3:-1]) and len(given) > 1
    raise OperandError(
        f"{what} have shape {tuple(given)}, but data of shape {tuple(shape)} in blocks of {block} needs "
        f"{tuple(counts)}.{' Transpose them, which makes no copy.' * is_transposed}"
    )
