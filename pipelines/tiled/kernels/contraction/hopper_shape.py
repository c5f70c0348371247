"""How a block is shared among Hopper's warpgroups and their wgmmas."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ck_mlir.errors import ScheduleError
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.arch.hopper.matrix import WARPGROUP, Wgmma
from ck_mlir.pipelines.tiled.arch.hopper.slabs import LINE_BYTES
from ck_mlir.pipelines.tiled.graph.gemm import GemmView, K, M, N
from ck_mlir.pipelines.tiled.kernels.contraction.epilogue import output_axis
from ck_mlir.pipelines.tiled.lang.layout import Layout, Place
from ck_mlir.pipelines.tiled.lang.tiling import contiguous_in
from ck_mlir.targets import SHORT_SUM, Mma, Target

_ROWS, _LEAST_COLUMNS = 64, 16  # of a wgmma
_FULL_RATE = 128  # columns; a narrower one waits for shared memory
_MOST_REGISTERS = 192  # for a thread's sums
B_NAMES = (N, "_twin")  # what each product's B is known by, as A is by M
_REMEDY = "Try block=(128, 128, 128) with waves=(2, 1)."


@dataclass(frozen=True)
class BlockShape:
    """A wgmma has 64 rows and any multiple of 16 columns. Its rows may lie along N, which suits a small or odd M."""

    block: Mapping[str, int]  # of one workgroup
    groups: Mapping[str, int]  # warpgroups along M and N
    mma: Mma  # its `a` is the type of the operand that has the rows
    rows: str
    short_sum: int | None  # if the wgmmas start over after so many k, and their sums are added to totals in f32
    products: int = 1  # each has a `block` of accumulators
    diagonal: tuple[int, int] | None = None  # as the problem has it

    @property
    def columns(self) -> str:
        return N if self.rows == M else M

    @property
    def threads(self) -> int:
        return self.groups[M] * self.groups[N] * WARPGROUP

    @property
    def accumulators(self) -> int:
        """Of one thread."""
        return self.products * self.block[M] * self.block[N] // self.threads

    @property
    def registers(self) -> int:
        return self.accumulators + bool(self.short_sum) * self.mma.n // 2

    @property
    def wgmmas(self) -> int:
        """Of a step."""
        groups = self.block[N] // self.diagonal[0] if self.diagonal else 1
        return self.products * math.prod(self.block.values()) // math.prod(self.mma.shape) // groups

    @property
    def adjoining(self) -> int:
        """The columns that an epilogue may cut into parts. Merged groups' narrow wgmmas count as one."""
        return self.own(self.columns) if self.diagonal else self.mma.n

    def multiplies(self, corner: Place, k: int) -> bool:
        """Whether the wgmma at that corner of the block, and that k of a step, has a part in the result."""
        return not self.diagonal or int(corner[N]) // self.diagonal[0] == k // self.diagonal[1]

    def own(self, axis: str) -> int:
        """A warpgroup's extent."""
        return self.block[axis] // self.groups[axis]

    @property
    def instruction(self) -> dict[str, int]:
        return {self.rows: self.mma.m, self.columns: self.mma.n}

    @cached_property
    def layout(self) -> Layout:
        layout = Wgmma(self.mma).accumulator(self.columns, self.rows)
        for axis in (self.columns, self.rows):
            layout = layout.in_registers(axis, self.own(axis) // self.instruction[axis])
        return layout.across_threads(N, self.groups[N]).across_threads(M, self.groups[M])


def choose_shape(problem: GemmView, target: Target, schedule: Schedule, mmas: Sequence[Mma]) -> BlockShape:
    """The widest instruction that fits. Its columns follow the output's contiguous axis, where that costs nothing."""
    assert schedule.block
    block = dict(zip((M, N, K), schedule.block, strict=True))
    block[N] //= len(problem.products)
    waves = schedule.waves or ((2, 1) if block[M] % 128 == 0 else (1, 1) if block[M] % _ROWS == 0 else _along_n(block))
    if waves[0] * waves[1] > 2:
        raise ScheduleError(f"on {target}, waves={waves} counts warpgroups, and the limit is 2. {_REMEDY}")
    if (each := math.prod(schedule.block[:2]) // (waves[0] * waves[1] * WARPGROUP)) > _MOST_REGISTERS:
        raise ScheduleError(
            f"block={schedule.block} on waves={waves} needs {each} accumulator registers per thread; "
            f"the limit is {_MOST_REGISTERS}. {_REMEDY}"
        )
    shapes = list(_shapes(problem, target, block, dict(zip((M, N), waves, strict=True)), mmas))
    if not (wanted := [x for x in shapes if schedule.mma in (None, x.mma.shape)]):
        widest = max(shapes, key=lambda x: (x.mma.k, x.mma.n)).mma.shape
        raise ScheduleError(f"on {target} this block takes the wgmma {widest}, not mma={schedule.mma}. Leave mma out.")
    along = output_axis(problem)
    return max(wanted, key=lambda x: (x.mma.k, min(x.mma.n, _FULL_RATE), x.columns == along, x.mma.n))


def _short_sum(problem: GemmView, mma: Mma, block: Mapping[str, int]) -> int | None:
    limits = [SHORT_SUM] * mma.sums_shortly + ([problem.scales.depth] if problem.scales else [])
    return math.gcd(block[K], *limits) if limits else None


def _along_n(block: Mapping[str, int]) -> tuple[int, int]:
    return 1, 2 if block[N] % 128 == 0 else 1


def _shapes(
    problem: GemmView, target: Target, block: Mapping[str, int], groups: Mapping[str, int], mmas: Sequence[Mma]
) -> Iterator[BlockShape]:
    """All that fit, of which there is at least one."""
    line = {mma: LINE_BYTES // mma.a.size for mma in mmas if mma.waves == 4}
    if not (deep_enough := [mma for mma, size in line.items() if block[K] % size == 0]):
        raise ScheduleError(
            f"on {target}, the block's K={block[K]} must be a multiple of {min(line.values())}. {_REMEDY}"
        )
    sizes = f"block={tuple(block.values())} on waves={tuple(groups.values())}"
    reason = (
        f"{sizes} must give a warpgroup a multiple of {_ROWS} along M or N, and of {_LEAST_COLUMNS} along the other"
    )
    found = False
    for rows, columns in ((M, N), (N, M)):
        if block[rows] % (_ROWS * groups[rows]):
            continue
        is_k_major = all(contiguous_in(x, columns == N) == K for x in problem.products)
        for mma in (x for x in deep_enough if block[columns] % (x.n * groups[columns]) == 0):
            if problem.diagonal and (rows, mma.n) != (M, problem.diagonal[0]):
                continue
            ordered, short_sum = mma if rows == M else mma.transposed, _short_sum(problem, mma, block)
            shape = BlockShape(block, groups, ordered, rows, short_sum, len(problem.products), problem.diagonal)
            keeps_to_lines = problem.diagonal or mma.n == block[columns] or mma.n % line[mma] == 0
            if not (is_k_major or mma.a.size == 1 or keeps_to_lines):
                name = "MN"[columns == N]
                reason = f"{'AB'[columns == N]} is contiguous in {name}, so {sizes} must cut {name} at multiples of 64"
            elif shape.registers > _MOST_REGISTERS:
                reason = f"{sizes} leaves no registers for a partial sum; the limit is {_MOST_REGISTERS} in all"
            else:
                found = True
                yield shape
    if not found:
        raise ScheduleError(f"on {target}, {reason}. {_REMEDY}")
