"""WMMA layouts, written here element by element as AMD's matrix instruction calculator states them."""

import ml_dtypes as ml
import numpy as np
import pytest
from emulator.toolchain import run

from ck_mlir.errors import EmulatorFault

INSTRUCTIONS = [  # Chip, opcode, modifiers, types of A and B.
    ("gfx1100", "f32_16x16x16_f16", "", np.float16, np.float16),
    ("gfx1100", "f32_16x16x16_bf16", "", ml.bfloat16, ml.bfloat16),
    ("gfx1100", "i32_16x16x16_iu8", "neg_lo:[1,0,0]", np.int8, np.uint8),
    ("gfx1201", "f32_16x16x16_f16", "", np.float16, np.float16),
    ("gfx1201", "f32_16x16x16_bf16", "", ml.bfloat16, ml.bfloat16),
    ("gfx1201", "i32_16x16x16_iu8", "neg_lo:[0,1,0]", np.uint8, np.int8),
    ("gfx1201", "f32_16x16x16_fp8_bf8", "", ml.float8_e4m3fn, ml.float8_e5m2),
]


def _input_registers(matrix: np.ndarray, chip: str) -> np.ndarray:
    lanes = np.zeros((32, 16 if chip == "gfx1100" else 8), matrix.dtype)
    for i, k in np.ndindex(16, 16):
        if chip == "gfx1100":
            lanes[[i, i + 16], k] = matrix[i, k]
        elif matrix.itemsize == 2:
            lanes[16 * (k // 4 % 2) + i, 4 * (k // 8) + k % 4] = matrix[i, k]
        else:
            lanes[16 * (k // 8) + i, k % 8] = matrix[i, k]
    return lanes.view(np.uint32)


def _result_registers(matrix: np.ndarray, chip: str) -> np.ndarray:
    lanes = np.zeros((32, 8), matrix.dtype)
    for i, j in np.ndindex(16, 16):
        half, register = (i % 2, i // 2) if chip == "gfx1100" else (i // 8, i % 8)
        lanes[16 * half + j, register] = matrix[i, j]
    return lanes.view(np.uint32)


@pytest.mark.parametrize(("chip", "opcode", "modifiers", "a_type", "b_type"), INSTRUCTIONS)
def test_layout(chip: str, opcode: str, modifiers: str, a_type: type, b_type: type) -> None:
    total = np.float32 if opcode.startswith("f32") else np.int32
    a, b, c = (
        np.random.default_rng(i).integers(-4, 5, (16, 16)).astype(t) for i, t in enumerate((a_type, b_type, total))
    )
    va, vb = _input_registers(a, chip), _input_registers(b, chip)
    last = va.shape[1] - 1
    code = f"v_wmma_{opcode} v[0:7], v[16:{16 + last}], v[24:{24 + last}], v[8:15] {modifiers}"
    result = run(code, chip, v8=_result_registers(c, chip), v16=va, v24=vb)
    expected = a.astype(float) @ b.astype(float).T + c
    np.testing.assert_array_equal(result.v[:8].T, _result_registers(expected.astype(total), chip))
    assert result.report.mma_count == 1


def test_clamp_saturates_integer_sums() -> None:
    code = "v_wmma_i32_16x16x16_iu8 v[0:7], v[8:9], v[8:9], v[0:7] clamp"
    assert (run(code, "gfx1201", v0=2**31 - 1, v8=1).v[0] == 2**31 - 1).all()


def test_gfx11_needs_both_half_waves_to_agree() -> None:
    with pytest.raises(EmulatorFault, match="lanes 5 and 21 must hold the same elements of B"):
        run("v_wmma_f32_16x16x16_f16 v[0:7], v[8:15], v[16:23], v[0:7]", "gfx1100", v19=np.uint32(np.arange(32) == 21))
