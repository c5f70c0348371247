"""From a warpgroup's registers to a tensor, through shared memory. TMA writes it while the warpgroup goes on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ck_mlir.dtypes import DType
from ck_mlir.pipelines.tiled.arch.hopper import ptx
from ck_mlir.pipelines.tiled.arch.hopper.boxes import TensorMap
from ck_mlir.pipelines.tiled.arch.hopper.matrix import WARP, WARPGROUP
from ck_mlir.pipelines.tiled.arch.hopper.slabs import LINE_BYTES, Slabs
from ck_mlir.pipelines.tiled.arch.hopper.tensor_maps import TensorMaps
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.memory import Lds
from ck_mlir.pipelines.tiled.lang.shared import SharedTile
from ck_mlir.pipelines.tiled.lang.tile import Tile
from ck_mlir.pipelines.tiled.lang.view import Point
from ck_mlir.symbolic import Index, within


def part_slabs(extents: Mapping[str, int], along: str, dtype: DType) -> Slabs:
    """For parts of these two extents, in a tensor that is contiguous along that axis."""
    (across,) = extents.keys() - {along}
    return Slabs(along, extents[along], across, extents[across], dtype, min(extents[along] * dtype.size, LINE_BYTES))


@dataclass(frozen=True)
class TmaStores:
    """One warpgroup's. It hands over a tile in batches of parts, each of which is in a wgmma accumulator's layout."""

    kernel: KernelBuilder
    lds: Lds
    maps: TensorMaps
    tensor_map: TensorMap  # of one part
    start: Index  # of this warpgroup's buffers in `lds`
    buffers: int
    batch: int  # the most parts in one
    thread: Index  # as `uniform_thread` gives it

    def put(self, number: int, parts: Sequence[tuple[Tile, Point]]) -> None:
        """The batch of that number within a tile, with where each part begins in the tensor."""
        kernel, slabs = self.kernel, self.tensor_map.slabs
        starts = [self.start + (number % self.buffers * self.batch + i) * slabs.bytes for i in range(len(parts))]
        if number == 0 or number >= self.buffers:
            with self._leader():
                ptx.wait_for_stores(0 if number == 0 else self.buffers - 1)
            self._barrier()
        for start, (tile, _) in zip(starts, parts, strict=True):
            if slabs.dtype.size == 2:
                self._write_matrices(tile, start)
            else:
                SharedTile(kernel, self.lds, start, slabs.dtype, slabs.address, slabs.along, kernel.thread).write(tile)
        ptx.publish()
        self._barrier()
        with self._leader():
            for start, (_, at) in zip(starts, parts, strict=True):
                self.maps.store(self.tensor_map, self.lds.start + start, at)
            ptx.commit_stores()

    def finish(self) -> None:
        """Call this last. Shared memory must outlive the stores."""
        with self._leader():
            ptx.wait_for_stores(0)

    def _write_matrices(self, tile: Tile, start: Index) -> None:
        """stmatrix takes four 8 x 8 matrices, and from each eight lanes the addresses of one's lines."""
        layout, slabs, thread = tile.layout, self.tensor_map.slabs, self.kernel.thread
        words = vectors.items(vectors.bitcast(vectors.join(tile.runs), vectors.words(2 * layout.register_count)))
        transposed = "" if layout.vector_width(slabs.along) > 1 else ".trans"
        for first in range(0, len(words), 4):
            corner = layout.at(thread // WARP * WARP, 2 * first + thread % WARP // 8 * 2)
            address = self.lds.start + start + slabs.address(corner.shifted({slabs.across: thread % 8}))
            ptx.instruction(
                f"stmatrix.sync.aligned.m8n8.x4{transposed}.shared.b16 [$0], {{$1, $2, $3, $4}};",
                self.kernel.builder.integer(address),
                *words[first : first + 4],
            )

    @contextmanager
    def _leader(self) -> Iterator[None]:
        builder = self.kernel.builder
        with builder.when(within(self.thread % WARPGROUP, 1)), ptx.elected(builder):
            yield

    def _barrier(self) -> None:
        ptx.warpgroup_barrier(self.kernel.builder, self.thread // WARPGROUP)
