"""`ck.permute`: any rank, order, strides and type, by wide accesses."""

import re

import numpy as np
import pytest

import ck_mlir as ck
from support import FNUZ, at_offset, bf16, embedded, f16, f32, f64, i8, random, reseed, shaped

CHANNELS_LAST = (0, 2, 3, 4, 1)


def assert_same_bits(result, expected):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert result.tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("shape", "axes", "dtype"),
    [
        ((2, 72, 3, 5, 8), CHANNELS_LAST, f16),
        ((2, 3, 5, 24, 20), CHANNELS_LAST, bf16),  # a run spans several pixels
        ((77, 131), (-1, 0), i8),
        ((5, 70, 33), (1, 0, 2), f64),  # the fastest axis stays
        ((3, 1, 5, 6, 7, 2), (4, 2, 0, 1, 3, 5), FNUZ[0]),
        ((), (), f32),
        ((0, 3), (1, 0), f16),
    ],
)
def test_every_bit_pattern_moves_unchanged(device, shape, axes, dtype):
    x = np.frombuffer(np.random.default_rng(0).bytes(int(np.prod(shape)) * np.dtype(dtype).itemsize), dtype)
    result = ck.permute(x.reshape(shape), axes, device=device)
    assert_same_bits(result, x.reshape(shape).transpose(axes))
    assert result.flags.c_contiguous


@pytest.mark.draws(4)
def test_random_layouts_touch_nothing_between_the_elements(some_chip, seed):
    draw = reseed(seed)
    rank = 2 + seed % 4
    shape, dtype = draw.integers(1, 2 * 9000 ** (1 / rank), rank), (f16, f32, i8)[seed % 3]
    axes, source_order, result_order = (tuple(draw.permutation(rank).tolist()) for _ in range(3))
    x, _ = embedded(random(*shape, dtype=dtype), source_order, draw.integers(9))
    padding = draw.integers(9)
    out, memory = embedded(np.zeros_like(x.transpose(axes)), result_order, padding)
    ck.permute(x, axes, out=out, device=some_chip)
    assert_same_bits(memory, embedded(x.transpose(axes), result_order, padding)[1])


@pytest.mark.parametrize("on_cpu", [False, True])
def test_the_function_works_in_f32_and_rounds_once(device, on_cpu):
    x = np.broadcast_to(random(70, 1, 24), (70, 3, 24))
    result = ck.permute(x, (2, 1, 0), lambda v: ck.relu(v) * 3, out_dtype=bf16, device="cpu" if on_cpu else device)
    assert_same_bits(result, (np.maximum(x.T.astype(f64), 0) * 3).astype(bf16))


@pytest.mark.parametrize(("channels", "offset", "load"), [(64, 0, "dwordx4"), (3, 0, "dwordx4"), (64, 2, "dword")])
def test_accesses_are_as_wide_as_alignment_allows(channels, offset, load):
    x = at_offset(shaped(2, channels, 5, 12, 20), offset)
    kernel = ck.compile(ck.Permute.like(x, CHANNELS_LAST), "gfx942")
    assert set(re.findall(r"buffer_(?:load|store)_\w+", kernel.asm)) == {f"buffer_load_{load}", "buffer_store_dwordx4"}


def test_a_transpose_moves_each_byte_once_without_bank_conflicts():
    x = random(128, 64)
    with ck.record() as launches:
        ck.permute(x, (1, 0), device="emulator:gfx942")
    (launch,) = launches
    assert (launch.global_bytes_written, launch.lds_bank_conflicts) == (x.nbytes, 0)
    assert launch.global_bytes_read < 1.05 * x.nbytes


def test_a_wave_that_is_partly_outside_the_tile_meets_the_barrier_once():
    kernel = ck.compile(ck.Permute.like(shaped(24, 40, dtype=f32), (1, 0)), "gfx908")
    assert kernel.asm.count("s_barrier") == 1
    assert ck.verify(kernel).elements == 24 * 40


def test_a_tensor_over_2_gib_is_not_addressed_through_a_buffer_descriptor():
    kernel = ck.compile(ck.Permute.like(shaped(3, 40000, 20000, dtype=i8), (0, 2, 1)), "gfx942")
    assert set(re.findall(r"(?:buffer|global)_(?:load|store)", kernel.asm)) == {"global_load", "global_store"}


def test_verify_tells_one_order_from_another(device, target):
    x = shaped(6, 6, 6)
    kernel = ck.compile(ck.Permute.like(x, (2, 0, 1), ck.sigmoid), target)
    assert ck.verify(kernel, device=device).elements == 216
    impostor = ck.Kernel(ck.Permute.like(x, (1, 2, 0), ck.sigmoid), kernel.mlir, kernel._program, kernel._binary)
    with pytest.raises(ck.VerificationError):
        ck.verify(impostor, device=device)


@pytest.mark.parametrize("axes", [(0, 0), (0,), (0, 2), (0.0, 1.0), None])
def test_axes_must_be_a_permutation(axes):
    with pytest.raises(ck.OperandError, match="each of x's 2 axes once"):
        ck.Permute.like(shaped(2, 3), axes)


@pytest.mark.parametrize(
    ("schedule", "message"),
    [("split_k=2", "no meaning"), ("block=64x64x8", "must be 1"), ("block=512x512x1", "the limit is 128")],
)
def test_schedules_that_do_not_fit_are_refused(schedule, message):
    with pytest.raises(ck.ScheduleError, match=message):
        ck.compile(ck.Permute.like(shaped(999, 999), (1, 0)), "gfx942", schedule)
