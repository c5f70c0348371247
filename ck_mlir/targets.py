"""The chips that kernels are compiled for, and their matrix instructions."""

from __future__ import annotations

from dataclasses import dataclass

from ck_mlir.dtypes import DType, bf8_fnuz, bf8_ocp, bf16, f16, f32, f64, fp8_fnuz, fp8_ocp, i8
from ck_mlir.errors import DeviceError


@dataclass(frozen=True)
class Mma:
    """A matrix instruction: [m, k] of type `a` times [k, n] of type `b`."""

    m: int
    n: int
    k: int
    a: DType
    b: DType
    cycles: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.m, self.n, self.k


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    family: str  # "cdna", "hopper" or "cpu"
    compute_units: int = 1
    lds_bytes: int = 0
    wave_size: int = 1
    mmas: tuple[Mma, ...] = ()
    fp8: tuple[DType, ...] = ()  # the formats that it converts in hardware
    l2_caches: int = 1  # consecutive workgroups go to them in turn
    lds_banks: int = 32
    loads_into_lds: bool = False  # 16 bytes per lane, and it has transposing reads
    split_registers: bool = False  # accumulators have a register file of their own

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    def __str__(self) -> str:
        return self.name


def _mfma(k: int, cycles: int, *dtypes: DType) -> tuple[Mma, ...]:
    """32x32xk, and its 16x16 twin with twice the k in half the cycles, for every pair of `dtypes`."""
    pairs = [(a, b) for a in dtypes for b in dtypes]
    large = [Mma(32, 32, k, a, b, cycles) for a, b in pairs]
    return (*large, *(Mma(16, 16, 2 * k, a, b, cycles // 2) for a, b in pairs))


_FNUZ, _OCP = (fp8_fnuz, bf8_fnuz), (fp8_ocp, bf8_ocp)
_F32 = _mfma(2, 64, f32)
_F64 = Mma(16, 16, 4, f64, f64, 32)
_CDNA1 = (*_mfma(8, 64, f16), *_mfma(4, 64, bf16), *_mfma(8, 64, i8), *_F32)
_CDNA2 = (*_mfma(8, 64, f16), *_mfma(8, 64, bf16), *_mfma(8, 64, i8), *_F32, _F64)
_SINCE_CDNA3 = (*_mfma(8, 32, f16), *_mfma(8, 32, bf16), *_mfma(16, 32, i8), *_F32)
_CDNA3 = (*_SINCE_CDNA3, *_mfma(16, 32, *_FNUZ), _F64)
_CDNA4 = (
    *_SINCE_CDNA3,
    *_mfma(16, 32, f16),
    *_mfma(16, 32, bf16),
    *_mfma(32, 32, i8),
    *_mfma(16, 32, *_OCP),
    Mma(16, 16, 4, f64, f64, 64),
)
_WGMMA = tuple(Mma(64, n, 16, t, t, n // 2) for t in (f16, bf16) for n in range(16, 257, 16))

TARGETS = {
    target.name: target
    for target in (
        Target("gfx908", "cdna", 120, 65536, 64, _CDNA1, split_registers=True),
        Target("gfx90a", "cdna", 104, 65536, 64, _CDNA2),
        Target("gfx942", "cdna", 304, 65536, 64, _CDNA3, fp8=_FNUZ, l2_caches=8),
        Target("gfx950", "cdna", 256, 163840, 64, _CDNA4, fp8=_OCP, l2_caches=8, lds_banks=64, loads_into_lds=True),
        Target("sm_90a", "hopper", 132, 232448, 32, _WGMMA),
        Target("cpu", "cpu"),
    )
}
PRODUCTS = {
    "mi100": "gfx908",
    **dict.fromkeys(("mi210", "mi250", "mi250x"), "gfx90a"),
    **dict.fromkeys(("mi300a", "mi300x", "mi325x"), "gfx942"),
    **dict.fromkeys(("mi350x", "mi355x"), "gfx950"),
    **dict.fromkeys(("h100", "h200"), "sm_90a"),
}


def as_target(name: str | Target) -> Target:
    """The target for a chip or product name. Features, as in gfx90a:sramecc+:xnack-, are ignored."""
    if isinstance(name, Target):
        return name
    chip = str(name).strip().lower().partition(":")[0]
    if (target := TARGETS.get(PRODUCTS.get(chip, chip))) is None:
        raise DeviceError(f"{name!r} is not a supported target. Use one of {', '.join([*TARGETS, *PRODUCTS])}.")
    return target
