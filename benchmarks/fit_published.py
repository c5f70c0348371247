"""Fit the cost models of gfx942 and gfx950 to half of AMD's published winners, and compare with the other half.

    python benchmarks/fit_published.py FOLDER          # how the shipped models agree with the held-out half
    python benchmarks/fit_published.py FOLDER --fit    # the [model] tables, from the first half alone

FOLDER holds checkouts named hipBLASLt, aiter and MIOpen. It needs PyYAML, and no GPU.
"""

import argparse
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import published
from fit_model import fit, table
from published import Row

from ck_mlir import Schedule, dialects, mlir
from ck_mlir.pipelines.tiled.kernels.contraction import plan as contraction
from ck_mlir.pipelines.tiled.kernels.contraction.model import Demand, Model, model_of
from ck_mlir.pipelines.tiled.source import Source
from ck_mlir.targets import as_target

PEAK_HERTZ = {"gfx942": 2.1e9, "gfx950": 2.4e9}
# A fit starts from the family's estimates and these: LDS's width, three quarters of HBM's rate, and a clock that falls.
STARTS = {
    "gfx942": {"lds_bytes_per_cycle": 128, "memory_bytes_per_cycle": 1900, "mma_slowdown": 1.5},
    "gfx950": {"lds_bytes_per_cycle": 256, "memory_bytes_per_cycle": 2500, "mma_slowdown": 1.3},
}
MOST_ROWS = 250  # of a table that has only times, evenly spaced
SOFTNESS = 0.02  # in a fit, schedules whose costs differ by about this share count as equally likely choices


class Table:
    """The rows of one source for one target, with all the schedules that the default is chosen from."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows, self.source, self.target = rows, rows[0].source, as_target(rows[0].target)
        choices = [self._choices(row) for row in rows]
        self._starts = np.cumsum([0, *map(len, choices[:-1])])
        self._row = np.repeat(np.arange(len(rows)), list(map(len, choices)))
        schedules, demands = zip(*itertools.chain(*choices), strict=True)
        self._demands = Demand(*np.array(demands, float).T.copy())
        areas, sides, self._seconds, self._is_large = np.array(
            [(x.tile_area, x.mma_side, x.seconds, x.is_large) for x in rows], float
        ).T
        self._doublings = abs(np.log2([x.block[0] * x.block[1] for x in schedules] / areas[self._row]))
        self._has_its_mma = [x.mma[0] for x in schedules] == sides[self._row]
        self._transposes = np.array([(len(x.transposed_bytes), 2 * sum(x.transposed_bytes)) for x in rows])
        self.has_tiles, self.has_times = rows[0].tile_area is not None, self.target.label in PEAK_HERTZ

    def _choices(self, row: Row) -> list[tuple[Schedule, Demand]]:
        linalg = dialects.build(row.op)
        with mlir.context():
            source = Source(linalg, self.target)
            # The model is the contraction's, though another family takes some convolutions of few channels.
            plans = contraction.plans(source._graph(frozenset()), source.request(Schedule(), {}))
            return [(x.schedule, x.demands[0]) for x in plans if x.cost[:-1] == plans[0].cost[:-1]]

    def _time_ratios(self, model: Model, cycles: np.ndarray) -> np.ndarray:
        transposing = self._transposes @ (model.launch_latency, 1 / model.memory_bytes_per_cycle)
        seconds = (np.minimum.reduceat(cycles, self._starts) + transposing) / PEAK_HERTZ[self.target.label]
        return (seconds / self._seconds)[self._seconds > 0]

    def misfit(self, model: Model) -> float:
        cycles = model.cycles(self._demands)
        total = abs(np.log(self._time_ratios(model, cycles))).mean()
        if self.has_tiles:
            odds = (np.minimum.reduceat(cycles, self._starts)[self._row] / cycles) ** (1 / SOFTNESS)
            chances = odds / np.add.reduceat(odds, self._starts)[self._row]
            is_wrong_mma = self._is_large[self._row] * ~self._has_its_mma
            total += chances @ (6 * (self._doublings > 1) + self._doublings + 3 * is_wrong_mma) / len(self.rows)
        return float(total)

    def agreement(self, model: Model) -> Iterator[str]:
        cycles = model.cycles(self._demands)
        chosen = np.lexsort((cycles, self._row))[self._starts]
        if self.has_tiles:
            yield f"tile within twice or half the winner's area: {_share(self._doublings[chosen] <= 1)}"
            yield f"the winner's MFMA on large shapes: {_share(self._has_its_mma[chosen][self._is_large == 1])}"
        if self.has_times:
            ratios = self._time_ratios(model, cycles)
            low, median, high = np.percentile(ratios, (25, 50, 75))
            yield f"model's time over published: median {median:.2f}, quartiles {low:.2f} and {high:.2f}"
            yield f"time within 25%: {_share(abs(ratios - 1) <= 0.25)}"


def _share(hits: np.ndarray) -> str:
    return f"{hits.sum()} of {len(hits)} ({hits.mean():.1%})"


def tables(rows: Sequence[Row], is_held_out: bool) -> Iterator[Table]:
    for source, target in dict.fromkeys((x.source, x.target) for x in rows):
        own = [x for x in rows if (x.source, x.target, x.is_held_out) == (source, target, is_held_out)]
        has_tiles = own[0].tile_area is not None
        # The MI308X shares gfx942's model, and takes no part in the fit.
        if target in PEAK_HERTZ or (has_tiles and is_held_out):
            yield Table(own if has_tiles else own[:: -(-len(own) // MOST_ROWS)])


def fitted(chip: str, fitting: Sequence[Table]) -> Model:
    start = dataclasses.replace(model_of(as_target("gfx90a")), wide_mma_slowdown=1.1, **STARTS[chip])
    own = [x for x in fitting if x.target.name == chip]
    # LDS's width is known, and times alone do not say which MFMA the winners use.
    fixed = ["lds_bytes_per_cycle", *["wide_mma_slowdown"] * (not any(x.has_tiles for x in own))]
    return fit(start, lambda model: sum(x.misfit(model) for x in own), sweeps=5, fixed=fixed)


def report(found: Sequence[Table], models: dict[str, Model]) -> None:
    for x in found:
        print(f"{x.source}, {x.target.label}", *x.agreement(models[x.target.name]), sep="\n  ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fit", action="store_true")
    arguments = parser.parse_args()
    if not (found := list(tables(published.read(arguments.folder), is_held_out=not arguments.fit))):
        parser.error(f"{arguments.folder} has no checkout named hipBLASLt, aiter or MIOpen")
    models = {chip: fitted(chip, found) if arguments.fit else model_of(as_target(chip)) for chip in PEAK_HERTZ}
    report(found, models)
    if arguments.fit:
        print(*(f"\n# {chip}\n{table(model)}" for chip, model in models.items()), sep="\n")


if __name__ == "__main__":
    main()
