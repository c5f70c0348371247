"""Fused attention: its schedules, and whether one fits."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ck_mlir import mlir
from ck_mlir.capabilities import INPUT_TYPES
from ck_mlir.errors import ScheduleError
from ck_mlir.pipelines.program import Dispatch
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.arch.architectures import matrix_instruction
from ck_mlir.pipelines.tiled.arch.block_copy import BlockCopy
from ck_mlir.pipelines.tiled.arch.product import RUN, WaveProduct
from ck_mlir.pipelines.tiled.graph.function import Graph, Unsupported
from ck_mlir.pipelines.tiled.graph.gemm import K, M, N
from ck_mlir.pipelines.tiled.graph.nodes import loads
from ck_mlir.pipelines.tiled.kernels.attention.match import Attention, match
from ck_mlir.pipelines.tiled.kernels.attention.online import OnlineSoftmax
from ck_mlir.pipelines.tiled.kernels.launcher import Launcher
from ck_mlir.pipelines.tiled.kernels.plan import Plan, Request, rank
from ck_mlir.pipelines.tiled.lang.tiling import Tiling
from ck_mlir.pipelines.tiled.lang.view import access_length
from ck_mlir.targets import Mma, Target

_LARGEST_HEAD, _MOST_WAVES = 128, 8
_MOST_ACCUMULATORS = 160
# The registers that tiles may take, and leave enough of 256 for addresses and masks.
_COMFORTABLE = {"cdna": 152, "rdna": 152, "hopper": 160}
# Queries, keys and waves, in order of preference.
_BLOCKS = ((128, 64, 4), (128, 32, 4), (64, 64, 4), (128, 64, 8), (64, 32, 4), (128, 32, 8), (64, 16, 4))


class AttentionPlan(Plan):
    """`block` is the queries of a workgroup, the keys of a step, and the head size. Waves divide the queries."""

    def __init__(self, problem: Attention, target: Target, schedule: Schedule) -> None:
        """`schedule` has a block, which `plans` derives."""
        assert schedule.block
        self._problem, self._target = problem, target
        queries, keys, depth = block = schedule.block
        waves = schedule.waves or (next(n for n in (4, 2, 1) if queries % (16 * n) == 0 or n == 1), 1)
        mma = self._choose_mma(schedule, queries // waves[0])
        self.schedule = replace(schedule, pipeline="tiled", waves=waves, mma=mma.shape)
        self._product = WaveProduct(matrix_instruction(target, mma), queries // waves[0], waves[0])
        self._check_shape(block, waves, mma)
        unit = max(self._product.span, mma.n)
        columns, threads = -(-int(problem.averaging.extents[N]) // unit) * unit, waves[0] * target.wave_size
        scoring, averaging = self._tilings = (
            Tiling(problem.scoring, block, grouped=False),
            Tiling(problem.averaging, (queries, columns, keys), grouped=False),
        )
        self._copies = (
            BlockCopy(scoring.operand(1, mma.a), depth, threads),
            BlockCopy(averaging.operand(1, mma.a), keys, threads),
        )
        self.dispatch = Dispatch("", averaging.tiles, threads, sum(copy.bytes for copy in self._copies), mma)
        for need, limit, what in (
            (self.dispatch.lds_bytes, target.lds_bytes, "bytes of LDS"),
            (queries * (keys + columns) // threads, _MOST_ACCUMULATORS, "accumulator registers per lane"),
        ):
            if need > limit:
                raise ScheduleError(
                    f"block={block} on waves={waves} needs {need} {what}; the limit is {limit}. {self._remedy}"
                )
        # First come those that leave registers to spare, then those that fill the chip, then long steps.
        self.cost = max(self.registers, _COMFORTABLE[target.family]), self.slack, -queries * keys / waves[0]

    @property
    def _remedy(self) -> str:
        return f"Try block={(64, 32, _depth(self._problem))} with waves=(4, 1)."

    def _choose_mma(self, schedule: Schedule, height: int) -> Mma:
        mmas = _instructions(self._problem, self._target)
        if schedule.mma is None:
            return max(mmas, key=lambda x: (height % x.m == 0, x.shape))
        if not (named := [x for x in mmas if x.shape == schedule.mma]):
            raise ScheduleError(
                f"attention on {self._target} cannot use mma={schedule.mma} for {mmas[0].a}. "
                f"Use mma={' or '.join(str(x.shape) for x in mmas)}."
            )
        return named[0]

    def _check_shape(self, block: tuple[int, int, int], waves: tuple[int, int], mma: Mma) -> None:
        least, depth = max(self._product.span, mma.n), _depth(self._problem)
        rules = {
            f"waves={waves} must be (1, 1) to ({_MOST_WAVES}, 1)": waves[0] <= _MOST_WAVES and waves[1] == 1,
            f"the block's M={block[0]} must be a multiple of {waves[0] * mma.m}": block[0] % (waves[0] * mma.m) == 0,
            f"the block's N={block[1]} must be a power of two from {least}": block[1] >= least
            and block[1].bit_count() == 1,
            f"the block's K={block[2]} must be {depth}, the head size rounded up": block[2] == depth,
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise ScheduleError(f"for attention with mma={mma.shape}, {broken[0]}. {self._remedy}")

    @property
    def registers(self) -> int:
        """An estimate, from the queries, the scores, the accumulator and the loads in flight."""
        (scoring, averaging), mma = self._tilings, self._product.instruction.mma
        widths = scoring.block[N], averaging.block[N], scoring.block[K]
        scores, accumulator, queries = (scoring.block[M] * width // self.dispatch.threads for width in widths)
        lengths = {x: access_length(x, N, RUN) for x in loads(*scoring.guarded([self._problem.score]))}
        biases = sum(scores // n * max(n * load.type.width // 32, 1) for load, n in lengths.items())
        return scores + accumulator + queries * mma.copies // 2 + biases + sum(copy.registers for copy in self._copies)

    @property
    def slack(self) -> int:
        """A block's queries, if fewer would put more of the chip to work. Otherwise 0."""
        height = self._tilings[0].block[M]
        is_idle = int(self.dispatch.grid) < self._target.compute_units
        return height if is_idle or 2 * int(self._problem.scoring.extents[M]) <= height else 0

    def emit(self, launcher: Launcher, name: str) -> None:
        with launcher.kernel(replace(self.dispatch, symbol=name)) as kernel:
            OnlineSoftmax(kernel, self._problem, self._tilings, self._copies, self._product).emit()


def plans(graph: Graph, request: Request) -> list[AttentionPlan]:
    if (problem := match(graph)) is None:
        return []
    request.refuse_fields("attention", "block", "waves", "mma")
    if (size := max(int(problem.scoring.extents[K]), int(problem.averaging.extents[N]))) > _LARGEST_HEAD:
        raise Unsupported(f"its head size is {size}, and the fused kernel's limit is {_LARGEST_HEAD}")
    candidates = _candidates(request.schedule, _depth(problem))
    return rank(candidates, lambda schedule: [AttentionPlan(problem, request.target, schedule)])


def _candidates(given: Schedule, depth: int) -> Iterator[Schedule]:
    if given.block:
        yield given
        return
    for queries, keys, waves in _BLOCKS:
        count = given.waves[0] if given.waves else waves
        yield replace(given, block=(queries // waves * count, keys, depth), waves=given.waves or (waves, 1))


def _depth(problem: Attention) -> int:
    """The rows of K in LDS are a power of two long, which the swizzle needs."""
    return max(1 << (int(problem.scoring.extents[K]) - 1).bit_length(), 32)


def _instructions(problem: Attention, target: Target) -> list[Mma]:
    assert problem.scoring.operands
    dtype = mlir.dtype_of(problem.scoring.operands[0].type)
    # wgmma reads LDS by itself, and so leaves no choice of which lane gets which column.
    found = [mma for mma in target.mmas if mma.a is mma.b is dtype and mma.waves == 1]
    if not found or dtype not in INPUT_TYPES["attention"]:
        raise Unsupported(f"the fused attention kernel takes f16 and bf16, not {dtype}")
    return found
