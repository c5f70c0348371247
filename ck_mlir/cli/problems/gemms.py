"""The GEMM family in CK's terms: its arguments, layouts and epilogues, and the problems that they state."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ck_mlir as ck
from ck_mlir.cli.parsing.options import UsageError
from ck_mlir.cli.parsing.positionals import Form, Values, code, integer, real, signed
from ck_mlir.cli.problems.problem import NamedTensor, Problem, Types
from ck_mlir.dtypes import DType
from ck_mlir.pipelines.program import GROUPS
from ck_mlir.signature import TensorType
from ck_mlir.targets import Target


@dataclass(frozen=True)
class GemmLayout:
    """Whether A and B are row-major. The result always is."""

    a_rows: bool
    b_rows: bool

    def __str__(self) -> str:
        return f"{'MK' if self.a_rows else 'KM'}_{'KN' if self.b_rows else 'NK'}_MN"


LAYOUTS = RRR, RCR, CRR, CCR = [GemmLayout(a_rows, b_rows) for a_rows in (True, False) for b_rows in (True, False)]
LAYOUT = code("layout", dict(enumerate(LAYOUTS)))
SCALES = (real("alpha", "scales the product"), real("beta", "scales D"))
STREAM_K = (
    integer("Streamk_sel", "tiles to share: 0 none, 1 the last partial round, 2 to 4 more; -1 any", -1, 4),
    signed("Grid_size", "the number of workgroups; -1 fills the chip"),
)


def sizes(*tensors: str) -> Form:
    """M, N and K, and the strides of A, B and these tensors."""
    extents = (integer("M", "rows of A"), integer("N", "columns of B"), integer("K", "the length of each sum"))
    strides = (signed(f"Stride{x}", f"{x}'s leading stride, in elements; -1 is packed") for x in ("A", "B", *tensors))
    return (*extents, *strides)


def bilinear(c: Any, d: Any, alpha: Any, beta: Any) -> Any:
    return alpha * c + beta * d


def bias_relu(c: Any, bias: Any) -> Any:
    return ck.relu(c + bias)


def bias_relu_add(c: Any, bias: Any, residual: Any) -> Any:
    return ck.relu(c + bias) + residual


def add_add_fastgelu(c: Any, d0: Any, d1: Any) -> Any:
    return ck.fast_gelu(c + d0 + d1)


@dataclass(frozen=True)
class GemmBuilder:
    """Builds a problem from a command line's values. A matrix is its name, and the argument that is its stride."""

    epilogue: Callable[..., Any] | None = None
    extras: Sequence[tuple[str, str | None]] = ()  # one with no stride is a bias
    out: tuple[str, str] = ("c_m_n", "StrideC")
    counts_extras: bool = False  # among the bytes moved; CK's programs differ

    def __call__(self, values: Values, target: Target) -> Problem:
        a, b, out = _matrices(values, target, self.out)
        extras = [
            _matrix(name, out.type.dtype, values["M"], values["N"], values[stride])
            if stride
            else NamedTensor(name, TensorType(out.type.dtype, (values["N"],), (1,)))
            for name, stride in self.extras
        ]
        scales = _scales(values)
        operands = (*values["dtype"].operands(a, b, target), *(x.type for x in extras), *scales)
        op = ck.Gemm.like(*operands, epilogue=self.epilogue, out=out.type)
        moved = [a, b, out, *(extras if self.counts_extras else ())]
        return Problem(op, (a, b, *extras, *scales), out, _flop(values), sum(x.nbytes for x in moved))


BILINEAR = GemmBuilder(bilinear, [("d_m_n", "StrideD")], ("e_m_n", "StrideE"))
ADD_ADD_FASTGELU = GemmBuilder(add_add_fastgelu, [("d0_m_n", "StrideD0"), ("d1_m_n", "StrideD1")], ("e_m_n", "StrideE"))


def reduce(values: Values, target: Target) -> Problem:
    a, b, c = _matrices(values, target)
    nbytes = a.nbytes + b.nbytes + c.nbytes + c.type.dtype.size * values["N"]
    return Problem(ck.GemmReduce.like(a.type, b.type, out=c.type), (a, b), c, _flop(values), nbytes)


def batched(values: Values, target: Target) -> Problem:
    count = values["BatchCount"]
    a, b, c = (
        _batch(matrix, count, values[f"BatchStride{letter}"])
        for matrix, letter in zip(_matrices(values, target), "ABC", strict=True)
    )
    op = ck.Gemm.like(a.type, b.type, out=c.type)
    return Problem(op, (a, b), c, count * _flop(values), a.nbytes + b.nbytes + c.nbytes)


def grouped(values: Values, target: Target) -> Problem:
    lists = {field.name: values[field.name] for field in sizes("C")}
    if len(set(map(len, lists.values()))) > 1:
        counts = ", ".join(f"{name} has {len(x)}" for name, x in lists.items())
        raise UsageError(f"each list needs one value per group, but {counts}.")
    groups = [values | dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    a, b, c = (
        [NamedTensor(f"{x.name}[{i}]", x.type) for i, x in enumerate(column)]
        for column in zip(*(_matrices(group, target) for group in groups), strict=True)
    )
    op = ck.GroupedGemm.like([x.type for x in a], [x.type for x in b], out=[x.type for x in c])
    typical = {size.lower(): sum(values[size]) // len(groups) for size in "MNK"} | {GROUPS: len(groups)}
    return Problem(op, (a, b), c, sum(map(_flop, groups)), sum(x.nbytes for x in (*a, *b, *c)), typical)


def _scales(values: Values) -> list[float]:
    return [values[field.name] for field in SCALES if field.name in values]


def _flop(values: Values) -> int:
    return 2 * math.prod(values[size] for size in "MNK")


def _matrices(
    values: Values, target: Target, out: tuple[str, str] = ("c_m_n", "StrideC")
) -> tuple[NamedTensor, NamedTensor, NamedTensor]:
    types: Types = values["dtype"]
    (a, b, c), (m, n, k), layout = types.on(target), (values[size] for size in "MNK"), values["layout"]
    name, stride = out
    if 0 <= values[stride] < n and m > 1:
        raise UsageError(f"{stride} is {values[stride]}, so rows of N={n} would overlap. Use at least {n}, or -1.")
    return (
        _matrix("a_m_k", a, m, k, values["StrideA"], layout.a_rows),
        _matrix("b_k_n", b, k, n, values["StrideB"], layout.b_rows),
        _matrix(name, c, m, n, values[stride]),
    )


def _matrix(name: str, dtype: DType, rows: int, columns: int, stride: int, row_major: bool = True) -> NamedTensor:
    if stride < 0:
        stride = columns if row_major else rows
    return NamedTensor(name, TensorType(dtype, (rows, columns), (stride, 1) if row_major else (1, stride)))


def _batch(matrix: NamedTensor, count: int, stride: int) -> NamedTensor:
    if stride < 0:
        stride = max(size * step for size, step in zip(matrix.lengths, matrix.strides, strict=True))
    layout = TensorType(matrix.type.dtype, (count, *matrix.lengths), (stride, *matrix.strides))
    return NamedTensor(matrix.name.replace("_", "_g_", 1), layout)
