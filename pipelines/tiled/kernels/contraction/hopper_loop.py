"""The main loop for NVIDIA's Hopper: asynchronous copies into a ring of stages, and wgmma."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from ck_mlir.errors import ScheduleError
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.arch.architectures import best_copy
from ck_mlir.pipelines.tiled.arch.hopper import ptx
from ck_mlir.pipelines.tiled.arch.hopper.copies import LINE, SWIZZLE_BYTES, WgmmaCopy
from ck_mlir.pipelines.tiled.arch.hopper.matrix import WARP, WARP_ROWS, WARPGROUP, Wgmma
from ck_mlir.pipelines.tiled.arch.hopper.ring import BARRIER_BYTES, Ring
from ck_mlir.pipelines.tiled.graph.gemm import K, M, N
from ck_mlir.pipelines.tiled.kernels.contraction.epilogue import output_axis
from ck_mlir.pipelines.tiled.kernels.contraction.hopper_pipeline import HopperPipeline
from ck_mlir.pipelines.tiled.kernels.contraction.main_loop import Finish, MainLoop
from ck_mlir.pipelines.tiled.kernels.contraction.partition import Partition
from ck_mlir.pipelines.tiled.kernels.contraction.shuffle import CShuffle, PatchShape
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.memory import WIDEST, Lds
from ck_mlir.pipelines.tiled.lang.tiling import TileOperand, Tiling
from ck_mlir.symbolic import within
from ck_mlir.targets import Mma, Target

_REGISTER_FILE, _MOST_ACCUMULATORS, _BESIDE_ACCUMULATORS = 65536, 128, 48
# Two consumers take the registers that the producer can spare: few if it keeps many addresses and masks.
_LIGHT_PRODUCER, _HEAVY_PRODUCER, _FEW_CHUNKS = (56, 224), (88, 208), 8
_BESIDE_LOADS = 32  # registers that the K loop needs while the epilogue's loads are in flight
_MOST_STAGES, _ENOUGH_STAGES = 8, 4


class HopperLoop(MainLoop):
    """`waves` counts the consumer warpgroups. Other warpgroups load, and run ahead into the next tile."""

    is_persistent, matrix_units = True, 1

    def __init__(self, tiling: Tiling, target: Target, schedule: Schedule, mmas: Sequence[Mma]) -> None:
        if schedule.scheduler is not None:
            raise ScheduleError(f"scheduler={schedule.scheduler!r} is for AMD chips. Leave it out on {target}.")
        self._block = block = tiling.block[M], tiling.block[N], tiling.block[K]
        self._groups = groups = schedule.waves or ((2, 1) if block[0] % 128 == 0 else (1, 1))
        mmas = [mma for mma in mmas if mma.waves == 4]
        self._check_shape(schedule, target, mmas)
        self.mma = next(mma for mma in mmas if mma.n == block[1] // groups[1])
        a, b = (tiling.operand(i, self.mma.a) for i in (0, 1))
        if b.contiguous != K and self.mma.n % LINE:
            raise ScheduleError(
                f"B is contiguous in N, so a warpgroup's N={self.mma.n} must be a multiple of {LINE}. "
                f"Try block={(block[0], -(-self.mma.n // LINE) * LINE * groups[1], block[2])}."
            )
        consumers = groups[0] * groups[1] * WARPGROUP
        self._consumers, self._accumulators = consumers, block[0] * block[1] // consumers
        self._copies = self._choose_copies(target, (a, b))
        self.threads = consumers + self._copies[0].threads
        self.load_effort = max((a.accesses + b.accesses) / 2, 1) ** 1.5 * WARPGROUP / (self.threads - consumers)
        axis, columns = output_axis(tiling.problem), math.gcd(self.mma.n, LINE)
        self.patch = PatchShape(
            axis, *((columns, WARP_ROWS) if axis == N else (WARP_ROWS, columns)), tiling.problem.accumulator
        )
        self._size_ring(schedule, target, fixed=SWIZZLE_BYTES + consumers // WARP * self.patch.bytes)
        self.schedule = replace(schedule, waves=groups, mma=self.mma.shape, stages=self._stages)
        self._registers = min(_REGISTER_FILE // (self.threads * self.resident) // 8 * 8, 248)
        self.attributes = {"nvvm.maxnreg": self._registers}

    def _choose_copies(self, target: Target, operands: Sequence[TileOperand]) -> list[WgmmaCopy]:
        """Narrow copies cost many instructions, so those get all the threads that fit."""
        kinds = [cast(type[WgmmaCopy], best_copy(target, x)) for x in operands]

        def copies(threads: int) -> list[WgmmaCopy]:
            return [kind(x, self._block[2], threads) for kind, x in zip(kinds, operands, strict=True)]

        for threads in () if all(x.is_wide for x in copies(WARPGROUP)) else (4 * WARPGROUP, 2 * WARPGROUP):
            fit = (self._consumers + threads) * (self._accumulators + _BESIDE_ACCUMULATORS) <= _REGISTER_FILE
            if fit and all(x.layout.thread_count % threads == 0 for x in copies(threads)):
                return copies(threads)
        return copies(WARPGROUP)

    def _check_shape(self, schedule: Schedule, target: Target, mmas: Sequence[Mma]) -> None:
        block, groups = self._block, self._groups
        remedy = "Try block=(128, 256, 64) with waves=(2, 1)."
        if groups[0] * groups[1] > 2:
            raise ScheduleError(f"on {target}, waves={groups} counts warpgroups, and the limit is 2. {remedy}")
        for axis, size, unit in zip("MNK", block, (64 * groups[0], 16 * groups[1], LINE), strict=True):
            if size % unit:
                raise ScheduleError(
                    f"on {target} with waves={groups}, the block's {axis}={size} must be a multiple of {unit}. {remedy}"
                )
        each = block[0] * block[1] // (groups[0] * groups[1] * WARPGROUP)
        if each > _MOST_ACCUMULATORS:
            raise ScheduleError(
                f"block={block} on waves={groups} needs {each} accumulator registers per thread; "
                f"the limit is {_MOST_ACCUMULATORS}. {remedy}"
            )
        shape = (mmas[0].m, block[1] // groups[1], mmas[0].k)
        if schedule.mma not in (None, shape):
            raise ScheduleError(
                f"on {target} this block takes the wgmma {shape}, not mma={schedule.mma}. Leave mma out."
            )

    def _size_ring(self, schedule: Schedule, target: Target, fixed: int) -> None:
        stage = sum(copy.bytes for copy in self._copies) + BARRIER_BYTES

        def fitting(resident: int) -> int:
            return (target.lds_for_each_of(resident) - fixed) // stage

        two_fit = 2 * self.threads * (self._accumulators + _BESIDE_ACCUMULATORS) <= _REGISTER_FILE
        self.resident = 2 if two_fit and fitting(2) >= (schedule.stages or _ENOUGH_STAGES) else 1
        self._stages = schedule.stages or max(min(fitting(self.resident), _MOST_STAGES), 2)
        self.lds_bytes = fixed + self._stages * stage
        if self._stages < 2:
            raise ScheduleError("stages=1 leaves nothing to load into while a tile is multiplied. Use 2 or more.")
        if self.lds_bytes > target.lds_bytes:
            remedy = f"stages={fitting(1)}" if fitting(1) >= 2 else f"block={(*self._block[:2], LINE)}"
            raise ScheduleError(
                f"block={self._block} in {self._stages} stages needs {self.lds_bytes} bytes of shared memory; "
                f"{target} has {target.lds_bytes}. Try {remedy}."
            )

    def emit(self, kernel: KernelBuilder, partition: Partition, finish: Finish) -> None:
        lds = Lds(kernel.builder, self.lds_bytes, SWIZZLE_BYTES)
        # Shared memory holds the stages, then each consumer warp's patch, then the barriers.
        patches, warps = self._stages * sum(copy.bytes for copy in self._copies), self._consumers // WARP
        ring = Ring(kernel, lds, self._stages, barriers=patches + warps * self.patch.bytes)
        pipeline = HopperPipeline(kernel, lds, ring, self._copies, Wgmma(self.mma), self._groups)
        rebalance = (self._consumers, self.threads, self.resident) == (2 * WARPGROUP, 3 * WARPGROUP, 1)
        irregular = sum(x.bytes for x in self._copies if not x.is_regular) // (WIDEST * WARPGROUP)
        producer, consumer = _LIGHT_PRODUCER if irregular <= _FEW_CHUNKS else _HEAVY_PRODUCER
        spare = (consumer if rebalance else self._registers) - self._accumulators - _BESIDE_LOADS

        def produce() -> None:
            if rebalance:
                ptx.instruction(f"setmaxnreg.dec.sync.aligned.u32 {producer};")
            with partition.work(kernel) as work:
                pipeline.produce(work)
            ptx.instruction("cp.async.wait_all;")

        def consume() -> None:
            if rebalance:
                ptx.instruction(f"setmaxnreg.inc.sync.aligned.u32 {consumer};")
            with partition.work(kernel) as work:
                shuffle = CShuffle(kernel, lds, patches, self.patch, pipeline.layout, spare)
                finish(work, shuffle, lambda: pipeline.consume(work))

        ring.start(self._copies[0].threads, warps)
        kernel.builder.branch(within(kernel.uniform_thread(), self._consumers), consume, produce)
