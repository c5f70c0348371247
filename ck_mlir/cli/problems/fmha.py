"""The problems of ck_tile's attention, from the values that `fmha_flags` has settled."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import ck_mlir as ck
from ck_mlir.cli.parsing.options import UsageError
from ck_mlir.cli.parsing.positionals import Values
from ck_mlir.cli.problems.problem import Draw, NamedTensor, Problem, dense, packed
from ck_mlir.cli.problems.tile_rows import PRECISIONS
from ck_mlir.dtypes import f32, i32
from ck_mlir.ops.attention_base import AttentionOp
from ck_mlir.signature import TensorType
from ck_mlir.targets import Target

_LARGEST_TABLE = 2**26


class _Batch:
    """The tensors of sequences that are all as long. The subclasses lay them out for our other two calls."""

    FORWARD: Any = ck.Attention
    BACKWARD: Any = ck.AttentionBackward
    QUERY_AXES = KEY_AXES = "bhsd"  # as the call takes them; CK's flags say in which order they are stored

    def __init__(self, values: Values) -> None:
        self.values, self.dtype = values, PRECISIONS[values["prec"]]
        self.queries = {"b": values["b"], "s": values["queries"][0], "h": values["h"]}
        self.keys = {"b": values["b"], "s": values["keys"][0], "h": values["h_k"]}
        self.tables: dict[str, np.ndarray] = {}  # the integers that say where each sequence is

    def per_query(self, name: str, size: str, order: str) -> NamedTensor:
        """`size` and `order` are the names of flags."""
        return self._tensor(name, self.queries, self.QUERY_AXES, size, "bhsd" if self.values[order] else "bshd")

    def per_key(self, name: str, size: str, is_transposed: bool = False) -> NamedTensor:
        memory = ("bhds", "bdhs") if is_transposed else ("bhsd", "bshd")
        return self._tensor(name, self.keys, self.KEY_AXES, size, memory[not self.values["iperm"]])

    def _tensor(self, name: str, sizes: Values, axes: str, size: str, memory: str) -> NamedTensor:
        memory = "".join(axis for axis in memory if axis in axes)
        return NamedTensor(name, packed(self.dtype, sizes | {"d": self.values[size]}, axes, memory))

    def operands(self) -> list[NamedTensor]:
        v = self.per_key("v", "d_v", self.values.get("vlayout") == "c")
        return [self.per_query("q", "d", "iperm"), self.per_key("k", "d"), v]

    def results(self) -> list[NamedTensor]:
        lse = dense("lse", f32, [self.queries[axis] for axis in "bhs" if axis in self.QUERY_AXES])
        return [self.per_query("o", "d_v", "operm"), lse]

    def others(self) -> dict[str, Any]:
        """The arguments after the operands, by the call's names for them and in the kernel's order."""
        values, bias = self.values, self.values["bias"]
        found: dict[str, Any] = {name: dense(name, i32, x.shape) for name, x in self.tables.items()}
        if bias.kind == "e":
            found["bias"] = self._bias(bias.rank)
        if values["has_scale"]:
            found["scale"] = values["scale"]
        if bias.kind == "alibi":
            found["alibi_slopes"] = dense("alibi_slopes", f32, (values["b"], values["h"])[1 - bias.rank :])
        return found

    def _bias(self, rank: int) -> NamedTensor:
        if self.tables:
            raise UsageError(
                "-bias=e needs sequences of one length and no cache, since only ck.attention adds a bias to each "
                "score. Use -mode=0 without a cache, or -bias=a."
            )
        sizes = {"b": self.queries["b"] if rank > 1 else 1, "h": self.queries["h"] if rank else 1}
        sizes |= {"s": self.queries["s"], "n": self.keys["s"]}
        return NamedTensor("bias", packed(self.dtype, sizes, "bhsn", "bhsn" if self.values["iperm"] else "bshn"))

    def problem(self, kind: Any, inputs: Sequence[NamedTensor], outputs: Sequence[NamedTensor]) -> Problem:
        values, others, mask = self.values, self.others(), self.values["mask"]
        window = tuple(max(side, -1) for side in (mask.left, mask.right))
        options = {name: getattr(x, "type", x) for name, x in others.items()}
        options |= {"window": window, "softcap": values.get("logits_soft_cap"), "out": tuple(x.type for x in outputs)}
        options |= {"return_lse": len(outputs) > 1} if kind is self.FORWARD else {}
        op: AttentionOp = kind.like(*(x.type for x in inputs), **options)
        out = tuple(outputs) if len(outputs) > 1 else outputs[0]
        problem = Problem(op._aligned(from_end=mask.corner != "t"), (*inputs, *others.values()), out, 0, 0)
        return replace(problem, drawn={x.name: self._draw(x) for x in problem.tensors})

    def _draw(self, tensor: NamedTensor) -> Draw:
        fixed = self.tables | {"alibi_slopes": alibi_slopes(self.values["h"])}
        if tensor.name in fixed:
            return lambda count, _: np.resize(fixed[tensor.name], count)
        return lambda count, _: self.values["data"](count, self.values["random"])


class _Group(_Batch):
    """Sequences that follow each other."""

    FORWARD: Any = ck.VarlenAttention
    BACKWARD = ck.VarlenAttentionBackward
    QUERY_AXES = KEY_AXES = "shd"

    def __init__(self, values: Values) -> None:
        super().__init__(values)
        self.queries["s"], self.keys["s"] = sum(values["queries"]), sum(values["keys"])
        self.tables = {"cu_seqlens_q": _starts(values["queries"]), "cu_seqlens_k": _starts(values["keys"])}


class _PaddedGroup(_Group):
    """With unused room after each sequence's keys. They are a cache whose pages divide every sequence's room."""

    FORWARD, KEY_AXES = ck.PagedAttention, "bshd"

    def __init__(self, values: Values) -> None:
        super().__init__(values)
        self._page, starts = math.gcd(*values["room"]) or 1, _starts(values["room"])
        self.keys["s"] = int(starts[-1])
        width = _table_width(values, max(values["room"]), self._page)
        table = starts[:-1, None] // self._page + np.arange(width)
        lengths, queries = np.array(values["keys"]), self.tables["cu_seqlens_q"]
        self.tables = {"block_table": table, "kv_lengths": lengths, "cu_seqlens_q": queries}

    def _tensor(self, name: str, sizes: Values, axes: str, size: str, memory: str) -> NamedTensor:
        tokens = super()._tensor(name, sizes, "shd", size, memory)
        if "b" not in axes:
            return tokens
        (count, *rest), strides = tokens.lengths, tokens.strides
        shape = (count // self._page, self._page, *rest)
        return NamedTensor(name, TensorType(self.dtype, shape, (self._page * strides[0], *strides)))


class _Cache(_Batch):
    """Keys in shuffled pages. With -cache_batch_idx, each sequence has one page."""

    FORWARD = ck.PagedAttention
    QUERY_AXES = KEY_AXES = "bshd"

    def __init__(self, values: Values) -> None:
        super().__init__(values)
        longest = max(self.keys["s"], 1)
        page = values["page_block_size"] or longest
        self.keys |= {"b": values["b"] * _table_width(values, longest, page), "s": page}
        table = values["random"].permutation(self.keys["b"]).reshape(values["b"], -1)
        self.tables = {"block_table": table, "kv_lengths": np.array(values["keys"])}


def forward(values: Values, target: Target) -> Problem:
    tensors = _tensors(values)
    problem = tensors.problem(tensors.FORWARD, tensors.operands(), tensors.results()[: 1 + values["lse"]])
    return _counted(problem, values, products=(1, 1), copies=1)


def backward(values: Values, target: Target) -> Problem:
    tensors = _tensors(values)
    operands, results = tensors.operands(), tensors.results()
    gradients = [replace(x, name=f"d{x.name}") for x in (results[0], *operands)]
    problem = tensors.problem(tensors.BACKWARD, [gradients[0], *operands, *results], gradients[1:])
    problem = _counted(problem, values, products=(3, 2), copies=2)
    statistics = values["h"] * sum(values["queries"]) * f32.size
    return replace(
        problem, nbytes=problem.nbytes + statistics, first=tensors.problem(tensors.FORWARD, operands, results)
    )


def _tensors(values: Values) -> _Batch:
    if values.get("page_block_size") or values.get("cache_batch_idx"):
        return _Cache(values)
    if values["room"]:
        return _PaddedGroup(values)
    # A group of one sequence is stored as a batch of one is, and only that takes a bias.
    is_lone = values["b"] == 1 and values["bias"].kind == "e"
    return _Group(values) if values["mode"] == "group" and not is_lone else _Batch(values)


def _counted(problem: Problem, values: Values, products: tuple[int, int], copies: int) -> Problem:
    """CK counts every score, masked or not, and the keys once for each head of the queries.

    `products` are those over the head size of the keys and of the values.
    """
    scores = sum(m * n for m, n in zip(values["queries"], values["keys"], strict=True))
    flop = 2 * values["h"] * scores * (products[0] * values["d"] + products[1] * values["d_v"])
    elements = values["h"] * (sum(values["queries"]) + sum(values["keys"])) * (values["d"] + values["d_v"])
    return replace(problem, flop=flop, nbytes=copies * elements * PRECISIONS[values["prec"]].size)


def _table_width(values: Values, keys: int, page: int) -> int:
    width = -(-keys // page)
    if (entries := values["b"] * width) > _LARGEST_TABLE:
        raise UsageError(
            f"pages of {page} need a table of {entries} entries; the limit is {_LARGEST_TABLE}. "
            "Use a larger -page_block_size, or an -s_kpad whose values share a larger factor."
        )
    return width


def _starts(lengths: Sequence[int]) -> np.ndarray:
    return np.cumsum([0, *lengths])


def alibi_slopes(heads: int) -> np.ndarray:
    """ALiBi's geometric series for a power of two, and then every other slope of the series for twice that."""
    power = 1 << heads.bit_length() - 1
    exponents = np.concatenate([np.arange(1, power + 1), np.arange(heads - power) + 0.5])
    return np.exp2(-8 * exponents / power)
