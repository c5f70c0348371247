"""The main loop for NVIDIA's Hopper: asynchronous copies into a ring of stages, and wgmma."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import cast

from ck_mlir.dtypes import u8
from ck_mlir.errors import ScheduleError
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.arch.architectures import best_copy
from ck_mlir.pipelines.tiled.arch.hopper import ptx
from ck_mlir.pipelines.tiled.arch.hopper.cluster import HopperCluster
from ck_mlir.pipelines.tiled.arch.hopper.copies import TmaCopy, WgmmaCopy
from ck_mlir.pipelines.tiled.arch.hopper.matrix import WARP, WARP_ROWS, WARPGROUP
from ck_mlir.pipelines.tiled.arch.hopper.ring import BARRIER_BYTES, Ring
from ck_mlir.pipelines.tiled.arch.hopper.slabs import LINE_BYTES, SWIZZLE_BYTES
from ck_mlir.pipelines.tiled.arch.hopper.stores import TmaStores
from ck_mlir.pipelines.tiled.arch.hopper.tensor_maps import WORKSPACE, TensorMaps
from ck_mlir.pipelines.tiled.graph.gemm import K, M, N
from ck_mlir.pipelines.tiled.graph.nodes import Load
from ck_mlir.pipelines.tiled.kernels.contraction.epilogue import output_axis
from ck_mlir.pipelines.tiled.kernels.contraction.hopper_epilogue import TmaEpilogue, stored_matrices
from ck_mlir.pipelines.tiled.kernels.contraction.hopper_pipeline import HopperPipeline
from ck_mlir.pipelines.tiled.kernels.contraction.hopper_shape import choose_shape
from ck_mlir.pipelines.tiled.kernels.contraction.main_loop import Finish, MainLoop
from ck_mlir.pipelines.tiled.kernels.contraction.partition import Partition, Work
from ck_mlir.pipelines.tiled.kernels.contraction.shuffle import CShuffle, PatchShape
from ck_mlir.pipelines.tiled.kernels.plan import Workspace
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.layout import Place
from ck_mlir.pipelines.tiled.lang.memory import WIDEST, Lds
from ck_mlir.pipelines.tiled.lang.tile import Tile
from ck_mlir.pipelines.tiled.lang.tiling import TileOperand, Tiling
from ck_mlir.symbolic import Index, variable, within
from ck_mlir.targets import Mma, Target

_REGISTER_FILE, _BESIDE_ACCUMULATORS = 65536, 48
# Two consumers take the registers that the producer can spare: few if it keeps many addresses and masks.
_TMA_PRODUCER, _LIGHT_PRODUCER, _HEAVY_PRODUCER, _FEW_CHUNKS = (24, 240), (56, 224), (88, 208), 8
_BESIDE_LOADS = 32  # registers that the K loop needs while the epilogue's loads are in flight
_FOR_SCALES, _FOR_ADDRESSES = 24, 16  # and further ones for block scales, and for the TMA epilogue
_MOST_STAGES, _ENOUGH_STAGES = 8, 4
_LEAST_ROOM, _LONGEST_RUN = 8192, 64  # a warpgroup's bytes of shared memory for the epilogue; a CShuffle's patch


class HopperLoop(MainLoop):
    """`waves` counts the consumer warpgroups. Other warpgroups load, and run ahead into the next tile.

    A cluster's workgroups take neighbouring blocks, which together are one tile of `tiling`.
    """

    is_persistent, matrix_units = True, 1

    def __init__(self, tiling: Tiling, target: Target, schedule: Schedule, mmas: Sequence[Mma]) -> None:
        if schedule.scheduler is not None:
            raise ScheduleError(f"scheduler={schedule.scheduler!r} is for AMD chips. Leave it out on {target}.")
        self._cluster = dict(zip((M, N), schedule.cluster or (1, 1), strict=True))
        self.cluster_size = math.prod(self._cluster.values())
        if self.cluster_size > 2:
            raise ScheduleError(f"cluster={schedule.cluster} has too many workgroups. Use (2, 1), (1, 2) or (1, 1).")
        self._tiling, self._shape = tiling, choose_shape(tiling.problem, target, schedule, mmas)
        shape, self.mma = self._shape, self._shape.mma
        may_use_tma = schedule.copy != "threads" and not tiling.is_grouped  # a map would serve one group only
        self._copies = self._choose_copies(target, may_use_tma)
        self._by_tma = {
            axis: copy.tensor_map(sharers=self._cluster[N if axis == M else M])
            for axis, copy in self._copies.items()
            if isinstance(copy, TmaCopy)
        }
        self.threads = shape.threads + self._copies[M].threads
        accesses = sum(1 if axis in self._by_tma else x.operand.accesses for axis, x in self._copies.items())
        self.load_effort = max(accesses / 2, 1) ** 1.5 * WARPGROUP / self._copies[M].threads
        self._size_ring(schedule, target)
        self._choose_epilogue(schedule, target, may_use_tma)
        self._share_registers()
        self.attributes = {"nvvm.maxnreg": self._registers, **HopperCluster.attributes(self.cluster_size)}
        self.schedule = replace(
            schedule,
            waves=(shape.groups[M], shape.groups[N]),
            mma=self.mma.shape,
            stages=self._stages,
            cluster=(self._cluster[M], self._cluster[N]),
            copy=schedule.copy or "tma",
        )

    def _choose_copies(self, target: Target, may_use_tma: bool) -> dict[str, WgmmaCopy]:
        """Narrow copies cost many instructions, so those get all the threads that fit."""
        shape, chosen = self._shape, dict[str, tuple[type[WgmmaCopy], TileOperand]]()
        for which, axis in enumerate((M, N)):
            dtype = self.mma.a if axis == shape.rows else self.mma.b
            operand = replace(self._tiling.operand(which, dtype), rows=shape.block[axis])
            if (
                isinstance(load := operand.node, Load)
                and operand.contiguous == axis
                and operand.rows % (LINE_BYTES // 2)
            ):
                # The last slab reaches beyond the block.
                edge = within(variable(axis), self._tiling.problem.extents[axis])
                operand = replace(operand, node=replace(load, mask=load.mask & edge))
            by_tma = may_use_tma and not TmaCopy.obstacle(operand, target)
            chosen[axis] = TmaCopy if by_tma else cast(type[WgmmaCopy], best_copy(target, operand)), operand

        def copies(threads: int) -> dict[str, WgmmaCopy]:
            return {axis: kind(operand, shape.block[K], threads) for axis, (kind, operand) in chosen.items()}

        narrow = [x for x in copies(WARPGROUP).values() if x.rounds and not x.is_wide]
        for threads in (4 * WARPGROUP, 2 * WARPGROUP) if narrow else ():
            fit = (shape.threads + threads) * (shape.registers + _BESIDE_ACCUMULATORS) <= _REGISTER_FILE
            if fit and all(x.layout.thread_count % threads == 0 for x in copies(threads).values() if x.rounds):
                return copies(threads)
        return copies(WARPGROUP)

    @property
    def _stage_bytes(self) -> int:
        return sum(copy.bytes for copy in self._copies.values())

    def _size_ring(self, schedule: Schedule, target: Target) -> None:
        """The epilogue has the room that the stages leave."""
        stage, warpgroups = self._stage_bytes + BARRIER_BYTES, self._shape.threads // WARPGROUP
        fixed = SWIZZLE_BYTES + warpgroups * _LEAST_ROOM

        def fitting(resident: int) -> int:
            return (target.lds_for_each_of(resident) - fixed) // stage

        two_fit = 2 * self.threads * (self._shape.registers + _BESIDE_ACCUMULATORS) <= _REGISTER_FILE
        self.resident = 2 if two_fit and fitting(2) >= (schedule.stages or _ENOUGH_STAGES) else 1
        self._stages = schedule.stages or max(min(fitting(self.resident), _MOST_STAGES), 2)
        if self._stages < 2:
            raise ScheduleError("stages=1 leaves nothing to load into while a tile is multiplied. Use 2 or more.")
        if (least := fixed + self._stages * stage) > target.lds_bytes:
            block = tuple(self._shape.block.values())
            shallow = (*block[:2], LINE_BYTES // self.mma.a.size)
            raise ScheduleError(
                f"block={block} in {self._stages} stages needs {least} bytes of shared memory; {target} has "
                f"{target.lds_bytes}. Try {f'stages={fitting(1)}' if fitting(1) >= 2 else f'block={shallow}'}."
            )
        self._room = _LEAST_ROOM + (target.lds_for_each_of(self.resident) - least) // warpgroups

    def _choose_epilogue(self, schedule: Schedule, target: Target, may_use_tma: bool) -> None:
        shape, problem, warps = self._shape, self._tiling.problem, WARPGROUP // WARP
        widest = _LONGEST_RUN if self._room >= 2 * _LEAST_ROOM else _LONGEST_RUN // 2
        axis, columns = output_axis(problem), math.gcd(self.mma.n, widest)
        extents = (columns, WARP_ROWS) if axis == shape.columns else (WARP_ROWS, columns)
        self.patch = PatchShape(axis, *extents, problem.accumulator)
        is_whole = not schedule.stream_k and (schedule.split_k or 1) == 1
        view = stored_matrices(self._tiling, shape) if may_use_tma and is_whole else None
        self._epilogue = view and TmaEpilogue(self._tiling, shape, view, self._room)
        self._epilogue_bytes = self._epilogue.bytes if self._epilogue else warps * self.patch.bytes
        self._barriers = self._stages * self._stage_bytes + shape.threads // WARPGROUP * self._epilogue_bytes
        self.lds_bytes = SWIZZLE_BYTES + self._barriers + self._stages * BARRIER_BYTES
        self._maps = [*self._by_tma.values(), *([self._epilogue.tensor_map] if self._epilogue else [])]

    def _share_registers(self) -> None:
        self._registers = min(_REGISTER_FILE // (self.threads * self.resident) // 8 * 8, 248)
        self._shares: tuple[int, int] | None = None  # a producer's and a consumer's, where they differ
        if (self._shape.threads, self.threads, self.resident) == (2 * WARPGROUP, 3 * WARPGROUP, 1):
            by_threads = [x for x in self._copies.values() if x.rounds]
            irregular = sum(x.bytes for x in by_threads if not x.is_regular) // (WIDEST * WARPGROUP)
            is_light = irregular <= _FEW_CHUNKS and all(x.layout.register_count <= WIDEST for x in by_threads)
            self._shares = _TMA_PRODUCER if not by_threads else _LIGHT_PRODUCER if is_light else _HEAVY_PRODUCER
        self._spare = (self._shares[1] if self._shares else self._registers) - self._shape.registers - _BESIDE_LOADS
        self._spare -= _FOR_SCALES * bool(self._tiling.problem.scales)
        self.is_cramped = self._spare < 0

    @property
    def run(self) -> int:
        return self._shape.own(N) if self._epilogue else self.patch.run

    def workspaces(self, workgroups: Index) -> dict[str, Workspace]:
        return {WORKSPACE: Workspace(u8, TensorMaps.workspace_bytes(len(self._maps), workgroups))} if self._maps else {}

    def emit(self, kernel: KernelBuilder, partition: Partition, finish: Finish) -> None:
        builder, shape, size = kernel.builder, self._shape, self.cluster_size
        # Shared memory holds the stages, then the epilogue's buffers, then the barriers.
        lds, buffers = Lds(builder, self.lds_bytes, SWIZZLE_BYTES), self._stages * self._stage_bytes
        sharers = max((x.sharers for x in self._by_tma.values()), default=1)
        ring = Ring(kernel, lds, self._stages, self._barriers, sharers)
        maps = TensorMaps(kernel, lds, buffers, self._maps)
        pipeline = HopperPipeline(kernel, lds, ring, self._copies, shape)
        rank, kernel.workgroup = builder.settle(kernel.workgroup % size), builder.settle(kernel.workgroup // size)
        corner = Place({axis: rank % count * shape.block[axis] for axis, count in self._cluster.items()})
        is_all_tma = len(self._by_tma) == len(self._copies)

        def own(work: Work) -> Work:
            return replace(work, origin=corner.from_origin(work.origin))

        def multiply(work: Work) -> Tile:
            if shape.short_sum:
                return pipeline.consume_in_short_sums(own(work), self._tiling)
            return pipeline.consume(own(work))

        def produce() -> None:
            if self._shares:
                ptx.instruction(f"setmaxnreg.dec.sync.aligned.u32 {self._shares[0]};")
            with ExitStack() as inside:
                if is_all_tma:
                    inside.enter_context(builder.when(within(kernel.uniform_thread() - shape.threads, WARP)))
                    inside.enter_context(ptx.elected(builder))
                with partition.work(kernel) as work:
                    pipeline.produce(own(work), maps, self._by_tma, rank)
                ring.finish()
            if not is_all_tma:
                ptx.instruction("cp.async.wait_all;")

        def consume() -> None:
            if self._shares:
                ptx.instruction(f"setmaxnreg.inc.sync.aligned.u32 {self._shares[1]};")
            if not (epilogue := self._epilogue):
                with partition.work(kernel) as work:
                    shuffle = CShuffle(kernel, lds, buffers, self.patch, shape.layout, self._spare, corner)
                    finish(work, shuffle, lambda: multiply(work))
                return
            thread = kernel.uniform_thread()
            start = buffers + thread // WARPGROUP * epilogue.bytes
            stores = TmaStores(kernel, lds, maps, epilogue.tensor_map, start, epilogue.buffers, epilogue.batch, thread)
            spare = self._spare - _FOR_ADDRESSES, self._spare + shape.registers - shape.accumulators
            with partition.work(kernel) as work:
                epilogue.drain(stores, own(work).origin, lambda: multiply(work), spare)
            stores.finish()

        ring.start((0 if is_all_tma else self._copies[M].threads) + bool(self._by_tma), shape.threads // WARP)
        builder.branch(within(kernel.uniform_thread(), shape.threads), consume, produce)
