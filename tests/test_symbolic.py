"""Every address and mask goes through this algebra, so its simplifications must never change a value."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from ck_mlir.symbolic import delinearize, index, linearize, maximum, minimum, variable, within

HIGHS = {"x": 7, "y": 63, "z": 1000}
POINTS = st.fixed_dictionaries({name: st.integers(0, high) for name, high in HIGHS.items()})
SIZES = st.sampled_from([1, 2, 3, 4, 6, 8, 16, 24, 64, 192])


def _combine(symbolic, plain, left, right):
    return symbolic(left[0], right[0]), lambda at: plain(left[1](at), right[1](at))


def _constant(number):
    return index(number), lambda at: number


def _grow(children):
    free = st.sampled_from([(operator.add,) * 2, (operator.sub,) * 2, (minimum, min), (maximum, max)])
    by_size = st.sampled_from([(operator.mul,) * 2, (operator.floordiv,) * 2, (operator.mod,) * 2])
    steps = st.tuples(free, children, children) | st.tuples(by_size, children, SIZES.map(_constant))
    return steps.map(lambda step: _combine(*step[0], *step[1:]))


# Each is an index, and the same expression on Python's integers.
LEAVES = st.sampled_from([(variable(name, high), operator.itemgetter(name)) for name, high in HIGHS.items()])
EXPRESSIONS = st.recursive(LEAVES | st.integers(-70, 70).map(_constant), _grow, max_leaves=8)
seeded = settings(derandomize=True, max_examples=400, deadline=None, database=None)


@seeded
@given(EXPRESSIONS, POINTS)
def test_values_and_bounds(expression, at):
    x, plain = expression
    assert x.evaluate(at) == x.recombined().evaluate(at) == plain(at)
    assert x.low <= plain(at) <= x.high


@seeded
@given(EXPRESSIONS, POINTS)
def test_substitution(expression, at):
    x, plain = expression
    run = {"z": 8 * variable("y", 63) + variable("x", 7)}
    assert x.substitute(run).evaluate(at) == plain({**at, "z": 8 * at["y"] + at["x"]})


@seeded
@given(EXPRESSIONS, SIZES, POINTS)
def test_masks(expression, extent, at):
    x, plain = expression
    passes = all(0 <= position.evaluate(at) < limit.evaluate(at) for position, limit in within(x, extent).tests)
    assert passes == (0 <= plain(at) < extent)


@seeded
@given(st.lists(SIZES, min_size=1, max_size=4))
def test_splitting_and_joining_leaves_no_division(sizes):
    flat, extents = variable("m"), [index(size) for size in (2**20, *sizes)]
    assert linearize(delinearize(flat, extents), extents) == flat
