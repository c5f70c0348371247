"""One step's block scales on AMD's chips. They go straight from memory to registers, a step ahead of their use."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.arch.amd.matrix import Exponent
from ck_mlir.pipelines.tiled.graph.gemm import K
from ck_mlir.pipelines.tiled.graph.nodes import Node, loads, substituted
from ck_mlir.pipelines.tiled.kernels.contraction.amd_slices import Slices
from ck_mlir.pipelines.tiled.kernels.contraction.block_scales import ScaleLoader, guarded_by_blocks
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.layout import Layout
from ck_mlir.pipelines.tiled.lang.tile import Tile
from ck_mlir.pipelines.tiled.lang.tile_view import TileView
from ck_mlir.pipelines.tiled.lang.tiling import Tiling
from ck_mlir.pipelines.tiled.lang.view import Point
from ck_mlir.symbolic import Index, variable
from ck_mlir.targets import MX_BLOCK

_BYTES, _E8M0_OF_ONE = 4, 127  # a register holds so many scales


class SumScales:
    """f32 scales, in the accumulators' layout."""

    def __init__(self, kernel: KernelBuilder, tiling: Tiling, slices: Slices, accumulators: Layout, width: int) -> None:
        self._loader, self._slices, self._width = ScaleLoader(kernel, tiling, accumulators), slices, width

    def _starts(self, step: Index) -> list[Index]:
        slices = self._slices
        return [step * slices.step + first * slices.depth for first in range(0, slices.count, slices.per_block)]

    def fetch(self, origin: Point, step: Index) -> list[Value]:
        return [word for k in self._starts(step) for word in self._loader.fetch(origin, k)]

    def unpack(self, origin: Point, step: Index, fetched: Sequence[Value]) -> list[list[Tile]]:
        """By slice."""
        starts = self._starts(step)
        each = len(fetched) // len(starts)
        blocks = [self._loader.tiles(origin, k, fetched[i * each :], self._width) for i, k in enumerate(starts)]
        return [tiles for tiles in blocks for _ in range(self._slices.per_block)]


class Exponents:
    """E8M0 scales, in the bytes that a scaled MFMA picks them from."""

    def __init__(self, kernel: KernelBuilder, tiling: Tiling, slices: Slices, layouts: Sequence[Layout]) -> None:
        """`layouts` are those of A's and B's scales, for all of a wave's fragments."""
        assert tiling.problem.scales
        self._kernel, self._slices, self._layouts = kernel, slices, layouts
        in_blocks = {K: variable(K) * MX_BLOCK}
        nodes = tiling.problem.scales.a, tiling.problem.scales.b
        self._nodes = [x and substituted(guarded_by_blocks(x, tiling), in_blocks) for x in nodes]
        is_missing = None in nodes  # a constant there would be read as a float
        self._one = kernel.opaque(kernel.builder.integer(_E8M0_OF_ONE)) if is_missing else None

    def _views(self, origin: Point, step: Index) -> Iterator[tuple[int, Node, TileView]]:
        at = {**origin, K: step * (self._slices.step // MX_BLOCK)}
        for operand, node in enumerate(self._nodes):
            if node:
                yield operand, node, TileView(self._kernel, self._layouts[operand], K, self._slices.count, at)

    def fetch(self, origin: Point, step: Index) -> list[Value]:
        return [word for _, node, view in self._views(origin, step) for word in view.fetch(loads(node))]

    def unpack(self, origin: Point, step: Index, fetched: Sequence[Value]) -> dict[tuple[int, int, int], Exponent]:
        """By operand, repeat and slice."""
        count, words, found = self._slices.count, iter(fetched), {}
        for operand, layout in enumerate(self._layouts):
            for repeat, k_slice in itertools.product(range(layout.register_count // count), range(count)):
                found[operand, repeat, k_slice] = Exponent(self._one, 0)
        for operand, node, view in self._views(origin, step):
            view.receive(loads(node), words)
            for repeat, run in enumerate(view.evaluate(node).broadcast(self._layouts[operand], count).runs):
                registers = list(map(_in_register, vectors.split(run, min(count, _BYTES))))
                for k_slice in range(count):
                    found[operand, repeat, k_slice] = Exponent(registers[k_slice // _BYTES], k_slice % _BYTES)
        return found


def _in_register(scales: Value) -> Value:
    """Any bytes after them are undefined."""
    count = vectors.length(scales)
    return vectors.bitcast(vectors.take(scales, [*range(count), *[-1] * (_BYTES - count)]), mlir.integer(32))
