"""From a schedule to loops that fit the chip's registers and LDS, by giving up as little as can be."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ck_mlir.capabilities import INPUT_TYPES
from ck_mlir.errors import ScheduleError
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.arch.architectures import matrix_instruction
from ck_mlir.pipelines.tiled.arch.hopper.copies import LINE
from ck_mlir.pipelines.tiled.arch.product import WaveProduct
from ck_mlir.pipelines.tiled.graph.function import Unsupported
from ck_mlir.pipelines.tiled.graph.nodes import Load, loads
from ck_mlir.pipelines.tiled.kernels.attention.chain import Chain
from ck_mlir.pipelines.tiled.kernels.attention.tiles import Tiles
from ck_mlir.pipelines.tiled.kernels.attention.warpgroup_loop import REGISTERS, WarpgroupLoop
from ck_mlir.pipelines.tiled.kernels.attention.wave_loop import WaveLoop
from ck_mlir.targets import Mma, Target

_WGMMA_ROWS, _WIDEST_WGMMA, _MOST_STAGES = 64, 256, 4
_MOST_WAVES, _NARROWEST_TILE = 8, 128
# The registers that a wave's tiles may take: with enough of 256 left for addresses and masks, and at the very most.
_WAVE_REGISTERS = {"cdna": (176, 300), "rdna": (148, 160), "hopper": (160, 200)}
_MOST_ACCUMULATORS = 160
# What adds to a fit's strain: each further time that the products are computed, and too few registers.
_RECOMPUTES, _MAY_SPILL = 10, 100
_ESTIMATED = "registers per lane"
_REMEDY = "Leave the block out, or try one with fewer rows or keys."


class Fit(NamedTuple):
    loop: WaveLoop | WarpgroupLoop
    strain: int  # 0 if nothing was given up; it orders the compromises


class Fitter(ABC):
    resident: int  # how many workgroups it takes to keep a compute unit's loads going
    step: int  # the more a step of one wave has to do, the better
    _waves: tuple[int, int]

    def __init__(self, chain: Chain, target: Target, schedule: Schedule, depth: int) -> None:
        assert schedule.block
        self._target, self._given, self._block, self._depth = target, schedule, schedule.block, depth
        self._mmas = [mma for mma in target.mmas if mma.a is mma.b is chain.dtype]
        if not self._mmas or chain.dtype not in INPUT_TYPES["attention"]:
            raise Unsupported(f"the fused attention kernel takes f16 and bf16, not {chain.dtype}")

    @abstractmethod
    def schedule(self, loops: Sequence[WaveLoop | WarpgroupLoop]) -> Schedule: ...

    @abstractmethod
    def _ways(self, tiles: Tiles) -> Iterator[Fit]:
        """The loops for these tiles, best first."""

    @abstractmethod
    def _excess(self, loop: WaveLoop | WarpgroupLoop) -> tuple[int, int, str] | None:
        """What a loop needs too much of: how much, the limit, and its name."""

    def fit(self, tiles: Tiles) -> list[Fit]:
        """One loop if it can be. Otherwise one for each sum, whose columns may be divided among workgroups."""
        if len(tiles.chain.sums) > 1:
            if whole := next((x for x in self._ways(tiles) if not self._excess(x.loop)), None):
                return [whole]
            fits = [fit for part in tiles.chain.separated() for fit in self.fit(replace(tiles, chain=part))]
            return [Fit(loop, strain + _RECOMPUTES) for loop, strain in fits]
        for count in range(1, -(-tiles.chain.sums[0].width // _NARROWEST_TILE) + 1):
            for loop, strain in self._ways(replace(tiles, column_tiles=count)):
                if (excess := self._excess(loop)) is None:
                    return [Fit(loop, strain + _RECOMPUTES * (count - 1))]
        assert excess
        need, limit, what = excess
        if what == _ESTIMATED:  # it may still fit, and if not, the kernel warns that it spills
            return [Fit(loop, _MAY_SPILL)]
        raise ScheduleError(
            f"block={self._block} on waves={self._waves} needs {need} {what}; the limit is {limit}. {_REMEDY}"
        )

    def _check(self, mma: Mma, rules: dict[str, bool]) -> None:
        _, _, depth = self._block
        rules[f"the block's K={depth} must be {self._depth}, the head size rounded up"] = depth == self._depth
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise ScheduleError(f"for attention with mma={mma.shape}, {broken[0]}. {_REMEDY}")

    def _first_excess(
        self, loop: WaveLoop | WarpgroupLoop, *needs: tuple[int, int, str]
    ) -> tuple[int, int, str] | None:
        lds = loop.dispatch.lds_bytes, self._target.lds_bytes, "bytes of LDS"
        return next((x for x in (lds, *needs) if x[0] > x[1]), None)


class _WaveFitter(Fitter):
    def __init__(self, chain: Chain, target: Target, schedule: Schedule, depth: int) -> None:
        super().__init__(chain, target, schedule, depth)
        rows, keys, _ = self._block
        waves = self._waves = schedule.waves or (next(n for n in (4, 2, 1) if rows % (16 * n) == 0 or n == 1), 1)
        mma = self._choose_mma(rows // waves[0])
        self._product = WaveProduct(matrix_instruction(target, mma), rows // waves[0], waves[0])
        self.resident, self.step, least = max(4 // waves[0], 1), rows * keys // waves[0], max(self._product.span, mma.n)
        rules = {
            f"waves={waves} must be (1, 1) to ({_MOST_WAVES}, 1)": waves[0] <= _MOST_WAVES and waves[1] == 1,
            f"the block's M={rows} must be a multiple of {waves[0] * mma.m}": rows % (waves[0] * mma.m) == 0,
            f"the block's N={keys} must be a power of two from {least}": keys >= least and keys.bit_count() == 1,
            f"stages={schedule.stages} has no meaning": schedule.stages is None,
        }
        self._check(mma, rules)

    def _choose_mma(self, height: int) -> Mma:
        # wgmma reads LDS by itself, and so leaves no choice of which lane gets which column.
        mmas = [mma for mma in self._mmas if mma.waves == 1]
        if self._given.mma is None:
            return max(mmas, key=lambda x: (height % x.m == 0, x.shape))
        if not (named := [x for x in mmas if x.shape == self._given.mma]):
            raise ScheduleError(
                f"attention on {self._target} cannot use mma={self._given.mma} for {mmas[0].a}. "
                f"Use mma={' or '.join(str(x.shape) for x in mmas)}."
            )
        return named[0]

    def schedule(self, loops: Sequence[WaveLoop | WarpgroupLoop]) -> Schedule:
        return replace(self._given, waves=self._waves, mma=self._product.instruction.mma.shape)

    def _ways(self, tiles: Tiles) -> Iterator[Fit]:
        comfortable = _WAVE_REGISTERS[self._target.family][0]
        for given_up, (prefetches, keeps_rows) in enumerate(((True, True), (False, True), (False, False))):
            loop = WaveLoop(tiles, self._target, self._product, prefetches, keeps_rows)
            yield Fit(loop, 2 * given_up + (loop.registers > comfortable))

    def _excess(self, loop: WaveLoop | WarpgroupLoop) -> tuple[int, int, str] | None:
        # Eight waves must share a CDNA SIMD's registers in pairs.
        comfortable, most = _WAVE_REGISTERS[self._target.family]
        is_shared = self._waves[0] > 4 and self._target.family == "cdna"
        most = comfortable - 32 if is_shared else comfortable if self._target.split_registers else most
        accumulators = loop.accumulators, _MOST_ACCUMULATORS, "accumulator registers per lane"
        return self._first_excess(loop, accumulators, (loop.registers, most, _ESTIMATED))


class _WarpgroupFitter(Fitter):
    resident = 1

    def __init__(self, chain: Chain, target: Target, schedule: Schedule, depth: int) -> None:
        super().__init__(chain, target, schedule, depth)
        rows, keys, _ = self._block
        waves = self._waves = schedule.waves or (rows // _WGMMA_ROWS, 1)
        mmas = [mma for mma in self._mmas if mma.m == _WGMMA_ROWS]
        best = _best_keys(chain, waves[0], depth)
        self._mma, self.step = replace(mmas[0], n=keys), rows * (keys if keys <= best else 0)
        rules = {
            f"waves={waves} must be (1, 1) to ({max(REGISTERS)}, 1) warpgroups": waves in [(n, 1) for n in REGISTERS],
            f"the block's M={rows} must be {_WGMMA_ROWS} for each warpgroup": rows == _WGMMA_ROWS * waves[0],
            f"the block's N={keys} must be a multiple of 16, up to {_WIDEST_WGMMA}": any(x.n == keys for x in mmas),
            f"mma={schedule.mma} must be as wide as the block": schedule.mma in (None, self._mma.shape),
            f"stages={schedule.stages} must be 2 or more": schedule.stages != 1,
        }
        self._check(self._mma, rules)

    def schedule(self, loops: Sequence[WaveLoop | WarpgroupLoop]) -> Schedule:
        """Its stages are the most that any of the loops has."""
        stages = max(x.stages for x in loops if isinstance(x, WarpgroupLoop))
        return replace(self._given, waves=self._waves, mma=self._mma.shape, stages=self._given.stages or stages)

    def _ways(self, tiles: Tiles) -> Iterator[Fit]:
        for overlaps in (True, False):
            for stages in range(self._given.stages or _MOST_STAGES, 1, -1):
                loop = WarpgroupLoop(tiles, self._target, self._mma, self._waves[0], stages, overlaps)
                fits = not loop.has_contiguous_keys or tiles.keys % LINE == 0
                self._check(self._mma, {f"keys that are contiguous need an N that {LINE} divides": fits})
                yield Fit(loop, 0)

    def _excess(self, loop: WaveLoop | WarpgroupLoop) -> tuple[int, int, str] | None:
        assert isinstance(loop, WarpgroupLoop)
        columns = max(x.operand.rows for x in loop.value_copies), _WIDEST_WGMMA, "columns in one wgmma"
        return self._first_excess(
            loop, columns, (loop.registers, REGISTERS[loop.warpgroups][1], "registers per thread")
        )


def _best_keys(chain: Chain, warpgroups: int, depth: int) -> int:
    """The most keys that a step on Hopper gains from, as measured."""
    if not chain.softmax:  # gradients have no registers for more
        return 64
    if warpgroups == 1:  # a converted cache has only one step in flight
        return 64 if isinstance(chain.sums[0].values, Load) else 128
    return 192 if depth <= 64 and chain.visible.is_always and not loads(chain.sums[0].weight) else 128


def asks_for_wgmma(target: Target, schedule: Schedule) -> bool:
    """On Hopper it does, unless it names another instruction or has a shape that only mma.sync can serve.

    `waves` counts warpgroups up to 3. From 4 on it counts warps.
    """
    if target.family != "hopper" or schedule.mma:
        return target.family == "hopper" and schedule.mma is not None and schedule.mma[0] == _WGMMA_ROWS
    warpgroups = schedule.waves[0] if schedule.waves else schedule.block[0] // _WGMMA_ROWS if schedule.block else 1
    return warpgroups in REGISTERS and (not schedule.block or schedule.block[0] == warpgroups * _WGMMA_ROWS)


def fitter_for(chain: Chain, target: Target, schedule: Schedule, depth: int) -> Fitter:
    return (_WarpgroupFitter if asks_for_wgmma(target, schedule) else _WaveFitter)(chain, target, schedule, depth)
