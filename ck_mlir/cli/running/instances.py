"""The schedules that a command tries, which CK calls instances: tiles, times ways to divide K."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import ck_mlir as ck
from ck_mlir import dialects, pipelines
from ck_mlir.cli.parsing.positionals import Values
from ck_mlir.cli.problems.problem import Problem
from ck_mlir.ops.formula import Formula
from ck_mlir.targets import Target

_UNDECIDED = ck.Schedule()
_MOST_FOR_ROWS = 12
ANY_BLOCKS = 2**32 - 1


@dataclass
class Instances:
    schedules: list[ck.Schedule] = field(default_factory=list)  # the library's own choice is the first
    refused: dict[ck.Schedule, ck.ScheduleError] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def split_k(pieces: int, sweep: Sequence[int]) -> list[ck.Schedule]:
    """For CK's KBatch or SplitK, of which 0 or less asks for a sweep."""
    if pieces > 0:
        return [ck.Schedule(split_k=pieces)]
    return [_UNDECIDED, *(ck.Schedule(split_k=count) for count in sweep)]


def stream_k(values: Values, sweep: Sequence[int]) -> list[ck.Schedule]:
    """For CK's Streamk_sel, of which -1 asks for a sweep, and Grid_size."""
    grid, select = values["Grid_size"], values["Streamk_sel"]
    selections = sweep if select < 0 else [select]
    return [ck.Schedule(stream_k=ck.StreamK(None if grid < 0 else grid, x)) for x in selections]


def stream_k_blocks(values: Values) -> list[ck.Schedule]:
    """For the older Stream-K's NumSKBlocks. With 0 no tile is shared, and -1, also as an unsigned, fills the chip."""
    blocks = values["NumSKBlocks"]
    return [ck.Schedule(stream_k=ck.StreamK(blocks if 0 < blocks < ANY_BLOCKS else None, select=int(blocks != 0)))]


def whole_k(values: Values) -> list[ck.Schedule]:
    """For a program with no argument that divides K."""
    return [_UNDECIDED]


def find(problem: Problem, target: Target, given: ck.Schedule | None, partitions: Sequence[ck.Schedule]) -> Instances:
    """`given`, or with None each of the chip's named tiles, under each partition. Compiles nothing."""
    linalg, first = dialects.build(problem.op), given or _UNDECIDED

    def completed(schedule: ck.Schedule) -> ck.Schedule:
        return pipelines.schedule_for(linalg, target, schedule, problem.typical_sizes)

    found = Instances()
    is_tiled = completed(first).pipeline == "tiled"
    if not is_tiled or first.split_k or first.stream_k:
        settled = ck.Schedule(stream_k=first.stream_k) if first.stream_k else ck.Schedule(split_k=first.split_k or 1)
        if _UNDECIDED not in partitions and settled not in partitions:
            reason = "--schedule says how to divide K" if is_tiled else "The iree pipeline does not divide K"
            found.notes.append(f"{reason}, so the arguments about that have no effect.")
        found.schedules.append(completed(first))
        return found
    for tile in [given] if given else [_UNDECIDED, *_named_tiles(linalg, problem, target)]:
        for schedule in (replace(tile, split_k=x.split_k or tile.split_k, stream_k=x.stream_k) for x in partitions):
            try:
                if (complete := completed(schedule)) not in found.schedules:
                    found.schedules.append(complete)
            except ck.ScheduleError as refusal:
                found.refused[schedule] = refusal
    if not found.schedules:
        raise next(iter(found.refused.values()))
    return found


def _named_tiles(linalg: str, problem: Problem, target: Target) -> list[ck.Schedule]:
    """Those that fit the problem, the most promising first."""
    ranked = pipelines.ranked(linalg, target, _UNDECIDED, problem.typical_sizes)
    if isinstance(problem.op, Formula):  # these have no list of tiles, and their blocks suit their split_k
        return [x.schedule for x in ranked[:_MOST_FOR_ROWS]]
    return list(dict.fromkeys(replace(x.schedule, split_k=None, stream_k=None) for x in ranked))
