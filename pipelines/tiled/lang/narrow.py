"""Nodes that work on the bytes of a whole run at once, where an element at a time would take many instructions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from iree.compiler.dialects import arith

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.graph.nodes import Load, Node, Position
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.symbolic import Index

_Points = Sequence[Mapping[str, Index]]  # of each element of the run


@dataclass(frozen=True, eq=False)
class Bytewise(Node):
    def emit(self, operands: Sequence[Value], points: _Points) -> Value:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Halved(Bytewise):
    """Half of an OCP E4M3 number, exactly, as an FNUZ one. The bits are the same, but for -0 and NaN."""

    def emit(self, operands: Sequence[Value], points: _Points) -> Value:
        words = _as_words(operands[0])
        low, one, sign = (_each_byte(x, words) for x in (0x7F, 0x01, 0x80))
        magnitude = arith.andi(words, low)
        is_nan = arith.andi(arith.shrui(arith.addi(magnitude, one), mlir.constant(7, words.type)), one)
        sign_unless_zero = arith.andi(arith.andi(arith.addi(magnitude, low), words), sign)
        return vectors.bitcast(arith.ori(arith.addi(magnitude, is_nan), sign_unless_zero), operands[0].type)


@dataclass(frozen=True, eq=False)
class Nibble(Bytewise):
    """Four bits of a loaded word, in a byte. Its operands are the `Load`, and the `Position` of the lowest bit."""

    def emit(self, operands: Sequence[Value], points: _Points) -> Value:
        (load, position), (words, shifts) = self.operands, operands
        assert isinstance(load, Load) and isinstance(position, Position)
        bits, result = [position.index.substitute(at) for at in points], vectors.of(len(points), self.type)
        if not all(x.is_constant for x in bits):
            shifted = arith.shrui(words, shifts)
            return arith.andi(
                arith.trunci(result, shifted) if load.type.width > 8 else shifted, mlir.constant(15, result)
            )
        sources = [(load.offset.substitute(at), load.mask.substitute(at)) for at in points]
        distinct, size = list(dict.fromkeys(sources)), load.type.width // 8
        in_bytes = vectors.of(len(distinct) * size, mlir.integer(8))
        packed = _as_words(vectors.bitcast(vectors.take(words, list(map(sources.index, distinct))), in_bytes))
        halves = (packed, arith.shrui(packed, mlir.constant(4, packed.type)))
        both = vectors.join([vectors.bitcast(arith.andi(x, _each_byte(0x0F, x)), in_bytes) for x in halves])
        places = zip(sources, map(int, bits), strict=True)
        return vectors.take(
            both, [(bit // 4 % 2 * len(distinct) + distinct.index(x)) * size + bit // 8 for x, bit in places]
        )


def _as_words(run: Value) -> Value:
    count = vectors.length(run)
    return run if count % 4 else vectors.bitcast(run, vectors.of(count // 4, mlir.integer(32)))


def _each_byte(byte: int, like: Value) -> Value:
    return mlir.constant(int.from_bytes([byte] * (like.type.element_type.width // 8), signed=True), like.type)
