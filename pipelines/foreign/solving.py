"""From requirements on unknown sizes to a few free sizes, and promises that a call can be checked against."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

from ck_mlir.signature import SizePromise
from ck_mlir.symbolic import Index


class Solution:
    def __init__(self, unknowns: Iterable[str]) -> None:
        self.free = list(unknowns)  # the last are the first to be stated by others
        self.promises: dict[str, SizePromise] = {}
        self._known: dict[str, Index] = {}

    def of(self, x: Index) -> Index:
        """In terms of the free sizes, and those that the user has named."""
        return x.substitute(self._known).recombined()

    def equate(self, pairs: Iterable[tuple[Index, Index]]) -> list[tuple[Index, Index]]:
        """Returns the equations that no promise can state."""
        waiting = list(dict.fromkeys(pairs))
        while (left := [(x, y) for x, y in waiting if not self._solved(self.of(x - y))]) != waiting:
            waiting = left
        return [(self.of(x), self.of(y)) for x, y in waiting]

    def _solved(self, zero: Index) -> bool:
        for name, factor, rest in self._linear(zero):
            if rest.is_multiple_of(factor) and self._bind(
                name, Index({k: -c // factor for k, c in rest.terms.items()})
            ):
                return True
        for name, factor, rest in self._linear(zero):  # as where an axis is split: n = 4 * (n // 4)
            units = [
                int(x.arguments[1])
                for key in rest.terms
                for x in key
                if x.function == "//" and x.arguments[1].is_constant
            ]
            size = _size(zero, name)
            if units and zero == (size - size // units[0] * units[0]) * factor:
                self.promise(name, multiple=math.lcm(units[0], self.promise(name).multiple or 1))
                return True
        return zero == 0

    def fit_window(self, slack: Index) -> None:
        """If a convolution's result has a size of its own, it must be the most that the input allows."""
        slack = self.of(slack)
        for name, factor, rest in self._linear(slack):
            if factor < 0 and len(rest.variables) == 1 and self._bind(name, rest // -factor):
                return

    def keep_natural(self, x: Index) -> bool:
        """Bound a size so that `x` is not negative. False if that takes more than one size."""
        x = self.of(x)
        rule = None if x.low >= 0 else as_rule(x) or as_rule(x * -1)
        if rule and len(rule.factors) == 1 and (name := rule.factors[0]) in self.free:
            if as_rule(x):
                self.promise(name, least=max(-(rule.plus // rule.times), self.promise(name).least or 0) or None)
            elif (most := (rule.over - 1 - rule.plus) // rule.times) > 0:
                self.promise(name, most=min(most, self.promise(name).most or most))
        return x.low >= 0 or len(x.variables) == 1

    def promise(self, name: str, **fields: int | None) -> SizePromise:
        self.promises[name] = replace(self.promises.get(name, SizePromise(name)), **fields)  # type: ignore[arg-type]
        return self.promises[name]

    def _linear(self, x: Index) -> Iterable[tuple[str, int, Index]]:
        """Each free size for which `x` is `factor * size + rest`."""
        for name in reversed([name for name in self.free if name in x.variables]):
            for key, factor in x.terms.items():
                if len(key) == 1 and key[0].text == name:
                    yield name, factor, x - Index({key: factor})

    def _bind(self, name: str, value: Index) -> bool:
        if name in value.variables or name in self.promises or value.high < 0:
            return False
        known = {other: x.substitute({name: value}) for other, x in self._known.items()} | {name: value}
        if not all(x.is_constant or as_rule(x) for x in known.values()):
            return False
        self._known = known
        self.free.remove(name)
        return True


def _size(x: Index, name: str) -> Index:
    return next(Index({key: 1}) for key in x.terms if len(key) == 1 and key[0].text == name)


def as_rule(x: Index) -> SizePromise | None:
    """A promise with no name, if `x` is (a product of sizes * times + plus) // over."""
    over = 1
    for key, factor in x.terms.items():
        if len(key) == factor == 1 and key[0].function == "//" and key[0].arguments[1].is_constant:
            dividend, divisor = key[0].arguments
            x, over = (x - key[0].alone) * divisor + dividend, int(divisor)
            break
    products = [(key, factor) for key, factor in x.terms.items() if key]
    if len(products) != 1 or products[0][1] < 0 or any(atom.function for atom in products[0][0]):
        return None
    (atoms, times), plus = products[0], x.constant_term
    return SizePromise("", factors=tuple(atom.text for atom in atoms), times=times, plus=plus, over=over)
