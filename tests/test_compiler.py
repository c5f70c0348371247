import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from ck_mlir import compiler
from ck_mlir.errors import CompileError, Error

KERNEL = """
func.func @double(%x: tensor<64xf32>) -> tensor<64xf32> {
  %y = arith.addf %x, %x : tensor<64xf32>
  return %y : tensor<64xf32>
}
"""
AMD = ["--iree-hal-target-device=hip", "--iree-rocm-target=gfx942"]
NVIDIA = ["--iree-hal-target-device=cuda", "--iree-cuda-target=sm_80"]
CPU = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
]


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("CK_MLIR_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "temporary files").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary files"))


@pytest.fixture
def replace_compiler(tmp_path, monkeypatch):
    def replace(script):
        path = tmp_path / "iree-compile"
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o700)
        monkeypatch.setattr(compiler, "executable", lambda: path)

    return replace


def compiles(mlir, flags):
    before = compiler.runs
    compiler.compile_module(mlir, flags)
    return compiler.runs > before


@pytest.mark.parametrize(("flags", "instruction"), [(AMD, "s_endpgm"), (NVIDIA, ".entry"), (CPU, "ret")])
def test_binary_has_every_listing_and_is_cached(flags, instruction):
    binary = compiler.compile_module(KERNEL, flags)
    assert instruction in binary.assembly
    assert "fadd" in binary.llvm_ir
    assert "translation_info" in binary.configured
    if flags is AMD:
        assert binary.hsaco.startswith(b"\x7fELF")
        assert binary.hsaco in binary.vmfb
    else:
        assert binary.hsaco is None
    assert not compiles(KERNEL, flags)
    assert compiler.compile_module(KERNEL, flags) == binary
    assert not os.listdir(tempfile.gettempdir())


def test_key_covers_every_input(replace_compiler, tmp_path, monkeypatch):
    replace_compiler("echo module")
    spec = tmp_path / "spec.mlir"
    spec.write_text("one")
    flags = [*CPU, f"--iree-codegen-tuning-spec-path={spec}"]
    assert compiles(KERNEL, flags)
    assert not compiles(KERNEL, flags)
    assert compiles(KERNEL + " ", flags)
    assert compiles(KERNEL, [*flags, "--iree-opt-level=O3"])
    spec.write_text("two")
    assert compiles(KERNEL, flags)
    monkeypatch.setattr(compiler, "_version", lambda: "next release")
    assert compiles(KERNEL, flags)
    assert compiles(KERNEL, AMD)
    monkeypatch.setattr(compiler, "_host_cpu", lambda: "another processor")
    assert compiles(KERNEL, flags)
    assert not compiles(KERNEL, AMD)


def test_phases_are_in_order():
    phases = compiler.compile_phases(KERNEL, AMD)
    names = list(phases)
    assert (names[0], names[-1]) == ("input", "vm")
    assert names.index("stream") < names.index("executable-targets")
    assert "flow.dispatch" in phases["flow"]


def test_failure_gives_the_diagnostic_and_a_command_that_repeats_it():
    broken = KERNEL.replace("%x, %x", "%x, %z")
    with pytest.raises(CompileError, match=r"line 3:\d+: error: use of undeclared SSA value") as failure:
        compiler.compile_module(broken, AMD)
    _, _, command = str(failure.value).splitlines()
    assert Path(shlex.split(command)[1]).read_text() == broken
    again = subprocess.run(command, shell=True, capture_output=True, text=True)
    assert again.returncode == 1
    assert "use of undeclared SSA value" in again.stderr


def test_unknown_flag_is_named():
    with pytest.raises(CompileError, match="Unknown command line argument '--no-such-flag'"):
        compiler.compile_module(KERNEL, ["--no-such-flag"])


def test_crash_skips_warnings_and_is_not_cached(replace_compiler):
    replace_compiler("echo 'warning: slow' >&2; echo 'LLVM ERROR: Cannot select' >&2; kill -KILL $$")
    for _ in range(2):
        with pytest.raises(CompileError, match=r"crashed \(Killed.*\): LLVM ERROR: Cannot select\n"):
            compiler.compile_module(KERNEL, AMD)


def test_hang_is_cut_short(replace_compiler, monkeypatch):
    replace_compiler("exec sleep 600")
    monkeypatch.setenv("CK_MLIR_COMPILE_TIMEOUT", "0.1")
    with pytest.raises(CompileError, match=r"did not finish in 0\.1 s.*CK_MLIR_COMPILE_TIMEOUT"):
        compiler.compile_module(KERNEL, AMD)


def test_interrupt_ends_the_compiler(replace_compiler, tmp_path):
    replace_compiler(f"cat >/dev/null; echo $$ >'{tmp_path}/pid'; kill -INT $PPID; exec sleep 600")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            compiler.compile_module(KERNEL, AMD)
    finally:
        signal.signal(signal.SIGINT, previous)
    child = int((tmp_path / "pid").read_text())
    with contextlib.suppress(ChildProcessError):  # a killed child lingers until it is reaped, which may be here
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)


@pytest.mark.parametrize("value", ["soon", "0", "-5", "nan", "inf"])
def test_bad_time_limit_is_refused(value, monkeypatch):
    monkeypatch.setenv("CK_MLIR_COMPILE_TIMEOUT", value)
    with pytest.raises(Error, match=f"CK_MLIR_COMPILE_TIMEOUT={value} "):
        compiler.compile_module(KERNEL, AMD)


@pytest.mark.parametrize("flags", [CPU, AMD])
def test_paths_reach_the_linker_as_text(flags, tmp_path, monkeypatch):
    awkward = tmp_path / "it's $(touch $MARK); a folder"
    awkward.mkdir()
    (awkward / "package").symlink_to(compiler._package())
    monkeypatch.setattr(compiler, "_package", lambda: awkward / "package")
    monkeypatch.setattr(tempfile, "tempdir", str(awkward))
    monkeypatch.setenv("TMPDIR", str(awkward))
    monkeypatch.setenv("MARK", str(tmp_path / "mark"))
    monkeypatch.setenv("IREE_LLVM_EMBEDDED_LINKER_PATH", "touch $MARK;")
    assert compiler.compile_module(KERNEL, flags).vmfb
    assert not (tmp_path / "mark").exists()
