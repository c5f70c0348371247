"""CK's contractions, whose M, N, K or batch has several axes."""

from __future__ import annotations

import math
import string
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import ck_mlir as ck
from ck_mlir.cli.parsing.positionals import Values, integer, per_dim
from ck_mlir.cli.problems.gemms import bilinear, scales
from ck_mlir.cli.problems.problem import NamedTensor, Problem, packed
from ck_mlir.targets import Target

SIZES = tuple(per_dim(integer(size, f"the lengths of the {size} axes")) for size in "MNK")
STRIDES = tuple(
    per_dim(integer(f"Strides{name}", f"{name}'s strides along the {axes[0]} axes, then the {axes[1]} axes"), times=2)
    for name, axes in (("A", "MK"), ("B", "NK"), ("D", "MN"), ("E", "MN"))
)
PERMUTE_SIZES = tuple(integer(size, "a length") for size in ("G0", "G1", "M", "N", "K"))


@dataclass(frozen=True)
class ContractionBuilder:
    """Builds a problem from a command line's values. The epilogue takes any D, and then alpha and beta if given."""

    epilogue: Callable[..., Any]
    has_d: bool = True
    counts_d: bool = False  # among the bytes moved; CK's programs differ

    def __call__(self, values: Values, target: Target) -> Problem:
        ndim, types = len(values["M"]), values["dtype"]
        if "compute" in values:
            types = replace(types, compute=(values["compute"],) * 2)
        m, n, k = (string.ascii_lowercase[i * ndim : (i + 1) * ndim] for i in range(3))
        sizes = dict(zip(m + n + k, values["M"] + values["N"] + values["K"], strict=True))

        def tensor(name: str, axes: str, memory: str) -> NamedTensor:
            layout = packed(types.on(target)[0], sizes, axes, memory)
            return NamedTensor(name, replace(layout, strides=values.get(f"Strides{name[0].upper()}", layout.strides)))

        a = tensor("a_ms_ks", m + k, m + k if values["layout"].a_rows else k + m)
        b = tensor("b_ns_ks", n + k, k + n if values["layout"].b_rows else n + k)
        *ds, e = (tensor(name, m + n, m + n) for name in [*["d_ms_ns"] * self.has_d, "e_ms_ns"])
        operands = (*types.operands(a, b, target), *(d.type for d in ds), *scales(values))
        op = ck.Contraction.like(f"{m}{k},{n}{k}->{m}{n}", *operands, epilogue=self.epilogue, out=e.type)
        nbytes = sum(x.nbytes for x in (a, b, e, *ds * self.counts_d))
        return Problem(op, (a, b, *ds, *scales(values)), e, 2 * math.prod(sizes.values()), nbytes)


BILINEAR = ContractionBuilder(bilinear)
SCALE = ContractionBuilder(lambda c, alpha: alpha * c, has_d=False)


def e_permute(values: Values, target: Target) -> Problem:
    """A batched GEMM whose result is stored as [G0, M, G1, N]."""
    sizes = {axis: values[field.name] for axis, field in zip("ghmnk", PERMUTE_SIZES, strict=True)}
    dtype = values["dtype"].on(target)[0]
    a = NamedTensor("a_g0_g1_m_k", packed(dtype, sizes, "ghmk", "ghmk"))
    b = NamedTensor("b_g0_g1_k_n", packed(dtype, sizes, "ghkn", "ghnk"))
    e = NamedTensor("e_g0_g1_m_n", packed(dtype, sizes, "ghmn", "gmhn"))
    op = ck.Gemm.like(a.type, b.type, out=e.type)
    return Problem(op, (a, b), e, 2 * math.prod(sizes.values()), a.nbytes + b.nbytes + e.nbytes)
