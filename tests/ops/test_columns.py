"""im2col and col2im, against loops over the taps."""

import itertools

import numpy as np
import pytest
from formula_support import INTERPRETER, any_chip, assert_matches, run

import ck_mlir as ck
from ck_mlir.ops.conv_geometry import LAYOUTS
from conv_support import Problem, draw_problem
from support import bf16, f16, f32, i8, random, shaped, target_of, wide


def options_of(problem):
    window = [w.taps for w in problem.geometry.windows]
    return {"window": window, **{name: x for name, x in problem.keywords.items() if name != "groups"}}


def sources(problem):
    """For each element of the columns, the number of the image's element that it copies, or -1 in the padding."""
    layout, windows = problem.layout, {w.axis: w for w in problem.geometry.windows}
    numbers = np.arange(problem.x.size).reshape(problem.x.shape)
    sides = [(windows[axis].left, windows[axis].right) if axis in windows else (0, 0) for axis in layout]
    padded, parts, channel = np.pad(numbers, sides, constant_values=-1), [], layout.index("C")
    for taps in itertools.product(*(range(w.taps) for w in windows.values())):
        part = padded
        for tap, (axis, w) in zip(taps, windows.items(), strict=True):
            part = part.take(np.arange(w.outputs) * w.stride + tap * w.dilation, layout.index(axis))
        parts.append(part)
    patches = np.stack(parts, channel + layout.startswith("NC"))
    return patches.reshape(*patches.shape[:channel], -1, *patches.shape[channel + 2 :])


def check(where, problem):
    x, at = problem.x, sources(problem)
    (columns,) = run(where, ck.Im2col, x, **options_of(problem))
    np.testing.assert_array_equal(*wide(columns, np.where(at < 0, 0, x.ravel()[at])))

    given, sums = random(*at.shape, dtype=x.dtype), np.zeros(x.size + 1)
    np.add.at(sums, at, *wide(given))
    (image,) = run(where, ck.Col2im, given, input_shape=x.shape, **options_of(problem))
    assert image.dtype == x.dtype
    expected = sums[:-1].reshape(x.shape)
    assert_matches(image, expected.astype(np.int64).astype(i8) if x.dtype == i8 else expected)


@pytest.mark.draws(len(LAYOUTS))
@pytest.mark.usefixtures("device")
def test_any_geometry(seed, request):
    problem = draw_problem(seed, list(LAYOUTS)[seed % len(LAYOUTS)], (f16, f32, bf16, i8)[seed % 4], (1, 2))
    check(INTERPRETER if seed % 3 == 1 else any_chip(request, seed), problem)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_columns_times_the_weight_is_the_convolution(layout):
    problem = Problem(layout, 2, 1, 3, 4, (7, 6), (3, 2), np.float64, stride=2, padding=1)
    (columns,) = run(INTERPRETER, ck.Im2col, problem.x, **options_of(problem))
    product = np.moveaxis(columns, layout.index("C"), -1) @ problem.w.reshape(4, -1).T
    np.testing.assert_allclose(np.moveaxis(product, -1, layout.index("C")), problem.expected("forward"))


def test_on_the_cpu_for_hopper_and_by_verify(device):
    problem = Problem("NHWGC", 2, 2, 8, 1, (6, 5), (3, 2), stride=(2, 1), padding=1)
    check("cpu", problem)
    x, options = problem.x, options_of(problem)
    columns = shaped(*sources(problem).shape)
    for op in (
        ck.Im2col.like(x, **options, dynamic=0),
        ck.Col2im.like(columns, input_shape=x.shape, **options, dynamic=0),
    ):
        assert ck.compile(op, "sm_90a", sizes={"size0": 4}).schedule.pipeline == "tiled"
        ck.verify(ck.compile(op, target_of(device), sizes={"size0": 4}), device=device)


def test_refusals():
    with pytest.raises(ck.OperandError, match=r"Pass one of shape \(2, 4, 4, 72\)"):
        ck.Col2im.like(shaped(2, 4, 4, 8), input_shape=(2, 6, 6, 8), window=3, layout="NHWC")
    with pytest.raises(ck.OperandError, match="Use a smaller window"):
        ck.Im2col.like(shaped(2, 2, 8), window=3, layout="NWC")
    with pytest.raises(ck.OperandError, match="NHWGC has 5 axes"):
        ck.Im2col.like(shaped(2, 4, 4, 8), window=3, layout="NHWGC")
