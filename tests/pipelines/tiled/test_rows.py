"""Each way in which the rows family can share out its work, forced at small sizes, against float64."""

import numpy as np
import pytest
from formula_support import any_chip

import ck_mlir as ck
from ck_mlir import dialects, emulator, pipelines
from ck_mlir.ops import group_norm
from ck_mlir.pipelines.tiled.kernels.rows.geometry import Geometry
from ck_mlir.targets import as_target
from support import bf16, f16, f32, is_emulated, is_hopper, random, reseed, shaped, target_of, wide

SCHEDULES = {
    "lanes share a row": "block=16x1024x1,waves=4x1",
    "waves share a row": "block=1x1536x1,waves=6x1",
    "rows in registers": "block=128x16x1,waves=1x1",
    "steps on the shelf": "block=1x512x1,waves=1x1",
    "streamed": "block=64x64x1,waves=4x1",
    "few parts": "block=2x512x1,waves=2x1,split_k=3",
    "few parts, in steps": "block=4x64x1,waves=1x1,split_k=2",
    "many parts, some empty": "block=8x128x1,waves=1x1,split_k=11",
    "workgroups stay": "block=1x1024x1,waves=2x1,stages=2",
}


def run(op, schedule, device, *arguments):
    kernel = ck.compile(op, target_of(device), schedule)
    assert kernel.schedule.pipeline == "tiled"
    return kernel(*arguments, device=device)


def layer_norm(x, weight, bias):
    x, weight, bias = wide(x, weight, bias)
    mean, rstd = x.mean(-1, keepdims=True), 1 / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return (x - mean) * rstd * weight + bias, mean[:, 0], rstd[:, 0]


def launches(op, target, schedule=None):
    return ck.compile(op, target, schedule)._program.entries[0].dispatches


@pytest.mark.parametrize("columns", [1000, 1003], ids=["aligned", "ragged"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_layer_norm_of_data_far_from_zero(name, columns, device):
    arguments = (random(11, columns, dtype=f32) * 4 + 1000).astype(f16), random(columns), random(columns, dtype=f32)
    results = run(ck.LayerNorm.like(*arguments, return_stats=True), SCHEDULES[name], device, *arguments)
    for result, expected, tolerance in zip(results, layer_norm(*arguments), (2e-3, 1e-6, 1e-5), strict=True):
        np.testing.assert_allclose(result, expected, rtol=tolerance, atol=tolerance / 4)


@pytest.mark.parametrize(("rows", "columns"), [(23, 259), (26, 258), (None, 259)])
def test_workgroups_that_stay_shift_their_weights_for_every_ragged_row(rows, columns, device, monkeypatch):
    monkeypatch.setattr(Geometry, "workers", 3)
    monkeypatch.setattr(Geometry, "_count_resident", lambda *_: 1)
    x, weight, bias = random(24 if rows is None else rows, columns), random(columns), random(columns, dtype=f32)
    op = ck.LayerNorm.like(x, weight, bias, dynamic=() if rows else 0)
    kernel = ck.compile(op, target_of(device), "block=1x512x1,waves=1x1,stages=2")
    assert kernel.resources.lds_bytes == 512 * (2 + 4)
    for count in [rows] if rows else [24, 17, 2, 1]:
        expected = layer_norm(x[:count], weight, bias)[0]
        np.testing.assert_allclose(kernel(x[:count], weight, bias, device=device), expected, rtol=2e-3, atol=5e-4)


def test_a_row_on_the_shelf_is_read_once():
    x = random(2, 20000)
    with ck.record() as log:
        run(ck.Softmax.like(x), "block=1x2048x1,waves=4x1", "emulator:gfx942", x)
    assert [(launch.global_bytes_read, launch.lds_bank_conflicts) for launch in log] == [(x.nbytes, 0)]


def test_group_norm_with_contiguous_channels_sums_each_channel_first(device, monkeypatch):
    monkeypatch.setattr(group_norm, "_MANY_ELEMENTS", 1)
    x, dy, weight = (random(2, 35, 24, dtype=f32) * 4 + 1000).astype(f16), random(2, 35, 24), random(24, dtype=f32)
    groups, g = (value.reshape(2, 35, 4, 6) for value in wide(x, dy * weight))
    rstd = 1 / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)
    normal = (groups - groups.mean((1, 3), keepdims=True)) * rstd
    dx = rstd * (g - g.mean((1, 3), keepdims=True) - normal * (g * normal).mean((1, 3), keepdims=True))
    normal = normal.reshape(x.shape)

    op = ck.GroupNorm.like(x, weight, groups=4, layout="NWC", return_stats=True)
    y, *statistics = run(op, None, device, x, weight)
    assert len(launches(op, target_of(device))) > 1
    arguments = dy, x, weight, *statistics
    gradients = run(ck.GroupNormBackward.like(*arguments, layout="NWC"), None, device, *arguments)
    expected = normal * weight, dx.reshape(x.shape), (dy * normal).sum((0, 1)), wide(dy)[0].sum((0, 1))
    for result, wanted in zip((y, *gradients), expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize("dtype", [f32, bf16])
@pytest.mark.parametrize("name", ["few parts", "many parts, some empty"])
def test_parts_of_a_softmax_merge_whatever_they_hold(name, dtype, device):
    x = random(6, 1001, dtype=f32) * 10
    x[0, :900], x[1], x[2, 700], x[3, 5], x[4] = -np.inf, -np.inf, np.inf, np.nan, x[4] - 1e30
    (exact,) = wide(x := x.astype(dtype))
    with np.errstate(invalid="ignore"):
        weights = np.exp(exact - exact.max(-1, keepdims=True))
    result = run(ck.Softmax.like(x), SCHEDULES[name], device, x).astype(float)
    np.testing.assert_allclose(result, weights / weights.sum(-1, keepdims=True), 1e-5 if dtype == f32 else 5e-3, 1e-30)


def test_columns_that_are_streamed_backwards_through_groups_of_three_runs(device):
    x = random(1, 7, 7, 12)
    groups = wide(x)[0].reshape(49, 2, 6)
    expected = (groups - groups.mean((0, 2), keepdims=True)) / groups.std((0, 2), keepdims=True)
    result = run(ck.GroupNorm.like(x, groups=2, layout="NHWC"), "block=64x32x1,waves=1x1", device, x)
    np.testing.assert_allclose(result.reshape(groups.shape), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.draws(8)
def test_any_schedule_that_the_family_considers_on_a_gpu(seed, request):
    draw, device = reseed(seed), any_chip(request, seed)
    rows, columns, size = (int(2 ** draw.uniform(0, most)) for most in (6, 12, 3.5))
    dtype, channels = (f16, bf16, f32)[draw.integers(3)], int(draw.integers(1, 13))
    x, weight, statistic = shaped(rows, columns, dtype=dtype), shaped(columns, dtype=dtype), shaped(rows, dtype=f32)
    image, layout = shaped(2, size, size, 4 * channels, dtype=dtype), ("NHWC", "NCHW")[draw.integers(2)]
    image = image if layout == "NHWC" else np.ascontiguousarray(image.transpose(0, 3, 1, 2))
    op = [
        lambda: ck.LayerNorm.like(x, weight, weight, return_stats=True),
        lambda: ck.Softmax.like(x, axes=int(draw.integers(2))),
        lambda: ck.RmsNorm.like(x, weight, residual=x),
        lambda: ck.LayerNormBackward.like(x, x, weight, statistic, statistic),
        lambda: ck.Reduce.like(x, "max", axes=int(draw.integers(2)), return_indices=True),
        lambda: ck.GroupNorm.like(image, groups=4, layout=layout),
        lambda: ck.BatchNorm.like(image, training=True, layout=layout),
        lambda: ck.Pool.like(image, "avg", window=3, stride=int(draw.integers(1, 4)), padding=1, layout=layout),
    ][seed % 8]()
    ranked = pipelines.ranked(dialects.build(op), as_target(target_of(device)), ck.Schedule(), {})
    schedule = ranked[draw.integers(len(ranked))].schedule
    ck.verify(ck.compile(op, target_of(device), schedule), device=device)


def test_the_estimate_tells_a_full_chip_from_an_idle_one():
    op = ck.Softmax.like(shaped(64, 2**20))
    assert "bound by memory" in str(ck.compile(op, "gfx942"))
    assert "bound by an idle chip" in str(ck.compile(op, "gfx942", "block=1x2048x1"))


def test_split_statistics_take_one_pass_and_an_argmax_two():
    x, many = shaped(4, 4096), SCHEDULES["many parts, some empty"]
    assert len(launches(ck.LayerNorm.like(x), "gfx942", many)) == len(launches(ck.Softmax.like(x), "gfx942", many)) == 3
    assert len(launches(ck.Reduce.like(x, "max", axes=1, return_indices=True), "gfx942", many)) == 4


def test_two_variants_keep_their_own_names_for_a_kernel_that_they_have_in_common():
    kernel = ck.compile(ck.Reduce.like(shaped(64, 8).T, "sum", axes=0, dynamic=0), "sm_90a", "block=8x32x1,split_k=9")
    assert all(f".entry {name}(" in kernel.asm for name in ("reduce_aligned_1", "reduce_1"))


def test_hopper_fills_the_shelf_asynchronously_and_compares_in_pairs():
    kernel = ck.compile(ck.Softmax.like(shaped(8, 8192, dtype=bf16)), "sm_90a", "block=1x2048x1,waves=4x1")
    assert "cp.async.cg" in kernel.asm and "max.NaN.bf16x2" in kernel.asm


def test_a_cluster_shares_a_row_in_one_launch():
    kernel = ck.compile(ck.Softmax.like(shaped(512, 131072)), "sm_90a")
    assert len(kernel.resources.kernels) == 1
    assert f".reqnctapercluster {kernel.schedule.split_k}, 1, 1" in kernel.asm


@pytest.mark.parametrize("schedule", ["block=1x512x1,waves=2x1", "block=16x64x1,waves=2x1", "block=1x64x1,split_k=4"])
def test_column_totals_ride_on_the_pass_over_rows(schedule, device):
    if "split_k" in schedule and not is_hopper(device):
        pytest.skip("only a cluster can both share a row and stay")
    rows, columns = (3000, 200) if is_hopper(device) else (5000, 40)  # more tiles than workgroups
    dy, x, weight = random(rows, columns), random(rows, columns), random(columns, dtype=f32)
    normal, *statistics = layer_norm(x, 1, 0)
    arguments = dy, x, weight, *(value.astype(f32) for value in statistics)
    op, schedule = ck.LayerNormBackward.like(*arguments), f"{schedule}{',waves=1x1' * ('split' in schedule)},stages=2"
    with ck.record() as log:
        dx, dweight, dbias = run(op, schedule, device, *arguments)
    g = wide(dy)[0] * weight
    expected = g - g.mean(-1, keepdims=True) - normal * (g * normal).mean(-1, keepdims=True)
    np.testing.assert_allclose(dx, expected * statistics[1][:, None], rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(dweight, (dy * normal).sum(0), atol=1e-3)
    np.testing.assert_allclose(dbias, wide(dy)[0].sum(0), atol=1e-3)
    if is_emulated(device):
        assert len(log) > 1
        assert not any("f16" in opcode for launch in log[1:] for opcode in launch.opcodes)  # none reads dy or x again


@pytest.mark.parametrize("columns", [512, 4096, 16384])
def test_an_aligned_rms_norm_reads_its_input_once_in_16_bytes(columns):
    """With the schedule that a full chip's worth of rows gets."""
    schedule = ck.compile(ck.RmsNorm.like(shaped(2**26 // columns, columns), shaped(columns)), "gfx942").schedule
    x, weight = random(2 * schedule.block[0], columns), random(columns)
    kernel = ck.compile(ck.RmsNorm.like(x, weight), "gfx942", schedule)
    with ck.record() as log:
        kernel(x, weight, device="emulator:gfx942")
    (launch,) = log
    assert {x for x in launch.opcodes if x.startswith(("buffer", "global"))} == {
        "buffer_load_dwordx4",
        "buffer_store_dwordx4",
    }
    rows_per_thread = max(schedule.block[0] // launch.block[0], 1)  # which share their loads of the weight
    assert launch.global_bytes_read == x.nbytes + len(x) // rows_per_thread * weight.nbytes
    assert (launch.global_bytes_written, launch.lds_bank_conflicts, kernel.resources.scratch_bytes) == (x.nbytes, 0, 0)


def test_ragged_rows_still_move_16_bytes_at_a_time():
    kernel = ck.compile(ck.Softmax.like(shaped(4096, 4099)), "gfx942", "block=1x4096x1,waves=4x1")
    stores = [x.mnemonic for x in emulator.disassemble(kernel.hsaco)["softmax"] if "buffer_store" in x.mnemonic]
    assert sorted(stores) == ["buffer_store_dwordx4", "buffer_store_dwordx4", "buffer_store_short"]


@pytest.mark.parametrize(
    ("schedule", "reason"),
    [
        ("block=3x1000x1", "cannot be dealt out evenly to 256 threads"),
        ("block=1x65536x1", "gives a thread 256 elements; the limit is 128"),
        ("block=1x1024x8", "its K must be 1"),
        ("block=1x1024x1,waves=32x1", "2048 threads"),
        ("block=1x1024x1,stages=2,split_k=2", "Use stages=1"),
        ("mma=16x16x16", "has no meaning for a function over rows"),
    ],
)
def test_a_schedule_that_does_not_fit_is_refused(schedule, reason):
    with pytest.raises(ck.ScheduleError, match=reason):
        ck.compile(ck.Softmax.like(shaped(64, 1000)), "gfx942", schedule)


def test_a_row_that_is_read_with_gaps_is_not_taken_for_a_ragged_one(device):
    x = random(3, 402, dtype=f32)
    result = run(ck.fuse(lambda x: x[:, ::2].sum(-1)).like(x), None, device, x)
    np.testing.assert_allclose(result, wide(x)[0][:, ::2].sum(-1), atol=1e-4)
