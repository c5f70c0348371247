"""Arrays as people have them: each gives numpy's answer, or a refusal that names the cause."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ck_mlir as ck
from ck_mlir import emulator
from ck_mlir.runtime import open_device

N = 12
random = np.random.default_rng(0)


@pytest.fixture(params=["cpu", "emulator:gfx942", "cuda", "hip"])
def device(request):
    try:
        return open_device(request.param).name
    except ck.DeviceError:
        if request.param in ("cuda", "hip"):
            pytest.skip(f"needs a {request.param} GPU")
        raise


def normal(*shape, dtype=np.float16):
    return random.standard_normal(shape or (N, N)).astype(dtype)


def add(c, d):
    return c + d


def exact(a, b, d=0):
    with np.errstate(invalid="ignore"):
        return np.asarray(a, np.float64) @ np.asarray(b, np.float64) + np.asarray(d, np.float64)


def assert_close(result, expected):
    assert result.shape == expected.shape
    np.testing.assert_allclose(result.astype(np.float64), expected, rtol=2e-3, atol=1e-4)


@pytest.fixture
def kernel(device):
    """One kernel serves all the awkward arrays, as their strides are left to run time."""
    op = ck.Gemm.like(normal(), normal(), normal(), epilogue=add, dynamic="mnk")
    target = open_device(device).target
    compiled = ck.compile(op, target, None if target == "cpu" else "block=64x64x64")
    return lambda *arguments, **options: compiled(*arguments, **options, device=device)


def read_only(x):
    x.flags.writeable = False
    return x


def misaligned(x):
    return np.ndarray(x.shape, x.dtype, bytearray(b"\0" + x.tobytes()), 1)


def field_of_records(x):
    records = np.zeros(x.shape, [("tag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


WRITABLE = {
    "reversed rows": lambda: normal()[::-1],
    "reversed both": lambda: normal()[::-1, ::-1],
    "odd offset": lambda: normal(N + 3, N + 5)[1 : N + 1, 3 : N + 3],
    "every third": lambda: normal(3 * N, 3 * N)[1::3, 2::3],
    "transposed": lambda: normal().T,
    "byte-swapped": lambda: normal().astype(">f2"),
    "misaligned": lambda: misaligned(normal()),
    "field of records": lambda: field_of_records(normal()),
    "subclass": lambda: normal().view(np.recarray),
}
READABLE = {
    **WRITABLE,
    "one row repeated": lambda: np.broadcast_to(normal(N), (N, N)),
    "one element repeated": lambda: np.broadcast_to(normal(1), (N, N)),
    "sliding window": lambda: np.lib.stride_tricks.sliding_window_view(normal(2 * N - 1), N),
    "read-only": lambda: read_only(normal()),
}


def memory_of(x):
    while isinstance(x.base, np.ndarray):
        x = x.base
    return x


@pytest.mark.parametrize("kind", READABLE)
def test_awkward_inputs(kernel, kind):
    inputs = [READABLE[kind]() for _ in range(3)]
    before = [x.tobytes() for x in inputs]
    assert_close(kernel(*inputs), exact(*inputs))
    assert [x.tobytes() for x in inputs] == before


@pytest.mark.parametrize("kind", WRITABLE)
def test_awkward_outputs(kernel, kind):
    inputs, out = [normal() for _ in range(3)], WRITABLE[kind]()
    old, surroundings = out.copy(), memory_of(out).tobytes()
    assert kernel(*inputs, out=out) is out
    assert_close(out, exact(*inputs))
    out[...] = old
    assert memory_of(out).tobytes() == surroundings


@pytest.mark.parametrize(
    "kinds",
    [("reversed both", "one row repeated", "byte-swapped"), ("sliding window", "field of records", "every third")],
    ids=" + ".join,
)
def test_eager_call_compiles_the_strides_in(device, kinds):
    a, b, out = (READABLE[kind]() for kind in kinds)
    assert_close(ck.gemm(a, b, out=out, device=device), exact(a, b))


@pytest.mark.parametrize(("m", "n", "k"), [(0, N, N), (N, 0, N), (N, N, 0), (0, 0, 0)])
def test_empty_arrays(kernel, m, n, k):
    inputs = normal(m, k), normal(k, n), normal(m, n)
    assert_close(kernel(*inputs), exact(*inputs))


def test_empty_arrays_in_eager_calls(device):
    assert_close(ck.gemm(normal(3, 0), normal(0, 2), device=device), np.zeros((3, 2)))
    assert ck.conv(normal(0, 5, 5, 2), normal(4, 3, 3, 2), layout="NHWC", device=device).shape == (0, 3, 3, 4)


def test_lists_are_read_as_numpy_reads_them():
    assert ck.gemm([[1.0, 2.0]], ((3.0,), (4.0,)), device="cpu").tolist() == [[11.0]]


def test_mixed_types_meet_in_the_wider(device):
    a, b, d = normal(), normal(dtype=np.float32), random.integers(-9, 9, N).astype(np.int8)
    schedule = "pipeline=iree" if device.startswith("cuda") else None
    result = ck.gemm(a, b, d, epilogue=add, device=device, schedule=schedule)
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, exact(a, b, d), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("which", [0, 1, 2], ids=["a", "b", "d"])
@pytest.mark.parametrize("view", [np.s_[:N], np.s_[1:], np.s_[N:0:-1]], ids=["same", "shifted", "reversed"])
def test_out_that_overlaps_an_input(kernel, which, view):
    inputs, memory = [normal() for _ in range(3)], normal(N + 1, N)
    inputs[which] = memory[:N]
    expected = exact(*inputs)
    assert_close(kernel(*inputs, out=memory[view]), expected)


def test_nan_and_infinity_reach_only_their_rows_and_columns(kernel):
    a, b, d = normal(), normal(), normal()
    a[1, 2], a[3, -1], b[0, 5], b[-1, 7], d[9, 9] = np.nan, np.inf, -np.inf, 0, np.inf
    expected = exact(a, b, d)
    assert np.isnan(expected[3, 7]) and np.isfinite(expected).any()
    assert_close(kernel(a, b, d), expected)


def test_subnormals_and_overflow(kernel):
    values = np.array([6e-8, -3e-6, 6e-5, 65504, -65504] * 3, np.float16)[:N]
    result = kernel(np.diag(values), np.eye(N, dtype=np.float16), np.diag(values))
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(result, np.diag(values + values))


REFUSALS = {
    "K is 12 in a but 5 in b": lambda out: ck.gemm(normal(), normal(5, N), out=out),
    "int64 is not supported": lambda out: ck.gemm([[1] * N] * N, normal(), out=out),
    "complex64 is not supported": lambda out: ck.gemm(normal(dtype="c8"), normal(), out=out),
    "object is not supported": lambda out: ck.gemm(normal(dtype=object), normal(), out=out),
    "cannot multiply i8 by f16": lambda out: ck.gemm(normal(dtype="i1"), normal(), out=out),
    "a is not a tensor": lambda out: ck.gemm([[1.0], [1.0, 2.0]], normal(), out=out),
    "not a NoneType": lambda out: ck.gemm(None, normal(), out=out),
    "not a str": lambda out: ck.gemm(normal(), normal(), "1", epilogue=add, out=out),
    "masked array": lambda out: ck.gemm(np.ma.masked_less(normal(), 0), normal(), out=out),
    "does not broadcast": lambda out: ck.gemm(normal(), normal(), normal(5), epilogue=add, out=out),
    "must be a real number": lambda out: ck.gemm(normal(), normal(), np.complex64(1j), epilogue=add, out=out),
    "too large for f32": lambda out: ck.gemm(normal(), normal(), 10**400, epilogue=add, out=out),
    "out is read-only": lambda out: ck.gemm(normal(), normal(), 1.0, epilogue=add, out=read_only(out.view())),
    "out must be 1 tensor": lambda out: ck.gemm(normal(), normal(), 1.0, epilogue=add, out=[*out]),
    "may share memory": lambda out: ck.gemm(normal(), normal(), out=np.lib.stride_tricks.as_strided(out, None, (0, 2))),
    "no truth value": lambda out: ck.gemm(normal(), normal(), epilogue=lambda c: max(c, 0), out=out),
    "no device 'gpu'": lambda out: ck.gemm(normal(), normal(), out=out, device="gpu"),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_refusal_names_the_cause_and_leaves_out_alone(cause):
    out = normal()
    before = out.copy()
    with pytest.raises(ck.Error, match=cause):
        REFUSALS[cause](out)
    np.testing.assert_array_equal(out, before)


def test_refusal_of_a_later_group_leaves_every_out_alone():
    kernel = ck.compile(ck.GroupedGemm.like([normal()], [normal()]), "gfx942", "block=64x64x64")
    outs = [np.zeros((N, N), np.float16) for _ in range(2)]
    with pytest.raises(ck.OperandError, match="read-only"):
        kernel([normal()] * 2, [normal()] * 2, out=[outs[0], read_only(outs[1])], device="emulator:gfx942")
    assert not outs[0].any()


def test_group_may_write_what_another_reads(device):
    a, b, spare = [normal(), normal()], [normal(), normal()], normal()
    expected = list(map(exact, a, b))
    schedule = None if device == "cpu" else "block=64x64x64"
    aligned = ck.gemm(a[1], np.eye(N, dtype=np.float16), device="cpu")  # which the CPU would write in place
    results = ck.grouped_gemm([a[0], aligned], b, out=[aligned, spare], device=device, schedule=schedule)
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted)
    with pytest.raises(ck.OperandError, match="out of group 0 shares memory with out of group 1"):
        ck.grouped_gemm(a, b, out=[spare, spare], device=device, schedule=schedule)


def test_threads_share_a_kernel(kernel):
    calls = [(normal(m, N), normal(), normal(m, N)) for m in range(1, 17)]
    with ThreadPoolExecutor(4) as pool:
        for inputs, result in zip(calls, pool.map(lambda x: kernel(*x), calls), strict=True):
            assert_close(result, exact(*inputs))


def test_threads_compile_at_once(device):
    def call(m):
        a, b = normal(2, m, 8), normal(2, 8, 8)
        for _ in range(3):
            assert_close(ck.contract("gmk,gkn->gmn", a, b, device=device), exact(a, b))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(call, [3, 4, 3]))


ROWS = 2**25 + 512  # of 64 elements: more than 2^31 in all, and more than 4 GiB


def test_last_rows_of_huge_tensors_on_the_emulator():
    a, out = (np.zeros((ROWS, 64), np.float16) for _ in range(2))  # only the pages that are touched take memory
    a[-64:], b = normal(64, 64), normal(64, 64)
    kernel, grid = ck.compile(ck.Gemm.like(a, b), "gfx942", "block=64x64x64"), ROWS // 64
    emulator.launch(kernel.hsaco, [a, b, out], grid=[grid], options=emulator.Options(workgroups=(grid - 1,)))
    assert_close(out[-64:], exact(a[-64:], b))


def test_huge_tensors_on_a_gpu():
    if open_device("auto").kind == "cpu" or not (torch := pytest.importorskip("torch")).cuda.is_available():
        pytest.skip("needs torch and a GPU")
    a, b = (torch.randn(rows, 64, dtype=torch.float16, device="cuda") for rows in (ROWS, 64))
    out = ck.gemm(a, b)
    for rows in np.s_[:512], np.s_[2**24 - 256 : 2**24 + 256], np.s_[-1024:]:
        assert_close(out[rows].cpu().numpy(), exact(a[rows].cpu().numpy(), b.cpu().numpy()))
    with pytest.raises(ck.OperandError, match="with run-time sizes the limit is"):
        ck.compile(ck.Gemm.like(a, b, dynamic="m"))(a, b)


ABSURD = """
import functools, resource, numpy as np, ck_mlir as ck
from ck_mlir import compiler

def huge(*shape):
    return np.broadcast_to(np.float16(1), shape)

x, image = np.ones((8, 8), "f2"), np.ones((1, 8, 8, 8), "f2")
calls = [
    lambda: ck.gemm(huge(2**40, 8), x, device=device),
    lambda: ck.gemm(huge(2**30, 8), huge(8, 2**30), device=device),
    lambda: ck.gemm(huge(2**20, 8), huge(8, 2**20), device=device),
    lambda: ck.gemm(huge(2**30, 2**20, 8, 8), x, device=device),
    lambda: ck.conv(image, image, layout="NHWC", padding=2**29, device=device),
    lambda: ck.conv(image, image, layout="NHWC", padding=10**30, device=device),
    lambda: ck.gemm(x, x, schedule=ck.Schedule(block=(65536, 65536, 65536)), device=device),
    lambda: ck.gemm(x, x, schedule="block=64x64x64,waves=4096x4096", device=device),
    lambda: ck.gemm(x, x, schedule=ck.Schedule(split_k=10**12), device=device),
    lambda: ck.gemm(x, x, epilogue=lambda c: functools.reduce(lambda y, _: y * c, range(10**12), c), device=device),
]
for device in "cpu", "emulator:gfx942":
    ck.runtime.open_device(device)
compiler.compile_module = None  # each refusal must come before the compiler is needed
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**30,) * 2)
for device in "cpu", "emulator:gfx942":
    for number, call in enumerate(calls):
        try:
            call()
        except ck.Error:
            continue
        except Exception as error:
            print(f"call {number} on {device} raised {error!r}")
        else:
            print(f"call {number} on {device} was accepted")
"""


def test_absurd_requests_are_refused_early_under_a_memory_cap():
    child = subprocess.run([sys.executable, "-c", ABSURD], capture_output=True, text=True, timeout=300)
    assert (child.stdout, child.returncode) == ("", 0), child.stderr


PARTLY_WRITTEN = """
func.func @top(%x: tensor<2x8xf32>, %out: tensor<5x8xf32> {ck.role = "output"}) -> tensor<5x8xf32> {
  %new = tensor.insert_slice %x into %out[1, 0] [2, 8] [1, 1] : tensor<2x8xf32> into tensor<5x8xf32>
  return %new : tensor<5x8xf32>
}"""


@pytest.mark.parametrize(("chip", "place"), [("cpu", "cpu"), ("gfx942", "emulator:gfx942")])
def test_linalg_by_hand_keeps_what_it_does_not_write(chip, place, tmp_path):
    ck.compile(PARTLY_WRITTEN, chip, "pipeline=iree").save(tmp_path)
    out = np.arange(80, dtype=np.float32).reshape(5, 16)[:, ::2]
    expected = out.copy()
    expected[1:3] = -1
    np.testing.assert_array_equal(ck.load(tmp_path)(np.full((2, 8), -1, np.float32), out=out, device=place), expected)
