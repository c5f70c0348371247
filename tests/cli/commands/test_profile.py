"""`ck-mlir profile`: ckProfiler's operations, codes, sweeps and log lines."""

import itertools

import numpy as np
import pytest

import ck_mlir as ck
from ck_mlir.cli.commands import profile
from ck_mlir.cli.parsing import positionals
from ck_mlir.cli.programs.operations import OPERATIONS
from ck_mlir.cli.programs.row_operations import ROW_OPERATIONS
from ck_mlir.cli.running import harness, instances
from ck_mlir.targets import as_target

PRODUCTS = [name for name in OPERATIONS if name not in ROW_OPERATIONS]  # the others have a file of their own
EMULATOR = "--device emulator:gfx942"
TILE = "--schedule block=32x32x32"
CHOOSES = ("transpose", "permute_scale", "conv_tensor_rearrange", "batched_gemm_gemm", "batched_gemm_add_relu_gemm_add")
SIZE = "40 48 64 -1 -1 -1"
CONV = "2 2 2 16 8  3 2  7 6  2 1  1 2  1 0  0 1"  # gives 3 x 5
GROUPS = "0,40,8 16,48,24 64,64,96 -1,-1,-1 -1,-1,-1 -1,56,-1"
CHAIN = "40 48 32 24 2"

# The arguments, the number of results, and where CK's log parser looks for TFlops, if it has any.
CASES = {
    "gemm": (f"2 3 1 2 0 1 {SIZE}", 1920, "Best Perf for", 33),
    "gemm_universal": (f"7 1 1 2 0 1 {SIZE} 2", 1920, "Best Perf for", 36),
    "gemm_universal_streamk": (f"1 0 1 2 0 1 {SIZE} 1 3", 1920, "Best Perf for", 41),
    "gemm_splitk": (f"6 2 1 2 0 1 {SIZE} 2 1 10", 1920, "Best Perf for", 36),
    "gemm_bilinear": (f"3 1 1 1 0 1 {SIZE} 56 1 -1", 1920, "Best Perf:", 4),
    "gemm_add_add_fastgelu": ("1 1 1 2 0 1 40 48 64 -1 -1 0 -1 -1", 1920, "Best Perf:", 4),
    "gemm_reduce": (f"1 2 1 2 0 1 {SIZE} 1", 2000, "Best Perf:", 4),
    "batched_gemm": (f"0 1 1 2 0 1 {SIZE} -1 0 2000 2", 3840, "Best Perf:", 4),
    "grouped_gemm": (f"1 1 1 2 0 1 {GROUPS} 2 1 10", 2112, "Best Perf:", 4),
    "grouped_conv_fwd": (f"6 2 0 1 2 0 1 {CONV}", 960, "tflops:", 1),
    "grouped_conv_bwd_data": (f"1 1 1 2 0 1 {CONV}", 1344, "tflops:", 1),
    "grouped_conv_bwd_weight": (f"2 0 1 2 0 1 {CONV} 2", 1536, "tflops:", 1),
    "contraction_bilinear": ("0 2 2 1 1 2 0 1 2 -1 3 4 2 8 2 4", 192, "Best Perf for", 39),
    "transpose": ("1 1 2 0 1 2 16 3 4 5", 1920, "Best Perf:", 4),
    "gemm_universal_reduce": (f"5 0 1 1 0 1 {SIZE} 2 1 10 0", 1920, "Best Perf for", 36),
    "gemm_streamk": ("1 0 1 1 0 1 40 48 64 0 0 0 3", 1920, "Best Perf for", 33),
    "gemm_add": (f"0 0 1 2 0 1 {SIZE} -1", 1920, "Best Perf:", 4),
    "gemm_add_relu": (f"1 0 1 1 0 1 {SIZE} 56", 1920, "Best Perf:", 4),
    "gemm_add_silu": (f"0 1 1 2 0 1 {SIZE} -1", 1920, "Best Perf:", 4),
    "gemm_fastgelu": (f"1 3 1 2 0 1 {SIZE}", 1920, "Best Perf:", 4),
    "gemm_add_fastgelu": (f"5 0 1 2 0 1 {SIZE} -1", 1920, "Best Perf:", 4),
    "gemm_add_multiply": (f"1 2 1 1 0 1 {SIZE} -1 -1", 1920, "Best Perf:", 4),
    "gemm_multiply_add": (f"1 1 1 2 0 1 {SIZE} -1 -1", 1920, "Best Perf:", 4),
    "gemm_multiply_multiply": ("7 1 1 2 0 1 40 48 64 -1 -1 0 0 -1 2 1 10 0", 1920, "Best Perf for", 36),
    "gemm_ab_scale": ("7 1 1 1 1 0 1 40 144 256 -1 -1 -1", 5760, "Best Perf for", 33),
    "gemm_add_relu_add_layernorm": ("1 1 1 1 0 1 40 48 64 -1 -1 0 -1 56", 1920, "Best Perf:", None),
    "gemm_bias_add_reduce": (f"1 1 1 2 0 1 {SIZE} -1", 2000, "Best Perf:", 4),
    "batched_gemm_multi_d": (f"1 1 1 1 0 1 {SIZE} -1 -1 -1 2", 3840, "Best Perf:", 4),
    "batched_gemm_reduce": (f"1 0 1 2 0 1 {SIZE} 2", 4000, "Best Perf:", 4),
    "batched_gemm_gemm": (f"1 1 1 1 0 1 {CHAIN}", 1920, "Best Perf:", 4),
    "batched_gemm_add_relu_gemm_add": (f"1 0 1 2 0 1 {CHAIN} -1 -1 0 -1 0 32 -1 0 -1 -1 -1 -1", 1920, "Best Perf:", 4),
    "grouped_gemm_fixed_nk": ("0 0 1 1 0 1 8,40 48,48 64,64 64,64 48,48 48,48", 2304, "Best Perf:", 4),
    "grouped_gemm_two_stage": (f"2 1 1 2 0 1 {GROUPS} 2", 2112, "Best Perf:", 4),
    "grouped_gemm_fastgelu": (f"1 2 1 2 0 1 {GROUPS}", 2112, "Best Perf:", 4),
    "grouped_gemm_tile_loop": (f"0 0 1 1 0 1 {GROUPS} 1 10", 2112, "Best Perf:", 4),
    "grouped_gemm_multiply_tile_loop": (f"0 0 1 2 0 1 {GROUPS}", 2112, "Best Perf:", 4),
    "contraction_scale": ("0 0 2 0 1 2 0 1 0.5 3 4 2 8 2 4", 192, "Best Perf for", 39),
    "grouped_conv_fwd_tile": (f"2 3 0 1 2 0 1 {CONV}", 960, "avg_time:", None),
    "grouped_conv_bwd_data_tile": (f"1 3 1 2 0 1 {CONV} 2", 1344, "\tavg_time:", None),
    "grouped_conv_bwd_weight_tile": (f"1 4 1 2 0 1 {CONV} 1", 1536, "\tavg_time:", None),
    "grouped_conv_fwd_outelementop": (f"2 1 1 1 1 0 1 {CONV}", 960, "tflops:", 1),
    "conv_fwd": (f"3 1 1 1 0 1 {CONV}", 960, "tflops:", 1),
    "conv_bwd_data": (f"2 0 1 2 0 1 {CONV}", 1344, "tflops:", 1),
    "conv_fwd_bias_relu": (f"1 1 1 1 1 2 0 1 {CONV[4:]}", 480, "Best Perf:", 4),
    "conv_fwd_bias_relu_add": (f"1 0 1 0 1 2 0 1 {CONV[4:]}", 480, "Best Perf:", 4),
    "conv_tensor_rearrange": (f"1 1 1 1 0 1 0 {CONV}", 2880, "avg_time:", None),
    "permute_scale": ("1 1 2 0 1 8 6 40 0 1 2 2 0 1", 1920, "Best perf", None),
}


def build(name, arguments, target="gfx942"):
    operation = OPERATIONS[name]
    values = operation.settled(operation.defaults | positionals.read(operation.forms, arguments.split()))
    return operation.build(values, as_target(target))


def schedule_of(name):
    return "--schedule default" if name in CHOOSES else "--schedule block=32x32x128" if "ab_scale" in name else TILE


def run_case(cli, name):
    return cli(f"profile {name} {CASES[name][0]} {EMULATOR} {schedule_of(name)}")


def test_there_are_cks_61_operations_and_the_tile_names():
    assert len([name for name in OPERATIONS if not name.endswith("_tile")]) == 61 == len(OPERATIONS) - 3


@pytest.mark.parametrize("name", PRODUCTS)
def test_each_operation_verifies_on_the_emulator(cli, name):
    (_, elements, start, position), run = CASES[name], run_case(cli, name)
    assert run.passed_on_emulator(elements) and not run.err
    assert (
        run.words(start)[position] == "nan" if position else "nan" in run.lines(start)[0]
    ) and "has no time" in run.out
    schedule = ck.Schedule.parse(next(word for word in run.words("Perf:") if "=" in word).rstrip(","))
    assert schedule.pipeline == "tiled" and (name in CHOOSES or schedule.block[:2] == (32, 32))
    launches = {line.split()[1] for line in run.lines("launch:")}
    assert run.lines("The best takes") == [f"The best takes {len(launches)} launches, and a time covers them all."] * (
        len(launches) > 1
    )


@pytest.fixture
def made_up_times(monkeypatch):
    """The emulator poses as hardware, on which a kernel is fastest with K in two pieces."""
    monkeypatch.setattr(harness.Place, "is_emulated", False)
    monkeypatch.setattr(
        harness, "time_kernel", lambda kernel, *_, **__: 0.001 if kernel.schedule.split_k == 2 else 0.002
    )


@pytest.mark.usefixtures("made_up_times")
@pytest.mark.parametrize("name", {(x, y): name for name, (_, _, x, y) in reversed(CASES.items()) if y}.values())
def test_tflops_are_where_cks_log_parser_looks(cli, name):
    (arguments, _, start, position), run = CASES[name], run_case(cli, name)
    milliseconds = float(run.words("Perf:")[1])
    expected = build(name, arguments).flop / 1e9 / milliseconds
    assert float(run.words(start)[position]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.usefixtures("made_up_times")
def test_the_fastest_of_a_sweep_is_best_and_its_name_gives_it_back(cli, monkeypatch):
    monkeypatch.setattr(instances, "_named_tiles", lambda *_: [ck.Schedule(block=(256, 256, 512))])
    monkeypatch.setattr(profile, "_QUIET_SECONDS", 0)
    splits = instances.split_k
    monkeypatch.setattr(instances, "split_k", lambda pieces, sweep: splits(pieces, sweep[:2]))
    line = f"profile gemm_universal 1 1 1 1 0 1 40 48 128 -1 -1 -1 -1 {EMULATOR}"
    run = cli(line)
    assert run.status == 0 and "1 of 2 instances done" in run.err
    assert int(run.words("found")[1]) == len(run.lines("Perf:")) + run.out.count("does not support this problem: block")
    best = run.lines("Best Perf")[0]
    assert best.startswith(
        "Best Perf for datatype = f16 ALayout =  RowMajor BLayout =  ColumnMajor M = 40 N = 48 K = 128 "
        "StrideA = 128 StrideB = 128 StrideC = 48 KBatch = 2 : 0.001 ms, 0.49152 TFlops, 26.368 GB/s, "
    )
    again = cli(f"{line} --schedule {best.split()[-1]}")
    assert again.lines("Best Perf") == [best] and len(again.lines("Perf:")) == 1


@pytest.mark.parametrize("target", ["gfx942", "sm_90a"])
def test_a_sweep_covers_the_named_tiles_and_cks_splits(target):
    problem = build("gemm_universal", "1 1 1 1 0 1 4096 2112 7168 -1 -1 -1 -1", target)
    found = instances.find(problem, as_target(target), None, OPERATIONS["gemm_universal"].partitions({"KBatch": -1}))
    assert len({x.block for x in found.schedules}) >= 8
    assert {x.split_k for x in found.schedules} >= {1, 2, 4, 8, 16, 19, 32, 38}
    assert all(ck.Schedule.parse(str(x)) == x for x in found.schedules)


def test_options_may_stand_between_the_arguments(cli, monkeypatch):
    seen = []
    monkeypatch.setattr(profile, "sweep", lambda name, values, *_: seen.append(values) or 0)
    cli("profile gemm 1 1 1 2 0 1 40 48 64 -1 56 -1 1 10000 --instance 2")
    cli("profile gemm 1 1 --json 1 2 0 1 40 48 64 --instance 2 -1 56 -1 1 10000")
    assert seen[0] == seen[1] and (seen[1]["StrideB"], seen[1]["iters"]) == (56, 10000)


def test_grouped_gemm_keeps_k_batch_before_the_launch_counts(cli):
    run = cli(f"profile grouped_gemm {CASES['grouped_gemm'][0]} {EMULATOR} {TILE}")
    assert run.lines("Best Perf:")[0].endswith("split_k=2, KBatch = 2")


@pytest.mark.parametrize(
    ("target", "name"),
    [("gfx90a", "f8E4M3FNUZ"), ("gfx942", "f8E4M3FNUZ"), ("gfx950", "f8E4M3FN"), ("cpu", "f8E4M3FN")],
)
def test_f8_is_the_format_of_the_chip(target, name):
    assert {x.type.dtype.name for x in build("gemm", f"4 0 1 1 0 0 {SIZE}", target).tensors} == {name}


@pytest.mark.parametrize(
    ("layout", "strides"),
    [(0, [[64, 1], [48, 1]]), (1, [[64, 1], [1, 64]]), (2, [[1, 40], [48, 1]]), (3, [[1, 40], [1, 64]])],
)
def test_gemm_layout_codes(layout, strides):
    assert [x.strides for x in build("gemm", f"1 {layout} 1 1 0 0 {SIZE}").arguments] == strides


def test_conv_layout_codes_are_shifted_for_backward_weight():
    def input_strides(name, arguments):
        return build(name, arguments).tensors[0].strides

    by_code = [[672, 336, 42, 6, 1], [672, 336, 1, 48, 8], [8, 672, 1, 96, 16], *[[336, 672, 42, 6, 1]] * 2]
    assert [input_strides("grouped_conv_bwd_weight", f"1 {x} 1 1 0 0 {CONV} 1") for x in range(5)] == by_code
    assert [input_strides("grouped_conv_fwd", f"1 {x} 0 1 1 0 0 {CONV}") for x in range(4)] == by_code[1:]
    weights = [build("grouped_conv_fwd", f"1 {x} 0 1 1 0 0 {CONV}").tensors[1].strides for x in (2, 3)]
    assert weights == [[768, 48, 1, 16, 8], [768, 48, 6, 2, 1]]


def test_a_contraction_honours_its_strides():
    strides = [[64, 16, 4, 1], [1, 2, 16, 32], [0, 0, 8, 1], [128, 32, 16, 1]]
    arguments = " ".join(map(str, itertools.chain(*strides)))
    problem = build("contraction_bilinear", f"{CASES['contraction_bilinear'][0]} {arguments}")
    assert [x.strides for x in problem.tensors] == strides


def gelu(x):
    return x / (1 + np.exp(-2 * x * (0.035677 * x * x + 0.797885)))


def normed(h):
    return (h - h.mean(-1, keepdims=True)) / np.sqrt(h.var(-1, keepdims=True) + 1e-5)


def by_block(scales, like, block):
    return np.kron(scales, np.ones(block))[: like.shape[0], : like.shape[1]]


# The check holds a kernel to its op. These hold the op to CK's formula.
FORMULAS = {
    "gemm_add": lambda a, b, d: a @ b + d,
    "gemm_add_relu": lambda a, b, d: np.maximum(a @ b + d, 0),
    "gemm_add_silu": lambda a, b, d: (a @ b + d) / (1 + np.exp(-a @ b - d)),
    "gemm_fastgelu": lambda a, b: gelu(a @ b),
    "gemm_add_fastgelu": lambda a, b, d: gelu(a @ b + d),
    "gemm_add_multiply": lambda a, b, d0, d1: (a @ b + d0) * d1,
    "gemm_multiply_add": lambda a, b, d0, d1: a @ b * d0 + d1,
    "gemm_multiply_multiply": lambda a, b, d0, d1: a @ b * d0[0] * d1[:, :1],
    "gemm_ab_scale": lambda a, sa, b, sb: (a * by_block(sa, a, (1, 128))) @ (b * by_block(sb, b, (128, 128))),
    "gemm_add_relu_add_layernorm": lambda a, b, d0, d1, gamma, beta: (
        normed(np.maximum(a @ b + d0, 0) + d1) * gamma + beta
    ),
    "gemm_bias_add_reduce": lambda a, b, bias, d: a @ b + bias + d,
    "batched_gemm_gemm": lambda a, b0, b1: a @ b0 @ b1,
    "batched_gemm_add_relu_gemm_add": lambda a, b0, d0, b1, d1: np.maximum(a @ b0 + d0, 0) @ b1 + d1,
    "contraction_scale": lambda a, b: 0.5 * np.einsum("abkl,cdkl->abcd", a, b),
    "permute_scale": lambda a: 2 * a,
}


def logged(cli, name, arguments, options):
    """The tensors that a run prints when its `log` is 1."""
    words, form = arguments.split(), OPERATIONS[name].forms[0]
    words[[field.name for field in form].index("log")] = "1"
    run = cli(f"profile {name} {' '.join(words)} {EMULATOR} {options}")
    assert run.status == 0
    tensors = build(name, arguments).tensors
    return [np.array(run.words(f"{x.name} =")[2].split(","), float).reshape(x.lengths) for x in tensors]


@pytest.mark.parametrize("name", FORMULAS)
def test_an_operation_computes_cks_formula(cli, name):
    tensors, count = logged(cli, name, CASES[name][0], schedule_of(name)), FORMULAS[name].__code__.co_argcount
    with np.errstate(over="ignore"):
        expected = FORMULAS[name](*tensors[:count])
    np.testing.assert_allclose(tensors[count], expected, rtol=2**-8, atol=2**-9 * abs(expected).mean())


@pytest.mark.parametrize(("layout", "direction"), [(1, 0), (0, 1)])
def test_columns_are_a_matrix_for_each_group(cli, layout, direction):
    arguments = f"1 {layout} 1 1 0 0 {direction} {CONV}"
    image, columns = logged(cli, "conv_tensor_rearrange", arguments, "--schedule default")[:: -1 if direction else 1]
    sums = np.zeros((2, 2, 8, 8, 7))  # G N C, and the image with its padding
    padded, columns = np.pad(image, [(0, 0)] * 3 + [(1, 0), (0, 1)]), columns.reshape(2, 2, 3, 5, 3, 2, 8)
    for y, x in np.ndindex(3, 2):
        at, tap = np.s_[..., y : y + 5 : 2, 2 * x : 2 * x + 5], np.moveaxis(columns[..., y, x, :], -1, 2)
        sums[at] += tap
        assert direction or np.array_equal(tap, padded[at])
    assert not direction or np.array_equal(image, sums[..., 1:, :-1])


def test_four_bit_weights_keep_cks_stride(cli):
    run = cli(f"profile gemm_universal 8 1 1 2 0 1 40 48 64 64 80 48 1 {EMULATOR} {TILE}")
    assert run.passed_on_emulator(1920) and " StrideB = 80 " in run.out
    assert run.lines("b_k_n:") == ["b_k_n: dim 2, lengths {32, 48}, strides {1, 40}"]


def test_lines_that_depend_on_the_arguments(cli):
    def out(line):
        return cli(f"profile {line} --target gfx942 --compile-only {TILE}").out

    assert "Best Perf for datatype = fp8 ALayout" in out(f"gemm 4 1 1 1 0 0 {SIZE}")
    assert "SplitK" not in out(f"grouped_conv_bwd_data {CASES['grouped_conv_bwd_data'][0]}")
    assert "GB/s: nan, SplitK 2" in out(f"grouped_conv_bwd_data 1 3 1 2 0 1 {CONV} 2")
    assert "There is no tf32 here" in out(f"grouped_conv_fwd 8 1 0 1 1 0 0 {CONV}")


def test_instances_are_listed_and_chosen_by_number(cli):
    line = f"profile grouped_conv_bwd_weight 1 2 1 1 0 0 {CONV} all --target gfx942 --compile-only {TILE}"
    listing = cli(f"{line} --list-instances")
    count = len(listing.lines("["))
    assert count > 1 and listing.lines("Total:") == [f"Total: {count} valid instances"] and "Perf" not in listing.out
    assert cli(f"{line} --instance 1").words("name:")[1] == listing.words("[1]")[1]
    assert cli(f"{line} --instance {count}").refused(f"the last is {count - 1}")


def test_log_prints_the_tensors(cli):
    run = cli("profile gemm 1 1 0 0 1 0 1 2 3 -1 -1 -1 --device cpu")  # init 0 is all ones
    assert run.lines("a_m_k =") + run.lines("c_m_n =") == ["a_m_k = 1,1,1", "c_m_n = 3,3"]


@pytest.mark.usefixtures("wrong_results")
def test_a_wrong_kernel_is_never_the_best(cli):
    run = cli(f"profile gemm_reduce {CASES['gemm_reduce'][0]} {EMULATOR} {TILE} --json")
    (record,) = run.records
    assert (run.status, record["verified"], record["best"]) == (1, False, None)


@pytest.mark.parametrize("name", OPERATIONS)
def test_help_names_each_positional(cli, name):
    run = cli(f"profile {name} --help")
    assert run.status == 0
    assert all(run.lines(f"  {field} ") for form in OPERATIONS[name].forms for field in form)


@pytest.mark.parametrize(
    ("line", "phrases"),
    [
        (f"gemm 9 1 1 1 0 0 {SIZE}", ["dtype is '9'", "1 (f16)"]),
        (f"gemm 1 4 1 1 0 0 {SIZE}", ["layout is '4'", "1 (MK_NK_MN)"]),
        (f"gemm 1 1 1 1 0 0 {SIZE} 1", ["got 13 arguments", "12 or 14"]),
        ("grouped_conv_fwd 1 1 0 1 1 0 0 3 1 1 1 1 3 3", ["got 14 arguments", "takes 30"]),
        ("permute_scale 1 1 1 0 0 8 4 0 0 1 0", ["input_order is [0, 0]", "from 0 to 1 once"]),
        ("permute_scale 1 1 1 0 0 8 4 0 1 1", ["got 10 arguments"]),
        ("gemm_universal 8 1 1 1 0 0 8 8 7 -1 -1 -1 1", ["K is 7", "make both even"]),
        ("grouped_gemm 1 1 1 1 0 0 8,8 8 8 8 8 8", ["M has 2, N has 1"]),
        ("grouped_gemm 1 1 1 1 0 0 8,x 8 8 8 8 8", ["M is 'x'"]),
    ],
)
def test_refusals(cli, line, phrases):
    assert cli(f"profile {line}").refused(*phrases)


def test_a_type_that_the_chip_cannot_multiply_runs_and_says_how(cli):
    outcome = cli("profile contraction_bilinear 1 1 1 1 1 1 0 0 1 1 8 8 8 --target gfx908")
    assert "lowered by the iree pipeline" in outcome.err
    assert "no MFMA" in outcome.err
