"""Integer expressions that know their bounds, and simplify by them.

Addresses, masks and grid sizes are all `Index` polynomials. Simplifying them is how the generator
proves that an access is contiguous and aligned, that a mask is always true, or that a term is the
same for every thread, whatever the op was.
"""

from __future__ import annotations

import enum
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from ck_mlir.signature import MAX_EXTENT


class Varies(enum.IntFlag):
    """What a value changes with. Sums are built in this order, so that invariants can be hoisted."""

    NEVER = 0
    TILE = 1
    THREAD = 2
    STEP = 4


_ALL_VARIES = tuple(map(Varies, range(8)))
_REMEMBERED = 2**14


class Atom:
    """A variable, one of `_FUNCTIONS` applied to two indices, or a `Lookup`. Its text is its identity."""

    __slots__ = ("arguments", "function", "high", "low", "text", "varies")

    def __init__(
        self,
        text: str,
        low: int,
        high: int,
        varies: Varies,
        function: str = "",
        arguments: tuple[Index, ...] = (),
    ) -> None:
        self.text, self.low, self.high, self.varies = text, low, high, varies
        self.function, self.arguments = function, arguments

    @property
    def alone(self) -> Index:
        return Index({(self,): 1})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __lt__(self, other: Atom) -> bool:
        return self.text < other.text


class Lookup(Atom):
    """An i32 that is read from a tensor, such as a length or a page's number. It is 0 outside the tensor.

    Its arguments are the offset, and then each coordinate followed by its axis's size. They are not simplified to a
    mask until it is read, so a lookup is safe wherever a tile overhangs its problem.
    """

    __slots__ = ("tensor",)

    def __init__(self, tensor: str, arguments: tuple[Index, ...]) -> None:
        text = f"{tensor}[{', '.join(map(str, arguments))}]"
        how = varies(atom for x in arguments for monomial in x.terms for atom in monomial)
        super().__init__(text, -MAX_EXTENT - 1, MAX_EXTENT, how, "lookup", arguments)
        self.tensor = tensor

    @property
    def offset(self) -> Index:
        return self.arguments[0]

    @property
    def mask(self) -> Mask:
        return all_of(map(within, self.arguments[1::2], self.arguments[2::2]))


Monomial = tuple[Atom, ...]


class Index:
    """A sum of products of atoms. `//` and `%` round down, as in Python."""

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = {monomial: x for monomial, x in terms.items() if x} if 0 in terms.values() else terms

    @cached_property
    def text(self) -> str:
        """A Python expression."""
        parts = [
            "*".join([str(factor)] * (factor != 1 or not monomial) + [atom.text for atom in monomial])
            for monomial, factor in self.ordered_terms()
        ]
        return " + ".join(parts) or "0"

    def ordered_terms(self) -> list[tuple[Monomial, int]]:
        return sorted(self.terms.items(), key=lambda term: (not term[0], varies(term[0]), term[0]))

    @cached_property
    def bounds(self) -> tuple[int, int]:
        low = high = 0
        for monomial, factor in self.terms.items():
            least = most = factor
            for atom in monomial:
                corners = (least * atom.low, least * atom.high, most * atom.low, most * atom.high)
                least, most = min(corners), max(corners)
            low, high = low + least, high + most
        return low, high

    @property
    def low(self) -> int:
        return self.bounds[0]

    @property
    def high(self) -> int:
        return self.bounds[1]

    @property
    def is_constant(self) -> bool:
        return not any(self.terms)

    @property
    def constant_term(self) -> int:
        return self.terms.get((), 0)

    @property
    def varies(self) -> Varies:
        return varies(atom for monomial in self.terms for atom in monomial)

    @cached_property
    def variables(self) -> frozenset[str]:
        names: set[str] = set()
        for atom in (atom for monomial in self.terms for atom in monomial):
            names.update(*(x.variables for x in atom.arguments), () if atom.function else (atom.text,))
        return frozenset(names)

    @cached_property
    def ranges(self) -> frozenset[tuple[str, int, int, Varies]]:
        """What is known of each variable, which the text does not show."""
        found: set[tuple[str, int, int, Varies]] = set()
        for atom in (atom for monomial in self.terms for atom in monomial):
            own = () if atom.function else [(atom.text, atom.low, atom.high, atom.varies)]
            found.update(own, *(x.ranges for x in atom.arguments))
        return frozenset(found)

    @cached_property
    def lookups(self) -> tuple[Lookup, ...]:
        """Each after those that its own position needs."""
        found: list[Lookup] = []
        for atom in (atom for monomial in self.terms for atom in monomial):
            found += [inner for x in atom.arguments for inner in x.lookups]
            found += [atom] if isinstance(atom, Lookup) else []
        return tuple(dict.fromkeys(found))

    def is_multiple_of(self, divisor: int) -> bool:
        return all(factor % divisor == 0 for factor in self.terms.values())

    def part(self, wanted: Callable[[Varies], bool]) -> Index:
        """The terms that vary in the wanted way."""
        return Index({monomial: c for monomial, c in self.terms.items() if wanted(varies(monomial))})

    def substitute(self, values: Mapping[str, Index | int]) -> Index:
        if self.variables.isdisjoint(values):
            return self
        terms: dict[Monomial, int] = {}
        for monomial, factor in self.terms.items():
            first, *others = [_substitute(atom, values) for atom in monomial] or [_ONE]
            for key, c in math.prod(others, start=first).terms.items():
                terms[key] = terms.get(key, 0) + c * factor
        return Index(terms)

    def evaluate(self, values: Mapping[str, int]) -> int:
        """No size has a lookup. For estimates of strides, one counts as its own offset."""
        total = 0
        for monomial, term in self.terms.items():
            for atom in monomial:
                if not atom.function:
                    term *= values[atom.text]
                elif isinstance(atom, Lookup):
                    term *= atom.offset.evaluate(values)
                else:
                    x, y = atom.arguments
                    term *= int(_ON_INTEGERS[atom.function](x.evaluate(values), y.evaluate(values)))
            total += term
        return total

    def recombined(self) -> Index:
        """Undo splits: `x % c + c * (x // c)` is `x`, and `x % c + c * (x // c % d)` is `x % (c * d)`."""
        for monomial, factor in self.terms.items():
            for atom in (atom for atom in monomial if atom.function == "%"):
                whole, divisor = atom.arguments
                scale = Index({tuple(other for other in monomial if other is not atom): factor})
                for upper, joined in self._upper_digits(whole, divisor):
                    expected = (scale * divisor * upper).terms
                    if expected and all(self.terms.get(key) == c for key, c in expected.items()):
                        rest = self - Index({monomial: factor}) - Index(expected)
                        return (rest + scale * joined).recombined()
        return self

    def _upper_digits(self, whole: Index, divisor: Index) -> Iterator[tuple[Index, Index]]:
        quotient = whole // divisor
        yield quotient, whole
        for atom in (atom for monomial in self.terms for atom in monomial):
            if atom.function == "%" and atom.arguments[0] == quotient:
                yield atom.alone, whole % (divisor * atom.arguments[1])

    def __add__(self, other: Index | int) -> Index:
        other = index(other)
        if not (self.terms and other.terms):  # an index that is kept keeps its text and bounds too
            return self if self.terms else other
        terms = dict(self.terms)
        for monomial, factor in other.terms.items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return Index(terms)

    def __mul__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return self if other == 1 else Index({key: factor * other for key, factor in self.terms.items()})
        terms: dict[Monomial, int] = {}
        for right, right_factor in index(other).terms.items():
            for left, left_factor in self.terms.items():
                monomial = tuple(sorted(left + right))
                terms[monomial] = terms.get(monomial, 0) + left_factor * right_factor
        return Index(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Index | int) -> Index:
        terms = dict(self.terms)
        for monomial, factor in index(other).terms.items():
            terms[monomial] = terms.get(monomial, 0) - factor
        return Index(terms)

    def __rsub__(self, other: int) -> Index:
        return index(other) - self

    def __floordiv__(self, other: Index | int) -> Index:
        return _divide(self, index(other))[0]

    def __mod__(self, other: Index | int) -> Index:
        return _divide(self, index(other))[1]

    def __xor__(self, other: Index | int) -> Index:
        other = index(other)
        if self.is_constant and other.is_constant:
            return index(self.low ^ other.low)
        if self == 0 or other == 0:
            return self + other
        return _apply("^", self, other, 0, (1 << max(self.high, other.high).bit_length()) - 1)

    def __int__(self) -> int:
        assert self.is_constant, self
        return self.low

    def __eq__(self, other: object) -> bool:
        return isinstance(other, (Index, int)) and self.terms == index(other).terms

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return self.text


_ONE = Index({(): 1})


def index(value: Index | int | str) -> Index:
    """A constant, or the run-time size of that name."""
    if isinstance(value, Index):
        return value
    return variable(value) if isinstance(value, str) else _constant(value)


@functools.lru_cache(_REMEMBERED, typed=True)
def _constant(value: int) -> Index:
    return Index({(): value})


@functools.lru_cache(_REMEMBERED, typed=True)
def variable(name: str, high: int = MAX_EXTENT, varies: Varies = Varies.NEVER, low: int = 0) -> Index:
    return index(low) if low == high else Index({(Atom(name, low, high, varies),): 1})


def lookup(tensor: str, offset: Index, coordinates: Iterable[Index], shape: Iterable[Index]) -> Index:
    return Lookup(tensor, (offset, *(x for axis in zip(coordinates, shape, strict=True) for x in axis))).alone


def varies(atoms: Iterable[Atom]) -> Varies:
    flags = 0
    for atom in atoms:
        flags |= atom.varies._value_
    return _ALL_VARIES[flags]


def product(factors: Iterable[Index | int]) -> Index:
    return math.prod(map(index, factors), start=index(1))


def ceil_div(x: Index | int, divisor: Index | int) -> Index:
    return (index(x) + divisor - 1) // divisor


def minimum(x: Index | int, y: Index | int) -> Index:
    x, y = index(x), index(y)
    if (y - x).low >= 0 or (x - y).low >= 0:
        return x if (y - x).low >= 0 else y
    return _apply("min", x, y, min(x.low, y.low), min(x.high, y.high))


def maximum(x: Index | int, y: Index | int) -> Index:
    x, y = index(x), index(y)
    if (y - x).low >= 0 or (x - y).low >= 0:
        return y if (y - x).low >= 0 else x
    return _apply("max", x, y, max(x.low, y.low), max(x.high, y.high))


def linearize(coordinates: Iterable[Index], extents: Iterable[Index]) -> Index:
    flat = index(0)
    for coordinate, extent in zip(coordinates, extents, strict=True):
        flat = flat * extent + coordinate
    return flat.recombined()


def delinearize(flat: Index, extents: list[Index]) -> list[Index]:
    """Row-major coordinates. The slowest one is not wrapped."""
    coordinates = []
    for extent in reversed(extents[1:]):
        flat, coordinate = _divide(flat, extent)
        coordinates.append(coordinate)
    return [flat, *reversed(coordinates)] if extents else []


def _apply(function: str, x: Index, y: Index, low: int, high: int) -> Index:
    if low == high:
        return index(low)
    text = f"{function}({x}, {y})" if function.isalpha() else f"({_grouped(x)} {function} {_grouped(y)})"
    return Index({(Atom(text, low, high, x.varies | y.varies, function, (x, y)),): 1})


def _grouped(x: Index) -> str:
    return x.text if x.is_constant or _as_atom(x) else f"({x})"


def _as_atom(x: Index) -> Atom | None:
    monomial, factor = next(iter(x.terms.items()), ((), 0))
    return monomial[0] if len(x.terms) == len(monomial) == factor == 1 else None


def _substitute(atom: Atom, values: Mapping[str, Index | int]) -> Index:
    if isinstance(atom, Lookup):
        return Lookup(atom.tensor, tuple(x.substitute(values).recombined() for x in atom.arguments)).alone
    if atom.function and all(x.variables.isdisjoint(values) for x in atom.arguments):
        return atom.alone
    if atom.function:
        return _FUNCTIONS[atom.function](*(x.substitute(values) for x in atom.arguments))
    return index(values[atom.text]) if atom.text in values else atom.alone


def _split(x: Index, unit: int) -> tuple[Index, Index]:
    """`x` as `unit * upper + lower`, where `lower` has the terms that `unit` does not divide."""
    upper = Index({key: c // unit for key, c in x.terms.items() if c % unit == 0 or not key})
    return upper, x - upper * unit


def _exact_digits(x: Index, unit: int) -> tuple[Index, Index] | None:
    """`x // unit` and `x % unit`, where they need no division at run time."""
    upper, lower = _split(x, unit)
    carry = lower.low // unit
    return (upper + carry, lower - carry * unit) if lower.high // unit == carry else None


def _divide(x: Index, divisor: Index) -> tuple[Index, Index]:
    if x.is_constant and divisor.is_constant:
        quotient, remainder = divmod(x.constant_term, max(divisor.constant_term, 1))
        return index(quotient), index(remainder)
    return _simplified_division(x, divisor, x.ranges | divisor.ranges)


@functools.lru_cache(_REMEMBERED)
def _simplified_division(x: Index, divisor: Index, ranges: object) -> tuple[Index, Index]:
    """A kernel's accesses divide the same few numbers again and again. `ranges` tell apart what the text does not."""
    if not divisor.is_constant:
        if x == 0:
            return x, x
        quotient = _apply("//", x, divisor, min(x.low, 0), x.high // max(divisor.low, 1))
        return quotient, _apply("%", x, divisor, 0, min(x.high, divisor.high - 1))
    size = max(int(divisor), 1)  # nothing indexes an empty axis
    if digits := _exact_digits(x, size):
        return digits
    # Low terms that cannot carry stay out of the division: (8*q + j) // 64 is q // 8 for j < 8.
    for unit in sorted({math.gcd(size, c) for key, c in x.terms.items() if key} - {1, size}, reverse=True):
        if digits := _exact_digits(x, unit):
            quotient, remainder = _divide(digits[0], index(size // unit))
            return quotient, remainder * unit + digits[1]
    upper, lower = _split(x, size)
    if lower.low < 0:  # hardware divides unsigned numbers
        upper, lower = upper + lower.low // size, lower - lower.low // size * size
    quotient = _apply("//", lower, divisor, lower.low // size, lower.high // size)
    remainder = _apply("%", lower, divisor, 0, size - 1)
    if (inner := _as_atom(lower)) and inner.function in ("//", "%") and inner.arguments[1].is_constant:
        whole, inner_size = inner.arguments[0], int(inner.arguments[1])
        if inner.function == "//":
            quotient = whole // (inner_size * size)
        elif inner.function == "%" and inner_size % size == 0:
            remainder = whole % size
    return upper + quotient, remainder


_ON_INTEGERS: dict[str, Callable[[int, int], int]] = {
    "//": lambda x, y: x // max(y, 1),
    "%": lambda x, y: x % max(y, 1),
    "^": operator.xor,
    "min": min,
    "max": max,
}
_FUNCTIONS: dict[str, Callable[[Index, Index], Index]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "^": operator.xor,
    "min": minimum,
    "max": maximum,
}


@dataclass(frozen=True)
class Mask:
    """A conjunction of tests `0 <= position < extent`. With none it is always true."""

    tests: tuple[tuple[Index, Index], ...] = ()

    def __and__(self, other: Mask) -> Mask:
        return Mask(tuple(dict.fromkeys(self.tests + other.tests))) if other.tests else self

    @property
    def is_always(self) -> bool:
        return not self.tests

    @property
    def variables(self) -> frozenset[str]:
        return frozenset(name for test in self.tests for x in test for name in x.variables)

    @property
    def ranges(self) -> frozenset[tuple[str, int, int, Varies]]:
        return frozenset().union(*(x.ranges for test in self.tests for x in test))

    @property
    def varies(self) -> Varies:
        return varies(atom for test in self.tests for x in test for monomial in x.terms for atom in monomial)

    @property
    def lookups(self) -> tuple[Lookup, ...]:
        return tuple(dict.fromkeys(found for test in self.tests for x in test for found in x.lookups))

    def without(self, other: Mask) -> Mask:
        """The tests that are still open where `other` is known to hold."""
        return Mask(tuple(test for test in self.tests if test not in other.tests))

    def substitute(self, values: Mapping[str, Index | int]) -> Mask:
        return all_of(within(x.substitute(values).recombined(), n.substitute(values)) for x, n in self.tests)


ALWAYS = Mask()


def all_of(masks: Iterable[Mask]) -> Mask:
    return functools.reduce(operator.and_, masks, ALWAYS)


def within(position: Index | int, extent: Index | int) -> Mask:
    position, extent = index(position), index(extent)
    if position.low >= 0 and (extent - position).low > 0:
        return ALWAYS
    # Whole runs pass or fail together: 8*q + j < 8*n is q < n for j < 8.
    common = math.gcd(*extent.terms.values())
    units = {math.gcd(common, c) for key, c in position.terms.items() if key} | {common}
    for unit in sorted(units - {0, 1}, reverse=True):
        if digits := _exact_digits(position, unit):
            return within(digits[0], extent // unit)
    return Mask(((position, extent),))
