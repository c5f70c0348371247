"""Run the commands in a log, a list or a script.

They are those of ckProfiler, CK's examples, MIOpenDriver, hipblaslt-bench and rocblas-bench. Other lines are skipped.
A problem that is repeated runs once, and is counted. A refusal does not stop the lines after it.
The options here apply to each line that does not give its own.
"""

from __future__ import annotations

import argparse
import difflib
import functools
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ck_mlir.cli.commands import blas, example, miopen, profile, sweeps
from ck_mlir.cli.parsing import options, scripts
from ck_mlir.cli.parsing.options import RAN, REFUSED, WRONG, UsageError
from ck_mlir.cli.programs import examples
from ck_mlir.cli.programs.miopen import DRIVERS
from ck_mlir.cli.programs.operations import OPERATIONS
from ck_mlir.cli.running import report
from ck_mlir.errors import Error

_COMMANDS: dict[str, Any] = {"profile": profile, "example": example, "miopen": miopen, **blas.BENCHMARKS}
# The command for each program, and for each word that may start a line in a program's place.
_BINARIES = {"ckProfiler": "profile", "MIOpenDriver": "miopen"} | {name: name for name in blas.BENCHMARKS}
_FIRST_WORDS = {
    word: command
    for command, words in (("miopen", DRIVERS), ("example", examples.NAMES), ("profile", OPERATIONS))
    for word in words
}
_ARGUMENT = re.compile(r"-{1,2}\S+|\d[\d.,e]*")
_SHELL_TAIL = re.compile(r" (?:\|(?!\|)|[12&]?>).*|\s*;$| &$")  # a pipe, a redirection, or the command's end
_REMARKS = (["INFO:"], ["warning:"])  # which the BLAS programs print after their own names
_ECHOED, _LISTED = 1000, 5  # characters of a line, and numbers of skipped lines


@dataclass
class _Problem:
    line: scripts.Line  # the first that states it
    run: Callable[[], int]
    count: int = 0


@dataclass
class _Contents:
    problems: dict[str, _Problem] = field(default_factory=dict)
    skipped: set[int] = field(default_factory=set)


def add_arguments(parser: options.Parser) -> None:
    parser.add_argument("file", metavar="FILE", help="one command to a line; - is standard input")
    parser.add_argument("given", nargs="*", metavar="ARGUMENT", help="a script's $1, $2 and so on, or NAME=VALUE")
    parser.gathering, parser.after_unknown = "given", ". Put a script's own flags last, after --"
    options.add_run_options(parser)


def run(arguments: argparse.Namespace) -> int:
    contents, statuses = _read(arguments), []
    if not contents.problems:
        raise UsageError(f"{arguments.file} has no commands of {', '.join(_BINARIES)} or CK's examples.")
    for problem in contents.problems.values():
        number, text = problem.line.number, problem.line.text
        if not arguments.json:
            times = f", {problem.count} times" * (problem.count != 1)
            print(f"== line {number}{times}: {text[:_ECHOED]}{' ...' * (len(text) > _ECHOED)}")
        with report.also_recording(line=number, count=problem.count):
            statuses.append(options.exit_status(problem.run, where=f"ck-mlir: line {number}"))
    print(*_summary(contents, statuses), sep="\n", file=sys.stderr if arguments.json else sys.stdout)
    return WRONG if WRONG in statuses else max(statuses)


def _summary(contents: _Contents, statuses: Sequence[int]) -> Iterator[str]:
    if skipped := sorted(contents.skipped):
        listed = ", ".join(map(str, skipped[:_LISTED])) + ", ..." * (len(skipped) > _LISTED)
        yield f"== skipped {len(skipped)} line{'s' * (len(skipped) > 1)} with no command: {listed}"
    if (total := sum(x.count for x in contents.problems.values())) != len(statuses):
        yield f"== {total} problems, of which {len(statuses)} differ"
    ran, wrong, refused = map(statuses.count, (RAN, WRONG, REFUSED))
    yield f"== {ran} ran, {wrong} wrong, {refused} refused"


def _read(shared: argparse.Namespace) -> _Contents:
    contents = _Contents()
    keys: dict[tuple[str, ...], list[str]] = {}  # a log repeats a few commands very often
    for line in scripts.read(options.read_text(shared.file), shared.given):
        if not (words := _command_in(line)):
            contents.skipped.add(line.number)
            continue
        if words not in keys:
            stated = _problems(words, line, shared)
            keys[words] = list(stated)
            for key, action in stated.items():
                contents.problems.setdefault(key, _Problem(line, action))
        for key in keys[words]:
            contents.problems[key].count += line.count
    return contents


def _program(word: str) -> str:
    """Without its folder, or the tag that a launcher such as mpirun joins to it."""
    return re.split(r"[/\\:\]]", word.strip("\"'`"))[-1].removesuffix(".exe")


def _command_in(line: scripts.Line) -> tuple[str, ...]:
    """From the program's name on, whatever a log, a prompt or a launcher puts before that. Empty if there is none."""
    words = line.text.split()
    if not words or words[0] == "echo":
        return ()
    arguments = [i for i, word in enumerate(words) if _ARGUMENT.fullmatch(word)]
    for i, word in enumerate(words):
        name, has_arguments = _program(word), i < max(arguments[-1:], default=0)
        is_example = name in examples.NAMES and ("example_" in name or (i == 0 and name != word))
        is_run = i == 0 or has_arguments or (is_example and word.startswith("./"))  # and not merely mentioned
        if (is_example or name in (*_BINARIES, "ck-mlir")) and is_run and words[i + 1 : i + 2] not in _REMARKS:
            rest, is_quoted = " ".join(words[i + 1 :]), word[0] in "\"'`" and word[-1] != word[0]
            return name, *(rest.partition(word[0])[0] if is_quoted else rest).split()
    return tuple(words) if _starts_as_a_command(words, line) else ()


def _starts_as_a_command(words: Sequence[str], line: scripts.Line) -> bool:
    """Without a program's name. One that is mistyped, or lacks a variable, must be refused and not skipped."""
    first, second = [*words, ""][:2]
    if first in _FIRST_WORDS or first in _COMMANDS:  # these are English too, so the next word decides
        return not second[:1].isalpha() or (first in _COMMANDS and second in _FIRST_WORDS)
    if line.unknown and first.lstrip('"').startswith("$"):
        return bool(second)
    has_arguments = len(words) > 3 and all(map(_ARGUMENT.fullmatch, words[-3:]))
    return has_arguments and bool(difflib.get_close_matches(_program(first), [*_BINARIES, *_FIRST_WORDS], 1, 0.8))


def _problems(words: Sequence[str], line: scripts.Line, shared: argparse.Namespace) -> dict[str, Callable[[], int]]:
    """What runs each problem of a command, by a key that equal problems share."""
    try:
        program, arguments = _parsed(words, line)
        command = _COMMANDS[program]
        jobs = command.jobs(arguments) if hasattr(command, "jobs") else None
    except (Error, SystemExit) as error:
        return {" ".join(words): functools.partial(_stop, error)}
    for name in options.RUN_OPTIONS:
        setattr(arguments, name, getattr(arguments, name) or (getattr(shared, name) if name != "dump" else None))
    settings, key = repr([getattr(arguments, name) for name in options.RUN_OPTIONS]), repr(arguments)
    place = line.number, *line.turns
    arguments.dump = arguments.dump or (shared.dump and shared.dump / "-".join(map(str, ["line", *place])))
    if jobs is None:
        return {f"{program} {key}": functools.partial(command.run, arguments)}
    return {
        f"{job.name} {job.values} {settings}": functools.partial(sweeps.run, job, arguments, len(jobs) == 1)
        for job in jobs
    }


def _stop(error: BaseException) -> int:
    raise error


def _parsed(words: Sequence[str], line: scripts.Line) -> tuple[str, argparse.Namespace]:
    if len(line.text) > scripts.LONGEST_LINE:
        raise UsageError(
            f"the line has {len(line.text)} characters; the limit is {scripts.LONGEST_LINE}. Put one command on each."
        )
    text = _SHELL_TAIL.sub("", " ".join(words))
    if line.unknown and re.search(r"\$[\w{]", text):
        raise UsageError(line.unknown)
    try:
        first, *rest = shlex.split(text.replace("\\", "/"))  # for Windows' paths
    except ValueError:
        raise UsageError("a quotation is not closed.") from None
    if first == "ck-mlir" and rest:
        first, *rest = rest
    if (command := _BINARIES.get(first, first)) in _COMMANDS:
        return command, _parser(command).parse_args(rest)
    if first in _FIRST_WORDS:
        return _FIRST_WORDS[first], _parser(_FIRST_WORDS[first]).parse_args([first, *rest])
    close = difflib.get_close_matches(_program(first), [*_BINARIES, *_FIRST_WORDS], 1)
    raise UsageError(
        f"{first!r} is not ckProfiler, one of its operations, an example or a benchmark that runs here. "
        + (f"Is it {close[0]}?" if close else "Start a comment with #.")
    )


@functools.cache
def _parser(command: str) -> argparse.ArgumentParser:
    parser = options.Parser(prog=f"ck-mlir {command}")
    _COMMANDS[command].add_arguments(parser)
    return parser
