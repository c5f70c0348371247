"""Reading CK's instances, its rules, and `ck-mlir check`."""

from __future__ import annotations

import io
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

import ck_mlir as ck
from ck_mlir.ck_instances import DEFAULT_TARGET, printed_schedule, read, read_one, rules
from ck_mlir.ck_instances.parameters import CDE_CLUSTER, CDE_VECTOR
from ck_mlir.cli import main
from ck_mlir.cli.problems.instance_problem import default_sizes, op_of
from ck_mlir.targets import TARGETS

A_CLUSTER, B_CLUSTER = "ABlockTransferThreadClusterLengths_AK0_M_AK1", "BBlockTransferThreadClusterLengths_BK0_N_BK1"

# Neighbouring values differ wherever they can, so that reading them in the wrong order shows.
TUNING: dict[str, Any] = {
    "BlockSize": 128,
    "MPerBlock": 96,
    "NPerBlock": 32,
    "KPerBlock": 64,
    "AK1": 8,
    "BK1": 4,
    "MPerXDL": 16,
    "NPerXDL": 16,
    "MXdlPerWave": 3,
    "NXdlPerWave": 2,
    A_CLUSTER: [8, 16, 1],
    "ABlockTransferThreadClusterArrangeOrder": [1, 0, 2],
    "ABlockTransferSrcAccessOrder": [0, 1, 2],
    "ABlockTransferSrcVectorDim": 2,
    "ABlockTransferSrcScalarPerVector": 4,
    "ABlockTransferDstScalarPerVector_AK1": 8,
    "ABlockLdsExtraM": 1,
    B_CLUSTER: [16, 4, 1],
    "BBlockTransferThreadClusterArrangeOrder": [0, 2, 1],
    "BBlockTransferSrcAccessOrder": [2, 0, 1],
    "BBlockTransferSrcVectorDim": 1,
    "BBlockTransferSrcScalarPerVector": 8,
    "BBlockTransferDstScalarPerVector_BK1": 4,
    "BBlockLdsExtraN": 0,
    "CShuffleMXdlPerWavePerShuffle": 1,
    "CShuffleNXdlPerWavePerShuffle": 2,
    CDE_CLUSTER: [1, 32, 1, 4],
    CDE_VECTOR: 8,
}
ARGUMENTS = ",\n".join(f"S<{', '.join(map(str, x))}>" if isinstance(x, list) else str(x) for x in TUNING.values())
SCHEDULE = ck.Schedule(block=(96, 32, 64), waves=(2, 1), mma=(16, 16, 16), scheduler="intrawave")
FUNCTORS = "PassThrough, PassThrough, PassThrough"

STREAM_K = f"""#include "a/header//with_slashes.hpp"
#define ACCUMULATOR float
using Half = ck::half_t;
using Input = Half;
using Left = ck::tensor_layout::gemm::ColumnMajor;
template <ck::index_t... Is> using S = ck::Sequence<Is...>;
static constexpr auto GemmDefault = ck::tensor_operation::device::GemmSpecialization::KPadding;
constexpr int unrelated = 6 * 7;
using Instance = ck::tensor_operation::device::DeviceGemm_Xdl_CShuffle_Streamk_V3
    <Left, Row, Row, Input, Input, Half, ACCUMULATOR, float, {FUNCTORS}, GemmDefault, {ARGUMENTS},
     ck::BlockGemmPipelineScheduler::Interwave, ck::BlockGemmPipelineVersion::v2>;
int main() {{ return 1 < 2; }}
"""
CONV = f"""using Instance = DeviceGroupedConvFwdMultipleABD_Xdl_CShuffle<
    1, ck::tensor_layout::convolution::NGCW, GKXC, ck::Tuple<G_K>, NGKW,
    ck::bhalf_t, ck::bhalf_t, float, float, ck::Tuple<float>, ck::bhalf_t, PassThrough, PassThrough, AddRelu,
    ConvolutionForwardSpecialization::OddC, GemmSpecialization::MNKPadding, 1, {ARGUMENTS}>;
"""
GEMM_ROW = f"DeviceGemm_Xdl_CShuffle<Row, Col, Row, F16, F16, F16, F32, F16, {FUNCTORS}, GemmDefault, 2, {ARGUMENTS}>,"
UNIVERSAL_ROW = (
    f"DeviceGemm_Xdl_CShuffleV3<Row, Col, Row, F8, F16, F16, F32, F16, {FUNCTORS}, GemmSpec, {ARGUMENTS}, "
    "BlkGemmPipeSched, BlockGemmPipelineVersion::v5>,"
)
FUSED_ROW = (
    "DeviceGemmMultipleD_Xdl_CShuffle<Row, Col, Row_Tuple, Row, F16, F16, F32, F32, F16_Tuple, F16, PassThrough, "
    f"PassThrough, Bilinear, GemmMNKPadding, 1, {ARGUMENTS}, LoopScheduler::Interwave>,"
)
CONV_V3_ROW = (
    "DeviceGroupedConvFwdMultipleABD_Xdl_CShuffle_V3<NDimSpatial, ALayout, BLayout, DsLayout, ELayout, F16, F16, F32, "
    f"F16, DsLayout, F16, {FUNCTORS}, ConvSpec, GemmMNKPadding, {ARGUMENTS}, Intrawave, BlockGemmPipelineVersion::v3>"
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            GEMM_ROW,
            "DeviceGemm_Xdl_CShuffle<Default, 128, 96, 32, 64, 8, 4, 16, 16, 3, 2, 4, 8, 1, 2> "
            "LoopScheduler: Default, PipelineVersion: v1",
        ),
        (
            FUSED_ROW,
            "DeviceGemmMultipleD_Xdl_CShuffle<128, 96, 32, 64, 8, 4, 16, 16, 3, 2, 4, 8, 1, 2, MNKPadding> "
            "LoopScheduler: Interwave, PipelineVersion: v1",
        ),
        (
            UNIVERSAL_ROW,
            "DeviceGemmXdlUniversal<Default, RCR> BlkSize: 128, BlkTile: 96x32x64, WaveTile: 16x16, WaveMap: 3x2, "
            "VmemReadVec: 4x8, BlkGemmPipelineScheduler: Intrawave, BlkGemmPipelineVersion: v5, "
            "BlkGemmPipelinePrefetchStages: 3",
        ),
        (
            STREAM_K,
            "DeviceGemmXdlUniversal<KPadding, CRR> BlkSize: 128, BlkTile: 96x32x64, WaveTile: 16x16, WaveMap: 3x2, "
            "VmemReadVec: 4x8, BlkGemmPipelineScheduler: Interwave, BlkGemmPipelineVersion: v2, "
            "BlkGemmPipelinePrefetchStages: 2",
        ),
        (CONV, "DeviceGroupedConvFwdMultipleABD_Xdl_CShuffle<128, 96, 32, 64, OddC, 16, 16, 3, 2, 4, 8, 8, 1, 2, 1>"),
        (
            CONV_V3_ROW,
            "DeviceGroupedConvFwdMultipleABD_Xdl_CShuffle_V3<128, 96, 32, 64, Default, 16, 16, 3, 2, 4, 8, 8, 1, 2, "
            "BlkGemmPipelineScheduler: Intrawave, BlkGemmPipelineVersion: v3>",
        ),
    ],
    ids=["gemm", "fused", "universal", "stream_k", "conv", "conv_v3"],
)
def test_each_class_is_read_in_order_and_has_cks_type_string(text: str, expected: str) -> None:
    instance = read_one(text)
    assert instance.type_string == expected
    assert {name: json.loads(json.dumps(instance[name])) for name in TUNING} == TUNING
    schedule = ck.Schedule.from_ck(text)
    assert (schedule.block, schedule.waves, schedule.mma) == (SCHEDULE.block, SCHEDULE.waves, SCHEDULE.mma)
    assert schedule.scheduler == ("interwave" if "Interwave" in expected else "intrawave")
    assert schedule.stream_k == (ck.StreamK() if text is STREAM_K else None)

    named = read_one(expected)
    given = {name: value for name, value in named.values.items() if name not in named.assumed}
    assert given.items() <= instance.values.items() and replace(named, printed="").type_string[:-1] == expected[:-1]
    assert ck.Schedule.from_ck(expected) == replace(schedule, stream_k=None)


def test_pipeline_v2_prefetches_more_of_a_small_tile() -> None:
    small = TUNING | {"BlkGemmPipelineVer": "v2", "KPerBlock": 16}  # 4 KiB a step, and two workgroups share 32
    assert read_one(small).type_string.endswith("PrefetchStages: 4")


def test_a_dict_json_and_files_agree(tmp_path: Path) -> None:
    (path := tmp_path / "instance.json").write_text(json.dumps(TUNING))
    spelled = TUNING | {A_CLUSTER: "ck::Sequence<8, 16, 1>", B_CLUSTER: "16, 4, 1", "AK1": "8", "BK1": 4.0}
    for source in (TUNING, spelled, json.dumps(TUNING), f"```json\n{json.dumps(TUNING)}\n```", path, str(path)):
        assert ck.Schedule.from_ck(source) == SCHEDULE


@pytest.mark.parametrize(
    ("extra", "key"),
    [
        ({}, "gemm_xdl_cshuffle"),
        ({"BlkGemmPipelineVer": "v3"}, "gemm_universal_v3"),
        ({"BlkGemmPipelineVer": "v3", "list": "my_streamk_instances", "line": 7}, "gemm_universal_streamk_v3"),
        ({"class": "DeviceGemm_Xdl_CShuffle_Streamk_V3"}, "gemm_universal_streamk_v3"),
        ({"DsDataType": ["F16"]}, "gemm_multiple_d"),
        ({"ALayout": "NDHWGC"}, "grouped_conv_fwd"),
        ({"ConvForwardSpecialization": "OddC", "BlkGemmPipeSched": "Interwave"}, "grouped_conv_fwd_v3"),
    ],
)
def test_named_parameters_find_their_class(extra: dict[str, Any], key: str) -> None:
    assert read_one(TUNING | extra).device_class.key == key


def test_a_row_with_lists_stands_for_each_combination() -> None:
    row = read_one(TUNING | {"BlkGemmPipeSched": ["Interwave", "Intrawave"], "GemmSpec": ["KPadding", "MPadding"]})
    assert (row["BlkGemmPipeSched"], row["GemmSpec"]) == ("Intrawave", "KPadding")
    assert [ck.Schedule.parse(printed_schedule(x)).scheduler for x in row.variants()] == ["interwave"] * 2 + [
        "intrawave"
    ] * 2


def test_lists_of_instances() -> None:
    document = {"notes": "", "gemm_universal_streamk_v3": [TUNING], "grouped_conv_fwd": [TUNING, TUNING]}
    assert [x.device_class.is_conv for x in read(json.dumps(document))] == [False, True, True]
    with pytest.raises(ck.ScheduleError, match=r"2 instances \(line 1, line 29\)"):
        ck.Schedule.from_ck(f"{GEMM_ROW}\n{FUSED_ROW}")


@pytest.mark.parametrize("text", [STREAM_K, json.dumps(TUNING, indent=1)], ids=["c++", "json"])
def test_how_text_was_saved_does_not_matter(text: str, tmp_path: Path) -> None:
    expected = read_one(text).values
    commented = "/* {{OLD}}, 1> \n */" + text.replace(",\n", ", // naïve, 3> {{OLD}} /*\n")
    assert read_one("\ufeff" + commented.replace("\n", "\r\n")).values == expected
    for encoding in ("utf-8-sig", "utf-16", "cp1252"):
        (path := tmp_path / encoding).write_text(commented, encoding=encoding, newline="\r\n")
        assert read_one(path).values == expected


def test_cks_default_scheduler_is_known() -> None:
    assert (
        ck.Schedule.from_ck(FUSED_ROW.replace("LoopScheduler::Interwave", "make_default_loop_scheduler()")) == SCHEDULE
    )


def test_bars_from_a_web_listing_are_skipped() -> None:
    assert read_one(STREAM_K.replace("\n", "\n|\n")).values == read_one(STREAM_K).values


@pytest.mark.parametrize(
    ("rule", "changes", "numbers"),
    [
        ("S1", {"MXdlPerWave": 4}, "MPerBlock=96 .* MPerXDL=16 x MXdlPerWave=4 = 64"),
        ("S2", {"BlockSize": 256}, "BlockSize=256, .* 2 x 1 waves .* BlockSize=128"),
        ("S3", {"MPerXDL": 48, "MXdlPerWave": 1, CDE_CLUSTER: [1, 16, 1, 4]}, "MPerXDL=48 by NPerXDL=16"),
        ("S3", {"BComputeDataType": "BF16"}, "no MFMA for F16 times BF16"),
        ("S4", {"BK1": 12}, "BK1=12 does not divide KPerBlock=64"),
        ("S5", {A_CLUSTER: [2, 64, 1]}, r"\(2, 64, 1\) does not divide .* \(8, 96, 8\)"),
        ("S5", {"BBlockTransferSrcAccessOrder": [0, 1, 1]}, r"\(0, 1, 1\) is not a permutation"),
        ("S6", {A_CLUSTER: [8, 32, 1]}, "256 threads, but BlockSize=128"),
        ("S7", {"BBlockTransferSrcScalarPerVector": 16}, "=16 does not divide 8, .* axis 1"),
        ("S7", {"BBlockTransferDstScalarPerVector_BK1": 8}, "=8 does not divide 4, .* axis 2"),
        ("S8", {"CShuffleMXdlPerWavePerShuffle": 2}, "=2 does not divide MXdlPerWave=3"),
        ("S9", {CDE_CLUSTER: [1, 64, 1, 2]}, r"\(1, 64, 1, 2\) does not divide .* \(1, 32, 1, 32\)"),
        ("S9", {CDE_CLUSTER: [1, 32, 1, 8], CDE_VECTOR: 4}, "256 threads, but BlockSize=128"),
        ("S10", {CDE_VECTOR: 16}, "=16 does not divide 8"),
        ("S11", {"AK1": 32, A_CLUSTER: [2, 16, 1]}, "KPack=32, .* KPerBlock=64 / 4"),
        ("S12", {"KPerBlock": 256}, "need 66032 bytes of LDS; gfx942 has 65536"),
        ("S12", {"KPerBlock": 128, "BlkGemmPipelineVer": "v4"}, "need 65920 bytes of LDS, twice"),
    ],
)
def test_each_rule_can_be_broken_alone(rule: str, changes: dict[str, Any], numbers: str) -> None:
    with pytest.raises(ck.ScheduleError, match=f"{rule}: .*{numbers}") as refusal:
        ck.Schedule.from_ck(TUNING | changes)
    assert re.findall(r"\b(S\d+):", str(refusal.value)) == [rule]


def test_the_target_decides_the_mfma_and_the_lds() -> None:
    bf16, deep = read_one(TUNING | {"ADataType": "BF16"}), read_one(TUNING | {"KPerBlock": 256})
    assert [ck.Schedule.parse(printed_schedule(bf16, TARGETS[x])).mma[2] for x in ("gfx908", "gfx950")] == [8, 16]
    assert not rules.check(deep, TARGETS["gfx950"]).broken
    with pytest.raises(ck.DeviceError, match="need MFMA"):
        rules.check(deep, TARGETS["sm_90a"])


def test_rules_that_lack_a_parameter_are_reported_as_unchecked() -> None:
    instance = read_one({name: value for name, value in TUNING.items() if name != CDE_CLUSTER})
    assert rules.check(instance, DEFAULT_TARGET).unchecked == {"S9": CDE_CLUSTER, "S10": CDE_CLUSTER}


REFUSALS = {
    "Did you mean MPerBlock": TUNING | {"MperBlock": 96},
    "lacks KPerBlock": {name: value for name, value in TUNING.items() if name != "KPerBlock"},
    "AK1 is 0; it must be an integer from 1": TUNING | {"AK1": 0},
    "AK1 is 8.5": TUNING | {"AK1": 8.5},
    "a sequence of 3 integers": TUNING | {A_CLUSTER: [8, 16]},
    "GemmSpec is 'Padded'": TUNING | {"GemmSpec": ["Default", "Padded"]},
    "has no NumGroupsToMerge": TUNING | {"class": "gemm_universal_v3", "NumGroupsToMerge": 2},
    "'EDataType' is given 2 times": TUNING | {"EDataType": "F16", "CDataType": "F32"},
    "'AK1' is given 2 times": '{"AK1": 8, "AK1": 4}',
    "not valid JSON": '{"AK1": 8',
    "NDimSpatial=3 needs the axes of NDHWGC": TUNING | {"NDimSpatial": 3, "ALayout": "NHWGC"},
    "legal in CK, but": TUNING | {"NPerXDL": 64, "NPerBlock": 128},
    "Fill in {{SIZE}}.": TUNING | {"BlockSize": "{{SIZE}}"},
    "Fill in {{THREADS}}, {{ROWS}}.": CONV.replace("128,\n96", "{{THREADS}},\n{{ ROWS }}"),
    "has 40 arguments; it takes 41 to 45": GEMM_ROW.replace("96,", ""),
    "line 2: expected a comma or >, not '*'": GEMM_ROW.replace("96", "3 * 32"),
    "inside the instance": GEMM_ROW[:-20],
    "ADataType is 'Input'": STREAM_K.replace("using Input = Half;", ""),
    "Half gets a second value on line 4": "using Half = float;\n" + STREAM_K.replace("Input, ", "Half, "),
    "unrelated is defined on line 8": STREAM_K.replace("96", "unrelated"),
    "DeviceGemmWmma is not a class": "DeviceGemmWmma<1, 2>",
    "holds no CK instance": "",
    "cannot read the file 'missing.json'": "missing.json",
    "not a int": 7,
    "longer than the limit": GEMM_ROW + " " * 2**20,
    "expected an integer or a plain name": "DeviceGemm_Xdl_CShuffle<" + "S<" * 5000,
    "maximum recursion depth": '{"a":' * 100_000,
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_name_their_cause(message: str) -> None:
    with pytest.raises(ck.ScheduleError, match=re.escape(message)):
        ck.Schedule.from_ck(REFUSALS[message])


def test_default_sizes_fill_the_tiles() -> None:
    gemm, conv = default_sizes(read_one(GEMM_ROW)), default_sizes(read_one(CONV))
    assert gemm["M"] % 96 == gemm["N"] % 32 == gemm["K"] % 64 == 0
    assert conv["N"] * conv["input"] % 96 == conv["K"] % 32 == conv["C"] % 64 == 0


def test_the_op_has_the_instances_types_layouts_and_epilogue() -> None:
    sizes = {"G": 2, "N": 3, "K": 40, "C": 8, "input": 37}
    op = op_of(read_one(CONV), DEFAULT_TARGET, sizes)
    x, _, bias, y = (parameter.type for parameter in op._signature)
    assert (x.dtype.name, x.shape, x.strides) == ("bf16", (3, 37, 2, 8), (592, 1, 296, 37))
    assert (bias.dtype.name, bias.shape, y.strides[1]) == ("f32", (2, 40), 1)
    ck.verify(ck.compile(op, "gfx942", ck.Schedule.from_ck(CONV)), device="emulator:gfx942")


def test_a_stream_k_instance_matches_numpy() -> None:
    op = op_of(read_one(STREAM_K), DEFAULT_TARGET, {"M": 101, "N": 40, "K": 200})
    kernel = ck.compile(op, "gfx942", ck.Schedule.from_ck(STREAM_K))
    assert kernel.schedule.stream_k
    ck.verify(kernel, device="emulator:gfx942")


def test_check_prints_the_type_string_the_cost_and_every_parameter(capsys: pytest.CaptureFixture[str]) -> None:
    assert main(["check", CONV_V3_ROW]) == 0
    out = capsys.readouterr().out
    assert out.splitlines()[0] == read_one(CONV_V3_ROW).type_string
    assert re.search(r"legal on gfx942.*[1-9]\d* VGPRs.*LDS +[1-9]\d* bytes.*scratch +0 .*occupancy", out, re.DOTALL)
    assert all(f"{name}=" in out for name in read_one(CONV_V3_ROW).device_class.parameters)
    assert re.search("assumed +NDimSpatial, ALayout", out)


def test_check_as_json(capsys: pytest.CaptureFixture[str], monkeypatch: pytest.MonkeyPatch) -> None:
    named = TUNING | {"CElementwiseOperation": "MyOwn", "BlkGemmPipeSched": "Interwave", "BlkGemmPipelineVer": "v3"}
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(json.dumps(named).encode())))
    assert main(["check", "-", "--json", "--target", "mi250", "--sizes", "M=100,K=70"]) == 0
    record = json.loads(capsys.readouterr().out)
    assert (record["target"], record["sizes"]) == ("gfx90a", {"M": 100, "N": 4096, "K": 70})
    assert record["resources"]["threads"] == 128
    assert sorted([*record["honoured"], *record["moot"]]) == sorted(read_one(named).device_class.parameters)
    assert "MPerBlock" in record["honoured"]
    assert {"AK1", "CDEElementwiseOperation"} <= record["moot"].keys()
    assert "no Interwave form of pipeline v3" in record["notes"][0]


def test_check_names_every_broken_rule_and_exits_with_2(capsys: pytest.CaptureFixture[str]) -> None:
    assert main(["check", json.dumps(TUNING | {"BlockSize": 256, CDE_VECTOR: 3}), "--json"]) == 2
    out, err = capsys.readouterr()
    assert not json.loads(out)["legal"]
    assert re.findall(r"\b(S\d+):", err) == ["S2", "S10"]


@pytest.mark.parametrize("options", ["--sizes M=0", "--sizes M=1,M=2", "--sizes C=3", "--target cpu"])
def test_check_refuses_bad_options(options: str) -> None:
    assert main(["check", GEMM_ROW, *options.split()]) == 2
