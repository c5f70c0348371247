"""The emulator's inner errors. Both reach the caller as an `EmulatorFault` that says where."""

import numpy as np


class Unsupported(Exception):
    """Decoding met an instruction, operand or modifier that is not modelled."""


class Fault(Exception):
    """A wave did something illegal. `wave` is its index in the batch."""

    def __init__(self, cause: str, wave: int) -> None:
        super().__init__(cause)
        self.wave = wave


def first_lane(guilty: np.ndarray) -> tuple[int, int]:
    """The wave and lane of the first true element of a [waves, lanes] mask."""
    wave, lane = np.argwhere(guilty)[0]
    return int(wave), int(lane)


def first_wave(waves: int) -> int:
    """The lowest member of a set of waves."""
    return (waves & -waves).bit_length() - 1
