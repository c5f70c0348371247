"""Compile drawn problems of every family, with fixed sizes and an empty cache, and list those that cost too much.

    python benchmarks/sweep_compile_time.py [COUNT] [--first SEED] [--chips gfx942 sm_90a] [--only FAMILY ...]

The time is the CPU's, of `ck.compile` and of the compiler that it starts. The memory is the sum of their two peaks.
"""

import argparse
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e8m0fnu

import ck_mlir as ck

MOST_SECONDS, MOST_MEGABYTES = 5, 600


class Problems(random.Random):
    """Each method that `FAMILIES` names gives an op. Its tensors take no memory, since nothing touches them."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.half = self.choice([np.float16, bfloat16])

    def tensor(self, *shape: int, dtype: object = None) -> np.ndarray:
        return np.empty(shape, dtype or self.half)

    def matrix(self, rows: int, columns: int, dtype: object = None) -> np.ndarray:
        return self.choice([self.tensor(rows, columns, dtype=dtype), self.tensor(columns, rows, dtype=dtype).T])

    def size(self, least: int, most: int, unit: int | None = None) -> int:
        unit = unit or self.choice([1, 2, 8, 64, 64])
        return max(round(least * (most / least) ** self.random() / unit), 1) * unit

    def gemm(self) -> object:
        m, n, k = self.size(1, 16384), self.size(128, 16384), self.size(128, 16384)
        dtype = self.choice([self.half] * 4 + [np.int8, float8_e4m3fn, np.float32])
        op, factors = (
            self.choice([ck.Gemm, ck.Gemm, ck.GemmReduce]),
            (self.matrix(m, k, dtype), self.matrix(k, n, dtype)),
        )
        if self.random() < 0.5:
            return op.like(*factors)
        extras = self.tensor(n), self.matrix(m, n), self.matrix(m, n)
        return op.like(*factors, *extras, epilogue=lambda c, bias, d, e: ck.gelu(c + bias + d) * np.tanh(e))

    def _convolution(self, groups: int, inputs: int, outputs: int) -> object:
        axes, stride = self.choice(["HW", "HW", "DHW"]), self.choice([1, 1, 2, 2, 3])
        taps = self.choice([1, 3, 3, 5, 7] if axes == "HW" else [3, 3, 5])
        layout, batch = self.choice([f"N{axes}C", f"NC{axes}"]), self.size(1, 64 if axes == "HW" else 4, 1)
        image = [self.size(8, 112 if axes == "HW" else 32, 1) for _ in axes]

        def shape(first: int, channels: int, sizes: list[int]) -> tuple[int, ...]:
            return (first, *sizes, channels) if layout.endswith("C") else (first, channels, *sizes)

        x, w = shape(batch, groups * inputs, image), shape(groups * outputs, inputs, [taps] * len(axes))
        y = shape(batch, groups * outputs, [(size - 1) // stride + 1 for size in image])
        op, shapes, options = self.choice(
            [
                (ck.Conv, (x, w), {}),
                (ck.ConvBackwardData, (y, w), {"input_shape": x}),
                (ck.ConvBackwardWeight, (x, y), {"weight_shape": w}),
            ]
        )
        tensors = (self.tensor(*own) for own in shapes)
        return op.like(*tensors, layout=layout, stride=stride, padding=taps // 2, groups=groups, **options)

    def convolution(self) -> object:
        return self._convolution(self.choice([1, 1, 2]), self.choice([3, 16, 64, 100, 256]), self.size(16, 512))

    def depthwise(self) -> object:
        channels = self.choice([1, 1, 1, 2, 4, 8])
        return self._convolution(self.size(16, 512) // channels or 1, channels, channels)

    def attention(self) -> object:
        batch, heads, length, size = (
            self.size(1, 8, 1),
            8,
            self.size(200, 8192),
            self.choice([40, 64, 96, 128, 192, 256]),
        )
        q, k = (self.tensor(batch, count, length, size) for count in (heads * self.choice([1, 4]), heads))
        options = self.choice([{}, {"causal": True}, {"causal": True, "window": (512, 0), "softcap": 30.0}])
        bias = [self.tensor(batch, 1, length, length)] * (self.random() < 0.25)
        if self.random() < 0.5:
            return ck.Attention.like(q, k, k, *bias, **options)
        return ck.AttentionBackward.like(q, q, k, k, q, self.tensor(*q.shape[:3], dtype=np.float32), *bias, **options)

    def sequences(self) -> object:
        batch, size = self.size(1, 64, 1), self.choice([64, 128, 128, 256])
        if self.random() < 0.5:
            tokens, starts = self.size(1000, 16384), self.tensor(batch + 1, dtype=np.int32)
            q, k = (self.tensor(tokens, heads, size) for heads in (32, 8))
            return ck.VarlenAttention.like(q, k, k, starts, starts, causal=True)
        cache = self.tensor(4096, self.choice([16, 64]), 8, size, dtype=self.choice([self.half, float8_e4m3fn]))
        table, lengths = self.tensor(batch, 256, dtype=np.int32), self.tensor(batch, dtype=np.int32)
        return ck.PagedAttention.like(self.tensor(batch, 1, 32, size), cache, cache, table, lengths)

    def quantized(self) -> object:
        m, n, k = self.size(1, 8192), self.size(1024, 16384, 128), self.size(1024, 16384, 128)

        def scaled(
            data: object, shape: tuple[int, int], block: tuple[int, int], dtype: object, **zero: object
        ) -> object:
            counts = (-(-size // each) for size, each in zip(shape, block, strict=True))
            return ck.scaled(data, self.matrix(*counts, dtype), block, **zero)

        words, kind = self.matrix(k // 8, n, np.int32), self.choice(["fp8", "uint4", "fp4"])
        if kind == "fp8":
            a = scaled(self.tensor(m, k, dtype=float8_e4m3fn), (m, k), (1, 128), np.float32)
            b = scaled(self.tensor(n, k, dtype=float8_e4m3fn).T, (k, n), (128, 128), np.float32)
            return ck.Gemm.like(a, b, out_dtype=bfloat16)
        scales = ((128, 1), self.half) if kind == "uint4" else ((32, 1), float8_e8m0fnu)
        zero = {"zero": self.tensor(k // 128, n, dtype=np.uint8)} if kind == "uint4" else {}
        return ck.Gemm.like(self.tensor(m, k), scaled(ck.packed(words, kind, 0), (k, n), *scales, **zero))

    def experts(self) -> object:
        tokens, hidden, inner, count = self.size(1, 4096), self.size(1024, 4096, 64), self.size(512, 2048, 64), 16
        x, w = self.tensor(tokens, hidden), self.tensor(count, 2 * inner, hidden)
        chosen = (self.tensor(tokens, 4, dtype=dtype) for dtype in (np.float32, np.int32))
        return self.choice(
            [
                lambda: ck.GatedGemm.like(x, w[0].T, w[1].T),
                lambda: ck.RaggedGemm.like(x, w.transpose(0, 2, 1), offsets=self.tensor(count, dtype=np.int32)),
                lambda: ck.Moe.like(x, w, self.tensor(count, hidden, inner), *chosen),
            ]
        )()

    def rows(self) -> object:
        columns = self.size(64, 2**20)
        x, weight = self.tensor(max(2**26 // columns, 1), columns), self.tensor(columns)
        statistic = self.tensor(len(x), 1, dtype=np.float32)
        return self.choice(
            [
                lambda: ck.RmsNorm.like(x, weight),
                lambda: ck.LayerNorm.like(x, weight, weight),
                lambda: ck.LayerNormBackward.like(x, x, weight, statistic, statistic),
                lambda: ck.Softmax.like(x, axes=self.choice([0, -1])),
                lambda: ck.Reduce.like(x, "max", axes=self.choice([0, -1]), return_indices=True),
            ]
        )()

    def images(self) -> object:
        channels, side = self.size(32, 1024, 32), self.size(7, 112, 1)
        x = self.choice(
            [self.tensor(16, channels, side, side), self.tensor(16, side, side, channels).transpose(0, 3, 1, 2)]
        )
        weight, statistic = self.tensor(channels, dtype=np.float32), self.tensor(16, 32, dtype=np.float32)
        window = self.choice([3, 5, 7])
        pooling = {"window": window, "stride": 1, "padding": window // 2, "layout": "NCHW"}
        return self.choice(
            [
                lambda: ck.BatchNorm.like(x, weight, weight, training=True),
                lambda: ck.BatchNormBackward.like(x, x, weight, weight, weight, training=True),
                lambda: ck.GroupNormBackward.like(x, x, weight, statistic, statistic),
                lambda: ck.Pool.like(x, "max", return_indices=True, **pooling),
                lambda: ck.PoolBackward.like(x, "avg", input_shape=x.shape, **pooling),
                lambda: ck.Permute.like(x, self.sample(range(4), 4)),
            ]
        )()


FAMILIES = ("gemm", "convolution", "depthwise", "attention", "sequences", "quantized", "experts", "rows", "images")


def measure(family: str, seed: int, chip: str) -> tuple[float, float, str]:
    """Seconds, megabytes and the kernel. This runs in a process of its own."""
    op, before = getattr(Problems(seed), family)(), sum(os.times()[:4])
    with tempfile.TemporaryDirectory() as os.environ["CK_MLIR_CACHE_DIR"], warnings.catch_warnings(action="ignore"):
        kernel = ck.compile(op, chip)
    peaks = (resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(os.times()[:4]) - before, sum(peaks) * 1024 / 1e6, repr(kernel)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("count", type=int, nargs="?", default=90)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--chips", nargs="+", default=["gfx942", "sm_90a"])
    parser.add_argument("--only", nargs="+", choices=FAMILIES, default=FAMILIES)
    options, over = parser.parse_args(), 0
    ck.compile(ck.Permute.like(np.empty((2, 2), np.float16), (1, 0)), options.chips[0])  # so that all is imported
    for seed in range(options.first, options.first + options.count):
        turn, family = divmod(seed, len(options.only))
        case = options.only[family], seed, options.chips[turn % len(options.chips)]
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            seconds, megabytes, kernel = process.submit(measure, *case).result()
        over += (is_over := seconds > MOST_SECONDS or megabytes > MOST_MEGABYTES)
        print(f"{seed}: {seconds:.1f} s, {megabytes:.0f} MB{', too much,' * is_over} for {kernel}", flush=True)
    print(f"Of {options.count} kernels, {over} took over {MOST_SECONDS} CPU seconds or {MOST_MEGABYTES} MB.")
    return int(over > 0)


if __name__ == "__main__":
    sys.exit(main())
