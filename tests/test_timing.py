"""`time_kernel`, against clocks that only launches advance."""

import numpy as np
import pytest

import ck_mlir as ck
from ck_mlir import compiler, timing
from ck_mlir.runtime import Device, Module, open_device

A = np.arange(32 * 32, dtype=np.float32).reshape(32, 32) % 5


@pytest.fixture
def kernel():
    return ck.compile(ck.Gemm.like(A, A.T), "cpu")


class Graphs:
    """HIP's graphs and events, which the emulator lacks. A launch that is replayed takes 3 microseconds."""

    def __init__(self, call):
        self._call, self._captured, self._is_capturing, self._now = call, [], False, 0.0
        self._times, self.alive = [], 0

    def __call__(self, name, *arguments):
        self.alive += name in ("StreamCreateWithFlags", "StreamEndCapture", "GraphInstantiateWithFlags")
        self.alive += (name == "EventCreateWithFlags") - name.endswith("Destroy")
        if name in ("StreamBeginCapture", "StreamEndCapture"):
            self._is_capturing = name == "StreamBeginCapture"
        elif name == "ModuleLaunchKernel" and self._is_capturing:
            self._captured.append(arguments)
        elif name == "GraphLaunch":
            for launch in self._captured:
                self._call("ModuleLaunchKernel", *launch)
                self._now += 0.003
        elif name == "EventRecord":
            self._times.append(self._now)
        elif name == "EventElapsedTime":
            arguments[0]._obj.value = self._times[1] - self._times[0]
        elif not name.startswith("Graph"):
            self._call(name, *arguments)


@pytest.fixture
def timed_gpu(monkeypatch):
    """The emulator, passing for hardware that has a clock."""
    device = open_device("emulator:gfx942")
    graphs = Graphs(device._memory.library.call)
    monkeypatch.setattr(device, "kind", "hip")
    monkeypatch.setattr(device._memory.library, "call", graphs)
    yield device
    assert graphs.alive == 0


@pytest.mark.parametrize("grouped", [False, True])
def test_a_gpu_times_the_kernels_that_a_call_runs(timed_gpu, grouped, monkeypatch):
    a = A.astype(np.float16)
    like, arguments = (ck.GroupedGemm.like, ([a, a[:8]], [a, a], 0.5)) if grouped else (ck.Gemm.like, (a, a, 0.5))
    schedule = "block=32x32x16" if grouped else "block=32x32x16,split_k=2"
    kernel = ck.compile(like(*arguments, epilogue=lambda c, alpha: alpha * c), "gfx942", schedule)
    monkeypatch.setattr(compiler, "compile_module", None)
    taken = timing.time_kernel(kernel, arguments, device=timed_gpu.name, warmup=0, repeats=2)
    assert taken == pytest.approx(0.003 * len(kernel._program.entries[0].dispatches))


def test_the_replayed_launches_compute_the_result(timed_gpu):
    a, total = A.astype(np.float16), np.zeros((32, 32), np.float32)
    kernel = ck.compile(ck.Gemm.like(a, a, out=total, accumulate=True), "gfx942", "block=32x32x16")
    staged = kernel._run.stage((a, a), total, timed_gpu.name)
    timing._by_device(staged, 3)
    staged.finish()
    np.testing.assert_array_equal(total, 6 * A @ A)


def test_the_host_times_calls_and_no_copy(monkeypatch, kernel):
    now, call, upload = [0.0], Module.call, Device.upload

    def taking(seconds, function):
        def timed(*arguments):
            now[0] += seconds
            return function(*arguments)

        return timed

    monkeypatch.setattr(Module, "call", taking(0.002, call))
    monkeypatch.setattr(Device, "upload", taking(1, upload))
    monkeypatch.setattr(timing, "perf_counter", lambda: now[0])
    monkeypatch.setattr(compiler, "compile_module", None)
    assert timing.time_kernel(kernel, (A[::-1], A.T), device="cpu", repeats=10) == pytest.approx(2)
    assert now[0] > 1


def test_groups_scalars_and_strided_outputs_can_be_timed():
    groups, outs = [A, A[:0], A[:8]], [np.empty((m, 40), np.float32)[:, :32] for m in (32, 0, 8)]
    arguments = (groups, [A] * 3, 0.5)
    kernel = ck.compile(ck.GroupedGemm.like(*arguments, epilogue=lambda c, alpha: alpha * c, out=outs), "cpu")
    assert np.isfinite(timing.time_kernel(kernel, arguments, out=outs, device="cpu", repeats=2))


@pytest.mark.parametrize("schedule", ["pipeline=tiled", "split_k=2", "pipeline=iree"])
def test_a_real_clock_gives_a_time(device, target, schedule):
    if device.startswith("emulator"):
        pytest.skip("needs a GPU")
    a = np.ones((256, 256), np.float16)
    taken = timing.time_kernel(ck.compile(ck.Gemm.like(a, a), target, schedule), (a, a), device=device)
    assert np.isfinite(taken) and taken > 0


def test_the_emulator_has_no_time(kernel):
    with pytest.raises(ck.DeviceError, match="no time"):
        timing.time_kernel(kernel, (A, A.T), device="emulator:gfx942")


@pytest.mark.parametrize("repeats", [0, timing.MAX_REPEATS + 1])
def test_the_number_of_launches_is_bounded(kernel, repeats):
    with pytest.raises(ck.OperandError, match="1 to 1000"):
        timing.time_kernel(kernel, (A, A.T), device="cpu", repeats=repeats)
