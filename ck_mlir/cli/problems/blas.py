"""GEMMs as BLAS states them: column-major, with hipBLASLt's epilogue.

D = scale_d * activation(alpha * alpha_vector * (scale_a * A) @ (scale_b * B) + beta * scale_c * C + bias)
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ck_mlir as ck
from ck_mlir import dtypes
from ck_mlir.cli.parsing.options import UsageError
from ck_mlir.cli.parsing.positionals import Values
from ck_mlir.cli.problems import inits
from ck_mlir.cli.problems.problem import Draw, NamedTensor, Problem, element_type, rounded
from ck_mlir.dtypes import DType
from ck_mlir.pipelines.program import GROUPS
from ck_mlir.signature import TensorType
from ck_mlir.targets import Target

ACTIVATIONS: dict[str, Callable[[Any, float, float], Any]] = {
    "none": lambda x, low, high: x,
    "relu": lambda x, low, high: ck.relu(x),
    "gelu": lambda x, low, high: ck.fast_gelu(x),
    "swish": lambda x, low, high: ck.silu(x),
    "sigmoid": lambda x, low, high: ck.sigmoid(x),
    "clamp": lambda x, low, high: ck.maximum(ck.minimum(x, high), low),
}
_MX_BLOCK = 32
_BEYOND_CK = {"f8_fnuz": dtypes.fp8_fnuz, "bf8_fnuz": dtypes.bf8_fnuz, "f4": dtypes.fp4}


@dataclass(frozen=True)
class Matrix:
    """One of a batch, as it lies in memory: its columns are contiguous."""

    rows: int
    columns: int
    leading: int
    stride: int  # between the matrices of the batch
    is_transposed: bool = False  # before it is multiplied

    def tensor(self, name: str, dtype: DType, count: int) -> NamedTensor:
        shape, strides = (self.rows, self.columns), (1, self.leading)
        if self.is_transposed:
            shape, strides = shape[::-1], strides[::-1]
        batch = int(count != 1)
        return NamedTensor(name, TensorType(dtype, (*[count] * batch, *shape), (*[self.stride] * batch, *strides)))


@dataclass(frozen=True)
class Gemm:
    m: int
    n: int
    k: int
    count: int
    a: Matrix
    b: Matrix
    c: Matrix
    d: Matrix


@dataclass(frozen=True)
class Epilogue:
    """A scale is "scalar", "vector" along M for A or N for B, or "mx" for each block of K. Types are by name."""

    alpha: float = 1.0
    beta: float = 0.0
    scale_a: str | None = None
    scale_b: str | None = None
    scale_c: str | None = None
    scale_d: str | None = None
    has_alpha_vector: bool = False
    c_type: str | None = None  # if it is not D's
    bias_type: str | None = None  # if there is a bias
    bias_stride: int = 0
    activation: str = "none"
    limits: tuple[float, float] = (0.0, math.inf)  # of a clamp


def _type(name: str, target: Target) -> DType:
    return _BEYOND_CK.get(name) or element_type(name, target)


def build(values: Values, target: Target) -> Problem:
    gemms: Sequence[Gemm] = values["gemms"]
    groups = [_Group(gemm, values, target) for gemm in gemms]
    flop = sum(2 * x.count * x.m * x.n * x.k for x in gemms)
    nbytes = sum(x.nbytes for group in groups for x in (*group.inputs, group.out))
    if not values["is_grouped"]:
        (group,) = groups
        single = ck.Gemm.like(*group.operands, epilogue=group.epilogue, out=group.out.type)
        return Problem(single, tuple(group.inputs), group.out, flop, nbytes, drawn=group.drawn)
    *inputs, outs = (
        [replace(x, name=f"{x.name}[{i}]") for i, x in enumerate(column)]
        for column in zip(*([*group.inputs, group.out] for group in groups), strict=True)
    )
    a, b, *extras = map(list, zip(*(group.operands for group in groups), strict=True))
    op = ck.GroupedGemm.like(a, b, *extras, epilogue=groups[0].epilogue, out=[x.type for x in outs])
    typical = {size: max(sum(getattr(x, size) for x in gemms) // len(gemms), 1) for size in "mnk"}
    return Problem(op, tuple(inputs), outs, flop, nbytes, typical | {GROUPS: len(gemms)})


class _Group:
    """The tensors of one GEMM or one batch, and what the library is given for them."""

    def __init__(self, gemm: Gemm, values: Values, target: Target) -> None:
        self._gemm, self._target, types = gemm, target, values["dtype"]
        self._steps: Epilogue = values["epilogue"]
        self.inputs: list[NamedTensor] = []
        self.drawn: dict[str, Draw] = {}
        self.out = gemm.d.tensor("d", _type(types.out, target), gemm.count)
        compute = types.compute or (types.a, types.b)
        if values["bf16_on_gfx90a"] and target.name == "gfx90a" and compute == ("f16", "f16"):
            compute = ("bf16", "bf16")
        a = self._factor("a", gemm.a, types.a, compute[0], self._steps.scale_a, k_axis=-1)
        b = self._factor("b", gemm.b, types.b, compute[1], self._steps.scale_b, k_axis=-2)
        self._extras = self._epilogue_tensors(dtypes.f64 if types.a == "f64" else dtypes.f32)
        self._is_exact = types.a == "int8" and not any(x.type.dtype.is_float for x in (*self._extras, self.out))
        self.inputs += self._extras
        self.operands = [a, b, *(x.type for x in self._extras)]

    def _factor(self, name: str, matrix: Matrix, stored: str, compute: str, scale: str | None, k_axis: int) -> Any:
        dtype, count = _type(stored, self._target), self._gemm.count
        if dtype is dtypes.fp4:
            if scale != "mx" or any(x % 2 for x in (matrix.rows, matrix.leading, matrix.stride)):
                raise UsageError(f"f4_r needs --scale{name.upper()} 3, and an even number of elements in each column.")
            pairs = replace(matrix, rows=matrix.rows // 2, leading=matrix.leading // 2, stride=matrix.stride // 2)
            self.inputs.append(data := pairs.tensor(name, dtypes.u8, count))
            self.drawn[name] = lambda size, random: random.integers(256, size=size)
            operand: Any = ck.packed(data.type, "fp4", -1 if matrix.is_transposed else -2)
        else:
            self.inputs.append(data := matrix.tensor(name, dtype, count))
            operand = rounded(data.type, _type(compute, self._target))
        if scale != "mx":
            return operand
        blocks, others = -(-self._gemm.k // _MX_BLOCK), self._gemm.m if k_axis == -1 else self._gemm.n
        scales = Matrix(blocks, others, blocks, blocks * others, is_transposed=k_axis == -1)
        self.inputs.append(scales.tensor(f"scale_{name}", dtypes.e8m0, count))
        self.drawn[f"scale_{name}"] = lambda size, random: 2.0 ** random.integers(-2, 2, size)
        return ck.scaled(operand, self.inputs[-1].type, (1, _MX_BLOCK) if k_axis == -1 else (_MX_BLOCK, 1))

    def _epilogue_tensors(self, real: DType) -> list[NamedTensor]:
        gemm, steps = self._gemm, self._steps
        shapes: dict[str, tuple[int, ...]] = {"alpha_vector": (gemm.m, 1)} if steps.has_alpha_vector else {}
        for name, vector in (("scale_a", (gemm.m, 1)), ("scale_b", (gemm.n,)), ("scale_c", ()), ("scale_d", ())):
            if (kind := getattr(steps, name)) in ("scalar", "vector") and (steps.beta or name != "scale_c"):
                shapes[name] = vector if kind == "vector" else (1,)
        extras = [NamedTensor(name, TensorType(real, x, (1,) * len(x))) for name, x in shapes.items()]
        self.drawn |= dict.fromkeys(shapes, inits.Fill(0.5, 1.5).draw)
        if steps.beta:
            c_type = _type(steps.c_type, self._target) if steps.c_type else self.out.type.dtype
            extras.append(gemm.c.tensor("c", c_type, gemm.count))
        if steps.bias_type:
            column, count = Matrix(gemm.m, 1, 1, steps.bias_stride), gemm.count if steps.bias_stride else 1
            extras.append(column.tensor("bias", _type(steps.bias_type, self._target), count))
        return extras

    @property
    def epilogue(self) -> Callable[..., Any]:
        steps, names = self._steps, tuple(x.name for x in self._extras)
        alpha, beta = steps.alpha, steps.beta
        if self._is_exact:
            if max(abs(alpha), abs(beta)) > dtypes.i32.limits[1]:
                raise UsageError(f"alpha is {alpha:g} and beta {beta:g}, but this GEMM is in int32. Make them smaller.")
            if alpha % 1 or beta % 1:
                warnings.warn("this GEMM is in int32, so alpha and beta lose their fractions.", stacklevel=1)
            alpha, beta = int(alpha), int(beta)

        def function(total: Any, *extras: Any) -> Any:
            given = dict(zip(names, extras, strict=True))

            def scaled(x: Any, number: float, *scales: str) -> Any:
                factors = [given[name] for name in scales if name in given] + [number] * (number != 1)
                return x * math.prod(factors[1:], start=factors[0]) if factors else x

            total = scaled(total, alpha, "alpha_vector", "scale_a", "scale_b")
            total = total + scaled(given["c"], beta, "scale_c") if "c" in given else total
            total = total + given["bias"] if steps.bias_type else total
            return scaled(ACTIVATIONS[steps.activation](total, *steps.limits), 1, "scale_d")

        return function
