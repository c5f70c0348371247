"""`time_kernel`, on the CPU and against a clock that only launches and calls advance."""

import numpy as np
import pytest

import ck_mlir as ck
from ck_mlir import timing
from ck_mlir.runtime import Device, Module, open_device

A = np.arange(32 * 32, dtype=np.float32).reshape(32, 32) % 5


@pytest.fixture
def kernel():
    return ck.compile(ck.Gemm.like(A, A.T), "cpu")


def fake_clock(monkeypatch, kernel, launch_ms, repeats):
    """A call costs 0.05 ms and its launches. Returns the number of uploads before each reading."""
    now, uploads, readings = [0.0], [], []
    call, upload = Module.call, Device.upload

    def timed_call(module, *arguments):
        now[0] += (0.05 + launch_ms * (1 if module._vmfb == kernel._binary.vmfb else 1 + repeats)) / 1e3
        return call(module, *arguments)

    monkeypatch.setattr(Module, "call", timed_call)
    monkeypatch.setattr(Device, "upload", lambda *arguments: uploads.append(1) or upload(*arguments))
    monkeypatch.setattr(timing, "perf_counter", lambda: readings.append(len(uploads)) or now[0])
    return readings


def test_neither_the_call_nor_a_copy_is_in_the_figure(monkeypatch, kernel):
    readings = fake_clock(monkeypatch, kernel, launch_ms=0.003, repeats=10)
    assert timing.time_kernel(kernel, (A, A.T), device="cpu", repeats=10) == pytest.approx(0.003)
    assert len(set(readings)) == 1


def test_a_long_call_is_timed_as_it_is(monkeypatch, kernel):
    fake_clock(monkeypatch, kernel, launch_ms=100, repeats=3)
    monkeypatch.setattr(timing, "repeating", lambda *_: pytest.fail("it was compiled again"))
    assert timing.time_kernel(kernel, (A, A.T), device="cpu", repeats=3) == pytest.approx(100, rel=0.01)


def test_the_repeating_module_launches_the_same_code_so_many_times():
    a = A.astype(np.float16)
    kernel = ck.compile(ck.Gemm.like(a, a), "gfx942")
    repeating = timing.repeating(kernel, 4)
    with ck.record() as launches:
        result = repeating(a, a, device="emulator:gfx942")
    assert len(launches) == 4 and repeating.hsaco == kernel.hsaco
    np.testing.assert_array_equal(result, A @ A)


def test_groups_scalars_and_strided_outputs_can_be_timed():
    groups, outs = [A, A[:0], A[:8]], [np.empty((m, 40), np.float32)[:, :32] for m in (32, 0, 8)]
    arguments = (groups, [A] * 3, 0.5)
    kernel = ck.compile(ck.GroupedGemm.like(*arguments, epilogue=lambda c, alpha: alpha * c, out=outs), "cpu")
    assert np.isfinite(timing.time_kernel(kernel, arguments, out=outs, device="cpu", repeats=2))


def test_a_gpu_is_given_views_of_its_own_memory(monkeypatch):
    a, emulator = A.astype(np.float16), open_device("emulator:gfx942")
    kernel = ck.compile(ck.Gemm.like(a, a), "gfx942")
    monkeypatch.setattr(emulator, "kind", "hip")
    readings = fake_clock(monkeypatch, kernel, launch_ms=10, repeats=3)
    assert timing.time_kernel(kernel, (a, a), device=emulator.name, warmup=0, repeats=3) == pytest.approx(10)
    assert len(set(readings)) == 1


def test_the_emulator_has_no_time(kernel):
    with pytest.raises(ck.DeviceError, match="no time"):
        timing.time_kernel(kernel, (A, A.T), device="emulator:gfx942")


@pytest.mark.parametrize("repeats", [0, timing.MAX_REPEATS + 1])
def test_the_number_of_launches_is_bounded(kernel, repeats):
    with pytest.raises(ck.OperandError, match="1 to 1000"):
        timing.time_kernel(kernel, (A, A.T), device="cpu", repeats=repeats)
