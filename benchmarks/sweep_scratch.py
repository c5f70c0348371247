"""Compile large random problems with their default schedules, and list those that spill to scratch.

python benchmarks/sweep_scratch.py [COUNT]
"""

import random
import sys
import warnings

import numpy as np

import ck_mlir as ck
from ck_mlir import capabilities, dtypes
from ck_mlir.targets import TARGETS

EPILOGUES = (None, lambda c, bias, d: c + bias + d, lambda c, bias, d: ck.fast_gelu(c + bias + d))


def draw_op(draw: random.Random, dtype: np.dtype) -> object:
    def tensor(*shape: int) -> np.ndarray:
        return np.empty(shape, dtype)

    def matrix(rows: int, columns: int) -> np.ndarray:
        return draw.choice([tensor(rows, columns), tensor(columns, rows).T])

    def size() -> int:
        return draw.choice([256, 2048, 4096, 4096, 8192]) + draw.choice([0, 0, 0, 16, 8, 2, 1])

    epilogue = draw.choice(EPILOGUES)
    if draw.random() < 0.6:
        m, n, k = size(), size(), size()
        extras = (tensor(n), tensor(m, n)) if epilogue else ()
        op, dynamic = draw.choice([ck.Gemm] * 3 + [ck.GemmReduce]), draw.choice([""] * 5 + ["mnk"])
        return op.like(matrix(m, k), matrix(k, n), *extras, epilogue=epilogue, dynamic=dynamic)
    c, k, taps, stride = (
        draw.choice([3, 64, 192, 100]),
        draw.choice([64, 256]),
        draw.choice([1, 3]),
        draw.choice([1, 2]),
    )
    x, w, y = tensor(128, 56, 56, c), tensor(k, taps, taps, c), tensor(128, 56 // stride, 56 // stride, k)
    layout = draw.choice(["NHWC", "NHWC", "NCHW"])
    if layout == "NCHW":
        x, w, y = (tensor(*t.transpose(0, 3, 1, 2).shape) for t in (x, w, y))
    window = {"layout": layout, "stride": stride, "padding": taps // 2}
    return draw.choice(
        [
            ck.Conv.like(x, w, *((tensor(k), y) if epilogue else ()), epilogue=epilogue, **window),
            ck.ConvBackwardData.like(y, w, input_shape=x.shape, **window),
            ck.ConvBackwardWeight.like(x, y, weight_shape=w.shape, **window),
        ]
    )


def main(count: int = 120) -> int:
    chips, spills = [target for target in TARGETS.values() if target.is_amd], 0
    warnings.simplefilter("ignore")
    for seed in range(count):
        draw, chip = random.Random(seed), chips[seed % len(chips)]
        types = [
            x for x in capabilities.INPUT_TYPES["gemm"] if capabilities.how("gemm", x, chip) != capabilities.REFUSED
        ]
        kernel = ck.compile(draw_op(draw, draw.choice(types + [dtypes.f16] * 4).numpy), chip.name)
        if spilled := kernel.resources.scratch_bytes:
            spills += 1
            print(f"{seed}: {spilled} bytes in {kernel!r}", flush=True)
    print(f"{spills} of {count} default schedules use scratch")
    return int(spills > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
