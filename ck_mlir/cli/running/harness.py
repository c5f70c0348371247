"""Where a problem runs, and what becomes of it under one schedule: compiled, then verified, counted or timed."""

from __future__ import annotations

import argparse
import functools
import os
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import ck_mlir as ck
from ck_mlir.cli.parsing.positionals import Field, Values, integer
from ck_mlir.cli.problems import inits
from ck_mlir.cli.problems.problem import NamedTensor, Problem, tensors_among
from ck_mlir.launch.recording import Launch
from ck_mlir.runtime import Device, list_devices, open_device
from ck_mlir.targets import Target, target_of
from ck_mlir.timing import MAX_REPEATS, time_kernel
from ck_mlir.verification import samples
from ck_mlir.verification.checker import Checker, Verification

_SLOW_TO_EMULATE = 10**10  # flop
_GPU_LAUNCHES, _CPU_LAUNCHES = (5, 50), (1, 5)  # to warm up and to time, where the command line gives none

VERIFY = integer("verify", "1 compares the result with numpy; 0 does not", most=3)
TIME = integer("time", "1 times the kernel; 0 does not; more is the number of launches to time")


def init_field(modes: inits.Modes) -> Field:
    return integer("init", inits.describe(modes))


@dataclass(frozen=True)
class Place:
    target: Target
    device: Device | None  # None if nothing is to run
    note: str = ""  # why it is this device, if the user named none

    @property
    def is_emulated(self) -> bool:
        return self.device is not None and self.device.kind == "emulator"


def choose_place(arguments: argparse.Namespace) -> Place:
    """From --device, --target and --compile-only."""
    target, name, note = arguments.target, arguments.device or "auto", ""
    if target and name == "auto":
        if arguments.compile_only:
            return Place(target, None)
        able = [info.name for info in list_devices() if target.stands_for(info)]  # hardware comes first
        if not able:
            raise ck.DeviceError(f"no device here runs {target.label}. Add --compile-only, or see ck-mlir devices.")
        name = able[0]
        note = f"This machine has no {target.label} GPU, so that chip is emulated." * name.startswith("emulator")
    elif name == "auto" and open_device(name).kind == "cpu":
        note = "This machine has no GPU. For AMD's kernel on an emulator, add --target gfx942."
    device = open_device(name)
    if target and target.name != device.target:
        raise ck.DeviceError(f"--target is {target}, but {device.name} runs {device.target}. Leave one of them out.")
    return Place(target or target_of(device), None if arguments.compile_only else device, note)


@dataclass(frozen=True)
class KernelRun:
    kernel: ck.Kernel
    launches: tuple[Launch, ...] = ()
    verification: Verification | None = None  # if it was verified, and right
    mismatch: str | None = None  # if it was verified, and wrong
    milliseconds: float | None = None


class Harness:
    """Runs kernels for one problem as a command line's `verify`, `init` and `time` ask."""

    def __init__(self, problem: Problem, place: Place, values: Values, modes: inits.Modes) -> None:
        self.problem, self.place, self.notes = problem, place, [place.note] if place.note else []
        self._verifies, self._times = bool(values["verify"]), bool(values["time"])
        self._mode = modes[min(values["init"], max(modes))]
        if self._verifies and self._mode == inits.UNSET:
            self._mode = modes[1]
            self.notes.append("Zeros would verify nothing, so init 0 takes the data of init 1.")
        warmup, repeats = _CPU_LAUNCHES if place.target.family == "cpu" else _GPU_LAUNCHES
        self._warmup = values.get("warmup", warmup)
        asked = values.get("iters") or (values["time"] if values["time"] > 1 else repeats)
        self._repeats: int = min(asked, MAX_REPEATS)
        if asked > MAX_REPEATS and not self.why_untimed:
            self.notes.append(f"A time is the mean of {MAX_REPEATS} launches at most, not of {asked}.")

    @property
    def why_untimed(self) -> str | None:
        if self.place.device is None:
            return "nothing ran"
        if self.place.is_emulated:
            return "the emulator counts instructions, and has no time"
        return None if self._times else "the time argument is 0"

    @property
    def why_unverified(self) -> str | None:
        if self.place.device is None:
            return "nothing ran"
        if not self._verifies:
            return "the verify argument is 0"
        return None if any(x.nbytes for x in tensors_among([self.problem.out])) else "the result has no elements"

    @functools.cached_property
    def arrays(self) -> tuple[list[Any], Any]:
        needed = sum(x.type.span_at({}) * x.type.dtype.size for x in self.problem.tensors)
        if needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
            raise ck.OperandError(
                f"the tensors take {needed / 1e9:.3g} GB, and this machine has {memory / 1e9:.3g} GB. "
                "Use smaller sizes, or --compile-only."
            )
        if self.place.is_emulated and self.problem.flop > _SLOW_TO_EMULATE:
            size = f"{self.problem.flop / 1e9:.0f} GFLOP"
            warnings.warn(f"emulating {size} is slow. Consider smaller sizes, or --compile-only.", stacklevel=1)
        arguments, out = inits.make_arrays(self.problem, self._mode)
        if self.problem.first and self.place.device:
            self._run_first(self.problem.first, arguments, self.place.device.name)
        return arguments, out

    def _run_first(self, first: Problem, arguments: list[Any], device: str) -> None:
        named = {getattr(x, "name", ""): array for x, array in zip(self.problem.arguments, arguments, strict=True)}
        inputs = (named[x.name] if isinstance(x, NamedTensor) else x for x in first.arguments)
        out = tuple(named[x.name] for x in tensors_among([first.out]))
        ck.compile(first.op, self.place.target)(*inputs, out=out, device=device)

    @functools.cached_property
    def _checker(self) -> Checker:
        op, (arguments, _) = self.problem.op, self.arrays
        return Checker(op._signature, op, samples.given_inputs(op._signature, arguments), np.random.default_rng(0))

    def compile(self, schedule: ck.Schedule) -> ck.Kernel:
        return ck.compile(self.problem.op, self.place.target, schedule)

    def run(self, kernel: ck.Kernel) -> KernelRun:
        if self.place.device is None:
            return KernelRun(kernel)
        (arguments, out), device, verification = self.arrays, self.place.device.name, None
        try:
            with ck.record() as launches:
                if self.why_unverified:
                    kernel(*arguments, out=out, device=device)
                else:
                    verification = self._checker.check(kernel, device)
            if verification and isinstance(out, list):
                _verify_group_strides(kernel, arguments, out, device)
        except ck.VerificationError as error:
            return KernelRun(kernel, tuple(launches), mismatch=str(error))
        trial = KernelRun(kernel, tuple(launches), verification)
        if self.why_untimed:
            return trial
        taken = time_kernel(kernel, arguments, out=out, device=device, warmup=self._warmup, repeats=self._repeats)
        return replace(trial, milliseconds=taken)


def _verify_group_strides(kernel: ck.Kernel, arguments: list[Any], outs: list[np.ndarray], device: str) -> None:
    """Groups get their strides at run time, and the checker gives them packed outputs. Others must hold the same."""
    if all(out.flags.c_contiguous for out in outs):
        return
    packed, strided = (kernel(*arguments, out=out, device=device) for out in (None, outs))
    for group, (right, result) in enumerate(zip(packed, strided, strict=True)):
        if right.tobytes() != result.tobytes():
            raise ck.VerificationError(f"group {group} is right when packed, but not with its StrideC, on {device}")
