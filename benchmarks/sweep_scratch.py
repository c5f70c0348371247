"""Compile large random problems with their default schedules, and list those that spill or have LDS bank conflicts.

    python benchmarks/sweep_scratch.py [COUNT] [--first SEED] [--chips gfx942 gfx950]

The conflicts are the emulator's count for the first workgroup of each launch.
"""

import argparse
import random
import sys
import warnings

import numpy as np

import ck_mlir as ck
from ck_mlir import capabilities, dtypes
from ck_mlir.targets import TARGETS


def heavy(c, bias, d, e, f):
    return ck.gelu(c * bias + d) * np.tanh(e) + ck.sigmoid(c / f)


# Each with how many tensors of the result's shape it takes, after a bias.
EPILOGUES = (
    (None, 0),
    (lambda c, bias, d: c + bias + d, 1),
    (lambda c, bias, d: ck.fast_gelu(c + bias + d), 1),
    (heavy, 3),
)


def draw_call(draw: random.Random, dtype: np.dtype) -> tuple[object, tuple[np.ndarray, ...]]:
    """An op, and its arguments."""

    def tensor(*shape: int) -> np.ndarray:
        return np.zeros(shape, dtype)

    def matrix(rows: int, columns: int) -> np.ndarray:
        return draw.choice([tensor(rows, columns), tensor(columns, rows).T])

    def size(*usual: int) -> int:
        return draw.choice(usual) + draw.choice([0, 0, 0, 0, 0, 16, 16, 16, 8, 2, 1])

    epilogue, addends = draw.choice(EPILOGUES)
    if draw.random() < 0.65:
        m, n, k = size(256, 2048, 3840, 4096, 4864), size(2048, 3584, 4096, 4096, 8192), size(1024, 2048)
        extras = (tensor(n), *(matrix(m, n) for _ in range(addends))) if epilogue else ()
        op, dynamic = draw.choice([ck.Gemm] * 3 + [ck.GemmReduce]), draw.choice([""] * 10 + ["m", "mnk"])
        arguments = matrix(m, k), matrix(k, n), *extras
        return op.like(*arguments, epilogue=epilogue, dynamic=dynamic), arguments
    c, k = draw.choice([3, 64, 192, 256, 256, 100]), draw.choice([64, 256, 256])
    taps, stride, images = draw.choice([1, 3, 3]), draw.choice([1, 2]), draw.choice([20, 24, 84])
    x, w, y = tensor(images, 56, 56, c), tensor(k, taps, taps, c), tensor(images, 56 // stride, 56 // stride, k)
    layout = draw.choice(["NHWC", "NHWC", "NHWC", "NCHW"])
    if layout == "NCHW":
        x, w, y = (tensor(*t.transpose(0, 3, 1, 2).shape) for t in (x, w, y))
    op, arguments, options = draw.choice(
        [
            (ck.Conv, (x, w, *((tensor(k), *[y] * addends) if epilogue else ())), {"epilogue": epilogue}),
            (ck.ConvBackwardData, (y, w), {"input_shape": x.shape}),
            (ck.ConvBackwardWeight, (x, y), {"weight_shape": w.shape}),
        ]
    )
    return op.like(*arguments, layout=layout, stride=stride, padding=taps // 2, **options), arguments


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("count", type=int, nargs="?", default=120)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--chips", nargs="+", default=[name for name, target in TARGETS.items() if target.is_amd])
    options, spills, conflicts = parser.parse_args(), 0, 0
    warnings.simplefilter("ignore")
    for seed in range(options.first, options.first + options.count):
        draw, chip = random.Random(seed), options.chips[seed % len(options.chips)]
        types = [x for x in capabilities.INPUT_TYPES["gemm"] if capabilities.matrix_instructions(TARGETS[chip], x, x)]
        op, arguments = draw_call(draw, draw.choice(types + [dtypes.f16, dtypes.bf16] * 3).numpy)
        kernel = ck.compile(op, chip)
        with ck.emulator_options(workgroups=[0], checks=False), ck.record() as launches:
            kernel(*arguments, device=f"emulator:{chip}")
        spilled, cycles = kernel.resources.scratch_bytes, sum(x.lds_bank_conflicts for x in launches)
        spills, conflicts = spills + bool(spilled), conflicts + bool(cycles)
        if spilled or cycles:
            print(f"{seed}: {spilled} bytes of scratch and {cycles} cycles of conflicts in {kernel!r}", flush=True)
    print(f"Of {options.count} default schedules, {spills} use scratch and {conflicts} have bank conflicts.")
    return int(spills > 0)


if __name__ == "__main__":
    sys.exit(main())
