"""What is known of each of CK's example programs, and how its binaries are listed."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import ck_mlir as ck
from ck_mlir.cli.parsing import assignments, positionals
from ck_mlir.cli.parsing.assignments import Assignment
from ck_mlir.cli.parsing.positionals import Form, Values
from ck_mlir.cli.problems import gemms, inits
from ck_mlir.cli.problems.problem import Builder, Problem, Types
from ck_mlir.cli.running import example_lines, instances
from ck_mlir.cli.running.harness import TIME, VERIFY, init_field
from ck_mlir.targets import Target

Binaries = dict[str, Values]  # by CK's name for each: the fields of the example, and the defaults, that it changes

# What the words for types in a binary's name stand for. CK's int4 examples give their kernels int8.
_SPELLINGS = {"fp64": "f64", "fp32": "f32", "fp16": "f16", "fp8": "f8", "int4": "int8"}


@dataclass(frozen=True)
class Example:
    """A program that takes `verify init time`, and then perhaps its sizes."""

    summary: str
    build: Builder
    tails: Sequence[Form]  # what may follow `verify init time`
    own_defaults: Values
    binaries: Binaries
    modes: inits.Modes = field(default_factory=lambda: inits.USUAL)
    tile: ck.Schedule | None = None  # CK's, for CDNA chips
    partitions: Callable[[Values], list[ck.Schedule]] = instances.whole_k
    layouts: Sequence[gemms.GemmLayout] = ()  # it runs once for each, unless it is given strides
    verdict: str = ""  # how its last line starts, if scripts look for one
    perf: example_lines.Line = example_lines.perf
    names: Mapping[str, str] = field(default_factory=dict)  # of tensors that it calls otherwise than `build` does
    uncounted: Container[str] = ()  # tensors that it leaves out of the bytes moved, though `build` counts them

    @property
    def forms(self) -> list[Form]:
        head = (VERIFY, init_field(self.modes), TIME)
        return [(), head, *(head + tail for tail in self.tails)]

    @property
    def defaults(self) -> Values:
        return {"verify": 1, "init": 1, "time": 0, "dtype": Types.all("f16")} | self.own_defaults

    @property
    def particulars(self) -> str:
        """What no argument chooses."""
        return ", ".join(str(self.defaults[name]) for name in ("dtype", "layout") if name in self.defaults)

    def runs(self, words: Sequence[str]) -> list[Values]:
        """The values of each problem that these arguments ask for."""
        given = positionals.read(self.forms, words)
        layouts = [{"layout": x} for x in self.layouts if "StrideA" not in given]
        return [self.defaults | given | layout for layout in layouts or [{}]]

    def problem(self, values: Values, target: Target) -> Problem:
        problem = self.build(values, target)
        *arguments, out = (self._renamed(x) for x in (*problem.arguments, problem.out))
        nbytes = problem.nbytes - sum(x.nbytes for x in problem.tensors if x.name in self.uncounted)
        return replace(problem, arguments=tuple(arguments), out=out, nbytes=nbytes)

    def _renamed(self, x: Any) -> Any:
        return replace(x, name=self.names[x.name]) if getattr(x, "name", None) in self.names else x

    def but(self, **changes: Any) -> Self:
        """With other values of these fields and defaults."""
        own = {x.name: changes.pop(x.name) for x in fields(self) if x.name in changes}
        return replace(self, **own | {"own_defaults": own.get("own_defaults", self.own_defaults) | changes})


@dataclass(frozen=True)
class TileExample(Example):
    """A program of ck_tile, which takes `-name=value` and always times its kernel."""

    flags: Sequence[Assignment] = ()
    settle: Callable[[Values], Values] = dict  # refuses flags that conflict, and fills in what follows from others

    @property
    def forms(self) -> list[Form]:
        return [()]

    @property
    def defaults(self) -> Values:
        return self.own_defaults

    def runs(self, words: Sequence[str]) -> list[Values]:
        given = assignments.read(self.flags, words)
        launches = {"verify": given["v"], "time": 1, "iters": given["repeat"]}
        return [self.settle(self.defaults | given | launches)]


def named(*binaries: str, **changes: Any) -> Binaries:
    return dict.fromkeys(binaries, changes)


def typed(pattern: str, words: str, **changes: Any) -> Binaries:
    """A binary for each of these words for a type, which takes the place of {} and is that of all its tensors."""
    return {pattern.format(x): {"dtype": types(x), **changes} for x in words.split()}


def types(words: str, compute: str = "", d: str | None = None) -> Types:
    """Of all tensors, or of A, B and the result. `compute` is what both operands are rounded to, or what each is."""
    stored, computed = ([_SPELLINGS.get(x, x) for x in listed.split()] for listed in (words, compute))
    a, b, out = stored * (3 // len(stored))
    return Types(a, b, out, (computed[0], computed[-1]) if computed else None, _SPELLINGS.get(d, d) if d else None)
