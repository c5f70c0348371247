import os
import shutil
import subprocess
import sys
import textwrap

import pytest

from ck_mlir import emulator
from ck_mlir.errors import DeviceError
from ck_mlir.runtime import gpus, list_devices, open_device

# The stand-in, describing its GPUs as ROCm does. The offsets are those of hipDeviceProp_tR0000.
MOCK_ROCM = """
#include <string.h>
int hipInit(int), (*keep_the_dependency)(int) = hipInit;
int hipGetDeviceProperties(char *properties, int device) {
  memset(properties, 0, 652);
  *(int *)(properties + 336) = 300 + device;
  strcpy(properties + 396, "gfx942:sramecc+:xnack-");
  return 0;
}
"""


def run(script, stdin=b"", **variables):
    environment = {name: value for name, value in os.environ.items() if name != "IREE_HIP_DYLIB_PATH"}
    command = [sys.executable, "-c", textwrap.dedent(script)]
    child = subprocess.run(command, input=stdin, env=environment | variables, capture_output=True, timeout=120)
    assert child.returncode == 0, child.stderr.decode()


def test_a_device_is_opened_once_under_all_its_names():
    device = open_device("auto")
    assert device is open_device(device.name) is open_device(device.kind)
    assert device.name == next(info.name for info in list_devices() if info.available)


@pytest.mark.parametrize("name", ["gpu", "", "cpu:0", "cuda:99", "hip:99", "hip:-1", "emulator", "emulator:gfx1030", 0])
def test_unknown_device_is_refused_with_the_choices(name):
    with pytest.raises(DeviceError, match=f"{name!r}.*Use one of auto, .*cpu, .*emulator:gfx942"):
        open_device(name)


def test_list_has_every_kind():
    infos = list_devices()
    assert {info.name.partition(":")[0] for info in infos} == {"hip", "cuda", "cpu", "emulator"}
    assert [x.name for x in infos if x.name.startswith("emulator")] == [f"emulator:{x}" for x in emulator.CHIPS]


def test_stand_in_is_never_taken_for_a_gpu():
    script = """
        import os
        from ck_mlir.runtime import list_devices, open_device
        chosen = os.environ["IREE_HIP_DYLIB_PATH"]
        open_device("emulator:gfx942")
        assert os.environ["IREE_HIP_DYLIB_PATH"] == chosen
        assert open_device("auto").kind in ("cuda", "cpu")
        hip = list_devices()[0]
        assert not hip.available and "IREE_HIP_DYLIB_PATH" in hip.description
    """
    run(script, IREE_HIP_DYLIB_PATH=f"file:{emulator.hip_library().path}")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_amd_gpus_of_a_mock_rocm_beside_the_emulator(tmp_path, vmfb_for):
    library = tmp_path / "libamdhip64.so.6"
    core = shutil.copy(emulator.hip_library().path, tmp_path / "core.so")
    build = ["cc", "-shared", "-fPIC", "-o", library, "-xc", "-", "-xnone", core]
    subprocess.run(build, input=MOCK_ROCM, text=True, check=True)
    script = f"""
        import sys
        import numpy as np
        from ck_mlir.emulator import HipLibrary, hip_library
        from ck_mlir.errors import DeviceError
        from ck_mlir.runtime import gpus, open_device

        gpus._is_stand_in = lambda library: False
        rocm = HipLibrary({str(library)!r})  # loaded already, as torch's copy would be
        emulated, gpu = open_device("emulator:gfx942"), open_device("hip:2")
        assert open_device("auto").name == "hip:0"
        assert (gpu.kind, gpu.target, gpu.compute_units) == ("hip", "gfx942", 302)

        vmfb = sys.stdin.buffer.read()
        for device, library in (gpu, rocm), (emulated, hip_library()):
            module, x, y = device.load(vmfb), device.upload(np.int32([1, 2])), device.allocate(8)
            assert (y.address, 8) in library.allocations()
            try:
                module.call("scale", [device.borrow(b.address, 12, b) for b in (x, y)] + [3, 0])
            except DeviceError as error:
                assert ("hipErrorLaunchFailure" in str(error)) == (device is gpu)
            else:
                raise AssertionError("the overrun was not reported")
            reports = module.call("scale", [x, y, 2, 7 << 32])
            assert (reports is None) == (device is gpu)
            device.download(y, result := np.empty(2, np.int32))
            assert result.tolist() == [7, 14]
    """
    run(script, vmfb_for(open_device("emulator:gfx942")))


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_library_that_is_found_but_does_not_load_gets_the_loaders_error(tmp_path, monkeypatch):
    library, dependency = tmp_path / "libamdhip64.so", tmp_path / "libgone.so"
    monkeypatch.delenv("IREE_HIP_DYLIB_PATH", raising=False)
    monkeypatch.setattr(gpus, "_usual_hip_libraries", lambda: [str(tmp_path / "absent.so"), str(library)])
    with pytest.raises(DeviceError, match=r"libamdhip64\.so was not found"):
        gpus.find_amd()
    library.write_bytes(b"damaged" * 100)
    with pytest.raises(DeviceError, match=r"libamdhip64\.so does not load: .*invalid ELF header"):
        gpus.find_amd()
    for output, inputs in ((dependency, []), (library, ["-Wl,--no-as-needed", dependency])):
        subprocess.run(["cc", "-shared", "-o", output, *inputs, "-xc", os.devnull], check=True)
    dependency.unlink()
    with pytest.raises(DeviceError, match=r"does not load: .*libgone\.so: cannot open"):
        gpus.find_amd()
    monkeypatch.setenv("IREE_HIP_DYLIB_PATH", str(tmp_path))
    with pytest.raises(DeviceError, match=r"IREE_HIP_DYLIB_PATH .*libgone\.so: cannot open"):
        gpus.find_amd()
