"""Which narrow types hold every value of an expression, and the cheapest way to compute it in one of them."""

from __future__ import annotations

import math

import ml_dtypes

from ck_mlir import mlir
from ck_mlir.dtypes import DType, bf16, e8m0, f16, f32, fp4, fp8_fnuz, fp8_ocp, i8
from ck_mlir.pipelines.tiled.graph.nodes import Apply, Constant, Load, Node, Position, replaced, walk
from ck_mlir.pipelines.tiled.lang.narrow import Halved, Nibble
from ck_mlir.targets import Target

_FROM_INTEGERS = ("arith.sitofp", "arith.uitofp")
_F16_OF_1024 = 0x6400  # its last place is 1, so a byte that is put into it is added to it


def is_op(node: Node, *names: str) -> bool:
    return isinstance(node, Apply) and node.name in names


def apply(name: str, *operands: Node | float, to: mlir.Type | None = None) -> Node:
    """Numbers take the first operand's type, and so does the result unless `to` gives it another."""
    first = operands[0]
    assert isinstance(first, Node)
    nodes = tuple(x if isinstance(x, Node) else Constant(first.type, x) for x in operands)
    return Apply(to or first.type, f"arith.{name}", operands=nodes)


def unextended(node: Node) -> Node:
    while is_op(node, "arith.extf"):
        node = node.operands[0]
    return node


def own_type(node: Node) -> DType:
    """The type that it has before any extension."""
    return mlir.dtype_of(unextended(node).type)


def whole_range(node: Node) -> tuple[int, int] | None:
    """The least and the greatest value of a float that is known to be a whole number."""
    if isinstance(node, Constant) and float(node.value).is_integer():
        return int(node.value), int(node.value)
    if isinstance(node, Apply) and node.name in _FROM_INTEGERS and node.type.width >= 32:
        count = 2 ** node.operands[0].type.width
        return (0, count - 1) if node.name == "arith.uitofp" else (-count // 2, count // 2 - 1)
    if is_op(node, "arith.subf") and (x := whole_range(node.operands[0])) and (y := whole_range(node.operands[1])):
        return x[0] - y[1], x[1] - y[0]
    return None


def fits(node: Node, dtype: DType, target: Target) -> bool:
    """Whether `converted` can give it in that type with no loss."""
    own = own_type(node)
    if own is dtype:
        return True
    if dtype is fp4 or (dtype.is_fp8 and dtype not in target.fp8):
        return False
    if ends := whole_range(node):
        limit = 2 ** (ml_dtypes.finfo(dtype.numpy).nmant + 1) if dtype.is_float else 0
        least, greatest = (-limit, limit) if dtype.is_float else dtype.limits
        return least <= ends[0] and ends[1] <= greatest
    if is_op(node, "arith.mulf") and own_type(node.operands[1]) is e8m0 and dtype is bf16:
        return fits(node.operands[0], bf16, target)  # which has the exponents of f32
    return dtype.holds(own)


def is_halved(own: DType, dtype: DType, target: Target) -> bool:
    """Whether `converted` gives half the value."""
    return (own, dtype) == (fp8_ocp, fp8_fnuz) and dtype in target.fp8


def converted(node: Node, dtype: DType, target: Target) -> Node:
    node = _with_nibbles(unextended(node))
    own, result = mlir.dtype_of(node.type), mlir.element(dtype)
    if own is dtype:
        return node
    if is_halved(own, dtype, target):
        return Halved(result, operands=(node,))
    if dtype is i8:
        return _as_i8(node)
    if dtype is f16 and whole_range(node) and (by_bits := _whole_as_f16(node)):
        return by_bits
    wide = node if own is f32 else apply("extf", node, to=mlir.element(f32))
    if dtype is bf16 and target.is_amd and not target.rounds_to_bf16:
        upper = apply("shrui", apply("bitcast", wide, to=mlir.integer(32)), 16)
        return apply("bitcast", apply("trunci", upper, to=mlir.integer(16)), to=result)
    return wide if dtype is f32 else apply("extf" if dtype.bits > 32 else "truncf", wide, to=result)


def _with_nibbles(root: Node) -> Node:
    """With each 4-bit field of a word in a byte, which is the narrowest thing that a register holds."""
    new: dict[Node, Node] = {}
    for node in walk([root]):
        field = node.operands[0] if is_op(node, "arith.bitcast", *_FROM_INTEGERS) else None
        if field is None or not (source := _word_and_bit(field)):
            continue
        if is_op(node, "arith.bitcast"):
            new[node] = Nibble(node.type, operands=source)
            continue
        code = Nibble(mlir.integer(8), operands=source)
        if is_op(node, "arith.uitofp"):
            new[node] = apply("uitofp", code, to=node.type)
        else:
            new[node] = apply("subf", apply("uitofp", apply("xori", code, 8), to=node.type), 8)
    return replaced(root, new)


def _word_and_bit(field: Node) -> tuple[Load, Position] | None:
    if not (is_op(field, "arith.trunci") and field.type.width == 4 and is_op(field.operands[0], "arith.shrui")):
        return None
    word, bit = field.operands[0].operands
    if isinstance(word, Load) and isinstance(bit, Position) and bit.index.is_multiple_of(4):
        return (word, bit) if bit.index.low >= 0 and bit.index.high < word.type.width else None
    return None


def _as_i8(node: Node) -> Node:
    """Of a whole number. Its parts may wrap, if it fits."""
    byte = mlir.integer(8)
    if isinstance(node, Constant):
        return Constant(byte, (int(node.value) + 128) % 256 - 128)
    if is_op(node, "arith.subf"):
        return apply("subi", *map(_as_i8, node.operands))
    (x,) = node.operands
    extension = "extui" if is_op(node, "arith.uitofp") else "extsi"
    return x if x.type == byte else apply("trunci" if x.type.width > 8 else extension, x, to=byte)


def _whole_as_f16(node: Node) -> Node | None:
    """A byte minus zero points, by one subtraction for each pair of elements and no conversion."""
    zeros: list[Node] = []
    while is_op(node, "arith.subf"):
        node, zero = node.operands
        zeros.append(zero)
    small = all(max(map(abs, whole_range(zero) or [math.inf])) <= 256 for zero in zeros) and len(zeros) <= 2
    if not (small and is_op(node, *_FROM_INTEGERS) and node.operands[0].type.width == 8):
        return None
    is_signed, half = is_op(node, "arith.sitofp"), mlir.element(f16)
    code = apply("xori", node.operands[0], -128) if is_signed else node.operands[0]
    offset: Node = Constant(node.type, 1024 + 128 * is_signed)
    for zero in zeros:
        offset = apply("addf", offset, zero)
    biased = apply("bitcast", apply("ori", apply("extui", code, to=mlir.integer(16)), _F16_OF_1024), to=half)
    return apply("subf", biased, apply("truncf", offset, to=half))
