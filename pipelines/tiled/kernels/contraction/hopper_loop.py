"""The main loop for NVIDIA's Hopper: asynchronous copies into a ring of stages, and wgmma."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ck_mlir.dtypes import u8
from ck_mlir.errors import ScheduleError
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.arch.hopper import ptx
from ck_mlir.pipelines.tiled.arch.hopper.cluster import HopperCluster
from ck_mlir.pipelines.tiled.arch.hopper.fixed_maps import MAP_BYTES
from ck_mlir.pipelines.tiled.arch.hopper.matrix import WARP, WARP_ROWS, WARPGROUP
from ck_mlir.pipelines.tiled.arch.hopper.ring import BARRIER_BYTES, Ring
from ck_mlir.pipelines.tiled.arch.hopper.slabs import LINE_BYTES, SWIZZLE_BYTES
from ck_mlir.pipelines.tiled.arch.hopper.stores import TmaStores
from ck_mlir.pipelines.tiled.arch.hopper.tensor_maps import WORKSPACE, TensorMaps, usual_strides
from ck_mlir.pipelines.tiled.graph.gemm import GemmView, M, N
from ck_mlir.pipelines.tiled.graph.nodes import loads
from ck_mlir.pipelines.tiled.kernels.contraction.epilogue import output_axis
from ck_mlir.pipelines.tiled.kernels.contraction.hopper_epilogue import TmaEpilogue, stored_matrices
from ck_mlir.pipelines.tiled.kernels.contraction.hopper_loading import Loading
from ck_mlir.pipelines.tiled.kernels.contraction.hopper_pipeline import HopperPipeline
from ck_mlir.pipelines.tiled.kernels.contraction.hopper_producers import BESIDE_ACCUMULATORS, REGISTER_FILE, Producers
from ck_mlir.pipelines.tiled.kernels.contraction.hopper_shape import choose_shape
from ck_mlir.pipelines.tiled.kernels.contraction.hopper_sums import ClusterSums
from ck_mlir.pipelines.tiled.kernels.contraction.main_loop import Drain, Finish, MainLoop
from ck_mlir.pipelines.tiled.kernels.contraction.partition import Partition, Work, pieces_in_cluster
from ck_mlir.pipelines.tiled.kernels.contraction.shuffle import CShuffle, PatchShape
from ck_mlir.pipelines.tiled.kernels.launcher import MAX_BINDINGS
from ck_mlir.pipelines.tiled.kernels.plan import Workspace
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.layout import Layout, Place
from ck_mlir.pipelines.tiled.lang.memory import Lds
from ck_mlir.pipelines.tiled.lang.tile import Tile
from ck_mlir.pipelines.tiled.lang.tiling import Tiling
from ck_mlir.symbolic import Index, within
from ck_mlir.targets import Mma, Target

_BESIDE_LOADS = 32  # registers that the K loop needs while the epilogue's loads are in flight
_FOR_SCALES, _FOR_ADDRESSES = 24, 16  # further registers for block scales, and for the TMA epilogue's addresses
_FOR_SHORT_SUMS = 16  # with fewer spare registers, ptxas spills as it overlaps one short sum with the next
_FOR_MAPS = 6 * MAP_BYTES  # bytes of shared memory, at most
_MOST_SHUFFLED = 160  # accumulators that leave CShuffle enough registers
_MOST_STAGES, _ENOUGH_STAGES = 8, 4
_LEAST_ROOM = 8192  # bytes of shared memory for each warpgroup's epilogue
_LONGEST_RUN = 64  # columns of a CShuffle's patch


class HopperLoop(MainLoop):
    """`waves` counts the consumer warpgroups. Other warpgroups load, and run ahead into the next tile.

    A cluster's workgroups take neighbouring blocks, which together are one tile of `tiling`.
    """

    is_persistent = True

    def __init__(self, tiling: Tiling, target: Target, schedule: Schedule, mmas: Sequence[Mma]) -> None:
        if schedule.scheduler is not None:
            raise ScheduleError(f"scheduler={schedule.scheduler!r} is for AMD chips. Leave it out on {target}.")
        self._cluster = dict(zip((M, N), schedule.cluster or (1, 1), strict=True))
        self.cluster_size = math.prod(self._cluster.values())
        if target.cluster_size % self.cluster_size:
            raise ScheduleError(
                f"cluster={schedule.cluster} has {self.cluster_size} workgroups, not 1, 2, 4 or 8. Try (2, 1)."
            )
        self._tiling, self.shape = tiling, choose_shape(tiling.problem, target, schedule, mmas)
        shape, self.mma = self.shape, self.shape.mma
        schedule = replace(schedule, copy=schedule.copy or ("tma" if _has_room_for_maps(tiling.problem) else "threads"))
        may_use_tma = schedule.copy != "threads" and not tiling.is_grouped  # a map would serve one group only
        self.producers = Producers(tiling, target, shape, self._cluster, may_use_tma)
        self.threads = shape.threads + self.producers.threads
        self._size_ring(schedule, target)
        self._choose_epilogue(schedule, target, may_use_tma)
        self._share_registers()
        self._most_in_cluster = target.cluster_size
        self._pieces = pieces_in_cluster(tiling, schedule)
        self.attributes = {
            "nvvm.maxnreg": self._registers,
            **HopperCluster.attributes(self.cluster_size * self._pieces),
        }
        self.schedule = replace(
            schedule,
            waves=(shape.groups[M], shape.groups[N]),
            mma=self.mma.shape,
            stages=self._stages,
            cluster=(self._cluster[M], self._cluster[N]),
        )

    def _size_ring(self, schedule: Schedule, target: Target) -> None:
        """The epilogue has the room that the stages leave."""
        stage, warpgroups = self.producers.stage_bytes + BARRIER_BYTES, self.shape.threads // WARPGROUP
        fixed = SWIZZLE_BYTES + _FOR_MAPS + warpgroups * _LEAST_ROOM

        def fitting(resident: int) -> int:
            return (target.lds_for_each_of(resident) - fixed) // stage

        registers = max(self.shape.registers + BESIDE_ACCUMULATORS, self.producers.registers)
        two_fit = 2 * self.threads * registers <= REGISTER_FILE
        self.resident = 2 if two_fit and fitting(2) >= (schedule.stages or _ENOUGH_STAGES) else 1
        most = max(min(fitting(self.resident), _MOST_STAGES), 2)
        self._stages = schedule.stages or most - most % self.producers.teams or most
        if self._stages < 2:
            raise ScheduleError("stages=1 leaves nothing to load into while a tile is multiplied. Use 2 or more.")
        if (least := fixed + self._stages * stage) > target.lds_bytes:
            block = tuple(self.shape.block.values())
            shallow = (*block[:2], LINE_BYTES // self.mma.a.size)
            raise ScheduleError(
                f"block={block} in {self._stages} stages needs {least} bytes of shared memory; {target} has "
                f"{target.lds_bytes}. Try {f'stages={fitting(1)}' if fitting(1) >= 2 else f'block={shallow}'}."
            )
        self._room = _LEAST_ROOM + (target.lds_for_each_of(self.resident) - least) // warpgroups

    def _choose_epilogue(self, schedule: Schedule, target: Target, may_use_tma: bool) -> None:
        shape, problem, warps = self.shape, self._tiling.problem, WARPGROUP // WARP
        widest = _LONGEST_RUN if self._room >= 2 * _LEAST_ROOM else _LONGEST_RUN // 2
        axis, columns = output_axis(problem), math.gcd(shape.adjoining, widest // shape.products)
        extents = (columns, WARP_ROWS) if axis == shape.columns else (WARP_ROWS, columns)
        self.patch = PatchShape(axis, *extents, problem.accumulator, shape.products)
        is_whole = not schedule.stream_k and (schedule.split_k or 1) == 1
        view = stored_matrices(self._tiling, shape) if may_use_tma else None
        self.may_store_by_tma, view = view is not None, view if is_whole else None
        self._epilogue = view and TmaEpilogue(self._tiling, shape, view, self._room)
        self._epilogue_bytes = self._epilogue.bytes if self._epilogue else warps * self.patch.bytes
        self._maps = [*self.producers.by_tma.values(), *([self._epilogue.tensor_map] if self._epilogue else [])]
        self._scratch = self._stages * self.producers.stage_bytes + shape.threads // WARPGROUP * self._epilogue_bytes
        self._barriers = self._scratch + TensorMaps.scratch_bytes(self._maps)
        self.lds_bytes = SWIZZLE_BYTES + self._barriers + (self._stages + 1) * BARRIER_BYTES

    def _share_registers(self) -> None:
        self._registers = min(REGISTER_FILE // (self.threads * self.resident) // 8 * 8, 248)
        self._shares: tuple[int, int] | None = None  # a producer's and a consumer's, where they differ
        if (self.shape.threads, self.threads, self.resident) == (2 * WARPGROUP, 3 * WARPGROUP, 1):
            kept = self.producers.registers
            self._shares = kept, (3 * self._registers - kept) // 2
        self._spare = (self._shares[1] if self._shares else self._registers) - self.shape.registers - _BESIDE_LOADS
        self._spare -= _FOR_SCALES * bool(self._tiling.problem.scales)
        is_too_large_to_shuffle = self.shape.accumulators > _MOST_SHUFFLED and not self.may_store_by_tma
        self.is_doubtful = self._spare < _FOR_SHORT_SUMS * bool(self.shape.short_sum) or is_too_large_to_shuffle
        # A cluster whose threads gather an operand is far slower than the model expects.
        self.is_doubtful |= self.cluster_size > 1 and bool(self.producers.by_threads)

    @property
    def run(self) -> int:
        return self.shape.own(N) if self._epilogue else self.patch.run

    def workspaces(self, workgroups: Index) -> dict[str, Workspace]:
        if (usual := usual_strides(self._maps)) is not None and usual.is_always:
            return {}
        return {WORKSPACE: Workspace(u8, TensorMaps.workspace_bytes(self._maps, workgroups))}

    def builds_maps(self, stores_by_tma: bool) -> bool:
        """Even with the usual strides."""
        return usual_strides(self._maps if stores_by_tma else list(self.producers.by_tma.values())) is None

    def obstacle_to_cluster(self, pieces: int) -> str | None:
        """Why so many workgroups that share a tile cannot add up their sums among themselves."""
        if pieces > self._most_in_cluster:
            return f"a cluster has at most {self._most_in_cluster} workgroups"
        if self.cluster_size > 1 or self._tiling.is_grouped:
            return "it serves neither a grouped GEMM nor a cluster that shares its loads"
        needed = ClusterSums.bytes(self.patch, self.shape.layout, pieces)
        free = self._stages * self.producers.stage_bytes
        return f"the sums take {needed} bytes, and the stages have {free}" if needed > free else None

    def emit(self, kernel: KernelBuilder, partition: Partition, finish: Finish) -> None:
        builder, shape, producers, size = kernel.builder, self.shape, self.producers, self.cluster_size
        # Shared memory holds the stages, the epilogue's buffers, the maps' scratch and the barriers.
        lds, buffers = Lds(builder, self.lds_bytes, SWIZZLE_BYTES), self._stages * self.producers.stage_bytes
        ring = Ring(kernel, lds, self._stages, self._barriers, producers.sharers)
        maps = TensorMaps(kernel, lds, self._scratch, self._maps)
        pipeline = HopperPipeline(kernel, lds, ring, producers.copies, shape)
        loading = Loading(producers, ring, maps, pipeline.buffer_at)
        rank, kernel.workgroup = builder.settle(kernel.workgroup % size), builder.settle(kernel.workgroup // size)
        corner = Place({M: rank % self._cluster[M] * shape.block[M], N: rank // self._cluster[M] * shape.block[N]})

        def own(work: Work) -> Work:
            return replace(work, origin=corner.from_origin(work.origin))

        def multiply(work: Work) -> list[Tile]:
            if shape.short_sum:
                return pipeline.consume_in_short_sums(own(work), self._tiling)
            return pipeline.consume(own(work))

        def produce() -> None:
            if self._shares:
                ptx.instruction(f"setmaxnreg.dec.sync.aligned.u32 {self._shares[0]};")
            with loading.working(), partition.work(kernel) as work:
                loading.fill(own(work), rank)

        def shuffle(layout: Layout, at: Place) -> CShuffle:
            return CShuffle(kernel, lds, buffers, self.patch, layout, self._spare, at)

        def drain() -> Drain:
            if self._pieces == 1:
                return shuffle(shape.layout, corner)
            barrier = self._barriers + self._stages * BARRIER_BYTES
            return ClusterSums(
                kernel, lds, self.patch, shape.layout, self._pieces, self._tiling.steps, barrier, shuffle
            )

        def consume() -> None:
            if self._shares:
                ptx.instruction(f"setmaxnreg.inc.sync.aligned.u32 {self._shares[1]};")
            if not (epilogue := self._epilogue):
                with partition.work(kernel) as work:
                    finish(work, drain(), lambda: multiply(work))
                return
            thread = kernel.uniform_thread()
            start = buffers + thread // WARPGROUP * epilogue.bytes
            stores = TmaStores(kernel, lds, maps, epilogue.tensor_map, start, epilogue.buffers, epilogue.batch, thread)
            spare = self._spare - _FOR_ADDRESSES, self._spare + shape.registers - shape.accumulators
            with partition.work(kernel) as work:
                epilogue.drain(stores, own(work).origin, lambda: multiply(work), spare)
            stores.finish()

        ring.start(producers.arrivals, shape.threads // WARP)
        builder.branch(within(kernel.uniform_thread(), shape.threads), consume, produce)


def _has_room_for_maps(problem: GemmView) -> bool:
    """Their workspace is one more of a kernel's few buffers, beside those for partial sums and row totals."""
    stores = (*problem.stores, *problem.row_stores)
    read = loads(*problem.operands or (), *(x.value for x in stores), *(x.value for x in problem.reductions))
    return len({x.tensor for x in read} | {x.tensor for x in stores}) + len(problem.reductions) + 2 <= MAX_BINDINGS
