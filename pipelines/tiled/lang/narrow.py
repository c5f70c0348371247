"""Nodes that work on the bytes of a whole run at once, where an element at a time would take many instructions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from iree.compiler.dialects import arith

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.graph.nodes import Load, Node, Position
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.symbolic import Index

_Points = Sequence[Mapping[str, Index]]  # of each element of the run


@dataclass(frozen=True, eq=False)
class Bytewise(Node):
    def emit(self, kernel: KernelBuilder, operands: Sequence[Value], points: _Points) -> Value:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Halved(Bytewise):
    """Half of an OCP E4M3 number, exactly, as an FNUZ one. The bits are the same, but for -0 and NaN."""

    def emit(self, kernel: KernelBuilder, operands: Sequence[Value], points: _Points) -> Value:
        words = _as_words(operands[0])
        low, one, sign = (_each_byte(x, words) for x in (0x7F, 0x01, 0x80))
        magnitude = arith.andi(words, low)
        is_nan = arith.andi(arith.shrui(arith.addi(magnitude, one), mlir.constant(7, words.type)), one)
        sign_unless_zero = arith.andi(arith.andi(arith.addi(magnitude, low), words), sign)
        return vectors.bitcast(arith.ori(arith.addi(magnitude, is_nan), sign_unless_zero), operands[0].type)


@dataclass(frozen=True, eq=False)
class TinyFp4(Bytewise):
    """An fp4 number times 2^-126, as a bf16: its fields in their new places. The operand has its code in 16 bits."""

    def emit(self, kernel: KernelBuilder, operands: Sequence[Value], points: _Points) -> Value:
        is_paired = len(points) % 2 == 0
        codes = (
            vectors.bitcast(operands[0], vectors.of(len(points) // 2, mlir.integer(32))) if is_paired else operands[0]
        )
        twice = arith.muli(codes, mlir.constant(1 << 12 | 1 << 6, codes.type))  # once for the sign, once for the rest
        fields = mlir.constant(0x81C081C0 - 2**32 if is_paired else 0x81C0 - 2**16, codes.type)
        return vectors.bitcast(arith.andi(twice, fields), vectors.of(len(points), self.type))


@dataclass(frozen=True, eq=False)
class Nibble(Bytewise):
    """Four bits of a loaded word, in 8 or 16. Its operands are the `Load`, and the `Position` of the lowest bit."""

    is_flipped: bool = False  # in its top bit, which adds 8 to a signed number
    above: int = 0  # the other bits of a result of 16

    def emit(self, kernel: KernelBuilder, operands: Sequence[Value], points: _Points) -> Value:
        result = vectors.of(len(points), self.type)
        if len(points) % 4 or (found := self.in_dwords(operands[0], points)) is None:
            codes = vectors.resized(arith.shrui(*operands), result)
            codes = arith.andi(codes, mlir.constant(15, result))
            return arith.xori(codes, mlir.constant(self.above | 8 * self.is_flipped, result))
        dwords, places = found
        dwords = arith.xori(dwords, _each_byte(0x88, dwords)) if self.is_flipped else dwords
        halves = [vectors.items(x) for x in (dwords, arith.shrui(dwords, mlir.constant(4, dwords.type)))]
        size = result.element_type.width // 8
        mask, above = (x * (0x01010101 if size == 1 else 0x00010001) for x in (15, self.above))
        sources = [(halves[bit // 4 % 2][bit // 32], bit // 8 % 4) for bit in places for _ in range(size)]
        gathered = (_gathered(kernel, sources[i : i + 4]) for i in range(0, len(sources), 4))
        return vectors.bitcast(vectors.pack([kernel.and_or(x, mask, above) for x in gathered]), result)

    def in_dwords(self, words: Value, points: _Points) -> tuple[Value, list[int]] | None:
        """The run's distinct words one after another, and where each nibble's bits begin, if that is constant."""
        load, position = self.operands
        assert isinstance(load, Load) and isinstance(position, Position)
        bits = [position.index.substitute(at) for at in points]
        if not all(x.is_constant for x in bits):
            return None
        sources = [(load.offset.substitute(at), load.mask.substitute(at)) for at in points]
        distinct, width = list(dict.fromkeys(sources)), load.type.width
        firsts = [*map(sources.index, distinct), *[0] * (-len(distinct) * width % 32 // width)]
        dwords = vectors.bitcast(vectors.take(words, firsts), vectors.of(len(firsts) * width // 32, mlir.integer(32)))
        return dwords, [distinct.index(x) * width + int(bit) for x, bit in zip(sources, bits, strict=True)]


def _gathered(kernel: KernelBuilder, sources: Sequence[tuple[Value, int]]) -> Value:
    """A dword of these four bytes, each of which is given by a dword and its place there."""
    dwords = list(dict.fromkeys(dword for dword, _ in sources))
    if len(dwords) <= 2:
        return kernel.pick_bytes(dwords[0], dwords[-1], [4 * dwords.index(x) + byte for x, byte in sources])
    low, high = (_gathered(kernel, [*sources[i : i + 2]] * 2) for i in (0, 2))
    return kernel.pick_bytes(low, high, [0, 1, 4, 5])


def _as_words(run: Value) -> Value:
    count = vectors.length(run)
    return run if count % 4 else vectors.bitcast(run, vectors.of(count // 4, mlir.integer(32)))


def _each_byte(byte: int, like: Value) -> Value:
    return mlir.constant(int.from_bytes([byte] * (like.type.element_type.width // 8), signed=True), like.type)
