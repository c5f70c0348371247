"""The names that CK prints for its instances, as in ckProfiler's output and MIOpen's tuning results.

A name has numbers in an order of its class's own, a few words, and then labelled values. It gives no element types,
but a "Best Perf for" line has the result's.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ck_mlir.ck_instances.classes import BY_KEY, DeviceClass
from ck_mlir.ck_instances.parameters import CDE_VECTOR
from ck_mlir.errors import ScheduleError

_TILE = ("BlockSize", "MPerBlock", "NPerBlock", "KPerBlock")
_OLD_TILE = ("BlockSize", "MPerBlock", "NPerBlock", "K0PerBlock", "K1")
_XDL, _REPEATS = ("MPerXDL", "NPerXDL"), ("MXdlPerWave", "NXdlPerWave")
_LOADS = ("ABlockTransferSrcScalarPerVector", "BBlockTransferSrcScalarPerVector")
_SHUFFLE = ("CShuffleMXdlPerWavePerShuffle", "CShuffleNXdlPerWavePerShuffle")
_GEMM = (*_TILE, "AK1", "BK1", *_XDL, *_REPEATS, *_LOADS, *_SHUFFLE)
_CONV = (*_TILE, *_XDL, *_REPEATS, *_LOADS, CDE_VECTOR, *_SHUFFLE)

# The class whose rules and problem stand for these names, and their first numbers. Any after those are moot.
_FORMS = [
    (
        "gemm_xdl_cshuffle",
        _GEMM,
        "Gemm_Xdl_CShuffle Gemm_Xdl_CShuffleV2 Gemm_Xdl_CShuffle_LdsDirectLoad GemmReduce_Xdl_CShuffle "
        "GemmBiasAddReduce_Xdl_CShuffle GemmLayerNorm_Xdl_CShuffle GroupedGemm_Xdl GroupedGemm_Xdl_Fixed_NK "
        "GroupedGemm_XdlSplitK GroupedGemmMultipleDSplitKXdlCShuffleTwoStage ContractionMultipleABD_Xdl_CShuffle "
        "GroupedConvBwdDataMultipleD_Xdl_CShuffle_v1",
    ),
    (
        "gemm_multiple_d",
        _GEMM,
        "GemmMultipleD_Xdl_CShuffle GemmMultipleD_Xdl_CShuffle_LdsDirectLoad GemmMultipleDMultipleR_Xdl_CShuffle",
    ),
    ("gemm_universal_v3", _GEMM, "GroupedGemmMultipleDXdlCShuffleTileLoop"),
    ("gemm_universal_v3", (*_TILE, "K1", *_REPEATS), "GroupedConvBwdWeightTwoStage_Xdl_CShuffle"),
    ("grouped_conv_fwd", (*_CONV, "NumGroupsToMerge"), "GroupedConvFwdMultipleABD_Xdl_CShuffle"),
    ("grouped_conv_fwd", _CONV, "GroupedConvFwdMultipleD_Xdl_CShuffle_Large_Tensor"),
    ("grouped_conv_fwd_v3", _CONV, "GroupedConvFwdMultipleABD_Xdl_CShuffle_V3"),
    (
        "gemm_xdl_cshuffle",
        (*_OLD_TILE, *_XDL, *_REPEATS),
        "GemmXdl BatchedGemmXdl GemmXdlSkipBLds GemmXdlSplitKCShuffle_LdsDirectLoad",
    ),
    (
        "gemm_xdl_cshuffle",
        (*_OLD_TILE, *_REPEATS),
        "GroupedConvBwdWeight_Xdl_CShuffle GroupedConvBwdWeightMultipleD_Xdl_CShuffle ConvNdBwdDataNwcKxcNwk_Xdl",
    ),
]
_BY_NAME = {f"Device{name}": (key, numbers) for key, numbers, names in _FORMS for name in names.split()}
_LABELS = {
    "BlkSize": _TILE[:1],
    "BlkTile": _TILE[1:],
    "WaveTile": _XDL,
    "WaveMap": _REPEATS,
    "VmemReadVec": _LOADS,
    "LoopScheduler": ("LoopSched",),
    "PipelineVersion": ("PipelineVer",),
    "BlkGemmPipelineScheduler": ("BlkGemmPipeSched",),
    "BlkGemmPipelineVersion": ("BlkGemmPipelineVer",),
}
_LABELLED = r"\b[A-Z][A-Za-z]{2,50}:\s{0,20}(?!Device)\w{1,30}"
_NAME = re.compile(rf"\b(Device\w{{1,100}})<([^<>]{{1,400}})>((?:[\s,]{{0,20}}(?!Perf|Error){_LABELLED}){{0,16}})")
_WITHOUT_WAVES = re.compile(r"\bGemmXdlSplitKCShuffle_\w{1,60}_(\d{1,4})x(\d{1,4})x(\d{1,4})x(\d{1,4})\b")
_RESULT_TYPES = {"f16": "F16", "bf16": "BF16", "f32": "F32", "f64": "F64", "int8": "I8", "fp8": "F8"}
_MOST_FIELDS = 24  # C++ has more
_WIDEST_LOAD = 16  # bytes
_WAVE_SIZE = 64


@dataclass(frozen=True)
class Name:
    text: str
    line: int
    device_class: DeviceClass
    parameters: dict[str, Any]
    partition: str  # the division of K that ckProfiler printed beside it, as part of a schedule
    result_type: str | None  # if it printed that too


def find(text: str) -> list[Name]:
    """Where ckProfiler has named its best, only those."""
    text = re.sub(r"[^\S\n]", " ", text)  # a web page has spaces that do not break
    names, best, line, position = [], [], 1, 0
    for found in _NAME.finditer(text):
        is_labelled = "BlkSize:" in found[3]
        if found[2].count(",") >= _MOST_FIELDS or not (is_labelled or found[1] in _BY_NAME):
            continue
        line, position = line + text.count("\n", position, found.start()), found.start()
        before = text[max(position - 400, 0) : position].rpartition("\n")[2]
        is_conv_winner = before.strip() == "name:"  # whose figures take three more lines
        after = "\n".join(text[found.end() : found.end() + 400].split("\n")[: 4 if is_conv_winner else 1])
        key, numbers = ("gemm_universal_v3", ()) if is_labelled else _BY_NAME[found[1]]
        parameters = _parameters(found[2], found[3], numbers, BY_KEY[key])
        beside = _partition(f"{before} {after}"), _RESULT_TYPES.get("".join(re.findall(r"datatype = (\w+)", before)))
        names.append(Name(" ".join(found[0].split()), line, BY_KEY[key], _layouts(before) | parameters, *beside))
        best += names[-1:] * (is_conv_winner or "best perf" in before.lower())
    if not names and (old := _WITHOUT_WAVES.search(text)):
        m, n, k0, k1 = map(int, old.groups())
        raise ScheduleError(f"{old[0]} names no waves and no MFMA. Its tile is the schedule block={m}x{n}x{k0 * k1}.")
    return best or names


def types_implied(name: Name) -> dict[str, str]:
    """The inputs are taken to have the result's type, but only 8-bit elements are loaded sixteen at a time."""
    if name.result_type != "I8" and all(name.parameters.get(x) == _WIDEST_LOAD for x in _LOADS):
        return {"ADataType": "F8", "AComputeDataType": "F8", "EDataType": name.result_type or "F16"}
    return {"ADataType": name.result_type} if name.result_type else {}


def _layouts(before: str) -> dict[str, str]:
    return {name: major[:3] for name, major in re.findall(r"\b([AB]Layout) = +(Row|Column)Major", before)}


def _parameters(inside: str, after: str, order: tuple[str, ...], device_class: DeviceClass) -> dict[str, Any]:
    fields = [field.strip() for field in inside.split(",")]
    found: dict[str, Any] = dict(zip(order, (int(x) for x in fields if re.fullmatch("[0-9]{1,9}", x)), strict=False))
    found |= _from_words([x for x in fields if x.isalnum() and not x.isdecimal()], device_class)
    for label, _, value in (x.partition(":") for x in re.findall(_LABELLED, f"{inside} {after}")):
        parts = [int(x) if x.isdecimal() else x for x in value.strip().split("x")]
        found |= zip(_LABELS.get(label, ()), parts, strict=False)
    if k1 := found.pop("K1", None):
        found |= {"AK1": k1, "BK1": k1, "KPerBlock": found.get("KPerBlock") or k1 * found.get("K0PerBlock", 0)}
    if order and _XDL[0] not in order and all(found.get(name) for name in ("BlockSize", *_REPEATS)):
        tiles = found["BlockSize"] * found["MXdlPerWave"] * found["NXdlPerWave"]
        found |= dict.fromkeys(_XDL, math.isqrt(found["MPerBlock"] * found["NPerBlock"] * _WAVE_SIZE // tiles))
    return {name: value for name, value in found.items() if name in device_class.parameters}


def _from_words(words: list[str], device_class: DeviceClass) -> Iterator[tuple[str, str]]:
    letters = "".join(word for word in words if re.fullmatch("[RC]+", word))
    for tensor, letter in zip("ABE", letters, strict=False):
        yield f"{tensor}Layout", "Row" if letter == "R" else "Col"
    for word in words:
        if device_class.is_conv:
            yield "ConvForwardSpecialization", word
        elif word == "Default" or word.endswith("Padding"):
            yield "GemmSpec", word


def _partition(around: str) -> str:
    if found := re.search(r"Grid_size[ =]+(-?\d{1,9})\D{1,40}selection strategy[ =]*(\d)", around):
        grid, select = int(found[1]), int(found[2])
        return f"stream_k={grid if grid > 0 else 'auto'}/{select}"
    found = re.search(r"\b(?:KBatch|SplitK)[ =]+([1-9]\d{0,8})", around)
    return f"split_k={found[1]}" if found else ""
