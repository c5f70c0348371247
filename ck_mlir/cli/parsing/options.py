"""What the commands share: the parser, options, input files and exit statuses."""

from __future__ import annotations

import argparse
import contextlib
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from ck_mlir.arguments import as_path
from ck_mlir.errors import Error, VerificationError
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.targets import TARGETS, as_target

RAN, WRONG, REFUSED = 0, 1, 2
RUN_OPTIONS = ("device", "target", "schedule", "json", "dump", "compile_only")
# Far above real use. argparse's time grows with the square of the number of words.
MOST_WORDS, LONGEST_WORD, LARGEST_FILE = 1000, 2**20, 2**24
_LONGEST_MESSAGE = 2000
_NEGATIVE = re.compile(r"-\.?\d")


class UsageError(Error):
    """A command line, or a file that it names, cannot be read."""


class Parser(argparse.ArgumentParser):
    """Raises instead of exiting, and takes -1e-3 and -1,-1 for values, as it does -1."""

    gathering = ""  # the positional argument whose words may also stand between the options, and after --
    after_unknown = ""  # a remedy for an option that it does not know

    def __init__(self, **settings: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False, **settings)
        self._negative_number_matcher = _NEGATIVE

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if len(args) > MOST_WORDS:
            raise UsageError(f"the command has {len(args)} words; the limit is {MOST_WORDS}. See {self.prog} --help.")
        if (longest := max(map(len, args), default=0)) > LONGEST_WORD:
            raise UsageError(f"a word has {longest} characters; the limit is {LONGEST_WORD}. See {self.prog} --help.")
        end = args.index("--") if self.gathering and "--" in args else len(args)
        arguments, rest = super().parse_known_args(args[:end], namespace)
        options = [word for word in rest if word.startswith("-") and not _NEGATIVE.match(word)]
        if unknown := options if self.gathering else rest:
            self.error(f"unrecognized arguments: {' '.join(unknown)}{self.after_unknown}")  # names this command's help
        if self.gathering:
            setattr(arguments, self.gathering, [*getattr(arguments, self.gathering), *rest, *args[end + 1 :]])
        return arguments, []

    def error(self, message: str) -> NoReturn:
        message = re.sub(r" \(choose from .{120,}", "", message)  # the help lists them better
        raise UsageError(f"{message}. See {self.prog} --help.")


def exit_status(command: Callable[[], int], where: str = "ck-mlir") -> int:
    """Run `command`, and turn what stops it into a line or two on stderr."""
    try:
        return command()
    except SystemExit as stop:  # from --help
        return int(stop.code or RAN)
    except MemoryError:
        return _complain(Error("there is not enough memory. Use a smaller problem, or --compile-only."), where)
    except Error as error:
        return _complain(error, where)


def _complain(error: Error, where: str) -> int:
    sys.stdout.flush()
    message, half = str(error).replace("\n  ", " "), _LONGEST_MESSAGE // 2
    if isinstance(error, UsageError) and len(message) > _LONGEST_MESSAGE:  # it quotes a very long word
        message = f"{message[:half]} ... {message[-half:]}"
    print(f"{where}: {message}", file=sys.stderr)
    return WRONG if isinstance(error, VerificationError) else REFUSED


def add_target(parser: argparse.ArgumentParser, **settings: Any) -> None:
    """`arguments.target` is a `Target`. `settings` may make it required, or give a default."""
    known = ", ".join(TARGETS)
    parser.add_argument("--target", type=as_target, help=f"{known}, or a product such as mi300x", **settings)


def add_schedule(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--schedule", type=Schedule.parse, help="as printed, or any part of that, such as block=128x128x32,split_k=4"
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one line of JSON in place of the text")


def add_dump(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dump", type=Path, metavar="DIR", help="write every stage, from linalg to binary, to DIR")


def add_run_options(parser: argparse.ArgumentParser) -> None:
    """The options of the commands that compile a problem and run it."""
    parser.add_argument(
        "--device",
        help="hip, cuda, cpu or emulator:CHIP; auto, the default, is one that runs --target, or a GPU, or the CPU",
    )
    add_target(parser)
    add_schedule(parser)
    add_json(parser)
    add_dump(parser)
    parser.add_argument("--compile-only", action="store_true", help="run nothing; with --target, needs no device")


def read_text(name: str) -> str:
    """The text of a file, or of standard input for "-", without a byte-order mark."""
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if name == "-" else as_path(name, "FILE").open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
        if len(content) > LARGEST_FILE:
            raise UsageError(f"{name} is longer than the limit of {LARGEST_FILE} bytes. Split it.")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise UsageError(f"{name} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
