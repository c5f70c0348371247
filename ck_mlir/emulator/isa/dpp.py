"""DPP: the encoding in which an instruction takes its first source from another lane."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ck_mlir.emulator.faults import Unsupported
from ck_mlir.emulator.isa.operands import Reader
from ck_mlir.emulator.syntax import Statement
from ck_mlir.emulator.waves import LANES, Waves

_LANE = np.arange(LANES)
_ROW, _COLUMN = _LANE & ~15, _LANE & 15  # A row is 16 lanes.
_NONE = -1


def _within_row(column: np.ndarray) -> np.ndarray:
    return np.where((column >= 0) & (column < 16), _ROW + column, _NONE)


# For each control, the lane that each lane reads, given the control's argument.
_CONTROLS: dict[str, Callable[[str], np.ndarray]] = {
    "quad_perm": lambda order: (_LANE & ~3) + np.array(order[1:-1].split(","), int)[_LANE & 3],
    "row_shl": lambda n: _within_row(_COLUMN + int(n)),
    "row_shr": lambda n: _within_row(_COLUMN - int(n)),
    "row_ror": lambda n: _ROW + (_COLUMN - int(n)) % 16,
    "wave_shl": lambda _: np.where(_LANE + 1 < LANES, _LANE + 1, _NONE),
    "wave_shr": lambda _: _LANE - 1,
    "wave_rol": lambda _: (_LANE + 1) % LANES,
    "wave_ror": lambda _: (_LANE - 1) % LANES,
    "row_mirror": lambda _: _LANE ^ 15,
    "row_half_mirror": lambda _: _LANE ^ 7,
    "row_bcast": lambda last: (_LANE & ~int(last)) - 1,
    "row_newbcast": lambda column: _ROW + int(column),
}


@dataclass(frozen=True)
class Dpp:
    source: np.ndarray  # The lane that each lane reads.
    enabled: np.ndarray  # By `row_mask` and `bank_mask`.
    zero_fills: bool  # Whether a lane with no source reads zero, rather than sitting out.

    def permuted(self, read: Reader) -> Reader:
        return lambda waves: np.where(self._has_source(waves), read(waves)[:, self.source], 0)

    def written(self, waves: Waves) -> np.ndarray:
        lanes = waves.lanes & self.enabled
        return lanes if self.zero_fills else lanes & self._has_source(waves)

    def _has_source(self, waves: Waves) -> np.ndarray:
        return (self.source != _NONE) & waves.lanes[:, self.source]


def take_dpp(statement: Statement) -> Dpp | None:
    """Consume a statement's DPP modifiers, if it has any."""
    if "row_mask" not in statement.modifiers:
        return None
    rows, banks = statement.integer("row_mask"), statement.integer("bank_mask")
    enabled = (rows >> _LANE // 16) & (banks >> _COLUMN // 4) & 1 == 1
    for name, source in _CONTROLS.items():
        if (argument := statement.take(name)) is not None:
            return Dpp(source(argument), enabled, statement.flag("bound_ctrl"))
    raise Unsupported("DPP control")
