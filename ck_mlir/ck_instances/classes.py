"""CK's device classes, a row each: their template parameters in order, and their type strings."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ck_mlir.ck_instances.parameters import CDE_VECTOR, TUNING


@dataclass(frozen=True)
class DeviceClass:
    name: str
    key: str  # its short name, in JSON
    leading: tuple[str, ...]  # the parameters before BlockSize
    optional: tuple[str, ...]  # those at the end that have defaults
    type_string: str  # a format of the parameters, {name} and {PrefetchStages}
    is_stream_k: bool = False

    @property
    def parameters(self) -> tuple[str, ...]:
        return (*self.leading, *TUNING, *self.optional)

    @property
    def is_conv(self) -> bool:
        return "NDimSpatial" in self.leading

    @property
    def is_universal(self) -> bool:
        """Whether it is built on the block pipelines v1 to v5."""
        return "BlkGemmPipelineVer" in self.optional


_FUNCTORS = ("AElementwiseOperation", "BElementwiseOperation", "CDEElementwiseOperation")
_PLAIN = (
    *("ALayout", "BLayout", "ELayout"),
    *("ADataType", "BDataType", "EDataType", "AccDataType", "CShuffleDataType"),
    *_FUNCTORS,
)
_FUSED = (
    *("ALayout", "BLayout", "DsLayout", "ELayout"),
    *("ADataType", "BDataType", "AccDataType", "CShuffleDataType", "DsDataType", "EDataType"),
    *_FUNCTORS,
)
_CONV = ("NDimSpatial", *_FUSED, "ConvForwardSpecialization", "GemmSpec")
_COMPUTE = ("AComputeDataType", "BComputeDataType")
_BLOCK_PIPELINE = ("BlkGemmPipeSched", "BlkGemmPipelineVer")

_TILE = "{BlockSize}, {MPerBlock}, {NPerBlock}, {KPerBlock}"
_XDL = "{MPerXDL}, {NPerXDL}, {MXdlPerWave}, {NXdlPerWave}"
_LOADS = "{ABlockTransferSrcScalarPerVector}, {BBlockTransferSrcScalarPerVector}"
_SHUFFLE = "{CShuffleMXdlPerWavePerShuffle}, {CShuffleNXdlPerWavePerShuffle}"
_GEMM_FIELDS = ", ".join((_TILE, "{AK1}, {BK1}", _XDL, _LOADS, _SHUFFLE))
_CONV_FIELDS = ", ".join((_TILE, "{ConvForwardSpecialization}", _XDL, _LOADS, "{" + CDE_VECTOR + "}", _SHUFFLE))
_LOOP = "LoopScheduler: {LoopSched}, PipelineVersion: {PipelineVer}"
_PIPELINE = "BlkGemmPipelineScheduler: {BlkGemmPipeSched}, BlkGemmPipelineVersion: {BlkGemmPipelineVer}"

UNIVERSAL_NAME = "DeviceGemmXdlUniversal"  # which several classes print
_UNIVERSAL = DeviceClass(
    "DeviceGemm_Xdl_CShuffleV3",
    "gemm_universal_v3",
    (*_PLAIN, "GemmSpec"),
    (*_BLOCK_PIPELINE, *_COMPUTE),
    UNIVERSAL_NAME + "<{GemmSpec}, {ALayout[0]}{BLayout[0]}{ELayout[0]}> BlkSize: {BlockSize}, "
    "BlkTile: {MPerBlock}x{NPerBlock}x{KPerBlock}, WaveTile: {MPerXDL}x{NPerXDL}, "
    "WaveMap: {MXdlPerWave}x{NXdlPerWave}, "
    "VmemReadVec: {ABlockTransferSrcScalarPerVector}x{BBlockTransferSrcScalarPerVector}, "
    + _PIPELINE
    + ", BlkGemmPipelinePrefetchStages: {PrefetchStages}",
)

# Named parameters that do not say their class belong to the first that has them all.
CLASSES = (
    DeviceClass(
        "DeviceGemm_Xdl_CShuffle",
        "gemm_xdl_cshuffle",
        (*_PLAIN, "GemmSpec", "NumGemmKPrefetchStage"),
        ("LoopSched", "PipelineVer", *_COMPUTE),
        "{name}<{GemmSpec}, " + _GEMM_FIELDS + "> " + _LOOP,
    ),
    _UNIVERSAL,
    replace(_UNIVERSAL, name="DeviceGemm_Xdl_CShuffle_Streamk_V3", key="gemm_universal_streamk_v3", is_stream_k=True),
    DeviceClass(
        "DeviceGemmMultipleD_Xdl_CShuffle",
        "gemm_multiple_d",
        (*_FUSED, "GemmSpec", "NumGemmKPrefetchStage"),
        ("LoopSched", "PipelineVer", "AComputeDataType"),
        "{name}<" + _GEMM_FIELDS + ", {GemmSpec}> " + _LOOP,
    ),
    DeviceClass(
        "DeviceGroupedConvFwdMultipleABD_Xdl_CShuffle",
        "grouped_conv_fwd",
        (*_CONV, "NumGemmKPrefetchStage"),
        (*_COMPUTE, "LoopSched", "NumGroupsToMerge"),
        "{name}<" + _CONV_FIELDS + ", {NumGroupsToMerge}>",
    ),
    DeviceClass(
        "DeviceGroupedConvFwdMultipleABD_Xdl_CShuffle_V3",
        "grouped_conv_fwd_v3",
        _CONV,
        (*_BLOCK_PIPELINE, *_COMPUTE),
        "{name}<" + _CONV_FIELDS + ", " + _PIPELINE + ">",
    ),
)
BY_NAME = {device_class.name: device_class for device_class in CLASSES}
BY_KEY = {device_class.key: device_class for device_class in CLASSES}
