"""CK's programs in which a product feeds something more than an epilogue: a second product, or a layer norm."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import ck_mlir as ck
from ck_mlir.cli.parsing.positionals import Form, Values, code, integer, signed
from ck_mlir.cli.problems import gemms
from ck_mlir.cli.problems.problem import NamedTensor, Problem, dense, fused_problem
from ck_mlir.targets import Target

LAYOUT = code("layout", dict(enumerate(("MK_NK_NO_MO", "MK_NK_ON_MO"))))
SIZES = (
    integer("M", "rows of A"),
    integer("N", "columns of the first product"),
    integer("K", "the length of its sums"),
    integer("O", "columns of the second product"),
    integer("BatchCount", "the number of chains"),
)
_AXES = {"A0": "MK", "B0": "KN", "D0": "MN", "B1": "NO", "D1": "MO", "E1": "MO"}


@dataclass(frozen=True)
class ChainBuilder:
    """Builds a batch of two chained products. A stride that is left out is packed."""

    function: Callable[..., Any]
    tensors: dict[str, str]  # for each of CK's A0 B0 D0 (or D00 D01) B1 D1 E1, the start of its printed name

    @property
    def strides(self) -> Form:
        leading = (signed(f"Stride{x}", f"{x}'s leading stride; -1 is packed") for x in self.tensors)
        return (*leading, *map(gemms.batch_stride, self.tensors))

    def batches(self, values: Values, target: Target) -> dict[str, NamedTensor]:
        dtype, count, tensors = values["dtype"].on(target)[0], values["BatchCount"], {}
        for key, start in self.tensors.items():
            rows, columns = tuple(_AXES[key[:2]])
            by_rows = key != "B0" and not (key == "B1" and "_ON_" in values["layout"])
            name, stride = f"{start}_{rows}_{columns}".lower(), values.get(f"Stride{key}", -1)
            matrix = gemms.matrix(name, dtype, values[rows], values[columns], stride, by_rows)
            tensors[key] = gemms.batch(matrix, count, values.get(f"BatchStride{key}", -1))
        return tensors

    def __call__(self, values: Values, target: Target) -> Problem:
        count, tensors = values["BatchCount"], self.batches(values, target)
        *inputs, out = tensors.values()
        problem = fused_problem(lambda *operands: [self.function(*operands)], inputs, [out])
        # CK counts each D as one row.
        sizes = (math.prod(x.lengths[2 if key[0] == "D" else 1 :]) for key, x in tensors.items())
        flop = 2 * count * values["M"] * values["N"] * (values["K"] + values["O"])
        return replace(problem, flop=flop, nbytes=count * out.type.dtype.size * sum(sizes))


GEMM_GEMM = ChainBuilder(lambda a, b0, b1: a @ b0 @ b1, {"A0": "a", "B0": "b0", "B1": "b1", "E1": "c"})
ADD_RELU_GEMM_ADD = ChainBuilder(lambda a, b0, d0, b1, d1: ck.relu(a @ b0 + d0) @ b1 + d1, {x: x for x in _AXES})


def add_relu_add_layernorm(values: Values, target: Target) -> Problem:
    def normed(a: Any, b: Any, d0: Any, d1: Any, gamma: Any, beta: Any) -> list[Any]:
        return [ck.layer_norm(gemms.bias_relu_add(a @ b, d0, d1).astype(a.dtype), gamma, beta, eps=1e-5)]

    a, b, h = gemms.matrices(values, target, ("h_m_n", "StrideH"))
    dtype, (m, n) = h.type.dtype, h.lengths
    ds = [gemms.matrix(f"d{i}_m_n", dtype, m, n, values[f"StrideD{i}"]) for i in (0, 1)]
    problem = fused_problem(normed, [a, b, *ds, dense("gamma_n", dtype, [n]), dense("beta_n", dtype, [n])], [h])
    nbytes = a.nbytes + b.nbytes + dtype.size * (3 * m + 2) * n
    return replace(problem, flop=gemms.flop(values), nbytes=nbytes)
