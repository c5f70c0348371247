"""What formulas refuse, each with the value and a remedy."""

import math
import re

import numpy as np
import pytest

import ck_mlir as ck
from support import f32, i8, shaped

X, W, ROWS, IMAGE = shaped(6, 8), shaped(8), shaped(6, dtype=f32), shaped(2, 5, 5, 8)
POOLED, WINDOWS = shaped(2, 2, 2, 8), {"window": 2, "layout": "NHWC"}

BAD_CALLS = {
    "axes=2 is not an axis of shape (6, 8). Use an integer from -2 to 1": lambda: ck.softmax(X, axes=2),
    "axes=1.0 is not an axis": lambda: ck.reduce(X, "sum", axes=1.0),
    "axes=(1, -1) names an axis of shape (6, 8) twice": lambda: ck.reduce(X, "sum", axes=(1, -1)),
    "kind is 'avg'; it must be one of 'sum', 'mean'": lambda: ck.reduce(X, "avg"),
    "need 'max', 'min' or 'amax', and not 'sum'": lambda: ck.reduce(X, "sum", return_indices=True),
    "axis 0 of shape (0, 8) is empty, so it has no maximum": lambda: ck.reduce(X[:0], "max", axes=0),
    "keepdims is 'no'; it must be True or False": lambda: ck.reduce(X, "sum", keepdims="no"),
    "dy has shape (8,). Pass one of shape (6,)": lambda: ck.reduce_backward(W, X, "sum", axes=1),
    "1 extra operands but no epilogue. Pass options by keyword": lambda: ck.softmax(X, -1),
    "unexpected keyword argument 'dim'. It takes x, extras, axes": lambda: ck.softmax(X, dim=-1),
    "x is i8, but must be floating point": lambda: ck.softmax(shaped(4, dtype=i8)),
    "no argument is a tensor": lambda: ck.softmax(None),
    "y has shape (8,). Pass one of shape (6, 8)": lambda: ck.softmax_backward(X, W),
    "x has shape (6, 8) and weight (6,). The weight must match": lambda: ck.rms_norm(X, ROWS),
    "x has shape (6, 8) and weight (1, 8)": lambda: ck.layer_norm(X, W[None]),
    "residual has shape (8,). Pass one of shape (6, 8)": lambda: ck.rms_norm(X, W, residual=W),
    "eps is -1; it must be a number from 0 up": lambda: ck.rms_norm(X, W, eps=-1),
    "eps is nan": lambda: ck.layer_norm(X, eps=math.nan),
    "bias has shape (6,). Pass one of shape (8,)": lambda: ck.layer_norm(X, W, ROWS),
    "mean has shape (8,). Pass one of shape (6,)": lambda: ck.layer_norm_backward(X, X, W, W, ROWS),
    "rstd is None, but must be a tensor": lambda: ck.rms_norm_backward(X, X, W, None),
    "8 channels on axis 3, which groups=3 does not divide": lambda: ck.group_norm(IMAGE, groups=3, layout="NHWC"),
    "weight has shape (8,). Pass one of shape (5,)": lambda: ck.group_norm(IMAGE, W, groups=5),
    "missing a required argument: 'groups'": lambda: ck.group_norm(X, W),
    "weight is a number, but must be a tensor": lambda: ck.group_norm(X, 2, groups=2),
    "has shape (6, 8), but needs the 4 axes of NHWC": lambda: ck.batch_norm(X, training=True, layout="NHWC"),
    "pass both running_mean= and running_var=, or neither": lambda: ck.batch_norm(X, W, W),
    "2 extra operands but no epilogue": lambda: ck.batch_norm(X, W, W, W, W, training=True),
    "momentum is 2; it must be a number from 0 to 1": lambda: ck.batch_norm(X, training=True, momentum=2),
    "each channel has 1 value(s)": lambda: ck.batch_norm(X[:1], running_mean=W, running_var=W, training=True),
    "reaches over 7 positions, but the input has 5": lambda: ck.pool(IMAGE, "max", **WINDOWS, dilation=6),
    "the window on axis W is 0; it must be an integer from 1": lambda: ck.pool(
        IMAGE, "max", window=(2, 0), layout="NHWC"
    ),
    "window=(2, 2, 2) must be an int, or have one entry": lambda: ck.pool(
        IMAGE, "avg", window=(2, 2, 2), layout="NHWC"
    ),
    "the padding on axis H is -1": lambda: ck.pool(IMAGE, "avg", **WINDOWS, padding=-1),
    "layout is 'HWC'; it must be one of": lambda: ck.pool(IMAGE, "avg", window=2, layout="HWC"),
    "an average has no indices": lambda: ck.pool(IMAGE, "avg", **WINDOWS, return_indices=True),
    "needs indices=": lambda: ck.pool_backward(POOLED, "max", input_shape=IMAGE.shape, **WINDOWS),
    "indices is f16, but must be i32 or i64": lambda: ck.pool_backward(
        POOLED, "max", input_shape=IMAGE.shape, indices=POOLED, **WINDOWS
    ),
    "Pass one of shape (2, 3, 3, 8)": lambda: ck.pool_backward(POOLED, "avg", input_shape=(2, 6, 6, 8), **WINDOWS),
    "does not broadcast to the result's (6,)": lambda: ck.reduce(X, "sum", W, axes=1, epilogue=np.add),
    "has no axes to reduce, index or reshape. Use ck.fuse": lambda: ck.softmax(X, epilogue=lambda y: y / y.max()),
    "sees one element at a time": lambda: ck.gemm(X, X.T, epilogue=lambda c: c - c.mean()),
    "cannot compute in i64": lambda: ck.gemm(X, X.T, epilogue=lambda c: c.astype(np.int64) + 1),
    "out has shape (8,), but the result has shape (6, 8)": lambda: ck.softmax(X, out=W),
    "out_dtype has 2 entries for 3 result(s)": lambda: ck.layer_norm(X, return_stats=True, out_dtype=(f32, f32)),
    "dynamic='m' must list axes of x by number": lambda: ck.Softmax.like(X, dynamic="m"),
    "dynamic=2 is not an axis": lambda: ck.Softmax.like(X, dynamic=2),
    "a window needs a length that is fixed, not size1": lambda: ck.Pool.like(IMAGE, "max", **WINDOWS, dynamic=1),
    "cannot be products of run-time sizes": lambda: ck.fuse(np.ravel).like(X, dynamic=0),
    "the argument of ck.fuse is 3": lambda: ck.fuse(3),
    "may have 1024 operations": lambda: ck.fuse(lambda x: sum(x for _ in range(10**9)))(X),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_call(message):
    with pytest.raises(ck.OperandError, match=re.escape(message)):
        BAD_CALLS[message]()


def assign(x):
    x[0] = 0


def add_to_input(x):
    x += 1


def read_after_update(x):
    return (y := x * 2)[:2].__iadd__(1), y + 1


UNTRACEABLE = {
    "numpy.sort cannot be traced": lambda x: np.sort(x),
    "numpy.arctan cannot be traced": lambda x: np.arctan(x),
    "numpy.add.accumulate cannot be traced": lambda x: np.add.accumulate(x),
    "numpy.linalg.inv cannot be traced": lambda x: np.linalg.inv(x),
    "numpy.exp cannot be traced with out=": lambda x: np.exp(x, out=x),
    ".cumsum cannot be traced": lambda x: x.cumsum(-1),
    "numpy.sum cannot be traced with these arguments (got an unexpected keyword argument 'dim')": lambda x: x.sum(
        dim=-1
    ),
    "argument 'order'": lambda x: np.reshape(x, -1, order="F"),
    "only @ can be traced": lambda x: np.dot(x, x.T),
    "Pass b as [K, N]": lambda x: x @ x[:1],
    "both floats or both int8": lambda x: x @ x.T.astype(np.int8),
    "Use * with a scalar": lambda x: x @ x.sum(),
    "Use ck.where": lambda x: x if x.sum() > 0 else -x,
    "math's functions cannot take it": lambda x: x / math.sqrt(x.sum()),
    "cannot be put into a numpy array": lambda x: np.array([x, x]),
    "indexing by a tensor": lambda x: x[x > 0],
    "index 6 is outside axis 0. Use one from -6 to 5": lambda x: x[6],
    "shapes (6, 8) and (6,) do not broadcast": lambda x: x - x.mean(-1),
    "shape (6, 8) cannot be reshaped to (5, -1)": lambda x: x.reshape(5, -1),
    "cannot be joined: only axis 0 may differ": lambda x: np.concatenate([x, x.T]),
    "does not split into 3 equal parts": lambda x: np.split(x, 3, -1),
    "an array of shape (8,) that is not one of its arguments": lambda x: x * np.linspace(0, 1, 8),
    "bitwise_and needs integers": lambda x: x & 1,
    "floor_divide needs integers, not f16": lambda x: x // 2,
    "300 is not an 8-bit integer": lambda x: x.astype(i8) + 300,
    "view cannot read f16 as f32": lambda x: x.view(f32),
    "no integer type holds both": lambda x: x.astype(np.uint64) + x.astype(i8),
    "out_dtype is 'f32'; it must be left out inside": lambda x: ck.softmax(x, out_dtype="f32"),
    "axes=5 is not an axis": lambda x: ck.softmax(x, axes=5),
    "assignment to x[...] cannot be traced": assign,
    "cannot change its inputs": add_to_input,
    "shares memory with one that was updated in place": read_after_update,
}


@pytest.mark.parametrize("message", UNTRACEABLE)
def test_what_cannot_be_traced_is_named_at_its_line(message):
    function = UNTRACEABLE[message]
    line = function.__code__.co_firstlineno + (function.__name__ != "<lambda>")
    with pytest.raises(ck.OperandError, match=rf"(?s){re.escape(message)}.*test_rows_refusals.py:{line}: "):
        ck.fuse(function)(X)
