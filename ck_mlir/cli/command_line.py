"""From a command line to its command, and from how that ends to an exit status."""

from __future__ import annotations

import argparse
import functools
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from ck_mlir.cli.commands import batch, blas, check, devices, example, miopen, opt, profile
from ck_mlir.cli.parsing.options import Parser, exit_status

# Each has a docstring for its help, `add_arguments` and `run`.
COMMANDS: dict[str, Any] = {
    "example": example,
    "profile": profile,
    "miopen": miopen,
    **blas.BENCHMARKS,
    "batch": batch,
    "check": check,
    "opt": opt,
    "devices": devices,
}
_ALIASES = {"miopen": ["MIOpenDriver"], "profile": ["ckProfiler"]}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line. The result is 0 if it ran, 1 for wrong numbers and 2 for a refusal."""
    try:
        with warnings.catch_warnings(action="default", category=UserWarning):
            warnings.showwarning = lambda message, *_: print(f"ck-mlir: warning: {message}", file=sys.stderr)
            status = exit_status(lambda: _run(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains as it exits
        return 128 + signal.SIGPIPE
    return status


def _run(words: Sequence[str]) -> int:
    arguments = _parser().parse_args(words or ["--help"])
    return arguments.run(arguments)


@functools.cache
def _parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="ck-mlir",
        description="Composable Kernel's operators on MLIR and IREE.",
        epilog="Exit status: 0 ran and, if asked, verified; 1 wrong numbers; 2 refused.",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        manual = module.__doc__ or ""
        command = commands.add_parser(
            name, aliases=_ALIASES.get(name, ()), help=manual.partition("\n")[0], description=manual
        )
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return parser
