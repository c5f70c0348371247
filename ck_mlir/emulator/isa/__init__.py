"""The instruction set, a family to a module. Importing a module registers its family."""

from ck_mlir.emulator.isa import (  # noqa: F401
    compare,
    control,
    convert,
    cross_lane,
    ds,
    dual,
    float_mode,
    floating,
    integer,
    mfma,
    packed,
    scalar,
    scalar_float,
    vmem,
    waiting,
    wmma,
)
from ck_mlir.emulator.isa.registry import Outcome, Step, Stop, decode

__all__ = ["Outcome", "Step", "Stop", "decode"]
