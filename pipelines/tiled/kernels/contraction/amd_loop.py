"""The main loop for AMD's chips: global memory to registers to swizzled LDS to MFMA or WMMA."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from ck_mlir.errors import ScheduleError
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.arch.amd.direct_copy import DirectCopy
from ck_mlir.pipelines.tiled.arch.architectures import best_copy, matrix_instruction
from ck_mlir.pipelines.tiled.arch.block_copy import BlockCopy
from ck_mlir.pipelines.tiled.arch.copy import Copy
from ck_mlir.pipelines.tiled.arch.packed_copy import PackedCopy
from ck_mlir.pipelines.tiled.graph.gemm import GemmView, K, M, N
from ck_mlir.pipelines.tiled.graph.nodes import Load, loads
from ck_mlir.pipelines.tiled.kernels.contraction.amd_pipeline import AmdPipeline
from ck_mlir.pipelines.tiled.kernels.contraction.amd_slices import Slices, stored_operand
from ck_mlir.pipelines.tiled.kernels.contraction.epilogue import output_axis
from ck_mlir.pipelines.tiled.kernels.contraction.main_loop import Finish, MainLoop
from ck_mlir.pipelines.tiled.kernels.contraction.partition import Partition
from ck_mlir.pipelines.tiled.kernels.contraction.shuffle import CShuffle, PatchShape
from ck_mlir.pipelines.tiled.kernels.contraction.timeline import Timeline
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.memory import NEAR_BYTES, WIDEST, Lds
from ck_mlir.pipelines.tiled.lang.tiling import TileOperand, Tiling, packed_words
from ck_mlir.pipelines.tiled.lang.view import access_length, shared_by
from ck_mlir.targets import MAX_THREADS, SIMDS, Mma, Target

_USUAL_THREADS = 256
_VGPRS = 256  # that an instruction can name
_ADDRESS_REGISTERS = 24
_TEMPORARY_REGISTERS = 48  # for transposing, masking and converting
_SPARE_REGISTERS = 40  # what the fragments and loads leave to the epilogue
_LONGEST_RUN = 64
_NEARLY_ALL = 0.9  # of a wave's registers, beyond which the loop takes the timeline's lean order
_LEAN_EXTRA = 2  # fragments of A that this order holds beside one slice's
# The registers that a copy takes beside its loads, as seen in LLVM's code.
_TRANSPOSING_REGISTERS, _COMPUTING_REGISTERS, _REGISTERS_PER_INTRICATE_ADDRESS = 12, 24, 5


class AmdLoop(MainLoop):
    is_persistent = False

    def __init__(self, tiling: Tiling, target: Target, schedule: Schedule, mmas: Sequence[Mma]) -> None:
        self._block = block = tiling.block[M], tiling.block[N], tiling.block[K]
        self._tiling, self._target, self._accumulator = tiling, target, tiling.problem.accumulator
        self._products = len(tiling.problem.products)
        self.mma = mma = self._choose_mma(schedule, mmas)
        self.waves = waves = schedule.waves or self._choose_waves()
        self.schedule = replace(schedule, waves=waves, mma=mma.shape, scheduler=schedule.scheduler or "intrawave")
        self.threads = waves[0] * waves[1] * target.wave_size
        self._check_shape()
        self.repeats = block[0] // (waves[0] * mma.m), block[1] // (waves[1] * mma.n) * self._products
        stored = [stored_operand(tiling, 0, mma.a), *(stored_operand(x, 1, mma.b) for x in tiling.products)]
        operands, packing = zip(*stored, strict=True)
        self._slices = Slices(matrix_instruction(target, mma), block[2], tiling.problem.scales, packing)
        stages = self._choose_stages(schedule, operands)
        self.schedule = replace(self.schedule, stages=stages)
        self._copies = self._copies_of(DirectCopy if stages == 2 else BlockCopy, operands)
        tile_bytes = stages * sum(copy.bytes for copy in self._copies)
        if tile_bytes > target.lds_bytes:
            raise ScheduleError(
                f"block={block} needs {tile_bytes} bytes of LDS; {target} has {target.lds_bytes}. "
                f"Try block={self._shallower(tile_bytes)}."
            )
        is_short = self.registers > _NEARLY_ALL * self._register_budget() and not self._is_one_long_slice
        self._is_lean = is_short and self.repeats[0] > _LEAN_EXTRA
        by_registers = self._waves_per_simd() * SIMDS * target.wave_size // self.threads
        self.resident = max(min(by_registers, target.workgroups_by_lds(tile_bytes)), 1)
        self.load_effort = max(sum(map(_accesses, self._copies)) / (2 * len(self._copies)), 1)
        if target.split_registers and self.registers - self._accumulator_registers() <= target.simd.registers // 5:
            # Without this, LLVM copies all accumulators to VGPRs at once, and only one wave fits.
            self.attributes = {"amdgpu-waves-per-eu": 2}
        self.patch = self._choose_patch(output_axis(tiling.problem))
        self.is_doubtful = self._may_spill(tiling.problem)
        self.lds_bytes = max(tile_bytes, self.patch.bytes * waves[0] * waves[1])
        self.resident = min(self.resident, target.workgroups_by_lds(self.lds_bytes))
        if self.lds_bytes > target.lds_bytes:
            raise ScheduleError(
                f"waves={waves} need {self.lds_bytes} bytes of LDS to store the result; {target} has "
                f"{target.lds_bytes}. Use fewer waves."
            )

    def _choose_mma(self, schedule: Schedule, mmas: Sequence[Mma]) -> Mma:
        if schedule.mma is None:
            waves = schedule.waves or (1, 1)
            sides = [size // count for size, count in zip(self._block, waves, strict=False)]
            fitting = [x for x in mmas if x.k <= self._block[2] and all(side % x.m == 0 for side in sides)]
            return max(fitting or [min(mmas, key=lambda x: (x.m, x.k))], key=lambda x: x.shape)
        for mma in mmas:
            if mma.shape == schedule.mma:
                return mma
        raise ScheduleError(
            f"{self._target} has no {self._target.mma_name} of shape {schedule.mma} for {mmas[0].a}. "
            f"Use mma={' or '.join(str(x.shape) for x in mmas)}."
        )

    def _choose_stages(self, schedule: Schedule, operands: Sequence[TileOperand]) -> int:
        """With 1, tiles pass through registers. With 2, they are loaded straight into two buffers in LDS."""
        target, is_direct = self._target, best_copy(self._target, *operands) is DirectCopy
        if schedule.stages is None:
            size = 2 * sum(copy.bytes for copy in self._copies_of(DirectCopy, operands))
            return 2 if is_direct and size <= target.lds_bytes else 1
        if schedule.stages > 2 or (schedule.stages == 2 and not is_direct):
            obstacles = ((name, DirectCopy.obstacle(x, target)) for name, x in zip("ABB", operands, strict=False))
            reason = next((f"{name} {why}" for name, why in obstacles if why), "the limit is 2")
            raise ScheduleError(f"stages={schedule.stages} needs loads straight into LDS, but {reason}. Use stages=1.")
        return schedule.stages

    def _copies_of(self, kind: type[Copy], operands: Sequence[TileOperand]) -> list[Copy]:
        depths = (self._block[2] // count for count in self._slices.packing)
        kinds = (PackedCopy if packed_words(x.node) else kind for x in operands)
        return [own(x, depth, self.threads) for own, x, depth in zip(kinds, operands, depths, strict=True)]

    def _choose_waves(self) -> tuple[int, int]:
        """The usual number if the block allows it, in the arrangement that reads LDS least."""
        rows, columns = (size // self.mma.m for size in self._block[:2])
        most, counts = _USUAL_THREADS // self._target.wave_size, (1, 2, 4, 8)
        options = [(m, n) for m in counts for n in counts if m * n <= most and rows % m == columns % n == 0]
        return min(options, key=lambda waves: (-waves[0] * waves[1], rows / waves[0] + columns / waves[1]))

    def _check_shape(self) -> None:
        block, waves, mma = self._block, self.waves, self.mma
        if waves[0] * waves[1] > (most := MAX_THREADS // self._target.wave_size):
            raise ScheduleError(
                f"waves={waves} are {waves[0] * waves[1]} waves; the limit is {most}. Try waves=(2, 2)."
            )
        for axis, size, count in zip("MN", block, waves, strict=False):
            if size % (unit := count * mma.m):
                raise ScheduleError(
                    f"the block's {axis}={size} is not a multiple of {count} waves x {self._target.mma_name} "
                    f"size {mma.m} = {unit}. Try {axis}={-(-size // unit) * unit}, or other waves or mma."
                )
        least = max(mma.k, 8 * WIDEST // mma.a.bits)
        if block[2] < least or block[2] & (block[2] - 1):
            raise ScheduleError(
                f"the block's K={block[2]} must be a power of two, at least {least} for mma={mma.shape}. "
                f"Try K={max(least, 1 << block[2].bit_length() - 1)}."
            )
        limit = min(_VGPRS, self._register_budget() * 3 // 4)
        if self._accumulator_registers() > limit:
            raise ScheduleError(
                f"block={block} on waves={waves} needs {self._accumulator_registers()} accumulator registers per lane; "
                f"the limit is {limit}. Use a smaller block, or more waves."
            )

    def _shallower(self, tile_bytes: int) -> tuple[int, int, int]:
        halvings = (-(-tile_bytes // self._target.lds_bytes) - 1).bit_length()
        return (*self._block[:2], self._block[2] >> halvings)

    def _register_budget(self) -> int:
        simd, waves = self._target.simd, -(-self.threads // (SIMDS * self._target.wave_size))
        return min(simd.registers // waves, simd.registers_per_wave)

    def _accumulator_registers(self) -> int:
        return self._products * self._block[0] * self._block[1] * self._accumulator.size // (4 * self.threads)

    @property
    def _is_one_long_slice(self) -> bool:
        slices = self._slices
        return slices.count == 1 and (slices.are_scaled or self.mma.takes_scales)

    @cached_property
    def registers(self) -> int:
        """An estimate, from the accumulators, two slices of fragments and the loads in flight."""
        a_slice = sum(count * self._slices.registers(i) for i, count in enumerate(self.repeats))
        in_flight = sum(x.registers for x in self._copies) + self._scale_registers()
        fragments = a_slice if self._is_one_long_slice else 2 * a_slice
        return self._accumulator_registers() + fragments + in_flight + _ADDRESS_REGISTERS

    def _scale_registers(self) -> int:
        """For two steps' scales and their addresses, and for the partial sums that wait for them."""
        slices, scales, mma = self._slices, self._slices.scales, self.mma
        if scales is None:
            return 0
        if scales.are_exponents:
            return 3 * sum(self.repeats) * -(-slices.count // 4)
        width, total = mma.m * mma.n // self._target.wave_size, 0
        for scale, axis, repeats in zip((scales.a, scales.b), (M, N), self.repeats, strict=True):
            shared = shared_by(scale, axis) if scale else 0
            each = width if axis == output_axis(self._tiling.problem) and shared < mma.m else 1
            total += shared and each * -(-repeats * mma.m // max(shared, mma.m))
        waiting = width * (self.repeats[1] if slices.parts > 1 else 3)
        return total * (2 * slices.count // slices.per_block + 1) + waiting

    def _may_spill(self, problem: GemmView) -> bool:
        budget = self._register_budget()
        if budget == self._target.simd.registers_per_wave:
            at_worst = self.registers + sum(copy.addresses for copy in self._copies) + _TEMPORARY_REGISTERS
            return self.registers > _VGPRS or at_worst > budget
        # The workgroup's own waves share a SIMD's registers, so LLVM cannot trade occupancy for more of them.
        saved = self._is_lean * (self.repeats[0] - _LEAN_EXTRA) * self._slices.registers(0)
        in_loop = self.registers - saved + sum(map(_working_registers, self._copies))
        after_loop = self._accumulator_registers() + self._patch_loads(problem) + _ADDRESS_REGISTERS
        return max(in_loop, after_loop + _TEMPORARY_REGISTERS) > budget

    def _patch_loads(self, problem: GemmView) -> int:
        """The registers that the epilogue's loads for one patch land in."""
        elements = self.patch.run * self.patch.lines // self._target.wave_size
        results = [*(x.value for x in problem.stores), *(x.value for x in problem.reductions)]
        found = {load for result in results for load in loads(result)}
        return sum(elements * max(x.type.width, 32 // access_length(x, self.patch.axis)) // 32 for x in found)

    def _waves_per_simd(self) -> int:
        return min(self._target.simd.registers // self.registers, self._target.simd.wave_slots // 2)

    def _choose_patch(self, axis: str) -> PatchShape:
        """The longest runs that cost no occupancy."""
        size, per_workgroup = self.mma.m, self._target.lds_for_each_of(self.resident)
        room = per_workgroup * self._target.wave_size // self.threads
        shapes = [
            PatchShape(axis, run, size, self._accumulator, self._products)
            for run in (_LONGEST_RUN, _LONGEST_RUN // 2, _LONGEST_RUN // 4)
            if run >= size and self._block[axis == N] // self.waves[axis == N] % run == 0
        ]
        return next((shape for shape in shapes if shape.bytes <= room), shapes[-1])

    def _timeline(self) -> Timeline:
        return Timeline(
            self.repeats,
            k_slices=self._slices.count,
            parts=self._slices.parts,
            mma_cycles=self.mma.cycles,
            blocks=[("block", i, round_) for i, copy in enumerate(self._copies) for round_ in range(copy.rounds)],
            is_direct=self.schedule.stages == 2,
            is_lean=self._is_lean,
            is_halved=self._is_one_long_slice and self.repeats[1] > 1,
            scales_sums=self._slices.are_scaled,
        )

    def emit(self, kernel: KernelBuilder, partition: Partition, finish: Finish) -> None:
        lds = Lds(kernel.builder, self.lds_bytes)
        parts = self._tiling, self._copies, self._slices, self.waves, self.patch.axis, self._timeline()
        pipeline = AmdPipeline(kernel, lds, *parts)
        with partition.work(kernel) as work:
            accumulators = pipeline.multiply(work, self.schedule.scheduler == "interwave")
            pipeline.barrier()  # the patches reuse the tiles' LDS
            finish(work, CShuffle(kernel, lds, 0, self.patch, pipeline.layout, _SPARE_REGISTERS), lambda: accumulators)
            if partition.repeats:
                kernel.barrier()


def _accesses(copy: Copy) -> float:
    """For 16 bytes of the tile."""
    return (
        copy.addresses * WIDEST * copy.threads / copy.bytes if isinstance(copy, PackedCopy) else copy.operand.accesses
    )


def _working_registers(copy: Copy) -> int:
    """For transposing and computing an operand, and for addresses that a scalar offset cannot advance."""
    operand, total = copy.operand, 0
    if isinstance(copy, BlockCopy) and operand.contiguous != K:
        total += _TRANSPOSING_REGISTERS
    if not isinstance(operand.node, Load):
        total += _COMPUTING_REGISTERS
    if _accesses(copy) > 1 or not all(map(_is_strided_and_near, loads(operand.node))):
        total += _REGISTERS_PER_INTRICATE_ADDRESS * copy.addresses
    return total


def _is_strided_and_near(load: Load) -> bool:
    divides = any(atom.function for monomial in load.offset.terms for atom in monomial)
    return not divides and load.offset.high * load.type.width // 8 < NEAR_BYTES
