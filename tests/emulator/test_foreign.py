"""Machine code from other compilers, so that the emulator is not only tested on what our own pipelines emit."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ck_mlir as ck
from ck_mlir import emulator
from support import random

UNUSED_SCRATCH = [0, 0]  # Triton gives every kernel two more pointers.


def triton(name: str) -> bytes:
    return (Path(__file__).parent / "foreign" / f"triton_{name}.hsaco").read_bytes()


def softmax(scores: np.ndarray) -> np.ndarray:
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("chip", "lds_bytes", "opcodes"),
    [
        ("gfx942", 8192, {"v_mfma_f32_32x32x8_f16"}),
        ("gfx950", 16944, {"v_mfma_f32_32x32x16_f16", "global_load_lds_dwordx4", "ds_read_b64_tr_b16"}),
    ],
)
def test_tritons_matmul(chip: str, lds_bytes: int, opcodes: set[str]) -> None:
    m, n, k = 100, 80, 112  # Ragged against its 64x64x32 blocks.
    a, b, c = random(m, k), random(k, n), np.full((m, n), np.nan, np.float32)
    arguments = [a, b, c, m, n, k, *UNUSED_SCRATCH]
    report = emulator.launch(triton(f"matmul_{chip}"), arguments, grid=(2, 2), dynamic_lds_bytes=lds_bytes)
    np.testing.assert_allclose(c, a.astype(float) @ b.astype(float), atol=1e-4)
    assert opcodes <= set(report.opcodes)


def mx_matrix(name: str, random: np.random.Generator, k: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """64 rows as they lie in memory, their scales, and their values."""
    dtype = {"bf16": "bfloat16", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "e2m1": "float4_e2m1fn"}[name]
    data = (2 * random.standard_normal((64, k))).astype(getattr(ml_dtypes, dtype))
    scales = random.integers(124, 131, (64, k // 32), np.uint8)
    values = data.astype(float) * (1 if name == "bf16" else 2.0 ** (scales.repeat(32, axis=1) - 127.0))
    codes = data.view(np.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4 if name == "e2m1" else data, scales, values


@pytest.mark.parametrize(
    ("a_format", "b_format", "opcode"),
    [
        ("e4m3", "e2m1", "v_mfma_scale_f32_16x16x128_f8f6f4"),
        ("e2m1", "e5m2", "v_mfma_scale_f32_32x32x64_f8f6f4"),
        ("e4m3", "e4m3", "v_mfma_scale_f32_32x32x64_f8f6f4"),
        ("bf16", "e2m1", "v_cvt_scalef32_pk_bf16_fp4"),
    ],
)
def test_tritons_dot_scaled(a_format: str, b_format: str, opcode: str) -> None:
    k, c, generator = 512, np.full((64, 64), np.nan, np.float32), np.random.default_rng(0)
    (*a, a_values), (*b, b_values) = (mx_matrix(name, generator, k) for name in (a_format, b_format))
    code = triton(f"scaled_{a_format}_{b_format}_gfx950")
    report = emulator.launch(code, [*a, *b, c, k, *UNUSED_SCRATCH], grid=(1,), dynamic_lds_bytes=32768)
    np.testing.assert_allclose(c, a_values @ b_values.T, atol=2e-3)
    assert opcode in report.opcodes


def test_tritons_causal_attention() -> None:
    heads, length, scale = 2, 150, 0.3  # Ragged against its 128 rows and 32 keys.
    q, k, v = (random(heads, length, 64) for _ in "qkv")
    o = np.full(q.shape, np.nan, np.float32)
    arguments = [q, k, v, o, length, scale, *UNUSED_SCRATCH]
    emulator.launch(triton("attention_gfx942"), arguments, grid=(2, heads), dynamic_lds_bytes=16384)
    scores = np.where(np.tri(length), scale * q.astype(float) @ k.astype(float).swapaxes(1, 2), -np.inf)
    np.testing.assert_allclose(o, softmax(scores) @ v.astype(float), atol=2e-3)


@pytest.mark.parametrize("chip", ["gfx942", "gfx1100", "gfx1201"])
def test_irees_attention_which_flushes_subnormals(chip: str) -> None:
    tensor = "tensor<1x32x64xf16>"
    maps = ", ".join(f"affine_map<(h, i, e, d, j) -> ({x})>" for x in ("h, i, d", "h, j, d", "h, j, e", "", "h, i, e"))
    text = f"""func.func @attend(%q: {tensor}, %k: {tensor}, %v: {tensor}) -> {tensor} {{
      %scale = arith.constant 0.25 : f16
      %empty = tensor.empty() : {tensor}
      %o = iree_linalg_ext.attention <{{indexing_maps = [{maps}]}}>
          ins(%q, %k, %v, %scale : {tensor}, {tensor}, {tensor}, f16) outs(%empty : {tensor}) {{
        ^bb0(%score: f32): iree_linalg_ext.yield %score : f32
      }} -> {tensor}
      return %o : {tensor}
    }}"""
    q, k, v = (random(1, 32, 64) for _ in "qkv")
    kernel = ck.compile(text, chip, "pipeline=iree")
    assert ".amdhsa_float_denorm_mode_32 0" in kernel.asm
    expected = softmax(0.25 * q.astype(float) @ k.astype(float).swapaxes(1, 2)) @ v.astype(float)
    np.testing.assert_allclose(kernel(q, k, v, device=f"emulator:{chip}"), expected, atol=0.01)
