"""Inputs on which other kernel libraries have given their users wrong answers."""

import numpy as np
import pytest

import ck_mlir as ck
from ck_mlir.dtypes import as_dtype
from ck_mlir.signature import TensorType
from support import assert_close, bf16, f16, f32, is_emulated, is_hopper, random, shaped, target_of, wide


def ones(*shape, dtype=f16, value=1):
    return np.full(shape, value, dtype)


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"), [(128, 128, 133, f16), (128, 1024, 3, f16), (1024, 128, 1, f16), (256, 256, 4097, f32)]
)
def test_the_tail_of_k(device, m, n, k, dtype):
    schedule = "pipeline=iree" if is_hopper(device) and dtype is f32 else None
    assert (ck.gemm(ones(k, m, dtype=dtype).T, ones(n, k, dtype=dtype).T, device=device, schedule=schedule) == k).all()


def test_an_uneven_split(device):
    assert (ck.gemm(ones(1, 10001), ones(10001, 8), device=device, schedule=ck.Schedule(split_k=16)) == 10000).all()


def test_partial_sums_are_not_rounded(device):
    with ck.record() as launches:
        e = ck.gemm(ones(32, 7168, dtype=bf16), ones(512, 7168, dtype=bf16, value=1.0078125).T, device=device)
    assert (e == 7232).all()
    assert launches[0].schedule.split_k > 1


def test_partial_sums_of_a_weight_gradient_are_not_rounded(device):
    x, dy = ones(8, 16, 16, 16, 16, dtype=bf16), ones(8, 16, 16, 16, 16, dtype=bf16, value=1.0625)
    dw = ck.conv_backward_weight(
        x, dy, weight_shape=(16, 1, 1, 1, 16), layout="NDHWC", device=device, schedule="split_k=64"
    )
    assert (dw == 34816).all()


def test_an_empty_group(device):
    es = ck.grouped_gemm(
        [ones(m, 192, dtype=bf16) for m in (0, 1, 37)], [ones(192, 4096, dtype=bf16)] * 3, device=device
    )
    assert [e.shape for e in es] == [(0, 4096), (1, 4096), (37, 4096)]
    assert all((e == 192).all() for e in es)


def test_inputs_that_no_tap_reaches_get_zero(device):
    dx, expected = ones(2, 5, 7, 8, dtype=bf16, value=99), np.zeros((2, 5, 7, 8))
    dy, w = ones(2, 3, 4, 16, dtype=bf16), ones(16, 1, 1, 8, dtype=bf16)
    ck.conv_backward_data(dy, w, input_shape=dx.shape, stride=2, layout="NHWC", out=dx, device=device)
    expected[:, ::2, ::2] = 16
    np.testing.assert_array_equal(dx.astype(f32), expected)


def test_a_printed_schedule_gives_the_same_kernel():
    op = ck.Gemm.like(shaped(4096, 7168), shaped(2112, 7168).T)
    kernel = ck.compile(op, "gfx942")
    assert ck.compile(op, "gfx942", ck.Schedule.parse(str(kernel.schedule))).hsaco == kernel.hsaco


def last_workgroup(kernel, *tensors):
    """Run only the last tile, on arrays whose untouched pages cost no memory."""
    from ck_mlir import emulator

    (dispatch,) = kernel._program.entries[0].dispatches
    grid = dispatch.grid.evaluate({})
    options = emulator.Options(workgroups=(grid - 1,))
    emulator.launch(kernel.hsaco, tensors, grid=(grid, 1, 1), block=(dispatch.threads, 1, 1), options=options)


def test_a_gemm_with_offsets_past_2_to_the_31():
    m, n, k, stride = 512, 64, 64, 2**25 + 2**20
    storage, b, out = np.zeros(k * stride, bf16), random(k, n, dtype=bf16), np.zeros((m, n), bf16)
    a = storage.reshape(k, stride)[:, :m].T
    a[...] = random(m, k, dtype=bf16)
    op = ck.Gemm.like(TensorType(as_dtype(bf16), (m, k), (1, stride)), b)
    last_workgroup(ck.compile(op, "gfx942", "block=64x64x64"), storage, b, out)
    assert_close(out[-64:], np.matmul(*wide(a[-64:], b)), k)


def test_a_conv_with_offsets_past_2_to_the_31():
    x, y = np.zeros((240, 162, 92, 1024), f16), np.zeros((240, 162, 92, 1024), f16)
    w = np.zeros((1024, 3, 3, 1024), f16)
    x[-1, -3:], w[-64:] = random(3, 92, 1024), random(64, 3, 3, 1024)
    op = ck.Conv.like(x, w, layout="NHWC", padding=1)
    last_workgroup(ck.compile(op, "gfx942", "block=64x64x64,mma=32x32x8"), x, w, y)
    corner, taps = wide(x[-1, -2:, -2:], w[-64:, :2, :2])
    assert_close(y[-1, -1, -1, -64:], np.einsum("yxc,kyxc->k", corner, taps), 4096)


@pytest.mark.parametrize(("images", "is_wide"), [(63, False), (64, True)])
def test_padding_that_takes_part_of_an_offset_past_2_to_the_31(images, is_wide):
    op = ck.Conv.like(shaped(images, 256, 256, 256), shaped(8, 3, 3, 256), layout="NHWC", padding=2)
    assert ("(!llvm.ptr<1>, i64)" in ck.compile(op, "sm_90a").stages["kernel"]) == is_wide


def test_offsets_past_2_to_the_31_on_a_gpu(device):
    if is_emulated(device):
        pytest.skip("the emulator runs chosen workgroups of such problems, in the tests above")
    torch = pytest.importorskip("torch")
    a, b = torch.randn(2**22 + 70, 1024, device="cuda").half(), torch.randn(1024, 1024, device="cuda").half()
    torch.testing.assert_close(ck.gemm(a, b)[-300:], (a[-300:].float() @ b.float()).half(), rtol=2e-3, atol=1e-2)
    x, w = a[: 240 * 162 * 92].view(240, 162, 92, 1024), torch.randn(1024, 3, 3, 1024, device="cuda").half()
    y = ck.conv(x, w, layout="NHWC", padding=1)[-1, -1, -1]
    expected = torch.einsum("yxc,kyxc->k", x[-1, -2:, -2:].double(), w[:, :2, :2].double())
    torch.testing.assert_close(y, expected.half(), rtol=2e-3, atol=5e-2)


def test_run_time_sizes_past_their_limit_are_refused(device):
    kernel = ck.compile(ck.Gemm.like(shaped(8, 64), shaped(64, 64), dynamic="m"), target_of(device), "block=64x64x64")
    with pytest.raises(ck.OperandError, match="spans 4294967296 bytes; with run-time sizes the limit is 2147483648"):
        kernel(shaped(2**25, 64), shaped(64, 64), device=device)
