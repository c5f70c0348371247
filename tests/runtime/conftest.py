import functools

import pytest

from ck_mlir.compiler import compile_module
from ck_mlir.errors import DeviceError
from ck_mlir.runtime import open_device

# y[:count] = x[:count] * (factor >> 32). The shift shows that all 64 bits of an integer arrive.
SCALE = """
func.func @scale(%x: !hal.buffer, %y: !hal.buffer, %count: i64, %factor: i64) {
  %n = arith.index_cast %count : i64 to index
  %c32 = arith.constant 32 : i64
  %high = arith.shrsi %factor, %c32 : i64
  %f = arith.trunci %high : i64 to i32
  %in = hal.tensor.import %x : !hal.buffer -> tensor<?xi32>{%n}
  %empty = tensor.empty(%n) : tensor<?xi32>
  %out = linalg.map ins(%in : tensor<?xi32>) outs(%empty : tensor<?xi32>) (%v: i32, %unused: i32) {
    %p = arith.muli %v, %f : i32
    linalg.yield %p : i32
  }
  %aliased = hal.tensor.alias %out : tensor<?xi32>{%n} to %y : !hal.buffer
  %done = hal.tensor.export %aliased : tensor<?xi32>{%n} -> !hal.buffer
  util.optimization_barrier %done : !hal.buffer
  return
}

func.func @ignore(%x: !hal.buffer, %y: !hal.buffer) {
  return
}
"""


@functools.cache
def compile_for(device, mlir):
    if device.kind == "cpu":
        flags = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
        flags += ["--iree-llvmcpu-target-cpu=host"]
    elif device.kind == "cuda":
        flags = ["--iree-hal-target-device=cuda", "--iree-cuda-target=sm_80"]
    else:
        flags = ["--iree-hal-target-device=hip", f"--iree-rocm-target={device.target}"]
    return compile_module(mlir, flags).vmfb


@pytest.fixture
def vmfb_for():
    return lambda device, mlir=SCALE: compile_for(device, mlir)


@pytest.fixture(params=["cpu", "emulator:gfx942", "cuda", "hip"])
def device(request):
    try:
        return open_device(request.param)
    except DeviceError:
        if request.param in ("cuda", "hip"):
            pytest.skip(f"needs a {request.param} GPU")
        raise


@pytest.fixture
def module(device, vmfb_for):
    return device.load(vmfb_for(device))
