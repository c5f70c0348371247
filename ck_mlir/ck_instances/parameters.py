"""CK's template parameters: what each takes, and what becomes of it here."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ck_mlir.ck_instances import kinds
from ck_mlir.ck_instances.kinds import COUNT, ELEMENT_TYPE, Kind, choice, integer, sequence


@dataclass(frozen=True)
class Effect:
    is_honoured: bool
    how: str  # or why not


@dataclass(frozen=True)
class TemplateParameter:
    kind: Kind
    effect: Effect
    usual: Any = None  # taken when it is left out
    may_be_listed: bool = False  # a row of an instance list can stand for several values


PROBLEM = Effect(True, "they state the problem that is compiled")
TILE = Effect(True, "they are the schedule's block, waves and mma")
SCHEDULER = Effect(True, "it is the schedule's scheduler")
PADDING = Effect(False, "edges are masked where the sizes need it, so a schedule takes any size")
WINDOWS = Effect(False, "the loader is specialized to the problem's own filter, strides and padding")
PREFETCH = Effect(False, "there is one main loop, which multiplies a tile while the next ones are in flight")
LDS_LAYOUT = Effect(False, "tiles lie in LDS K-fastest and swizzled, with no K1 split and no padding")
LOADS = Effect(False, "all threads share the loads, which are as wide as the strides allow, up to 16 bytes")
STORES = Effect(False, "each wave passes its own sums through LDS, in the longest runs that cost no occupancy")
ROUNDING = Effect(False, "sums stay in the accumulator's type until the one rounding at the end")
MERGING = Effect(False, "groups are never merged into one tile")


def _transfer(operand: str, axis: str) -> dict[str, TemplateParameter]:
    stem = f"{operand}BlockTransfer"
    return {
        f"{stem}ThreadClusterLengths_{operand}K0_{axis}_{operand}K1": TemplateParameter(sequence(3, 1), LOADS),
        f"{stem}ThreadClusterArrangeOrder": TemplateParameter(sequence(3, 0), LOADS),
        f"{stem}SrcAccessOrder": TemplateParameter(sequence(3, 0), LOADS),
        f"{stem}SrcVectorDim": TemplateParameter(integer(0, 2), LOADS),
        f"{stem}SrcScalarPerVector": TemplateParameter(COUNT, LOADS),
        f"{stem}DstScalarPerVector_{operand}K1": TemplateParameter(COUNT, LDS_LAYOUT),
        f"{operand}BlockLdsExtra{axis}": TemplateParameter(integer(0), LDS_LAYOUT),
    }


CDE_CLUSTER = "CDEBlockTransferClusterLengths_MBlock_MPerBlock_NBlock_NPerBlock"
CDE_VECTOR = "CDEBlockTransferScalarPerVector_NPerBlock"

# Every class has these, in this order.
TUNING = {
    **dict.fromkeys(("BlockSize", "MPerBlock", "NPerBlock", "KPerBlock"), TemplateParameter(COUNT, TILE)),
    **dict.fromkeys(("AK1", "BK1"), TemplateParameter(COUNT, LDS_LAYOUT)),
    **dict.fromkeys(("MPerXDL", "NPerXDL", "MXdlPerWave", "NXdlPerWave"), TemplateParameter(COUNT, TILE)),
    **_transfer("A", "M"),
    **_transfer("B", "N"),
    "CShuffleMXdlPerWavePerShuffle": TemplateParameter(COUNT, STORES),
    "CShuffleNXdlPerWavePerShuffle": TemplateParameter(COUNT, STORES),
    CDE_CLUSTER: TemplateParameter(sequence(4, 1), STORES),
    CDE_VECTOR: TemplateParameter(COUNT, STORES),
}
PARAMETERS = {
    "NDimSpatial": TemplateParameter(integer(1, 3), PROBLEM),
    **{f"{tensor}Layout": TemplateParameter(kinds.layout, PROBLEM) for tensor in "ABE"},
    **{
        f"{x}DataType": TemplateParameter(ELEMENT_TYPE, PROBLEM) for x in ("A", "B", "E", "Acc", "ACompute", "BCompute")
    },
    "CShuffleDataType": TemplateParameter(ELEMENT_TYPE, ROUNDING),
    "DsLayout": TemplateParameter(kinds.tuple_of(kinds.layout), PROBLEM),
    "DsDataType": TemplateParameter(kinds.tuple_of(ELEMENT_TYPE), PROBLEM),
    **{f"{x}ElementwiseOperation": TemplateParameter(kinds.functor, PROBLEM, "PassThrough") for x in ("A", "B", "CDE")},
    "ConvForwardSpecialization": TemplateParameter(kinds.CONV_SPECIALIZATION, WINDOWS, "Default", may_be_listed=True),
    "GemmSpec": TemplateParameter(kinds.GEMM_SPECIALIZATION, PADDING, "Default", may_be_listed=True),
    "NumGemmKPrefetchStage": TemplateParameter(integer(1, 2), PREFETCH, 1),
    **TUNING,
    "LoopSched": TemplateParameter(choice("Default", "Interwave"), SCHEDULER, "Default", may_be_listed=True),
    "PipelineVer": TemplateParameter(choice("v1", "v2"), PREFETCH, "v1", may_be_listed=True),
    "BlkGemmPipeSched": TemplateParameter(choice("Intrawave", "Interwave"), SCHEDULER, "Intrawave", may_be_listed=True),
    "BlkGemmPipelineVer": TemplateParameter(choice("v1", "v2", "v3", "v4", "v5"), PREFETCH, "v1", may_be_listed=True),
    "NumGroupsToMerge": TemplateParameter(COUNT, MERGING, 1),
}
REQUIRED = [name for name, parameter in PARAMETERS.items() if parameter.effect is TILE]

# What CK's plain GEMM classes call the same parameters.
SYNONYMS = {
    "CLayout": "ELayout",
    "CDataType": "EDataType",
    "GemmAccDataType": "AccDataType",
    "CElementwiseOperation": "CDEElementwiseOperation",
    "ComputeDataType": "AComputeDataType",
    "ComputeTypeA": "AComputeDataType",
    "ComputeTypeB": "BComputeDataType",
    **{name.replace("CDE", "CShuffle"): name for name in (CDE_CLUSTER, CDE_VECTOR)},
}

# CK's instance lists and examples are templates themselves. These names stand for whatever those are given.
LEFT_OPEN = frozenset(
    {"NDimSpatial", "ALayout", "BLayout", "DsLayout", "ELayout", "DsDataTypes", "DsDatatype", "OutElementOp"}
    | {f"{tensor}Layout" for tensor in ("In", "Wei", "Out", "Input", "Weight", "Output")}
    | {"ConvSpec", "GemmSpec", "BlkGemmPipeSched", "GemmLoopScheduler", "GemmPipeline"}
)
