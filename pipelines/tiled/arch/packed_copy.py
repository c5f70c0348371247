"""The copy for 4-bit numbers that are packed along K, and unpacked on the way to LDS."""

from __future__ import annotations

import math
from functools import cached_property

from ck_mlir.pipelines.tiled.arch.block_copy import BlockCopy
from ck_mlir.pipelines.tiled.graph.gemm import K
from ck_mlir.pipelines.tiled.graph.nodes import Load
from ck_mlir.pipelines.tiled.lang.layout import Layout
from ck_mlir.pipelines.tiled.lang.memory import WIDEST
from ck_mlir.pipelines.tiled.lang.tiling import packed_words
from ck_mlir.pipelines.tiled.lang.view import access_of
from ck_mlir.targets import CACHE_LINE

_PER_ACCESS = 2 * WIDEST  # nibbles


class PackedCopy(BlockCopy):
    """A thread takes as many k of a row as one load gives. Neighbouring threads take neighbouring words."""

    @cached_property
    def _words(self) -> Load:
        words = packed_words(self.operand.node)
        assert words
        return words

    @cached_property
    def vector_width(self) -> int:
        share = 1 << max(self.operand.rows * self.depth // self.threads, 1).bit_length() - 1
        widest = access_of(self._words, K, min(_PER_ACCESS, self.depth, share)).positions
        return max(widest, WIDEST // self.operand.dtype.size)

    @property
    def _abreast(self) -> int:
        """Where the words run along the rows, as GPTQ's do, a thread stays in its row and so keeps its zero point."""
        lies_along_k = access_of(self._words, K, _PER_ACCESS).elements > 1
        return 1 if lies_along_k else math.gcd(self.operand.rows, self.threads, CACHE_LINE)

    @cached_property
    def layout(self) -> Layout:
        axis, width = self.operand.axis, self.vector_width
        line = (
            Layout().in_registers(K, width).across_threads(axis, self._abreast).across_threads(K, self.depth // width)
        )
        rounds = -(-self.operand.rows * self.depth // (width * self.threads))
        return line.across_threads(axis, -(-rounds * self.threads // line.thread_count))
