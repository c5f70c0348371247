"""Fused attention and its gradients: their schedules, and whether one fits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ck_mlir.errors import ScheduleError
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.graph.function import Graph, Unsupported
from ck_mlir.pipelines.tiled.kernels.attention import fitting
from ck_mlir.pipelines.tiled.kernels.attention.chain import Chain
from ck_mlir.pipelines.tiled.kernels.attention.match import Attention, match
from ck_mlir.pipelines.tiled.kernels.attention.results import FEW_SPLITS, SHARES, Results
from ck_mlir.pipelines.tiled.kernels.attention.tiles import Tiles
from ck_mlir.pipelines.tiled.kernels.attention.wave_loop import padded_depth
from ck_mlir.pipelines.tiled.kernels.launcher import Launcher
from ck_mlir.pipelines.tiled.kernels.plan import Plan, Request, Workspace, rank
from ck_mlir.pipelines.tiled.lang.memory import NEAR_BYTES
from ck_mlir.symbolic import Index, index, maximum, minimum

_LARGEST_HEAD = 576
_MOST_SPLITS, _FEW_ROWS = 128, 128
_ENOUGH_KEYS = 256  # in a split, for the chip to be filled more than once
_ENOUGH_SPLITS, _MOST_ROUNDS, _FULL_ROUNDS = 24, 8, 3
# Rows, keys and waves, in order of preference.
_WAVE_BLOCKS = (
    *((128, 64, 4), (128, 32, 4), (64, 64, 4), (128, 64, 8), (64, 32, 4), (128, 32, 8), (64, 16, 4)),
    *((32, 32, 2), (16, 32, 1), (32, 16, 2), (16, 16, 1)),
)
_WARPGROUP_BLOCKS = ((128, 192, 2), (128, 128, 2), (128, 64, 2), (64, 128, 1), (64, 64, 1), (128, 32, 2), (64, 32, 1))


class AttentionPlan(Plan):
    """`block` is the rows of a workgroup, the keys of a step, and the head size. Waves divide the rows."""

    def __init__(self, problem: Attention, request: Request, schedule: Schedule) -> None:
        """`schedule` has a block, which `plans` derives."""
        assert schedule.block
        self._problem, self._request, (rows, keys, _) = problem, request, schedule.block
        fitter = fitting.fitter_for(problem.chains[0], request.target, schedule, _depth(problem))
        self._units = request.target.compute_units * fitter.resident
        splits, split_k = self._splits(Tiles(problem.chains[0], rows, keys), schedule.split_k)
        first = problem.chains[0]
        is_fixed = first.keys.is_constant and not first.visible.lookups  # and so split exactly as the schedule says
        least = 1 if is_fixed else max(self._least_keys(first) // keys, 1)
        fits = [x for chain in problem.chains for x in fitter.fit(Tiles(chain, rows, keys, 1, splits, least))]
        self._loops = [x.loop for x in fits]
        self.schedule = replace(fitter.schedule(self._loops), pipeline="tiled", split_k=split_k)
        # First come those that fit with room to spare, then those that fill the chip, then long steps.
        self.cost = max(x.strain for x in fits), max(map(self._slack, fits)), -fitter.step

    def _splits(self, tiles: Tiles, given: int | None) -> tuple[Index, int | None]:
        """How many workgroups share a tile's keys, and the `split_k` that says so.

        With run-time sizes that is only the most. The shares just fill the chip, several times if they are long enough,
        so that sequences of unequal lengths even out.
        """
        can_split = tiles.chain.softmax and len(self._problem.chains) == 1
        if given and given > (_MOST_SPLITS if can_split else 1):
            limit = _MOST_SPLITS if can_split else "1 for gradients, which are summed in one order"
            raise ScheduleError(f"split_k={given} is too many for attention; the limit is {limit}. Leave it out.")
        count, keys = maximum(tiles.unsplit, 1), tiles.chain.keys
        enough = minimum(count, _MOST_ROUNDS * self._units) * minimum(keys // _ENOUGH_KEYS, _ENOUGH_SPLITS)
        shares = minimum(maximum(enough // self._units, 1), _MOST_ROUNDS) * self._units
        splits = maximum(
            minimum(minimum(shares // count, keys // self._least_keys(tiles.chain)), given or _MOST_SPLITS), 1
        )
        if given:
            return index(given) if splits.is_constant else splits, given
        is_full = splits == 1 or count.evaluate(self._request.sizes) > _FULL_ROUNDS * self._units
        if is_full or not can_split or self._rows_of(tiles.chain) > _FEW_ROWS:
            return index(1), None
        if splits.is_constant:
            return splits, int(splits)
        is_few = _MOST_ROUNDS * self._units <= FEW_SPLITS * count.evaluate(self._request.sizes)
        return self._splits(tiles, FEW_SPLITS if is_few else _MOST_SPLITS)

    def _least_keys(self, chain: Chain) -> int:
        """Of a split. Its rows and its share then add under a tenth to what it reads; Hopper's L2 hides those."""
        return min(max(96 * chain.rows.high, 256), 768) if self._request.target.is_amd else 128

    def _rows_of(self, chain: Chain) -> int:
        """Of one head in a typical sequence."""
        sizes = self._request.sizes
        sequences = max(chain.batch[chain.sequences.loop].evaluate(sizes) - 1, 1) if chain.sequences else 1
        return -(-chain.rows.evaluate(sizes) // sequences)

    def _slack(self, fit: fitting.Fit) -> int:
        """A block's rows, if fewer would put more of the chip to work. Otherwise 0."""
        tiles, target = fit.loop.tiles, self._request.target
        rows = self._rows_of(tiles.chain)
        is_idle = rows > _FEW_ROWS and tiles.count.evaluate(self._request.sizes) < target.compute_units * 0.7
        is_tall = 2 * rows <= tiles.rows
        return tiles.rows if is_tall else max(tiles.rows, 64) if is_idle else (tiles.rows < min(rows, 64)) * 65

    @property
    def _needs(self) -> dict[str, Workspace]:
        results = Results(self._loops[0].tiles, self._loops[0].unit)  # only a lone loop is ever split
        shares = {SHARES: results.workspace} if results.is_split else {}
        return {x.name: x.workspace for x in self._problem.row_sums} | shares

    @property
    def workspaces(self) -> dict[str, Workspace]:
        """With run-time sizes they get 32-bit addresses, as the tensors do. Their bytes are among the counters."""
        return {
            name: x if x.elements.is_constant else x._replace(elements=minimum(x.elements, NEAR_BYTES // x.dtype.size))
            for name, x in self._needs.items()
        }

    @property
    def counters(self) -> list[Index]:
        counted = [x for loop in self._loops for x in (loop.tiles.chain.rows, loop.tiles.count)]
        sizes = (x.elements if x.elements.is_constant else x.bytes for x in self._needs.values())
        return [*counted, *sizes]

    def emit(self, launcher: Launcher, name: str) -> None:
        for number, row_sum in enumerate(self._problem.row_sums):
            row_sum.emit(launcher, f"{name}_row_sum{number}")
        for number, loop in enumerate(self._loops):
            loop.emit(launcher, f"{name}_{number}" if len(self._loops) > 1 else name)
            if (results := Results(loop.tiles, loop.unit)).is_split:
                results.merge(launcher, f"{name}_merge")


def plans(graph: Graph, request: Request) -> Sequence[AttentionPlan]:
    if (problem := match(graph)) is None:
        return []
    request.refuse_fields("attention", "block", "waves", "mma", "stages", "split_k")
    sizes = [size for x in problem.chains for size in (*(p.depth for p in x.products), *(s.width for s in x.sums))]
    if max(sizes) > _LARGEST_HEAD:
        raise Unsupported(f"its head size is {max(sizes)}, and the fused kernel's limit is {_LARGEST_HEAD}")
    return rank(_candidates(request, _depth(problem)), lambda schedule: [AttentionPlan(problem, request, schedule)])


def _candidates(request: Request, depth: int) -> Iterator[Schedule]:
    given = request.schedule
    if given.block:
        yield given
        return
    for rows, keys, waves in _WARPGROUP_BLOCKS if fitting.asks_for_wgmma(request.target, given) else _WAVE_BLOCKS:
        count = given.waves[0] if given.waves else waves
        yield replace(given, block=(rows // waves * count, keys, depth), waves=given.waves or (waves, 1))


def _depth(problem: Attention) -> int:
    return padded_depth(problem.chains[0].products[0].depth)
