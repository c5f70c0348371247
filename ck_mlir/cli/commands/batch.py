"""Run a file of ckProfiler, example and MIOpenDriver command lines.

A line may start with the program's path, as in ./bin/ckProfiler gemm ..., or with a profiler operation.
A # starts a comment, and a backslash at the end of a line continues it.
The options here apply to each line that does not give its own. A refusal does not stop the lines after it.
"""

from __future__ import annotations

import argparse
import functools
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import PureWindowsPath
from types import ModuleType

from ck_mlir.cli.commands import example, miopen, profile
from ck_mlir.cli.parsing import options
from ck_mlir.cli.parsing.options import RAN, REFUSED, WRONG, UsageError
from ck_mlir.cli.programs import examples
from ck_mlir.cli.programs.operations import OPERATIONS

_PROGRAMS = {"ckProfiler": profile, "profile": profile, "example": example, "miopen": miopen}
_LONGEST_LINE, _ECHOED = 2**16, 1000  # characters
_COMMENT = re.compile(r"(^|\s)#.*")  # as in the shell, so that MIOpenDriver's flag -# is none


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="one command to a line; - is standard input")
    options.add_run_options(parser)


def run(arguments: argparse.Namespace) -> int:
    statuses = []
    for number, line in _lines(options.read_text(arguments.file)):
        if not arguments.json:
            print(f"== line {number}: {line[:_ECHOED]}{' ...' * (len(line) > _ECHOED)}")
        command = functools.partial(_run_line, line, number, arguments)
        statuses.append(options.exit_status(command, where=f"ck-mlir: line {number}"))
    if not statuses:
        raise UsageError(f"{arguments.file} has no commands, only comments or empty lines.")
    ran, wrong, refused = map(statuses.count, (RAN, WRONG, REFUSED))
    print(f"== {ran} ran, {wrong} wrong, {refused} refused", file=sys.stderr if arguments.json else sys.stdout)
    return WRONG if wrong else max(statuses)


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Each command, and the number of the line on which it starts."""
    parts: list[str] = []
    for number, line in enumerate([*text.splitlines(), ""], 1):
        parts.append(_COMMENT.sub("", line).strip())
        if not parts[-1].endswith("\\"):
            if command := " ".join(word for part in parts for word in part.removesuffix("\\").split()):
                yield number - len(parts) + 1, command
            parts = []


def _run_line(line: str, number: int, shared: argparse.Namespace) -> int:
    if len(line) > _LONGEST_LINE:
        raise UsageError(f"the line has {len(line)} characters; the limit is {_LONGEST_LINE}. Put one command on each.")
    try:
        command, words = _command(shlex.split(line.replace("\\", "/")))  # for Windows' paths
    except ValueError:
        raise UsageError("a quotation is not closed.") from None
    parser = options.Parser(prog=f"ck-mlir {command.__name__.rpartition('.')[2]}")
    command.add_arguments(parser)
    arguments = parser.parse_args(words)
    inherited = vars(shared) | {"dump": shared.dump and shared.dump / f"line-{number}"}
    for name in options.RUN_OPTIONS:
        setattr(arguments, name, getattr(arguments, name) or inherited[name])
    return command.run(arguments)


def _command(words: Sequence[str]) -> tuple[ModuleType, Sequence[str]]:
    if PureWindowsPath(words[0]).stem == "ck-mlir" and words[1:]:
        words = words[1:]
    program = PureWindowsPath(words[0]).stem
    if program in _PROGRAMS:
        return _PROGRAMS[program], words[1:]
    if program in OPERATIONS:
        return profile, words
    if program in examples.NAMES:
        return example, [program, *words[1:]]
    if program in miopen.DRIVERS or any("MIOpenDriver" in word for word in words):
        return miopen, words
    raise UsageError(
        f"{words[0]!r} is not ckProfiler, one of its operations, an example or MIOpenDriver. "
        "Start a comment with #; the file is not run by a shell."
    )
