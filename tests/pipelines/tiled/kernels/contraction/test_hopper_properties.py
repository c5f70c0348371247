"""Random GEMMs through each of Hopper's paths. They run with `--device cuda`, as there is no emulator for it."""

import numpy as np
import pytest

import ck_mlir as ck
from support import GUARD, OCP, assert_close, bf16, embedded, f16, f32, f64, i8, is_hopper, random, reseed, wide

TYPES = [(f16, f16), (bf16, bf16), (bf16, bf16), (i8, i8), (OCP[0], OCP[0]), OCP]
# M, N and the warpgroups. Those whose M is no multiple of 64 turn the wgmma round.
TILES = [
    (128, 256, "2x1"),
    (256, 128, "2x1"),
    (256, 128, "1x2"),
    (128, 128, "2x1"),
    (128, 160, "2x1"),
    (256, 160, "2x1"),
    (128, 80, "2x1"),
    (64, 64, "1x1"),
    (64, 128, "1x2"),
    (128, 16, "2x1"),
    (16, 128, "1x2"),
    (48, 64, "1x1"),
    (208, 128, "1x2"),
]
EPILOGUES = {
    "plain": (lambda c: c, lambda m, n: []),
    "bias": (lambda c, bias: ck.relu(c + bias), lambda m, n: [(n,)]),
    "scales": (lambda c, rows, columns: c * rows + columns, lambda m, n: [(m, 1), (n,)]),
    "residual": (lambda c, d: c + d, lambda m, n: [(m, n)]),
}


@pytest.fixture(autouse=True)
def _needs_hopper(device):
    if not is_hopper(device):
        pytest.skip("needs a Hopper GPU")


def pick(draw, options):
    return options[draw.integers(len(options))]


def draw_size(draw):
    """Mostly aligned to 16 bytes, which TMA needs, and often over several tiles."""
    return int(pick(draw, [16 * draw.integers(1, 8), *16 * draw.integers(8, 48, 2), draw.integers(1, 400)]))


def draw_schedule(draw, dtype, may_share_k=True):
    m, n, waves = pick(draw, TILES)
    n = 128 if dtype in OCP and m * n > 128 * 256 else n
    depth = 128 // np.dtype(dtype).itemsize * (pick(draw, [1, 2]) if m + n <= 192 else 1)
    fields = [
        f"block={m}x{n}x{depth},waves={waves}",
        pick(draw, ["", "cluster=2x1", "cluster=1x2", *["cluster=2x2", "cluster=1x4"] * (m % 32 == 0)]),
    ]
    fields += [pick(draw, ["", "", "stages=2", "stages=3"]), pick(draw, [""] * 5 + ["copy=threads"])]
    sharing = [f"split_k={draw.integers(2, 5)},add_up=launch", f"stream_k={draw.integers(1, 9)}"]
    return ",".join([*fields, pick(draw, [""] * 4 + sharing * may_share_k)])


def draw_split(draw, dtype):
    """One whose workgroups add up their sums as a cluster."""
    m, n, waves = pick(draw, [x for x in TILES if x[0] * x[1] <= 128 * 256])
    depth, copy = 128 // np.dtype(dtype).itemsize, pick(draw, ["tma", "tma", "threads"])
    return f"block={m}x{n}x{depth},waves={waves},copy={copy},split_k={draw.integers(2, 9)},add_up=cluster"


def factors(*shape, dtype):
    """fp8's sums are exact for small integers only."""
    return np.rint(2 * random(*shape, dtype=f32)).astype(dtype) if dtype in OCP else random(*shape, dtype=dtype)


def draw_view(draw, values, filler=np.nan):
    """Either matrix axis is contiguous, and the rows mostly start at multiples of 16 bytes."""
    order = [*range(values.ndim - 2), *(values.ndim - 2 + draw.permutation(2))]
    padding = -values.shape[order[-1]] % 16 + pick(draw, [0, 0, 0, 16, 16, 16, 16, 4, 1])
    return embedded(values, order, padding, filler)


@pytest.mark.draws(32)
@pytest.mark.parametrize("draw_schedule", [draw_schedule, draw_split])
def test_any_gemm(seed, draw_schedule, device):
    draw = reseed(seed)
    (a_type, b_type), (epilogue, extra_shapes) = pick(draw, TYPES), pick(draw, list(EPILOGUES.values()))
    out_type = np.int32 if a_type is i8 else pick(draw, [f16, bf16, f32])
    batch, (m, n, k) = pick(draw, [(), (), (3,)]), (draw_size(draw) for _ in range(3))
    a, _ = draw_view(draw, factors(*batch, m, k, dtype=a_type))
    b, _ = draw_view(draw, factors(*pick(draw, [(), batch]), k, n, dtype=b_type))
    extras = [random(*shape, dtype=i8 if a_type is i8 else f32) for shape in extra_shapes(m, n)]
    out, storage = draw_view(draw, np.full((*batch, m, n), GUARD, out_type), filler=GUARD)

    op = ck.Gemm.like(a, b, *extras, epilogue=epilogue, out=out)
    ck.compile(op, "sm_90a", draw_schedule(draw, a_type))(a, b, *extras, out=out, device=device)

    c, extras = np.matmul(*wide(a, b)), wide(*extras)
    assert_close(out, np.maximum(c + extras[0], 0) if epilogue is EPILOGUES["bias"][0] else epilogue(c, *extras), k, 4)
    out[...] = GUARD
    assert (storage == GUARD).all()


@pytest.mark.draws(8)
def test_one_run_time_size_with_the_usual_strides_and_with_others(seed, device):
    """The first takes the kernel's fixed maps, and the second builds its own."""
    draw, letter = reseed(seed), "mmkn"[seed % 4]
    orders = {"m": ("CF", "CC"), "k": ("FC",), "n": ("CF",)}[letter][seed // 4 % (1 + (letter == "m"))]
    sizes = {x: 8 * int(draw.integers(1, 60)) for x in "mnk"}

    def operands(padding):
        shapes = (sizes["m"], sizes["k"]), (sizes["k"], sizes["n"])
        grown = (
            (x, np.add(x, [padding * (y == "F"), padding * (y == "C")]), y) for x, y in zip(shapes, orders, strict=True)
        )
        return [np.asarray(random(*whole), order=order)[:rows, :columns] for (rows, columns), whole, order in grown]

    schedule = pick(draw, [draw_schedule, draw_split])(draw, f16)
    kernel = ck.compile(ck.Gemm.like(*operands(0), dynamic=letter), "sm_90a", schedule)
    for size in (1, 8, 256, 1000, *draw.integers(1, 600, 4).tolist()):
        sizes[letter] = size
        a, b = operands(0)
        for padded in ((a, b), (a, operands(24)[1]) if letter == "n" else (operands(24)[0], b)):
            assert_close(kernel(*padded, device=device), np.matmul(*wide(*padded)), sizes["k"])


@pytest.mark.draws(6)
def test_run_time_sizes_and_many_tiles_for_each_workgroup(seed, device):
    draw = reseed(seed)
    dtype = pick(draw, [bf16, bf16, i8, OCP[0]])
    layouts = [pick(draw, "CF") for _ in range(2)]

    def operands(m, n, k):
        return [np.asarray(factors(*x, dtype=dtype), order=y) for x, y in zip(((m, k), (k, n)), layouts, strict=True)]

    out_type = np.int32 if dtype is i8 else bf16
    op = ck.Gemm.like(*operands(32, 32, 32), out_dtype=out_type, dynamic="mnk")
    kernel = ck.compile(op, "sm_90a", (draw_schedule, draw_split)[seed % 2](draw, dtype))
    for m, n, k in ((2320, 2320, 80), (512, 512, 256), (48, 32, 0), *([draw_size(draw) for _ in "mnk"] for _ in "123")):
        a, b = operands(m, n, k)
        out = kernel(a, b, out=np.full((m, n), GUARD, out_type), device=device)
        assert_close(out, np.matmul(*wide(a, b)), k)


@pytest.mark.parametrize("copy", ["tma", "threads"])
@pytest.mark.parametrize("steps", [2, 3, 6])
def test_fewer_steps_than_stages(steps, copy, device):
    a, b = random(376, 64 * steps - 40), random(64 * steps - 40, 1672)
    out = ck.gemm(a, b, device=device, schedule=f"block=128x64x64,stages=8,copy={copy}")
    assert_close(out, np.matmul(*wide(a, b)), len(b))


@pytest.mark.draws(8)
def test_weights_that_are_widened_on_the_way(seed, device):
    draw = reseed(seed)
    m, n, k = draw_size(draw), draw_size(draw), 3 * draw_size(draw)
    (a, _), (w, _) = draw_view(draw, random(m, k, dtype=bf16)), draw_view(draw, random(k, n, dtype=i8))
    scales = (random(*pick(draw, [(n,), (k, 1)])) / 64).astype(bf16)
    b = ck.elementwise(lambda x, scale: x * scale, w, scales, dtype=bf16)

    out = ck.gemm(a, b, out_dtype=f32, device=device, schedule=(draw_schedule, draw_split)[seed % 2](draw, bf16))

    assert_close(out, np.matmul(*wide(a, (w * scales.astype(f32)).astype(bf16))), k, 4)


@pytest.mark.draws(6)
def test_block_scales_multiply_the_short_sums(seed, device):
    draw = reseed(seed)
    dtype, depth, columns = pick(draw, [OCP[0], OCP[0], i8]), pick(draw, [32, 128, 128, 256]), pick(draw, [1, 128])
    m, n, k = draw_size(draw), 128 * int(draw.integers(1, 4)), 256 * int(draw.integers(1, 4))
    a, b = factors(m, k, dtype=dtype), factors(n, k, dtype=dtype).T
    scales = random(m, k // depth, dtype=f32), random(k // depth, n // columns, dtype=f32)
    operands = ck.scaled(a, scales[0], block=(1, depth)), ck.scaled(b, scales[1], block=(depth, columns))
    block = pick(draw, ["128x128x128", "256x128x128", "16x128x256", "64x64x128"])

    out = ck.gemm(
        *operands,
        out_dtype=f32,
        device=device,
        schedule=f"block={block},{pick(draw, ['cluster=1x1', 'cluster=1x2', 'split_k=2,add_up=cluster'])}",
    )

    a, b = a.astype(f64) * scales[0].repeat(depth, 1), b.astype(f64) * scales[1].repeat(depth, 0).repeat(columns, 1)
    assert_close(out, a @ b, k, np.sqrt(np.mean(a * a) * np.mean(b * b)))


@pytest.mark.draws(6)
def test_row_reductions(seed, device):
    draw = reseed(seed)
    m, n, k = (draw_size(draw) for _ in range(3))
    (a, _), (b, _) = draw_view(draw, random(m, k)), draw_view(draw, random(k, n))
    kernel = ck.compile(ck.GemmReduce.like(a, b), "sm_90a", (draw_schedule, draw_split)[seed % 2](draw, f16))

    out, mean, mean_of_squares = kernel(a, b, device=device)

    c = np.matmul(a.astype(f64), b.astype(f64))
    assert_close(out, c, k)
    assert_close(mean, c.mean(axis=1), k)
    np.testing.assert_allclose(mean_of_squares, (c * c).mean(axis=1), rtol=1e-4)
