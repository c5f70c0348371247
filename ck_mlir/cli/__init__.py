"""`ck-mlir`: CK's example programs and profiler, and tools for looking at the compiler."""

from ck_mlir.cli.command_line import main

__all__ = ["main"]
