"""Compiles a program, runs it on several kinds of data, and holds its results to the interpreter's bounds."""

import traceback
import warnings
from dataclasses import dataclass

import numpy as np

import ck_mlir as ck
from ck_mlir.interpreter import Leeway, interpret
from ck_mlir.runtime import open_device
from ck_mlir.targets import as_target
from programs import data

_NOT_OURS = (
    "iree-compile",
    "the MLIR is invalid",
    "IREE ignored",
    "the compiler did not",
)  # how the errors start that give no reason


@dataclass
class Verdict:
    outcome: str  # "right" or "refused"; or "wrong" or "failed", which are faults
    detail: str = ""  # the pipeline that was right, or else what happened
    elements: int = 0
    sharp: int = 0  # those whose bounds were within 1 percent, or 0.01

    @property
    def is_fault(self):
        return self.outcome not in ("right", "refused")


def judge(program, device, schedule=None, seed=0):
    random, kinds = np.random.default_rng(seed), data.FINITE if program.is_reordered else data.KINDS
    drawn = [[data.draw(random, kind, x) for x in program.arguments] for kind in kinds]
    return _judge(program.text, device, schedule, drawn, sum(x.role == "input" for x in program.arguments))


def judge_text(text, device, *inputs, pipeline=None, out=()):
    """For a program that was written by hand, on the given arguments."""
    return _judge(text, device, ck.Schedule(pipeline=pipeline), [[(x, None) for x in (*inputs, *out)]], len(inputs))


def _judge(text, device, schedule, drawn, inputs):
    target, kernel = open_device(device).target, None
    try:
        with warnings.catch_warnings(action="ignore"):
            kernel = ck.compile(text, target, schedule)
        verdict = Verdict("right", _lowered_by(kernel))
        for arguments in drawn:
            if fault := _run(text, kernel, device, arguments, inputs, verdict):
                return Verdict("wrong", f"{verdict.detail}: {fault}. The schedule is {kernel.schedule}")
    except Exception as error:
        is_ours = isinstance(error, ck.CompileError | ck.ScheduleError) and not str(error).startswith(_NOT_OURS)
        if is_ours and kernel is None:
            return Verdict("refused", str(error))
        where = traceback.extract_tb(error.__traceback__)[-1]
        lowered_by = f"{kernel.schedule.pipeline}: " if kernel else ""
        return Verdict("failed", f"{lowered_by}{type(error).__name__} in {where.name}: {error}")
    return verdict


def _lowered_by(kernel):
    """The pipeline, and in `tiled` whether there are run-time sizes."""
    is_open = kernel.schedule.pipeline == "tiled" and kernel._program.signature.symbols
    return kernel.schedule.pipeline + ", with run-time sizes" * bool(is_open)


def _leeway(kernel):
    target, mmas = as_target(kernel.target), [x.mma for entry in kernel._program.entries for x in entry.dispatches]
    flushed = ("f32", "f64", "bf16") if target.family == "cpu" else (x.name for x in target.mma_flushes)
    return Leeway(
        frozenset(flushed), target.sums_exactly, (128, 13) if any(x and x.sums_shortly for x in mmas) else None
    )


def _run(text, kernel, device, arguments, inputs, verdict):
    """What was wrong, if anything."""
    values = [value for value, _ in arguments]
    expected = interpret(text, values, _leeway(kernel))
    before = [np.copy(value) for value in values], [None if x is None else x.tobytes() for _, x in arguments]
    out = tuple(values[inputs:])
    results = kernel(*values[:inputs], out=(out if len(out) > 1 else out[0]) if out else None, device=device)
    results = results if isinstance(results, tuple) else (results,)
    for number, (result, bounds) in enumerate(zip(results, expected, strict=True)):
        if result.shape != bounds.shape:
            return f"result {number} has the shape {result.shape}, not {bounds.shape}"
        if len(wrong := np.argwhere(np.atleast_1d(~bounds.allows(result)))):
            at = tuple(map(int, wrong[0]))[: result.ndim]
            allowed = f"[{bounds[at].low}, {bounds[at].high}]" + " or NaN" * bool(bounds[at].nan)
            return f"{len(wrong)} of {result.size} in result {number}: {list(at)} is {result[at]!s}, not in {allowed}"
        with np.errstate(all="ignore"):
            low, high = (np.asarray(x, np.float64) for x in (bounds.low, bounds.high))
            is_loose = (low < high) & ~(high - low < 0.01 * np.maximum(np.minimum(abs(low), abs(high)), 1))
        verdict.elements += result.size
        verdict.sharp += int(np.sum(~(is_loose | bounds.undefined)))
    for number, ((value, memory), old, old_memory) in enumerate(zip(arguments, *before, strict=True)):
        if number >= inputs:
            value[...] = old
        if memory is not None and memory.tobytes() != old_memory:
            return f"it wrote to the memory of argument {number}, outside any result"
    return None
