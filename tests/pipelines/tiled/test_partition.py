"""Stream-K and split-K: who does what, and that the order of workgroups changes nothing."""

import numpy as np
import pytest

import ck_mlir as ck
from support import FNUZ, OCP, assert_close, f16, f32, f64, i8, is_hopper, random, shaped, target_of, wide

EMULATOR = "emulator:gfx942"
MFMAS_PER_STEP = 4 * 8  # of a 64x64x64 tile


def steps_per_workgroup(m, n, k, stream_k):
    a, b = random(m, k), random(k, n)
    with ck.record() as launches:
        e = ck.gemm(a, b, device=EMULATOR, schedule=ck.Schedule(block=(64, 64, 64), stream_k=stream_k))
    assert_close(e, np.matmul(*wide(a, b)), k)
    assert launches[0].grid == (stream_k.grid, 1, 1)
    return [count / MFMAS_PER_STEP for count in launches[0].mma_counts]


@pytest.mark.parametrize("select", [1, 2, 4])
def test_stream_k_workgroups_differ_by_at_most_one_step(select):
    steps = steps_per_workgroup(250, 250, 300, ck.StreamK(grid=7, select=select))
    assert sum(steps) == 16 * 5
    assert max(steps) - min(steps) == 1


def test_select_0_keeps_tiles_whole():
    assert sorted(steps_per_workgroup(250, 250, 300, ck.StreamK(grid=7, select=0))) == [10] * 5 + [15] * 2


def test_one_tile_with_a_long_k_is_shared_by_the_whole_grid():
    assert sorted(steps_per_workgroup(64, 64, 64 * 40, ck.StreamK(grid=19))) == [2] * 17 + [3] * 2


def test_a_grid_with_more_workgroups_than_steps():
    assert sorted(steps_per_workgroup(64, 128, 128, ck.StreamK(grid=9))) == [0] * 5 + [1] * 4


@pytest.mark.parametrize("schedule", ["block=64x64x64,stream_k=11/2", "block=64x64x64,split_k=5"])
def test_the_bits_do_not_depend_on_the_order_of_workgroups(device, schedule):
    a, b, results = random(130, 900), random(900, 120), set()
    for seed in (None, 1, 2):
        with ck.emulator_options(shuffle_seed=seed):
            e = ck.gemm(a, b, out_dtype=f32, device=device, schedule=schedule)
        results.add(e.tobytes())
    assert_close(e, np.matmul(*wide(a, b)), 900)
    assert len(results) == 1


@pytest.mark.parametrize("dtype", [f32, f64, i8, FNUZ[0], OCP[0]], ids=lambda t: np.dtype(t).name)
def test_stream_k_for_every_type_runs_the_epilogue_once(device, dtype):
    if is_hopper(device) and dtype in (f32, f64):
        pytest.skip("these take the iree pipeline on Hopper, which has no Stream-K")
    a, b = random(100, 320, dtype=dtype), random(72, 320, dtype=dtype).T
    out_dtype = {i8: np.int32, f64: f64}.get(dtype, f32)
    schedule = f"block=64x64x{128 if is_hopper(device) and dtype is i8 else 64},stream_k=3"
    e = ck.gemm(a, b, epilogue=lambda c: abs(c) + 1, out_dtype=out_dtype, device=device, schedule=schedule)
    assert_close(e, abs(np.matmul(*wide(a, b))) + 1, 320)


def test_stream_k_with_run_time_sizes(device):
    op = ck.Gemm.like(shaped(8, 8), shaped(8, 8), dynamic="mnk")
    kernel = ck.compile(op, target_of(device), "block=64x64x64,stream_k=5")
    for m, n, k in [(128, 192, 256), (64, 320, 64), (70, 50, 333), (3, 8, 8), (9, 9, 0)]:
        a, b = random(m, k), random(k, n)
        assert_close(kernel(a, b, device=device), np.matmul(*wide(a, b)), k)


def test_cks_stream_k_instance_at_a_ragged_size():
    a, b = random(300, 200), random(200, 264)
    schedule = ck.Schedule(block=(224, 256, 64), waves=(2, 2), mma=(16, 16, 16), stream_k=ck.StreamK(grid=3))
    assert_close(ck.gemm(a, b, device=EMULATOR, schedule=schedule), np.matmul(*wide(a, b)), 200)


@pytest.mark.parametrize("chip", ["gfx908", "gfx90a", "gfx942", "gfx950", "sm_90a"])
def test_defaults_divide_k_only_when_tiles_leave_the_chip_idle(chip):
    from ck_mlir import dialects, pipelines, targets

    def divides_k(m, n, k):
        linalg = dialects.build(ck.Gemm.like(shaped(m, k, dtype=f16), shaped(n, k).T))
        schedule = pipelines.schedule_for(linalg, targets.as_target(chip), ck.Schedule(), {})
        return schedule.stream_k is not None or schedule.split_k > 1

    assert divides_k(32, 512, 7168)
    assert divides_k(256, 256, 32768)
    assert not divides_k(3840, 4096, 4096)
    assert not divides_k(64, 64, 64)
