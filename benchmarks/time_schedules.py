"""Time many schedules on many GEMMs, for fit_model.py.

    python benchmarks/time_schedules.py FILE [--seed N] [--sizes N]

Each schedule is compiled once, with run-time sizes. Each size gets those that the model likes best, and a few others.
FILE gets a line of JSON for each size.
"""

import argparse
import collections
import json
import multiprocessing
import os
import random
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from fit_model import OP, demands, with_fixed_maps
from gemm_sizes import Size, layer, lopsided, ragged, sizes
from gpu import kernel_times
from problem import normal

import ck_mlir as ck
from ck_mlir.api.kernel import compile_for
from ck_mlir.pipelines.program import Expected
from ck_mlir.pipelines.tiled.kernels.contraction.model import model_of
from ck_mlir.runtime import open_device
from ck_mlir.targets import as_target, target_of

SPLITS, MOST_SPLIT_KERNELS = (2, 3, 4, 5, 6, 7, 8, 16, 32, 64), 110
FAVOURITES, OTHERS, CALLS = 30, 8, 3
FIT_SEED = 1001  # gpu.py reports on small seeds


def hopper_tiles() -> Iterator[str]:
    """More than the chip's file names, so that the fit can choose among them."""

    def turned(m: int, n: int, groups: int = 2, depth: int = 64, paired: bool = True) -> Iterator[str]:
        """The warpgroups part M, and a cluster shares B. Then the same with the axes exchanged."""
        for cluster in (1, 2) if paired else (1,):
            yield f"block={m}x{n}x{depth},waves={groups}x1,cluster={cluster}x1"
            yield f"block={n}x{m}x{depth},waves=1x{groups},cluster=1x{cluster}"

    for n in (256, 224, 192, 160, 128, 96):
        yield from turned(128, n)
    for n in (208, 176, 144, 112, 80, 64):
        yield from turned(128, n, paired=False)
    for n in (128, 96, 80, 64):
        yield from turned(64, n, groups=1, depth=128)
    for n in (48, 32, 16):
        yield from turned(64, n, groups=1, depth=128, paired=False)
        yield from turned(128, n, depth=128, paired=False)
    for n in (192, 160, 144):
        yield from turned(64, n, groups=1, paired=False)
    for block in ("64x64x128", "64x128x128", "128x64x64", "128x128x64"):
        yield from (f"block={block},cluster={cluster}" for cluster in ("2x2", "1x4"))
    yield from ("block=64x256x64,waves=1x2", "block=256x64x64,waves=2x1", "block=256x32x64,waves=2x1")
    yield from ("block=256x128x64,waves=2x1", "block=256x160x64,waves=2x1", "block=128x128x128,waves=2x1")
    for n in (192, 160, 144):
        yield from (f"block=256x{n}x64,waves=2x1,cluster=1x2", f"block={n}x256x64,waves=1x2,cluster=2x1")
    yield from ("block=96x256x64,waves=1x2", "block=192x192x64,waves=1x2,cluster=2x1", "block=208x64x64,waves=1x1")
    for block in (
        "16x64x128",
        "32x64x128",
        "64x32x64",
        "64x64x128",
        "64x128x64",
        "128x128x64",
        "128x16x64",
        "16x128x128",
    ):
        yield f"block={block},copy=threads"


def splits(tile: ck.Schedule, target: str) -> Iterator[ck.Schedule]:
    assert tile.block
    for pieces in SPLITS:
        yield replace(tile, split_k=pieces, add_up="launch" if target == "sm_90a" else None)
        if pieces <= as_target(target).cluster_size and tile.block[0] * tile.block[1] <= 128 * 256:
            yield replace(tile, split_k=pieces, add_up="cluster")


def aligned(size: Size) -> Size:
    return Size(size.m, -(-size.n // 8) * 8, -(-size.k // 8) * 8, "RC")


def present_target() -> str:
    return target_of(open_device("auto")).label


def costs(target: str, drawn: Sequence[Size], schedule: ck.Schedule) -> np.ndarray:
    """As with fixed sizes, which most kernels have."""
    demand = demands(as_target(target), schedule, drawn)
    return model_of(as_target(target)).cycles(with_fixed_maps(demand))


def build(target: str, folder: Path, schedule: ck.Schedule) -> None:
    """Its first call fills the driver's cache."""
    kernel = compile_for(OP, as_target(target), schedule, Expected(is_aligned=True))
    a, b = normal(328, 1096), normal(520, 1096).T
    torch.testing.assert_close(kernel(a, b).float(), a.float() @ b.float(), rtol=1e-3, atol=1e-2)
    kernel.save(folder / str(schedule).replace("/", "_"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--seed", type=int, default=FIT_SEED)
    parser.add_argument("--sizes", type=int, default=400)
    arguments = parser.parse_args()
    drawn = list(map(aligned, sizes(arguments.seed, arguments.sizes, (layer, lopsided, ragged, lopsided))))
    # The workers are forked, so this process must not have touched the GPU yet.
    workers = ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("fork"))
    with tempfile.TemporaryDirectory() as folder, arguments.file.open("w", buffering=1) as file:
        with workers:
            target = workers.submit(present_target).result()
            named = model_of(as_target(target)).schedules
            named = tuple(map(ck.Schedule.parse, dict.fromkeys(hopper_tiles()))) if target == "sm_90a" else named
            split = [y for x in named if x.cluster in (None, (1, 1)) for y in splits(x, target)]
            cycles = dict(
                zip([*named, *split], workers.map(partial(costs, target, drawn), [*named, *split]), strict=True)
            )
            liked = collections.Counter(
                x for i in range(len(drawn)) for x in sorted(cycles, key=lambda x: cycles[x][i])[:8]
            )
            pool = [*named, *sorted(split, key=liked.__getitem__, reverse=True)[:MOST_SPLIT_KERNELS]]
            list(workers.map(partial(build, target, Path(folder)), pool))
        kernels = {x: ck.load(Path(folder, str(x).replace("/", "_"))) for x in pool}
        for i, size in enumerate(drawn):
            ranked = sorted(pool, key=lambda x: cycles[x][i])
            later = ranked[FAVOURITES : 3 * FAVOURITES]
            chosen = ranked[:FAVOURITES] + random.Random(i).sample(later, min(OTHERS, len(later)))
            a, b, out = normal(size.m, size.k), normal(size.n, size.k).T, normal(size.m, size.n)
            calls = [partial(kernels[x].enqueue, a, b, out=out) for x in chosen]
            peer, *times = kernel_times([partial(torch.mm, a, b, out=out), *calls], CALLS)
            timed = dict(zip(map(str, chosen), times, strict=True))
            print(json.dumps({"target": target, "size": size, "peer": peer, "microseconds": timed}), file=file)


if __name__ == "__main__":
    main()
