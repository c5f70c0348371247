"""The chips that kernels are compiled for, and their matrix instructions."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, field, replace
from typing import Protocol

from ck_mlir.dtypes import DType, bf8_fnuz, bf8_ocp, bf16, f16, f32, f64, fp4, fp8_fnuz, fp8_ocp, i8
from ck_mlir.errors import DeviceError

# Alike on every GPU here.
SIMDS = 4  # per compute unit
MAX_THREADS = 1024  # per workgroup
CACHE_LINE, BANK_BYTES = 128, 4

# Hopper's wgmma cuts the terms of an fp8 sum to so many bits after the largest one's first. So kernels let it sum only
# so many products, and add those sums in f32.
SHORT_SUM_BITS, SHORT_SUM = 13, 128
MX_BLOCK = 32  # the k that share a scale in the MX formats


@dataclass(frozen=True)
class Mma:
    """A matrix instruction: [m, k] of type `a` times [k, n] of type `b`."""

    m: int
    n: int
    k: int
    a: DType
    b: DType
    cycles: int
    run: int = 4  # on AMD chips, how many consecutive rows of the result a lane holds
    copies: int = 1  # and how many lanes hold each element of an operand
    waves: int = field(default=1, compare=False)  # how many issue it together, which follows from its shape
    takes_scales: bool = field(default=False, compare=False)  # an E8M0 for each row's `MX_BLOCK` of k

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.m, self.n, self.k

    @property
    def transposed(self) -> Mma:
        """The one that takes the operands in the other order."""
        return replace(self, a=self.b, b=self.a)

    @property
    def sums_shortly(self) -> bool:
        """Whether `SHORT_SUM_BITS` apply."""
        return self.m == 64 and self.a.is_fp8  # a wgmma


@dataclass(frozen=True)
class Simd:
    """One of the four in a compute unit. Registers are counted per lane."""

    registers: int = 512
    registers_per_wave: int = 512
    granule: int = 8  # a wave gets a multiple of this many
    wave_slots: int = 8


class _Device(Protocol):
    @property
    def target(self) -> str | None: ...

    @property
    def compute_units(self) -> int | None: ...


@dataclass(frozen=True, eq=False)
class Target:
    name: str  # of the instruction set, which decides where a kernel can run
    family: str  # "cdna", "rdna", "hopper" or "cpu"
    compute_units: int = 1  # on RDNA, the pairs of them (WGPs) that workgroups run on
    lds_bytes: int = 0
    wave_size: int = 1
    mmas: tuple[Mma, ...] = ()
    fp8: tuple[DType, ...] = ()  # the formats that it converts in hardware
    rounds_to_bf16: bool = False  # on AMD, whether it has an instruction for that
    widens_fp4: bool = False  # to bf16, with its scale, in one instruction
    l2_caches: int = 1  # consecutive workgroups go to them in turn
    l2_bytes: int = 0  # of them all
    cluster_size: int = 1  # the most workgroups that can run together and write to each other's LDS
    clusters: tuple[int, ...] = (1,)  # how many of each size from 1 on the whole chip holds, as an H100's driver says
    lds_banks: int = 32
    loads_into_lds: bool = False  # 16 bytes per lane, and it has transposing reads
    split_registers: bool = False  # accumulators have a register file of their own
    barriers_back_off: bool = True  # so that LLVM lets global loads stay in flight across one
    simd: Simd = Simd()
    lds_pools: int = 1  # a compute unit has this many times `lds_bytes`, which is one workgroup's limit
    lds_granule: int = 512  # a workgroup is given a multiple of this many bytes
    lds_reserved: int = 0  # bytes that the system adds to each workgroup's, beyond `lds_bytes`
    mma_flushes: tuple[DType, ...] = ()  # its matrix instructions take subnormal factors of these types for zero
    sums_exactly: bool = True  # whether they give the true sum of products that are small integers
    buffer_flags: int = 0x27000  # a buffer descriptor's last word: 32-bit data, no swizzle
    product: str = ""  # if it is too unlike the chip's usual product to share that one's schedules

    @property
    def label(self) -> str:
        """The name that `as_target` gives this target for."""
        return self.product or self.name

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def mma_name(self) -> str:
        """What the vendor calls the matrix instructions."""
        return {"cdna": "MFMA", "rdna": "WMMA", "hopper": "wgmma"}.get(self.family, "matrix instruction")

    def stands_for(self, device: _Device) -> bool:
        """Whether times on this device count for it. A chip's name stands for all its products."""
        return device.target == self.name and (not self.product or device.compute_units == self.compute_units)

    def clusters_of(self, size: int) -> int:
        """How many fit at once, at a workgroup for each compute unit."""
        return max(self.compute_units * self.clusters[size - 1] // self.clusters[0], 1)

    def workgroups_by_lds(self, lds_bytes: int) -> int:
        """How many workgroups that each ask for this much a compute unit has room for."""
        granules = -(-(lds_bytes + self.lds_reserved) // self.lds_granule)
        return self._lds_granules // max(granules, 1)

    def lds_for_each_of(self, workgroups: int) -> int:
        """The most that a workgroup may ask for, if this many are to share a compute unit."""
        return min(self._lds_granules // workgroups * self.lds_granule - self.lds_reserved, self.lds_bytes)

    @property
    def _lds_granules(self) -> int:
        return self.lds_pools * (self.lds_bytes + self.lds_reserved) // self.lds_granule

    def __str__(self) -> str:
        return self.name


def _mfma(k: int, cycles: int, *dtypes: DType) -> tuple[Mma, ...]:
    """32x32xk, and its 16x16 twin with twice the k in half the cycles, for every pair of `dtypes`."""
    pairs = [(a, b) for a in dtypes for b in dtypes]
    large = [Mma(32, 32, k, a, b, cycles) for a, b in pairs]
    return (*large, *(Mma(16, 16, 2 * k, a, b, cycles // 2) for a, b in pairs))


_FNUZ, _OCP = (fp8_fnuz, bf8_fnuz), (fp8_ocp, bf8_ocp)
_F32 = _mfma(2, 64, f32)
_F64 = Mma(16, 16, 4, f64, f64, 32, run=1)
_CDNA1 = (*_mfma(8, 64, f16), *_mfma(4, 64, bf16), *_mfma(8, 64, i8), *_F32)
_CDNA2 = (*_mfma(8, 64, f16), *_mfma(8, 64, bf16), *_mfma(8, 64, i8), *_F32, _F64)
_SINCE_CDNA3 = (*_mfma(8, 32, f16), *_mfma(8, 32, bf16), *_mfma(16, 32, i8), *_F32)
_CDNA3 = (*_SINCE_CDNA3, *_mfma(16, 32, *_FNUZ), _F64)
_F8F6F4 = tuple(
    replace(mma, cycles=mma.cycles * max(mma.a.bits, mma.b.bits) // 8, takes_scales=True)
    for mma in _mfma(64, 64, *_OCP, fp4)
)
_CDNA4 = (
    *_SINCE_CDNA3,
    *_mfma(16, 32, f16),
    *_mfma(16, 32, bf16),
    *_mfma(32, 32, i8),
    *_mfma(16, 32, *_OCP),
    *_F8F6F4,
    Mma(16, 16, 4, f64, f64, 64, run=1),
)
_RDNA3 = tuple(Mma(16, 16, 16, t, t, 32, run=1, copies=2) for t in (f16, bf16, i8))
_RDNA4 = tuple(
    Mma(16, 16, 16, a, b, 8 * a.size, run=8) for types in ([f16], [bf16], [i8], _OCP) for a in types for b in types
)
_WGMMA = tuple(
    Mma(64, n, 32 // a.size, a, b, n // 2, waves=4)
    for types in ([f16], [bf16], [i8], _OCP)
    for a in types
    for b in types
    for n in range(16, 257, 16)
)
_MMA_SYNC = tuple(Mma(16, 8, 16, t, t, 4, run=2) for t in (f16, bf16))

_MIB = 2**20

_GFX942 = Target("gfx942", "cdna", 304, 65536, 64, _CDNA3, fp8=_FNUZ, l2_caches=8, l2_bytes=32 * _MIB)
_MI308X = replace(_GFX942, product="mi308x", compute_units=80, l2_caches=4, l2_bytes=16 * _MIB)
# RDNA's descriptor has a reserved bit that must be set, and has to ask for the range check on byte offsets.
_RADEON = Target(
    "", "rdna", 1, 65536, 32, simd=Simd(1536, 256, 24, 16), lds_pools=2, lds_granule=1024, buffer_flags=0x31027000
)
_GFX11 = replace(_RADEON, mmas=_RDNA3, mma_flushes=(bf16,), sums_exactly=False)
_GFX12 = replace(_RADEON, mmas=_RDNA4, fp8=_OCP)
_FEWER_REGISTERS = Simd(1024, 256, 16, 16)

TARGETS = {
    target.label: target
    for target in (
        Target(
            "gfx908", "cdna", 120, 65536, 64, _CDNA1, l2_bytes=8 * _MIB, split_registers=True, barriers_back_off=False
        ),
        Target("gfx90a", "cdna", 104, 65536, 64, _CDNA2, l2_bytes=8 * _MIB, mma_flushes=(f16, bf16)),
        _GFX942,
        _MI308X,
        Target(
            "gfx950",
            "cdna",
            256,
            163840,
            64,
            _CDNA4,
            fp8=_OCP,
            rounds_to_bf16=True,
            widens_fp4=True,
            l2_caches=8,
            l2_bytes=32 * _MIB,
            lds_banks=64,
            lds_granule=1280,
            loads_into_lds=True,
        ),
        replace(_GFX11, name="gfx1100", compute_units=48, l2_bytes=6 * _MIB),
        replace(_GFX11, name="gfx1101", compute_units=30, l2_bytes=4 * _MIB),
        replace(_GFX11, name="gfx1102", compute_units=16, l2_bytes=2 * _MIB, simd=_FEWER_REGISTERS),
        replace(_GFX11, name="gfx1150", compute_units=8, l2_bytes=2 * _MIB, simd=_FEWER_REGISTERS),
        replace(_GFX11, name="gfx1151", compute_units=20, l2_bytes=2 * _MIB),
        replace(_GFX12, name="gfx1200", compute_units=16, l2_bytes=4 * _MIB),
        replace(_GFX12, name="gfx1201", compute_units=32, l2_bytes=8 * _MIB),
        Target(
            "sm_90a",
            "hopper",
            132,
            232448,
            32,
            _WGMMA + _MMA_SYNC,
            l2_bytes=50 * _MIB,
            cluster_size=8,
            clusters=(132, 66, 39, 30, 22, 17, 15, 15),
            simd=Simd(512, 255, 8, 16),
            lds_granule=128,
            lds_reserved=1024,
        ),
        Target("cpu", "cpu"),
    )
}
PRODUCTS = {
    "mi100": "gfx908",
    **dict.fromkeys(("mi210", "mi250", "mi250x"), "gfx90a"),
    **dict.fromkeys(("mi300a", "mi300x", "mi325x"), "gfx942"),
    **dict.fromkeys(("mi350x", "mi355x"), "gfx950"),
    **dict.fromkeys(("rx7900xt", "rx7900xtx", "w7800", "w7900"), "gfx1100"),
    **dict.fromkeys(("rx7700xt", "rx7800xt", "v710", "w7700"), "gfx1101"),
    "rx7600": "gfx1102",
    "890m": "gfx1150",
    "8060s": "gfx1151",
    **dict.fromkeys(("rx9060", "rx9060xt"), "gfx1200"),
    **dict.fromkeys(("rx9070", "rx9070xt", "r9700"), "gfx1201"),
    **dict.fromkeys(("h100", "h200"), "sm_90a"),
}
_NO_MATRIX_CORES = re.compile(r"gfx([678]\w\w|90[02469c]|10[13]\d)")


def as_target(name: str | Target) -> Target:
    """The target for a chip or product name. Features, as in gfx90a:sramecc+:xnack-, are ignored."""
    if isinstance(name, Target):
        return name
    chip = str(name).strip().lower().partition(":")[0]
    if _NO_MATRIX_CORES.fullmatch(chip):
        amd = ", ".join(x.label for x in TARGETS.values() if x.is_amd)
        raise DeviceError(f"{chip} has no matrix cores (MFMA or WMMA), which these kernels need. Use one of {amd}.")
    if (target := TARGETS.get(PRODUCTS.get(chip, chip))) is None:
        raise DeviceError(f"{name!r} is not a supported target. Use one of {', '.join([*TARGETS, *PRODUCTS])}.")
    return target


def target_of(device: _Device) -> Target:
    """What to compile for. The driver gives one name to all products of a chip, so their sizes tell them apart."""
    alike = (x for x in TARGETS.values() if (x.name, x.compute_units) == (device.target, device.compute_units))
    return next(alike, None) or resized(as_target(str(device.target)), device.compute_units)


@functools.cache
def resized(target: Target, compute_units: int | None) -> Target:
    """A smaller or larger product of the same chip, or a partition of it. Each of its dies has an L2 cache."""
    if not compute_units or compute_units == target.compute_units or target.family == "cpu":
        return target
    caches = max(round(target.l2_caches * compute_units / target.compute_units), 1)
    l2_bytes = target.l2_bytes // target.l2_caches * caches
    return replace(target, compute_units=compute_units, l2_caches=caches, l2_bytes=l2_bytes)
