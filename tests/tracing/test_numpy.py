"""A traced function gives what numpy gives for it, in numpy's type. The linalg is run by the interpreter."""

import numpy as np
import pytest
from formula_support import INTERPRETER, assert_all_match, interpreted, run
from numpy_functions import DERIVED, ON_FLOATS, ON_INTEGERS, SHAPES, by_numpy, edge_integers, source

import ck_mlir as ck
from support import OCP, bf16, f16, f32, f64, i8, random, shaped

INTEGERS = np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64


def check(function, *arguments, **options):
    results, expected = run(INTERPRETER, ck.fuse(function), *arguments, **options), by_numpy(function, *arguments)
    assert [x.dtype for x in results] == [x.dtype for x in expected]
    assert_all_match(results, expected)


@pytest.mark.parametrize("function", ON_FLOATS + SHAPES + DERIVED, ids=source)
def test_floats(function):
    x, y = random(4, 3, 8, dtype=f32), random(3, 8, dtype=f32)
    check(function, x, y)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_shift_and_divide_as_numpy_does(dtype):
    x = edge_integers(dtype)
    check(lambda x, y: [f(x, y) for f in ON_INTEGERS], x[:, None], x)


def test_special_values():
    x = np.array([0.0, -0.0, 1.5, -2.5, np.inf, -np.inf, np.nan], f32)
    unary = np.isnan, np.isinf, np.isfinite, np.isposinf, np.isneginf, np.sign, np.trunc, np.rint, np.nan_to_num
    binary = np.maximum, np.minimum, np.fmax, np.fmin, np.logaddexp, np.logical_and, np.logical_xor, np.not_equal
    check(lambda x, y: [f(x) for f in unary] + [f(x, y) for f in binary] + [np.signbit(x[:-1])], x[:, None], x)


def test_truth_values():
    def function(a, b):
        return a + b, a * b, a ^ b, ~a, a == b, a < b, a & True, a.sum(0), a.any(0), b.all(), a.max(0), a.argmax(0)

    check(function, np.array([[False], [True]]), np.array([False, True]))


def test_a_sum_or_a_product_in_bool_takes_each_term_for_true_or_false():
    x = np.array([[0.5, 0.25], [1, -1], [0, 2], [0, 0]], f32)
    check(lambda x: (x.sum(1, dtype=bool), x.prod(1, dtype=bool)), x)


def test_arange_with_fractions_is_refused_and_not_cut_to_integers():
    x = random(4, dtype=f32)
    check(lambda x: x * np.arange(0.0, 8.0, 2.0, like=x).astype(f32), x)
    with pytest.raises(ck.OperandError, match="not one of its arguments"):
        ck.fuse(lambda x: x * np.arange(0, 1, 0.25, like=x)).like(x)


@pytest.mark.parametrize("source_type", [*INTEGERS, np.bool_, f16, bf16, f32, f64, OCP[0]])
def test_casts(source_type):
    targets = *INTEGERS, np.bool_, f16, bf16, f32, f64, OCP[0]
    is_integer = source_type in INTEGERS
    x = edge_integers(source_type) if is_integer else np.array([0, 0.75, 1, 7.5, 100]).astype(source_type)
    results = run(INTERPRETER, ck.fuse(lambda x: [x.astype(dtype) for dtype in targets]), x)
    for result, dtype in zip(results, targets, strict=True):
        given = np.clip(x.astype(f64), -448, 448) if dtype is OCP[0] else x
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(result, given.astype(dtype), strict=True)


def test_floats_saturate_on_the_way_to_wide_integers():
    x = np.array([np.nan, -np.inf, -1e30, -1.5, 3e9, 1e30, np.inf], f32)
    for result in run(INTERPRETER, ck.fuse(lambda x: [x.astype(dtype) for dtype in INTEGERS[4:]]), x):
        info = np.iinfo(result.dtype)
        assert result.tolist() == [0, info.min, info.min, max(-1, info.min), min(3 * 10**9, info.max), *[info.max] * 2]


@pytest.mark.parametrize(
    ("function", "types", "expected"),
    [
        (lambda x, y: x * y, (f16, f32), f32),
        (lambda x, y: x * y, (f16, bf16), f32),
        (lambda x, y: x * y, (np.int32, f16), f16),
        (lambda x, y: x * y, (OCP[0], bf16), bf16),
        (lambda x, y: x + y, (i8, np.uint8), np.int16),
        (lambda x, y: x / y, (i8, i8), f32),
        (lambda x: x / np.sqrt(64) * np.ones(4), (bf16,), bf16),
        (lambda x: x * np.int32(256), (np.uint8,), np.int32),
        (lambda x: np.where(x > 0, 1.0, 0.0), (f16,), f16),
        (lambda x: x.astype(f32) + x, (f16,), f32),
        (lambda x: (x.astype(f32) + 1).astype(x.dtype), (bf16,), bf16),
        (lambda x: x.mean(), (i8,), f32),
    ],
)
def test_the_type_of_a_result(function, types, expected):
    assert ck.fuse(function).like(*(shaped(4, dtype=dtype) for dtype in types))._outputs[0].dtype.numpy == expected


def test_nothing_is_rounded_but_by_astype():
    x = np.array([300, 2048], f16)
    kept, rounded = run(INTERPRETER, ck.fuse(lambda x: ((x * x + x) / x - x, (x + 1).astype(x.dtype) - x)), x)
    assert (kept.tolist(), rounded.tolist()) == ([1, 1], [1, 0])


def test_numbers_by_position_are_arguments_and_keywords_are_constants():
    fused, x = ck.fuse(lambda x, scale, shift, axis: (x * scale).sum(axis) + shift), random(3, 4, dtype=f32)
    op = fused.like(x, 0.5, 1, axis=0)
    assert op == fused.like(x, 2.0, 7, axis=0) != fused.like(x, 2.0, 7, axis=1)
    assert_all_match(interpreted(op, x, 3.0, -2), [3 * x.sum(0) - 2])


@pytest.mark.parametrize(
    ("function", "axes"),
    [
        (lambda x, y: (x + y).sum(-1) / x.shape[0], 0),
        (lambda x, y: (x - y.mean()) * x.shape[-1] ** -0.5, -1),
        (lambda x, y: x.var((0, 1), ddof=1) + x.size, (0, 1)),
        (lambda x, y: x.reshape(-1, 8).max(0), (0, 1)),
        (lambda x, y: (x.reshape(-1, 2, 4) * 2).reshape(x.shape), (0, 1)),
        (lambda x, y: np.concatenate([x[..., ::2], -x[..., 1::2]], -1) + y, (0, 1)),
        (lambda x, y: np.pad(x[..., ::-1], [(0, 0), (0, 0), (1, 2)]), 0),
        (lambda x, y: (x * y).argmax(), (0, 1, 2)),
        (lambda x, y: np.where(np.arange(x.shape[2], like=x) <= np.arange(x.shape[1], like=x)[:, None], x, y), (1, 2)),
    ],
    ids=source,
)
def test_run_time_sizes(function, axes):
    op = ck.fuse(function).like(shaped(4, 3, 8, dtype=f32), shaped(3, 8, dtype=f32), dynamic=axes)
    for length in 1, 5:
        shape = [length + axis if axis in np.mod(axes, 3).reshape(-1) else n for axis, n in enumerate((4, 3, 8))]
        y_shape = shape[1:] if not op._inputs[1].tensor.is_static else (3, 8)
        x, y = random(*shape, dtype=f32), random(*y_shape, dtype=f32)
        assert_all_match(interpreted(op, x, y), by_numpy(function, x, y))


def test_equal_lengths_are_tied_only_where_they_meet():
    x = shaped(8, 8)
    op = ck.fuse(lambda x, row, column: x * row + column[:, None]).like(x, x[0], x[0], dynamic=0)
    assert [p.tensor.shape for p in op._signature] == [("size0", 8), (8,), ("size0",), ("size0", 8)]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x.sum(0) + y,
        lambda x, y: (x * y).prod(0),
        lambda x, y: x.mean(0),
        lambda x, y: x.max(0, initial=-3),
        lambda x, y: np.concatenate([x, y[None]]),
        lambda x, y: np.pad(x, 1, constant_values=2),
        lambda x, y: (x.sum(1), x.reshape(3, 0), y[2:2], (x > 0).all(0)),
    ],
    ids=source,
)
def test_empty_axes(function):
    check(function, shaped(0, 3, dtype=f32), random(3, dtype=f32))
