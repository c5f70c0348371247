"""Composable Kernel's operators as a Python library on MLIR and IREE.

The names in `__all__` are the public interface. Every submodule but `ck_mlir.torch`, and every name that starts
with an underscore, is private and may change.
"""

from ck_mlir.api.eager import (
    attention,
    contract,
    conv,
    conv_backward_data,
    conv_backward_weight,
    gemm,
    gemm_reduce,
    grouped_gemm,
    permute,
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
from ck_mlir.ops.attention import Attention
from ck_mlir.ops.conv import Conv, ConvBackwardData, ConvBackwardWeight
from ck_mlir.ops.gemm import Contraction, Gemm, GemmReduce, GroupedGemm, RowReduction
from ck_mlir.ops.operands import elementwise
from ck_mlir.ops.permute import Permute
from ck_mlir.pipelines.schedule import Schedule, StreamK
from ck_mlir.runtime import emulator_options
from ck_mlir.tuning import tune
from ck_mlir.verification import verify

__all__ = [
    "Attention",
    "CompileError",
    "Contraction",
    "Conv",
    "ConvBackwardData",
    "ConvBackwardWeight",
    "DeviceError",
    "EmulatorFault",
    "Error",
    "Gemm",
    "GemmReduce",
    "GroupedGemm",
    "Kernel",
    "OperandError",
    "Permute",
    "RowReduction",
    "Schedule",
    "ScheduleError",
    "StreamK",
    "VerificationError",
    "attention",
    "clear_cache",
    "clip",
    "compile",
    "contract",
    "conv",
    "conv_backward_data",
    "conv_backward_weight",
    "elementwise",
    "emulator_options",
    "exp",
    "fast_gelu",
    "gelu",
    "gemm",
    "gemm_reduce",
    "grouped_gemm",
    "load",
    "log",
    "maximum",
    "minimum",
    "permute",
    "record",
    "relu",
    "rint",
    "sigmoid",
    "silu",
    "sqrt",
    "tanh",
    "tune",
    "verify",
    "where",
]
