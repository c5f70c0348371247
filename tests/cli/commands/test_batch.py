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


@pytest.mark.parametrize(
    "text",
    [
        LINE,
        f"\ufeff{LINE}\r\n",
        f"#!/bin/sh\r\n# op dtype's layout\r\n\r\n  ./bin/ckProfiler {LINE}  # the row means\r\n",
        f".\\bin\\ckProfiler.exe\t{LINE}\n",
        f"ck-mlir profile {LINE.replace(' 40', ' ' + chr(92) + chr(10) + '40')}\n",
    ],
)
def test_a_line_reads_the_same_however_it_is_saved(cli, batch, text):
    run = batch(text)
    assert (run.status, run.records) == (0, cli(f"profile {LINE} {OPTIONS}").records)


def test_examples_and_miopen_lines_and_their_own_options(batch, monkeypatch):
    seen = []
    monkeypatch.setattr(profile, "sweep", lambda name, values, x: seen.append((values["stride"], x.device)) or 0)
    run = batch(
        "./bin/example_gemm_bilinear_xdl_fp16 1 2 0 40 48 64 64 64 48 56 0.5 -0.5 --schedule block=256x128x32\n"
        "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver conv -_ 3 -# 2 -F 1 # a comment\n"
        "conv -F 1 --device cpu\n"
    )
    assert "block=256x128x32" in run.records[0]["best"]["schedule"]
    assert seen == [((2, 1, 1), "emulator:gfx942"), ((1, 1), "cpu")]


def test_a_refusal_names_its_line_and_the_rest_still_run(batch):
    run = batch(f"# sizes\nfor M in 1 2; do\ngemm 1 1\ngemm 'open\n{LINE}\n")
    assert run.status == 2 and run.records[0]["verified"]
    assert all(f"ck-mlir: line {number}: " in run.err for number in (2, 3, 4))
    assert run.err.endswith("1 ran, 0 wrong, 3 refused\n")


@pytest.mark.usefixtures("wrong_results")
def test_wrong_numbers_outrank_a_refusal(batch):
    assert batch(f"{LINE}\ngemm 1\n").status == 1


def test_a_file_without_commands_is_refused(batch):
    assert batch("# nothing\n").refused("no commands")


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
