"""The stand-in HIP library, called directly and under IREE's real hip driver."""

import ctypes
import functools
import os
import signal
import threading
from ctypes import byref, c_int, c_size_t, c_void_p

import iree.compiler
import iree.runtime
import numpy as np
import pytest
from emulator.toolchain import UNLIKE_CHIPS, assemble

from ck_mlir import emulator
from ck_mlir.errors import EmulatorFault

# Odd sizes, so that IREE relies on buffer ranges, and then a row sum as a second kernel.
PROGRAM = """
func.func @main(%a: tensor<70x40xf16>, %b: tensor<40x50xf16>) -> (tensor<70x50xf32>, tensor<70xf32>) {
  %zeros = arith.constant dense<0.0> : tensor<70x50xf32>
  %c = linalg.matmul ins(%a, %b : tensor<70x40xf16>, tensor<40x50xf16>)
                     outs(%zeros : tensor<70x50xf32>) -> tensor<70x50xf32>
  %row_zeros = arith.constant dense<0.0> : tensor<70xf32>
  %sums = linalg.reduce { arith.addf } ins(%c : tensor<70x50xf32>)
                                       outs(%row_zeros : tensor<70xf32>) dimensions = [1]
  return %c, %sums : tensor<70x50xf32>, tensor<70xf32>
}
"""
A, B = (np.random.default_rng(0).integers(-8, 9, shape).astype(np.float16) for shape in ((70, 40), (40, 50)))


@pytest.fixture(scope="module")
def library() -> emulator.HipLibrary:
    return emulator.hip_library()


@pytest.fixture(scope="module")
def hip(library: emulator.HipLibrary) -> ctypes.CDLL:
    return ctypes.CDLL(library.path)


@pytest.fixture(scope="module")
def configs(library: emulator.HipLibrary) -> dict[str, iree.runtime.Config]:
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IREE_HIP_DYLIB_PATH", f"file:{library.path}")
        driver = iree.runtime._binding.create_hal_driver("hip")  # The cached one may be on real HIP.
    devices = zip(emulator.CHIPS, driver.query_available_devices(), strict=True)
    return {chip: iree.runtime.Config(device=driver.create_device(device)) for chip, device in devices}


@functools.cache
def _compiled(chip: str) -> bytes:
    return iree.compiler.compile_str(PROGRAM, extra_args=["--iree-hal-target-device=hip", f"--iree-rocm-target={chip}"])


def _invoke(config: iree.runtime.Config, chip: str) -> list[np.ndarray]:
    context = iree.runtime.SystemContext(config=config)
    context.add_vm_module(iree.runtime.VmModule.copy_buffer(context.instance, _compiled(chip)))
    return [result.to_host() for result in context.modules.module["main"](A, B)]


@pytest.mark.parametrize("chip", UNLIKE_CHIPS)
def test_an_iree_program_matches_numpy(library: emulator.HipLibrary, configs: dict, chip: str) -> None:
    with library.watch(emulator.Options()) as reports:
        c, sums = _invoke(configs[chip], chip)
    np.testing.assert_array_equal(c, A.astype(float) @ B.astype(float))
    np.testing.assert_array_equal(sums, c.sum(axis=1))
    matmul, reduction = reports
    assert matmul.mma_count * 16 * 16 * 32 >= 70 * 50 * 40
    assert (matmul.global_bytes_written, reduction.mma_count) == (c.nbytes, 0)


def test_the_device_works_again_after_a_fault(library: emulator.HipLibrary, configs: dict) -> None:
    with (
        pytest.raises(EmulatorFault, match="still running"),
        library.watch(emulator.Options(max_instructions=5)),
    ):
        _invoke(configs["gfx942"], "gfx942")
    with pytest.raises(EmulatorFault, match="is for gfx950, but the device is a gfx942"), library.watch():
        _invoke(configs["gfx942"], "gfx950")
    with library.watch():
        c, _ = _invoke(configs["gfx942"], "gfx942")
    np.testing.assert_array_equal(c, A.astype(float) @ B.astype(float))


def test_devices_have_their_chips_lds(hip: ctypes.CDLL) -> None:
    max_shared_memory, value, sizes = 74, c_int(), []
    for ordinal in range(len(emulator.CHIPS)):
        assert hip.hipDeviceGetAttribute(byref(value), max_shared_memory, ordinal) == 0
        sizes.append(value.value >> 10)
    assert sizes == [160 if chip == "gfx950" else 64 for chip in emulator.CHIPS]


@pytest.mark.parametrize("size", [100, (5 << 30) + 100])
def test_memory_starts_as_nan_and_is_given_back(library: emulator.HipLibrary, hip: ctypes.CDLL, size: int) -> None:
    block = c_void_p()
    assert hip.hipMalloc(byref(block), c_size_t(size)) == 0
    assert (block.value, size) in library.allocations()
    floats = np.frombuffer((ctypes.c_char * size).from_address(block.value), np.float32)
    floats[0] = 1
    assert np.isnan(floats[[1, len(floats) // 2, -1]]).all()
    assert hip.hipFree(block) == 0
    assert (block.value, size) not in library.allocations()
    assert ctypes.CDLL(None).msync(block, c_size_t(1), 0) == -1  # No longer mapped.


def _launch(hip: ctypes.CDLL, code: str) -> int:
    """Launch one wave from another thread, as IREE does, and return HIP's status."""
    module, function, argument, status = c_void_p(), c_void_p(), c_void_p(), []
    assert hip.hipSetDevice(emulator.CHIPS.index("gfx942")) == 0
    assert hip.hipModuleLoadData(byref(module), assemble(code)) == 0
    assert hip.hipModuleGetFunction(byref(function), module, b"test") == 0
    arguments = (c_void_p * 2)(ctypes.addressof(argument), ctypes.addressof(argument))
    worker = threading.Thread(
        target=lambda: status.append(hip.hipModuleLaunchKernel(function, 1, 1, 1, 64, 1, 1, 0, None, arguments, None))
    )
    worker.start()
    worker.join()
    hip.hipModuleUnload(module)
    return status[0]


def test_a_fault_that_nobody_watches_fails_the_launch(hip: ctypes.CDLL) -> None:
    assert (_launch(hip, "s_nop 0"), _launch(hip, "s_trap 2")) == (0, 719)


def test_ctrl_c_stops_a_launch_and_still_reaches_python(library: emulator.HipLibrary, hip: ctypes.CDLL) -> None:
    seen = []
    outer = signal.signal(signal.SIGINT, lambda *_: seen.append(True))
    try:
        with pytest.raises(EmulatorFault, match="interrupted"), library.watch():
            os.kill(os.getpid(), signal.SIGINT)
            _launch(hip, "again: s_branch again")
    finally:
        signal.signal(signal.SIGINT, outer)
    assert seen == [True]
