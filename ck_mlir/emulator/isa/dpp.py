"""DPP: the encoding in which an instruction takes its first source from another lane."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ck_mlir.emulator.faults import Unsupported
from ck_mlir.emulator.isa.operands import Reader
from ck_mlir.emulator.syntax import Statement
from ck_mlir.emulator.waves import Waves

_LANES = 64  # Wave32 takes the first half of each pattern; the controls that span a wave are CDNA's.
_LANE = np.arange(_LANES)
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
    "wave_shl": lambda _: np.where(_LANE + 1 < _LANES, _LANE + 1, _NONE),
    "wave_shr": lambda _: _LANE - 1,
    "wave_rol": lambda _: (_LANE + 1) % _LANES,
    "wave_ror": lambda _: (_LANE - 1) % _LANES,
    "row_mirror": lambda _: _LANE ^ 15,
    "row_half_mirror": lambda _: _LANE ^ 7,
    "row_bcast": lambda last: (_LANE & ~int(last)) - 1,
    "row_newbcast": lambda column: _ROW + int(column),
    "row_share": lambda column: _ROW + int(column),
    "row_xmask": lambda mask: _LANE ^ int(mask),
    "dpp8": lambda order: (_LANE & ~7) + np.array(order[1:-1].split(","), int)[_LANE & 7],
}


@dataclass(frozen=True)
class Dpp:
    source: np.ndarray  # The lane that each lane reads.
    enabled: np.ndarray  # By `row_mask` and `bank_mask`.
    zero_fills: bool  # Whether a lane with no source reads zero, rather than sitting out.
    fetches_inactive: bool  # Whether a lane that EXEC disables can be a source.

    def permuted(self, read: Reader) -> Reader:
        return lambda waves: np.where(self._has_source(waves), read(waves)[:, self.source], 0)

    def written(self, waves: Waves) -> np.ndarray:
        lanes = waves.lanes & self.enabled
        return lanes if self.zero_fills else lanes & self._has_source(waves)

    def _has_source(self, waves: Waves) -> np.ndarray:
        return (self.source != _NONE) & (waves.lanes[:, self.source] | self.fetches_inactive)


def take_dpp(statement: Statement) -> Dpp | None:
    """Consume a statement's DPP modifiers, if it has any."""
    in_eights = "dpp8" in statement.modifiers
    if "row_mask" not in statement.modifiers and not in_eights:
        return None
    rows, banks, size = statement.integer("row_mask", 15), statement.integer("bank_mask", 15), statement.chip.wave_size
    enabled = (rows >> _LANE // 16) & (banks >> _COLUMN // 4) & 1 == 1
    for name, source in _CONTROLS.items():
        if (argument := statement.take(name)) is not None:
            zero_fills = statement.flag("bound_ctrl") or in_eights
            return Dpp(source(argument)[:size], enabled[:size], zero_fills, statement.flag("fi"))
    raise Unsupported("DPP control")
