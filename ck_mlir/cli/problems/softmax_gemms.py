"""Attention as CK states it outside ck_tile: two products with a softmax between them."""

from __future__ import annotations

import math

import ck_mlir as ck
from ck_mlir.cli.parsing.positionals import Values, integer, real
from ck_mlir.cli.problems import chains
from ck_mlir.cli.problems.problem import NamedTensor, Problem, packed
from ck_mlir.signature import TensorType
from ck_mlir.targets import Target

SIZES = (
    integer("M", "queries"),
    integer("N", "keys"),
    integer("K", "the head size of the queries and keys"),
    integer("O", "the head size of the values"),
    integer("G0", "the batch"),
    integer("G1", "heads"),
)
ALPHA = real("alpha", "scales the scores, but not the bias")
PERMUTES = tuple(
    integer(f"{x}_permute", "1 for [G0, rows, G1, columns] in memory; 0 for [G0, G1, rows, columns]", most=1)
    for x in ("input", "output")
)


def attention(values: Values, target: Target) -> Problem:
    """Beyond the arguments, `values` may have `has_bias`, `causal` and `KV_head`."""
    sizes = {axis: values[field.name] for axis, field in zip("mnkogh", SIZES, strict=True)}
    dtype, shared = values["dtype"].on(target)[0], values.get("KV_head", sizes["h"])

    def tensor(name: str, axes: str, heads: int = sizes["h"], side: str = "input") -> NamedTensor:
        memory = f"g{axes[0]}h{axes[1]}" if values[f"{side}_permute"] else f"gh{axes}"
        layout = packed(dtype, sizes | {"h": heads}, f"gh{axes}", memory)
        return NamedTensor(name, layout, (0, 1, 3, 2) if name.startswith("b1") else None)

    inputs = [tensor("a_gs_ms_ks", "mk"), tensor("b0_gs_ns_ks", "nk", shared), tensor("b1_gs_os_ns", "no", shared)]
    inputs += [tensor("d0_gs_ms_ns", "mn")] * values.get("has_bias", False)
    c, alpha = tensor("c_gs_ms_os", "mo", side="output"), values["alpha"]
    q, k, v, *bias = (x.type for x in inputs)
    op = ck.Attention.like(q, k, v, bias[0] if bias else None, alpha, values.get("causal", False), out=c.type)
    flop = 2 * math.prod(sizes[axis] for axis in "ghmn") * (sizes["k"] + sizes["o"])
    return Problem(op, (*inputs, alpha), c, flop, sum(x.nbytes for x in (*inputs, c)))


def of_sequences(values: Values, target: Target) -> Problem:
    """By the arguments of CK's self-attention and cross-attention."""
    rows = [values.get(f"{x}_sequence_length", values.get("sequence_length")) for x in ("q", "kv")]
    sizes = *rows, values["head_dim"], values["head_dim"], values["batch_size"], values["head_num"]
    return attention(values | {field.name: size for field, size in zip(SIZES, sizes, strict=True)}, target)


def batched(values: Values, target: Target) -> Problem:
    """The tensors are those of two chained products."""
    a, b0, b1, c = chains.GEMM_GEMM.batches(values, target).values()
    (count, k, n), (between, along_k, along_n) = b0.lengths, b0.strides
    keys = NamedTensor(b0.name, TensorType(b0.type.dtype, (count, n, k), (between, along_n, along_k)), (0, 2, 1))
    op = ck.Attention.like(a.type, keys.type, b1.type, None, values["alpha"], out=c.type)
    flop = 2 * count * values["M"] * n * (k + values["O"])
    return Problem(op, (a, keys, b1, values["alpha"]), c, flop, sum(x.nbytes for x in (a, b0, b1, c)))
