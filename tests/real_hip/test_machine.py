"""Runs the tests that need an AMD GPU through AMD's own HIP and ROCr, on the machine of machine.py."""

import signal
import subprocess
import sys

import pytest

from real_hip import machine
from real_hip.problems import MAKERS, WIDEST_GRID
from support import ROOT

# The first launch stays within its tensors, and the second does not.
STRAY_LAUNCH = """
import numpy as np
import ck_mlir as ck
from ck_mlir.launch.loaded import LoadedProgram
from ck_mlir.runtime import open_device

x, device = np.ones((8, 8), np.float16), open_device("hip")
kernel = ck.compile(ck.Permute.like(x, (1, 0)), device.target)
launches = LoadedProgram(kernel._parts, device).launches(kernel._program.entries[0], {})
source, result = device.upload(x), device.upload(x)
launches.queue(0, [source.address, result.address], wait=True)
launches.queue(0, [source.address, result.address + 2**35], wait=True)
"""


@pytest.fixture
def gfx942(request, tmp_path):
    if not (rocm := machine.find_rocm(request.config.getoption("--rocm"))):
        pytest.skip(machine.NOT_INSTALLED)
    return machine.Machine(rocm, "gfx942", tmp_path)


def run_python(gfx942, *arguments):
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return gfx942.run([sys.executable, *arguments], cwd=ROOT, timeout=1200, **output)


def test_every_way_to_launch(gfx942, tmp_path):
    options = ["--device=hip", "--capture=sys", f"--basetemp={tmp_path / 'tests'}", "-p", "no:cacheprovider"]
    done = run_python(gfx942, "-m", "pytest", "-q", *options, "tests/real_hip/test_launches.py")
    print(done.stdout)
    summary = done.stdout.splitlines()[-1]
    assert done.returncode == 0 and "passed" in summary and "skipped" not in summary

    # Each problem came as dispatch packets: from IREE, from a stream and from the C program.
    launches = gfx942.launches()
    assert len(launches) > 3 * len(MAKERS)
    assert sum(launch["grid"] == [WIDEST_GRID, 2, 1] for launch in launches) == 3


def test_a_stray_access_ends_the_process(gfx942):
    done = run_python(gfx942, "-c", STRAY_LAUNCH)
    assert (done.returncode, len(gfx942.launches())) == (-signal.SIGABRT, 1), done.stdout
    assert "outside every allocation" in done.stdout
