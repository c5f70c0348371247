"""Profile the problems of an MIOpenDriver command line.

Give the words after MIOpenDriver, or a whole line of MIOpen's log in quotes:
  ck-mlir miopen convfp16 -n 16 -c 64 -H 56 -W 56 -k 64 -y 3 -x 3 -F 1
"""

from __future__ import annotations

import argparse
import functools
import re
from collections.abc import Sequence

from ck_mlir.cli.commands import sweeps
from ck_mlir.cli.parsing import flags, options
from ck_mlir.cli.parsing.options import UsageError
from ck_mlir.cli.programs.job import Job
from ck_mlir.cli.programs.miopen import DRIVERS, FAMILIES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s DRIVER [flags] [options]"
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options.add_run_options(parser)
    parser.epilog = "\n".join(
        [
            "drivers, with what may follow each name; --help after one lists its flags:",
            *(f"  {name}[{'|'.join(filter(None, x.types))}]: {x.summary}" for name, x in FAMILIES.items()),
            "",
            "conv's flags:",
            *(f"  {', '.join(x.spellings):26}{x.help}" for x in FAMILIES["conv"].flags),
        ]
    )


def jobs(arguments: argparse.Namespace) -> list[Job]:
    """It also adds the options that follow the driver's name to `arguments`."""
    name, words = _driver_and_flags(arguments.words)
    driver, types = DRIVERS[name]
    _parser(name).parse_args(words, namespace=arguments)
    return list(driver.jobs(flags.read(driver.flags, arguments) | {"dtype": types}))


def run(arguments: argparse.Namespace) -> int:
    return sweeps.run_all(jobs(arguments), arguments)


@functools.cache
def _parser(name: str) -> argparse.ArgumentParser:
    driver, _ = DRIVERS[name]
    parser = options.Parser(
        prog=f"ck-mlir miopen {name}", usage="%(prog)s [flags] [options]", description=driver.summary
    )
    flags.add_flags(parser, driver.flags)
    options.add_run_options(parser)
    return parser


def _driver_and_flags(words: Sequence[str]) -> tuple[str, list[str]]:
    """Drop what a log line has before the driver's word."""
    pasted = words[0].split() if words else []
    words = [*pasted, *words[1:]]
    start = next((i + 1 for i, word in enumerate(words) if re.search(r"MIOpenDriver(\.exe)?$", word)), 0)
    driver, *rest = words[start:] or [""]
    if driver not in DRIVERS:
        raise UsageError(
            f"the first word is {driver!r}; it must be one of {', '.join(FAMILIES)}, "
            "perhaps with a type, as in convfp16."
        )
    return driver, rest
