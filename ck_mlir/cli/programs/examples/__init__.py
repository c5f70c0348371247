"""CK's example programs, a row each."""

from ck_mlir.cli.programs.examples.table import EXAMPLES, NAMES

__all__ = ["EXAMPLES", "NAMES"]
