from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ck_mlir.emulator import hip_library
from ck_mlir.errors import EmulatorFault
from ck_mlir.runtime import emulator_options, open_device

pytestmark = pytest.mark.parametrize("device", ["emulator:gfx942"], indirect=True)

# One kernel stores `count` ones in a temporary that IREE allocates, and a second doubles all 64 into y.
THROUGH_A_TEMPORARY = """
!T = tensor<64xf32>
stream.executable private @ones {
  stream.executable.export public @ones workgroups() -> (index, index, index) {
    %c1 = arith.constant 1 : index
    stream.return %c1, %c1, %c1 : index, index, index
  }
  builtin.module {
    func.func @ones(%count: i32, %binding: !stream.binding) attributes {translation_info =
        #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline
                                       workgroup_size = [64, 1, 1] subgroup_size = 64>} {
      %c0 = arith.constant 0 : index
      %one = arith.constant 1.0 : f32
      %out = stream.binding.subspan %binding[%c0] : !stream.binding -> memref<64xf32, strided<[1], offset: ?>>
      %lane = gpu.thread_id x
      %n = arith.index_cast %count : i32 to index
      %stores = arith.cmpi ult, %lane, %n : index
      scf.if %stores {
        memref.store %one, %out[%lane] : memref<64xf32, strided<[1], offset: ?>>
      }
      return
    }
  }
}
func.func @twos(%y: !hal.buffer, %count: i64) {
  %n = arith.trunci %count : i64 to i32
  %temporary = flow.dispatch @ones::@ones(%n) : (i32) -> !T
  %out = arith.addf %temporary, %temporary : !T
  %aliased = hal.tensor.alias %out : !T to %y : !hal.buffer
  %done = hal.tensor.export %aliased : !T -> !hal.buffer
  util.optimization_barrier %done : !hal.buffer
  return
}
"""


def twos(module, count):
    buffer, result = module.device.allocate(256), np.empty(64, np.float32)
    reports = module.call("twos", [buffer, count])
    module.device.download(buffer, result)
    return result, reports


@pytest.fixture
def two_kernels(device, vmfb_for):
    return device.load(vmfb_for(device, THROUGH_A_TEMPORARY))


def test_every_launch_is_reported(two_kernels):
    for _ in range(2):
        _, reports = twos(two_kernels, 64)
        assert [report.name == "ones" for report in reports] == [True, False]


def test_kernel_that_writes_nothing_cannot_pass_with_an_earlier_answer(two_kernels):
    for _ in range(3):
        assert (twos(two_kernels, 64)[0] == 2).all()
        assert np.isnan(twos(two_kernels, 0)[0]).all()
        with emulator_options(workgroups=()):
            assert np.isnan(twos(two_kernels, 64)[0]).all()


def test_options_nest_and_stay_in_their_block_and_thread(two_kernels):
    with emulator_options(max_instructions=1), emulator_options(checks=False):
        with pytest.raises(EmulatorFault):
            twos(two_kernels, 64)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(twos, two_kernels, 64).result()
    twos(two_kernels, 64)


def test_overrun_of_one_word_is_a_fault(device, module):
    x, y = device.upload(np.zeros(10, np.int32)), device.allocate(36)
    with pytest.raises(EmulatorFault):
        module.call("scale", [x, device.borrow(y.address, 40, y), 10, 0])
    module.call("scale", [x, y, 9, 0])


def test_module_of_another_chip_is_refused(device, vmfb_for):
    with pytest.raises(EmulatorFault, match=r"gfx942.*gfx90a"):
        open_device("emulator:gfx90a").load(vmfb_for(device))


def test_memory_goes_with_its_last_buffer(device):
    buffer = device.allocate(1001)
    allocation = (buffer.address, 1004)
    borrowed = device.borrow(buffer.address, 16, buffer)
    del buffer
    assert allocation in hip_library().allocations()
    del borrowed
    assert allocation not in hip_library().allocations()
