"""What `ck.tune` returns."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ck_mlir.pipelines.schedule import Schedule


@dataclass(frozen=True)
class Trial:
    schedule: Schedule
    milliseconds: float | None = None
    problem: str = ""  # why it is out of the running


@dataclass(frozen=True)
class Tuning:
    """The candidates, best first. Only a measured winner is stored."""

    target: str
    trials: tuple[Trial, ...]
    timed_on: str | None  # the GPU's product name, or None if the static model did the ranking
    path: Path | None  # of the stored measurements

    @property
    def schedule(self) -> Schedule:
        return self.trials[0].schedule

    def __str__(self) -> str:
        how = (
            f"Timed on {self.timed_on}" if self.timed_on else f"Ranked for {self.target} by the static model, not timed"
        )
        lines = [f"{how}:"]
        for trial in self.trials:
            time = "" if trial.milliseconds is None else f"{1e3 * trial.milliseconds:10.1f} us"
            lines.append(f"{time}  {trial.schedule}{f'  ({trial.problem})' * bool(trial.problem)}")
        return "\n".join(lines)
