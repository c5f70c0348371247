"""The commands hipblaslt-bench and rocblas-bench, which differ only in their flags."""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Callable, Sequence

from ck_mlir.cli.commands import sweeps
from ck_mlir.cli.parsing import flags, options
from ck_mlir.cli.parsing.positionals import Values
from ck_mlir.cli.programs import hipblaslt, rocblas
from ck_mlir.cli.programs.job import Job


class _Command:
    """It has what the module of any other command has."""

    def __init__(self, name: str, example: str, own: Sequence[flags.Flag], jobs: Callable[[Values], list[Job]]) -> None:
        self.__doc__ = f"Profile the GEMM of a {name} command line.\n\n  ck-mlir {name} {example}"
        self._flags, self._jobs = own, jobs

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.usage = "%(prog)s [flags] [options]"
        flags.add_flags(parser, self._flags)
        options.add_run_options(parser)

    def jobs(self, arguments: argparse.Namespace) -> list[Job]:
        # These programs have a --device too, which numbers the GPUs of the machine that wrote the line.
        if (arguments.device or "").isdecimal():
            warnings.warn("--device with a number has no effect. To choose a GPU, write --device hip:0.", stacklevel=1)
            arguments.device = None
        return self._jobs(flags.read(self._flags, arguments))

    def run(self, arguments: argparse.Namespace) -> int:
        return sweeps.run_all(self.jobs(arguments), arguments)


BENCHMARKS = {
    name: _Command(name, f"-m 4096 -n 4096 -k 4096 {example}", program.FLAGS, program.jobs)
    for name, example, program in (
        ("hipblaslt-bench", "--transA T -r bf16_r --bias_vector --activation_type gelu", hipblaslt),
        ("rocblas-bench", "-f gemm_ex --transposeA T -r f16_r --compute_type f32_r", rocblas),
    )
}
