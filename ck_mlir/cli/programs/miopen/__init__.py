"""MIOpenDriver's drivers: each one's flags and defaults, and the problems that they state."""

from ck_mlir.cli.programs.miopen.drivers import DRIVERS, FAMILIES

__all__ = ["DRIVERS", "FAMILIES"]
