"""The operand view: from tile coordinates to runs of elements, by the widest accesses that are provably right."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from iree.compiler.dialects import arith

from ck_mlir import mlir
from ck_mlir.dtypes import f32
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.graph.function import Store
from ck_mlir.pipelines.tiled.graph.loops import nominal_stride
from ck_mlir.pipelines.tiled.graph.nodes import (
    Apply,
    Constant,
    Load,
    Node,
    Position,
    Scalar,
    Test,
    loads,
    rewrite,
    walk,
)
from ck_mlir.pipelines.tiled.lang import small_floats, vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.memory import WIDEST
from ck_mlir.pipelines.tiled.lang.narrow import Bytewise
from ck_mlir.symbolic import ALWAYS, Index, Mask, variable, within

Point = Mapping[str, Index]  # a value for each coordinate
_WIDEST_ATOMIC = 4  # bytes
_MOST_SHARED = 1024  # positions that are worth knowing to share a value


@dataclass(frozen=True, eq=False)
class Straddling(Node):
    """A run that starts `shift` elements into one aligned run, and ends in the next. Those two are its operands."""

    shift: Index

    def _own_variables(self) -> frozenset[str]:
        return self.shift.variables


def run_length(offset: Index | None, mask: Mask, axis: str, limit: int) -> int:
    """The longest aligned run along `axis`, up to `limit`, that is contiguous and passes the mask as a whole."""
    return _run_length(offset, mask, axis, limit, mask.ranges if offset is None else mask.ranges | offset.ranges)


@functools.lru_cache(4096)
def _run_length(offset: Index | None, mask: Mask, axis: str, limit: int, ranges: object) -> int:
    """Every candidate schedule asks again. `ranges` tell equal indices apart whose variables have other bounds."""
    while limit > 1:
        within_run = variable("_element", limit - 1)
        at = {axis: variable("_run") * limit + within_run}
        start = None if offset is None else offset.substitute(at) - within_run
        contiguous = start is None or (start.is_multiple_of(limit) and "_element" not in start.variables)
        if contiguous and "_element" not in mask.substitute(at).variables:
            break
        limit //= 2
    return limit


def access_length(load: Load, axis: str, limit: int = WIDEST) -> int:
    """How many elements along `axis` one load serves."""
    if axis not in load.offset.variables:
        return run_length(None, load.mask, axis, limit)
    return run_length(load.offset, load.mask, axis, min(limit, WIDEST // mlir.dtype_of(load.type).size))


class Reach(NamedTuple):
    positions: int  # consecutive ones that one load serves
    elements: int  # that it reads. Each serves as many of the positions as the others do.


@functools.lru_cache(4096)
def _is_shared(offset: Index, mask: Mask, axis: str, count: int, ranges: object) -> bool:
    at = {axis: variable("_run") * count + variable("_element", count - 1)}
    return "_element" not in offset.substitute(at).variables | mask.substitute(at).variables


def shared_by(node: Node, axis: str, limit: int = _MOST_SHARED) -> int:
    """How many aligned positions along an axis have the same value, as a power of two that divides `limit`."""
    count = limit & -limit
    for leaf in (x for x in walk([node]) if not x.operands and axis in x.variables):
        if not isinstance(leaf, Load):
            return 1
        ranges = leaf.offset.ranges | leaf.mask.ranges
        while count > 1 and not _is_shared(leaf.offset, leaf.mask, axis, count, ranges):
            count //= 2
    return count


def access_of(load: Load, axis: str, limit: int) -> Reach:
    """As `access_length`, but also where positions share an element, such as a block's scale or a word of nibbles."""
    length = access_length(load, axis, limit)
    if axis not in load.offset.variables:
        return Reach(length, 1)
    if length > 1 or not any(atom.function for term in load.offset.terms for atom in term):
        return Reach(length, length)
    shared = shared_by(load, axis, limit)
    if shared == 1:
        return Reach(1, 1)
    by_element = rewrite([load], {axis: variable(axis) * shared}, {})[load]
    assert isinstance(by_element, Load)
    elements = access_length(by_element, axis, limit // shared)
    return Reach(elements * shared, elements)


@functools.lru_cache(256)  # every tile that is ranked asks again
def contiguous_axis(offset: Index, mask: Mask, axes: tuple[str, ...]) -> str:
    """The axis along which lanes should advance: the one with the widest runs, then the shortest stride."""

    def merit(axis: str) -> tuple[int, float]:
        return run_length(offset, mask, axis, WIDEST), -(abs(nominal_stride(offset, axis)) or float("inf"))

    return max(axes, key=merit)


def runs(at: Point, axis: str, count: int, length: int) -> Iterator[Point]:
    for start in range(0, count, length):
        yield {**at, axis: at[axis] + start}


def store_length(store: Store, inside: Mask, axis: str, limit: int) -> int:
    """How many elements along `axis` one store or atomic add serves."""
    widest = max((_WIDEST_ATOMIC if store.atomic else WIDEST) // mlir.dtype_of(store.value.type).size, 1)
    return run_length(store.offset, store.mask & inside, axis, min(widest, limit))


def write_run(kernel: KernelBuilder, store: Store, at: Point, axis: str, inside: Mask, value: Value) -> None:
    """Write consecutive elements along `axis`, by the widest accesses that are right."""
    access, count = kernel.memory.add if store.atomic else kernel.memory.store, vectors.length(value)
    length = store_length(store, inside, axis, count)
    for start, part in zip(runs(at, axis, count, length), vectors.split(value, length), strict=True):
        access(store.tensor, store.offset.substitute(start), (store.mask & inside).substitute(start), part)


class View:
    """Expressions, evaluated for `count` consecutive positions along `axis` at a time.

    `fetch` starts the loads and `finish` uses them, so that other work can go in between.
    """

    def __init__(
        self, kernel: KernelBuilder, roots: Sequence[Node], axis: str, count: int, used: Mask = ALWAYS
    ) -> None:
        """Where `used` fails, the values are thrown away, so a masked load need not give zero."""
        self._kernel, self._roots, self.axis, self.count, self._used = kernel, roots, axis, count, used
        self._accesses = {load: access_of(load, axis, count) for load in loads(*roots)}
        self.lengths = {load: access.positions for load, access in self._accesses.items()}

    def accesses(self, load: Load, at: Point) -> Iterator[tuple[Index, Mask]]:
        for start in runs(at, self.axis, self.count, self.lengths[load]):
            yield load.offset.substitute(start), load.mask.substitute(start)

    def _elements(self, load: Load) -> int:
        return self._accesses[load].elements

    def fetch(self, at: Point) -> list[Value]:
        builder, memory = self._kernel.builder, self._kernel.memory
        accesses = [(load.tensor, *x, self._elements(load)) for load in self.lengths for x in self.accesses(load, at)]
        return [builder.once(access, lambda access=access: memory.load(*access)) for access in accesses]  # type: ignore[misc]

    def finish(self, at: Point, fetched: Sequence[Value], sums: Mapping[Any, Value] | None = None) -> list[Value]:
        words, values = iter(fetched), dict(sums or {})
        for load in self.lengths:
            values[load] = vectors.join([self._unpack(load, mask, next(words)) for _, mask in self.accesses(load, at)])
        for node in walk(self._roots):
            if node not in values:
                values[node] = self.compute(node, at, [values[operand] for operand in node.operands])
        return [values[root] for root in self._roots]

    def _unpack(self, load: Load, mask: Mask, word: Value) -> Value:
        may_be_anything = mask.is_always or set(load.mask.tests) <= set(self._used.tests)
        if not (may_be_anything or self._kernel.memory.fills_with_zeros(load.tensor)):
            word = arith.select(self._kernel.builder.test(mask), word, mlir.constant(0, word.type))
        elements = vectors.bitcast(word, vectors.of(self._elements(load), load.type))
        positions, count = self._accesses[load]
        return vectors.take(elements, [i * count // positions for i in range(positions)])

    def passes(self, mask: Mask, at: Point) -> Value:
        length = run_length(None, mask, self.axis, self.count)
        tests = [self._kernel.builder.test(mask.substitute(x)) for x in runs(at, self.axis, self.count, length)]
        return vectors.pack([test for test in tests for _ in range(length)])

    def compute(self, node: Node, at: Point, operands: list[Value]) -> Value:
        """One run of a node that is not a load, from its operands' runs."""
        builder, result = self._kernel.builder, vectors.of(self.count, node.type)
        if isinstance(node, Constant):
            is_fp8 = result.element_type != node.type
            return mlir.constant(
                small_floats.bits_of(node.value, mlir.dtype_of(node.type)) if is_fp8 else node.value, result
            )
        if isinstance(node, Scalar):
            return vectors.repeat(builder.once(("scalar", node.name)), self.count)
        if isinstance(node, Test):
            return self.passes(node.mask, at)
        if isinstance(node, Position):
            wide = vectors.pack(
                [builder.integer(node.index.substitute(x), 64) for x in runs(at, self.axis, self.count, 1)]
            )
            return wide if wide.type == result else arith.trunci(result, wide)
        if isinstance(node, Straddling):
            return self._shifted(vectors.join(operands), node.shift.substitute(at))
        if isinstance(node, Bytewise):
            return node.emit(self._kernel, operands, list(runs(at, self.axis, self.count, 1)))
        assert isinstance(node, Apply)
        if node.name == "arith.bitcast" and node.type.width == 4:  # an fp4 is held in 16 bits
            return vectors.resized(operands[0], result)
        if node.name in ("arith.extf", "arith.truncf"):
            return self._convert(node, operands[0])
        if node.name == "math.exp2" and node.type.width == 32 and "afn" in str(node.attributes.get("fastmath")):
            return vectors.pack([self._kernel.exp2(vectors.item(operands[0], i)) for i in range(self.count)])
        return self._kernel.apply(node.name, result, operands, node.attributes)

    def _shifted(self, both: Value, shift: Index) -> Value:
        """Registers cannot be indexed at run time, so each bit of `shift` selects between two slices."""
        for step in (1 << bit for bit in reversed(range(self.count.bit_length() - 1))):
            stay, move = (vectors.take(both, range(i, i + self.count + step)) for i in (0, step))
            both = arith.select(self._kernel.builder.test(within(shift // step % 2, 1)), stay, move)
        return vectors.take(both, range(self.count))

    def _convert(self, node: Apply, value: Value) -> Value:
        source, result = mlir.dtype_of(node.operands[0].type), mlir.dtype_of(node.type)
        native = self._kernel.target.fp8
        if source.bits <= 8:
            value, source = self._kernel.decode(value, source), f32
        step = f32 if result.is_fp8 else result
        if step is not source:
            name = "arith.extf" if step.size > source.size else "arith.truncf"
            value = self._kernel.apply(name, vectors.of(self.count, mlir.element(step)), [value], {})
        return small_floats.encode(value, result, result in native) if result.is_fp8 else value
