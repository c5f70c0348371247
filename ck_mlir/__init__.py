"""Composable Kernel's operators as a Python library on MLIR and IREE.

The names in `__all__` are the public interface. Every submodule but `ck_mlir.torch`, and every name that starts
with an underscore, is private and may change.
"""

from ck_mlir.api.attention import (
    attention,
    attention_backward,
    paged_attention,
    varlen_attention,
    varlen_attention_backward,
)
from ck_mlir.api.eager import (
    contract,
    conv,
    conv_backward_data,
    conv_backward_weight,
    gated_gemm,
    gemm,
    gemm_reduce,
    grouped_gemm,
    moe,
    permute,
)
from ck_mlir.api.formulas import (
    batch_norm,
    batch_norm_backward,
    col2im,
    fuse,
    group_norm,
    group_norm_backward,
    im2col,
    layer_norm,
    layer_norm_backward,
    pool,
    pool_backward,
    quantize,
    reduce,
    reduce_backward,
    rms_norm,
    rms_norm_backward,
    softmax,
    softmax_backward,
)
from ck_mlir.api.kernel import Kernel, compile, load
from ck_mlir.cache import clear_cache
from ck_mlir.epilogue import (
    clip,
    exp,
    fast_gelu,
    gelu,
    log,
    maximum,
    minimum,
    relu,
    rint,
    rsqrt,
    sigmoid,
    silu,
    sqrt,
    tanh,
    where,
)
from ck_mlir.errors import (
    CompileError,
    DeviceError,
    EmulatorFault,
    Error,
    OperandError,
    ScheduleError,
    VerificationError,
)
from ck_mlir.launch.recording import record
from ck_mlir.ops.attention import Attention, AttentionBackward
from ck_mlir.ops.batch_norm import BatchNorm, BatchNormBackward
from ck_mlir.ops.columns import Col2im, Im2col
from ck_mlir.ops.conv import Conv, ConvBackwardData, ConvBackwardWeight
from ck_mlir.ops.experts import Moe, RaggedGemm
from ck_mlir.ops.gated_gemm import GatedGemm
from ck_mlir.ops.gemm import Contraction, Gemm, GemmReduce, GroupedGemm, RowReduction
from ck_mlir.ops.group_norm import GroupNorm, GroupNormBackward
from ck_mlir.ops.layer_norm import LayerNorm, LayerNormBackward
from ck_mlir.ops.operands import elementwise
from ck_mlir.ops.paged_attention import PagedAttention
from ck_mlir.ops.permute import Permute
from ck_mlir.ops.pool import Pool, PoolBackward
from ck_mlir.ops.quantize import Quantize
from ck_mlir.ops.quantized import packed, scaled
from ck_mlir.ops.reduce import Reduce, ReduceBackward
from ck_mlir.ops.rms_norm import RmsNorm, RmsNormBackward
from ck_mlir.ops.softmax import Softmax, SoftmaxBackward
from ck_mlir.ops.varlen_attention import VarlenAttention, VarlenAttentionBackward
from ck_mlir.pipelines.schedule import Schedule, StreamK
from ck_mlir.runtime import emulator_options
from ck_mlir.tuning import tune
from ck_mlir.verification import verify

__all__ = [
    "Attention",
    "AttentionBackward",
    "BatchNorm",
    "BatchNormBackward",
    "Col2im",
    "CompileError",
    "Contraction",
    "Conv",
    "ConvBackwardData",
    "ConvBackwardWeight",
    "DeviceError",
    "EmulatorFault",
    "Error",
    "GatedGemm",
    "Gemm",
    "GemmReduce",
    "GroupNorm",
    "GroupNormBackward",
    "GroupedGemm",
    "Im2col",
    "Kernel",
    "LayerNorm",
    "LayerNormBackward",
    "Moe",
    "OperandError",
    "PagedAttention",
    "Permute",
    "Pool",
    "PoolBackward",
    "Quantize",
    "RaggedGemm",
    "Reduce",
    "ReduceBackward",
    "RmsNorm",
    "RmsNormBackward",
    "RowReduction",
    "Schedule",
    "ScheduleError",
    "Softmax",
    "SoftmaxBackward",
    "StreamK",
    "VarlenAttention",
    "VarlenAttentionBackward",
    "VerificationError",
    "attention",
    "attention_backward",
    "batch_norm",
    "batch_norm_backward",
    "clear_cache",
    "clip",
    "col2im",
    "compile",
    "contract",
    "conv",
    "conv_backward_data",
    "conv_backward_weight",
    "elementwise",
    "emulator_options",
    "exp",
    "fast_gelu",
    "fuse",
    "gated_gemm",
    "gelu",
    "gemm",
    "gemm_reduce",
    "group_norm",
    "group_norm_backward",
    "grouped_gemm",
    "im2col",
    "layer_norm",
    "layer_norm_backward",
    "load",
    "log",
    "maximum",
    "minimum",
    "moe",
    "packed",
    "paged_attention",
    "permute",
    "pool",
    "pool_backward",
    "quantize",
    "record",
    "reduce",
    "reduce_backward",
    "relu",
    "rint",
    "rms_norm",
    "rms_norm_backward",
    "rsqrt",
    "scaled",
    "sigmoid",
    "silu",
    "softmax",
    "softmax_backward",
    "sqrt",
    "tanh",
    "tune",
    "varlen_attention",
    "varlen_attention_backward",
    "verify",
    "where",
]
