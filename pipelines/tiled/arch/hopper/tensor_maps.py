"""Tensor maps, by which TMA moves boxes between a tensor and shared memory.

Each workgroup builds its own as it starts, and keeps them in a workspace. So a launch passes only addresses and sizes,
and the host does nothing for them, however it launches.
"""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler.dialects import arith, llvm

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.arch.hopper import ptx
from ck_mlir.pipelines.tiled.arch.hopper.boxes import TensorMap
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.layout import Place
from ck_mlir.pipelines.tiled.lang.memory import WIDEST, Lds
from ck_mlir.pipelines.tiled.lang.view import Point
from ck_mlir.symbolic import Index, Mask, index, within

WORKSPACE, MAP_BYTES = "_tensor_maps", 128  # its elements are bytes
_WARPGROUP_WARPS = 4
_UNSIGNED = {1: 0, 2: 1, 4: 2, 8: 4}  # PTX's code for the type of each size
_SWIZZLE = {16: 0, 32: 1, 64: 2, 128: 3}  # and for the swizzle of each length of line


class TensorMaps:
    """All threads make this as the kernel starts, and then pass a barrier.

    `load` and `store` are for one thread, such as `ptx.elected` picks.
    """

    def __init__(
        self, kernel: KernelBuilder, lds: Lds, scratch: int, maps: Sequence[TensorMap], later: bool = False
    ) -> None:
        """They take `scratch_bytes` of `lds` from the byte `scratch` on, until they are built.

        That is now, and takes over a microsecond. With `later`, the last warpgroup calls `build` after the barrier,
        while the others go on. Those bytes then stay taken, and a thread calls `wait` before it uses a map.
        """
        self.kernel, self._builder, self._lds, self._scratch = kernel, kernel.builder, lds, scratch
        maps, self._addresses = _with_edges(maps), dict[TensorMap, Value]()
        for number, tensor_map in enumerate(maps):
            end = (kernel.workgroup * len(maps) + number + 1) * MAP_BYTES - 1
            address = llvm.ptrtoint(mlir.integer(64), kernel.memory.pointer(WORKSPACE, end))
            self._addresses[tensor_map] = arith.andi(address, mlir.constant(-MAP_BYTES, address.type))
        self._warps = min(len(maps), _WARPGROUP_WARPS if later else kernel.threads // kernel.target.wave_size)
        self._ready = lds.start + scratch + len(maps) * MAP_BYTES if later else None
        if self._ready is None:
            self.build()
            return
        with self._builder.when(self._is_builder(0)), ptx.elected(self._builder):
            ptx.instruction(f"mbarrier.init.shared::cta.b64 [$0], {self._warps};", self._builder.integer(self._ready))

    @staticmethod
    def scratch_bytes(maps: Sequence[TensorMap]) -> int:
        return len(_with_edges(maps)) * MAP_BYTES + WIDEST

    @staticmethod
    def workspace_bytes(maps: Sequence[TensorMap] | int, workgroups: Index) -> Index:
        """With room to align them. A count of maps is enough if none has a spare axis."""
        return (workgroups * (maps if isinstance(maps, int) else len(_with_edges(maps))) + 1) * MAP_BYTES

    def _is_builder(self, number: int) -> Mask:
        """They are the last warps, since the first one sets up the barriers."""
        kernel = self.kernel
        return within(kernel.uniform_thread() - (kernel.threads - (number + 1) * kernel.target.wave_size), 1)

    def build(self) -> None:
        for warp in range(self._warps):
            with self._builder.when(self._is_builder(warp)):
                own = list(enumerate(self._addresses.items()))[warp :: self._warps]
                for number, (tensor_map, address) in own:
                    self._write(tensor_map, self._scratch + number * MAP_BYTES, address)
                for _, (_, address) in own:
                    ptx.instruction("fence.proxy.tensormap::generic.acquire.gpu [$0], 128;", address)
                # ptxas does not wait for that fence unless a bulk group follows it (Triton's pull request 7293).
                ptx.commit_stores()
                ptx.wait_for_stores(0)
                for _, (_, address) in own:
                    ptx.instruction("prefetch.tensormap [$0];", address)
                if self._ready is not None:
                    self.kernel.wave_barrier()
                    with ptx.elected(self._builder):
                        ptx.arrive(self._builder.integer(self._ready))

    def wait(self) -> None:
        if self._ready is not None:
            ptx.wait(self._builder.integer(self._ready), self._builder.integer(0))

    def _write(self, tensor_map: TensorMap, scratch: int, address: Value) -> None:
        kernel, lds, integer, view = self.kernel, self._lds, self._builder.integer, tensor_map.matrices
        draft, dimensions = integer(lds.start + scratch), tensor_map.dimensions()

        def put(field: str, *settings: int, value: Value | None = None) -> None:
            operands = [draft] if value is None else [draft, value]
            texts = ", ".join([*map(str, settings), *["$1"] * (len(operands) - 1)])
            bits = operands[-1].type.width
            ptx.instruction(f"tensormap.replace.tile.{field}.shared::cta.b1024.b{bits} [$0], {texts};", *operands)

        lane = kernel.thread % kernel.target.wave_size
        ptx.instruction("st.shared.b32 [$0], 0;", integer(lds.start + scratch + lane * 4))
        kernel.wave_barrier()
        with ptx.elected(self._builder):
            first = kernel.memory.pointer(view.tensor, view.start if view.is_single else index(0))
            put("global_address", value=llvm.ptrtoint(mlir.integer(64), first))
            put("rank", len(dimensions) - 1)
            put("elemtype", _UNSIGNED[view.dtype.size])
            put("swizzle_mode", _SWIZZLE[tensor_map.slabs.line_bytes])
            for number, (extent, stride, box) in enumerate(dimensions):
                put("global_dim", number, value=integer(extent))
                put("box_dim", number, value=integer(box))
                put("element_stride", number, 1)
                if number:
                    put("global_stride", number - 1, value=integer(stride * view.dtype.size, 64))
        kernel.wave_barrier()
        ptx.instruction(
            "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [$0], [$1], 128;",
            address,
            draft,
        )

    def _operands(self, tensor_map: TensorMap, tile: Index, at: Point, corner: Place) -> list[Value]:
        """A box's place in shared memory, its map, and its coordinates."""
        integer, address, box = self._builder.integer, self._addresses[tensor_map], corner.from_origin(at)
        if edge := tensor_map.edge:
            address = arith.select(self._builder.test(tensor_map.is_whole(box)), address, self._addresses[edge])
        place = integer(tile + tensor_map.slabs.unswizzled(corner))
        return [place, address, *map(integer, tensor_map.coordinates(box))]

    def load(self, tensor_map: TensorMap, tile: Index, at: Point, barrier: Value, rank: Index | int = 0) -> None:
        """Start to fill the tile at that address with the one that begins at `at`. What is masked becomes zero.

        Its `loaded_bytes` count towards `barrier`. With sharers, which are the whole cluster, both go for each of them.
        """
        everyone = [mlir.constant(2**tensor_map.sharers - 1, mlir.integer(16))] if tensor_map.sharers > 1 else []
        for corner in tensor_map.boxes(index(rank if everyone else 0)):
            operands = self._operands(tensor_map, tile, at, corner)
            (kind, box), count = _texts(operands), len(operands)
            kind += ".shared::cluster.global.mbarrier::complete_tx::bytes" + ".multicast::cluster" * len(everyone)
            text = f"{kind} [$0], {box}, [${count}]{f', ${count + 1}' * len(everyone)};"
            with self._builder.when(tensor_map.is_wanted(corner.from_origin(at))):
                ptx.instruction(text, *operands, barrier, *everyone)

    def store(self, tensor_map: TensorMap, tile: Index, at: Point) -> None:
        """Start to write the tile at that address, where the mask holds. `ptx.commit_stores` groups these."""
        for corner in tensor_map.boxes(index(0)):
            kind, box = _texts(operands := self._operands(tensor_map, tile, at, corner))
            ptx.instruction(f"{kind}.global.shared::cta.bulk_group {box}, [$0];", *operands)


def _with_edges(maps: Sequence[TensorMap]) -> list[TensorMap]:
    return list(dict.fromkeys([*maps, *(x.edge for x in maps if x.edge)]))


def _texts(operands: Sequence[Value]) -> tuple[str, str]:
    """The instruction's name as far as its rank, and its operand for the box."""
    coordinates = ", ".join(f"${i}" for i in range(2, len(operands)))
    return f"cp.async.bulk.tensor.{len(operands) - 2}d", f"[$1, {{{coordinates}}}]"
