"""A compiled op."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ck_mlir import compiler, declarations, dialects, mlir, pipelines
from ck_mlir.api import graphs
from ck_mlir.arguments import as_integer, as_path, refuse
from ck_mlir.artifacts import dumps, export, winners
from ck_mlir.artifacts.parts import FROM_TEXT, Parts
from ck_mlir.errors import OperandError, ScheduleError
from ck_mlir.inspect.explanation import explain
from ck_mlir.inspect.resources import Resources, read_resources
from ck_mlir.launch.runner import Runner
from ck_mlir.ops.base import Op
from ck_mlir.pipelines.program import ANY_SIZES, GROUPS, Expected, Program
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.runtime import open_device
from ck_mlir.signature import MAX_EXTENT, Signature
from ck_mlir.targets import Target, as_target, target_of

_REMEMBERED_KERNELS = 512

Lowering = Callable[[str, Target, Schedule, Expected], Program]


class Kernel:
    """Get one from `ck.compile` or `ck.load`. Call it with the arguments that its op was described by.

    Printed, it explains itself: schedule, resources, occupancy, main loop and grid.
    """

    def __init__(
        self,
        op: Op | None,
        linalg: str,
        program: Program,
        binary: compiler.Binary,
        title: str = FROM_TEXT,
        in_place: frozenset[str] = frozenset(),
    ) -> None:
        """`title` and `in_place` are what a saved kernel remembers of its op."""
        self._op, self._linalg, self._program, self._binary = op, linalg, program, binary
        if op:
            title, in_place = repr(op), op._in_place
        self._parts = Parts(linalg, program, binary, title, in_place)
        self._run = Runner(self._parts, op)

    def __call__(self, *arguments: Any, device: str = "auto", out: Any = None) -> Any:
        if graphs.is_traced():
            return graphs.record(_CALL, (self, *arguments), {"device": device, "out": out})
        if not isinstance(device, str):
            refuse(device, "device", 'the name of a device, such as "hip:0" or "emulator:gfx942"')
        return self._run(arguments, out, device)

    def enqueue(self, *arguments: Any, out: Any = None) -> Any:
        """The same call, put on the current stream of torch or CuPy like one of their own ops. It does not block."""
        if graphs.is_traced():
            return self(*arguments, out=out)
        return self._run.enqueue(arguments, out, "auto")

    def _with_program(self, program: Program) -> Kernel:
        return Kernel(self._op, *self._parts._replace(program=program))

    @property
    def target(self) -> str:
        return self._program.target.name

    @property
    def schedule(self) -> Schedule:
        """The schedule that was applied, with every field that its pipeline uses.

        Where there is one for each class of run-time sizes, it is that of the largest. The printed form lists them all.
        """
        return self._program.schedule

    @property
    def note(self) -> str:
        """What is unusual about how the op was lowered, and why. Empty if nothing is."""
        return self._program.note

    @property
    def mlir(self) -> str:
        """The op as linalg on tensors."""
        return self._linalg

    @property
    def stages(self) -> dict[str, str]:
        """The text of each stage by name, in order, from "linalg" to "isa"."""
        late = {"llvm": self._binary.llvm_ir, "isa": self._binary.assembly}
        return {"linalg": self._linalg, **self._program.stages, **{name: x for name, x in late.items() if x}}

    @property
    def hsaco(self) -> bytes | None:
        """On AMD targets, the code object inside the module, with all of its kernels."""
        return self._binary.hsaco

    @property
    def asm(self) -> str:
        """The compiler's listing: AMD's ISA, PTX, or the CPU's assembly."""
        return self._binary.assembly or ""

    @functools.cached_property
    def resources(self) -> Resources:
        return read_resources(self._program, self.hsaco)

    def save(self, folder: str | os.PathLike[str], *, header: str | None = None) -> None:
        """Write the binaries, and a manifest of their launches, for `ck.load` or a host of your own.

        With `header="name"`, also write kernel.h, whose C function `name_launch` runs the kernel on a stream.
        """
        export.write(as_path(folder, "folder"), self._parts, header)

    def dump(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write every stage to a numbered file: the linalg, our stages, IREE's phases, LLVM IR, ISA and binaries."""
        return dumps.write(as_path(folder, "folder"), self._parts)

    def __repr__(self) -> str:
        return f"<Kernel {self._parts.title} for {self._program.target.label}: {self.schedule}>"

    def __str__(self) -> str:
        return explain(self._parts, self.resources)


def _call(kernel: Kernel, *arguments: Any, device: str, out: Any) -> Any:
    intercept = graphs.interceptor.get()
    return (
        intercept(kernel, arguments, {}, out, device, None) if intercept else kernel(*arguments, device=device, out=out)
    )


_CALL = graphs.Whole(_call, "Kernel")


def load(folder: str | os.PathLike[str]) -> Kernel:
    """The kernel that `Kernel.save` wrote. It is machine code, so load only what you would run."""
    return Kernel(None, *export.read(as_path(folder, "folder")))


def compile(
    op: Op | str,
    target: str | Target | None = None,
    schedule: Schedule | str | None = None,
    *,
    sizes: Mapping[str, int | tuple[int, int]] | None = None,
) -> Kernel:
    """Compile an op, or a linalg module given as text. Needs no GPU, unless `target` is left to the one present.

    With no `schedule`, it takes the winner that `ck.tune` stored for this op and target, if there is one. Otherwise a
    kernel with run-time sizes holds a schedule for each of a few classes of size. `sizes` says which to expect, each
    as a value or as the least and the most, so that fewer and better ones do. All others still work.
    """
    if not isinstance(op, Op | str):
        raise OperandError(
            f"ck.compile takes an op, such as ck.Gemm.like(a, b), or MLIR as text, not a {type(op).__name__}."
        )
    chip = target_of(open_device("auto")) if target is None else as_target(target)
    return compile_for(op, chip, as_schedule(schedule), _expected(op, sizes))


def _expected(op: Op | str, sizes: Any) -> Expected:
    ranges = {} if isinstance(op, str) else {name: (size, size) for name, size in example_sizes(op).items()}
    if not isinstance(sizes, Mapping | None):
        refuse(sizes, "sizes", 'a mapping from run-time sizes to values or ranges, such as {"m": (1, 512)}')
    for name, value in (sizes or {}).items():
        signature = _read_signature(op) if isinstance(op, str) else op._signature
        names = {x: x for x in signature.free_sizes} | ({"groups": GROUPS} if signature.grouped else {})
        if name not in names:
            known = f"Its run-time sizes are {', '.join(names)}." if names else "Leave sizes out, or pass dynamic=."
            raise OperandError(f"sizes names {name!r}, which this op does not leave to run time. {known}")
        least, most = value if isinstance(value, tuple | list) and len(value) == 2 else (value, value)
        least = as_integer(least, f"sizes[{name!r}]", 1, MAX_EXTENT)
        ranges[names[name]] = least, as_integer(most, f"the end of sizes[{name!r}]", least, MAX_EXTENT)
    return Expected(tuple((name, *bounds) for name, bounds in ranges.items()))


def example_sizes(op: Op) -> dict[str, int]:
    return {GROUPS if name == "groups" else name: size for name, size in op._example_sizes.items()}


def _read_signature(linalg: str) -> Signature:
    with mlir.context(builds=()):
        module = mlir.parse(pipelines.adopt(linalg).linalg)
        return declarations.read_signature(mlir.only_function(module))


def as_schedule(schedule: Schedule | str | None) -> Schedule:
    if isinstance(schedule, str):
        return _parsed(schedule)
    if not isinstance(schedule, Schedule | None):
        raise ScheduleError(f"schedule={schedule!r} must be a ck.Schedule, or its printed form.")
    return schedule or _DEFAULT


_DEFAULT = Schedule()
_parsed = functools.lru_cache(_REMEMBERED_KERNELS)(Schedule.parse)  # an eager call brings its text every time


@functools.lru_cache(_REMEMBERED_KERNELS)
def compile_for(
    op: Op | str, target: Target, schedule: Schedule, expected: Expected = ANY_SIZES, lower: Lowering | None = None
) -> Kernel:
    """`lower` stands in for `pipelines.lower`."""
    linalg, notes = pipelines.adopt(op, schedule.pipeline) if isinstance(op, str) else (dialects.build(op), ())
    described = None if isinstance(op, str) else op
    tuned = winners.winner(described, linalg, target) if schedule == _DEFAULT else None
    try:
        program, binary = lower_and_compile(linalg, target, tuned.schedule if tuned else schedule, expected, lower)
    except ScheduleError as error:
        if tuned is None:
            raise
        if tuned.is_certain:
            raise winners.FORMAT.refusal(tuned.path, f"has a winner that no longer fits ({error})") from None
        tuned, (program, binary) = None, lower_and_compile(linalg, target, schedule, expected, lower)
    program = program.with_notes(notes)
    kernel, asked = Kernel(described, linalg, program, binary), tuned.schedule if tuned else schedule
    if asked.pipeline is None and kernel.schedule.pipeline == "iree" and target.family != "cpu":
        warnings.warn(f"{kernel!r} was {kernel.note} Pass pipeline='iree' to accept that.", stacklevel=3)
    if kernel.resources.scratch_bytes:
        spilled = kernel.resources.scratch_bytes
        warnings.warn(f"{kernel!r} spills {spilled} bytes per lane to scratch. Try a smaller block.", stacklevel=3)
    return kernel


def lower_and_compile(
    linalg: str, target: Target, schedule: Schedule, expected: Expected = ANY_SIZES, lower: Lowering | None = None
) -> tuple[Program, compiler.Binary]:
    program = (lower or pipelines.lower)(linalg, target, schedule, expected)
    binary = compiler.compile_module(program.module, program.flags)
    pipelines.check_applied(program, binary)
    return program, binary
