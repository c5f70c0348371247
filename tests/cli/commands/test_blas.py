"""`ck-mlir hipblaslt-bench` and `ck-mlir rocblas-bench`."""

import ml_dtypes
import numpy as np
import pytest
from stated_problems import is_close, jobs_of, problems_of, results_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SIZES = "-m 20 -n 12 -k 32"


def test_a_logged_line_is_the_problem_that_a_user_types():
    logged = (
        f"hipblaslt-bench --api_method c {SIZES} --lda 32 --ldb 32 --ldc 20 --ldd 20 --stride_a 0 --stride_b 0 "
        "--stride_c 0 --stride_d 0 --alpha 1.000000 --beta 0.000000 --transA T --transB N --batch_count 1 "
        "--a_type f16_r --b_type f16_r --c_type f16_r --d_type f16_r --scale_type f32_r --bias_type f32_r "
        "--compute_type f32_r --algo_method index --solution_index 7 --activation_type none --rotating 512 --device 1"
    )
    assert jobs_of(logged) == jobs_of(f"hipblaslt-bench {SIZES} --transA T")
    assert jobs_of("hipblaslt-bench --scaleA s --scaleB v") == jobs_of("hipblaslt-bench --scaleA 1 --scaleB 2")


@pytest.mark.parametrize(
    ("line", "strides"),
    [
        (f"hipblaslt-bench {SIZES} --transB T --ldb 16", [[1, 20], [16, 1], [1, 20]]),
        (f"hipblaslt-bench {SIZES} --batch_count 2 --stride_a 0", [[640, 1, 20], [384, 1, 32], [240, 1, 20]]),
        (f"hipblaslt-bench {SIZES} --batch 2 --any_stride --stride_d 300", [[0, 1, 20], [0, 1, 32], [300, 1, 20]]),
        (f"hipblaslt-bench {SIZES} --ldc 24 --beta 1 --c_equal_d", [[1, 20], [1, 32], [1, 24], [1, 24]]),
        (f"rocblas-bench -f gemm {SIZES} --transposeA T --ldc 1 --batch_count 3", [[128, 1], [1, 128], [1, 20]]),
        (f"rocblas-bench -f gemm_ex {SIZES} --ldd 24 --outofplace", [[1, 128], [1, 128], [1, 24]]),
        (
            f"rocblas-bench -f gemm_strided_batched {SIZES} --batch 2 --stride_a 0 --stride_c 0",
            [[0, 1, 128], [16384, 1, 128], [1536, 1, 128]],
        ),
    ],
)
def test_strides_have_each_programs_defaults_and_least_values(line, strides):
    (problem,) = problems_of(line)
    assert [x.strides for x in problem.tensors] == strides


def test_d_takes_cs_place_with_a_warning():
    with pytest.warns(UserWarning, match="--ldd counts only with --outofplace"):
        assert jobs_of("rocblas-bench -f gemm_ex --ldd 256") == jobs_of("rocblas-bench -f gemm_ex")


def test_the_whole_epilogue(device):
    scales = "--scaleA 2 --scaleB 2 --scaleC --scaleD 1 --scaleAlpha_vector --alpha 2 --beta -0.5"
    line = f"hipblaslt-bench {SIZES} --transA T --batch_count 2 {scales} --bias_vector --activation_type gelu"
    (t,) = results_of(line, device)
    assert t["scale_a"].shape == t["bias"].shape == (20, 1) and t["scale_b"].shape == (12,)
    product = (t["scale_a"] * t["a"]) @ (t["b"] * t["scale_b"])
    x = 2 * t["alpha_vector"] * product - t["scale_c"] * t["c"] / 2 + t["bias"]
    assert is_close(t["d"], t["scale_d"] * x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))), 2e-3)


def test_integers_stay_exact(device):
    (t,) = results_of(
        f"rocblas-bench -f gemm_ex {SIZES} --a_type i8_r --b_type i8_r -r i32_r --alpha 1000001 --beta 3.5", device
    )
    assert (t["d"] == 1000001 * t["a"] @ t["b"] + 3 * t["c"]).all()


def test_mx_scales_and_four_bit_floats(device):
    line = "hipblaslt-bench -m 32 -n 16 -k 64 --transA T -r f32_r --a_type f4_r --b_type f8_r --scaleA 3 --scaleB 3"
    (t,) = results_of(line, device)
    nibbles = np.stack([t["a"] % 16, t["a"] // 16], -1).reshape(32, 64).astype(np.uint8)
    a = nibbles.view(ml_dtypes.float4_e2m1fn).astype(float) * t["scale_a"].repeat(32, 1)
    assert is_close(t["d"], a @ (t["b"] * t["scale_b"].repeat(32, 0)), 1e-2)


def test_groups_verify(cli, device):
    groups = "--grouped_gemm -m 32 -n 16 -m 8 -n 4 -k 16"
    run = cli(f"hipblaslt-bench {groups} -v --beta 1 --device {device} --schedule default --json")
    (record,) = run.records
    assert (record["verified"], record["flop"]) == (True, 2 * 16 * (32 * 16 + 8 * 4))


@pytest.mark.parametrize(
    ("line", "target", "phrase"),
    [
        ("hipblaslt-bench --a_type f8_r --b_type bf8_r", "gfx942", "f8E5M2FNUZ"),
        ("hipblaslt-bench --a_type f8_fnuz_r --b_type f8_fnuz_r", "gfx950", "f8E4M3FNUZ"),
        ("hipblaslt-bench -r f32_r --compute_type f32_bf16_r", "gfx942", "bf16"),
        ("hipblaslt-bench -r f32_r --a_type f8_r --b_type f8_r --bias_vector", "gfx942", "bf16"),
        ("rocblas-bench -f gemm_ex3 -r h --composite_compute_type f8_bf8_f32", "gfx942", "f8E5M2FNUZ"),
        ("rocblas-bench -f gemm_ex -r h --compute_type s --flags 4", "gfx90a", "bf16"),
    ],
)
def test_types(line, target, phrase):
    (problem,) = problems_of(line, target)
    assert phrase in {problem.op._a.dtype.name, problem.op._b.dtype.name, *(x.type.dtype.name for x in problem.tensors)}


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("hipblaslt-bench --gradient", "gradient is '1'"),
        ("hipblaslt-bench --amaxD", "no second result"),
        ("hipblaslt-bench --swizzleA", "weight layout"),
        ("hipblaslt-bench --scaleA 5", "scaleA is '5'"),
        ("hipblaslt-bench --a_type f4_r", "--scaleA 3"),
        ("hipblaslt-bench --bias_vector --bias_source b", "bias_source is b"),
        ("hipblaslt-bench --activation_type tanh", "activation_type is 'tanh'"),
        ("hipblaslt-bench --compute_type f64_r", "summed in f32"),
        ("hipblaslt-bench --yaml tests.yaml", "files of tests"),
        ("hipblaslt-bench --transposeA T", "unrecognized arguments: --transposeA"),
        ("rocblas-bench -m 8", "-f is missing"),
        ("rocblas-bench -f trsm", "function is 'trsm'"),
        ("rocblas-bench -f gemm -r f32_c", "precision is 'f32_c'"),
        ("rocblas-bench -f gemm --alphai 1", "complex"),
        ("rocblas-bench -f gemm_ex --flags 32", "rounded to nearest"),
        ("rocblas-bench -f gemm_ex --a_type i8_r --b_type i8_r -r i32_r --alpha 1e10", "is in int32"),
    ],
)
def test_refusals(cli, line, phrase):
    assert cli(f"{line} --target gfx942 --compile-only").refused(phrase)
