"""Which narrow types hold every value of an expression, and the cheapest way to compute it in one of them."""

from __future__ import annotations

from dataclasses import replace

import ml_dtypes

from ck_mlir import mlir
from ck_mlir.dtypes import DType, bf16, e8m0, f16, f32, fp4, fp8_fnuz, fp8_ocp, i8
from ck_mlir.pipelines.tiled.arch.amd.fp4 import ScaledFp4
from ck_mlir.pipelines.tiled.graph.expressions import apply, is_op, unextended
from ck_mlir.pipelines.tiled.graph.nodes import Apply, Constant, Load, Node, Position, replaced, walk
from ck_mlir.pipelines.tiled.lang.narrow import Halved, Nibble, TinyFp4
from ck_mlir.targets import Target

_FROM_INTEGERS = ("arith.sitofp", "arith.uitofp")
# The bits of the number whose last place is 1, so that a small integer which is put into them is added to it.
_UNIT_STEPS = {f16: (1024, 0x6400), bf16: (128, 0x4300)}


def own_type(node: Node) -> DType:
    """The type that it has before any extension."""
    return mlir.dtype_of(unextended(node).type)


def whole_range(node: Node) -> tuple[int, int] | None:
    """The least and the greatest value of a float that is known to be a whole number."""
    if isinstance(node, Constant) and float(node.value).is_integer():
        return int(node.value), int(node.value)
    if isinstance(node, Apply) and node.name in _FROM_INTEGERS and node.type.width >= 32:
        count = 16 if isinstance(node.operands[0], Nibble) else 2 ** node.operands[0].type.width
        return (0, count - 1) if node.name == "arith.uitofp" else (-count // 2, count // 2 - 1)
    if is_op(node, "arith.subf") and (x := whole_range(node.operands[0])) and (y := whole_range(node.operands[1])):
        return x[0] - y[1], x[1] - y[0]
    return None


def fits(node: Node, dtype: DType, target: Target) -> bool:
    """Whether `converted` can give it in that type with no loss."""
    own = own_type(node)
    if own is dtype or is_halved(own, dtype, target):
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
    subtracts_pairs = dtype is f16 or (dtype is bf16 and not target.is_amd)
    if subtracts_pairs and whole_range(node) and (by_bits := _whole_by_bits(node, dtype)):
        return by_bits
    if dtype is bf16 and target.widens_fp4 and (widened := ScaledFp4.of(node)):
        return widened
    if dtype is bf16 and not target.is_amd and (in_pairs := _fp4_by_bits(node)):
        return in_pairs
    wide = node if own is f32 else apply("extf", node, to=mlir.element(f32))
    if dtype is bf16 and target.is_amd and not target.rounds_to_bf16:
        upper = apply("shrui", apply("bitcast", wide, to=mlir.integer(32)), 16)
        return apply("bitcast", apply("trunci", upper, to=mlir.integer(16)), to=result)
    return wide if dtype is f32 else apply("extf" if dtype.bits > 32 else "truncf", wide, to=result)


def _with_nibbles(root: Node) -> Node:
    """With a `Nibble` for each 4-bit field of a word."""
    new: dict[Node, Node] = {}
    for node in walk([root]):
        field = node.operands[0] if is_op(node, "arith.bitcast", *_FROM_INTEGERS) else None
        if field is None or not (source := _word_and_bit(field)):
            continue
        if is_op(node, "arith.bitcast"):
            new[node] = Nibble(node.type, operands=source)
            continue
        is_signed = is_op(node, "arith.sitofp")
        code = apply("uitofp", Nibble(mlir.integer(8), is_signed, operands=source), to=node.type)
        new[node] = apply("subf", code, 8) if is_signed else code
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


def _fp4_by_bits(node: Node) -> Node | None:
    """An fp4 number, with or without an E8M0 scale, by products of pairs of bf16. Those keep subnormals."""
    code, *scales = node.operands if is_op(node, "arith.mulf") else (node,)
    code, result = unextended(code), mlir.element(bf16)
    if not (isinstance(code, Nibble) and own_type(code) is fp4 and all(own_type(x) is e8m0 for x in scales)):
        return None
    value = apply("mulf", TinyFp4(result, operands=(replace(code, type=mlir.integer(16)),)), 2.0**126)
    return apply("mulf", value, apply("truncf", *scales, to=result)) if scales else value


def _whole_by_bits(node: Node, dtype: DType) -> Node | None:
    """A small integer less its zero points, by one subtraction for each pair of elements and no conversion."""
    (base, bits), half, zeros = _UNIT_STEPS[dtype], mlir.integer(16), []
    while is_op(node, "arith.subf"):
        node, zero = node.operands
        zeros.append(zero)
    least, greatest = whole_range(node) or (0, base)
    sizes = [max(map(abs, whole_range(zero) or [base])) for zero in zeros]
    if not is_op(node, *_FROM_INTEGERS) or greatest - least >= base or sum(sizes) - least > base:
        return None
    (code,) = node.operands
    if isinstance(code, Nibble):
        biased: Node = replace(code, type=half, above=bits)
    else:
        biased = apply("xori", apply("extui", code, to=half), bits - least)
    offset: Node = Constant(node.type, base - least)
    for zero in zeros:
        offset = apply("addf", offset, zero)
    return apply(
        "subf", apply("bitcast", biased, to=mlir.element(dtype)), apply("truncf", offset, to=mlir.element(dtype))
    )
