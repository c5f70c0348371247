"""Runs a function op by op. Inside the body of a linalg op, a scalar stands for all of its iterations at once."""

from __future__ import annotations

import functools
import itertools
from collections import ChainMap
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ck_mlir.errors import OperandError
from ck_mlir.interpreter import bounds, floats, program, reductions, scalars, tensors
from ck_mlir.interpreter.bounds import Bounds
from ck_mlir.interpreter.elements import Array, Leeway, unknown
from ck_mlir.interpreter.program import DYNAMIC, Block, Instruction, Variable
from ck_mlir.interpreter.structured import Generic
from ck_mlir.interpreter.tensors import Operands, number

_IEEE = Leeway()
_MAX_STEPS = 2**20  # of one scf.while


def interpret(text: str, arguments: Sequence[Any], leeway: Leeway = _IEEE) -> list[Bounds]:
    """The bounds of each result of the module's one function.

    It takes an array or a number for each argument of the function. An output's is what it held before, or
    None if that is undefined, as are the masked elements of a masked array. Raises OperandError for an unknown op.
    """
    function = program.read(text)
    if len(arguments) != len(function.arguments):
        raise OperandError(f"the function takes {len(function.arguments)} arguments, not {len(arguments)}.")
    with np.errstate(all="ignore"):
        values = dict(zip(function.arguments, map(_argument, function.arguments, arguments), strict=True))
        last_uses = {x: op for op in (*function.body, function.end) for x in _uses(op)}
        scope = _Scope(values, leeway)
        for op in function.body:
            scope.execute([op])
            for x in {*_uses(op), *op.results}:
                if last_uses.get(x, op) is op:
                    values.pop(x, None)  # whole tensors add up
        return [values[x].broadcast(values[x].shape) for x in function.end.operands]


def _uses(op: Instruction) -> list[Variable]:
    return [*op.operands, *(x for region in op.regions for inner in region.walk() for x in inner.operands)]


def _argument(variable: Variable, value: Any) -> Bounds:
    declared = variable.shape or ()
    if value is None and DYNAMIC not in declared:
        return Bounds.unwritten(declared, variable.element)
    shape = np.shape(value)
    if len(shape) != len(declared) or any(x not in (DYNAMIC, n) for x, n in zip(declared, shape, strict=True)):
        raise OperandError(f"an argument has the shape {list(shape)}, which does not fit its type in the function.")
    if np.ma.isMaskedArray(value):
        return Bounds.of(value.data, variable.element).undefined_where(np.ma.getmask(value))
    return Bounds.of(value, variable.element)


@dataclass(frozen=True)
class _Scope:
    values: MutableMapping[Variable, Bounds]
    leeway: Leeway
    position: Sequence[Array] = ()  # of each loop of the linalg op around it

    def execute(self, ops: Sequence[Instruction]) -> None:
        for op in ops:
            results = self._results(op, [self.values[x] for x in op.operands])
            self.values.update(zip(op.results, results, strict=True))

    def enter(self, block: Block, arguments: Operands) -> _Scope:
        inner = replace(self, values=ChainMap(dict(zip(block.arguments, arguments, strict=True)), self.values))
        inner.execute(block.body)
        return inner

    def call(self, block: Block, arguments: Operands = ()) -> list[Bounds]:
        values = self.enter(block, arguments).values
        return [values[x] for x in block.end.operands]

    def _results(self, op: Instruction, operands: Operands) -> Sequence[Bounds]:
        if op.name.startswith(("arith.", "math.")):
            return scalars.evaluate(op, operands, self.leeway)
        if op.name in tensors.OPS:
            return [tensors.OPS[op.name](op, operands)]
        if op.name in _OPS:
            return _OPS[op.name](self, op, operands)
        raise unknown(op.name)


def _generic(scope: _Scope, op: Instruction, operands: Operands) -> list[Bounds]:
    def run(body: Sequence[Instruction], arguments: dict[Variable, Bounds], position: Sequence[Array]) -> Any:
        inner = _Scope(ChainMap(arguments, scope.values), scope.leeway, position)
        inner.execute(body)
        return inner.values

    return Generic(op, operands, run, scope.leeway).results()


def _softmax(scope: _Scope, op: Instruction, operands: Operands) -> list[Bounds]:
    x, axis, kind = operands[0], op.attributes["dimension"], op.operands[0].element
    if 0 in x.shape:
        return [x]

    def along(combiner: str, start: float, terms: Bounds) -> Bounds:
        first = Bounds.of(start, kind).broadcast([*x.shape[:axis], 1, *x.shape[axis + 1 :]])
        return reductions.reduce(combiner, first, terms, [axis], kind, scope.leeway)

    def apply(name: str, *operands: Bounds) -> Bounds:
        return floats.apply(name, operands, kind, scope.leeway)

    weights = apply("math.exp", apply("arith.subf", x, along("arith.maximumf", -np.inf, x)))
    result = apply("arith.divf", weights, along("arith.addf", 0, weights))
    return [result.undefined_where(np.broadcast_to(x.undefined, x.shape).any(axis, keepdims=True))]


def _tabulate(scope: _Scope, block: Block, shape: Sequence[int]) -> list[Bounds]:
    position = [Bounds.exactly(x) for x in np.ix_(*map(np.arange, shape))]
    return [x.broadcast(shape) for x in scope.call(block, position)]


def _pad(scope: _Scope, op: Instruction, operands: Operands) -> list[Bounds]:
    source, dynamic = operands[0], iter(operands[1:])
    low, high = (tensors.mixed(op.attributes[name], dynamic) for name in ("static_low", "static_high"))
    if min((*low, *high), default=0) < 0:
        raise unknown("negative padding")
    (padding,) = _tabulate(scope, op.regions[0], list(map(sum, zip(low, source.shape, high, strict=True))))
    inside = tuple(slice(start, start + size) for start, size in zip(low, source.shape, strict=True))
    return [tensors.stored(padding, inside, source)]


def _map_store(scope: _Scope, op: Instruction, operands: Operands) -> list[Bounds]:
    source, destination = operands
    *position, inside = _tabulate(scope, op.regions[0], source.shape)
    chosen = inside.low != 0
    index = tuple(x.low[chosen] for x in position)
    if any(np.any((x < 0) | (x >= size)) for x, size in zip(index, destination.shape, strict=True)):
        raise OperandError(f"a map_store leaves its tensor of {list(destination.shape)}.")
    return [tensors.stored(destination, index, source[chosen])]


def _affine(pick: Callable[[Array, Array], Array]) -> Callable[[_Scope, Instruction, Operands], list[Bounds]]:
    def evaluate(_: _Scope, op: Instruction, operands: Operands) -> list[Bounds]:
        value = functools.reduce(pick, (x.at([y.low for y in operands]) for x in op.attributes["map"]))
        unsure = functools.reduce(np.logical_or, (x.is_open | x.undefined for x in operands), np.False_)
        return [Bounds.exactly(np.asarray(value)).undefined_where(unsure)]

    return evaluate


def _if(scope: _Scope, op: Instruction, operands: Operands) -> list[Bounds]:
    (condition,) = operands
    if not op.results:
        return []
    if condition.shape == () and not (condition.is_open or condition.undefined):
        return scope.call(op.regions[0 if condition.low else 1])
    return [bounds.select(condition, *pair) for pair in zip(*map(scope.call, op.regions), strict=True)]


def _index_switch(scope: _Scope, op: Instruction, operands: Operands) -> list[Bounds]:
    cases, chosen = op.attributes["cases"], number(operands[0])
    return scope.call(op.regions[cases.index(chosen) + 1 if chosen in cases else 0])


def _for(scope: _Scope, op: Instruction, operands: Operands) -> Sequence[Bounds]:
    """Inside a linalg op, each element may have a count of its own."""
    (start, stop, step), carried = operands[:3], operands[3:]
    if any(np.any(x.is_open | x.undefined) for x in (start, stop, step)) or np.any(step.low <= 0):
        raise unknown("a loop whose bounds are undefined or depend on rounding")
    counter = start.low
    while np.any(goes_on := counter < stop.low):
        new = scope.call(op.regions[0], [Bounds.exactly(np.asarray(counter)), *carried])
        carried = new if np.all(goes_on) else [bounds.where(goes_on, *pair) for pair in zip(new, carried, strict=True)]
        counter = counter + step.low
    return carried


def _while(scope: _Scope, op: Instruction, operands: Operands) -> Sequence[Bounds]:
    for _ in range(_MAX_STEPS):
        condition, *passed = scope.call(op.regions[0], operands)
        if not number(condition):
            return passed
        operands = scope.call(op.regions[1], passed)
    raise unknown(f"a loop of more than {_MAX_STEPS} steps")


def _forall(scope: _Scope, op: Instruction, operands: Operands) -> Sequence[Bounds]:
    dynamic, block = iter(operands), op.regions[0]
    limits = [tensors.mixed(op.attributes[f"static{name}"], dynamic) for name in ("LowerBound", "UpperBound", "Step")]
    initial = list(dynamic)
    shared = dict(zip(block.arguments[len(limits[0]) :], initial, strict=True))
    for position in itertools.product(*map(range, *limits)):
        values = scope.enter(block, [*(Bounds.exactly(np.int64(x)) for x in position), *initial]).values
        for region in block.end.regions:
            for insert in (*region.body, region.end):
                source, destination, *rest = insert.operands
                arguments = [values[source], shared[destination], *(values[x] for x in rest)]
                shared[destination] = tensors.insert_slice(insert, arguments)
    return list(shared.values())


_OPS: dict[str, Callable[[_Scope, Instruction, Operands], Sequence[Bounds]]] = {
    "linalg.generic": _generic,
    "linalg.index": lambda scope, op, _: [Bounds.exactly(scope.position[op.attributes["dim"]])],
    "linalg.softmax": _softmax,
    "tensor.generate": lambda scope, op, sizes: _tabulate(scope, op.regions[0], tensors.result_shape(op, sizes)),
    "tensor.pad": _pad,
    "iree_linalg_ext.map_store": _map_store,
    "affine.apply": _affine(np.add),
    "affine.min": _affine(np.minimum),
    "affine.max": _affine(np.maximum),
    "scf.if": _if,
    "scf.index_switch": _index_switch,
    "scf.for": _for,
    "scf.while": _while,
    "scf.forall": _forall,
    "scf.execute_region": lambda scope, op, _: scope.call(op.regions[0]),
}
