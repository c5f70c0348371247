"""Times square GEMMs on the CPU against numpy and torch. Usage: python benchmarks/cpu.py [SIZE] [ROUNDS]

Each round runs every contender once, so that a busy machine slows them alike. The best round counts.
"""

from __future__ import annotations

import functools
import math
import sys
import time
from collections.abc import Callable

import ml_dtypes
import numpy as np
import torch

import ck_mlir as ck

Contender = Callable[[], object]


def best_seconds(contenders: tuple[Contender, ...], rounds: int) -> list[float]:
    best = [math.inf] * len(contenders)
    for _ in range(rounds):
        for number, run in enumerate(contenders):
            time.sleep(0.2)  # the previous library's threads spin for a while before they sleep
            start = time.perf_counter()
            run()
            best[number] = min(best[number], time.perf_counter() - start)
    return best


def main(size: int = 2048, rounds: int = 5) -> None:
    a, b = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    numpy_f32 = "numpy float32", functools.partial(np.matmul, a, b)
    peers: dict[type, tuple[str, Contender]] = {
        np.float32: numpy_f32,
        np.float64: ("numpy float64", functools.partial(np.matmul, a.astype(float), b.astype(float))),
        np.float16: numpy_f32,  # numpy has no fast float16 product
        ml_dtypes.bfloat16: (
            "torch bfloat16",
            functools.partial(torch.matmul, torch.from_numpy(a).bfloat16(), torch.from_numpy(b).bfloat16().T),
        ),
    }
    gigaflop = 2 * size**3 / 1e9
    print(f"{'type':10}{'GFLOP/s':>9}  {'peer':16}{'GFLOP/s':>9}{'ratio':>8}")
    for dtype, (name, peer) in peers.items():
        # torch is at its fastest with a column-major B, so it gets one, and so do we.
        x, y = a.astype(dtype), b.astype(dtype).T if name.startswith("torch") else b.astype(dtype)
        ours = functools.partial(ck.gemm, x, y, device="cpu")
        ours()  # compiles
        own, theirs = best_seconds((ours, peer), rounds)
        print(f"{x.dtype.name:10}{gigaflop / own:9.1f}  {name:16}{gigaflop / theirs:9.1f}{theirs / own:8.2f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
