"""What every device must do. The GPUs' cases run where there is one."""

import subprocess
import sys
import textwrap
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from ck_mlir.errors import DeviceError
from ck_mlir.runtime import open_device


def upload(device, values):
    return device.upload(np.asarray(values, np.int32).view(np.uint8))


def download(buffer):
    values = np.empty(buffer.size // 4, np.int32)
    buffer.device.download(buffer, values.view(np.uint8))
    return values.tolist()


def scale(module, values, factor):
    result = module.device.allocate(4 * len(values))
    module.call("scale", [upload(module.device, values), result, len(values), factor << 32])
    return download(result)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


@pytest.mark.parametrize(("nbytes", "size"), [(0, 0), (1, 4), (4, 4), (1001, 1004), (1 << 22, 1 << 22)])
def test_bytes_come_back(device, nbytes, size):
    data = np.random.default_rng(0).integers(256, size=nbytes, dtype=np.uint8)
    buffer = device.upload(data)
    assert (buffer.size, buffer.address % device.alignment) == (size, 0)
    result = np.full(nbytes + 4, 7, np.uint8)
    device.download(buffer, result[:nbytes])
    np.testing.assert_array_equal(result, np.r_[data, 7, 7, 7, 7])


def test_call_writes_in_place(module):
    assert scale(module, range(100), -3) == list(range(0, -300, -3))


def test_call_takes_empty_buffers(module):
    device = module.device
    module.call("ignore", [device.borrow(0, 0, None), device.allocate(0)])


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_device_outlives_a_refused_launch(device, module):
    buffer = upload(device, [3])
    with pytest.raises(DeviceError, match="CUDA_ERROR_INVALID_VALUE"):
        module.call("scale", [buffer, buffer, 0, 0])  # a grid without workgroups
    module.call("scale", [upload(device, [4]), buffer, 1, 2 << 32])
    assert download(buffer) == [8]


def test_borrowed_memory_is_shared_and_its_owner_kept(device, module):
    whole = upload(device, [-1] * 40)
    owner = np.empty(0)
    alive = weakref.ref(owner)
    part = device.borrow(whole.address + 64, 8, owner)
    del owner
    module.call("scale", [upload(device, [1, 2]), part, 2, 5 << 32])
    assert download(whole) == [-1] * 16 + [5, 10] + [-1] * 22
    assert alive() is not None
    del part
    assert alive() is None


def test_refusals_leave_the_device_usable(device, module):
    buffer = device.allocate(128)
    stranger = open_device("emulator:gfx90a" if device.kind == "cpu" else "cpu").allocate(128)
    for action, complaint in [
        (lambda: device.allocate(1 << 60), "out of memory"),
        (lambda: device.allocate(-1), "cannot have -1 bytes"),
        (lambda: device.borrow(buffer.address + device.alignment // 2, 8, buffer), "aligned to"),
        (lambda: device.download(buffer, np.empty(129, np.uint8)), "at most 128 bytes"),
        (lambda: device.download(buffer, np.empty(8, np.uint8)[::2]), "contiguous"),
        (lambda: device.load(b"not a module" * 10), "cannot load"),
        (lambda: module.call("shift", []), "no function 'shift'"),
        (lambda: module.call("scale", [buffer]), "expected 4 arguments"),
        (lambda: module.call("scale", [buffer, buffer, 33, 0]), "length 128"),
        (lambda: module.call("scale", [stranger, buffer, 1, 0]), "cannot be used on"),
    ]:
        with pytest.raises(DeviceError, match=complaint):
            action()
    assert scale(module, [4], 2) == [8]


def test_threads_get_their_own_answers(device, module, vmfb_for):
    def work(factor):
        mine = module if factor % 2 else device.load(vmfb_for(device))
        return [scale(mine, range(50), factor) for _ in range(4)]

    with ThreadPoolExecutor(4) as pool:
        for factor, results in enumerate(pool.map(work, range(8))):
            assert results == [[factor * i for i in range(50)]] * 4


def test_dead_buffers_are_freed(device):
    data = np.ones(1 << 22, np.uint8)
    for _ in range(8):
        device.upload(data)
    before = resident_bytes()
    for _ in range(64):
        device.upload(data)
    assert resident_bytes() - before < 16 * data.size


def test_ten_thousand_calls_grow_nothing(device, module):
    if device.kind == "emulator":
        pytest.skip("too slow to emulate")
    x, y = upload(device, [1]), device.allocate(4)

    def call(times):
        for _ in range(times):
            module.call("scale", [device.borrow(x.address, 4, x), device.borrow(y.address, 4, y), 1, 0])
        return resident_bytes()

    before = call(1000)
    assert call(10_000) - before < 500_000


def run_script(device, vmfb, script):
    prologue = f"""
        import os, sys
        from ck_mlir.runtime import open_device
        vmfb = sys.stdin.buffer.read()
        def start():
            device = open_device({device.name!r})
            return device.load(vmfb), [device.allocate(64), device.allocate(64), 16, 0]
        module, arguments = start()
        module.call("scale", arguments)
    """
    source = textwrap.dedent(prologue) + textwrap.dedent(script)
    child = subprocess.run([sys.executable, "-c", source], input=vmfb, capture_output=True, timeout=120)
    return child.returncode, child.stdout.decode(), child.stderr.decode()


def test_interpreter_exits_cleanly_with_everything_alive(device, vmfb_for):
    assert run_script(device, vmfb_for(device), "arguments.append((arguments, module))") == (0, "", "")


def test_forked_child_opens_its_own_cpu(vmfb_for):
    cpu = open_device("cpu")
    script = """
        import signal, warnings
        from ck_mlir.errors import DeviceError
        warnings.simplefilter("ignore")
        if os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        signal.alarm(60)
        try:
            module.call("scale", arguments)
        except DeviceError as error:
            print(error)
        module, arguments = start()
        module.call("scale", arguments)
    """
    status, output, errors = run_script(cpu, vmfb_for(cpu), script)
    assert (status, errors) == (0, "")
    assert "forked" in output
