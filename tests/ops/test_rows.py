"""Reductions, norms and pooling on the data and the sizes that break them, and CK's variants."""

import math

import numpy as np
import pytest
from formula_support import INTERPRETER, assert_all_match, assert_matches, run

import ck_mlir as ck
from support import OCP, bf16, f16, f32, f64, i8, is_emulated, random, shaped, target_of, wide

# Rows that are held in registers, streamed in several steps, and split across workgroups.
SCHEDULES = None, "block=2x128x1 waves=2x1", "block=1x128x1 waves=1x1 split_k=3"


@pytest.fixture(params=["gpu", "cpu"])
def where(request, device):
    return device if request.param == "gpu" else "cpu"


def softmax(x):
    with np.errstate(invalid="ignore"):
        weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def layer_norm(x, eps=1e-5):
    mean, rstd = x.mean(-1), 1 / np.sqrt(x.var(-1) + eps)
    return (x - mean[..., None]) * rstd[..., None], mean, rstd


def rms_norm(x, weight, eps=1e-6):
    return x * weight / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def check_a_mean_of_1000(where, schedule=None):
    x = random(3, 1000, dtype=f32) + 1000
    y, mean, rstd = run(where, ck.LayerNorm, x, return_stats=True, schedule=schedule)
    expected = layer_norm(*wide(x))
    assert_all_match((y, mean), expected[:2], scale=250)  # the mean's own last bits are worth 6e-5 each
    assert_matches(rstd, expected[2], slack=8)  # from the mean of squares it would be off by a few hundredths


def check_special_rows(where, schedule=None):
    x = random(7, 1000, dtype=f32)
    x[0], x[1, :900], x[2, 100:], x[3, 517], x[4, 999], x[5] = -np.inf, -np.inf, -np.inf, np.nan, np.inf, x[5] - 1e4
    assert_all_match(run(where, ck.Softmax, x, schedule=schedule), [softmax(*wide(x))], scale=0.1)


def check_ties_and_nan(where, schedule=None):
    x = np.full((5, 1000), -1, f16)
    x[1, [130, 131, 900]], x[2, [5, 640, 999]], x[3], x[4, 999] = 2, (9, np.nan, np.nan), -np.inf, 0
    results = run(where, ck.Reduce, x, "max", axes=1, return_indices=True, schedule=schedule)
    assert_all_match(results, ([-1, 2, np.nan, -np.inf, 0], [0, 130, 640, 0, 999]))


HARD_DATA = check_a_mean_of_1000, check_special_rows, check_ties_and_nan


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("check", HARD_DATA)
def test_hard_data(check, schedule, device):
    check(device, schedule)


@pytest.mark.parametrize("check", HARD_DATA)
def test_hard_data_on_the_cpu(check):
    check("cpu")


def test_a_row_of_a_million(where):
    x = random(1, 1_000_003, dtype=f32) + 3
    y, mean, rstd = run(where, ck.LayerNorm, x, return_stats=True)
    assert_all_match((y, mean, rstd), layer_norm(*wide(x)), slack=4)


def test_a_softmax_of_a_million(device):
    x = random(1_000_003, dtype=bf16)
    assert_all_match(run(device, ck.Softmax, x), [softmax(*wide(x))], scale=1e-4)


def test_rows_of_one_and_empty_axes(where):
    @ck.fuse
    def edges(x, none):
        of_ones = (
            ck.softmax(x),
            *ck.layer_norm(x, return_stats=True)[:2],
            *ck.reduce(x, "min", axes=1, return_indices=True),
        )
        return *of_ones, ck.softmax(none), ck.reduce(none, "sum", axes=1), ck.reduce(none, "mean", axes=1)

    x, column = random(5, 1), np.zeros(5)
    expected = np.ones((5, 1)), np.zeros((5, 1)), x[:, 0], x[:, 0], column, shaped(5, 0), column, column + np.nan
    assert_all_match(run(where, edges, x, shaped(5, 0)), expected)


def test_no_rows_at_run_time(device):
    x, weight, rstd = random(4, 24), random(24), random(4, dtype=f32)
    kernel = ck.compile(ck.RmsNormBackward.like(x, x, weight, rstd, dynamic=0), target_of(device))
    dx, dweight = kernel(x[:0], x[:0], weight, rstd[:0], device=device)
    assert dx.shape == (0, 24)
    assert not dweight.any()


@pytest.mark.parametrize("schedule", SCHEDULES[::2])
def test_the_same_bits_in_every_order_of_workgroups(schedule, device):
    dy, x = random(2, 70, 520, dtype=f32)
    arguments = dy, x, random(520, dtype=f32), *(t.astype(f32) for t in layer_norm(x)[1:])
    kernel = ck.compile(ck.LayerNormBackward.like(*arguments), target_of(device), schedule)
    runs = set()
    for seed in range(3):
        with ck.emulator_options(shuffle_seed=seed), ck.record() as launches:
            runs.add(b"".join(result.tobytes() for result in kernel(*arguments, device=device)))
    assert len(runs) == 1
    assert not is_emulated(device) or max(math.prod(np.ravel(launch.grid)) for launch in launches) > 2


def test_eager_calls_with_out_and_an_epilogue(device):
    x, residual = random(2, 3, 5, 72)
    weight, scale, total = random(72), random(5, 1, dtype=f32), np.zeros((72, 5, 3), f32).T
    y, returned = ck.rms_norm(
        x,
        weight,
        scale,
        0.5,
        residual=residual,
        epilogue=lambda y, scale, shift: y * scale + shift,
        out=(None, total),
        out_dtype=OCP[0],
        device=device,
    )
    exact = sum(wide(x, residual))
    assert returned is total
    assert y.dtype == OCP[0]
    assert_all_match((y, total), (rms_norm(exact, weight) * scale + 0.5, exact))


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_group_norm_with_extra_operands(layout):
    x, per_channel, per_pixel = random(2, 6, 3, 4, dtype=f32), random(6, 1, 1, dtype=f32), random(1, 3, 4, dtype=f32)
    expected = layer_norm(x.reshape(2, 3, -1).astype(f64))[0].reshape(x.shape) * per_channel + per_pixel
    if layout == "NHWC":
        x, per_channel, per_pixel, expected = (np.moveaxis(t, -3, -1) for t in (x, per_channel, per_pixel, expected))
    options = {"groups": 3, "layout": layout, "epilogue": lambda y, a, b: y * a + b}
    assert_all_match(run(INTERPRETER, ck.GroupNorm, x, None, None, per_channel, per_pixel, **options), [expected])


def test_results_lie_in_memory_as_the_input_does():
    x = shaped(2, 8, 8, 16).transpose(0, 3, 1, 2)
    assert ck.GroupNorm.like(x, groups=4)._outputs[0].strides == (1024, 1, 128, 16)
    assert ck.Pool.like(x, "max", window=2, layout="NCHW")._outputs[0].strides == (256, 1, 64, 16)


def test_the_types_of_results():
    def types(op):
        return [x.dtype.numpy for x in op._outputs]

    x, weight, rstd = shaped(4, 8, dtype=bf16), shaped(8, dtype=f32), shaped(4, dtype=f32)
    assert types(ck.LayerNorm.like(x, weight, return_stats=True)) == [bf16, f32, f32]
    assert types(ck.LayerNorm.like(x, return_stats=True, out_dtype=f16)) == [f16, f32, f32]
    assert types(ck.RmsNormBackward.like(x, x, weight, rstd)) == [bf16, f32]
    assert types(ck.Reduce.like(x, "max", return_indices=True)) == [bf16, np.int64]
    assert types(ck.Reduce.like(x, "max", return_indices=True, out_dtype=(None, np.int32))) == [bf16, np.int32]


def test_integers(device):
    @ck.fuse
    def all_kinds(x):
        extremes = (ck.reduce(x, kind, axes=1, return_indices=True) for kind in ("min", "amax"))
        pooled = ck.pool(x[None], "max", window=3, stride=1, padding=1, layout="NCW")
        return ck.reduce(x, "sum", axes=0), ck.reduce(x, "mean"), *(t for pair in extremes for t in pair), pooled[0]

    x = random(40, 300, dtype=i8)
    exact, results = x.astype(np.int64), run(device, all_kinds, x)
    padded = np.pad(exact, [(0, 0), (1, 1)], mode="edge")
    extremes = exact.min(1), exact.argmin(1), abs(exact).max(1), abs(exact).argmax(1)
    pooled = np.maximum.reduce([padded[:, tap : tap + 300] for tap in range(3)])
    assert_all_match(results, (exact.sum(0), exact.mean(), *extremes, pooled))
    assert [t.dtype for t in results] == [np.int64, f32, i8, np.int64, np.uint8, np.int64, i8]


def test_nan_in_a_window_wins_as_in_torch():
    torch = pytest.importorskip("torch")
    x = np.array([[[1, np.nan, np.nan, 5, 2, -np.inf, -np.inf, -np.inf, -np.inf]]], f32)
    expected = torch.nn.functional.max_pool1d(torch.tensor(x), 3, 2, 1, return_indices=True)
    options = {"window": 3, "stride": 2, "padding": 1, "layout": "NCW", "return_indices": True}
    assert_all_match(run(INTERPRETER, ck.Pool, x, "max", **options), [t.numpy() for t in expected])


def test_uneven_padding_and_dilated_averages():
    x, dy = np.arange(1, 7, dtype=f32).reshape(1, 6, 1), np.array([2, 4, 8, 16], f32).reshape(1, 4, 1)
    options = {"window": 2, "stride": 2, "dilation": 3, "padding": [(4, 1)], "layout": "NWC"}

    def flat(*arguments, **more):
        return [t.ravel().tolist() for t in run(INTERPRETER, *arguments, **options, **more)]

    assert flat(ck.Pool, x, "max", return_indices=True) == [[-np.inf, 2, 4, 6], [-1, 1, 3, 5]]
    assert flat(ck.Pool, x, "avg") == [[0, 1, 2.5, 4.5]]
    assert flat(ck.PoolBackward, dy, "avg", input_shape=x.shape, count_include_pad=False) == [[4, 4, 8, 4, 0, 8]]


def test_options_for_ck():
    x = np.array([[1, np.nan, 3, 3], [np.nan, -2, -7, np.nan]], f32)
    options = {"return_indices": True, "propagate_nan": False}
    assert_all_match(run(INTERPRETER, ck.Reduce, x, "amax", axes=1, **options), ([3, 7], [2, 2]))

    image, geometry = x.reshape(2, 2, 2), {"window": 2, "layout": "NWC", "global_indices": True}
    y, indices = run(INTERPRETER, ck.Pool, image, "max", **geometry, **options)
    assert (y.ravel().tolist(), indices.ravel().tolist()) == ([3, 3, -7, -2], [2, 3, 6, 5])
    (dx,) = run(INTERPRETER, ck.PoolBackward, y, "max", input_shape=image.shape, indices=indices, **geometry)
    assert dx.ravel().tolist() == [0, 0, 3, 3, 0, -2, -7, 0]

    batch, zeros = random(5, 3, dtype=f32), np.zeros(3, f32)
    running = {"running_mean": zeros, "running_var": zeros, "training": True, "momentum": 1}
    assert_matches(run(INTERPRETER, ck.BatchNorm, batch, **running, correction=0)[2], batch.astype(f64).var(0))


def test_tuning_verifies_each_candidate(device, tmp_path, monkeypatch):
    monkeypatch.setenv("CK_MLIR_CACHE_DIR", str(tmp_path))
    tuning = ck.tune(ck.Softmax.like(shaped(6, 200)), device=device, candidates=2, progress=False)
    assert [bool(trial.problem) for trial in tuning.trials] == [False, False]
