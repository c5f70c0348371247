"""Every way to launch, through a vendor's own library: `pytest --device hip` or `cuda`. None needs torch."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import ck_mlir as ck
from ck_mlir import timing
from ck_mlir.dtypes import as_dtype
from ck_mlir.pipelines.program import as_words
from ck_mlir.runtime import Buffer, open_device
from gpu_tensors import EmulatedGpu, EmulatedTensor
from real_hip.problems import MAKERS, WIDEST_GRID, problem
from support import f32, random

HERE = Path(__file__).parent


class BareGpu(EmulatedGpu):
    """The same tensor library on a real device, with a stream that does not wait for the default one."""

    def __init__(self, device):
        self._device = open_device(device)
        self.device, self._memory = self._device.name, self._device._memory
        with self._memory.current():
            library = self._memory.library
            self._stream = library.pointer("StreamCreateWithFlags" if library.is_hip else "StreamCreate", 1)

    def stream(self, ordinal):
        return self._stream

    def wait(self):
        with self._memory.current():
            self._memory.wait(self._stream)

    def empty(self, example, shape, strides, dtype):
        buffer = self._device.upload(np.full(np.prod(shape) * dtype.size, 0xFF, np.uint8))
        return EmulatedTensor(buffer.address, tuple(shape), tuple(strides), dtype, self.device, False, buffer)

    def put(self, x):
        buffer, strides = self._device.upload(x.ravel("K")), tuple(n // x.itemsize for n in x.strides)
        return EmulatedTensor(buffer.address, x.shape, strides, as_dtype(x.dtype), self.device, False, buffer)

    def get(self, x):
        self.wait()
        array = np.empty(x.shape, x.dtype.numpy)
        self._memory.copy(array.ctypes.data, x.address, array.nbytes, to_device=False)
        return array


@pytest.fixture
def gpu(device, monkeypatch):
    return BareGpu(device).installed(monkeypatch)


@pytest.mark.parametrize("name", MAKERS)
def test_through_irees_runtime(name, device, target):
    case = problem(name, target)
    case.check(case.kernel._run(case.arguments, None, device, poison=True))


@pytest.mark.parametrize("name", [x for x in MAKERS if x != "grouped"])
def test_on_a_stream(name, gpu, target):
    case = problem(name, target)
    arguments = [gpu.put(x) if isinstance(x, np.ndarray) else x for x in case.arguments]
    case.check(gpu.get(case.kernel.enqueue(*arguments)))


def test_groups_on_a_stream(gpu, target):
    """`enqueue` refuses groups, but they are timed in this way."""
    case = problem("grouped", target)
    results = [np.full(x.shape, np.nan, np.float16) for x in case.expected]
    staged = case.kernel._run._stage(case.arguments, results, gpu.device, poison=True)[0]
    ((entry, sizes, values),) = staged.invocations
    words = as_words(entry.arguments, [x.address if isinstance(x, Buffer) else x for x in values])
    staged.loaded.launches(entry, sizes).queue(gpu.stream(0), words, wait=True)
    staged.finish()
    case.check(results)


def test_the_problems_cover_what_they_are_named_for(target):
    def entry(name):
        return problem(name, target).kernel._program.entries[-1]

    assert all(entry(x).workspaces and len(entry(x).dispatches) > 1 for x in ("split_k", "column_sums"))
    (dispatch,) = entry("folded").dispatches
    assert dispatch.grid_xy == (WIDEST_GRID, 2)


def test_the_iree_pipeline(device):
    a, b = random(32, 32), random(32, 32)
    result = ck.gemm(a, b, out_dtype=f32, schedule="pipeline=iree", device=device)
    np.testing.assert_allclose(result, a.astype(float) @ b.astype(float), atol=1e-4)


def test_the_stopwatch_replays_a_graph(device, target):
    """Only the graph's launches write the result."""
    case = problem("split_k", target)
    result = np.full(case.expected[0].shape, np.nan, np.float16)
    staged = case.kernel._run._stage(case.arguments, result, device, poison=True)[0]
    milliseconds = timing._by_device(staged, repeats=1)
    staged.finish()
    case.check(result)
    assert np.isfinite(milliseconds)


def test_a_c_program_built_from_the_headers(device, target, tmp_path):
    cases = {name: problem(name, target) for name in MAKERS}
    for name, case in cases.items():
        case.kernel.save(tmp_path / name, header=name)
        arrays = [x for argument in case.arguments for x in (argument if isinstance(argument, list) else [argument])]
        for number, array in enumerate(x for x in arrays if isinstance(x, np.ndarray)):
            array.ravel("K").tofile(tmp_path / name / f"in{number}")
        for number, expected in enumerate(case.expected):
            np.full(expected.shape, np.nan, arrays[0].dtype).tofile(tmp_path / name / f"out{number}")

    subprocess.run([*build_command(device), "-I.", "-o", "program"], cwd=tmp_path, check=True)
    subprocess.run(["./program"], cwd=tmp_path, check=True)

    for name, case in cases.items():
        dtype, files = case.kernel._program.signature.outputs[0].dtype.numpy, sorted((tmp_path / name).glob("out*"))
        case.check([np.fromfile(x, dtype).reshape(y.shape) for x, y in zip(files, case.expected, strict=True)])


def build_command(device):
    """It links the very library that this process has loaded."""
    is_hip = open_device(device).kind == "hip"
    library = re.search(rf"/.*/{'libamdhip64' if is_hip else 'libcuda'}\.so.*", Path("/proc/self/maps").read_text())[0]
    if not is_hip:
        return ["nvcc", HERE / "program.c", "-Xlinker", library]
    strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    # The library may have been linked against a newer libstdc++ than the compiler's, and finds that by itself.
    linking = [library, f"-Wl,-rpath,{Path(library).parent},--allow-shlib-undefined"]
    return ["cc", *strict, f"-I{HERE / 'include'}", HERE / "program.c", *linking]
