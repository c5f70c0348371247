"""The GEMM family in CK's terms: its arguments, layouts and epilogues, and the problems that they state."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import ck_mlir as ck
from ck_mlir.cli.parsing.options import UsageError
from ck_mlir.cli.parsing.positionals import Field, Form, Values, code, integer, real, signed
from ck_mlir.cli.problems import inits
from ck_mlir.cli.problems.problem import NamedTensor, Problem, Types, dense, element_type
from ck_mlir.dtypes import DType, f32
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


def batch_stride(tensor: str) -> Field:
    return signed(f"BatchStride{tensor}", f"elements from one {tensor} to the next; -1 is packed")


def bilinear(c: Any, d: Any, alpha: Any, beta: Any) -> Any:
    return alpha * c + beta * d


def bias_relu(c: Any, bias: Any) -> Any:
    return ck.relu(c + bias)


def bias_relu_add(c: Any, bias: Any, residual: Any) -> Any:
    return ck.relu(c + bias) + residual


def add_add_fastgelu(c: Any, d0: Any, d1: Any) -> Any:
    return ck.fast_gelu(c + d0 + d1)


def add_multiply(c: Any, d0: Any, d1: Any) -> Any:
    return (c + d0) * d1


def multiply_multiply(c: Any, d0: Any, d1: Any) -> Any:
    return c * d0 * d1


class Extra(NamedTuple):
    """A tensor of the epilogue."""

    name: str
    stride: str | None  # the argument that gives it; with none, it is a bias
    by_rows: bool = True


@dataclass(frozen=True)
class GemmBuilder:
    """Builds a problem from a command line's values. A matrix is its name, and the argument that is its stride."""

    epilogue: Callable[..., Any] | None = None
    extras: Sequence[tuple[str, str | None] | Extra] = ()
    out: tuple[str, str] = ("c_m_n", "StrideC")
    counts_extras: bool = False  # among the bytes moved; CK's programs differ

    def tensors(self, values: Values, target: Target) -> list[NamedTensor]:
        """A, B, the epilogue's, and the result."""
        a, b, out = matrices(values, target, self.out)
        dtype = element_type(values["dtype"].d or values["dtype"].out, target)
        extras = [
            matrix(name, dtype, values["M"], values["N"], values[stride], by_rows)
            if stride
            else dense(name, dtype, [values["N"]])
            for name, stride, by_rows in (Extra(*x) for x in self.extras)
        ]
        return [a, b, *extras, out]

    def __call__(self, values: Values, target: Target) -> Problem:
        (a, b, *extras, out), numbers = self.tensors(values, target), scales(values)
        operands = (*values["dtype"].operands(a, b, target), *(x.type for x in extras), *numbers)
        op = ck.Gemm.like(*operands, epilogue=self.epilogue, out=out.type)
        moved = [a, b, out, *(extras if self.counts_extras else ())]
        return Problem(op, (a, b, *extras, *numbers), out, flop(values), sum(x.nbytes for x in moved))

    def grouped(self, values: Values, target: Target) -> Problem:
        """The same for lists of sizes and strides."""
        lists = {field.name: values[field.name] for field in sizes("C")}
        if len(set(map(len, lists.values()))) > 1:
            counts = ", ".join(f"{name} has {len(x)}" for name, x in lists.items())
            raise UsageError(f"each list needs one value per group, but {counts}.")
        groups = [values | dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
        a, b, *extras, c = (
            [NamedTensor(f"{x.name}[{i}]", x.type) for i, x in enumerate(column)]
            for column in zip(*(self.tensors(group, target) for group in groups), strict=True)
        )
        factors = zip(*(values["dtype"].operands(*pair, target) for pair in zip(a, b, strict=True)), strict=True)
        *others, out = ([x.type for x in column] for column in (*extras, c))
        op = ck.GroupedGemm.like(*factors, *others, epilogue=self.epilogue, out=out)
        typical = {size.lower(): sum(values[size]) // len(groups) for size in "MNK"} | {GROUPS: len(groups)}
        nbytes = sum(x.nbytes for column in (a, b, c, *(extras if self.counts_extras else ())) for x in column)
        return Problem(op, (a, b, *extras), c, sum(map(flop, groups)), nbytes, typical)


def with_ds(epilogue: Callable[..., Any], count: int) -> GemmBuilder:
    """E = epilogue(A B, D0, D1...)."""
    return GemmBuilder(epilogue, [(f"d{i}_m_n", f"StrideD{i}") for i in range(count)], ("e_m_n", "StrideE"))


BILINEAR = GemmBuilder(bilinear, [("d_m_n", "StrideD")], ("e_m_n", "StrideE"))
grouped = GemmBuilder().grouped


def universal(values: Values, target: Target) -> Problem:
    """B may hold 4-bit integers, two to a byte along its contiguous axis. Its stride still counts single ones."""
    if values["dtype"].b != "int4":
        return GemmBuilder()(values, target)
    (a, b, c), axis = matrices(values, target), int(values["layout"].b_rows)
    lengths, stride = b.lengths, b.strides[1 - axis]
    if lengths[axis] % 2 or stride % 2:
        raise UsageError(f"{'KN'[axis]} is {lengths[axis]} and StrideB is {stride}. With int4, make both even.")
    lengths[axis] //= 2
    b = matrix(b.name, b.type.dtype, lengths[0], lengths[1], stride // 2, bool(axis))
    op = ck.Gemm.like(a.type, ck.packed(b.type, "int4", axis), out=c.type)
    drawn = {b.name: lambda count, random: random.integers(0, 256, count, np.uint8)}
    return Problem(op, (a, b), c, flop(values), a.nbytes + b.nbytes + c.nbytes, drawn=drawn)


def ab_scale(values: Values, target: Target) -> Problem:
    """A and B each have an f32 scale for every block, and those lie in memory as their matrix does."""
    (a, b, e), (m, n, k), layout = matrices(values, target, ("e_m_n", "StrideE")), values["tile"], values["layout"]
    tensors, operands = [], []
    for data, block, by_rows in (a, (m, k), layout.a_rows), (b, (k, n), layout.b_rows):
        rows, columns = (-(-size // step) for size, step in zip(data.lengths, block, strict=True))
        blocks = matrix(data.name.replace("_", "1_", 1), f32, rows, columns, -1, by_rows)
        tensors += [NamedTensor(data.name.replace("_", "0_", 1), data.type), blocks]
        operands.append(ck.scaled(data.type, blocks.type, block))
    drawn = {x.name: inits.POSITIVE.draw for x in tensors[1::2]}
    op = ck.Gemm.like(*operands, out=e.type)
    return Problem(op, tuple(tensors), e, flop(values), a.nbytes + b.nbytes + e.nbytes, drawn=drawn)


def reduce(values: Values, target: Target) -> Problem:
    a, b, c = matrices(values, target)
    nbytes = a.nbytes + b.nbytes + c.nbytes + c.type.dtype.size * values["N"]
    return _with_row_means([a, b, c], "reduce{}_m", flop(values), nbytes)


def bias_add_reduce(values: Values, target: Target) -> Problem:
    """CK counts the additions, and the bias as a whole matrix."""
    a, b, *_, c = tensors = GemmBuilder(extras=[("bias_n", None), ("d0_m_n", "StrideC1")]).tensors(values, target)
    m, n = c.lengths
    nbytes = a.nbytes + b.nbytes + 3 * c.nbytes + 2 * m * f32.size
    return _with_row_means(tensors, "reduce{}_m", flop(values) + 2 * m * n, nbytes, lambda c, bias, d: c + bias + d)


def batched_reduce(values: Values, target: Target) -> Problem:
    tensors = [batch(x, values["BatchCount"], -1) for x in matrices(values, target)]
    return _with_row_means(tensors, "d{}_g_m", values["BatchCount"] * flop(values), sum(x.nbytes for x in tensors))


def _with_row_means(tensors: Sequence[NamedTensor], name: str, flop: int, nbytes: int, epilogue: Any = None) -> Problem:
    *inputs, c = tensors
    outs = c, *(dense(name.format(i), f32, c.lengths[:-1]) for i in (0, 1))
    op = ck.GemmReduce.like(*(x.type for x in inputs), epilogue=epilogue, out=tuple(x.type for x in outs))
    return Problem(op, tuple(inputs), outs, flop, nbytes)


def batched(values: Values, target: Target) -> Problem:
    count = values["BatchCount"]
    a, b, c = (
        batch(x, count, values[f"BatchStride{letter}"])
        for x, letter in zip(matrices(values, target), "ABC", strict=True)
    )
    op = ck.Gemm.like(*values["dtype"].operands(a, b, target), out=c.type)
    return Problem(op, (a, b), c, count * flop(values), a.nbytes + b.nbytes + c.nbytes)


def scales(values: Values) -> list[float]:
    return [values[field.name] for field in SCALES if field.name in values]


def flop(values: Values) -> int:
    return 2 * math.prod(values[size] for size in "MNK")


def matrices(
    values: Values, target: Target, out: tuple[str, str] = ("c_m_n", "StrideC")
) -> tuple[NamedTensor, NamedTensor, NamedTensor]:
    types: Types = values["dtype"]
    (a, b, c), (m, n, k), layout = types.on(target), (values[size] for size in "MNK"), values["layout"]
    name, stride = out
    if 0 <= values[stride] < n and m > 1:
        raise UsageError(f"{stride} is {values[stride]}, so rows of N={n} would overlap. Use at least {n}, or -1.")
    return (
        matrix("a_m_k", a, m, k, values["StrideA"], layout.a_rows),
        matrix("b_k_n", b, k, n, values["StrideB"], layout.b_rows),
        matrix(name, c, m, n, values[stride]),
    )


def matrix(name: str, dtype: DType, rows: int, columns: int, stride: int, row_major: bool = True) -> NamedTensor:
    if stride < 0:
        stride = columns if row_major else rows
    return NamedTensor(name, TensorType(dtype, (rows, columns), (stride, 1) if row_major else (1, stride)))


def batch(one: NamedTensor, count: int, stride: int) -> NamedTensor:
    if stride < 0:
        stride = max(size * step for size, step in zip(one.lengths, one.strides, strict=True))
    layout = TensorType(one.type.dtype, (count, *one.lengths), (stride, *one.strides))
    return NamedTensor(one.name.replace("_", "_g_", 1), layout)
