"""Completes a schedule for one contraction on a GPU, and checks it before IREE can hang on it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from iree.compiler.dialects import iree_gpu

from ck_mlir import dtypes
from ck_mlir.dtypes import DType
from ck_mlir.errors import ScheduleError
from ck_mlir.pipelines.iree.contraction import Contraction
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.targets import MAX_THREADS, Mma, Target

THREAD_GRID = 16  # off the matrix cores, a workgroup has this many threads along each of M and N

_MAX_ACCUMULATORS = 256  # 32-bit registers per lane
_ROW_PADDING = 8  # the bytes that IREE adds to each row in LDS, against bank conflicts
_DEPTH_BYTES = {"cdna": 64, "rdna": 64, "hopper": 128}  # of a default block's K, on the matrix cores
_INTRINSICS = {"gfx11": "WMMAR3", "gfx12": "WMMAR4"}  # how IREE's names start, if not as usual


@dataclass(frozen=True)
class Spec:
    target: Target
    types: tuple[DType, DType, DType]  # of A and B as they are multiplied, and of the sums
    block: tuple[int, int, int]
    mma: Mma | None = None
    waves: tuple[int, int] = (1, 1)  # with `mma` only

    @property
    def threads(self) -> int:
        return math.prod(self.waves) * self.target.wave_size if self.mma else THREAD_GRID**2

    @property
    def granule(self) -> tuple[int, int, int]:
        """What must divide `block`."""
        if self.mma is None:
            return THREAD_GRID, THREAD_GRID, 1
        return self.waves[0] * self.mma.m, self.waves[1] * self.mma.n, self.mma.k

    @property
    def lds_bytes(self) -> int:
        m, n, k = self.block
        return (m + n) * k * self.types[0].size

    @property
    def pads_lds(self) -> bool:
        """Whether there is room to pad the rows, whichever axis they run along."""
        m, n, k = self.block
        return self.lds_bytes + (max(m, k) + max(n, k)) * _ROW_PADDING <= self.target.lds_bytes

    @property
    def accumulator_registers(self) -> int:
        return self.block[0] * self.block[1] * self.types[2].size // 4 // self.threads

    @property
    def schedule(self) -> Schedule:
        if self.mma is None:
            return Schedule(pipeline="iree", block=self.block)
        return Schedule(pipeline="iree", block=self.block, waves=self.waves, mma=self.mma.shape)


def intrinsic(mma: Mma, target: Target) -> iree_gpu.MMAIntrinsic | None:
    """IREE's name for the instruction, if it has one."""
    family = _INTRINSICS.get(target.name[:5], "MFMA" if target.is_amd else "NV_MMA_SYNC")
    total, *operands = (x.name.upper() for x in (dtypes.accumulator_for(mma.a, mma.b), *dict.fromkeys((mma.a, mma.b))))
    return getattr(iree_gpu.MMAIntrinsic, "_".join([family, total, f"{mma.m}x{mma.n}x{mma.k}", *operands]), None)


def derive(contraction: Contraction, target: Target, schedule: Schedule) -> Spec:
    total = contraction.c.dtype
    if mmas := _instructions(contraction, target):
        mma = _choose_mma(mmas, contraction, schedule)
        spec = Spec(target, (mma.a, mma.b, total), (0, 0, 0), mma, schedule.waves or (1, 1))
    elif schedule.mma or schedule.waves:
        raise ScheduleError(
            f"{f'mma={schedule.mma}' if schedule.mma else f'waves={schedule.waves}'} cannot apply, as "
            f"{why_no_mma(contraction, target)}. Give block alone."
        )
    else:
        spec = Spec(target, (total, total, total), (0, 0, 0))
    spec = replace(spec, block=schedule.block or _default_block(spec, contraction))
    if spec.mma and not schedule.waves:
        spec = replace(spec, waves=_default_waves(spec, spec.mma))
    _check(spec)
    return spec


def why_no_mma(contraction: Contraction, target: Target) -> str:
    a, b, c = (x.dtype for x in (contraction.a, contraction.b, contraction.c))
    return f"the iree pipeline has no matrix instruction on {target} that sums {a} times {b} in {c}"


def _instructions(contraction: Contraction, target: Target) -> list[Mma]:
    """The instructions with the narrowest types that hold both operands exactly."""
    a, b = contraction.a.dtype, contraction.b.dtype
    usable = [
        mma
        for mma in target.mmas
        if mma.waves == 1 and not mma.takes_scales  # IREE has no wgmma, and its scaled MFMAs take another form
        if mma.a.holds(a) and mma.b.holds(b) and dtypes.accumulator_for(mma.a, mma.b) is contraction.c.dtype
        if intrinsic(mma, target) is not None
    ]
    best = min(usable, key=lambda mma: mma.a.size, default=None)
    return [mma for mma in usable if best and (mma.a, mma.b) == (best.a, best.b)]


def _choose_mma(mmas: list[Mma], contraction: Contraction, schedule: Schedule) -> Mma:
    if schedule.mma:
        for mma in mmas:
            if mma.shape == schedule.mma:
                return mma
        raise ScheduleError(
            f"mma={schedule.mma} is not an instruction that the iree pipeline has for {mmas[0].a} on this chip. "
            f"Use {' or '.join(f'mma={mma.shape}' for mma in mmas)}."
        )

    def merit(mma: Mma) -> tuple[bool, int, int]:
        granule = (*(n * size for n, size in zip(schedule.waves or (1, 1), mma.shape, strict=False)), mma.k)
        divides = all(size % unit == 0 for size, unit in zip(schedule.block or granule, granule, strict=True))
        overhangs = any((contraction.static_size(kind) or mma.m) <= mma.m // 2 for kind in "mn")
        return divides, -mma.m if overhangs else mma.m, mma.k

    return max(mmas, key=merit)


def _default_block(spec: Spec, contraction: Contraction) -> tuple[int, int, int]:
    """The granule, doubled for as long as that neither passes the problem nor makes a large tile."""
    depth = _DEPTH_BYTES[spec.target.family] // spec.types[0].size if spec.mma else 16
    block = list(spec.granule)
    for axis, most in enumerate((128, 64 if spec.types[2].size == 8 else 128, depth)):
        while 2 * block[axis] <= most and block[axis] < (contraction.static_size("mnk"[axis]) or most):
            block[axis] *= 2
    return block[0], block[1], block[2]


def _default_waves(spec: Spec, mma: Mma) -> tuple[int, int]:
    """Four waves if the tile divides among them, or more if each would hold too many sums."""
    rows, columns = spec.block[0] // mma.m, spec.block[1] // mma.n
    grids = [(m, n) for m in (1, 2, 4) for n in (1, 2, 4) if rows % m == 0 and columns % n == 0]

    def cost(waves: tuple[int, int]) -> tuple[int, ...]:
        excess = replace(spec, waves=waves).accumulator_registers - _MAX_ACCUMULATORS // 2
        return max(excess, 0), abs(math.prod(waves) - 4), spec.block[0] // waves[0] + spec.block[1] // waves[1]

    return min(grids, key=cost)


def _check(spec: Spec) -> None:
    target, block = spec.target, spec.block
    if spec.threads > MAX_THREADS:
        raise ScheduleError(
            f"waves={spec.waves} makes {spec.threads} threads; a workgroup has at most {MAX_THREADS}. Try waves=(2, 2)."
        )
    if any(size % unit for size, unit in zip(block, spec.granule, strict=True)):
        reason = f"waves={spec.waves} times mma={spec.mma.shape}" if spec.mma else "the workgroup's threads"
        rounded = tuple(-(-size // unit) * unit for size, unit in zip(block, spec.granule, strict=True))
        raise ScheduleError(f"block={block} must be a multiple of {spec.granule}, {reason}. Try block={rounded}.")
    if spec.lds_bytes > target.lds_bytes:
        raise ScheduleError(
            f"block={block} needs {spec.lds_bytes} bytes of LDS; {target} has {target.lds_bytes}. "
            f"Try block={_shrunk(spec)}."
        )
    if spec.accumulator_registers > _MAX_ACCUMULATORS:
        raise ScheduleError(
            f"block={block} on {spec.threads} threads needs {spec.accumulator_registers} accumulator registers "
            f"in each; the limit is {_MAX_ACCUMULATORS}. Try block={_shrunk(spec)}."
        )


def _shrunk(spec: Spec) -> tuple[int, int, int]:
    """A block that fits, found by halving K while LDS is all that is short, and otherwise the longer side."""
    while (crowded := spec.accumulator_registers > _MAX_ACCUMULATORS) or spec.lds_bytes > spec.target.lds_bytes:
        block, counts = list(spec.block), [size // unit for size, unit in zip(spec.block, spec.granule, strict=True)]
        axis = 2 if counts[2] > 1 and not crowded else int(counts[1] >= counts[0])
        block[axis] = counts[axis] // 2 * spec.granule[axis]
        spec = replace(spec, block=(block[0], block[1], block[2]))
    return spec.block
