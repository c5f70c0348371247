"""Reads the winners that AMD's libraries ship, in f16 and bf16, from checkouts of their repositories."""

import bz2
import csv
import math
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import yaml

import ck_mlir as ck

_TENSILE_LOGIC = "hipBLASLt/library/src/amd_detail/rocblaslt/src/Tensile/Logic/asm_full/aquavanjaram"
_TYPES = {"HHS": np.float16, "BBS": ml_dtypes.bfloat16, "torch.bfloat16": ml_dtypes.bfloat16}
_TARGETS = {("gfx942", "304"): "gfx942", ("gfx942", "80"): "mi308x", ("gfx950", "256"): "gfx950"}
_IMPLICIT_GEMM = "ConvAsmImplicitGemmGTCDynamicFwdXdlopsNHWC"


@dataclass(frozen=True)
class Row:
    """A problem, and what is published of its winner."""

    source: str
    target: str
    op: ck.Gemm | ck.Conv
    sizes: tuple[int, int, int, int]  # batch, M, N and K
    seconds: float | None = None
    tile_area: int | None = None
    mma_side: int | None = None
    transposed_bytes: tuple[int, ...] = ()  # of the tensors that it also transposes in that time, a launch for each

    @property
    def is_held_out(self) -> bool:
        """By its sizes alone, so that no problem is in both halves as another type, layout or source."""
        return bool(zlib.crc32(str(sorted(self.sizes)).encode()) >> 8 & 1)

    @property
    def is_large(self) -> bool:
        _, m, n, k = self.sizes
        return min(m, n) >= 2048 and k >= 1024


def read(folder: Path) -> list[Row]:
    return list(dict.fromkeys([*_hipblaslt(folder), *_aiter(folder), *_miopen(folder)]))


def _shaped(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """A dense layout with no memory behind it. It must never be read."""
    strides = [np.dtype(dtype).itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return np.lib.stride_tricks.as_strided(np.empty(1, np.uint16), shape, strides).view(dtype)


def _matrices(batch: int, rows: int, columns: int, dtype: type, is_transposed: bool) -> np.ndarray:
    if is_transposed:
        return _matrices(batch, columns, rows, dtype, False).swapaxes(-1, -2)
    return _shaped((batch, rows, columns)[batch == 1 :], dtype)


def _hipblaslt(folder: Path) -> Iterator[Row]:
    """Its matrices are column-major, so each problem is read as the row-major one with A and B exchanged."""
    for name, target in (("gfx942", "gfx942"), ("gfx942_80cu", "mi308x")):
        for path in sorted((folder / _TENSILE_LOGIC / name / "Equality").glob("*.yaml")):
            if (dtype := _TYPES.get(path.name.split("_")[4])) is None:
                continue
            problem, solutions, _, winners = yaml.load(path.read_text(), yaml.CSafeLoader)[4:8]
            for (n, m, batch, k, *_), (number, gflops) in winners:
                a = _matrices(batch, m, k, dtype, problem["TransposeB"])
                b = _matrices(batch, k, n, dtype, problem["TransposeA"])
                seconds, winner = 2e-9 * batch * m * n * k / gflops if gflops else None, solutions[number]
                area, side = winner["MacroTile0"] * winner["MacroTile1"], winner["MatrixInstruction"][0]
                yield Row("hipBLASLt", target, ck.Gemm.like(a, b), (batch, m, n, k), seconds, area, side)


def _aiter(folder: Path) -> Iterator[Row]:
    for path in sorted((folder / "aiter/aiter/configs").rglob("*bf16_tuned*gemm.csv")):
        for fields in csv.DictReader(path.read_text().splitlines()):
            target, microseconds = _TARGETS.get((fields["gfx"], fields["cu_num"])), float(fields["us"] or 0)
            if target and 0 < microseconds < math.inf:
                batch, m, n, k = (int(fields.get(name, 1)) for name in "BMNK")
                dtype = _TYPES[fields.get("dtype", "torch.bfloat16")]
                a, b = _matrices(batch, m, k, dtype, False), _matrices(batch, k, n, dtype, True)
                op = ck.Gemm.like(a, b, out_dtype=np.float32 if fields.get("outdtype") == "torch.float32" else None)
                yield Row("AITER", target, op, (batch, m, n, k), 1e-6 * microseconds)


def _miopen(folder: Path) -> Iterator[Row]:
    """Forward convolutions of one group. Its implicit GEMM is for NHWC, and was timed on NCHW with the transposes."""
    key = r"(\d+)-(\d+)-(\d+)-(\d+)x(\d+)-(\d+)-(\d+)-(\d+)-(\d+)-(\d+)x(\d+)-(\d+)x(\d+)-(\d+)x(\d+)-0-NCHW-FP16-F"
    for path in (folder / "MIOpen/src/kernels").glob("gfx942130.HIP.fdb.txt.bz2"):
        text = bz2.decompress(path.read_bytes()).decode()
        for *numbers, milliseconds in re.findall(rf"(?m)^{key}=.*{_IMPLICIT_GEMM}:([\d.e-]+),", text):
            c, h, w, y, x, k, out_h, out_w, n, *window = map(int, numbers)
            shapes = (n, h, w, c), (k, y, x, c), (n, out_h, out_w, k)
            geometry = {name: window[2 * i : 2 * i + 2] for i, name in enumerate(("padding", "stride", "dilation"))}
            op = ck.Conv.like(*(_shaped(shape, np.float16) for shape in shapes[:2]), layout="NHWC", **geometry)
            moved = tuple(2 * math.prod(shape) for shape in shapes if shape[1:3] != (1, 1) and shape[3] != 1)
            sizes = 1, n * out_h * out_w, k, y * x * c
            yield Row("MIOpen", "gfx942", op, sizes, 1e-3 * float(milliseconds), transposed_bytes=moved)
