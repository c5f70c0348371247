"""The MODE register's float fields. A kernel may flush f32 subnormals; every other field must be as IEEE says."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ck_mlir.emulator.faults import Unsupported
from ck_mlir.emulator.isa.numerics import Array, flush_subnormals
from ck_mlir.emulator.isa.operands import Reader
from ck_mlir.emulator.isa.registry import Run, instruction
from ck_mlir.emulator.syntax import Statement
from ck_mlir.emulator.waves import Waves

# Two bits each, from the lowest: rounding in f32, in f16 and f64, then subnormals in f32, in f16 and f64.
KEEPS_SUBNORMALS, FLUSHES_F32 = 0xF0, 0xC0
_F32_SUBNORMALS = KEEPS_SUBNORMALS ^ FLUSHES_F32
_FIELDS = {"round": (0, 4), "denorm": (4, 4)}  # the first bit, and how many
_BLIND_TO_THE_MODE = ("v_cndmask", "v_cmp_class", "v_cmpx_class", "v_div_fmas")


def _setter(first: int, count: int, value: int) -> Run:
    field = (1 << count) - 1 << first
    modes = {mode & ~field | value << first & field for mode in (KEEPS_SUBNORMALS, FLUSHES_F32)}
    if first + count > 8 or not modes <= {KEEPS_SUBNORMALS, FLUSHES_F32}:
        raise Unsupported("float mode")
    if not field & _F32_SUBNORMALS:
        return lambda waves: None

    def run(waves: Waves) -> None:
        waves.flushing = waves.flushing & ~waves.selected | waves.selected * (modes == {FLUSHES_F32})

    return run


@instruction("s_(round|denorm)_mode")
def _set_field(statement: Statement, field: str) -> Run:
    return _setter(*_FIELDS[field], int(statement.operands[0].value))


@instruction("s_setreg_imm32_b32")
def _set_register(statement: Statement) -> Run:
    name, *bits = (statement.take("hwreg") or "").split(", ")
    if name not in ("HW_REG_MODE", "HW_REG_WAVE_MODE") or not bits:
        raise Unsupported("hardware register")
    return _setter(int(bits[0]), int(bits[1]), int(statement.operands[0].value))


def evaluator(
    statement: Statement, function: Callable[..., Any], readers: Sequence[Reader], result: str
) -> Callable[[Waves], Any]:
    """Applies `function` to what `readers` give. Waves that flush do so to its f32 sources, and to an f32 `result`."""
    obeys = not statement.opcode.startswith(_BLIND_TO_THE_MODE)

    def evaluate(waves: Waves) -> Any:
        values = [read(waves) for read in readers]
        if not (waves.flushing and obeys):
            return function(*values)
        flushing = waves.to_mask(waves.flushing)

        def flushed(x: Array) -> Array:
            return np.where(flushing, flush_subnormals(x), x) if x.dtype == np.float32 else x

        exact = function(*map(flushed, values))
        return flushed(np.asarray(exact, np.float32)) if result == "f32" and not isinstance(exact, tuple) else exact

    return evaluate
