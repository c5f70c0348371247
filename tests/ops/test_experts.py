"""Gated GEMMs, groups by offsets and layers of experts, against float64."""

import numpy as np
import pytest
from quantized_support import E8M0, assert_product, quantized

import ck_mlir as ck
from ck_mlir.pipelines.tiled.sizes.samples import spread
from gpu_tensors import EmulatedGpu, torch_gpu
from support import OCP, bf16, f32, is_emulated, is_hopper, random, shaped, wide

CHIPS = ("gfx950", "gfx942", "gfx1201", "gfx90a", "gfx1100", "gfx908")
WEIGHTS = (
    {"kind": bf16},
    {"kind": "int4", "block": (32, 1), "scale_type": bf16},
    {"kind": OCP[0], "block": (128, 128)},
    {"kind": "fp4", "block": (32, 1), "scale_type": E8M0, "word": np.uint8},
)


@pytest.fixture
def some_chip(request, seed):
    return request.config.getoption("--device") or f"emulator:{CHIPS[seed % len(CHIPS)]}"


def swiglu(gate, up):
    return gate * (0.5 + 0.5 * np.tanh(gate / 2)) * up


def weight(generator, shape, k_axis, form):
    block = form.get("block") and (form["block"] if k_axis == len(shape) - 2 else form["block"][::-1])
    return quantized(generator, shape=shape, k_axis=k_axis, layout="R", **{**form, "block": block})


def assert_near(result, expected, share):
    """Within the result's rounding, and that share of the row's root mean square."""
    allowed = 2.0**-8 * np.abs(expected) + share * np.sqrt((expected**2).mean(-1, keepdims=True))
    assert result.shape == expected.shape and (np.abs(result.astype(float) - expected) <= allowed).all()


@pytest.mark.draws(2)
def test_gated_gemm(seed, some_chip):
    generator = np.random.default_rng(seed)
    m, n, k = int(generator.integers(1, 150)), int(generator.integers(1, 200)), 8 * int(generator.integers(1, 50))
    (gate, gate_values), (up, up_values) = (weight(generator, (k, n), 0, WEIGHTS[seed % 4]) for _ in "gu")
    x, bias, out = (random(m, k) / 16).astype(bf16), random(n, dtype=f32), np.full((m, n), np.nan, bf16)
    schedule = None if some_chip == "cpu" else (None, "split_k=2", "stream_k=3")[seed % 3]
    options = {"epilogue": lambda g, u, bias: ck.silu(g + bias) * u, "schedule": schedule}
    ck.gated_gemm(x, gate, up, bias, out=out, device=some_chip, **options)
    assert_near(out, swiglu(x.astype(float) @ gate_values + bias, x.astype(float) @ up_values), 1e-4)


def draw_sizes(generator, experts, total):
    """All on one expert, or uneven with some empty."""
    shares = generator.random(experts) ** 3 * (generator.random(experts) < 0.7) + 1e-9
    return generator.multinomial(total, shares / shares.sum() if generator.random() < 0.8 else np.eye(experts)[-1])


@pytest.mark.draws(2)
def test_groups_by_offsets(seed, some_chip):
    generator = np.random.default_rng(seed)
    experts, rows, n, k = (int(generator.integers(1, most)) for most in (12, 300, 150, 40))
    ends = np.cumsum(draw_sizes(generator, experts, rows - rows // 10), dtype=np.int32)
    w, values = weight(generator, (experts, 8 * k, n), 1, WEIGHTS[(seed + 2) % 4])
    x, out = random(*(rows, 8 * k)[:: 1 - seed % 2 * 2], dtype=bf16), np.full((rows, n), 7, f32)
    x = x.T if seed % 2 else x
    ck.grouped_gemm(x, w, offsets=ends, out=out, device=some_chip)
    for expert, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        assert_product(out[start:end], x[start:end].astype(float), values[expert])
    assert (out[ends[-1] :] == 7).all()


def test_groups_whose_rows_are_in_fp8_blocks_too(device):
    generator, ends = np.random.default_rng(0), np.int32([3, 3, 30, 37])
    x, x_values = quantized(generator, OCP[0], (37, 320), 1, "R", (1, 128))
    w, values = quantized(generator, OCP[0], (4, 320, 136), 1, "C", (128, 128))
    out = ck.grouped_gemm(x, w, offsets=ends, out=np.full((37, 136), np.nan, f32), device=device)
    for expert, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        assert_product(out[start:end], x_values[start:end], values[expert], 2.0 ** (-9 if is_hopper(device) else -20))


def layer(generator, tokens, hidden, inner, experts, chosen, form=WEIGHTS[0]):
    """The arguments, and the result as a function of the ids."""
    (w1, first), (w2, second) = (
        weight(generator, (experts, *x), 2, form) for x in ((2 * inner, hidden), (hidden, inner))
    )
    x, weights = (random(tokens, hidden) / 16).astype(bf16), generator.random((tokens, chosen), f32)
    ids = np.repeat(np.arange(experts, dtype=np.int32), draw_sizes(generator, experts, tokens * chosen))

    def expected(ids):
        result = np.zeros(x.shape)
        for token, slot in np.argwhere((ids >= 0) & (ids < experts)):
            gate, up = np.split(first[ids[token, slot]] @ wide(x[token])[0], 2)
            result[token] += weights[token, slot] * (second[ids[token, slot]] @ swiglu(gate, up))
        return result

    return (x, w1, w2, weights, generator.permutation(ids).reshape(tokens, chosen)), expected


@pytest.mark.draws(2)
def test_a_layer_of_experts(seed, some_chip):
    generator = np.random.default_rng(seed)
    tokens, hidden, inner, experts, chosen = (int(generator.integers(1, most)) for most in (120, 30, 30, 20, 5))
    arguments, expected = layer(generator, tokens, 8 * hidden, 8 * inner, experts, chosen, WEIGHTS[(seed + 3) % 4])
    with ck.record() as launches:
        result = ck.moe(*arguments, out=np.full(arguments[0].shape, np.nan, bf16), device=some_chip)
    assert_near(result, expected(arguments[-1]), 0.03)
    assert not is_emulated(some_chip) or len(launches) <= 4


def test_verify_covers_them_on_the_cpu():
    x, w1, w2, weights, ids = layer(np.random.default_rng(0), 9, 16, 8, 3, 2)[0]
    ragged = ck.RaggedGemm.like(x, w1.swapaxes(1, 2), offsets=shaped(3, dtype=np.int32))
    gated, quantize = ck.GatedGemm.like(x, w2[0], w2[1]), ck.Quantize.like(x, "fp4", block=(1, 8))
    for op in (ck.Moe.like(x, w1, w2, weights, ids), ragged, gated, quantize):
        assert ck.verify(ck.compile(op, "cpu")).runs > 1
    right = ck.compile(ck.Moe.like(x, w1, w2, weights, ids), "cpu")
    swapped = ck.Moe.like(x, w1, w2, weights, ids, activation=lambda g, u: ck.silu(u) * g)
    with pytest.raises(ck.VerificationError):
        ck.verify(ck.Kernel(swapped, right.mlir, right._program, right._binary))


def test_ids_and_offsets_on_the_device_may_be_anything(monkeypatch):
    """The emulator faults on any access outside a tensor."""
    gpu, generator = EmulatedGpu().installed(monkeypatch), np.random.default_rng(5)
    (*others, ids), expected = layer(generator, 40, 32, 16, 4, 2)
    ids[:3] = [[-1, 4], [2**31 - 1, 1], [0, -(2**31)]]
    tensors, schedule = [gpu.put(x) for x in (*others, ids)], "block=16x32x32"
    kernel = ck.compile(ck.Moe.like(*tensors, dynamic="m"), gpu.target, schedule)
    assert_near(gpu.get(kernel(*tensors)), expected(ids), 0.03)
    sizes = [sum(x.evaluate({"m": m}) for x in kernel._program.entries[0].workspaces) for m in (1600, 3200, 4800)]
    assert sizes[2] - sizes[1] == sizes[1] - sizes[0] < 1600 * 2 * (2 * (32 + 16) + 5)
    for ends in ([40, 0, 40, 0], [-5, 2**31 - 1, -(2**31), 41]):
        ck.grouped_gemm(tensors[0], tensors[2], offsets=gpu.put(np.int32(ends)), schedule=schedule)


def test_on_a_gpu_a_captured_layer_replays_with_a_new_routing():
    gpu = torch_gpu()
    (*others, ids), expected = layer(np.random.default_rng(6), 300, 128, 64, 8, 2)
    tensors, graph = [gpu.put(x) for x in (*others, 0 * ids)], gpu.torch.cuda.CUDAGraph()
    kernel = ck.compile(ck.Moe.like(*tensors))
    kernel(*tensors)
    with gpu.torch.cuda.graph(graph):
        result = kernel.enqueue(*tensors)
    tensors[-1].copy_(gpu.put(ids))
    runs = [graph.replay() or gpu.get(result).copy() for _ in range(5)]
    assert_near(runs[0], expected(ids), 0.03)
    assert len({x.tobytes() for x in runs}) == 1


X, W1, W2 = shaped(6, 32), shaped(4, 32, 32), shaped(4, 32, 16)
TOP, IDS = shaped(6, 2, dtype=f32), np.zeros((6, 2), np.int32)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: ck.Moe.like(X, W1[:, :16], W2, TOP, IDS), r"needs \(4, 32, 32\)"),
        (lambda: ck.Moe.like(X, W1, W2.swapaxes(1, 2), TOP, IDS), r"\[E, H, I\]"),
        (lambda: ck.Moe.like(X, W1, W2, TOP, IDS.astype(np.int64)), "must be int32"),
        (lambda: ck.Moe.like(X, W1, W2, TOP[:5], IDS), r"\[6, top_k\]"),
        (lambda: ck.Moe.like(ck.scaled(X, 1.0), W1, W2, TOP, IDS), "quantise the weights"),
        (lambda: ck.Moe.like(X, W1, W2, TOP, IDS, dynamic="k"), "must be 'm'"),
        (lambda: ck.moe(X, W1, W2, TOP, IDS + np.int32([0, 4]), device="cpu"), r"topk_ids\[0, 1\] is 4"),
        (lambda: ck.grouped_gemm(X, W2, offsets=np.int32([1, 3, 2, 6]), device="cpu"), r"offsets\[2\] is 2"),
        (lambda: ck.grouped_gemm(X, W2, offsets=np.int32([1, 3, 3, 7]), device="cpu"), r"offsets\[3\] is 7"),
        (lambda: ck.grouped_gemm(X, W2, offsets=np.int32([1, 6])), r"\[E, K, N\] and \[E\]"),
        (lambda: ck.GatedGemm.like(X, W2[0], W1[0]), "one shape and one format"),
        (lambda: ck.GatedGemm.like(X, W2[0], W2[0].astype(f32)), "one shape and one format"),
        (lambda: ck.GatedGemm.like(X, W2[0], W2[0], epilogue=lambda c: c), "function with 2 parameter"),
        (lambda: ck.GatedGemm.like(X, W2[0].T, W2[0].T), "K is 32 in x but 16 in w_gate"),
        (lambda: ck.Moe.like(X, W1, W2, TOP, IDS, activation="silu"), "not a callable"),
        (lambda: ck.Moe.like(X, shaped(4, 32, 32, dtype=np.int8), W2, TOP, IDS), "w1 is int8.*ck.scaled"),
        (lambda: ck.Moe.like(X, W1, shaped(4, 32, 16, dtype=float), TOP, IDS), "w2 is float64"),
        (lambda: ck.grouped_gemm(X, W2.swapaxes(1, 2), offsets=np.int32([1, 3, 3, 6])), r"\[E, K, N\]"),
    ],
)
def test_refusals(call, complaint):
    with pytest.raises(ck.OperandError, match=complaint):
        call()


def test_weights_that_need_different_instructions_leave_the_tiled_pipeline_with_the_reason():
    op = ck.Moe.like(X, W1, shaped(4, 32, 16, dtype=f32), TOP, IDS)
    with pytest.raises(ck.Error, match="only some of them must be multiplied in f32"):
        ck.compile(op, "gfx942", "pipeline=tiled")


def test_experts_take_no_split_of_k():
    with pytest.raises(ck.ScheduleError, match="Leave split_k and stream_k out"):
        ck.compile(ck.Moe.like(X, W1, W2, TOP, IDS), "gfx942", "split_k=2")


def test_weights_over_2_gib_leave_all_numbers_of_tokens_to_be_planned_for():
    w1, w2 = shaped(128, 3072, 4096), shaped(128, 4096, 1536)
    op = ck.Moe.like(shaped(6, 4096), w1, w2, TOP, IDS, dynamic="m")
    assert spread(op._signature, {})[-1]["m"] > 8192
