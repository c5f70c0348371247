"""What follows about an index from the extents of the loops that it names, run-time extents included."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Mapping

from ck_mlir import symbolic
from ck_mlir.pipelines.tiled.graph.nodes import Loops
from ck_mlir.signature import MAX_EXTENT
from ck_mlir.symbolic import ALWAYS, Atom, Index, Mask, index, within

LONGEST = MAX_EXTENT - 2**16  # an axis of a kernel; this leaves room for a tile's overhang
NOMINAL_SIZE = 2**12  # stands for a run-time size where only the order of magnitudes matters


def counter(name: str, extent: Index) -> Index:
    """A loop's variable. That of a loop which runs once is 0. An empty loop keeps one, to be masked by."""
    if extent == 1:
        return index(0)
    return symbolic.variable(name, max((extent.high if extent.is_constant else min(extent.high, MAX_EXTENT)) - 1, 1))


def counters(loops: Loops) -> dict[str, Index]:
    return {name: counter(name, extent) for name, extent in loops.items()}


def nominal_stride(offset: Index, name: str) -> int:
    """How far the first step of a variable moves an offset, taking run-time sizes to be large."""
    origin = collections.defaultdict(lambda: NOMINAL_SIZE, {x: 0 for x in offset.variables if x[0] == "_"})
    return offset.evaluate(origin | {name: 1}) - offset.evaluate(origin)


def slowest_first(loops: Iterable[str], offset: Index) -> list[str]:
    """The order in which loops walk through memory. Those that the offset ignores come last."""
    return sorted(loops, key=lambda loop: -abs(nominal_stride(offset, loop)))


def fastest_first(loops: Iterable[str], offset: Index) -> list[str]:
    """The other way. Here too, those that the offset ignores come last."""
    return sorted(loops, key=lambda loop: abs(nominal_stride(offset, loop)) or math.inf)


def edges(loops: Loops) -> dict[str, Mask]:
    """For each loop, the test that keeps a tile from overhanging it."""
    return {name: within(symbolic.variable(name), extent) for name, extent in loops.items()}


def overhung(loops: Loops, tile: Callable[[str], int]) -> dict[str, Mask]:
    """The `edges` of the loops that tiles of these extents may not divide."""
    return edges({name: extent for name, extent in loops.items() if not extent.is_multiple_of(tile(name))})


def largest(x: Index, loops: Loops) -> Index:
    """A bound that `x` does not pass at any point of the loops. It names run-time sizes only."""
    if any(atom.low < 0 for monomial in x.terms for atom in monomial):
        return index(x.high)
    total = index(0)
    for monomial, factor in x.terms.items():
        if factor > 0 or not any(_moves(atom, loops) for atom in monomial):
            total += symbolic.product(_largest_atom(atom, loops) for atom in monomial) * factor
    return total


def _largest_atom(atom: Atom, loops: Loops) -> Index:
    if not _moves(atom, loops):
        return atom.alone
    if not atom.function:
        return loops[atom.text] - 1
    if atom.function == "%" and atom.arguments[1].variables.isdisjoint(loops):
        return atom.arguments[1] - 1
    return index(atom.high)


def _moves(atom: Atom, loops: Loops) -> bool:
    return not atom.alone.variables.isdisjoint(loops)


def inside(x: Index, size: Index, loops: Loops) -> Mask:
    """`0 <= x < size`, with no test where the loops' extents prove it."""
    if largest(x * -1, loops).high <= 0 and (size - largest(x, loops)).low > 0:
        return ALWAYS
    return within(x, size)


def inverse(at: Mapping[str, Index], axes: Loops, loops: Loops) -> dict[str, Index] | None:
    """The point of `loops` that touches each element of a tensor, as a function of the tensor's `axes`.

    `at` gives the element for each point, and stays inside the tensor. The answer is None unless each element is
    touched exactly once, by transposes and reshapes. Every step below is an identity, so an answer shows that no two
    points share an element. As there are as many points as elements, none is left out.
    """
    if symbolic.product(axes.values()) != symbolic.product(loops.values()):
        return None
    own = counters(loops)
    if 0 in axes.values():  # counting proves nothing here
        extents = {own[name]: extent for name, extent in loops.items()} | {index(0): index(1)}
        if any(extents.get(at[name]) != extent for name, extent in axes.items()):
            return None
    known: dict[Atom, Index] = {}
    equations = [(at[name], value) for name, value in counters(axes).items()]
    while found := {atom: x for pair in equations for atom, x in _digits(*pair, loops) if atom not in known}:
        known |= found
        equations = list(_joined(known, loops))
    solved = {index(0): index(0)} | {atom.alone: x for atom, x in known.items()}
    return {name: solved[x] for name, x in own.items()} if all(x in solved for x in own.values()) else None


def _digits(x: Index, value: Index, loops: Loops) -> list[tuple[Atom, Index]]:
    """If `x` is a number in mixed radix, such as `8*i + j` with j < 8, its digits when it equals `value`."""
    weights: dict[Atom, int] = {}
    for monomial, factor in x.terms.items():
        for atom in (atom for atom in monomial if _moves(atom, loops)):
            weights[atom] = factor * NOMINAL_SIZE ** (len(monomial) - 1)
    digits = sorted(weights, key=lambda atom: -weights[atom])
    radices = [_largest_atom(atom, loops) + 1 for atom in digits]
    number = index(0)
    for digit, radix in zip(digits, radices, strict=True):
        number = number * radix + digit.alone
    if number != x or any(digit.low < 0 for digit in digits):
        return []
    return list(zip(digits, symbolic.delinearize(value, radices), strict=True))


def _joined(known: Mapping[Atom, Index], loops: Loops) -> Iterator[tuple[Index, Index]]:
    """Each number whose quotient and remainder are both known, and its value."""

    def is_known(x: Index) -> bool:
        return all(atom in known or not _moves(atom, loops) for monomial in x.terms for atom in monomial)

    def value(x: Index) -> Index:
        terms = (symbolic.product(known.get(atom, atom.alone) for atom in key) * c for key, c in x.terms.items())
        return sum(terms, index(0))

    for whole, divisor in (atom.arguments for atom in known if atom.function in ("//", "%")):
        if divisor.variables.isdisjoint(loops) and is_known(whole // divisor) and is_known(whole % divisor):
            yield whole, (value(whole // divisor) * divisor + value(whole % divisor)).recombined()
