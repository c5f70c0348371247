"""A machine that seems to have an AMD GPU: AMD's own HIP and ROCr, a stand-in for the kernel driver, and the emulator.

Usage: python -m real_hip.machine ROCM CHIP COMMAND...
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from real_hip import topology

HERE = Path(__file__).parent
NOT_INSTALLED = (
    "tests/real_hip is skipped: AMD's HIP is not in .rocm. Install it with .ci/install-hip, or pass --rocm=DIR."
)


def find_rocm(chosen):
    installed = HERE.parents[1] / ".rocm"
    return Path(chosen).absolute() if chosen is not None else installed if installed.exists() else None


class Machine:
    def __init__(self, rocm, chip, folder):
        assert (rocm / "lib" / "libamdhip64.so").exists(), f"{rocm} has no HIP"
        self._log = folder / "launches"
        self._log.touch()
        topology.write(folder / "topology", chip)
        emulator = ["exec", "env", "-u", "LD_PRELOAD", sys.executable, HERE / "compute_units.py", self._log]
        self._settings = {
            # The system's libstdc++, which Python's extensions would bring in first, is too old for this HIP.
            "LD_PRELOAD": f"{_build_driver(rocm, folder)} {rocm / 'lib' / 'libstdc++.so.6'}",
            "IREE_HIP_DYLIB_PATH": str(rocm / "lib"),
            "STAND_IN_TOPOLOGY": str(folder / "topology"),
            "STAND_IN_EMULATOR": shlex.join(map(str, emulator)),
            # ROCm then takes its host memory from the driver too, so that the emulator sees the kernels' arguments.
            "HSA_USERPTR_FOR_PAGED_MEM": "0",
        }

    def run(self, command, **options):
        return subprocess.run(command, env=os.environ | self._settings, **options)

    def launches(self):
        """The name and grid of each dispatch packet so far."""
        return list(map(json.loads, self._log.read_text().splitlines()))


def _build_driver(rocm, folder):
    (folder / "drm").symlink_to(rocm / "include" / "libdrm")  # where Linux's header looks for it
    library = folder / "driver.so"
    command = ["cc", "-shared", "-fPIC", "-Wall", "-Werror", "-o", library, *(HERE / "driver").glob("*.c")]
    command += [f"-isystem{x}" for x in (folder, folder / "drm", rocm / "include")]
    command += ["-D_GNU_SOURCE", f"-DGPU_ID={topology.GPU_ID}", f"-DMEMORY_BYTES={topology.MEMORY_BYTES}"]
    subprocess.run([*command, "-ldl", "-pthread"], check=True)
    return library


if __name__ == "__main__":
    rocm, chip, *command = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(Machine(Path(rocm).absolute(), chip, Path(folder)).run(command).returncode)
