"""How a skinny block is shared among waves, and which lane holds which of its elements."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ck_mlir.errors import ScheduleError
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.arch.architectures import matrix_instruction
from ck_mlir.pipelines.tiled.arch.matrix import MatrixInstruction
from ck_mlir.pipelines.tiled.graph.gemm import GemmView, K, M, N
from ck_mlir.pipelines.tiled.graph.nodes import loads
from ck_mlir.pipelines.tiled.lang.layout import Digit, Layout
from ck_mlir.pipelines.tiled.lang.tiling import Tiling
from ck_mlir.pipelines.tiled.lang.view import access_of
from ck_mlir.targets import MAX_THREADS, Mma, Target

SUMS_PER_ACCESS = 4
_SIDE = 16  # of the instruction, along N
_LEAST_RUN, _LONGEST_RUN = 8, 32  # 16 bytes of A, and of 4-bit numbers
_USUAL_DEPTH = 128
_MOST_ELEMENTS = 1024  # of B in a lane at a time
_REMEDY = "Try block=(16, 32, 1024) with waves=(8, 1)."


@dataclass(frozen=True)
class SkinnyShape:
    """The instruction's long side lies along N. It does not care which columns and which k it is fed, so a lane takes
    those that lie together in memory."""

    instruction: MatrixInstruction
    waves: Mapping[str, int]  # along K and N
    rows: int
    columns: int  # of one wave, in each product
    depth: int  # the k that a wave takes at a time
    slice_depth: int  # the part of those that has one scale
    k_run: int  # the consecutive k of a lane
    n_run: int  # and its consecutive columns

    @property
    def threads(self) -> int:
        return self.waves[K] * self.waves[N] * self.instruction.lanes

    @property
    def own_columns(self) -> int:
        """Of one lane."""
        return self.columns // self.instruction.mma.n

    @property
    def columns_per_issue(self) -> int:
        """Of one lane."""
        return self.instruction.mma.m // self.instruction.mma.n

    def _fragment(self, axis: str) -> Layout:
        fragment = self.instruction.fragment(axis, self.k_run)
        return fragment.in_registers(K, self.slice_depth // fragment.extent(K))

    def _with_columns(self, layout: Layout) -> Layout:
        lanes = tuple(Digit(N, x.size, self.n_run) if x.axis == N else x for x in layout.threads)
        layout = Layout(layout.without(N).registers, lanes).in_registers(N, self.n_run, 1)
        return layout.in_registers(N, self.own_columns // self.n_run).across_threads(N, self.waves[N])

    def _with_rows(self, layout: Layout) -> Layout:
        return layout.in_registers(M, self.rows // layout.extent(M))

    @cached_property
    def a(self) -> Layout:
        """Of one slice."""
        return self._with_rows(self._fragment(M))

    @cached_property
    def b(self) -> Layout:
        """Of one slice."""
        return self._with_columns(self._fragment(N))

    @cached_property
    def sums(self) -> Layout:
        return self._with_rows(self._with_columns(self.instruction.accumulator(M, N)))


def choose_shape(tiling: Tiling, target: Target, schedule: Schedule, mmas: Sequence[Mma]) -> SkinnyShape:
    problem, block = tiling.problem, tiling.block
    along_k, along_n = schedule.waves or (max(block[K] // _USUAL_DEPTH, 1), 1)
    sizes = f"block={schedule.block} on waves={along_k, along_n}"
    if along_k * along_n * target.wave_size > MAX_THREADS:
        raise ScheduleError(f"{sizes} has over {MAX_THREADS} threads. {_REMEDY}")
    depth, columns = block[K] // along_k, block[N] // along_n
    slice_depth = math.gcd(depth, problem.scales.depth if problem.scales else _USUAL_DEPTH)
    mma = _instruction(mmas, problem, schedule, slice_depth)
    if block[M] % mma.n or block[N] % (along_n * mma.m) or block[K] % (along_k * mma.k):
        raise ScheduleError(
            f"with copy='none', waves are counted along K and N, and {sizes} must give each a multiple of "
            f"{mma.n, mma.m, mma.k}. {_REMEDY}"
        )
    if (held := depth * columns * len(problem.products) // target.wave_size) > _MOST_ELEMENTS:
        raise ScheduleError(f"{sizes} gives a lane {held} elements of B; the limit is {_MOST_ELEMENTS}. {_REMEDY}")
    assert problem.operands
    instruction, data = matrix_instruction(target, mma), loads(problem.operands[1])[:1]
    k_run, n_run = (max((access_of(x, axis, _LONGEST_RUN).positions for x in data), default=1) for axis in (K, N))
    k_run = max(min(max(k_run, _LEAST_RUN), slice_depth // instruction.k_groups), instruction.k_per_lane)
    n_run = math.gcd(max(n_run, SUMS_PER_ACCESS), columns // mma.n)
    return SkinnyShape(instruction, {K: along_k, N: along_n}, block[M], columns, depth, slice_depth, k_run, n_run)


def _instruction(mmas: Sequence[Mma], problem: GemmView, schedule: Schedule, slice_depth: int) -> Mma:
    """The deepest that a slice fills."""
    if not (found := [mma for mma in mmas if mma.m == _SIDE and mma.a.bits == 16]):
        raise ScheduleError("copy='none' is for operands that are multiplied as f16 or bf16. Leave it out.")
    if not (wanted := [mma for mma in found if schedule.mma in (None, mma.shape)]):
        raise ScheduleError(f"copy='none' takes mma={found[0].shape} here, not {schedule.mma}. Leave mma out.")
    mma = max(wanted, key=lambda mma: (mma.k <= slice_depth, mma.k if mma.k <= slice_depth else -mma.k))
    if problem.scales and mma.k > problem.scales.depth:
        raise ScheduleError(
            f"mma={mma.shape} is deeper than the scales' blocks of {problem.scales.depth}. Leave it out."
        )
    return mma
