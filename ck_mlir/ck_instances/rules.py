"""What CK needs of an instance before it will build it.

A rule yields a sentence for each way in which it is broken. A quotient that is not whole counts as 0, which
everything divides, so one mistake is reported by one rule and not again by those that build on it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ck_mlir.ck_instances.instance import Instance
from ck_mlir.ck_instances.kinds import dtype_of
from ck_mlir.ck_instances.parameters import CDE_CLUSTER, CDE_VECTOR, TUNING
from ck_mlir.errors import DeviceError
from ck_mlir.targets import TARGETS, Mma, Target

_OPERANDS = {"A": "M", "B": "N"}
_MULTI_BLOCK = {dtype: [(rows, 64) for rows in (4, 8, 16, 32, 64)] for dtype in ("F16", "F32")}


@dataclass
class Verdict:
    broken: list[str] = field(default_factory=list)  # each starts with its rule's name
    unchecked: dict[str, str] = field(default_factory=dict)  # a rule, and a parameter that it lacks


def check(instance: Instance, target: Target) -> Verdict:
    if target.family != "cdna":
        chips = ", ".join(name for name, chip in TARGETS.items() if chip.family == "cdna")
        raise DeviceError(f"CK's XDL instances need MFMA, which {target} lacks. Use one of {chips}.")
    verdict = Verdict()
    for name, rule in RULES.items():
        try:
            for sentence in rule(instance, target):
                verdict.broken.append(f"{name}: {sentence}")
        except KeyError as absent:
            if absent.args[0] not in TUNING:
                raise
            verdict.unchecked[name] = absent.args[0]
    return verdict


def waves(x: Instance, axis: str) -> int:
    return _quotient(x[f"{axis}PerBlock"], x[f"{axis}PerXDL"] * x[f"{axis}XdlPerWave"])


def square_mfma(x: Instance, target: Target) -> Mma | None:
    """Of the instance's shape. gfx950 has two depths; CK's rules are those of the shallower."""
    matching = (mma for mma in _mfmas(x, target) if (mma.m, mma.n) == (x["MPerXDL"], x["NPerXDL"]))
    return min(matching, key=lambda mma: mma.k, default=None)


def _whole_waves(x: Instance, target: Target) -> Iterator[str]:
    for axis in "MN":
        if not waves(x, axis):
            block, xdl, repeats = f"{axis}PerBlock", f"{axis}PerXDL", f"{axis}XdlPerWave"
            unit = x[xdl] * x[repeats]
            yield (
                f"{block}={x[block]} is not a multiple of {xdl}={x[xdl]} x {repeats}={x[repeats]} = {unit}. "
                f"Try {block}={-(-x[block] // unit) * unit}."
            )


def _block_size(x: Instance, target: Target) -> Iterator[str]:
    rows, columns = waves(x, "M"), waves(x, "N")
    if (threads := rows * columns * target.wave_size) not in (0, x["BlockSize"]):
        yield (
            f"BlockSize={x['BlockSize']}, but the tile takes {rows} x {columns} waves of {target.wave_size} threads. "
            f"Use BlockSize={threads}, or change MXdlPerWave or NXdlPerWave."
        )


def _mfma_exists(x: Instance, target: Target) -> Iterator[str]:
    a, b = x.compute_types
    shapes = list(dict.fromkeys((mma.m, mma.n) for mma in _mfmas(x, target)))
    if not shapes:
        yield f"{target} has no MFMA for {a} times {b}. Change the compute types, or the target."
    elif (x["MPerXDL"], x["NPerXDL"]) not in shapes + _MULTI_BLOCK.get(a, []):
        yield (
            f"{target} has no {a} MFMA of MPerXDL={x['MPerXDL']} by NPerXDL={x['NPerXDL']}. "
            f"Use {' or '.join(f'{m} by {n}' for m, n in shapes)}."
        )


def _k1_divides_k(x: Instance, target: Target) -> Iterator[str]:
    for operand in _OPERANDS:
        yield from _divides(x, f"{operand}K1", x["KPerBlock"], f"KPerBlock={x['KPerBlock']}")


def _clusters_divide_tiles(x: Instance, target: Target) -> Iterator[str]:
    for operand, axis in _OPERANDS.items():
        name, box = _cluster(operand), _box(x, operand)
        if any(size % threads for size, threads in zip(box, x[name], strict=True)):
            yield (
                f"{name}={x[name]} does not divide (KPerBlock/{operand}K1, {axis}PerBlock, {operand}K1) = {box}. "
                f"Try {tuple(map(math.gcd, box, x[name]))}."
            )
        for order in (f"{operand}BlockTransferThreadClusterArrangeOrder", f"{operand}BlockTransferSrcAccessOrder"):
            if sorted(x[order]) != [0, 1, 2]:
                yield f"{order}={x[order]} is not a permutation of 0, 1, 2. Name each axis once."


def _clusters_fit(x: Instance, target: Target) -> Iterator[str]:
    for operand in _OPERANDS:
        yield from _fits_block(x, _cluster(operand))


def _vectors_divide_slices(x: Instance, target: Target) -> Iterator[str]:
    for operand in _OPERANDS:
        stem, piece = f"{operand}BlockTransfer", tuple(map(_quotient, _box(x, operand), x[_cluster(operand)]))
        for name, axis in (
            (f"{stem}SrcScalarPerVector", x[f"{stem}SrcVectorDim"]),
            (f"{stem}DstScalarPerVector_{operand}K1", 2),
        ):
            yield from _divides(x, name, piece[axis], f"{piece[axis]}, a thread's slice along axis {axis}")


def _shuffles_divide_repeats(x: Instance, target: Target) -> Iterator[str]:
    for axis in "MN":
        repeats = f"{axis}XdlPerWave"
        yield from _divides(x, f"CShuffle{repeats}PerShuffle", x[repeats], f"{repeats}={x[repeats]}")


def _store_cluster(x: Instance, target: Target) -> Iterator[str]:
    box = (1, _shuffled(x, "M"), 1, _shuffled(x, "N"))
    if any(size % threads for size, threads in zip(box, x[CDE_CLUSTER], strict=True)):
        yield (
            f"{CDE_CLUSTER}={x[CDE_CLUSTER]} does not divide the shuffled tile {box}. "
            f"Try {tuple(map(math.gcd, box, x[CDE_CLUSTER]))}."
        )
    yield from _fits_block(x, CDE_CLUSTER)


def _store_vector(x: Instance, target: Target) -> Iterator[str]:
    columns, threads = _shuffled(x, "N"), x[CDE_CLUSTER][3]
    share = _quotient(columns, threads)
    yield from _divides(x, CDE_VECTOR, share, f"{share}, each of {threads} threads' share of {columns} columns")


def _k_pack(x: Instance, target: Target) -> Iterator[str]:
    mma = square_mfma(x, target)
    if mma is None or x["KPerBlock"] % math.lcm(x["AK1"], x["BK1"]):
        return
    lane_groups = target.wave_size // mma.m
    per_lane = mma.k // lane_groups
    pack = max(math.lcm(x["AK1"], x["BK1"]), per_lane)
    described = f"KPack={pack}, from AK1={x['AK1']}, BK1={x['BK1']} and the MFMA's {per_lane} values per lane,"
    if pack % per_lane:
        yield f"{described} is not a multiple of {per_lane}. Use powers of two for AK1 and BK1."
    elif x["KPerBlock"] % (unit := pack * lane_groups):
        yield (
            f"{described} does not divide KPerBlock={x['KPerBlock']} / {lane_groups}. "
            f"Make KPerBlock a multiple of {unit}."
        )


def _lds_fits(x: Instance, target: Target) -> Iterator[str]:
    tiles = sum(_tile_bytes(x, operand, target) for operand in _OPERANDS)
    shuffle = _shuffled(x, "M") * _shuffled(x, "N") * dtype_of(x["CShuffleDataType"], target).size
    copies = 2 if x.values.get("BlkGemmPipelineVer") == "v4" else 1
    if (needed := copies * max(tiles, shuffle)) > target.lds_bytes:
        what, remedy = ("A and B tiles", "KPerBlock") if tiles >= shuffle else ("shuffled results", "the shuffle")
        twice = ", twice over in pipeline v4" * (copies - 1)
        yield f"CK's {what} need {needed} bytes of LDS{twice}; {target} has {target.lds_bytes}. Make {remedy} smaller."


RULES: dict[str, Callable[[Instance, Target], Iterator[str]]] = {
    "S1": _whole_waves,
    "S2": _block_size,
    "S3": _mfma_exists,
    "S4": _k1_divides_k,
    "S5": _clusters_divide_tiles,
    "S6": _clusters_fit,
    "S7": _vectors_divide_slices,
    "S8": _shuffles_divide_repeats,
    "S9": _store_cluster,
    "S10": _store_vector,
    "S11": _k_pack,
    "S12": _lds_fits,
}


def _quotient(size: int, unit: int) -> int:
    return 0 if size % unit else size // unit


def _divides(x: Instance, name: str, size: int, described: str) -> Iterator[str]:
    if size % x[name]:
        yield f"{name}={x[name]} does not divide {described}. Try {math.gcd(size, x[name])}."


def _fits_block(x: Instance, cluster: str) -> Iterator[str]:
    if (threads := math.prod(x[cluster])) > x["BlockSize"]:
        yield f"{cluster}={x[cluster]} is {threads} threads, but BlockSize={x['BlockSize']}. Use a smaller cluster."


def _mfmas(x: Instance, target: Target) -> list[Mma]:
    a, b = (dtype_of(name, target) for name in x.compute_types)
    return [mma for mma in target.mmas if (mma.a, mma.b) == (a, b)]


def _cluster(operand: str) -> str:
    return f"{operand}BlockTransferThreadClusterLengths_{operand}K0_{_OPERANDS[operand]}_{operand}K1"


def _box(x: Instance, operand: str) -> tuple[int, int, int]:
    """An operand's tile as CK lays it out: K0, rows, K1."""
    return _quotient(x["KPerBlock"], x[f"{operand}K1"]), x[f"{_OPERANDS[operand]}PerBlock"], x[f"{operand}K1"]


def _shuffled(x: Instance, axis: str) -> int:
    """The extent of the results that pass through LDS together."""
    return x[f"CShuffle{axis}XdlPerWavePerShuffle"] * waves(x, axis) * x[f"{axis}PerXDL"]


def _tile_bytes(x: Instance, operand: str, target: Target) -> int:
    (k0, rows, k1), extra = _box(x, operand), x[f"{operand}BlockLdsExtra{_OPERANDS[operand]}"]
    if x.device_class.is_universal:  # pads each row, and converts on the way out of LDS
        padding, stored = (rows - 1) * extra, x[f"{operand}DataType"]
    else:  # pads each K0 slab, and converts on the way in
        padding, stored = (k0 - 1) * extra * k1, x.compute_types[operand == "B"]
    alignment = math.lcm(x["AK1"], x["BK1"])
    return -(-(k0 * rows * k1 + padding) // alignment) * alignment * dtype_of(stored, target).size
