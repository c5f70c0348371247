"""What a run prints: CK's lines and ours, or in their place one line of JSON."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ck_mlir.api.recording import Launch
from ck_mlir.cli import options
from ck_mlir.cli.bench import Bench, Trial
from ck_mlir.cli.problem import Problem, braced

_COUNTS = {
    "instructions": "instructions",
    "mma_count": "MFMAs",
    "global_bytes_read": "bytes read",
    "global_bytes_written": "bytes written",
    "lds_bank_conflicts": "LDS bank conflicts",
}


def rates(problem: Problem, trial: Trial) -> tuple[float, float, float]:
    """Milliseconds, TFlops and GB/s. What was not measured is NaN, which keeps its place for a log parser."""
    taken = trial.milliseconds or math.nan
    return taken, problem.flop / 1e9 / taken, problem.nbytes / 1e6 / taken


def performance(problem: Problem, trial: Trial, width: int = 0) -> str:
    taken, tflops, gbps = rates(problem, trial)
    return f"{taken:{width}g} ms, {tflops:g} TFlops, {gbps:g} GB/s"


class Report:
    def __init__(self, program: str, bench: Bench, as_json: bool) -> None:
        self._program, self._bench, self._as_json = program, bench, as_json

    def say(self, *lines: object) -> None:
        if lines and not self._as_json:
            print(*lines, sep="\n", flush=True)

    def begin(self) -> None:
        bench, device = self._bench, self._bench.place.device
        where = f"device: {device.name} ({device.description})" if device else f"target: {bench.place.target}"
        self.say(*bench.problem.tensors, where, *bench.notes)

    def details(self, trial: Trial) -> None:
        """What the kernel did, and whether it was wrong."""
        self.say(*map(_launch_line, trial.launches), *([f"note: {trial.kernel.note}"] if trial.kernel.note else []))
        if trial.mismatch:
            print(f"Error: Incorrect results! {trial.mismatch}", file=sys.stderr)

    def dump(self, trial: Trial, folder: Path | None) -> None:
        if folder:
            self.say(f"wrote {len(trial.kernel.dump(folder))} files to {folder}")

    def finish(self, trials: Sequence[Trial], best: Trial | None, **more: Any) -> int:
        """Print the verdict, and return the exit status."""
        bench, wrong = self._bench, sum(trial.mismatch is not None for trial in trials)
        if bench.why_untimed:
            self.say(f"Not timed: {bench.why_untimed}.")
        if wrong:
            self.say(f"Fail: {wrong} of {len(trials)} kernels differ from numpy.")
        elif bench.why_unverified:
            self.say(f"Not verified: {bench.why_unverified}.")
        else:
            worst = max((x.verification for x in trials if x.verification), key=lambda x: x.max_error)
            self.say(f"Pass: {f'for each of {len(trials)} kernels, ' * (len(trials) > 1)}{worst}.")
        if self._as_json:
            record = {
                "program": self._program,
                "target": bench.place.target.name,
                "device": bench.place.device and bench.place.device.name,
                "tensors": [
                    {"name": x.name, "dtype": x.type.dtype.name, "lengths": x.lengths, "strides": x.strides}
                    for x in bench.problem.tensors
                ],
                "flop": bench.problem.flop,
                "bytes": bench.problem.nbytes,
                "notes": bench.notes,
                "verified": None if bench.why_unverified else not wrong,
                "best": best and self._record(best),
                "kernels": [self._record(trial) for trial in trials],
            }
            print(json.dumps(record | more), flush=True)
        return options.WRONG if wrong else options.RAN

    def _record(self, trial: Trial) -> dict[str, Any]:
        measured = (None if math.isnan(x) else x for x in rates(self._bench.problem, trial))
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
