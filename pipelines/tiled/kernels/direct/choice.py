"""The schedules that a direct convolution considers, with the fields that are given."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.kernels.direct.geometry import patch_of
from ck_mlir.pipelines.tiled.kernels.direct.match import Convolution
from ck_mlir.pipelines.tiled.kernels.plan import Request
from ck_mlir.pipelines.tiled.lang.memory import WIDEST
from ck_mlir.targets import CACHE_LINE, MAX_THREADS

PerThread = tuple[int, int, int]

_ROWS, _COLUMNS, _CHANNELS = (1, 2, 4), (1, 2, 4, 7, 8, 14, 16), (1, 2, 4, 8)
_THREADS = 128, 256
_FEW_ROWS = 3


def patches_for(problem: Convolution, request: Request) -> Iterator[tuple[PerThread, int]]:
    """Those that overhang the image by little, each with the rows of the filter that a step takes."""

    def fitting(counts: Sequence[int], place: int) -> list[int]:
        loops = problem.positions[place : place + 1]
        size = max(math.prod(problem.extents[loop].evaluate(request.sizes) for loop in loops), 1)
        return [x for x in sorted({*counts, min(size, counts[-1])}) if -size % x <= size // 6]

    given, outputs = request.schedule, math.prod(int(problem.extents[loop]) for loop in problem.outputs)
    channels = [x for x in _CHANNELS if x < 2 * outputs]
    channels = channels[-3:] if problem.is_channels_last else [x for x in channels if x <= problem.group_size]
    patches = itertools.product(fitting(_ROWS, 1), fitting(_COLUMNS, 0), channels)
    filter_rows = sorted({1, *(int(problem.extents[loop]) for loop in problem.taps[1:2])})
    if problem.has_filter and problem.group_size == 1 and filter_rows[-1] <= _FEW_ROWS:
        filter_rows = filter_rows[-1:]  # memory bounds it, so all loads should be in flight together
    return itertools.product(
        [given.per_thread] if given.per_thread else patches, [given.block[2]] if given.block else filter_rows
    )


def spreads_of(problem: Convolution, request: Request, per_thread: PerThread, filter_rows: int) -> Iterator[Schedule]:
    """The ways to deal such patches to threads and workgroups. The first is the usual one."""
    given, wave_size, (rows, columns, channels) = request.schedule, request.target.wave_size, per_thread
    held = patch_of(problem, per_thread, filter_rows)
    along_channels, along_positions = (
        math.prod(-(-problem.extents[loop].evaluate(request.sizes) // held[loop]) for loop in loops)
        for loops in (problem.channel_loops, problem.positions)
    )
    taps = math.prod(-(-extent.high // held[loop]) * held[loop] for loop, extent in problem.over.items())
    filter_bytes = taps * max(channels * problem.total.type.width // 8, WIDEST // 2)  # of one lane
    most_lanes = max(request.target.lds_bytes // filter_bytes, 1) if problem.has_filter else MAX_THREADS
    if given.waves:
        thread_counts: Sequence[int] = [math.prod(given.waves) * wave_size]
    elif given.block:
        thread_counts = [max(given.block[0] * given.block[1] // math.prod(per_thread), 1)]
    else:
        thread_counts = _THREADS
    for threads in thread_counts:
        lanes_to_try = _lanes(problem, along_channels, channels, min(threads, most_lanes))
        for lanes in [given.block[1] // channels] if given.block else lanes_to_try:
            block = given.block or (threads // lanes * rows * columns, lanes * channels, filter_rows)
            waves, blocks = given.waves or (-(-threads // wave_size), 1), -(-along_channels // max(lanes, 1))
            splits = [request.target.compute_units * each // blocks for each in (4, 2, 3, 6, 1, 0)]
            splits = [max(min(x, -(-along_positions * lanes // threads)), 1) for x in splits]
            for parts in [given.split_k] if given.split_k else splits if problem.sums_positions else [1]:
                yield Schedule(pipeline="tiled", block=block, waves=waves, split_k=parts, per_thread=per_thread)


def _lanes(problem: Convolution, patches: int, channels: int, most: int) -> list[int]:
    """Threads along the channels: about a cache line's worth where those are contiguous."""
    if not problem.is_channels_last:
        return [x for x in (1, 4, 16) if x <= min(patches, most)]
    line = max(CACHE_LINE * 8 // problem.store.value.type.width // channels, 2)
    if problem.sums_positions:
        return [min(x, 1 << (patches - 1).bit_length(), most) for x in (line // 2, line)]
    return [-(-patches // -(-patches // min(x, most))) for x in (line // 2, line, 2 * line)]
