"""`ck-mlir opt`, `ck-mlir devices`, what the commands print, and how the program ends."""

import io
import os
import subprocess
import sys

import numpy as np
import pytest

import ck_mlir as ck
from ck_mlir import compiler, dialects
from ck_mlir.cli.command_line import COMMANDS, main
from ck_mlir.cli.commands import devices


@pytest.fixture
def linalg(tmp_path):
    path, a = tmp_path / "gemm.mlir", np.ones((32, 32), np.float16)
    path.write_text(dialects.build(ck.Gemm.like(a, a)))
    return path


def test_opt_does_not_compile_for_an_early_stage(cli, linalg, monkeypatch):
    monkeypatch.setattr(compiler, "compile_module", lambda *_: pytest.fail("the compiler ran"))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbf" + linalg.read_bytes())))
    assert "hal.executable" in cli("opt - --target gfx942 --stop-after kernel").out
    assert cli(f"opt {linalg} --target gfx942 --stop-after linalg").out.strip() == linalg.read_text().strip()
    assert cli(f"opt {linalg} --target gfx942 --stop-after spec").refused("no stage 'spec'", "kernel, llvm, isa")


def test_opt_prints_the_isa_of_its_schedule(cli, linalg):
    assert "v_mfma_f32_16x16x16" in cli(f"opt {linalg} --target gfx942 --schedule block=32x32x32,mma=16x16x16").out


@pytest.mark.parametrize(("content", "phrase"), [(None, "No such file"), (b"\xff\xfe", "UTF-8"), (b"func", "MLIR")])
def test_opt_refuses_what_it_cannot_read(cli, tmp_path, content, phrase):
    if content:
        (tmp_path / "input").write_bytes(content)
    assert cli(f"opt {tmp_path / 'input'} --target gfx942").refused(phrase)


def test_devices(cli):
    assert cli("devices").words("emulator:gfx942")[1] == "gfx942"
    assert {"hip", "cuda", "cpu", "emulator"} == {x["name"].partition(":")[0] for x in cli("devices --json").records[0]}


@pytest.mark.parametrize("command", ["", *(f"{name} --help" for name in COMMANDS)])
def test_help(cli, command):
    run = cli(command)
    assert run.status == 0 and run.out.startswith("usage: ck-mlir")


def test_ctrl_c_is_quiet(cli, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    monkeypatch.setattr(devices, "list_devices", interrupt)
    run = cli("devices")
    assert (run.status, run.err) == (130, "")


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    child = subprocess.run([sys.executable, "-m", "ck_mlir", "devices"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (child.returncode, child.stderr) == (141, b"")


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        (["devices", *["--json"] * 100_000], "100001 words; the limit is 1000"),
        (["miopen", "conv" + " -n 1" * 100_000], "words; the limit is 1000"),
        (["check", "<" * (2**20 + 1)], "the limit is 1048576"),
        (["example", "gemm", "1", "1", "9" * 2**20], "must be an integer"),
        (["profile", "grouped_gemm", *"110001", *["1," * 2**16 + "1"] * 6], "at most 65536 values"),
        (["batch", "/dev/zero"], "limit of 16777216 bytes"),
        (["opt", "/dev/zero", "--target", "gfx942"], "limit of 16777216 bytes"),
    ],
    ids=lambda x: x if isinstance(x, str) else x[0],
)
def test_input_past_a_limit_is_refused_briefly(words, phrase, capsys):
    assert main(words) == 2
    complaint = capsys.readouterr().err
    assert phrase in complaint and len(complaint) < 2100


def test_a_logged_matrix_is_printed_by_rows(cli):
    run = cli("profile gemm 1 0 0 1 1 0 2 3 1 -1 -1 -1 --device cpu")
    a, b, c = ([float(x) for x in run.words(name)[-1].split(",")] for name in ("a_m_k =", "b_k_n =", "c_m_n ="))
    assert c == [x * y for x in a for y in b] != [x * y for y in b for x in a]
