"""The instruction set, a family to a module. Importing a module registers its family."""

from ck_mlir.emulator.isa import (  # noqa: F401
    compare,
    control,
    convert,
    cross_lane,
    ds,
    floating,
    integer,
    mfma,
    packed,
    scalar,
    vmem,
)
from ck_mlir.emulator.isa.registry import Outcome, Step, Stop, decode

__all__ = ["Outcome", "Step", "Stop", "decode"]
