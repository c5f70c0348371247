"""RDNA chips: the tiled pipeline on WMMA, run on the emulator."""

from typing import Any

import ml_dtypes as ml
import numpy as np
import pytest

import ck_mlir as ck

CHIPS = ("gfx1100", "gfx1201")
SIBLINGS = ("gfx1101", "gfx1102", "gfx1150", "gfx1151", "gfx1200")


def like(*shape: int, dtype: type = np.float16) -> np.ndarray:
    """Only the layout counts: ck.verify draws the values."""
    return np.empty(shape, dtype)


def bilinear(c: Any, d: Any, alpha: Any, beta: Any) -> Any:
    return alpha * c + beta * d


GEOMETRY: dict[str, Any] = {"layout": "NHWGC", "stride": 2, "padding": 1}
X, W, Y = like(2, 9, 9, 2, 16), like(2, 24, 3, 3, 16), like(2, 5, 5, 2, 24)

CASES = {
    "bilinear": (
        ck.Gemm.like(like(136, 200), like(144, 200).T, like(136, 144), 0.5, 0.5, epilogue=bilinear),
        ck.Schedule(block=(128, 128, 32)),
    ),
    "ragged, transposed bf16": (
        ck.Gemm.like(
            like(77, 45, dtype=ml.bfloat16).T, like(77, 51, dtype=ml.bfloat16), out=like(51, 45, dtype=np.float32).T
        ),
        None,
    ),
    "int8, split-K": (
        ck.Gemm.like(like(40, 400, dtype=np.int8), like(400, 48, dtype=np.int8), out_dtype=np.int32),
        ck.Schedule(split_k=3),
    ),
    "fp8 times bf8, Stream-K": (
        ck.Gemm.like(
            like(96, 320, dtype=ml.float8_e4m3fn), like(64, 320, dtype=ml.float8_e5m2).T, out_dtype=ml.float8_e4m3fn
        ),
        ck.Schedule(block=(32, 32, 32), stream_k=ck.StreamK(grid=4)),
    ),
    "gemm_reduce": (ck.GemmReduce.like(like(70, 64), like(64, 88)), None),
    "row maxima": (ck.GemmReduce.like(like(70, 64), like(64, 88), reductions=[ck.RowReduction("max")]), None),
    "grouped conv": (ck.Conv.like(X, W, like(2, 24), epilogue=lambda c, b: ck.silu(c + b), **GEOMETRY), None),
    "conv, atomic add": (ck.Conv.like(X, W, out=Y, accumulate=True, **GEOMETRY), None),
    "backward data": (ck.ConvBackwardData.like(Y, W, input_shape=X.shape, **GEOMETRY), None),
    "backward weight": (ck.ConvBackwardWeight.like(X, Y, weight_shape=W.shape, **GEOMETRY), None),
    "iree pipeline": (ck.Gemm.like(like(64, 96), like(96, 48)), ck.Schedule(pipeline="iree")),
}


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("case", CASES)
def test_matches_numpy_on_wmma(case: str, chip: str) -> None:
    op, schedule = CASES[case]
    kernel = ck.compile(op, target=chip, schedule=schedule)
    assert kernel.schedule.pipeline == ("iree" if case == "iree pipeline" else "tiled")
    assert kernel.resources.scratch_bytes == 0
    launches = ck.verify(kernel, device=f"emulator:{chip}").launches
    executed = {opcode for launch in launches for opcode in launch.opcodes if opcode.startswith("v_wmma")}
    assert executed
    if "fp8" in case:  # gfx1100 has no fp8, and bf16 holds all its values
        assert executed <= ({"v_wmma_f32_16x16x16_bf16"} if chip == "gfx1100" else {"v_wmma_f32_16x16x16_bf8_fp8"})


OTHER_FAMILIES = {
    "attention": ck.Attention.like(*[like(1, 2, 40, 32)] * 3, causal=True),
    "layer_norm": ck.LayerNorm.like(like(5, 200), like(200), like(200)),
}


@pytest.mark.parametrize(
    ("case", "chip"),
    [
        *(("bilinear", chip) for chip in SIBLINGS),
        *((case, "gfx1150") for case in ("grouped conv", *OTHER_FAMILIES)),  # RDNA 3.5 has instructions of its own
        ("iree pipeline", "gfx1102"),  # which IREE does not list
    ],
)
def test_siblings_run_each_family(case: str, chip: str) -> None:
    op, schedule = CASES.get(case) or (OTHER_FAMILIES[case], None)
    kernel = ck.compile(op, target=chip, schedule=schedule)
    launches = ck.verify(kernel, device=f"emulator:{chip}").launches
    assert kernel.resources.scratch_bytes == 0
    assert any(launch.mma_count for launch in launches) == (case != "layer_norm")


@pytest.mark.parametrize(("chip", "waves"), [("gfx1151", 6), ("gfx1150", 4)])
def test_the_register_file_decides_occupancy(chip: str, waves: int) -> None:
    op, schedule = CASES["bilinear"]
    assert ck.compile(op, chip, schedule).resources.waves_per_simd == waves


@pytest.mark.parametrize("chip", [*CHIPS, "gfx1150"])
def test_cks_default_problem_is_one_kernel_without_scratch(chip: str) -> None:
    op = ck.Gemm.like(like(3840, 4096), like(4096, 4096).T, like(3840, 4096), 0.5, 0.5, epilogue=bilinear)
    resources = ck.compile(op, target=chip).resources
    assert (len(resources.kernels), resources.scratch_bytes) == (1, 0)
    assert resources.waves_per_simd >= 4


@pytest.mark.parametrize("chip", CHIPS)
def test_bytes_that_are_loaded_singly_need_no_scratch(chip: str) -> None:
    """The most registers that loads can take: both operands are transposed, and neither is aligned."""
    op = ck.Gemm.like(like(4095, 3841, dtype=np.int8).T, like(4095, 4097, dtype=np.int8))
    assert ck.compile(op, target=chip).resources.scratch_bytes == 0


@pytest.mark.parametrize(
    ("dtype", "schedule", "complaint"),
    [
        (np.float32, ck.Schedule(pipeline="tiled"), "gfx1201 has no WMMA .* for f32 times f32"),
        (np.float16, ck.Schedule(mma=(32, 32, 8)), r"no WMMA of shape \(32, 32, 8\).*Use mma=\(16, 16, 16\)"),
        (np.float16, ck.Schedule(block=(256, 128, 32), waves=(2, 2)), "256 accumulator registers"),
    ],
)
def test_what_the_chip_lacks_is_refused(dtype: type, schedule: ck.Schedule | None, complaint: str) -> None:
    op = ck.Gemm.like(like(64, 64, dtype=dtype), like(64, 64, dtype=dtype))
    with pytest.raises(ck.ScheduleError, match=complaint):
        ck.compile(op, target="gfx1201", schedule=schedule)


@pytest.mark.parametrize("chip", ["gfx900", "gfx906", "gfx1010", "gfx1030"])
def test_chips_without_matrix_cores_are_refused(chip: str) -> None:
    with pytest.raises(ck.DeviceError, match=f"{chip} has no matrix cores"):
        ck.compile(CASES["bilinear"][0], target=chip)


@pytest.mark.parametrize(("product", "chip"), [("rx7900xtx", "gfx1100"), ("R9700", "gfx1201"), ("8060S", "gfx1151")])
def test_product_names(product: str, chip: str) -> None:
    op, schedule = CASES["bilinear"]
    assert ck.compile(op, target=product, schedule=schedule).target == chip
