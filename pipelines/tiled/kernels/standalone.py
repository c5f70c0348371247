"""Functions that are not contractions, and are one kernel with no workspace: permute and attention."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace

from ck_mlir.errors import ScheduleError
from ck_mlir.pipelines.program import Dispatch, Entry
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.lang.executable import Executable, Launcher
from ck_mlir.pipelines.tiled.lang.kernel import Kernel
from ck_mlir.pipelines.tiled.lang.memory import regions_of
from ck_mlir.signature import Signature
from ck_mlir.targets import Target


class Standalone(ABC):
    """Making one checks the schedule, raises a `ScheduleError` if it does not fit, and builds no IR."""

    schedule: Schedule  # with every field that applies filled in
    dispatch: Dispatch | None  # yet to be named; None if the result is empty

    @abstractmethod
    def emit(self, kernel: Kernel) -> None: ...

    def generate(self, executable: Executable, name: str, signature: Signature, target: Target) -> Entry:
        """Add the kernel, and an entry function called `name`."""
        launcher = Launcher(executable, target, signature, regions_of(signature))
        if self.dispatch:
            with launcher.kernel(replace(self.dispatch, symbol=name)) as kernel:
                self.emit(kernel)
        return launcher.finish(name)


def refuse_fields(schedule: Schedule, what: str, *used: str) -> None:
    for name, value in vars(schedule).items():
        if value is not None and name not in ("pipeline", *used):
            raise ScheduleError(
                f"{name}={value!r} has no meaning for {what}, which takes {', '.join(used)}. Leave it out."
            )
