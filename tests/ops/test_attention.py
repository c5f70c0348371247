"""`ck.attention`, against a float64 softmax."""

import re
import warnings

import ml_dtypes
import numpy as np
import pytest
from attention_support import dense

import ck_mlir as ck
from ck_mlir import dialects
from support import bf16, embedded, f16, f32, is_emulated, random, shaped, wide

pytestmark = pytest.mark.filterwarnings("error")  # such as a spill, or the iree pipeline


def reference(q, k, v, bias=0, scale=None, causal=False):
    """The result, and the same average of the values' magnitudes."""
    q, k, v, bias = wide(q, k, v, bias)
    scores = (q.shape[-1] ** -0.5 if scale is None else scale) * q @ k.swapaxes(-1, -2) + bias
    if causal:
        ahead = k.shape[-2] - q.shape[-2] if causal == "bottom_right" else 0
        scores = np.where(np.tri(*scores.shape[-2:], ahead, dtype=bool), scores, -np.inf)
    with np.errstate(invalid="ignore"):
        weights = np.nan_to_num(np.exp(scores - np.logaddexp.reduce(scores, axis=-1, keepdims=True)))
    return weights @ v, weights @ np.abs(v)


def check(device, q, k, v, *, out=None, schedule=None, **options):
    """The weights and the result are each rounded once. The rest covers f32 scores, and gfx90a's flushing."""
    result = ck.attention(q, k, v, **options, out=out, device=device, schedule=schedule)
    expected, magnitude = reference(q, k, v, **options)
    assert result.shape == expected.shape
    limit = float(ml_dtypes.finfo(q.dtype).eps) / 2 * (magnitude + np.abs(expected)) + 1e-3
    np.testing.assert_array_less(np.abs(result.astype(np.float64) - expected), limit)
    return result


def operands(queries, keys, size=64, value_size=64, dtype=f16, batch=(1, 2)):
    shapes = (queries, size), (keys, size), (keys, value_size)
    return [random(*batch, *shape, dtype=dtype) for shape in shapes]


@pytest.fixture(params=["gfx908", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", "cpu"])
def everywhere(request, device):
    if is_emulated(device):
        return request.param if request.param == "cpu" else f"emulator:{request.param}"
    return device


def test_hard_scores_on_every_chip(everywhere):
    """One kernel, since the scale is a run-time value. With 30, scores reach a thousand."""
    q, k, v = operands(77, 1025, 40, 48)
    bias = np.where(random(1, 1, 77, 1025) > 0, -np.inf, random(1, 1, 77, 1025)).astype(f32)
    bias[..., 5, :] = -np.inf
    bias[..., 7, :1024] = -np.inf  # nothing to see until the last tile
    bias[..., 7, 1024] = 0
    bias[..., 9, :200] = -1e9  # as a mask is often written
    for scale in (0.125, 30.0, -1.0):
        result = check(everywhere, q, k, v, bias=bias, scale=scale)
        assert not result[..., 5, :].any()
        np.testing.assert_array_equal(result[..., 7, :], v[..., 1024, :])


@pytest.mark.parametrize(
    ("chip", "queries", "keys", "size", "value_size", "dtype", "causal", "schedule"),
    [
        ("gfx942", 1, 1, 32, 32, f16, False, None),
        ("gfx942", 1025, 77, 32, 33, bf16, True, None),
        ("gfx90a", 130, 200, 128, 96, bf16, True, "block=128x32x128"),
        ("gfx950", 130, 77, 72, 128, f16, True, "block=128x32x128"),
        ("gfx1100", 77, 130, 128, 64, bf16, True, None),
        ("cpu", 1, 77, 33, 128, bf16, False, None),
        ("cpu", 130, 77, 64, 32, f16, True, None),
    ],
)
def test_sizes_and_types(device, chip, queries, keys, size, value_size, dtype, causal, schedule):
    device = "cpu" if chip == "cpu" else f"emulator:{chip}" if is_emulated(device) else device
    check(device, *operands(queries, keys, size, value_size, dtype), causal=causal, schedule=schedule)


def test_any_strides_and_nothing_written_between_the_rows(device):
    q, k, v = operands(70, 90, 48, 40, batch=(2, 3))
    (q, _), (k, _) = embedded(q, (0, 2, 1, 3), 8), embedded(k, (1, 0, 3, 2), 6)
    v = np.broadcast_to(embedded(v[:, :1], (0, 1, 3, 2), 1)[0], v.shape)
    out, memory = embedded(np.zeros((2, 3, 70, 40), f32), (0, 2, 1, 3), 3)
    check(device, q, k, v, bias=random(2, 1, 1, 90, dtype=bf16), out=out)
    assert np.isnan(memory).sum() == memory.size - out.size


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (5, 1), (3, 0)])
def test_the_least_sizes_with_every_result(device, queries, keys):
    problem = dense(2, (4, 2), queries, keys, (16, 16), causal=True, sinks=random(4))
    problem.check(device)
    problem.check_gradients(device)


@pytest.mark.parametrize(
    ("chip", "schedule"), [("sm_90a", "block=64x32x128"), ("gfx1201", "block=64x64x128,waves=2x1")]
)
def test_a_block_that_is_given_is_taken_if_it_can_be(chip, schedule):
    """wgmma cannot read these values, and the Radeon's registers are only estimated to be too few."""
    q, v = shaped(200, 128), shaped(96, 200).T
    with warnings.catch_warnings(action="ignore"):
        assert (
            ck.compile(ck.Attention.like(q, q, v), chip, schedule).schedule.block == ck.Schedule.parse(schedule).block
        )


def test_a_chunk_of_queries_on_a_long_sequence_splits_its_keys(device):
    with ck.record() as launches:
        dense(1, (2, 1), 70, 2000, (32, 32), causal="bottom_right").check(device)
    assert launches[0].schedule.split_k > 1


def test_no_keys_give_zeros(device):
    result = ck.attention(*operands(5, 0), out=np.ones((1, 2, 5, 64), f16), device=device)
    assert not result.any()


@pytest.mark.parametrize(("queries", "keys"), [(3, 150), (150, 70)])
def test_a_mask_aligned_to_the_bottom_right(device, queries, keys):
    """With more queries than keys, the first ones see none."""
    q, k, v = operands(queries, keys, 32, 32, batch=())
    result = check(device, q, k, v, causal="bottom_right", schedule="block=64x32x32")
    assert not result[: max(queries - keys, 0)].any()


def test_true_is_top_left():
    q, k, v = operands(3, 9)
    ops = [ck.Attention.like(q, k, v, causal=x) for x in (True, "top_left", "bottom_right", False)]
    assert ops[0] == ops[1] and len(set(ops)) == 3


def test_tiles_beyond_the_causal_edge_are_skipped():
    with ck.record() as launches:
        check("emulator:gfx942", *operands(256, 256, batch=()), causal=True, schedule="block=64x64x64,mma=16x16x16")
    per_step = 2 * (64 // 16) ** 3
    assert [sorted(x.mma_counts) for x in launches] == [[per_step * steps for steps in (1, 2, 3, 4)]]


def test_cks_default_problem_is_one_mfma_kernel_with_no_scratch_and_no_workspace():
    q, bias = (shaped(3, 1024, 2, size).swapaxes(1, 2) for size in (64, 1024))
    kernel = ck.compile(ck.Attention.like(q, q, q, bias, 1.0, out=q), "gfx942")
    (entry,) = kernel._program.entries
    assert (len(entry.dispatches), entry.workspaces, kernel.resources.scratch_bytes) == (1, (), 0)
    assert set(re.findall(r"buffer_(?:load|store)_(\w+)", kernel.asm)) == {"dwordx4"}
    assert re.search(r"main loop .* MFMA", str(kernel))


@pytest.mark.parametrize("length", [1024, 10240])
@pytest.mark.parametrize("chip", ["gfx942", "sm_90a"])
def test_memory_beyond_the_operands_does_not_grow_with_the_sequence(chip, length):
    kernel = ck.compile(ck.Attention.like(*[np.empty((1, 1, length, 64), np.float16)] * 3), chip)
    (entry,) = kernel._program.entries
    assert (kernel.schedule.pipeline, len(entry.dispatches), entry.workspaces) == ("tiled", 1, ())
    assert not kernel.resources.scratch_bytes and ".local" not in kernel.asm


def test_verify_fails_kernels_that_are_slightly_wrong(device, target):
    op = ck.Attention.like(*operands(64, 300), shaped(64, 300))
    right = ck.compile(op, target)
    assert ck.verify(right, device=device).elements == 2 * 64 * 64
    scale, widening = "1.250000e-01", "arith.extf %in_3 : f16 to f32\n      %21 = arith.addf"
    assert scale in right.mlir and widening in right.mlir
    for text in (
        right.mlir.replace(scale, "1.255e-01"),
        right.mlir.replace(widening, widening.replace("addf", "subf")),
    ):
        wrong = ck.compile(text, target)
        with pytest.raises(ck.VerificationError):
            ck.verify(ck.Kernel(op, text, wrong._program, wrong._binary), device=device)


def test_the_score_is_whatever_the_ir_says(device, target):
    q, k, v = operands(20, 70)
    text = dialects.build(ck.Attention.like(q, k, v, scale=1.0))
    capped = re.sub(r"(%\d+) = (arith.mulf %in, %arg3 .*)", r"%scaled = \2\n\1 = math.tanh %scaled : f32", text)
    kernel = ck.compile(capped, target, "pipeline=tiled")
    scores = np.tanh(0.5 * np.matmul(*wide(q, k.swapaxes(-1, -2))))
    expected, _ = reference(q, k, v, bias=scores, scale=0)
    np.testing.assert_allclose(kernel(q, k, v, 0.5, device=device), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("math.exp", "math.exp2", "no math.exp"),
        ("arith.maximumf %in, %out", "arith.minimumf %in, %out", "not those of a softmax"),
        ("-3.40282347E+38", "0xFF800000", "no finite start"),
        ("x64xf16", "x640xf16", "limit is 576"),
    ],
)
def test_what_only_resembles_attention_is_not_fused(old, new, reason):
    text = dialects.build(ck.Attention.like(*operands(8, 16)))
    assert old in text
    text = text.replace(old, new).replace("x64xf32", "x640xf32" if "640" in new else "x64xf32")
    with pytest.raises(ck.ScheduleError, match=reason):
        ck.compile(text, "gfx942", "pipeline=tiled")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v": shaped(1, 2, 17, 64)}, r"\[\.\.\., N, O\]"),
        ({"k": shaped(1, 1, 16, 64)}, "same leading axes"),
        ({"q": shaped(1, 2, 8, 64, dtype=f32)}, "all be f16"),
        ({"bias": shaped(16, 8)}, "does not broadcast"),
        ({"scale": shaped(1)}, "must be a number"),
        ({"out_dtype": np.int8}, "f16, bf16 or f32"),
    ],
)
def test_operands_that_do_not_fit_are_refused(change, message):
    with pytest.raises(ck.OperandError, match=message):
        ck.Attention.like(**dict(zip("qkv", operands(8, 16), strict=True)) | change)


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ("stream_k=auto", "no meaning"),
        ("stages=2", "no meaning"),
        ("split_k=200", "limit is 128"),
        ("waves=2x2", r"\(1, 1\) to \(8, 1\)"),
        ("block=64x48x64", "power of two"),
        ("block=64x64x32", "must be 64"),
        ("block=64x512x64", "bytes of LDS"),
        ("block=512x64x64", "accumulator registers"),
        ("mma=16x16x32", "Use mma="),
    ],
)
def test_schedules_that_do_not_fit_are_refused(schedule, message):
    with pytest.raises(ck.ScheduleError, match=message):
        ck.compile(ck.Attention.like(*operands(8, 16)), "gfx942", schedule)
