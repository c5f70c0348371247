"""What is known of each of ckProfiler's operations."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import ck_mlir as ck
from ck_mlir.cli.parsing import flags, positionals
from ck_mlir.cli.parsing.flags import Flag
from ck_mlir.cli.parsing.positionals import Field, Form, Values, code, integer
from ck_mlir.cli.problems import inits
from ck_mlir.cli.problems.problem import Builder, Types
from ck_mlir.cli.running import instances, perf_lines
from ck_mlir.cli.running.harness import TIME, VERIFY, init_field

_LOG = integer("log", "1 prints the tensors", most=1)
PLAIN_TYPES = ("f32", "f16", "bf16", "int8")
LAUNCHES = (integer("warmup", "launches before timing"), integer("iters", "launches to time", least=1))


def dtype_codes(types: Sequence[Types | str] | Mapping[int, Types | str]) -> Field:
    """They count from 0, unless they are given. A name stands for that type in all tensors."""
    numbered = types.items() if isinstance(types, Mapping) else enumerate(types)
    return code("dtype", {number: Types.all(x) if isinstance(x, str) else x for number, x in numbered})


def splitting(name: str, *sweep: int) -> Callable[[Values], list[ck.Schedule]]:
    """For the argument that cuts K into pieces, if it is there."""
    return lambda values: instances.split_k(values[name], sweep) if name in values else instances.whole_k(values)


@dataclass(frozen=True)
class Operation:
    summary: str
    build: Builder
    head: Form  # what comes before `verify init log time`
    tails: Sequence[Form]  # and what may come after
    best: perf_lines.Line
    modes: inits.Modes = field(default_factory=lambda: inits.USUAL)
    defaults: Values = field(default_factory=dict)
    partitions: Callable[[Values], list[ck.Schedule]] = instances.whole_k
    suffixes: perf_lines.Suffixes = field(default_factory=perf_lines.Suffixes)
    perf: perf_lines.Line = perf_lines.perf
    flags: Sequence[Flag] = ()  # where one of them is `verify`, only `init time` stand between the head and the tail
    bare: Values | None = None  # all its values, if it also runs with no arguments
    notes: Callable[[Values], list[str]] = lambda values: []  # lines to print after the tensors
    settled: Callable[[Values], Values] = lambda values: values  # what the words mean, where that is not what they say

    @property
    def forms(self) -> list[Form]:
        init, verifies_by_flag = init_field(self.modes), any(flag.field is VERIFY for flag in self.flags)
        middle = (init, TIME) if verifies_by_flag else (VERIFY, init, _LOG, TIME)
        return [(*self.head, *middle, *tail) for tail in self.tails]

    def read(self, arguments: argparse.Namespace) -> Values:
        if self.bare and not arguments.words and not flags.given(self.flags, arguments):
            return self.bare
        given = positionals.read(self.forms, arguments.words) | flags.read(self.flags, arguments)
        return self.settled(self.defaults | given)
