"""ckProfiler's operations, by name."""

from ck_mlir.cli.programs.conv_operations import CONV_OPERATIONS
from ck_mlir.cli.programs.gemm_operations import GEMM_OPERATIONS
from ck_mlir.cli.programs.row_operations import ROW_OPERATIONS

OPERATIONS = GEMM_OPERATIONS | CONV_OPERATIONS | ROW_OPERATIONS
