"""MFMA layouts, written here element by element as AMD's matrix instruction calculator states them."""

import ml_dtypes as ml
import numpy as np
import pytest
from emulator.toolchain import run

from ck_mlir.errors import EmulatorFault

F16, BF16, F32, F64, I8 = np.float16, ml.bfloat16, np.float32, np.float64, np.int8

INSTRUCTIONS = [  # Chip, opcode, side, depth, types of A and B.
    ("gfx908", "f32_16x16x16f16", 16, 16, F16, F16),
    ("gfx908", "f32_32x32x4bf16", 32, 4, BF16, BF16),
    ("gfx908", "i32_32x32x8i8", 32, 8, I8, I8),
    ("gfx90a", "f32_32x32x8bf16_1k", 32, 8, BF16, BF16),
    ("gfx90a", "f32_32x32x2f32", 32, 2, F32, F32),
    ("gfx90a", "f64_16x16x4f64", 16, 4, F64, F64),
    ("gfx942", "f32_32x32x8_f16", 32, 8, F16, F16),
    ("gfx942", "f32_16x16x4_f32", 16, 4, F32, F32),
    ("gfx942", "f32_16x16x8_xf32", 16, 8, F32, F32),
    ("gfx942", "i32_16x16x32_i8", 16, 32, I8, I8),
    ("gfx942", "f32_32x32x16_fp8_bf8", 32, 16, ml.float8_e4m3fnuz, ml.float8_e5m2fnuz),
    ("gfx950", "f32_16x16x32_bf8_fp8", 16, 32, ml.float8_e5m2, ml.float8_e4m3fn),
    ("gfx950", "f32_32x32x16_bf16", 32, 16, BF16, BF16),
    ("gfx950", "i32_32x32x32_i8", 32, 32, I8, I8),
    ("gfx950", "f32_16x16x128_f8f6f4", 16, 128, ml.float8_e4m3fn, ml.float8_e4m3fn),
]


def _span(file: str, first: int, count: int) -> str:
    return f"{file}[{first}:{first + count - 1}]"


def _input_registers(matrix: np.ndarray) -> np.ndarray:
    side, depth = matrix.shape
    per_lane = side * depth // 64
    lanes = np.zeros((64, per_lane), matrix.dtype)
    for i, k in np.ndindex(side, depth):
        lanes[i + side * (k // per_lane), k % per_lane] = matrix[i, k]
    return lanes.view(np.uint32)


def _result_registers(matrix: np.ndarray) -> np.ndarray:
    lanes = np.zeros((64, matrix.size // 64), matrix.dtype)
    for i, j in np.ndindex(matrix.shape):
        if matrix.dtype == F64:
            lanes[16 * (i % 4) + j, i // 4] = matrix[i, j]
        elif len(matrix) == 16:
            lanes[16 * (i // 4) + j, i % 4] = matrix[i, j]
        else:
            lanes[32 * (i // 4) % 64 + j, 4 * (i // 8) + i % 4] = matrix[i, j]
    return lanes.view(np.uint32)


@pytest.mark.parametrize(("chip", "opcode", "side", "depth", "a_type", "b_type"), INSTRUCTIONS)
def test_layout(chip: str, opcode: str, side: int, depth: int, a_type: type, b_type: type) -> None:
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-4, 5, (side, width)) for width in (depth, depth, side))
    total = {"f32": F32, "f64": F64, "i32": np.int32}[opcode[:3]]
    va, vb, vc = (
        _input_registers(a.astype(a_type)),
        _input_registers(b.astype(b_type)),
        _result_registers(c.astype(total)),
    )
    inputs, results = va.shape[1], vc.shape[1]
    accumulator = _span("a", 0, results)
    operands = [accumulator, _span("v", 16, inputs), _span("v", 24, inputs), accumulator]
    result = run(
        ";".join(
            [
                *(f"v_accvgpr_write_b32 a{r}, v{r}" for r in range(results)),
                f"v_mfma_{opcode} {', '.join(operands)}",
                *(f"v_accvgpr_read_b32 v{r}, a{r}" for r in range(results)),
            ]
        ),
        chip,
        v0=vc,
        v16=va,
        v24=vb,
    )
    np.testing.assert_array_equal(result.v[:results].T, _result_registers((a @ b.T + c).astype(total)))
    assert result.report.mma_count == 1


@pytest.mark.parametrize(
    ("chip", "opcode", "expected"), [("gfx90a", "16x16x16f16", 0), ("gfx942", "16x16x16_f16", 8 * 2.0**-24)]
)
def test_only_gfx90a_flushes_subnormal_inputs(chip: str, opcode: str, expected: float) -> None:
    result = run(f"v_mfma_f32_{opcode} v[0:3], v[4:5], v[6:7], 0", chip, v4=0x00010001, v6=0x3C003C00)
    assert (result.v[:4].view(F32) == expected).all()


def test_several_blocks_are_refused() -> None:
    with pytest.raises(EmulatorFault, match="several blocks"):
        run("v_mfma_f32_16x16x4f16 v[0:15], v[16:17], v[16:17], 0", "gfx90a")
