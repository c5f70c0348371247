"""`ck.tune`: compile the candidates, verify and time them, and store the winner."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path

from ck_mlir import dialects
from ck_mlir.api import specialization
from ck_mlir.api.kernel import Kernel
from ck_mlir.arguments import as_flag, as_sizes, refuse
from ck_mlir.artifacts import winners
from ck_mlir.errors import DeviceError, OperandError, ScheduleError, VerificationError
from ck_mlir.ops.base import Op
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.runtime import Device, list_devices, open_device
from ck_mlir.targets import Target, as_target, resized, target_of
from ck_mlir.tuning.bench import Bench, run_time_sizes
from ck_mlir.tuning.candidates import compile_all, progress_bar, propose
from ck_mlir.tuning.results import Trial, Tuning

_USUAL_TARGET = "gfx942"  # where there is no GPU to go by


def tune(
    op: Op,
    target: str | None = None,
    *,
    device: str = "auto",
    candidates: int | Iterable[Schedule | str] = 16,
    sizes: Mapping[str, int] | None = None,
    executor: Executor | None = None,
    progress: bool = True,
) -> Tuning:
    """Compile, verify and time schedules for `op`, and store the fastest for later calls.

    `candidates` is how many of the static model's favourites to try, or the schedules themselves. They are compiled
    by `executor`, by default on this machine's cores. `sizes` sets those that the op leaves to run time.
    A run that is interrupted resumes where it was. With no GPU for `target`, the static model ranks them.
    """
    if not isinstance(op, Op):
        raise OperandError(f"ck.tune takes an op, such as ck.Gemm.like(a, b), not a {type(op).__name__}.")
    if not isinstance(device, str):
        refuse(device, "device", 'the name of a device, such as "hip:0"')
    if executor is not None and not hasattr(executor, "submit"):
        refuse(executor, "executor", "a concurrent.futures.Executor")
    progress, sizes = as_flag(progress, "progress"), run_time_sizes(op, as_sizes(sizes))
    (opened, chip), linalg = _place(target, device), dialects.build(op)
    schedules = propose(linalg, chip, candidates, sizes)
    with progress_bar(progress) as bar:
        if opened is None or opened.kind == "emulator":
            kernels, problems = compile_all(op, linalg, chip, schedules, executor, bar)
            if opened:
                bench = Bench(op, opened.name, sizes)
                for schedule in bar.track(list(kernels), description="Verifying"):
                    _verify(bench, schedule, kernels[schedule], problems)
            return Tuning(chip.label, _ranking(schedules, {}, problems), None, None)

        path, earlier = winners.path_of(op, linalg, chip), winners.files_of(op, linalg, chip)
        record = _resumed(earlier[0] if earlier else path, winners.Record(repr(op), opened.description, sizes))
        unmeasured = [x for x in schedules if x not in record.milliseconds]
        kernels, problems = compile_all(op, linalg, chip, unmeasured, executor, bar)
        bench = Bench(op, opened.name, sizes)
        for schedule in bar.track(list(kernels), description="Verifying and timing"):
            if _verify(bench, schedule, kernels[schedule], problems):
                record.milliseconds[schedule] = bench.milliseconds(kernels[schedule])
                winners.write(path, record, earlier)
    trials = _ranking([*record.milliseconds, *problems], record.milliseconds, problems)
    record.winner = trials[0].schedule
    winners.write(path, record, earlier)
    specialization.forget()
    return Tuning(chip.label, trials, opened.description, path)


def _place(target: str | None, device: str) -> tuple[Device | None, Target]:
    """The device to run on, if there is one, and the chip to compile for."""
    chip = None if target is None else as_target(target)
    if "cpu" in (device, chip and chip.name):
        raise ScheduleError("the CPU takes no schedule, so there is nothing to tune. Name a GPU's target or device.")
    if device == "auto":
        gpus = [x for x in list_devices() if x.available and x.name.startswith(("hip", "cuda"))]
        if not (fitting := [x.name for x in gpus if chip is None or chip.stands_for(x)]):
            chip = chip or as_target(_USUAL_TARGET)
            warnings.warn(f"there is no {chip.label} here, so ck.tune ranks by the static model.", stacklevel=3)
            return None, chip
        device = fitting[0]
    opened = open_device(device)
    if chip and not chip.stands_for(opened):
        raise DeviceError(f"the target is {chip.label}, but {opened.name} is a {opened.target}. Leave one of them out.")
    return opened, resized(chip, opened.compute_units) if chip else target_of(opened)


def _resumed(path: Path, fresh: winners.Record) -> winners.Record:
    """Times only count if they are of the same product and sizes. An earlier winner stands until there is a new one."""
    earlier = winners.read(path) or fresh
    fresh.winner = earlier.winner
    return earlier if (earlier.device, earlier.sizes) == (fresh.device, fresh.sizes) else fresh


def _verify(bench: Bench, schedule: Schedule, kernel: Kernel, problems: dict[Schedule, str]) -> bool:
    try:
        bench.verify(kernel)
    except VerificationError as error:
        warnings.warn(f"{kernel!r} is wrong, which is a bug in ck_mlir: {error}", stacklevel=3)
        problems[schedule] = "its results are wrong"
    return schedule not in problems


def _ranking(
    schedules: Sequence[Schedule], milliseconds: Mapping[Schedule, float], problems: Mapping[Schedule, str]
) -> tuple[Trial, ...]:
    """By time. The sort is stable, so without times the model's order stays."""
    order = sorted(schedules, key=lambda x: (x in problems, milliseconds.get(x, math.inf)))
    if order[0] in problems:
        raise ScheduleError(f"none of the {len(order)} candidates works. For {order[0]}: {problems[order[0]]}")
    return tuple(Trial(x, milliseconds.get(x), problems.get(x, "")) for x in order)
