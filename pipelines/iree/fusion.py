"""Which tensors are computed where they are read.

A formula is a generic that computes each element of its one result on its own. It is fused into its readers
if that repeats little work. The rest are stored, so that the code grows linearly with the function.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterator, Sequence, Set
from typing import NamedTuple

from iree.compiler import ir

from ck_mlir.mlir import Operation, Value
from ck_mlir.pipelines import queries

RESHAPE = "ck.reshape"  # marks a formula that keeps the order of its source's elements

_DEEPEST = 48  # formulas behind one read
_MOST_COPIES = 4
_MOST_TENSORS, _MOST_NUMBERS = 12, 24  # of a kernel's arguments, which leaves IREE's runtime room for its results
_SLOW = ("math.", "arith.divf", "arith.remf")
_FAST = ("math.abs", "math.copysign")
_COPIES = ("iree_linalg_ext.map_store", "hal.tensor.alias")  # each becomes a kernel that reads its first operand


class _Site(NamedTuple):
    """A place where a tensor is read: a kernel, and a label for each coordinate of the position."""

    kernel: Operation
    position: tuple[Hashable, ...]
    repeats: bool  # whether the kernel reads each element many times, as it does in a broadcast


def is_scattering(op: Operation) -> bool:
    """Whether a generic's results have subscripts other than the same distinct loops, so that it works in place."""
    written = queries.maps_of(op)[len(op.inputs) :]
    loops = {frozenset(queries.loops_of(x)) for x in written}
    return len(loops) > 1 or not all(x.is_projected_permutation for x in written)


def choose(operations: Sequence[Operation]) -> set[Value]:
    """The tensors to fuse, given the function's ops in order."""
    plan = _Plan()
    for op in reversed(operations):
        plan.add(op)
    return plan.fused


class _Plan:
    """Takes the ops from last to first, so that it knows every reader of a tensor when it meets its producer."""

    def __init__(self) -> None:
        self.fused: set[Value] = set()
        self._stored: set[Value] = set()
        self._sites: dict[Value, set[_Site]] = collections.defaultdict(set)
        self._depths: collections.Counter[Value] = collections.Counter()
        self._arguments: dict[Operation, set[Value]] = collections.defaultdict(set)  # of each kernel so far

    def add(self, op: Operation) -> None:
        name = op.operation.name
        if name == "linalg.generic" and not any(x in self._sites or x in self._stored for x in op.results):
            return
        self._stored.update(_taken_whole(op))
        if name not in ("linalg.generic", *_COPIES):
            return
        sites, depth, needs = {_Site(op, (), False)}, 0, _needs(op)
        if queries.is_elementwise(op) and self._is_worth_fusing(op, needs):
            self.fused.add(op.result)
            sites, depth = self._sites[op.result], self._depths[op.result] + 1
        for site in sites:
            self._arguments[site.kernel] = self._arguments[site.kernel] - set(op.results) | needs
            for value, read in _reads(op, site):
                self._sites[value].add(read)
                self._depths[value] = max(self._depths[value], depth)

    def _is_worth_fusing(self, op: Operation, needs: Set[Value]) -> bool:
        if op.result in self._stored or self._depths[op.result] >= _DEEPEST:
            return False
        sites = self._sites[op.result]
        if not all(_has_room(self._arguments[x.kernel] - {op.result} | needs) or not needs for x in sites):
            return False
        if len(sites) == 1:
            return not (next(iter(sites)).repeats and any(map(_is_slow, queries.nested(op))))
        is_leaf = not any(queries.producer(x, "linalg.generic") for x in needs)
        return (is_leaf or len(sites) <= _MOST_COPIES) and _is_exact(op)


def _needs(op: Operation) -> set[Value]:
    """The tensors and the run-time numbers that a kernel must be given to compute `op`."""
    inner = list(queries.nested(op))
    own = {x for user in inner for x in user.results}
    own |= {x for user in (op, *inner) for region in user.regions for block in region.blocks for x in block.arguments}
    numbers = {x for user in (op, *inner) for x in user.operands if x not in own and not queries.is_tensor(x)}
    tensors = {x for x, _ in _reads(op, _Site(op, (), False))}
    return tensors | {x for x in numbers if not queries.producer(x, "arith.constant")}


def _has_room(arguments: Set[Value]) -> bool:
    """A tensor of run-time size may bring its sizes and an offset."""
    tensors = [x.type.shape for x in arguments if queries.is_tensor(x)]
    sizes = sum(
        ir.ShapedType.is_dynamic_size(size) for shape in tensors for size in (*shape[1:], min(shape, default=0))
    )
    return len(tensors) <= _MOST_TENSORS and len(arguments) - len(tensors) + sizes <= _MOST_NUMBERS


def _is_slow(op: Operation) -> bool:
    return op.operation.name.startswith(_SLOW) and not op.operation.name.startswith(_FAST)


def _is_exact(op: Operation) -> bool:
    """Whether all copies of it are cheap and give the same bits. One copy of a product may be fused with an add."""
    return not any(_is_slow(x) or x.operation.name in ("arith.mulf", "scf.for") for x in queries.nested(op))


def _taken_whole(op: Operation) -> list[Value]:
    name = op.operation.name
    if name == "linalg.generic":
        return list(op.outputs) if is_scattering(op) else []
    if name in _COPIES:
        return list(op.operands)[1:]
    inside = () if queries.is_host_control(op) else queries.nested(op)
    return [] if name == "tensor.dim" else [x for user in (op, *inside) for x in user.operands]


def _reads(op: Operation, site: _Site) -> Iterator[tuple[Value, _Site]]:
    """The tensors whose elements `op` reads when it is computed at `site`, and where."""

    def at(value: Value, position: Sequence[Hashable] | None, is_broadcast: bool) -> tuple[Value, _Site]:
        labels = [object() for _ in value.type.shape] if position is None else position
        return value, _Site(site.kernel, tuple(labels), site.repeats or is_broadcast)

    if op.operation.name in _COPIES:
        yield at(op.operands[0], None, False)
    else:
        maps = queries.maps_of(op)
        loops: list[Hashable] = [object() for _ in range(maps[0].n_dims)]
        for loop, label in zip(queries.loops_of(maps[-1]), site.position, strict=False):
            loops[loop] = label
        for number, (value, subscripts) in enumerate(zip(op.operands, maps, strict=True)):
            is_input, used = number < len(op.inputs), queries.loops_of(subscripts)
            is_idle = (
                queries.is_unused(queries.body_of(op).arguments[number]) if is_input else queries.overwrites(op, number)
            )
            if queries.is_tensor(value) and not is_idle:
                position = [loops[i] for i in used] if subscripts.is_projected_permutation else None
                yield at(value, position, is_input and len(used) < len(loops))
    for inner in queries.nested(op):
        if inner.operation.name == "tensor.extract":
            yield at(inner.tensor, None, inner.tensor.type.rank == 0 < op.results[0].type.rank)
