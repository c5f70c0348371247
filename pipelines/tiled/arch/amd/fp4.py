"""gfx950's conversion of two fp4 numbers to bf16, which also applies their E8M0 scale."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from iree.compiler.dialects import arith, rocdl

from ck_mlir import mlir
from ck_mlir.dtypes import bf16, e8m0, f32, fp4
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.graph.nodes import Apply, Load, Node
from ck_mlir.pipelines.tiled.lang import small_floats, vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.narrow import Bytewise, Nibble
from ck_mlir.symbolic import Index


@dataclass(frozen=True, eq=False)
class ScaledFp4(Bytewise):
    """Its operands are a `Nibble`, that one's words, and the `Load` of its scale."""

    @staticmethod
    def of(node: Node) -> ScaledFp4 | None:
        """For the product of those two in f32."""
        if not (isinstance(node, Apply) and node.name == "arith.mulf"):
            return None
        code, scale = (x.operands[0] if isinstance(x, Apply) and x.name == "arith.extf" else x for x in node.operands)
        if not (isinstance(code, Nibble) and isinstance(scale, Load) and scale.type == mlir.element(e8m0)):
            return None
        return ScaledFp4(mlir.element(bf16), operands=(code, code.operands[0], scale))

    def emit(self, kernel: KernelBuilder, operands: Sequence[Value], points: Sequence[Mapping[str, Index]]) -> Value:
        (code, _, scale), (codes, words, exponents) = self.operands, operands
        assert isinstance(code, Nibble) and isinstance(scale, Load)
        dwords, bits = code.in_dwords(words, points) or (None, [])
        scales = [(scale.offset.substitute(at), scale.mask.substitute(at)) for at in points]
        are_bytes = bits and all(x % 8 == 0 for x in bits[::2]) and [x + 4 for x in bits[::2]] == bits[1::2]
        if not (are_bytes and scales[::2] == scales[1::2]):
            product = arith.mulf(small_floats.decode(codes, fp4, False), small_floats.decode(exponents, e8m0, False))
            return arith.truncf(vectors.of(len(points), self.type), product)
        pairs = []
        for element in range(0, len(points), 2):
            # It reads only the exponent's bits, in which all ones mean NaN.
            exponent = arith.extui(mlir.integer(32), vectors.item(exponents, element))
            factor = arith.bitcast(mlir.element(f32), arith.shli(exponent, kernel.builder.integer(23)))
            source, byte = vectors.item(dwords, bits[element] // 32), bits[element] // 8 % 4
            pairs.append(rocdl.cvt_scalef32_pk_bf16_fp4(vectors.of(2, self.type), source, factor, byte))
        return vectors.join(pairs)
