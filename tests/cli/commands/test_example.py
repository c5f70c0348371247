"""`ck-mlir example`: CK's programs, their arguments and their output."""

import math
import re

import numpy as np
import pytest
from stated_problems import is_close, tensors_after

from ck_mlir.cli.programs.examples import EXAMPLES, NAMES
from ck_mlir.cli.programs.examples.example import TileExample
from ck_mlir.cli.running import harness
from ck_mlir.targets import as_target

EMULATOR = "--device emulator:gfx942"
BILINEAR = "example gemm_bilinear 1 2 0 40 48 64 64 64 48 56 0.5 -0.5"
CONV_2D = "2 16 8  3 2  7 6  2 1  1 2  1 0  0 1"  # gives 3 x 5
GROUPED = f"2 3 {CONV_2D}"
GROUPS = "8,16 16,24 32,64 -1,-1 -1,-1 -1,-1"

POSITIONAL = [name for name, example in EXAMPLES.items() if not isinstance(example, TileExample)]
# Binaries that compute what no other does, or in a type or layout that no other test here has.
DISTINCT = (
    "example_gemm_bilinear_wmma_int8",
    "example_gemm_dl_int8",
    "example_gemm_xdl_fp8_bf8",
    "example_convnd_fwd_xdl_fp16_comp_fp8",
    "example_contraction_bilinear_xdl_fp64_compute_fp32",
    "example_gemm_xdl_bias_relu_quantization_int8",
    "example_convnd_fwd_xdl_convscale_add_fp8",
    "example_batched_gemm_lower_triangle_scale_softmax_gemm_permute_xdl_fp16",
)

# The arguments after `1 2 0`, the number of results, and a line that describes a tensor.
CASES = {
    "gemm": ("40 48 64 -1 -1 -1", 1920, "b_k_n: dim 2, lengths {64, 48}, strides {48, 1}"),
    "gemm_bias_relu": ("40 48 64 64 72 48", 1920, "b_k_n: dim 2, lengths {64, 48}, strides {1, 72}"),
    "gemm_bias_relu_add": ("40 48 64 64 64 48 56", 1920, "c1_m_n: dim 2, lengths {40, 48}, strides {56, 1}"),
    "gemm_alpha_beta": ("40 48 64 64 64 56 2 -1e-1", 1920, "c0_m_n: dim 2, lengths {40, 48}, strides {56, 1}"),
    "gemm_bilinear": ("40 48 64 64 64 48 56 0.5 -0.5", 1920, "e_m_n: dim 2, lengths {40, 48}, strides {56, 1}"),
    "gemm_add_add_fastgelu": ("40 48 64 64 64 0 48 48", 1920, "d0_m_n: dim 2, lengths {40, 48}, strides {0, 1}"),
    "gemm_universal": ("40 48 256 -1 -1 -1 2", 1920, "b_k_n: dim 2, lengths {256, 48}, strides {1, 256}"),
    "gemm_streamk_blocks": ("40 48 256 -1 -1 -1 3", 1920, "b_k_n: dim 2, lengths {256, 48}, strides {48, 1}"),
    "gemm_streamk": ("40 48 192 -1 -1 -1 1 2", 1920, "a_m_k: dim 2, lengths {40, 192}, strides {192, 1}"),
    "splitK_gemm": ("2 40 48 256 -1 -1 -1", 1920, "b_k_n: dim 2, lengths {256, 48}, strides {1, 256}"),
    "gemm_splitk_reduce": ("40 48 256 -1 -1 -1 2", 1920, "b_k_n: dim 2, lengths {256, 48}, strides {48, 1}"),
    "gemm_add_multiply": ("40 48 64 64 48 0 56 48", 1920, "d1_m_n: dim 2, lengths {40, 48}, strides {56, 1}"),
    "gemm_add_add": ("40 48 64 64 64 56 48", 1920, "d1_m_n: dim 2, lengths {40, 48}, strides {56, 1}"),
    "gemm_multiply_multiply": ("40 48 64 64 64 0 48 1", 1920, "d1_m_n: dim 2, lengths {40, 48}, strides {1, 0}"),
    "gemm_ab_scale": ("40 48 256 -1 -1 -1", 1920, "b1_k_n: dim 2, lengths {2, 1}, strides {1, 2}"),
    "gemm_quantization": ("40 48 64 -1 -1 -1", 1920, "e_m_n: dim 2, lengths {40, 48}, strides {48, 1}"),
    "batched_gemm": ("8 16 32 -1 -1 -1 3", 384, "e_g_m_n: dim 3, lengths {3, 8, 16}, strides {128, 16, 1}"),
    "grouped_gemm": (GROUPS, 512, "b_k_n[1]: dim 2, lengths {64, 24}, strides {1, 64}"),
    "grouped_gemm_fixed_nk": (f"2 {GROUPS}", 512, "b_k_n[1]: dim 2, lengths {64, 24}, strides {1, 64}"),
    "batched_gemm_gemm": ("8 40 32 48 2", 768, "b1_g_n_o: dim 3, lengths {2, 40, 48}, strides {1920, 48, 1}"),
    "batched_gemm_add_add_relu_gemm_add": ("8 40 32 48 2", 768, "d01_g_m_n: dim 3, lengths {2, 8, 40}"),
    "gemm_reduce": ("40 48 64 -1 -1 -1", 2000, "c_m_n: dim 2, lengths {40, 48}, strides {48, 1}"),
    "batched_gemm_e_permute": ("2 3 8 16 32", 768, "lengths {2, 3, 8, 16}, strides {384, 16, 48, 1}"),
    "contraction_bilinear": (
        "3 4 2 8 2 4  32 8 4 1  64 8 4 1  64 16 8 1  128 32 16 1  2 -1",
        192,
        "e_ms_ns: dim 4, lengths {3, 4, 2, 8}, strides {128, 32, 16, 1}",
    ),
    "contraction_scale": ("3 4 2 8 2 4  32 8 4 1  64 8 4 1  128 32 16 1  2", 192, "strides {128, 32, 16, 1}"),
    "gemm_softmax_gemm_permute": ("8 40 32 48 1 4 0.5 1 0", 1536, "lengths {1, 4, 48, 40}, strides {7680, 48, 1, 192}"),
    "gemm_bias_softmax_gemm_permute": ("8 40 32 48 2 3 0.5", 2304, "lengths {2, 3, 8, 48}, strides {1152, 48, 144, 1}"),
    "batched_gemm_softmax_gemm": ("8 40 32 48 2 -1 40 -1 56 -1 -1 0 -1 0.5", 768, "{2, 32, 40}, strides {1600, 1, 40}"),
    "self_attention": ("40 32 1 2 0.5", 2560, "lengths {1, 2, 32, 40}, strides {2560, 32, 1, 64}"),
    "cross_attention": ("8 40 32 1 2 0.5", 512, "b0_gs_ns_ks: dim 4, lengths {1, 2, 40, 32}"),
    "convnd_fwd_residual": (GROUPED, 1440, "residual: dim 5, lengths {3, 2, 16, 3, 5}"),
    "conv_fwd_scaleadd_ab": (GROUPED, 1440, "wei_bias: dim 5, lengths {3, 16, 8, 3, 2}"),
    "conv2d_fwd": (CONV_2D, 480, "output: dim 5, lengths {1, 2, 16, 3, 5}, strides {16, 240, 1, 80, 16}"),
    "conv2d_fwd_bias_relu": (CONV_2D, 480, "bias: dim 2, lengths {1, 16}"),
    "conv2d_fwd_bias_relu_add": (CONV_2D, 480, "residual: dim 5, lengths {1, 2, 16, 3, 5}"),
    "conv2d_fwd_bias_relu_atomic_add": (CONV_2D, 480, "bias: dim 2, lengths {1, 16}"),
    "conv2d_fwd_int8": (CONV_2D, 480, "weight: dim 5, lengths {1, 16, 8, 3, 2}"),
    "convnd_fwd": ("1 2 2 32 24  3 9 2 1 1 1", 640, "in: dim 4, lengths {2, 2, 24, 9}, strides {432, 216, 1, 24}"),
    "convnd_fwd_bias_relu": (GROUPED, 1440, "bias: dim 5, lengths {3, 2, 16, 3, 5}, strides {480, 240, 1, 80, 16}"),
    "convnd_fwd_activation": (GROUPED, 1440, "out: dim 5, lengths {3, 2, 16, 3, 5}"),
    "convnd_fwd_convscale": (GROUPED, 1440, "out: dim 5, lengths {3, 2, 16, 3, 5}"),
    "grouped_conv_fwd": (GROUPED, 1440, "lengths {3, 2, 8, 7, 6}, strides {8, 1008, 1, 144, 24}"),
    "grouped_conv_fwd_bias_relu_add": (GROUPED, 1440, "residual: dim 2, lengths {3, 16}"),
    "convnd_bwd_data": (GROUPED, 2016, "in: dim 5, lengths {3, 2, 8, 7, 6}, strides {672, 336, 1, 48, 8}"),
    "grouped_conv_bwd_data": (GROUPED, 2016, "in: dim 5, lengths {3, 2, 8, 7, 6}, strides {672, 336, 1, 48, 8}"),
    "grouped_conv_bwd_data_bias_relu": (GROUPED, 2016, "bias: dim 2, lengths {3, 8}"),
    "grouped_conv_bwd_weight": (GROUPED, 2304, "wei: dim 5, lengths {3, 16, 8, 3, 2}"),
    "image_to_column": (GROUPED, 4320, "out: dim 3, lengths {3, 30, 48}, strides {1440, 48, 1}"),
    "column_to_image": (GROUPED, 2016, "in: dim 3, lengths {3, 30, 48}, strides {1440, 48, 1}"),
}


@pytest.mark.parametrize("name", POSITIONAL)
def test_each_example_verifies_on_the_emulator(cli, name):
    arguments, elements, tensor = CASES[name]
    run = cli(f"example {name} 1 2 0 {arguments} {EMULATOR}")
    assert run.passed_on_emulator(elements)
    assert tensor in run.out
    perf, multiplies = run.words("Perf:"), "column" not in name
    assert perf[2::2] == ["ms,", *["TFlops,"] * multiplies, "GB/s"]
    assert all(math.isnan(float(word)) for word in perf[1::2])
    assert bool(re.search(r" [1-9][0-9,]* matrix instructions", run.lines("launch:")[0])) == multiplies


def test_bilinear_at_full_size_has_cks_tile_and_its_counts_of_work(cli):
    line = "example example_gemm_bilinear_xdl_fp16 1 1 1 3840 4096 4096 4096 4096 4096 4096 0.5 0.5"
    (record,) = cli(f"{line} --target mi300x --compile-only --json").records
    assert "block=256x128x32,waves=2x2,mma=32x32x8" in record["best"]["schedule"]
    assert (record["device"], record["verified"], record["best"]["ms"]) == (None, None, None)
    published_ms = 0.936965
    assert record["flop"] / 1e9 / published_ms == pytest.approx(137.517, rel=1e-5)
    assert record["bytes"] / 1e6 / published_ms == pytest.approx(102.959, rel=1e-5)


def test_rates_are_the_work_over_the_time(cli, monkeypatch):
    monkeypatch.setattr(harness, "time_kernel", lambda *_, repeats, **__: repeats / 1000)
    perf = cli("example gemm_bilinear 0 1 2 40 48 64 64 64 48 56 0.5 0.5 --device cpu").words("Perf:")
    assert [float(word) for word in perf[1::2]] == pytest.approx([0.002, 2 * 40 * 48 * 64 / 2e6, 15104 / 2e3])


def test_more_launches_than_a_graph_holds_are_cut_short_with_a_note(cli, monkeypatch):
    monkeypatch.setattr(harness, "time_kernel", lambda *_, repeats, **__: repeats / 1000)
    run = cli("example gemm_bilinear 0 1 10000 40 48 64 64 64 48 56 0.5 0.5 --device cpu")
    assert run.words("Perf:")[1] == "1" and "mean of 1000 launches at most, not of 10000" in run.out


def pytest_generate_tests(metafunc):
    if "binary" in metafunc.fixturenames:
        everyone = [binary for name in POSITIONAL for binary in EXAMPLES[name].binaries]
        metafunc.parametrize("binary", everyone if metafunc.config.getoption("--draws") > 1 else DISTINCT)


def test_binaries_verify(cli, device, binary):
    arguments, elements, _ = CASES[NAMES[binary][0]]
    run = cli(f"example {binary} 1 2 0 {arguments} --device {device}")
    assert run.status == 0 and f" {elements} elements match" in run.lines("Pass:")[0], run.err


def described(line):
    name, *words = line.split()
    example = NAMES[name][1]
    return example.problem(example.runs(words)[0], as_target("gfx942"))


@pytest.mark.parametrize(
    ("line", "dtypes", "a_strides", "b_strides"),
    [
        ("example_gemm_xdl_fp16", "f16 f16 f16", [4096, 1], [4096, 1]),
        ("example_gemm_xdl_bf16 1 1 0 16 64 32 32 32 64", "bf16 bf16 bf16", [32, 1], [1, 32]),
        ("example_gemm_xdl_int8", "i8 i8 i8", [4096, 1], [1, 4096]),
        ("example_gemm_xdl_fp64", "f64 f64 f64", [4096, 1], [1, 4096]),
        ("example_gemm_dl_fp32", "f32 f32 f32", [1, 3840], [4096, 1]),
        ("example_gemm_xdl_fp16_fp8_v3", "f8E4M3FNUZ f16 f16", [4096, 1], [1, 4096]),
        ("example_gemm_xdl_skip_b_lds_fp16", "f32 f32 f32", [4096, 1], [1, 4096]),
    ],
)
def test_a_binary_has_its_own_types_and_layouts(line, dtypes, a_strides, b_strides):
    a, b, c = described(line).tensors
    assert ([str(x.type.dtype) for x in (a, b, c)], a.strides, b.strides) == (dtypes.split(), a_strides, b_strides)


def convolved(x, w):
    """With the windows of `CONV_2D`."""
    padded = np.pad(x, [(0, 0)] * 3 + [(1, 0), (0, 1)])
    taps = ((padded[..., i : i + 5 : 2, 2 * j : 2 * j + 5], w[..., i, j]) for i, j in np.ndindex(3, 2))
    return sum(np.einsum("gnchw,gkc->gnkhw", *pair) for pair in taps)


def attended(scores, values):
    return np.exp(scores) / np.exp(scores).sum(-1, keepdims=True) @ values


FORMULAS = {
    "batched_gemm_softmax_gemm": lambda a, b0, b1: attended(0.5 * a @ b0, b1),
    "cross_attention": lambda a, b0, b1: attended(0.5 * a @ b0.mT, b1.mT),
    "conv_fwd_scaleadd_ab": lambda x, x_bias, w, w_bias: convolved(x + x_bias, w + w_bias),
    "convnd_fwd_residual": lambda x, w, residual: convolved(x, w) + residual,
    "example_convnd_fwd_xdl_scaleadd_scaleadd_relu_bcasted_bias_fp16": lambda x, w, z, bias: np.maximum(
        convolved(x, w) + z + bias[:, None, :, None, None], 0
    ),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_an_example_computes_cks_formula(name):
    problem = described(f"{name} 1 2 0 {CASES[NAMES[name][0]][0]}")
    *inputs, result = tensors_after(problem, "emulator:gfx942").values()
    assert is_close(result, FORMULAS[name](*inputs), 1e-2)


def test_every_binary_describes_its_default_problem():
    assert all(described(name).nbytes > 0 for name in NAMES)


def test_a_bias_is_left_out_of_the_bytes_where_ck_leaves_it_out():
    assert described("example_convnd_fwd_dl_fp16").nbytes == described("example_convnd_fwd_xdl_fp16").nbytes


def test_some_binaries_are_timed_by_default():
    timed = [
        NAMES[x][1].runs([])[0]["time"] for x in ("example_grouped_conv_fwd_xdl_fp16", "example_convnd_fwd_xdl_fp16")
    ]
    assert timed == [1, 0]


def test_stream_k_takes_its_grid_from_the_arguments(cli):
    (record,) = cli(f"example gemm_streamk 1 2 0 {CASES['gemm_streamk'][0]} {EMULATOR} --json").records
    assert "block=224x256x64" in record["best"]["schedule"]
    assert record["best"]["launches"][0]["grid"] == [2, 1, 1]


def test_stream_k_on_the_cpu_says_that_k_is_not_divided(cli):
    run = cli("example gemm_streamk 1 2 0 8 8 8 -1 -1 -1 --device cpu")
    assert run.status == 0 and "does not divide K" in run.out


def test_gemm_reduce_without_sizes_runs_all_four_layouts(cli, monkeypatch):
    monkeypatch.setitem(EXAMPLES["gemm_reduce"].own_defaults, "M", 40)
    monkeypatch.setitem(EXAMPLES["gemm_reduce"].own_defaults, "N", 48)
    monkeypatch.setitem(EXAMPLES["gemm_reduce"].own_defaults, "K", 64)
    run = cli(f"example test_gemm_reduce_fp16 {EMULATOR}")
    assert len(set(zip(run.lines("a_m_k"), run.lines("b_k_n"), strict=True))) == 4
    assert run.out.endswith("test GEMM+Reduce fp16: Pass\n")


@pytest.mark.usefixtures("wrong_results")
@pytest.mark.parametrize("name", ["gemm_bilinear", "gemm_reduce"])
def test_wrong_numbers_exit_with_1(cli, name):
    run = cli(f"example {name} 1 2 0 {CASES[name][0]} {EMULATOR}")
    assert run.status == 1 and "Pass" not in run.out and "Fail" in run.out.splitlines()[-1]
    assert run.err.startswith("Error: Incorrect results! 1 of 1920 elements")


@pytest.mark.parametrize(
    "line",
    [
        f"example gemm_reduce 0 2 0 40 48 64 -1 -1 -1 {EMULATOR}",
        f"example gemm 1 2 0 0 48 64 -1 -1 -1 {EMULATOR}",
        f"{BILINEAR} --target gfx942 --compile-only",
    ],
)
def test_a_run_that_verified_nothing_reports_no_pass(cli, line):
    run = cli(line)
    assert run.status == 0 and "Pass" not in run.out and run.lines("Not verified")


@pytest.mark.usefixtures("wrong_results")
def test_init_0_does_not_verify_on_zeros(cli):
    run = cli(f"{BILINEAR.replace('1 2 0', '1 0 0')} {EMULATOR}")
    assert "init 0 takes the data of init 1" in run.out and run.status == 1


def test_a_target_without_its_gpu_is_emulated_and_never_timed(cli):
    run = cli(f"{BILINEAR.replace('1 2 0', '1 2 1')} --target gfx942")
    if run.lines("device: hip"):
        pytest.skip("this machine has a gfx942")
    assert run.passed_on_emulator(1920) and "no gfx942 GPU" in run.out
    assert run.words("Perf:")[1] == "nan" and "has no time" in run.out


def test_dump_leaves_every_stage(cli, tmp_path):
    assert cli(f"{BILINEAR} --target gfx942 --compile-only --dump {tmp_path}").status == 0
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names[0] == "00-linalg.mlir" and any(name.endswith(".hsaco") for name in names)


@pytest.mark.parametrize(
    ("line", "phrases"),
    [
        ("example gemm_bilinear 1 2", ["got 2 arguments", "0 or 3 or 5 or 12", "StrideD StrideE alpha beta"]),
        ("example gemm 1 2 0 4x 8 8 8 8 8", ["M is '4x'", "an integer"]),
        ("example gemm 1 2 0 -8 8 8 8 8 8", ["M is '-8'", "from 0"]),
        ("example gemm_bilinear 1 2 0 half 1", ["alpha is 'half'"]),
        ("example gemm 1 2 0 8 8 8 8 8 4", ["StrideC is 4", "at least 8"]),
        ("example convnd_fwd 1 2 0 1 1 1 1 1 9 4 1 1 0 0", ["the filter reaches over 9"]),
        (f"example gemm 1 2 0 2000000000 1 2000000000 -1 -1 -1 {EMULATOR}", ["8e+09 GB", "--compile-only"]),
        ("example gemm_fast", ["gemm_fast", "ck-mlir example --help"]),
        ("example example_gemm_xdl_f16", ["the nearest is example_gemm_xdl_"]),
        (f"{BILINEAR} --device emulator:gfx1", ["no device 'emulator:gfx1'"]),
        (f"{BILINEAR} --target gfx1", ["not a supported target"]),
        (f"{BILINEAR} --target gfx90a {EMULATOR}", ["--target is gfx90a"]),
        (f"{BILINEAR} --schedule block=256x256x128 {EMULATOR}", ["LDS"]),
        (f"{BILINEAR} --schedule large", ["cannot read 'large'"]),
    ],
)
def test_refusals(cli, line, phrases):
    assert cli(line).refused(*phrases)
