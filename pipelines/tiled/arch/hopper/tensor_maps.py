"""Tensor maps, by which TMA moves boxes between a tensor and shared memory.

They are constants of the kernel where the rows' lengths are. Otherwise each workgroup builds its own as it starts, and
keeps them in a workspace. So a launch passes only addresses and sizes, and the host does nothing for them.
"""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler.dialects import arith, llvm

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.arch.hopper import ptx
from ck_mlir.pipelines.tiled.arch.hopper.boxes import ADDRESS_BITS, ADDRESS_SHIFTS, TensorMap
from ck_mlir.pipelines.tiled.arch.hopper.fixed_maps import MAP_BYTES, address_of_anchor, address_of_table
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.layout import Place
from ck_mlir.pipelines.tiled.lang.memory import Lds
from ck_mlir.pipelines.tiled.lang.view import Point
from ck_mlir.symbolic import Index, Mask, all_of, index, within

WORKSPACE = "_tensor_maps"  # its elements are bytes


def usual_strides(maps: Sequence[TensorMap]) -> Mask | None:
    """Where it holds, the fixed maps serve and none is built. None if there are none."""
    return all_of(x.is_usual for x in maps) if all(x.usual_stride for x in maps) else None


class TensorMaps:
    """All threads make this as the kernel starts, and then pass a barrier.

    `load` and `store` are for one thread, such as `ptx.elected` picks.
    """

    def __init__(self, kernel: KernelBuilder, lds: Lds, scratch: int, maps: Sequence[TensorMap]) -> None:
        """Building them takes over a microsecond, and `scratch_bytes` of `lds` from the byte `scratch` on."""
        self.kernel, self._builder, self._lds, self._scratch = kernel, kernel.builder, lds, scratch
        maps, self._addresses = _with_edges(maps), dict[TensorMap, Value]()
        self._usual = usual_strides(maps)
        for number, tensor_map in enumerate(maps):
            self._addresses[tensor_map] = self._address(tensor_map, kernel.workgroup * len(maps) + number)
        if self._usual is None:
            self._build()
        elif not self._usual.is_always:
            self._builder.branch(self._usual, self._prefetch, self._build)
        elif maps:
            self._prefetch()

    def _address(self, tensor_map: TensorMap, place: Index) -> Value:
        """`place` is its own in the workspace."""
        builder, usual = self._builder, self._usual
        if usual is not None:
            fixed = arith.addi(address_of_table(tensor_map), builder.integer(tensor_map.height_number * MAP_BYTES, 64))
            if usual.is_always:
                return fixed
        end = llvm.ptrtoint(mlir.integer(64), self.kernel.memory.pointer(WORKSPACE, (place + 1) * MAP_BYTES - 1))
        built = arith.andi(end, mlir.constant(-MAP_BYTES, end.type))
        return built if usual is None else arith.select(builder.test(usual), fixed, built)

    def _prefetch(self) -> None:
        with self._builder.when(self._is_builder(0)), ptx.elected(self._builder):
            for address in self._addresses.values():
                ptx.instruction("prefetch.tensormap [$0];", address)

    @staticmethod
    def scratch_bytes(maps: Sequence[TensorMap]) -> int:
        return len(_with_edges(maps)) * MAP_BYTES

    @staticmethod
    def workspace_bytes(maps: Sequence[TensorMap], workgroups: Index) -> Index:
        """With room to align them."""
        return (workgroups * len(_with_edges(maps)) + 1) * MAP_BYTES

    def _is_builder(self, number: int) -> Mask:
        """They are the last warps, since the first one sets up the barriers."""
        kernel = self.kernel
        return within(kernel.uniform_thread() - (kernel.threads - (number + 1) * kernel.target.wave_size), 1)

    def _build(self) -> None:
        warps = min(len(self._addresses), self.kernel.threads // self.kernel.target.wave_size)
        for warp in range(warps):
            with self._builder.when(self._is_builder(warp)):
                own = list(enumerate(self._addresses.items()))[warp::warps]
                for number, (tensor_map, address) in own:
                    self._write(tensor_map, self._scratch + number * MAP_BYTES, address)
                for _, (_, address) in own:
                    ptx.instruction("fence.proxy.tensormap::generic.acquire.gpu [$0], 128;", address)
                # ptxas does not wait for that fence unless a bulk group follows it (Triton's pull request 7293).
                ptx.commit_stores()
                ptx.wait_for_stores(0)
                for _, (_, address) in own:
                    ptx.instruction("prefetch.tensormap [$0];", address)

    def _write(self, tensor_map: TensorMap, scratch: int, address: Value) -> None:
        kernel, lds, integer = self.kernel, self._lds, self._builder.integer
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
            put("global_address", value=address_of_anchor())
            put("rank", len(dimensions) - 1)
            put("elemtype", tensor_map.element_code)
            put("swizzle_mode", tensor_map.swizzle_code)
            for number, (extent, stride, box) in enumerate(dimensions):
                put("global_dim", number, value=integer(extent))
                put("box_dim", number, value=integer(box))
                put("element_stride", number, 1)
                if number:
                    put("global_stride", number - 1, value=integer(stride, 64))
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
        return [place, address, *self._coordinates(tensor_map, box)]

    def _coordinates(self, tensor_map: TensorMap, box: Point) -> list[Value]:
        builder, view, (along, across) = self._builder, tensor_map.matrices, tensor_map.coordinates(box)
        start = llvm.ptrtoint(mlir.integer(64), self.kernel.memory.pointer(view.tensor, view.start.substitute(box)))
        start = arith.subi(start, address_of_anchor())  # TMA's sums wrap round at 64 bits, as this does
        if self._usual is not None and tensor_map.skipped_rows != 0:
            skipped = builder.select(self._usual, tensor_map.skipped_rows, index(0))
            start = arith.subi(start, builder.integer(skipped * view.stride * view.dtype.size, 64))
            across += skipped
        parts = (arith.trunci(mlir.integer(32), arith.shrui(start, builder.integer(x, 64))) for x in ADDRESS_SHIFTS)
        ones = builder.integer(2**ADDRESS_BITS - 1)
        return [builder.integer(along), builder.integer(across), *(arith.andi(x, ones) for x in parts)]

    def load(self, tensor_map: TensorMap, tile: Index, at: Point, barrier: Value, rank: Index | int = 0) -> None:
        """Start to fill the tile at that address with the one that begins at `at`. What is masked becomes zero.

        Its `loaded_bytes` count towards `barrier`. With sharers, both go for each of them.
        """
        integer, sharers, spacing = self._builder.integer, tensor_map.sharers, tensor_map.spacing
        sharer, everyone = index(rank) // spacing % sharers, []
        if sharers > 1:
            ranks = arith.shli(integer(sum(1 << i * spacing for i in range(sharers))), integer(rank - sharer * spacing))
            everyone.append(arith.trunci(mlir.integer(16), ranks))
        for corner in tensor_map.boxes(sharer):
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
