"""One-dimensional vectors in registers. fp8 is held as i8, which every backend can move, and fp4 as i16."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, vector

from ck_mlir import mlir
from ck_mlir.mlir import Type, Value

_HIDDEN_FROM_IREE = {
    # On GPUs it would swap these for ones that drop NaN.
    "arith.maximumf": "llvm.intr.maximum",
    "arith.minimumf": "llvm.intr.minimum",
    # It reads -16 as 2^32 - 16, which 3 divides, and so would fold (144 - 16 * x) % 3 to 0.
    "arith.remui": "llvm.urem",
    "arith.remsi": "llvm.srem",
}


def of(length: int, element: Type) -> Type:
    return ir.VectorType.get([length], held_as(element))


def held_as(element: Type) -> Type:
    bits = {"f8": 8, "f4": 16}.get(str(element)[:2])
    return mlir.integer(bits) if bits else element


def length(value: Value) -> int:
    return int(value.type.shape[0])


def words(size: int) -> Type:
    """The type in which `size` bytes travel."""
    return mlir.integer(8 * size) if size <= 4 else of(size // 4, mlir.integer(32))


def bitcast(value: Value, result: Type) -> Value:
    return value if value.type == result else mlir.create("llvm.bitcast", result, value)


def resized(value: Value, result: Type) -> Value:
    """Unsigned integers in another width."""
    if value.type == result:
        return value
    return (arith.extui if result.element_type.width > value.type.element_type.width else arith.trunci)(result, value)


def apply(name: str, result: Type, *operands: Value, **attributes: Any) -> Value:
    """An element-wise op."""
    if name in _HIDDEN_FROM_IREE:
        return mlir.create(_HIDDEN_FROM_IREE[name], result, *operands)
    return mlir.create(name, result, *operands, **attributes)


def combine(name: str, x: Value, y: Value) -> Value:
    return apply(name, x.type, x, y)


def repeat(scalar: Value, count: int) -> Value:
    return vector.broadcast(of(count, scalar.type), scalar)


def pack(scalars: Sequence[Value]) -> Value:
    return vector.from_elements(of(len(scalars), scalars[0].type), list(scalars))


def item(value: Value, position: int) -> Value:
    return vector.extract(value, [], [position])


def items(value: Value) -> list[Value]:
    return [item(value, position) for position in range(length(value))]


def take(value: Value, positions: Sequence[int]) -> Value:
    return value if list(positions) == list(range(length(value))) else vector.shuffle(value, value, list(positions))


def join(parts: Sequence[Value]) -> Value:
    if len(parts) == 1:
        return parts[0]
    left, right = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
    return vector.shuffle(left, right, list(range(length(left) + length(right))))


def split(value: Value, size: int) -> list[Value]:
    return [take(value, range(start, start + size)) for start in range(0, length(value), size)]
