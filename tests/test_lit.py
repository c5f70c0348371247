"""Runs each file of tests/lit with lit, so that one command runs every test."""

import subprocess
import sys
from pathlib import Path

import pytest

FILES = sorted(path for path in (Path(__file__).parent / "lit").glob("*/*") if path.suffix in (".mlir", ".py"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_lit(path, tmp_path):
    command = [Path(sys.executable).with_name("lit"), "--verbose", f"--param=output={tmp_path}", path]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "PASS" in run.stdout
