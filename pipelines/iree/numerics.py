"""The last stage: scalar ops that IREE lacks or gets wrong on a target, spelled out in those that it gets right."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import ml_dtypes
from iree.compiler import ir

from ck_mlir import mlir
from ck_mlir.mlir import Operation, Type
from ck_mlir.pipelines import queries
from ck_mlir.pipelines.iree import build, integers, real_functions, small_floats
from ck_mlir.pipelines.iree.scalar import Scalar
from ck_mlir.pipelines.iree.small_floats import resize
from ck_mlir.targets import Target

_CONVERSIONS = ("arith.extf", "arith.truncf", "arith.convertf")
_MOVES = ("arith.constant", "arith.bitcast", "arith.select", *_CONVERSIONS)
_IN_F16 = ("arith.addf", "arith.subf", "arith.mulf", "arith.negf", "arith.cmpf")  # every target has these

Results = Sequence[Scalar]


def expand(module: ir.Module, target: Target) -> None:
    for op in list(queries.nested(module.operation)):
        if op.operation.name.startswith(("arith.", "math.")) and len(op.operands) and not _feeds_product(op):
            with ir.InsertionPoint(op):
                results = _replacement(op, target)
            if results:
                build.replace(op, [x.value for x in results])


def guard_folds(module: ir.Module) -> None:
    """Any pass of MLIR's folds the `atan2` of two constant zeros to NaN. A run of 1 gives the angle that C does."""
    for op in list(queries.nested(module.operation)):
        if op.operation.name == "math.atan2":
            rise, run = map(Scalar, op.operands)
            with ir.InsertionPoint(op):
                unit = run.constant(1).apply("math.copysign", run)
                op.operands[1] = (rise.equals(0) & run.equals(0)).select(unit, run).value


def needs_plain_loops(op: Operation, target: Target) -> bool:
    """Whether the op is spelled out with loops or 128-bit products, which IREE cannot put on vectors."""
    name = op.operation.name
    is_long = name in (*real_functions.IN_F64, "math.sincos") and name not in (*real_functions.IN_F32, "math.powf")
    return name == "math.ipowi" or (is_long and not target.is_amd)


def _feeds_product(op: Operation) -> bool:
    """IREE finds the matrix instruction by the very ops of a product."""
    return "compilation_info" in op.operation.parent.attributes


def _replacement(op: Operation, target: Target) -> Results | None:
    name, operands, types = op.operation.name, list(map(Scalar, op.operands)), [x.type for x in op.results]
    if any(isinstance(x, ir.ShapedType) for x in types):
        return None
    is_stored = all(x.operation.name in ("memref.store", "linalg.yield") for x, _ in queries.users(op.results[0]))
    if name in _CONVERSIONS:
        return [small_floats.convert(operands[0], types[0], target, is_stored)]
    if name in _MOVES:
        return None

    def is_narrow(kind: Type) -> bool:
        return isinstance(kind, ir.FloatType) and kind.width < 32 and not (str(kind) == "f16" and name in _IN_F16)

    if not any(map(is_narrow, (*types, *(x.type for x in operands)))):
        return _spelled_out(op, operands, target)
    f32 = ir.F32Type.get()
    wide = [small_floats.convert(x, f32, target) if x.is_float else x for x in operands]
    results = _spelled_out(op, wide, target) or _copy(op, wide, [f32 if is_narrow(x) else x for x in types])
    return [small_floats.convert(x, kind, target, is_stored) for x, kind in zip(results, types, strict=True)]


def _copy(op: Operation, operands: Sequence[Scalar], types: Sequence[Type]) -> Results:
    attributes = {name: op.attributes[name] for name in op.attributes}
    made = ir.Operation.create(op.operation.name, list(types), [x.value for x in operands], attributes)
    return list(map(Scalar, made.results))


def _spelled_out(op: Operation, operands: Sequence[Scalar], target: Target) -> Results | None:
    name, x = op.operation.name, operands[0]
    if name in integers.OPS:
        return [integers.OPS[name](*operands)]
    if name in _CLASSES:
        return [_CLASSES[name](*operands)]
    if name == "math.isnormal":
        return [abs(x).compare("OGE", _least_normal(op)) & (abs(x) < math.inf)]
    if name in ("arith.maximumf", "arith.minimumf") and target.family != "cpu":
        return [_extreme(name, *operands)]
    if (
        name in ("arith.maxnumf", "arith.minnumf") and target.family == "cpu"
    ):  # LLVM may call fmaxf, which is not linked
        y = operands[1]
        return [((x > y if name == "arith.maxnumf" else x < y) | y.compare("UNO", y)).select(x, y)]
    if name == "math.clampf":
        capped = (x > operands[2]).select(operands[2], x)
        return [(capped < operands[1]).select(operands[1], capped)]
    if name == "math.sincos":
        return [_real(part, operands, target) for part in ("math.sin", "math.cos")]
    if name in ("arith.maximumnumf", "arith.minimumnumf"):
        y = operands[1]
        wins = x > y if name == "arith.maximumnumf" else x < y
        is_negative = x.constant(1).apply("math.copysign", x) < 0
        wins |= x.equals(y) & (is_negative ^ -1 if name == "arith.maximumnumf" else is_negative)  # of two zeros
        return [(wins | y.compare("UNO", y)).select(x, y)]
    if name == "arith.flush_denormals":
        return [(abs(x) < _least_normal(op)).select(x.constant(0).apply("math.copysign", x), x)]
    if name == "math.fpowi":
        return [_whole_power(x, operands[1], target)]
    is_approximate = "fastmath" in op.attributes and "afn" in str(op.attributes["fastmath"]) and x.type.width == 32
    if name in ("math.exp", "math.log") and target.family == "hopper" and not is_approximate:  # f32's lose subnormals
        return [resize(resize(x, ir.F64Type.get()).apply(name), x.type)]
    if name in real_functions.IN_F64 and not target.is_amd and not (is_approximate and name == "math.exp2"):
        return [_real(name, operands, target)]
    return None


def _least_normal(op: Operation) -> float:
    return float(ml_dtypes.finfo(mlir.dtype_of(op.operands[0].type).numpy).smallest_normal)


def _real(name: str, operands: Sequence[Scalar], target: Target) -> Scalar:
    """AMD has a library of these. Elsewhere IREE approximates in f32, well only for a few, and links almost no f64."""
    kind = operands[0].type
    if target.is_amd:
        return operands[0].apply(name, *operands[1:])
    if kind.width == 32 and name in real_functions.IN_F32:
        return real_functions.IN_F32[name](*operands)
    return resize(real_functions.IN_F64[name](*(resize(x, ir.F64Type.get()) for x in operands)), kind)


def _extreme(name: str, x: Scalar, y: Scalar) -> Scalar:
    """On GPUs IREE swaps `maximumf` and `minimumf` for the ops that drop NaN."""
    return x.compare("UNO", y).select(x + y, x.apply(name.replace("imumf", "numf"), y))


def _whole_power(x: Scalar, n: Scalar, target: Target) -> Scalar:
    f64 = ir.F64Type.get()
    size = resize(_real("math.powf", [abs(resize(x, f64)), n.cast("arith.sitofp", f64)], target), x.type)
    return n.cast("arith.trunci", mlir.integer(1)).select(size.apply("math.copysign", x), size)


_CLASSES: dict[str, Callable[..., Scalar]] = {
    "math.isnan": lambda x: x.compare("UNO", x),
    "math.isinf": lambda x: abs(x).equals(math.inf),
    "math.isfinite": lambda x: abs(x) < math.inf,
}
