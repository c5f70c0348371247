"""`ck-mlir profile`: ckProfiler's operations, codes, sweeps and log lines."""

import itertools
import math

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
OTHER_TILES = {"transpose": "--schedule block=32x32x1"}
SIZE = "40 48 64 -1 -1 -1"
CONV = "2 2 2 16 8  3 2  7 6  2 1  1 2  1 0  0 1"  # gives 3 x 5

# The arguments, the number of results, and where CK's log parser looks for TFlops.
CASES = {
    "gemm": (f"2 3 1 2 0 1 {SIZE}", 1920, "Best Perf for", 33),
    "gemm_universal": (f"7 1 1 2 0 1 {SIZE} 2", 1920, "Best Perf for", 36),
    "gemm_universal_streamk": (f"1 0 1 2 0 1 {SIZE} 1 3", 1920, "Best Perf for", 41),
    "gemm_splitk": (f"6 2 1 2 0 1 {SIZE} 2 1 10", 1920, "Best Perf for", 36),
    "gemm_bilinear": (f"3 1 1 1 0 1 {SIZE} 56 1 -1", 1920, "Best Perf:", 4),
    "gemm_add_add_fastgelu": ("1 1 1 2 0 1 40 48 64 -1 -1 0 -1 -1", 1920, "Best Perf:", 4),
    "gemm_reduce": (f"1 2 1 2 0 1 {SIZE} 1", 2000, "Best Perf:", 4),
    "batched_gemm": (f"0 1 1 2 0 1 {SIZE} -1 0 2000 2", 3840, "Best Perf:", 4),
    "grouped_gemm": ("1 1 1 2 0 1 0,40,8 16,48,24 64,64,96 -1,-1,-1 -1,-1,-1 -1,56,-1 2 1 10", 2112, "Best Perf:", 4),
    "grouped_conv_fwd": (f"6 2 0 1 2 0 1 {CONV}", 960, "tflops:", 1),
    "grouped_conv_bwd_data": (f"1 1 1 2 0 1 {CONV}", 1344, "tflops:", 1),
    "grouped_conv_bwd_weight": (f"2 0 1 2 0 1 {CONV} 2", 1536, "tflops:", 1),
    "contraction_bilinear": ("0 2 2 1 1 2 0 1 2 -1 3 4 2 8 2 4", 192, "Best Perf for", 39),
    "transpose": ("1 1 2 0 1 2 16 3 4 5", 1920, "Best Perf:", 4),
}


def build(name, arguments, target="gfx942"):
    operation = OPERATIONS[name]
    return operation.build(positionals.read(operation.forms, arguments.split()), as_target(target))


@pytest.mark.parametrize("name", PRODUCTS)
def test_each_operation_verifies_on_the_emulator(cli, name):
    arguments, elements, start, position = CASES[name]
    run = cli(f"profile {name} {arguments} {EMULATOR} {OTHER_TILES.get(name, TILE)}")
    assert run.passed_on_emulator(elements)
    assert math.isnan(float(run.words(start)[position])) and "has no time" in run.out
    assert ck.Schedule.parse(run.words("Perf:")[7]).block[:2] == (32, 32)


@pytest.fixture
def made_up_times(monkeypatch):
    """The emulator poses as hardware, on which a kernel is fastest with K in two pieces."""
    monkeypatch.setattr(harness.Place, "is_emulated", False)
    monkeypatch.setattr(
        harness, "time_kernel", lambda kernel, *_, **__: 0.001 if kernel.schedule.split_k == 2 else 0.002
    )


@pytest.mark.usefixtures("made_up_times")
@pytest.mark.parametrize("name", PRODUCTS)
def test_tflops_are_where_cks_log_parser_looks(cli, name):
    arguments, _, start, position = CASES[name]
    run = cli(f"profile {name} {arguments} {EMULATOR} {OTHER_TILES.get(name, TILE)}")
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

    by_code = [[672, 336, 42, 6, 1], [672, 336, 1, 48, 8], [8, 672, 1, 96, 16], [336, 672, 42, 6, 1]]
    assert [input_strides("grouped_conv_bwd_weight", f"1 {x} 1 1 0 0 {CONV} 1") for x in range(4)] == by_code
    assert [input_strides("grouped_conv_fwd", f"1 {x} 0 1 1 0 0 {CONV}") for x in range(3)] == by_code[1:]


def test_a_contraction_honours_its_strides():
    strides = [[64, 16, 4, 1], [1, 2, 16, 32], [0, 0, 8, 1], [128, 32, 16, 1]]
    arguments = " ".join(map(str, itertools.chain(*strides)))
    problem = build("contraction_bilinear", f"{CASES['contraction_bilinear'][0]} {arguments}")
    assert [x.strides for x in problem.tensors] == strides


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
