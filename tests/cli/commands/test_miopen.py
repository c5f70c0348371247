"""`ck-mlir miopen`: the command lines that MIOpen logs."""

import pytest

from ck_mlir.cli.commands import profile

SHORT = "convfp16 -n 2 -c 16 -H 7 -W 6 -k 32 -y 3 -x 2 -p 1 -q 0 -u 2 -v 1 -l 1 -j 2 -m conv -g 2 -F 1 -t 1"
LONG = (
    "convfp16 --batchsize 2 --in_channels 16 --in_h 7 --in_w 6 --out_channels 32 --fil_h 3 --fil_w 2 --pad_h 1 "
    "--pad_w 0 --conv_stride_h 2 --dilation_w 2 --group_count 2 --forw 1 --time 1"
)


@pytest.fixture
def stated(cli, monkeypatch):
    """The operations and values that a command line hands to the profiler."""

    def run(words):
        calls = []
        monkeypatch.setattr(profile, "sweep", lambda name, values, *_: calls.append((name, values)) or 0)
        assert cli(f"miopen {words}").status == 0
        return calls

    return run


def test_all_three_directions_verify_in_nchw(cli):
    run = cli(f"miopen {SHORT} -F 0 --device emulator:gfx942 --schedule block=32x32x32,split_k=1 --json")
    assert [(x["program"], x["verified"]) for x in run.records] == [
        (f"grouped_conv_{direction}", True) for direction in ("fwd", "bwd_data", "bwd_weight")
    ]
    assert [(x["lengths"], x["strides"]) for x in run.records[0]["tensors"]] == [
        ([2, 2, 8, 7, 6], [336, 672, 42, 6, 1]),
        ([2, 16, 8, 3, 2], [768, 48, 6, 2, 1]),
        ([2, 2, 16, 4, 4], [256, 512, 16, 4, 1]),
    ]


@pytest.mark.parametrize(
    "words",
    [LONG, f"./bin/MIOpenDriver {SHORT}", f"'MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver {SHORT}'"],
)
def test_other_spellings_state_the_same_problem(stated, words):
    assert stated(words) == stated(SHORT)


def test_three_dimensions_and_channels_last(stated):
    ((name, values),) = stated("convbfp16 --spatial_dim 3 -I NDHWC -f NDHWC -O NDHWC -! 5 -@ 2 '-#' 3 '-$' 2 -^ 4 -F 4")
    assert (name, str(values["dtype"]), str(values["layout"])) == (
        "grouped_conv_bwd_weight",
        "bf16",
        "NHWGC_GKYXC_NHWGK",
    )
    assert [values[x] for x in ("input", "filter", "stride", "left_pad", "dilation")] == [
        (5, 32, 32),
        (2, 3, 3),
        (3, 1, 1),
        (2, 0, 0),
        (4, 1, 1),
    ]


def test_defaults_are_miopendrivers(stated):
    spelled_out = (
        "-n 100 -c 3 -H 32 -W 32 -k 32 -y 3 -x 3 -p 0 -q 0 -u 1 -v 1 -l 1 -j 1 -g 1 -_ 2 -I NCHW -f NCHW -O NCHW "
        "-m conv -z default -F 0 -V 1 -t 0 -i 10"
    )
    assert stated("conv") == stated(f"conv {spelled_out}") == stated("conv -g 0")
    assert stated("conv -_ 3") == stated("conv -_ 3 -! 32 -@ 3 '-#' 1 '-$' 0 -^ 1 -I NCDHW -f NCDHW -O NCDHW")
    assert stated("conv -I NHWC") == stated("conv -I NHWC -f NCHW -O NCHW")


@pytest.mark.parametrize(
    ("flags", "padding"),
    [("-z valid", (0, 0)), ("-z same -y 5 -x 4", (2, 1)), ("-z same -u 2 -v 2 -W 7", (0, 1)), ("-z same -l 2", (3, 3))],
)
def test_padding_modes(stated, flags, padding):
    ((_, values),) = stated(f"conv -p 3 -q 3 -F 1 {flags}")
    assert values["left_pad"] == values["right_pad"] == padding


def test_int8_gives_int32(cli):
    run = cli("miopen convint8 -n 1 -c 8 -H 4 -W 4 -k 8 -F 1 --device emulator:gfx942 --schedule block=32x32x32 --json")
    assert ([x["dtype"] for x in run.records[0]["tensors"]], run.records[0]["verified"]) == (["i8", "i8", "i32"], True)


def test_flags_that_leave_the_problem_alone_are_named(cli, stated):
    assert stated(f"{SHORT} -S 0 --wall 2 -M 1 --pad_val 0 -Z 0 -b 0") == stated(SHORT)
    assert [line.split()[2] for line in cli(f"miopen {SHORT} -S 0 -w 2").err.splitlines()] == ["--wall", "--solution"]


def test_a_model_list_gives_zeros_along_the_depth_that_it_lacks(stated):
    assert stated(f"{LONG} --conv_stride_d 0 --dilation_d 0 --in_d 1 --trans_output_pad_d 0") == stated(SHORT)


@pytest.mark.parametrize(
    ("words", "names"),
    [
        ("conv -m trans", "grouped_conv_bwd_data grouped_conv_fwd grouped_conv_bwd_weight"),
        ("conv -b 1 -F 5", "conv_fwd_cb grouped_conv_bwd_weight conv_bwd_bias"),
        ("convint8", "grouped_conv_fwd"),
        ("CBAInfer", "conv_fwd_cbna"),
        ("CBAInferfp16 -J 2", "bnorm_infer"),
        ("bnorm", "bnorm_fwd"),
        ("bnorm -F 0 -b 1", "bnorm_bwd"),
        ("bnorm -F 1 -b 1", "bnorm_fwd"),
        ("bnorm -F 2 -r 1", "bnorm_infer"),
        ("layernorm", "layernorm_fwd"),
        ("t5layernorm", "t5layernorm_fwd t5layernorm_bwd"),
        ("pool", "pool_fwd pool_bwd"),
        ("softmax -F 2", "softmax_bwd"),
    ],
)
def test_which_passes_run(stated, words, names):
    assert [name for name, _ in stated(words)] == names.split()


def test_one_schedule_is_one_kernel(cli):
    run = cli(f"miopen {SHORT} -n 64 -F 4 --target gfx942 --compile-only --schedule default --json")
    assert len(run.records[0]["kernels"]) == 1


def test_each_direction_rounds_its_own_operands(stated):
    casts = [values["dtype"].compute for _, values in stated("convfp16 -U fp8 -R bf8 -T bf16")]
    assert casts == [("f8", "bf8"), ("bf16", "bf8"), ("f8", "bf16")]


def test_the_log_gives_a_transposed_convolution_the_channels_of_one_group(stated):
    assert stated("conv -m trans -c 8 -k 1 -g 8") == stated("conv -m trans -c 8 -k 8 -g 8")


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("", "convfp16"),
        ("rnn -n 2", "'rnn'"),
        ("conv -c 3 -g 2", "in_channels is 3"),
        ("conv -m deconv", "mode is 'deconv'"),
        ("conv -I HWCN", "in_layout is 'HWCN'"),
        ("conv --groups 2", "unrecognized arguments: --groups"),
        ("conv -Z 1 -L 4", "tensor_vect is '1'"),
        ("conv -r 1", "pads with zeros"),
        ("conv -d input.bin", "no file is read"),
        ("conv -_ 3 --dilation_d 0", "dilation_d is 0"),
        ("conv -m trans -Y 1", "output padding is 1"),
        ("conv -m trans -H 1 -p 2", "leaves -1 elements"),
        ("bnorm -A 2", "alpha is '2'"),
        ("bnorm -I 1", "-F 2 -r 1"),
        ("layernorm -X 4x8 -o 2", "normalized_dim is 2"),
        ("layernorm -X 4x8 -n 2", "either --input"),
        ("pool -W 32", "--input has 1 lengths"),
        ("pool -W 1x2x3x4,NDHWC", "as many strides"),
        ("pool -M 1 -I miopenIndexUint8", "miopenIndexUint16"),
        ("pool -O 100x3x5x5", "not the (100, 3, 5, 5)"),
        ("conv -n", "expected one argument"),
    ],
)
def test_refusals(cli, words, phrase):
    assert cli(f"miopen {words}").refused(phrase)
