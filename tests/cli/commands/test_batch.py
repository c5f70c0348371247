"""`ck-mlir batch`: files of command lines."""

import pytest

from ck_mlir.cli.commands import profile

OPTIONS = "--device emulator:gfx942 --schedule block=32x32x32 --json"
LINE = "gemm_reduce 1 2 1 2 0 1 40 48 64 -1 -1 -1"


@pytest.fixture
def batch(cli, tmp_path):
    def run(text, options=OPTIONS):
        (tmp_path / "lines").write_bytes(text.encode())
        return cli(f"batch {tmp_path / 'lines'} {options}")

    return run


@pytest.fixture
def swept(batch, monkeypatch):
    """The outcome of a file, and the values of each problem that it runs."""

    def run(text, given=""):
        seen = []
        monkeypatch.setattr(profile, "sweep", lambda name, values, *_: seen.append(values) or 0)
        return batch(text, f"--target gfx942 {given}"), seen

    return run


@pytest.mark.parametrize(
    "text",
    [
        LINE,
        f"\ufeff{LINE}\r\n",
        f"#!/bin/sh\r\n# op dtype's layout\r\n\r\n  ./bin/ckProfiler {LINE}  # the row means\r\n",
        f".\\bin\\ckProfiler.exe\t{LINE}\n",
        f"$ HIP_VISIBLE_DEVICES=0 timeout 9 /opt/rocm/bin/ckProfiler {LINE} 2>&1 | tee log\n",
        f"It's slow: `ckProfiler {LINE}` takes 3 ms.\n",
        f"\x1b[32mckProfiler {LINE}\x1b[0m;\n",
        f"ck-mlir profile {LINE.replace(' 40', ' ' + chr(92) + chr(10) + '40')}\n",
    ],
)
def test_a_line_reads_the_same_however_it_is_saved(cli, batch, text):
    run = batch(text)
    (record,), (alone,) = run.records, cli(f"profile {LINE} {OPTIONS}").records
    assert (run.status, record) == (0, alone | {"line": record["line"], "count": 1})


def test_examples_and_miopen_lines_and_their_own_options(batch, monkeypatch):
    seen = []
    monkeypatch.setattr(profile, "sweep", lambda name, values, x, *_: seen.append((values["stride"], x.device)) or 0)
    run = batch(
        "./bin/example_gemm_bilinear_xdl_fp16 1 2 0 40 48 64 64 64 48 56 0.5 -0.5 --schedule block=256x128x32\n"
        "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver conv -_ 3 -# 2 -F 1 # a comment\n"
        "conv -F 1 --device cpu\n"
    )
    assert "block=256x128x32" in run.records[0]["best"]["schedule"]
    assert seen == [((2, 1, 1), "emulator:gfx942"), ((1, 1), "cpu")]


def test_a_refusal_names_its_line_and_the_rest_still_run(batch):
    run = batch(f"# sizes\ngemm_univresal 1 2 1 2\ngemm 1 1\ngemm 'open\n{LINE}\n")
    assert run.status == 2 and run.records[0]["verified"]
    assert all(f"ck-mlir: line {number}: " in run.err for number in (2, 3, 4))
    assert "Is it gemm_universal?" in run.err and run.err.endswith("1 ran, 0 wrong, 3 refused\n")


LOG = """\
MIOpen(HIP): Info [Handle] the stream's id is 0
4711 MIOpen(HIP): Command [LogCmdFindConvolution] ./bin/MIOpenDriver conv -n 2 -F 1
[rank0]: MIOpen(HIP)  12.500: Command [LogCmdConvolution] ./bin/MIOpenDriver conv --forw 1 --batchsize 2 -S 0
MIOpen(HIP): Info2 [MIOpenDriver] hipMalloc 400 at 0x7f00 Ok
softmax from /data/gemm took 3 ms
    120 MIOpen(HIP): Command [LogCmdConvolution] MIOpenDriver.exe conv -n 2 -F 3
rocblas-bench INFO: lda < min_lda, set lda = 256
[1,0]<stderr>:rocblas-bench -f gemm -m 256
./rocblas-bench -f gemm -m 256 --lda 256 -r f32_r
"""


def test_a_log_runs_each_problem_once_and_counts_it(swept):
    run, seen = swept(LOG)
    assert (run.status, len(seen)) == (0, 3)
    assert [line.partition(":")[0] for line in run.lines("== ")] == [
        "== line 2, 122 times",
        "== line 6, 120 times",
        "== line 8, 2 times",
        "== skipped 4 lines with no command",
        "== 244 problems, of which 3 differ",
        "== 3 ran, 0 wrong, 0 refused",
    ]


def test_lines_with_other_options_are_other_problems(swept):
    run, seen = swept(f"{LINE}\nckProfiler {LINE}\n{LINE} --schedule default\nconv -F 1\nconv -F 1 --target gfx90a")
    assert len(seen) == 4 and run.lines("== line 1, 2 times")


SCRIPT = """\
export DRIVER="../bin/ckProfiler"
echo $DRIVER gemm
RUN="$2 2 0 1"
K=64
$DRIVER $1 1 1 $RUN 16 32 ${K} -1 -1 -1
for M in 1 2; do
    K=$((M * 8))
    $DRIVER $1 1 1 $RUN $M 32 $K -1 -1 -1
done
"""


def test_a_script_takes_its_arguments_and_nothing_is_guessed(swept):
    run, seen = swept(SCRIPT, "gemm 0")
    assert [(x["verify"], x["M"], x["K"]) for x in seen] == [(0, 16, 64)]
    assert run.status == 2 and "line 8: only a shell can tell what $K is. Give K=VALUE" in run.err
    run, seen = swept(SCRIPT, "gemm 0 M=2 K=8")
    assert (run.status, [(x["M"], x["K"]) for x in seen]) == (0, [(16, 8), (2, 8)])
    run, seen = swept(SCRIPT)
    assert (run.status, seen) == (2, []) and "line 5: $1 has no value" in run.err


LOOPS = """\
SIZES="16 24"
for M in $SIZES; do
    N=$M
    for K in 8 32
    do
        ckProfiler gemm 1 1 0 1 0 1 $M $N $K -1 -1 -1
    done
done
"""


def test_loops_over_plain_words_are_unrolled(swept):
    run, seen = swept(LOOPS)
    assert [(x["M"], x["N"], x["K"]) for x in seen] == [(16, 16, 8), (16, 16, 32), (24, 24, 8), (24, 24, 32)]
    assert run.status == 0 and "skipped" not in run.out
    assert [(x["M"], x["N"]) for x in swept(LOOPS, "M=40 K=8")[1]] == [(40, 40)]


@pytest.mark.parametrize(
    "text",
    [
        LOOPS.replace("$SIZES", "$(seq 2)"),
        LOOPS.replace("$SIZES", "{1..2}"),
        LOOPS.replace("N=$M", "N=$M\n[ $M = 16 ] && continue"),
        f"if [ -n $ALL ]; then\n{LOOPS}fi",
    ],
)
def test_other_loops_are_left_to_a_shell(swept, text):
    run, seen = swept(text)
    assert not seen and run.refused("only a shell can tell what $M is")


BRANCHES = """\
if [ -n $1 ] && [ "$1" = "small" -o "$1" == tiny ]; then
    M=8
elif [ ! -z $1 ]
then
    M=16
    MORE="1 10"
else
    M=24
    ckProfiler gemm 1 1 0 1 0 1 1 1 1 -1 -1 -1
fi
ckProfiler gemm 1 1 0 1 0 1 $M 32 64 -1 -1 -1 $MORE
"""


@pytest.mark.parametrize(("given", "rows"), [("tiny", [8]), ("large", [16]), ("''", [1, 24])])
def test_plain_conditions_are_followed(swept, given, rows):
    run, seen = swept(BRANCHES, given)
    assert (run.status, [x["M"] for x in seen]) == (0, rows)


def test_arguments_after_those_given_are_empty(swept):
    assert [x["M"] for x in swept(BRANCHES.replace("$1", "$2"), "tiny")[1]] == [1, 24]


@pytest.mark.parametrize("condition", ["[ -f $1 ]", "[ $OTHER = 1 ]", "[[ $1 = t* ]]", "grep -q $1 list"])
def test_other_conditions_are_left_to_a_shell(swept, condition):
    run, _ = swept(BRANCHES.replace("[ ! -z $1 ]", condition), "large")
    assert run.status == 2 and "line 11: only a shell can tell what $M is" in run.err


def test_each_turn_of_a_loop_dumps_into_its_own_folder(batch, monkeypatch):
    folders = []
    monkeypatch.setattr(profile, "sweep", lambda name, values, x, *_: folders.append(x.dump.name) or 0)
    batch(LOOPS, "--dump stages K=8")
    assert folders == ["line-6-1-1", "line-6-2-1"]


def test_a_scripts_own_flags_follow_two_dashes(swept):
    text = "ckProfiler reduce $2 -D 4,8 -R 1 $1 0"
    assert [(x["init"], x["half"]) for x in swept(text, "2 -- --half")[1]] == [(2, True)]
    assert swept(text, "2 --half")[0].refused("--half. Put a script's own flags last, after --. See ck-mlir batch")


def test_variables_and_loops_cannot_grow_without_limit(batch):
    assert batch("for i in 0 1 2 3 4 5 6 7 8 9; do\n" * 12 + "done\n" * 12).refused("the loops come to over")
    assert batch("A=12345678\n" + "A=$A$A\n" * 64).refused("longer than the limit")


@pytest.mark.usefixtures("wrong_results")
def test_wrong_numbers_outrank_a_refusal(batch):
    assert batch(f"{LINE}\ngemm 1\n").status == 1


def test_a_file_without_commands_is_refused(batch):
    assert batch("# nothing\nMIOpen(HIP): Info [Handle] a remark\n").refused("no commands")


@pytest.mark.parametrize(
    ("text", "phrase"),
    [("ck-mlir " * 5000, "is not ckProfiler"), ("gemm" + " \\\n1" * 2**16, "the limit is 65536")],
    ids=["nested", "long"],
)
def test_a_line_past_the_limits_is_refused(batch, text, phrase):
    assert batch(text).refused(phrase)


def test_no_shell_reads_a_line(batch, tmp_path):
    marker = tmp_path / "ran"
    assert "got 6 arguments" in batch(f"gemm $(touch {marker}) `touch {marker}`; touch {marker}").err
    assert not marker.exists()
