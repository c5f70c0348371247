"""Runs command lines in this process."""

from __future__ import annotations

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pytest

from ck_mlir.cli import main
from ck_mlir.launch.transfer import Transfer


@dataclass(frozen=True)
class Outcome:
    status: int
    out: str
    err: str

    def lines(self, start: str) -> list[str]:
        return [line for line in self.out.splitlines() if line.startswith(start)]

    def words(self, start: str) -> list[str]:
        """The one line that starts so, split as CK's log parser splits it."""
        (line,) = self.lines(start)
        return line.split()

    @property
    def records(self) -> list[Any]:
        return [json.loads(line) for line in self.out.splitlines()]

    def passed_on_emulator(self, elements: int) -> bool:
        assert self.status == 0, self.err
        return all(f" {elements} elements match numpy on emulator:" in x for x in self.lines("Pass:") or [""])

    def refused(self, *phrases: str) -> bool:
        assert all(phrase in self.err for phrase in phrases), self.err
        return self.status == 2 and 1 <= len(self.err.splitlines()) <= 2 and "Pass" not in self.out


@pytest.fixture
def cli(capsys: pytest.CaptureFixture[str]) -> Callable[[str], Outcome]:
    def run(line: str) -> Outcome:
        return Outcome(main(shlex.split(line)), *capsys.readouterr())

    return run


@pytest.fixture
def wrong_results(monkeypatch: pytest.MonkeyPatch) -> None:
    """Every call leaves its first output's last element too large by one."""
    finish = Transfer.finish

    def spoiled(transfer: Transfer) -> None:
        finish(transfer)
        transfer._pending[0][1].flat[-1] += 1

    monkeypatch.setattr(Transfer, "finish", spoiled)
