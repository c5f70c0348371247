"""Which tensors are computed where they are read, and reading their elements that way.

A formula is a generic that computes each element of its one result on its own. It is fused into its
readers if that repeats little work. The rest are stored, so that the code grows linearly with the function.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence, Set
from typing import Any, NamedTuple

from iree.compiler import ir

from ck_mlir import mlir
from ck_mlir.mlir import Operation, Value
from ck_mlir.pipelines.iree import build, scalar
from ck_mlir.pipelines.iree.scalar import Scalar, Size

RESHAPE = "ck.reshape"  # marks a formula that keeps the order of its source's elements

_DEEPEST = 48  # formulas behind one read
_MOST_COPIES = 4
_SLOW = ("math.", "arith.divf", "arith.remf")
_FAST = ("math.abs", "math.copysign")


class _Site(NamedTuple):
    """A place where a tensor is read: a kernel, and a label for each coordinate of the position."""

    kernel: Operation
    position: tuple[Hashable, ...]
    repeats: bool  # whether the kernel reads each element many times, as it does in a broadcast


def is_scattering(op: Operation) -> bool:
    """Whether a generic's results have subscripts other than the same distinct loops, so that it works in place."""
    written = build.maps_of(op)[len(op.inputs) :]
    loops = {frozenset(build.loops_of(x)) for x in written}
    return len(loops) > 1 or not all(x.is_projected_permutation for x in written)


def choose(operations: Sequence[Operation]) -> set[Value]:
    """The tensors to fuse, given the function's ops in order."""
    sites: dict[Value, set[_Site]] = {}
    depths: dict[Value, int] = {}
    fused, stored, is_free = set(), set(), {}
    for op in filter(build.is_elementwise, operations):
        sources = [x for x, _ in _reads(op, None) if build.producer(x, "linalg.generic")]
        is_free[op] = not sources and _is_exact(op)
    for op in reversed(operations):
        if _is_pure(op) and not any(x in sites or x in stored for x in op.results):
            continue
        here = {_Site(op, (), False)}
        depth = 0
        if op in is_free and op.result not in stored and _is_worth_fusing(op, sites[op.result], is_free[op]):
            depth = depths[op.result] + 1
            if depth <= _DEEPEST:
                fused.add(op.result)
                here = sites[op.result]
        for site in here:
            for value, read in _reads(op, site):
                sites.setdefault(value, set()).add(read)
                depths[value] = max(depths.get(value, 0), depth if op.results[0] in fused else 0)
        stored.update(_taken_whole(op))
    return fused


def _is_pure(op: Operation) -> bool:
    return op.operation.name == "linalg.generic"


def _is_worth_fusing(op: Operation, sites: Set[_Site], is_free: bool) -> bool:
    if len(sites) > 1:
        return is_free or (len(sites) <= _MOST_COPIES and _is_exact(op))
    return not (next(iter(sites)).repeats and any(map(_is_slow, build.nested(op))))


def _is_slow(op: Operation) -> bool:
    return op.operation.name.startswith(_SLOW) and not op.operation.name.startswith(_FAST)


def _is_exact(op: Operation) -> bool:
    """Whether all copies of it are cheap and give the same bits. One copy of a product may be fused with an add."""
    return not any(_is_slow(x) or x.operation.name in ("arith.mulf", "scf.for") for x in build.nested(op))


def _taken_whole(op: Operation) -> list[Value]:
    name = op.operation.name
    if name == "linalg.generic":
        return list(op.outputs) if is_scattering(op) else []
    if name in ("iree_linalg_ext.map_store", "hal.tensor.alias"):
        return list(op.operands)[1:]
    inside = () if build.is_host_control(op) else build.nested(op)
    return [] if name == "tensor.dim" else [x for user in (op, *inside) for x in user.operands]


def _reads(op: Operation, site: Any) -> Iterator[tuple[Value, Any]]:
    """The tensors whose elements `op` reads when it is computed at `site`, and where."""
    name, kernel, repeats = op.operation.name, site and site.kernel, site and site.repeats
    if name not in ("linalg.generic", "iree_linalg_ext.map_store", "hal.tensor.alias"):
        return

    def somewhere(value: Value, is_broadcast: bool) -> tuple[Value, _Site]:
        return value, _Site(kernel, tuple(object() for _ in value.type.shape), repeats or is_broadcast)

    rank = op.results[0].type.rank
    if name != "linalg.generic":
        yield somewhere(op.operands[0], False)
    else:
        maps = build.maps_of(op)
        rank = maps[0].n_dims
        loops = [site.position[i] for i in build.inverse(build.loops_of(maps[-1]))] if site and site.position else []
        loops = loops or [object() for _ in range(rank)]
        for number, (value, subscripts) in enumerate(zip(op.operands, maps, strict=True)):
            is_input = number < len(op.inputs)
            if not build.is_tensor(value) or build.overwrites(op, number):
                continue
            if is_input and build.is_unused(build.body_of(op).arguments[number]):
                continue
            is_broadcast = is_input and len(build.loops_of(subscripts)) < rank
            if subscripts.is_projected_permutation:
                yield value, _Site(kernel, tuple(loops[i] for i in build.loops_of(subscripts)), repeats or is_broadcast)
            else:
                yield somewhere(value, is_broadcast)
    for inner in build.nested(op):
        if inner.operation.name == "tensor.extract":
            yield somewhere(inner.tensor, inner.tensor.type.rank == 0 < rank)


class Reader:
    """Builds single elements of tensors at the insertion point. Those that are `fused` are computed there."""

    def __init__(self, fused: Set[Value] = frozenset()) -> None:
        self._fused = fused
        self._known: dict[Hashable, Scalar] = {}

    def read(self, value: Value, position: Sequence[Size]) -> Scalar:
        if not build.is_tensor(value):
            return Scalar(value)
        if 0 in value.type.shape or build.producer(value, "tensor.empty"):
            return Scalar(mlir.constant(0, value.type.element_type))
        if value not in self._fused:
            return build.extract(value, position)
        key = (ir.InsertionPoint.current.block, value, *(x if isinstance(x, int) else x.value for x in position))
        if key not in self._known:
            op = value.owner.opview
            loops = [position[axis] for axis in build.inverse(build.loops_of(build.maps_of(op)[-1]))]
            (self._known[key],) = self.iterate(op, loops)
        return self._known[key]

    def iterate(self, op: Operation, loops: Sequence[Size], olds: Sequence[Scalar] = ()) -> list[Scalar]:
        """One iteration of a generic. `olds` stand for the elements of its outputs, if given."""
        operands = zip(build.body_of(op).arguments, op.operands, build.maps_of(op), strict=True)
        arguments = [
            None if build.is_unused(argument) else self.read(value, scalar.subscripts(subscripts, loops))
            for argument, value, subscripts in list(operands)[: len(op.operands) - len(olds)]
        ]
        return self.inline(op, [*arguments, *olds], loops)

    def inline(self, op: Operation, arguments: Sequence[Scalar | None], loops: Sequence[Size] = ()) -> list[Scalar]:
        """Copy the body of `op`, and return what it yields."""
        copies = {old: new.value for old, new in zip(build.body_of(op).arguments, arguments, strict=True) if new}
        for inner in list(build.body_of(op).operations)[:-1]:
            self._copy(inner, copies, loops)
        return [Scalar(copies.get(result, result)) for result in build.yielded(op)]

    def copy(self, op: Operation) -> list[Scalar]:
        return list(map(Scalar, self._copy(op, {}, ())))

    def _copy(self, op: Operation, copies: dict[Value, Value], loops: Sequence[Size]) -> list[Value]:
        name, operands = op.operation.name, [copies.get(x, x) for x in op.operands]
        if name == "linalg.index":
            results = [scalar.index(loops[op.attributes["dim"].value]).value]
        elif name == "tensor.extract":
            results = [self.read(operands[0], list(map(Scalar, operands[1:]))).value]
        elif name == "tensor.dim" and (axis := build.constant_of(op.index)) is not None:
            results = [scalar.index(build.shape_of(op.source)[int(axis)]).value]
        else:
            attributes, types = {x: op.attributes[x] for x in op.attributes}, [x.type for x in op.results]
            made = ir.Operation.create(name, types, operands, attributes, regions=len(op.regions))
            for old_region, new_region in zip(op.regions, made.regions, strict=True):
                for old in old_region.blocks:
                    new = new_region.blocks.append(*(x.type for x in old.arguments))
                    copies.update(zip(old.arguments, new.arguments, strict=True))
                    with ir.InsertionPoint(new):
                        for inner in old.operations:
                            self._copy(inner, copies, loops)
            results = list(made.results)
        copies.update(zip(op.results, results, strict=True))
        return results
