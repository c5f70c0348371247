"""Convolutions in every direction, rank, layout and type."""

import itertools

import numpy as np
import pytest

import ck_mlir as ck
from ck_mlir.ops.conv_geometry import LAYOUTS
from conv_support import DIRECTIONS, Problem, draw_problem
from support import FNUZ, OCP, assert_close, bf16, f16, f32, i8, is_hopper, random


@pytest.mark.draws(len(DIRECTIONS) * len(LAYOUTS))
def test_any_geometry(seed, some_chip):
    direction, layout = next(itertools.islice(itertools.cycle(itertools.product(DIRECTIONS, LAYOUTS)), seed, None))
    schedule = (None, "block=64x64x64", None, "block=64x64x64,split_k=2", "block=64x64x64,stream_k=3")[seed // 2 % 5]
    draw_problem(seed, layout).check(direction, device=some_chip, schedule=schedule)


@pytest.mark.parametrize(("size", "taps", "padding"), [(1, 1, (1, 1)), (2, 2, (2, 0))])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_filters_that_see_only_padding(device, direction, size, taps, padding):
    problem = Problem("NWC", 2, 1, 8, 8, [size], [taps], stride=3, padding=[padding])
    problem.check(direction, device=device, schedule="block=64x64x64,split_k=2")
    problem.check(direction, device="cpu")


@pytest.mark.parametrize("seed", range(30))
def test_the_reference_agrees_with_torch(seed):
    torch = pytest.importorskip("torch")
    layout = list(LAYOUTS)[seed % len(LAYOUTS)]
    problem = draw_problem(seed, layout, np.float64)
    geometry = problem.geometry

    def as_torch(array, layout):
        """[N or G*K, G*C or C, image...], whatever the layout."""
        order = [axis for axis in ("GKCZYX" if "X" in layout else "NGCKDHW") if axis in layout]
        tensor = torch.from_numpy(array).permute([layout.index(axis) for axis in order])
        return tensor.flatten(order.index("G"), order.index("G") + 1) if "G" in layout else tensor

    x, w = (as_torch(*pair).requires_grad_() for pair in ((problem.x, layout), (problem.w, geometry.weight_layout)))
    padded = torch.nn.functional.pad(x, [side for v in reversed(geometry.windows) for side in (v.left, v.right)])
    convolve = getattr(torch.nn.functional, f"conv{len(geometry.windows)}d")
    y = convolve(padded, w, None, problem.keywords["stride"], 0, problem.keywords["dilation"], geometry.groups)
    y.backward(as_torch(problem.dy, geometry.output_layout))
    layouts = geometry.output_layout, layout, geometry.weight_layout
    for direction, own, theirs in zip(DIRECTIONS, layouts, (y.detach(), x.grad, w.grad), strict=True):
        torch.testing.assert_close(as_torch(np.ascontiguousarray(problem.expected(direction)), own), theirs)


@pytest.mark.parametrize("dtype", [bf16, f32, i8, *FNUZ, OCP[0]], ids=lambda t: np.dtype(t).name)
@pytest.mark.parametrize("direction", DIRECTIONS[1:])
def test_types_backward(device, direction, dtype):
    problem = Problem("NHWGC", 2, 2, 16, 16, (6, 5), (3, 2), dtype, padding=1)
    on_hopper = "pipeline=iree" if dtype is f32 else "mma=64x64x16" if dtype in OCP else None
    problem.check(direction, device=device, schedule=on_hopper if is_hopper(device) else None)


@pytest.mark.parametrize(
    "sizes",
    [
        (2, 1, 3, 16, (12, 12), (7, 7)),
        (2, 12, 1, 1, (6, 6), (3, 3)),
        (5, 1, 8, 8, (1, 1), (3, 3)),
        (0, 1, 8, 8, (4, 4), (1, 1)),
    ],
    ids=["three channels", "depthwise", "one pixel", "no images"],
)
def test_shapes_that_ck_needs_special_instances_for(device, sizes):
    Problem("NHWC", *sizes, stride=2, padding=sizes[-1][0] // 2).check("forward", device=device)


@pytest.mark.parametrize(
    ("layout", "bias_shape"), [("NHWGC", (2, 16)), ("NGCHW", (16,)), ("NCHW", (32,)), ("NHWC", (2, 16))]
)
def test_bias_relu_add(device, layout, bias_shape):
    problem, bias = Problem(layout, 2, 2, 8, 16, (9, 16), (3, 3), padding=1), random(*bias_shape)
    y = ck.conv(
        problem.x,
        problem.w,
        bias,
        problem.dy,
        **problem.keywords,
        epilogue=lambda c, b, r: ck.relu(c + b) + r,
        device=device,
    )
    spread = {"NHWGC": (2, 16), "NGCHW": (16, 1, 1), "NCHW": (32, 1, 1), "NHWC": (32,)}[layout]
    assert_close(y, np.maximum(problem.expected("forward") + bias.reshape(spread), 0) + problem.dy, 72)


def test_bias_relu_atomic_add(device, target):
    problem, bias = Problem("NHWC", 2, 1, 8, 16, (7, 7), (3, 3), stride=2, padding=1), random(16)
    op = ck.Conv.like(
        problem.x,
        problem.w,
        bias,
        **problem.keywords,
        epilogue=lambda c, b: ck.relu(c + b),
        out=problem.dy,
        accumulate=True,
    )
    launches = ck.verify(ck.compile(op, target), device=device).launches
    assert device != "emulator:gfx942" or launches[0].opcodes["global_atomic_pk_add_f16"] > 0


def test_padding_stays_zero_under_a_function_of_the_input(device):
    problem, other = Problem("NHWC", 2, 1, 8, 16, (7, 7), (3, 3), padding=1), random(8)
    y = ck.conv(ck.elementwise(lambda x, y: x + y + 1, problem.x, other), problem.w, **problem.keywords, device=device)
    problem.x = (problem.x.astype(f32) + other + 1).astype(f16)
    assert_close(y, problem.expected("forward"), 72, scale=2)


def test_channels_last_input_gives_channels_last_output(device):
    problem = Problem("NCHW", 2, 1, 8, 16, (6, 6), (3, 3))
    problem.x = np.ascontiguousarray(problem.x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    y = problem.run("forward", device=device)
    assert y.transpose(0, 2, 3, 1).flags.c_contiguous
    assert_close(y, problem.expected("forward"), 72)


def test_backward_data_does_not_multiply_by_inserted_zeros():
    problem = Problem("NHWC", 2, 1, 64, 64, (16, 16), (3, 3), stride=2, padding=1)
    with ck.record() as launches:
        problem.check("data", device="emulator:gfx942", schedule="block=64x64x64,mma=32x32x8")
    useful = problem.dy.size * 64 * 9 / (32 * 32 * 8)
    assert sum(launch.mma_count for launch in launches) == useful


def test_backward_weight_splits_its_reduction_in_a_fixed_order(device):
    problem, results = Problem("NHWC", 4, 1, 8, 16, (32, 32), (3, 3), padding=1), set()
    for seed in (None, 1):
        with ck.record() as launches, ck.emulator_options(shuffle_seed=seed):
            dw = problem.run("weight", out_dtype=f32, device=device)
        results.add(dw.tobytes())
    assert launches[0].schedule.split_k > 1
    assert len(results) == 1
    assert_close(dw, problem.expected("weight"), problem.terms)
