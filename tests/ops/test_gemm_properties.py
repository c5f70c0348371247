"""Random shapes, layouts, strides, offsets, types and schedules. `--draws 50` makes a long sweep of it."""

import numpy as np
import pytest

import ck_mlir as ck
from support import (
    FNUZ,
    GUARD,
    OCP,
    assert_close,
    at_offset,
    bf16,
    embedded,
    f16,
    f32,
    f64,
    i8,
    random,
    reseed,
    target_of,
    wide,
)

TYPES = (
    [(f16, f16)] * 4 + [(bf16, bf16)] * 2 + [(f32, f32), (f64, f64), (i8, i8), FNUZ, OCP, (OCP[0], f16), (f16, bf16)]
)
CDNA_TILES = [
    "32x32x32,waves=1x1",
    "64x32x64,waves=2x2",
    "96x64x32,waves=1x2",
    "16x48x64",
    "128x64x32,waves=4x2",
    "64x128x32,scheduler=interwave",
]
HOPPER_TILES = ["64x64x64", "128x128x64", "128x256x64", "256x64x64", "64x128x128,waves=1x2", "128x192x64,stages=2"]


def pick(draw, options):
    return options[draw.integers(len(options))]


def draw_size(draw):
    return int(
        pick(draw, [draw.integers(1, 20), 8 * draw.integers(1, 24), 16 * draw.integers(1, 12), draw.integers(20, 150)])
    )


def draw_schedule(draw, target):
    if draw.random() < 0.25:
        return None
    sharing = pick(
        draw, ["", "", f",split_k={draw.integers(2, 6)}", f",stream_k={draw.integers(1, 12)}/{draw.integers(0, 5)}"]
    )
    return f"block={pick(draw, HOPPER_TILES if target == 'sm_90a' else CDNA_TILES)}{sharing}"


def draw_view(draw, values, filler=np.nan):
    order = list(draw.permutation(values.ndim))
    view, storage = embedded(values, order, pick(draw, [0, 0, 8, 16, 1, 2, 4]), filler)
    offset = pick(draw, [0, 0, 0, 1, 4]) % (16 // values.itemsize)
    return view, storage, at_offset(view, offset)


def usable_types(target):
    if target == "sm_90a":
        # Two 8-bit types need other tiles and data, which test_hopper_properties.py has.
        return [pair for pair in TYPES if pair[0] not in (f32, f64, i8) and pair not in (OCP, (f16, bf16))]
    return [pair for pair in TYPES if target != "gfx908" or f64 not in pair]


@pytest.mark.draws(48)
def test_any_gemm(seed, some_chip):
    draw, target = reseed(seed), target_of(some_chip)
    a_type, b_type = pick(draw, usable_types(target))
    out_type = np.int32 if a_type is i8 else f64 if a_type is f64 else pick(draw, [f16, bf16, f32])
    batch, (m, n, k) = pick(draw, [(), (), (), (3,)]), (draw_size(draw) for _ in range(3))
    a, _, a_like = draw_view(draw, random(*batch, m, k, dtype=a_type))
    b, _, b_like = draw_view(draw, random(*pick(draw, [(), batch]), k, n, dtype=b_type))
    d, _, d_like = draw_view(draw, random(*pick(draw, [(n,), (m, 1), (*batch, m, n)]), dtype=out_type))
    out, storage, out_like = draw_view(draw, np.full((*batch, m, n), GUARD, out_type), filler=GUARD)

    op = ck.Gemm.like(a_like, b_like, d_like, 1, epilogue=lambda c, d, alpha: alpha * c + d, out=out_like)
    ck.compile(op, target, draw_schedule(draw, target))(a, b, d, 2, out=out, device=some_chip)

    assert_close(out, 2 * np.matmul(*wide(a, b)) + d.astype(f64), k, scale=2)
    out[...] = GUARD
    assert (storage == GUARD).all()
