"""Real functions from NVIDIA's libdevice. Left to itself, IREE uses polynomials that fail for large arguments."""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import llvm

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.lang import vectors

_SAME_NAME = (
    "acos acosh asin asinh atan atan2 atanh cbrt cos cosh erf erfc exp exp2 expm1 log log10 log1p log2 round rsqrt "
    "sin sinh tan tanh trunc"
)
FUNCTIONS = {f"math.{name}": name for name in _SAME_NAME.split()}
FUNCTIONS |= {"math.powf": "pow", "math.roundeven": "rint", "arith.remf": "fmod"}


def call(name: str, operands: Sequence[Value]) -> Value:
    """The op of that name on vectors of f32 or f64."""
    element = operands[0].type.element_type
    symbol = f"__nv_{FUNCTIONS[name]}{'f' * (element.width == 32)}"
    module = mlir.enclosing("builtin.module")
    if symbol not in ir.SymbolTable(module):
        with ir.InsertionPoint.at_block_begin(module.regions[0].blocks[0]):
            llvm.LLVMFuncOp(symbol, ir.TypeAttr.get(llvm.FunctionType.get(element, [element] * len(operands))))
    lanes = ([vectors.item(x, i) for x in operands] for i in range(vectors.length(operands[0])))
    return vectors.pack([llvm.call(element, scalars, [], [], callee=symbol) for scalars in lanes])
