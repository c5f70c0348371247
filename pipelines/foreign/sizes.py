"""Names and packed strides for the `?` sizes that have none.

Each starts as an unknown of its own. The ops give equations, such as that A's columns are B's rows. Their solution is
written on the function as `ck.shape`, `ck.strides` and `ck.promises`, so that each call is checked against it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import tensor

from ck_mlir import declarations, mlir
from ck_mlir.errors import CompileError
from ck_mlir.mlir import Operation, Value
from ck_mlir.pipelines import queries
from ck_mlir.pipelines.foreign.requirements import Requirements
from ck_mlir.pipelines.foreign.solving import Solution, as_rule
from ck_mlir.pipelines.iree import contraction
from ck_mlir.pipelines.tiled.graph.function import Unsupported
from ck_mlir.signature import Extent, SizePromise
from ck_mlir.symbolic import Index, index, variable

_LONGEST = 2**30  # of a size that is computed with, so that the arithmetic fits in 32 bits
_BY_HAND = 'Name the sizes, as in {ck.shape = ["m", 64]}, and give each result an argument with a ck.role.'
_LOOP_NAMES = {"b": "batch", "m": "m", "n": "n", "k": "k"}


class _Tensor(NamedTuple):
    """An argument or a result that has run-time sizes."""

    name: str
    value: Value
    notes: dict[str, Any]  # its attributes
    is_argument: bool


def name_all(function: Operation) -> list[str]:
    """Returns what a user should know."""
    arguments, results = list(queries.body_of(function).arguments), queries.yielded(function)
    of_arguments, of_results = declarations.notes_on(function)
    outputs = [x for x, notes in zip(arguments, of_arguments, strict=True) if declarations.is_output(notes)]
    every = [_Tensor(f"arg{i}", *pair, True) for i, pair in enumerate(zip(arguments, of_arguments, strict=True))]
    if not outputs:
        every += [_Tensor(f"out{i or ''}", *x, False) for i, x in enumerate(zip(results, of_results, strict=False))]
    tensors = [x for x in every if queries.is_tensor(x.value) and not x.value.type.has_static_shape]
    if all("ck.shape" in x.notes and "ck.strides" in x.notes for x in tensors):
        return []
    names = _Names(function, tensors)
    remarks = names.solve(list(zip(outputs, results, strict=False))) if len(names.shapes) < len(tensors) else []
    for x in tensors:
        shape = names.shape_of(x)
        x.notes["ck.shape"] = declarations.extents_attribute(shape)
        if "ck.strides" not in x.notes:
            x.notes["ck.strides"] = declarations.extents_attribute(names.packed_strides(x.name, shape))
    for x in (x for x in tensors if x.is_argument):
        _retype(function, x.value, names.shape_of(x))
    typed = [mlir.tensor(names.shape_of(x), x.value.type.element_type) if x in tensors else x.value.type for x in every]
    _return_as(function, [x.type for x in outputs] or typed[len(arguments) :])
    declarations.annotate(function, of_arguments, of_results, names.promises())
    return remarks


def _retype(function: Operation, argument: Value, shape: Sequence[Extent]) -> None:
    """A `?` that must equal a fixed size becomes that size. The ops see the old type."""
    old, users = argument.type, queries.users(argument)
    if (new := mlir.tensor(shape, old.element_type)) != old:
        argument.set_type(new)
        seen = tensor.cast(old, argument, ip=ir.InsertionPoint.at_block_begin(queries.body_of(function)))
        for op, operand in users:
            op.operands[operand] = seen


def _return_as(function: Operation, types: Sequence[mlir.Type]) -> None:
    block = queries.body_of(function)
    end = block.operations[len(block.operations) - 1]
    for number, (result, wanted) in enumerate(zip(list(end.operands), types, strict=False)):
        if queries.is_tensor(result) and result.type != wanted and _could_be(result.type, wanted):
            end.operands[number] = tensor.cast(wanted, result, ip=ir.InsertionPoint(end))
    declarations.update_type(function)


def _could_be(given: mlir.Type, wanted: mlir.Type) -> bool:
    is_alike = (given.rank, given.element_type) == (wanted.rank, wanted.element_type)
    return is_alike and all(x == y or x < 0 for x, y in zip(given.shape, wanted.shape, strict=True))


class _Names:
    def __init__(self, function: Operation, tensors: Sequence[_Tensor]) -> None:
        self._function, self._tensors = function, tensors
        self.shapes = {
            x.name: declarations.named_shape(x.name, x.value.type, x.notes) for x in tensors if "ck.shape" in x.notes
        }
        self._taken = {name for x in tensors for name in declarations.names_in(x.notes)}
        self._renamed: dict[str, str] = {}
        self._derived: dict[SizePromise, str] = {}  # each rule, and the name of the size that follows it
        self._solution = Solution(())

    def _fresh(self, wanted: str) -> str:
        candidates = itertools.chain([wanted], (f"{wanted}_{number}" for number in itertools.count(2)))
        self._taken.add(name := next(x for x in candidates if x not in self._taken))
        return name

    def solve(self, outputs: Sequence[tuple[Value, Value]]) -> list[str]:
        """`outputs` pairs each argument that has a role with its result."""
        given, unknowns = {}, []
        for x in (x for x in self._tensors if x.is_argument):
            shape = self.shapes.get(x.name)
            if shape is None:
                axes = enumerate(x.value.type.shape)
                shape = tuple(self._fresh(f"{x.name}_dim{axis}") if size < 0 else size for axis, size in axes)
                unknowns += [(declarations.is_output(x.notes), size) for size in shape if isinstance(size, str)]
            given[x.value] = tuple(variable(size, _LONGEST) if isinstance(size, str) else index(size) for size in shape)
        fixed = (x for x in queries.body_of(self._function).arguments if queries.is_tensor(x) and x not in given)
        given |= {x: tuple(map(index, x.type.shape)) for x in fixed}
        needs = self._needs = Requirements(self._function, given)
        for pair in outputs:
            if all(map(queries.is_tensor, pair)) and pair[0].type.rank == pair[1].type.rank:
                needs.same(*pair)
        solution = self._solution = Solution(name for _, name in sorted(unknowns, key=lambda x: x[0]))
        left = solution.equate(needs.equal)
        for slack in needs.windows:
            solution.fit_window(slack)
        self._name_by_loops()
        for first, second in solution.equate(left):
            if (names := (first - second).variables).isdisjoint(solution.free) and names:
                continue  # the user has named them
            trouble = "no call could be checked for" if names else "they never are"
            sizes = f"{self._shown(first)} and {self._shown(second)}"
            raise CompileError(f"the ops need the sizes {sizes} to be equal, which {trouble}. {_BY_HAND}")
        return self._bound()

    def _bound(self) -> list[str]:
        """Promise what keeps all sizes and slices in range. Returns the conditions that no promise can state."""
        needs, solution = self._needs, self._solution
        if any(size.variables and size.text not in size.variables for size in map(solution.of, needs.natural)):
            for name in solution.free:
                solution.promise(name, most=_LONGEST)
        unchecked = [x for x in dict.fromkeys((*needs.windows, *needs.natural)) if not solution.keep_natural(x)]
        return [f"A call must keep {self._shown(solution.of(x))} >= 0, and that is not checked." for x in unchecked]

    def _name_by_loops(self) -> None:
        """The sizes of the first matrix product get their usual names."""
        products = (contraction.match(op) for op in contraction.find(self._function))
        if (product := next((x for x in products if x and not x.slides), None)) is None:
            return
        for kind, loops in product.loops.items():
            for value, axis in (product.axes[loop] for loop in loops):
                with suppress(Unsupported):
                    size = self._solution.of(self._needs.shapes.of(value)[axis]).text
                    if size in self._solution.free and size not in self._renamed:
                        self._renamed[size] = self._fresh(_LOOP_NAMES[kind])

    def _shown(self, x: Index) -> str:
        return x.substitute({old: index(new) for old, new in self._renamed.items()}).text

    def shape_of(self, x: _Tensor) -> tuple[Extent, ...]:
        if x.name not in self.shapes:
            try:
                sizes = map(self._solution.of, self._needs.shapes.of(x.value))
            except Unsupported as reason:
                raise CompileError(
                    f"the shape of {x.name} cannot be told from the inputs': {reason}. {_BY_HAND}"
                ) from None
            self.shapes[x.name] = tuple(self._extent(size, f"{x.name}_dim{axis}") for axis, size in enumerate(sizes))
        return self.shapes[x.name]

    def _extent(self, size: Index, place: str) -> Extent:
        if size.is_constant and size.low >= 0:
            return int(size)
        if (rule := as_rule(size)) is None:
            raise CompileError(f"the size {place} is {self._shown(size)}, which ck.promises cannot state. {_BY_HAND}")
        rule = replace(rule, factors=tuple(self._renamed.get(x, x) for x in rule.factors))
        # No variant of a kernel can ask for a product of sizes to be aligned.
        return self._following(replace(rule, multiple=1) if len(rule.factors) > 1 else rule, f"{place}_size")

    def _following(self, rule: SizePromise, wanted: str) -> str:
        """The name of the size that follows that rule."""
        if rule == SizePromise("", factors=rule.factors[:1]):
            return rule.factors[0]
        if rule not in self._derived:
            self._derived[rule] = self._fresh(wanted)
        return self._derived[rule]

    def packed_strides(self, name: str, shape: Sequence[Extent]) -> list[Extent]:
        strides: list[Extent] = []
        for axis in range(len(shape)):
            times = math.prod(max(x, 1) for x in shape[axis + 1 :] if isinstance(x, int))
            factors = tuple(x for x in shape[axis + 1 :] if isinstance(x, str))
            rule = SizePromise("", factors=factors, times=times)
            strides.append(self._following(rule, f"{name}_stride{axis}") if factors else times)
        return strides

    def promises(self) -> list[SizePromise]:
        bounds = [replace(x, name=self._renamed.get(x.name, x.name)) for x in self._solution.promises.values()]
        return [*(x for x in bounds if x.stated), *(replace(rule, name=name) for rule, name in self._derived.items())]
