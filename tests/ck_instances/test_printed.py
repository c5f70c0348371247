"""The names that CK prints, as instances."""

import json
from dataclasses import replace

import pytest

import ck_mlir as ck
from ck_mlir.ck_instances import read
from ck_mlir.cli import main

SCHEDULE = ck.Schedule(block=(96, 32, 64), waves=(2, 1), mma=(16, 16, 16), scheduler="intrawave")
UNIVERSAL = (
    "DeviceGemmXdlUniversal<MNKPadding, RCR> BlkSize: 128, BlkTile: 96x32x64, WaveTile: 16x16, WaveMap: 3x2, "
    "VmemReadVec: 8x8, BlkGemmPipelineScheduler: Intrawave, BlkGemmPipelineVersion: v3, "
    "BlkGemmPipelinePrefetchStages: 2"
)
WEIGHT = "DeviceGroupedConvBwdWeight_Xdl_CShuffle<128, 96, 32, 8, Default, 8, 3, 2, 8, 2, 8, 1, 1, 1, 8>"
OTHER = UNIVERSAL.replace("96x32x64", "96x32x32")


@pytest.mark.parametrize(
    "text",
    [
        WEIGHT,
        UNIVERSAL.replace("Universal", "UniversalReduce") + ", Kpack: 8",
        UNIVERSAL.replace(", ", ",\n    "),
        f"[rank0] Perf:    0.5 ms, 2 TFlops, 9 GB/s, {UNIVERSAL}",
        json.dumps([UNIVERSAL]),
        "DeviceGemmXdl<128, 96, 32, 8, 8, 16, 16, 3, 2, 8, 8, 8, 8> NumPrefetch: 1, LoopScheduler: Default",
        "DeviceBatchedGemmXdl<128, 96, 32, 16, 4, 16, 16, 3, 2, > NumGemmKPrefetchStage: 1",
        "DeviceGroupedGemm_XdlSplitK<R,C,R,128, 96, 32, 64, 8, 8, 16, 16, 3, 2, 8, 8, 1, 1, MNKPadding>",
        "DeviceGroupedConvBwdDataMultipleD_Xdl_CShuffle_v1<128, 96, 32, 64, 8, 8, Default, 16, 16, 3, 2, 8, 8, 1, 1>",
        "DeviceGroupedConvBwdWeightTwoStage_Xdl_CShuffle<128, 96, 32, 64, Filter1x1Stride1Pad0, 8, 3, 2, 1, 4, 1, 4, "
        "1, 1, 1, BlkGemmPipelineScheduler: Intrawave, BlkGemmPipelineVersion: v2, 1>",
    ],
    ids=lambda text: text[:40],
)
def test_a_name_holds_a_schedule(text):
    assert ck.Schedule.from_ck(text) == SCHEDULE


@pytest.mark.parametrize(
    ("best", "partition"),
    [
        (f"Best Perf for datatype = f16 M = 8 KBatch = 4 : 1 ms, 2 TFlops, 9 GB/s, {UNIVERSAL}", {"split_k": 4}),
        (f"Best configuration parameters:\nname: {WEIGHT}\navg_time: 1\ntflops: 2\nGB/s: 9, SplitK 8", {"split_k": 8}),
        (
            f"Best Perf for M = 8 Grid_size = 304 Stream-K selection strategy = 2 : 1 ms, {UNIVERSAL}",
            {"stream_k": ck.StreamK(304, 2)},
        ),
    ],
    ids=["gemm", "conv", "stream_k"],
)
def test_a_profilers_output_gives_its_winner_and_how_that_divided_k(best, partition):
    tried = f"Perf: 3 ms, {OTHER}, KBatch 2\nPerf: 2 ms, {OTHER}\n"
    assert [x.partition for x in read(tried)] == ["split_k=2", ""]
    assert ck.Schedule.from_ck(tried + best.replace(" ", "\xa0")) == replace(SCHEDULE, **partition)


def test_the_line_of_the_best_gives_types_and_layouts():
    def described(datatype, name):
        (x,) = read(f"Best Perf for datatype = {datatype} ALayout =  ColumnMajor BLayout =  RowMajor M = 8 : {name}")
        return " ".join(x[key] for key in ("ADataType", "BDataType", "EDataType", "ALayout", "BLayout"))

    plain, wide_loads = UNIVERSAL.replace(", RCR", ""), UNIVERSAL.replace("8x8", "16x16")
    assert described("f32", plain) == "F32 F32 F32 Col Row"
    assert described("bf16", wide_loads) == "F8 F8 BF16 Row Col"
    assert described("int8", wide_loads) == "I8 I8 I8 Row Col"


def test_the_types_decide_the_mfma():
    assert ck.Schedule.from_ck(UNIVERSAL.replace("8x8", "16x16")).mma == (16, 16, 32)
    assert ck.Schedule.from_ck({"type_string": WEIGHT, "ADataType": "F32"}).mma == (16, 16, 4)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (UNIVERSAL.replace("BlkSize: 128", "BlkSize: 256"), "S2: BlockSize=256"),
        (UNIVERSAL.partition("WaveMap")[0], "lacks MXdlPerWave, NXdlPerWave"),
        (WEIGHT.replace("128", "0"), "BlockSize is 0"),
        ("GemmXdlSplitKCShuffle_Default_RCR_B256_Vec8x8x8_128x64x4x8", "block=128x64x32"),
        ({"type_string": "a GEMM"}, "one XDL instance's printed name"),
    ],
    ids=lambda x: str(x)[:20],
)
def test_refusals(source, message):
    with pytest.raises(ck.ScheduleError, match=message):
        ck.Schedule.from_ck(source)


def test_check_says_what_it_assumed(capsys):
    assert main(["check", WEIGHT, "--json", "--sizes", "M=96,N=32,K=64"]) == 0
    record = json.loads(capsys.readouterr().out)
    assert record["type_string"] == WEIGHT and "ADataType" in record["assumed"] and "S12" in record["unchecked"]
    assert "block=96x32x64" in record["schedule"] and "rules of DeviceGemm_Xdl_CShuffle" in record["notes"][1]
