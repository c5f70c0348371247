"""Attention's tensors as [sequence, head, position, ...], wherever their elements lie.

Sequences of different lengths are padded to the longest that could be. `tiled` never computes the padding.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from iree.compiler.dialects import arith, linalg, tensor

from ck_mlir import mlir
from ck_mlir.dialects import tensors
from ck_mlir.dialects.positions import Place, Size, all_of, clamped, is_below, looked_up, number, plus, stored
from ck_mlir.dialects.tensors import Indexed, Subscript
from ck_mlir.dtypes import DType, f32
from ck_mlir.mlir import Value
from ck_mlir.ops.attention import DenseAttention
from ck_mlir.ops.attention_base import AttentionOp
from ck_mlir.ops.paged_attention import PagedAttention

At = Callable[[str], Value]  # inside a generic, the position along a loop


class Sequences:
    """The loops are `batch` for a head of the keys, then g for the queries' heads in its group, if there are several.

    The queries run along m and the keys along n. Each has k features, and a value has o.
    """

    batch: list[str]

    def __init__(self, op: AttentionOp, arguments: Mapping[str, Value]) -> None:
        self.op, self.arguments = op, arguments
        self.sizes: dict[str, Size] = {"g": op._group, "k": int(op._q.shape[-1]), "o": int(op._v.shape[-1])}

    @property
    def heads(self) -> list[str]:
        return [*self.batch, *"g" * (self.op._group > 1)]

    @property
    def _head(self) -> Subscript:
        return {self.batch[-1]: self.op._group, "g": 1} if self.op._group > 1 else self.batch[-1]

    @property
    def _leading(self) -> list[Subscript]:
        """What indexes a query's sequence and head."""
        return [*self.batch[:-1], self._head] if self.batch else []

    def blank(self, loops: Sequence[str], dtype: DType = f32) -> Indexed:
        return Indexed(tensors.empty([self.sizes[loop] for loop in loops], dtype), loops)

    def compute(self, inputs: Sequence[Indexed], into: Indexed, body: Callable[..., Value]) -> Indexed:
        """`body` is given an `At`, and then an element of each input."""

        def at(loop: str) -> Value:
            return linalg.IndexOp(list(into.subscripts).index(loop)).result

        return Indexed(tensors.generic(inputs, into, lambda *x: body(at, *x[:-1])), into.subscripts)

    def per_query(self, value: Value, feature: str = "") -> Indexed:
        """A tensor that is laid out as q is or, with no feature, as lse is."""
        raise NotImplementedError

    def per_key(self, value: Value, feature: str = "") -> Indexed:
        raise NotImplementedError

    def per_head(self, value: Value) -> Indexed:
        """Of [heads] or [sequences, heads]."""
        return Indexed(value, self._leading[len(self._leading) - value.type.rank :])

    def counts(self, at: At) -> tuple[Value, Value]:
        """The sequence's queries and keys."""
        return number(self.sizes["m"]), number(self.sizes["n"])

    def exists(self, at: At, *loops: str) -> list[Value]:
        """Tests that the positions along those of m and n lie within their sequence."""
        return []

    def result(self, name: str, loops: Sequence[str], inputs: Sequence[Indexed], body: Callable[..., Value]) -> Value:
        """The output of that name, from its elements over these loops."""
        raise NotImplementedError

    def shift(self, at: At) -> Value | None:
        """From a query's number to its position among the keys."""
        return arith.subi(*reversed(self.counts(at))) if self.op._from_end else None


class Dense(Sequences):
    def __init__(self, op: AttentionOp, arguments: Mapping[str, Value]) -> None:
        super().__init__(op, arguments)
        self.batch = [f"b{axis}" for axis in range(len(op._q.shape) - 2)]
        self.sizes |= zip([*self.batch, "n"], tensors.sizes(arguments["k"]), strict=False)
        self.sizes["m"] = tensors.sizes(arguments["q"])[-2]

    def per_query(self, value: Value, feature: str = "") -> Indexed:
        return Indexed(value, [*self._leading, "m", *feature])

    def per_key(self, value: Value, feature: str = "") -> Indexed:
        return Indexed(value, [*self.batch, "n", *feature])

    def per_score(self, value: Value, shape: Sequence[int | str]) -> Indexed:
        """A tensor of this shape, which broadcasts to the scores."""
        full = (*self.op._q.shape[:-1], self.op._k.shape[-2])
        axes = list(zip(full, [*self._leading, "m", "n"], strict=True))[len(full) - len(shape) :]
        return Indexed(value, [loop if size == whole else "" for size, (whole, loop) in zip(shape, axes, strict=True)])

    def result(self, name: str, loops: Sequence[str], inputs: Sequence[Indexed], body: Callable[..., Value]) -> Value:
        out = self.arguments[name]
        if "g" not in loops:
            return self.compute(inputs, Indexed(out, loops), body).value
        split, axis = self.compute(inputs, self.blank(loops, mlir.dtype_of(out.type)), body).value, len(self.batch) - 1
        return tensor.collapse_shape(out.type, split, tensors.pair_at(axis, len(loops)))


class Packed(Sequences):
    """Tensors of [tokens, heads, size], or queries of [batch, M, heads, size].

    After the sequences that the offsets list come two more: one has the queries that are left over, and no keys, and
    the other has the keys that are left over. So every element of every result is written.
    """

    def __init__(self, op: AttentionOp, arguments: Mapping[str, Value]) -> None:
        super().__init__(op, arguments)
        self.batch, self._is_packed = ["b", "h"], "cu_seqlens_q" in arguments
        *batch, queries, _, _ = tensors.sizes(arguments["q"])
        self.sizes |= {"h": op._heads[1], "m": queries, "n": tensors.sizes(arguments[op._NAMES[0]])[0]}
        if self._is_packed:
            (offsets,), more = tensors.sizes(arguments["cu_seqlens_q"]), int("dk" in arguments)
            self._offsets, batch = offsets, [plus(offsets, more)]
        (self.sizes["b"],) = batch

    def _start(self, loop: str, sequence: Value) -> Value:
        """Of that sequence's queries (m) or keys (n), clamped to the tokens that there are."""
        tokens, last = number(self.sizes[loop]), plus(number(self._offsets), -1)
        listed = looked_up(
            self.arguments["cu_seqlens_q" if loop == "m" else "cu_seqlens_k"], arith.minsi(sequence, last)
        )
        is_leftover = clamped(arith.subi(sequence, plus(last, loop == "n")), number(1))
        return arith.maxsi(clamped(listed, tokens), arith.muli(is_leftover, tokens))

    def _count(self, loop: str, at: At) -> Value:
        if not self._is_packed:
            return number(self.sizes[loop])
        return arith.maxsi(arith.subi(self._start(loop, plus(at("b"), 1)), self._start(loop, at("b"))), number(0))

    def counts(self, at: At) -> tuple[Value, Value]:
        return self._count("m", at), self._count("n", at)

    def exists(self, at: At, *loops: str) -> list[Value]:
        return [is_below(at(loop), self._count(loop, at)) for loop in loops if loop == "n" or self._is_packed]

    def _query_head(self, at: At) -> Value:
        return arith.addi(arith.muli(at("h"), number(self.op._group)), at("g")) if self.op._group > 1 else at("h")

    def _query_place(self, at: At, feature: str) -> list[Value]:
        token = arith.addi(self._start("m", at("b")), at("m")) if self._is_packed else at("m")
        place = [token, self._query_head(at), at(feature)] if feature else [self._query_head(at), token]
        return place if self._is_packed else [at("b"), *place]

    def _key_place(self, at: At) -> Place:
        """Where a key lies, and the tests that it does."""
        return [arith.addi(self._start("n", at("b")), at("n")), at("h")], self.exists(at, "n")

    def _gathered(self, value: Value, loops: Sequence[str], find: Callable[[At], Place]) -> Indexed:
        return self.compute([], self.blank(loops, mlir.dtype_of(value.type)), lambda at: _guarded(value, *find(at)))

    def per_query(self, value: Value, feature: str = "") -> Indexed:
        loops = [*self.heads, "m", *feature]
        return self._gathered(value, loops, lambda at: (self._query_place(at, feature), self.exists(at, "m")))

    def per_key(self, value: Value, feature: str = "") -> Indexed:
        def find(at: At) -> Place:
            place, tests = self._key_place(at)
            return [*place, *map(at, feature)], tests

        return self._gathered(value, [*self.batch, "n", *feature], find)

    def per_head(self, value: Value) -> Indexed:
        if value.type.rank == 1 or not self._is_packed:
            return super().per_head(value)
        rows = tensors.sizes(value)[0]
        return self._gathered(
            value, self.heads, lambda at: ([at("b"), self._query_head(at)], [is_below(at("b"), rows)])
        )

    def result(self, name: str, loops: Sequence[str], inputs: Sequence[Indexed], body: Callable[..., Value]) -> Value:
        out, along = self.arguments[name], "m" if "m" in loops else "n"
        padded = self.compute(inputs, self.blank(loops, mlir.dtype_of(out.type)), body).value
        feature = loops[-1] if loops[-1] != along else ""

        def place(*position: Value) -> Place:
            at = dict(zip(loops, position, strict=True)).__getitem__
            own = self._query_place(at, feature) if along == "m" else [*self._key_place(at)[0], at(feature)]
            return own, self.exists(at, along)

        return stored(padded, out, place)


class Paged(Packed):
    def __init__(self, op: AttentionOp, arguments: Mapping[str, Value]) -> None:
        super().__init__(op, arguments)
        self._pages, self._page = map(int, op._k.shape[:2])
        self._rows, width = tensors.sizes(arguments["block_table"])
        self.sizes["n"] = width * self._page if isinstance(width, int) else arith.muli(width, number(self._page))

    def _row(self, at: At) -> Value:
        """Of the table and the lengths. The sequence of leftover queries has none, and borrows the last."""
        return clamped(at("b"), arith.maxsi(plus(number(self._rows), -1), number(0))) if self._is_packed else at("b")

    def _count(self, loop: str, at: At) -> Value:
        if loop == "m":
            return super()._count(loop, at)
        most = number(self.sizes["n"])
        if self._is_packed:
            most = arith.muli(clamped(arith.subi(number(self._rows), at("b")), number(1)), most)
        return clamped(looked_up(self.arguments["kv_lengths"], self._row(at)), most)

    def _key_place(self, at: At) -> Place:
        page = looked_up(self.arguments["block_table"], self._row(at), arith.divui(at("n"), number(self._page)))
        place = [page, arith.remui(at("n"), number(self._page)), at("h")]
        return place, [*self.exists(at, "n"), is_below(page, self._pages)]


def _guarded(value: Value, place: Sequence[Value], tests: Sequence[Value]) -> Value:
    """The element there, or zero where a test fails. Nothing outside the tensor is read."""
    if not tests:
        return tensor.extract(value, list(place))
    holds = all_of(tests)
    element = tensor.extract(value, [arith.select(holds, x, number(0)) for x in place])
    return arith.select(holds, element, mlir.constant(0, element.type))


def sequences_of(op: AttentionOp, arguments: Sequence[Value]) -> Sequences:
    kind = Dense if isinstance(op, DenseAttention) else Paged if isinstance(op, PagedAttention) else Packed
    return kind(op, {p.name: value for p, value in zip(op._signature, arguments, strict=True)})
