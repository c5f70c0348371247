"""What a run prints: CK's lines and ours, or in their place one line of JSON."""

from __future__ import annotations

import contextlib
import json
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import ck_mlir as ck
from ck_mlir.cli.parsing import options
from ck_mlir.cli.problems.problem import Problem, braced, tensors_among
from ck_mlir.cli.running.harness import Harness, KernelRun
from ck_mlir.launch.recording import Launch

_COUNTS = {
    "instructions": "instructions",
    "mma_count": "matrix instructions",
    "global_bytes_read": "bytes read",
    "global_bytes_written": "bytes written",
    "lds_bank_conflicts": "LDS bank conflicts",
}
_MORE_FIELDS: ContextVar[Mapping[str, Any]] = ContextVar("more_fields")


@contextlib.contextmanager
def also_recording(**fields: Any) -> Iterator[None]:
    """Each line of JSON that is printed meanwhile has these fields too."""
    token = _MORE_FIELDS.set(fields)
    try:
        yield
    finally:
        _MORE_FIELDS.reset(token)


def rates(problem: Problem, trial: KernelRun) -> tuple[float, float, float]:
    """Milliseconds, TFlops and GB/s. What was not measured is NaN, which keeps its place for a log parser."""
    taken = trial.milliseconds or math.nan
    return taken, problem.flop / 1e9 / taken, problem.nbytes / 1e6 / taken


def performance(problem: Problem, trial: KernelRun, width: int = 0) -> str:
    taken, tflops, gbps = rates(problem, trial)
    return f"{taken:{width}g} ms, {tflops:g} TFlops, {gbps:g} GB/s"


class Report:
    """Collects the trials of one problem, and prints as they come."""

    def __init__(self, program: str, harness: Harness, notes: Sequence[str], as_json: bool) -> None:
        self._program, self._harness, self._notes, self._as_json = program, harness, [*harness.notes, *notes], as_json
        self._trials: list[KernelRun] = []
        self._unsupported: dict[str, str] = {}

    @property
    def best(self) -> KernelRun | None:
        """The fastest that is not wrong or, with no times, the first."""
        usable = (trial for trial in self._trials if not trial.mismatch)
        return min(usable, key=lambda trial: trial.milliseconds or math.inf, default=None)

    @property
    def status(self) -> int:
        return options.WRONG if any(trial.mismatch for trial in self._trials) else options.RAN

    @property
    def has_verified(self) -> bool:
        return not self._harness.why_unverified

    def say(self, *lines: object) -> None:
        if lines and not self._as_json:
            print(*lines, sep="\n", flush=True)

    def begin(self) -> None:
        harness, device = self._harness, self._harness.place.device
        where = f"device: {device.name} ({device.description})" if device else f"target: {harness.place.target}"
        self.say(*harness.problem.tensors, where, *self._notes)

    def unsupported(self, schedule: ck.Schedule, reason: ck.ScheduleError) -> None:
        self._unsupported[str(schedule)] = str(reason)
        self.say(f"{schedule} does not support this problem: {reason}")

    def add(self, trial: KernelRun) -> None:
        self._trials.append(trial)
        self.say(*map(_launch_line, trial.launches), *([f"note: {trial.kernel.note}"] if trial.kernel.note else []))
        if trial.mismatch:
            print(f"Error: Incorrect results! {trial.mismatch} ({trial.kernel.schedule})", file=sys.stderr)

    def dump(self, kernel: ck.Kernel, folder: Path | None) -> None:
        if folder:
            self.say(f"wrote {len(kernel.dump(folder))} files to {folder}")

    def log_tensors(self, kernel: ck.Kernel) -> None:
        """Every element of the inputs and of the result, in the order of their indices."""
        if device := self._harness.place.device:
            arguments, out = self._harness.arrays
            kernel(*arguments, out=out, device=device.name)
            for tensor, array in zip(self._harness.problem.tensors, tensors_among([*arguments, out]), strict=True):
                elements = array.transpose(tensor.shown or range(array.ndim)).astype(float).flat
                self.say(f"{tensor.name} = {','.join(f'{x:g}' for x in elements)}")

    def finish(self) -> None:
        """Say what was not done, and give the verdict."""
        harness, trials = self._harness, self._trials
        if harness.why_untimed:
            unranked = " The best is the library's own choice, not a measurement." * (len(trials) > 1)
            self.say(f"Not timed: {harness.why_untimed}.{unranked}")
        if wrong := sum(bool(trial.mismatch) for trial in trials):
            self.say(f"Fail: {wrong} of {len(trials)} kernels differ from numpy.")
        elif harness.why_unverified:
            self.say(f"Not verified: {harness.why_unverified}.")
        else:
            worst = max((x.verification for x in trials if x.verification), key=lambda x: x.max_error)
            self.say(f"Pass: {f'for each of {len(trials)} kernels, ' * (len(trials) > 1)}{worst}.")
        if self._as_json:
            print(json.dumps(self._record()), flush=True)

    def _record(self) -> dict[str, Any]:
        place, problem = self._harness.place, self._harness.problem
        return {
            "program": self._program,
            "target": place.target.name,
            "device": place.device and place.device.name,
            "tensors": [
                {"name": x.name, "dtype": x.type.dtype.name, "lengths": x.lengths, "strides": x.strides}
                for x in problem.tensors
            ],
            "flop": problem.flop,
            "bytes": problem.nbytes,
            "notes": self._notes,
            "verified": self.status == options.RAN if self.has_verified else None,
            "best": self.best and _trial_record(problem, self.best),
            "kernels": [_trial_record(problem, trial) for trial in self._trials],
            "unsupported": self._unsupported,
            **_MORE_FIELDS.get({}),
        }


def _trial_record(problem: Problem, trial: KernelRun) -> dict[str, Any]:
    measured = (None if math.isnan(x) else x for x in rates(problem, trial))
    return {
        "schedule": str(trial.kernel.schedule),
        **dict(zip(("ms", "tflops", "gb_per_s"), measured, strict=True)),
        "max_error": trial.verification and trial.verification.max_error,
        "mismatch": trial.mismatch,
        "launches": [{key: getattr(x, key) for key in ("name", "grid", "block", *_COUNTS)} for x in trial.launches],
    }


def _launch_line(launch: Launch) -> str:
    shape = [f"{name}_dim {braced(x)}" for name, x in (("grid", launch.grid), ("block", launch.block)) if x]
    counts = [f"{getattr(launch, key)} {label}" for key, label in _COUNTS.items() if getattr(launch, key) is not None]
    return f"launch: {', '.join([launch.name, *shape, *counts])}"
