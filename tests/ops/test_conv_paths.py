"""The ways to convolve other than as one plain GEMM: directly, after repacking, and with run-time sizes."""

import math

import numpy as np
import pytest
from formula_support import any_chip

import ck_mlir as ck
from c_header import BAD_SIZE, Header, uncompiled
from ck_mlir import compiler, dialects, pipelines
from ck_mlir.ops.conv_geometry import LAYOUTS
from ck_mlir.pipelines.tiled.kernels.repacking import rewrite
from ck_mlir.targets import as_target
from conv_support import DIRECTIONS, Problem, draw_problem
from support import OCP, assert_close, bf16, embedded, f16, f32, f64, i8, is_hopper, random, reseed, shaped, target_of

# The usual layouts come up most.
SOME_LAYOUTS = ("NHWC", "NCHW", "NHWC", *LAYOUTS)


def drawn(seed, salt, **options):
    """The directions take turns. Every other case leaves its sizes to run time."""
    draw = np.random.default_rng([seed, salt])
    problem = draw_problem([seed, salt], str(draw.choice(SOME_LAYOUTS)), **options)
    letters = "".join(axis for axis in "NDHW" if axis in problem.layout and draw.random() < 0.8).lower() * (seed % 2)
    return draw, problem, DIRECTIONS[seed % 3], letters


def check_at_several_sizes(kernel, problem, direction, letters, device):
    problem.check_kernel(kernel, direction, device)
    for batch, more in ((1, 3), (5, 8)) if letters else ():
        strides = [more * (w.axis.lower() in letters) for w in problem.geometry.windows]
        batch = batch if "n" in letters else problem.geometry.batch
        problem.resized(batch, [min(x, 2) for x in strides[:-1]] + strides[-1:]).check_kernel(kernel, direction, device)


def compiled(op, device, schedule=None):
    return ck.compile(op, target_of(device), schedule, sizes=dict.fromkeys(op._signature.free_sizes, 8))


@pytest.mark.draws(9)
def test_any_narrow_groups_on_a_gpu(seed, request):
    dtype = (f16, bf16, f32, f16, i8, bf16, f64, f16, OCP[0], bf16, f16)[seed % 11]
    channels = ((1,), (1, 2, 3), (4, 8), (1,))[seed % 4]
    draw, problem, direction, letters = drawn(
        seed, 1, dtype=dtype, groups=(1, 3, 8, 20), channels=channels, most_taps=5
    )
    device, op = any_chip(request, seed), problem.op(direction, dynamic=letters)
    rows, columns, run = (int(draw.choice(x)) for x in ((1, 2), (1, 3), (1, 2, 4)))
    geometry, taps = problem.geometry, math.prod(w.taps for w in problem.geometry.windows)
    splits = direction == "weight" and all(w.outputs >= w.taps for w in geometry.windows)
    splits &= math.prod(w.outputs for w in geometry.windows) * geometry.batch > taps * geometry.channels
    schedule = f"per_thread={rows}x{columns}x{run}" + f",split_k={draw.integers(1, 12)}" * splits
    has_window = any(w.outputs > 1 and w.taps > w.stride and w.size > w.reach for w in geometry.windows)
    kernel = compiled(op, device, schedule if has_window and seed % 4 else None)
    assert kernel.schedule.per_thread or not has_window or geometry.channels * geometry.filters > 2
    check_at_several_sizes(kernel, problem, direction, letters, device)


@pytest.mark.draws(6)
def test_any_merged_groups_on_a_gpu(seed, request):
    """An infinity in one group must not reach its neighbours in the tile. Only Hopper merges in every direction."""
    draw, device = np.random.default_rng([seed, 3]), any_chip(request, seed)
    direction = DIRECTIONS[seed % 3] if is_hopper(device) else "weight"
    channels = (4, 8, 16, 32) if direction == "weight" else (16, 32)
    problem = draw_problem(
        [seed, 3], str(draw.choice(["NWC", "NHWC", "NHWC"])), groups=(2, 3, 4, 7, 9), channels=channels
    )
    geometry, letters = problem.geometry, "nw" * (seed % 2)
    summed, kept = (geometry.channels, geometry.filters)[:: -1 if direction == "data" else 1]
    block = f"64x128x64,split_k={draw.integers(1, 5)}" if direction == "weight" else f"128x{64 // summed * kept}x64"
    kernel = compiled(problem.op(direction, dynamic=letters), device, f"block={block}")
    check_at_several_sizes(kernel, problem, direction, letters, device)
    problem.operands(direction)[0][..., 0] = np.inf
    result = kernel(*problem.operands(direction), device=device)
    with np.errstate(invalid="ignore"):
        expected = problem.expected(direction)
    others = np.s_[geometry.filters :] if direction == "weight" else np.s_[..., kept:]
    assert_close(result[others], expected[others], problem.terms)


@pytest.mark.parametrize(
    ("direction", "target", "tiles"), [("forward", "sm_90a", 2), ("forward", "gfx942", 8), ("weight", "gfx942", 2 * 9)]
)
def test_narrow_groups_share_a_tile(direction, target, tiles):
    op = Problem("NHWC", 1, 8, 16, 16, (8, 8), (3, 3), padding=1).op(direction)
    program = pipelines.lower(dialects.build(op), as_target(target), ck.Schedule(block=(64, 64, 64)))
    assert program.entries[0].dispatches[0].grid == tiles


@pytest.mark.parametrize(
    ("target", "channels", "is_direct"), [("sm_90a", 8, False), ("sm_90a", 4, True), ("gfx942", 8, True)]
)
def test_hopper_merges_a_filters_gradient_from_8_channels_on(target, channels, is_direct):
    op = Problem("NHWC", 2, 8, channels, channels, (8, 8), (3, 3), padding=1).op("weight")
    assert (
        bool(pipelines.ranked(dialects.build(op), as_target(target), ck.Schedule(), {})[0].schedule.per_thread)
        == is_direct
    )


@pytest.mark.draws(6)
def test_any_repacked_operands_on_a_gpu(seed, request, monkeypatch):
    monkeypatch.setattr(rewrite, "LEAST_PRODUCTS", 0)
    monkeypatch.setattr(rewrite, "LEAST_USES", 0)
    _, problem, direction, letters = drawn(
        seed, 2, dtype=(f16, bf16)[seed % 2], channels=(3, 3, 11, 16, 40), most_taps=2
    )
    device = any_chip(request, seed + 3)
    kernel = compiled(problem.op(direction, dynamic=letters), device, "block=64x64x64")
    check_at_several_sizes(kernel, problem, direction, letters, device)


@pytest.mark.parametrize(
    ("direction", "layout", "sizes", "copies"),
    [
        ("forward", "NCHW", (64, 1, 256, 256, 28, 3), "x and w"),
        ("data", "NCHW", (64, 1, 256, 256, 28, 3), "dy and w"),
        ("forward", "NHWC", (64, 1, 3, 64, 224, 7), "x and w"),
        ("weight", "NHWC", (64, 1, 3, 64, 224, 7), "x"),
        ("forward", "NHWC", (64, 1, 256, 256, 28, 3), None),
        ("forward", "NCHW", (1, 1, 16, 16, 28, 3), None),
    ],
)
def test_only_large_awkward_operands_are_repacked(direction, layout, sizes, copies):
    n, _, c, k, size, taps = sizes

    def tensor(*shape):
        return shaped(*shape) if layout == "NCHW" else shaped(shape[0], *shape[2:], shape[1])

    problem = Problem(layout, 1, 1, 1, 1, (1, 1), (1, 1), padding=taps // 2)
    problem.x, problem.w, problem.dy = tensor(n, c, size, size), tensor(k, c, taps, taps), tensor(n, k, size, size)
    note = pipelines.lower(dialects.build(problem.op(direction)), as_target("sm_90a"), ck.Schedule()).note
    assert f"repacks {copies}." in note if copies else not note


@pytest.mark.parametrize(("direction", "taps"), [("forward", 3), ("data", 5), ("weight", 3), ("forward", 7)])
def test_a_depthwise_convolution_wastes_few_instructions(direction, taps):
    problem = Problem("NHWC", 1, 64, 1, 1, (14, 14), (taps, taps), padding=taps // 2)
    with ck.record() as launches:
        problem.check(direction, device="emulator:gfx942")
    assert 64 * sum(x.instructions for x in launches) <= 6 * problem.dy.size * taps**2


@pytest.mark.parametrize(("direction", "taps"), [("forward", 1), ("weight", 1), ("forward", 4)])
def test_a_depthwise_convolution_in_which_nothing_slides_is_direct_too(direction, taps):
    problem = Problem("NHWC", 9, 16, 1, 1, (4, 4), (taps, taps))
    with ck.record() as launches:
        problem.check(direction, device="emulator:gfx942")
    assert launches[0].schedule.per_thread


@pytest.mark.parametrize(
    ("direction", "batch", "size", "taps"), [("weight", 128, 5, 7), ("forward", 128, 5, 7), ("data", 2, 40, 31)]
)
def test_a_filter_that_is_large_for_its_image_or_for_lds_stays_direct(direction, batch, size, taps):
    op = Problem("NHWC", batch, 64, 1, 1, (size, size), (taps, taps), padding=taps // 2).op(direction)
    assert pipelines.ranked(dialects.build(op), as_target("gfx942"), ck.Schedule(), {})[0].schedule.per_thread


def test_an_infinity_reaches_only_the_sums_that_it_is_in(device):
    """The last column meets the first tap only in a patch's overhang, and one group never meets another."""
    problem = Problem("NHWC", 1, 8, 1, 1, (4, 5), (3, 3), padding=1)
    problem.x[0, 1, -1, 2] = np.inf
    dw = problem.run("weight", device=device, schedule="per_thread=1x4x2")
    np.testing.assert_array_equal(np.isfinite(dw), np.isfinite(problem.expected("weight")))
    assert np.isfinite(dw[2, :, 0]).all() and np.isinf(dw[2, :, 1]).all()


def test_a_direct_convolution_fuses_what_a_gemm_does(device):
    problem, bias, shift = Problem("NHWC", 2, 12, 1, 1, (5, 7), (3, 3), padding=1), random(12), random(12)
    problem.x, _ = embedded(problem.x, (0, 1, 2, 3), 4)
    x, options = ck.elementwise(lambda x, y: x + y, problem.x, shift), {**problem.keywords, "dynamic": "nhw"}
    op = ck.Conv.like(x, problem.w, bias, problem.dy, epilogue=lambda c, b, r: ck.relu(c + b) + r, **options)
    kernel = compiled(op, device, "per_thread=2x2x4")
    assert {launch.mma_count or 0 for launch in ck.verify(kernel, device=device).launches} == {0}


@pytest.mark.parametrize(("seed", "direction"), list(enumerate(DIRECTIONS)))
def test_run_time_sizes_on_the_cpu(seed, direction):
    reseed(seed)
    problem = Problem("NWC", 2, 2, 3, 4, (9,), (3,), stride=2, padding=[(2, 0)])
    check_at_several_sizes(ck.compile(problem.op(direction, dynamic="nw"), "cpu"), problem, direction, "nw", "cpu")


def test_an_eager_loop_over_images_compiles_a_handful_of_kernels(device, monkeypatch):
    modules, compile_module = [], compiler.compile_module
    monkeypatch.setattr(compiler, "compile_module", lambda *x: modules.append(x) or compile_module(*x))
    problem = Problem("NWC", 1, 1, 16, 16, (5,), (3,))
    for number in range(12):
        problem.resized(1 + number % 3, [number]).check("data", device=device, schedule="block=64x64x64")
    assert len(modules) <= 4


def test_sizes_that_do_not_agree_are_refused(tmp_path):
    problem = Problem("NHWC", 2, 1, 16, 16, (9, 9), (3, 3), stride=2)
    kernel = uncompiled(problem.op("weight", dynamic="nhw"), schedule="block=32x32x32")
    with pytest.raises(ck.OperandError, match="out_height is 3, and for this kernel it must be 4, as height is 9"):
        kernel(problem.x, problem.dy[:, :3], device="emulator:gfx942")
    kernel = uncompiled(problem.op("forward", dynamic="nhw"), schedule="block=32x32x32")
    with pytest.raises(ck.OperandError, match="at least 1, which width=2 is too small for"):
        kernel(problem.x[:, :, :2], problem.w, device="emulator:gfx942")
    header, tensors = Header(kernel, tmp_path), {"x": 1 << 40, "w": 2 << 40, "out": 3 << 40}
    assert header.launch({**tensors, "batch": 1, "height": 9, "width": 2}) == BAD_SIZE
    assert header.launch({**tensors, "batch": 7, "height": 31, "width": 20}) == 0
    assert header.launches[0].x == math.ceil(7 * 15 * 9 / 32)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dynamic": "c"}, ck.OperandError, "must be a string of the letters n, h, w"),
        ({"schedule": "per_thread=1x4x4,block=6x4x1"}, ck.ScheduleError, "must be whole patches"),
        ({"schedule": "per_thread=8x8x8"}, ck.ScheduleError, "392 sums in each thread"),
        ({"schedule": "per_thread=1x4x4,split_k=2"}, ck.ScheduleError, "splits only a filter's gradient"),
        ({"schedule": "per_thread=1x4x4,stages=2"}, ck.ScheduleError, "no meaning for a direct convolution"),
    ],
)
def test_refusals(options, error, message):
    problem = Problem("NHWC", 2, 8, 1, 1, (9, 9), (3, 3))
    with pytest.raises(error, match=message):
        ck.compile(problem.op("forward", dynamic=options.get("dynamic", "")), "gfx942", options.get("schedule"))


def test_a_gemm_takes_no_patch():
    with pytest.raises(ck.ScheduleError, match="is for convolutions"):
        ck.compile(ck.Gemm.like(shaped(8, 8), shaped(8, 8)), "gfx942", "per_thread=1x1x1")


@pytest.mark.parametrize("where", ["gpu", "cpu"])
def test_a_strided_gradient_in_three_dimensions_takes_four_products(device, where):
    """Along one axis a tap is missing, and an infinite gradient must not meet it."""
    problem = Problem("NDHWC", 1, 1, 8, 16, (7, 4, 5), (5, 3, 3), stride=2, padding=1)
    options = {"device": "cpu"} if where == "cpu" else {"device": device, "schedule": "block=64x64x64"}
    with ck.record() as launches:
        problem.check("data", **options)
    assert where == "cpu" or len(launches) == 4
    problem.dy[0, 0, 0, 0, 0] = np.inf
    np.testing.assert_array_equal(np.isfinite(problem.run("data", **options)), np.isfinite(problem.expected("data")))
