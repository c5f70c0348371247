"""Random functions that chain reshapes, slices, joins and reductions. On small integers, numpy's results are exact."""

import numpy as np
import pytest
from formula_support import INTERPRETER, any_chip, run
from numpy_functions import by_numpy

import ck_mlir as ck
from support import embedded, f32


def program(seed):
    """The same seed makes the same choices, for numpy and for the tracer."""

    def function(*inputs):
        random, values = np.random.default_rng(seed), list(inputs)
        for _ in range(random.integers(3, 8)):
            x = values[-1] if random.random() < 0.7 else pick(random, values)
            values.append(pick(random, STEPS)(random, x if x.ndim else x[None], values))
        return values[-1], pick(random, values) + 1

    return function


def pick(random, choices):
    return choices[random.integers(len(choices))]


def some_axis(random, x):
    return int(random.integers(x.ndim))


def combine(random, x, values):
    def fits(y):
        return all(a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False))

    other = pick(random, list(filter(fits, values)))
    return pick(random, [np.add, np.subtract, np.maximum, lambda a, b: np.where(a > b, -b, a)])(x, other)


def reduce(random, x, values):
    axes = tuple({some_axis(random, x), some_axis(random, x)})
    return pick(random, [np.sum, np.max, np.min])(x, axis=axes, keepdims=pick(random, [False, True]))


def centre(random, x, values):
    return x - reduce_one(random, x)


def reduce_one(random, x):
    function = pick(random, [np.sum, np.max, np.argmax])
    return function(x, axis=some_axis(random, x), keepdims=True).astype(f32)


def reshape(random, x, values):
    axis = some_axis(random, x)
    merged = int(np.prod(x.shape[axis : axis + 2]))
    outer = pick(random, [n for n in range(1, merged + 1) if merged % n == 0])
    return x.reshape(*x.shape[:axis], *pick(random, [(merged,), (outer, -1)]), *x.shape[axis + 2 :])


def transpose(random, x, values):
    return x.transpose(random.permutation(x.ndim).tolist())


def take_part(random, x, values):
    axis = some_axis(random, x)
    start = int(random.integers(x.shape[axis]))
    part = pick(random, [start, slice(start + 1), *(slice(start, None, step) for step in (1, 2, -1))])
    return x[(*[slice(None)] * axis, part)]


def join(random, x, values):
    axis = some_axis(random, x)
    if random.random() < 0.3:
        return np.pad(x, [(2, 1) if i == axis else (0, 0) for i in range(x.ndim)], constant_values=-1)
    return pick(random, [np.concatenate, np.stack])([x, reduce_one(random, x) - x], axis)


STEPS = combine, combine, reduce, centre, reshape, transpose, take_part, join


def check(seed, where):
    random = np.random.default_rng([seed, 1])
    shape = [pick(random, [1, 2, 3, 4, 6, 8]) for _ in range(random.integers(1, 3))] + [pick(random, [5, 16, 72])]
    x, y = (random.integers(-3, 4, size).astype(f32) for size in (shape, shape[-1:]))
    x = pick(random, [x, embedded(x, random.permutation(x.ndim), 4)[0]])
    results = run(where, ck.fuse(program(seed)), y, x)
    for result, expected in zip(results, by_numpy(program(seed), y, x), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.draws(60)
def test_the_linalg_states_what_numpy_computes(seed):
    check(1000 + seed, INTERPRETER)


@pytest.mark.draws(4)
def test_on_a_gpu(seed, request):
    check(seed, any_chip(request, seed))


@pytest.mark.draws(2)
def test_on_the_cpu(seed):
    check(2000 + seed, "cpu")
