"""`ck-mlir example` with ck_tile's programs, which take -name=value."""

import numpy as np
import pytest

import ck_mlir as ck
from ck_mlir.cli.problems import fmha
from ck_mlir.cli.programs.examples import NAMES
from ck_mlir.cli.running import harness
from ck_mlir.runtime import open_device
from ck_mlir.targets import as_target


def described(line, target="gfx942"):
    name, *words = line.split()
    example = NAMES[name][1]
    (values,) = example.runs(words)
    return example, values, example.problem(values, as_target(target))


def results(line, device):
    """The values of the flags, and every tensor after a run, by name."""
    opened = open_device(device)
    example, values, problem = described(line, opened.target)
    runner = harness.Harness(problem, harness.Place(as_target(opened.target), opened), values, example.modes)
    arguments, out = runner.arrays
    runner.compile(example.partitions(values)[0])(*arguments, out=out, device=device)
    arrays = [x for x in arguments if isinstance(x, np.ndarray)] + list(out)
    return values, {tensor.name: x for tensor, x in zip(problem.tensors, arrays, strict=True)}


def in_memory(x):
    """As the program's own buffer holds it, with its axes from the slowest."""
    return x.transpose(np.argsort(np.negative(x.strides), kind="stable")).astype(np.float64)


def weights(q, k, scale, bias=0, slope=0, from_end=True, left=np.inf, right=np.inf):
    ahead = np.arange(len(k)) - np.arange(len(q))[:, None] - from_end * (len(k) - len(q))
    scores = scale * q @ k.T + bias - slope * np.abs(ahead)
    exponentials = np.where((-left <= ahead) & (ahead <= right), np.exp(scores), 0)
    totals = exponentials.sum(1, keepdims=True)
    with np.errstate(divide="ignore"):
        return exponentials / np.where(totals, totals, 1), np.log(totals[:, 0])


def assert_close(result, expected):
    np.testing.assert_allclose(result, expected, rtol=4e-3, atol=4e-3)


def test_a_batch_has_cks_layouts_bias_and_window_from_the_bottom_right(device):
    flags = "-b=2 -h=4 -h_k=2 -d=16, -d_v=32 -s=55 -s_k=40 -iperm=0 -vlayout=c -bias=e:1 -mask=b:4,9 -lse=t -init=tf"
    _, x = results(f"tile_example_fmha_fwd {flags}", device)
    q, k, v, bias, o = (in_memory(x[name]) for name in ("q", "k", "v", "bias", "o"))
    assert (q.shape, v.shape, bias.shape[1:], o.shape) == ((2, 55, 4, 16), (2, 32, 2, 40), (55, 4, 40), (2, 4, 55, 32))
    for b, h in np.ndindex(2, 4):
        p, lse = weights(q[b, :, h], k[b, :, h // 2], 0.25, bias[0, :, h], left=4, right=9)
        assert_close(o[b, h], p @ v[b, :, h // 2].T)
        assert_close(x["lse"][b, h], lse)


def test_a_group_has_room_after_its_keys_and_a_window_from_the_top_left(device):
    flags = "-mode=1 -h=3 -d=32 -s=9,30 -s_k=20,11 -s_kpad=32,24 -bias=a -mask=xt:8 -lse=1 -scale_s=0.5 -num_splits=2"
    _, x = results(f"fmha_fwd {flags} -init=tf", device)
    q, o = in_memory(x["q"]), in_memory(x["o"])
    k, v = (in_memory(x[name]).reshape(3, 56, 32) for name in "kv")
    for rows, keys in ((slice(0, 9), slice(0, 20)), (slice(9, 39), slice(32, 43))):
        for h, slope in enumerate([2**-4, 2**-8, 2**-2]):
            p, lse = weights(q[h, rows], k[h, keys], 0.5, slope=slope, from_end=False, left=4, right=3)
            assert_close(o[h, rows], p @ v[h, keys])
            assert_close(x["lse"][h, rows], lse)


def test_the_backward_pass_starts_from_the_forward_one_and_unmasked_alibi_counts_from_the_end(device):
    _, x = results("fmha_bwd -b=1 -h=1 -d=32 -s=24 -s_k=40 -bias=a -init=2", device)
    q, k, v, do = (x[name][0, 0].astype(np.float64) for name in ("q", "k", "v", "do"))
    p, lse = weights(q, k, 32**-0.5, slope=2**-8)
    scores = p * (do @ v.T - (do * (p @ v)).sum(1, keepdims=True)) * 32**-0.5
    for name, expected in {"lse": lse, "dq": scores @ k, "dk": scores.T @ q, "dv": p.T @ do}.items():
        assert_close(x[name][0, 0], expected)


@pytest.mark.parametrize(
    ("line", "start"),
    [
        (
            "fmha_fwd -mode=1 -b=3 -h=2 -d=32 -s=5 -s_k=150 -page_block_size=128 -prec=bf16 -operm=0 -mask=2",
            "[bf16|batch|bhsd-bshd] b:3, h:2/2, s:5/150, d:32/32, scale_s:0.176777, bias:n, p_drop:0, lse:0, squant:0, "
            "mask:b(-1:0), v:r, page_block_size:128, ",
        ),
        (
            "fmha_fwd -mode=1 -b=1 -h=2 -h_k=1 -d=32 -s=33 -s_k=0 -bias=e -p_drop=0.0 -kname=1",
            "[fp16|group|bhsd] b:1, h:2/1, s:33/0, d:32/32, scale_s:0.176777, bias:e, p_drop:0, lse:0, squant:0, "
            "mask:n, v:r, pipeline=tiled,",
        ),
        ("tile_example_layernorm2d_fwd -m=33 -n=313 -stride=1000 -save_mv=1", "[fp16] m:33, n:313, stride:1000, pipe"),
    ],
)
def test_the_line_of_results(cli, device, line, start):
    run = cli(f"example {line} --device {device}")
    (printed,) = run.lines("[")
    assert run.status == 0 and printed.startswith(start) and printed.endswith(" GB/s, valid:y")


def test_rates_count_the_work_as_ck_does(cli, monkeypatch):
    monkeypatch.setattr(harness, "time_kernel", lambda *_, repeats, **__: repeats / 1000)
    assert cli("example layernorm2d_fwd -m=3 -n=125 -kname=0 -v=0 -repeat=2 --device cpu").lines("[") == [
        "[fp16] m:3, n:125, stride:125, 2 us, 1 GB/s"
    ]
    sizes = "-b=2 -h=4 -h_k=1 -s=10 -s_k=30 -d=16 -d_v=8 -mask=1"
    forward, backward = (described(f"{name} {sizes}")[2] for name in ("fmha_fwd", "fmha_bwd"))
    assert (forward.flop, forward.nbytes) == (8 * 600 * 24, 8 * 2 * 40 * 24)
    assert (backward.flop, backward.nbytes) == (8 * 600 * (48 + 16), 2 * forward.nbytes + 8 * 10 * 4)


@pytest.mark.usefixtures("wrong_results")
def test_wrong_numbers_are_not_valid(cli):
    run = cli("example layernorm2d_fwd -m=3 -n=125 --device cpu")
    assert run.status == 1 and run.lines("[")[0].endswith(", valid:n")


def test_lengths_that_are_not_listed_have_the_last_as_their_mean():
    _, values, problem = described("fmha_fwd -mode=1 -b=7 -s=3,400 -s_k=500")
    assert values["queries"][:2] == [3, 400] and sum(values["queries"][2:]) == 2000 and len(set(values["queries"])) > 3
    assert isinstance(problem.op, ck.VarlenAttention) and problem.tensors[1].lengths[0] == 3500
    other = described("fmha_bwd -mode=1 -b=4 -s=400 -seed=5")
    assert sum(other[1]["keys"]) == 1600 and other[1]["keys"] != described("fmha_bwd -mode=1 -b=4 -s=400")[1]["keys"]
    assert isinstance(other[2].op, ck.VarlenAttentionBackward)


def test_a_cache_index_is_a_table_with_one_page_for_each_sequence():
    _, values, problem = described("fmha_fwd -b=5 -s=2 -s_k=70 -cache_batch_idx=1 -logits_soft_cap=30")
    table = problem.drawn["block_table"](5, None)
    assert sorted(table) == [0, 1, 2, 3, 4] and problem.tensors[1].lengths == [5, 70, 8, 128]
    assert values["keys"][0] == max(values["keys"]) == 70 > min(values["keys"]) and problem.op._softcap == 30


def test_alibi_slopes_are_the_papers():
    assert list(np.log2(fmha.alibi_slopes(8))) == [-1, -2, -3, -4, -5, -6, -7, -8]
    assert list(np.log2(fmha.alibi_slopes(6))) == [-2, -4, -6, -8, -1, -3]


def test_flags_that_ck_passes_over_are_named(cli):
    run = cli("example fmha_fwd -s=20 -s_kpad=32 -timer=cpu --target gfx942 --compile-only -d=32")
    assert "-s_kpad has no effect in batch mode" in run.out and "-timer=cpu has no effect" in run.out


@pytest.mark.parametrize("word", ["-?", "-h", "--help"])
def test_help_gives_the_defaults(cli, word):
    assert "-s=3328" in cli(f"example tile_example_fmha_bwd -h=4 {word}").out


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("fmha_fwd -p_drop=0.2", "no dropout"),
        ("fmha_bwd -p_drop=0.2", "no dropout"),
        ("fmha_fwd -prec=fp8 -init=3 -squant=1", "queries in fp16 or bf16"),
        ("fmha_fwd -squant=1", "-squant=1"),
        ("fmha_fwd -s_knew=-1", "-s_knew=-1 needs a kernel that appends"),
        ("fmha_fwd -rotary_dim=16", "-rotary_dim=16 needs"),
        ("fmha_bwd -bias=e -dbias=1", "bias's gradient"),
        ("fmha_fwd -mode=1 -bias=e", "sequences of one length"),
        ("fmha_fwd -h=8 -h_k=3", "no multiple of -h_k=3"),
        ("fmha_fwd -mask=g:3,4", "t:left,right"),
        ("fmha_fwd -bias=a:2", "a or a:1"),
        ("fmha_fwd -s=3,4", "Add -mode=1"),
        ("fmha_fwd -mode=1 -s=3,4,5", "-b=2 sequences"),
        ("fmha_fwd -mode=1 -s=30 -s_kpad=16", "room for 16 keys"),
        ("fmha_fwd -s=2000000000 -page_block_size=1", "the limit is"),
        ("fmha_fwd -init=4", "one of ui, 0"),
        ("fmha_fwd -scale=2", "Did you mean -scale_s?"),
        ("fmha_fwd b=2", "-name=value"),
        ("fmha_fwd -lse=yes", "0 or 1"),
        ("layernorm2d_fwd -n=64 -stride=32", "at least 64"),
    ],
)
def test_refusals(cli, line, phrase):
    assert cli(f"example {line} --target gfx942 --compile-only").refused(phrase)
