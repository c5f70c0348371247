"""CK's init modes. The ranges are CK's; the random sequence is numpy's."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ck_mlir.cli.problems.problem import Draw, Input, NamedTensor, Problem


@dataclass(frozen=True)
class Fill:
    """Uniform from `low` to `high`, both included. Integers give integers."""

    low: float
    high: float

    def draw(self, count: int, random: np.random.Generator) -> np.ndarray:
        if isinstance(self.low, int):
            return random.integers(self.low, int(self.high), count, np.int8, endpoint=True)
        return self.low + (self.high - self.low) * random.random(count, np.float32)

    def __str__(self) -> str:
        if self.low == self.high:
            return f"all {self.low}"
        return f"{'integers' if isinstance(self.low, int) else 'decimals'} {self.low:g}..{self.high:g}"


ZEROS, ONES, INTEGERS = Fill(0, 0), Fill(1, 1), Fill(-5, 4)
POSITIVE, CENTRED = Fill(0.0, 1.0), Fill(-0.5, 0.5)


@dataclass(frozen=True)
class Mode:
    a: Fill
    b: Fill
    d: Fill = POSITIVE  # the epilogue's tensors, and an output that is added to
    between: tuple[Fill, ...] = ()  # any operands after B and before those

    def __str__(self) -> str:
        return str(self.a) if self.a == self.b else f"A {self.a} and B {self.b}"


def _all(fill: Fill) -> Mode:
    return Mode(fill, fill, fill)


UNSET = _all(ZEROS)
Modes = Mapping[int, Mode]  # the highest also stands for all above it

USUAL: Modes = {0: UNSET, 1: _all(INTEGERS), 2: Mode(POSITIVE, CENTRED)}
CENTRED_D: Modes = {**USUAL, 2: Mode(POSITIVE, CENTRED, CENTRED)}
SMALL_INTEGERS: Modes = {**USUAL, 1: _all(Fill(-1, 1))}
GEMM_PROFILER: Modes = {0: _all(ONES), 1: _all(Fill(-5, 5)), 2: _all(Fill(-1.0, 1.0))}
GEMM_EXAMPLE: Modes = {
    **GEMM_PROFILER,
    3: Mode(ONES, Fill(-5, 5)),
    4: Mode(Fill(-5, 5), ONES),
    5: _all(Fill(-2, 2)),
    6: _all(Fill(-0.1, 0.1)),
}
STREAM_K_EXAMPLE: Modes = {
    0: _all(ONES),
    1: _all(Fill(-2, 1)),
    2: Mode(ONES, Fill(-2, 1)),
    3: Mode(Fill(-2, 1), ONES),
    4: USUAL[2],
}
ADD_MULTIPLY: Modes = {**USUAL, 1: Mode(INTEGERS, INTEGERS, Fill(-1, 0), between=(INTEGERS,))}
MULTIPLY_ADD: Modes = {**ADD_MULTIPLY, 2: Mode(Fill(0.0, 0.2), Fill(-0.1, 0.1))}
MULTIPLY_MULTIPLY: Modes = {**USUAL, 1: Mode(Fill(-1, 1), Fill(-1, 1), Fill(-1, 0), between=(INTEGERS,))}
AB_SCALE: Modes = {0: UNSET, 1: _all(Fill(-2, 1)), 2: _all(CENTRED)}
STREAM_K: Modes = {**USUAL, 1: Mode(INTEGERS, Fill(-3, 2))}
GEMM_NORM: Modes = {0: UNSET, 1: _all(Fill(-1.0, 1.0))}
GEMM_GEMM: Modes = {0: UNSET, 1: _all(Fill(-2, 2)), 2: Mode(POSITIVE, POSITIVE, CENTRED)}
RELU_CHAIN: Modes = {**GEMM_GEMM, 2: Mode(POSITIVE, CENTRED, between=(POSITIVE, CENTRED))}
GROUPED_GELU: Modes = {**USUAL, 1: _all(Fill(-5, 5))}
TILE_LOOP: Modes = {**CENTRED_D, 1: _all(Fill(-5, 5)), 3: _all(ONES)}
SCALED_CONV: Modes = {0: UNSET, 1: Mode(INTEGERS, Fill(-1, 0)), 2: Mode(Fill(-5.0, 5.0), Fill(-1.0, 1.0))}
REARRANGE: Modes = {**USUAL, 2: _all(POSITIVE)}
BACKWARD_DATA: Modes = {**USUAL, 0: _all(ONES), 3: _all(ONES)}
ATTENTION: Modes = {0: UNSET, 1: _all(Fill(-2, 1)), 2: Mode(POSITIVE, POSITIVE, Fill(-1, 0), between=(CENTRED,))}
TRANSPOSE: Modes = {0: UNSET, 1: _all(Fill(-1, 1)), 2: _all(POSITIVE)}
INT8_CONV: Modes = {0: UNSET, 1: _all(Fill(-1, 0)), 2: _all(INTEGERS)}
REDUCE: Modes = {0: UNSET, 1: _all(ONES), 2: _all(INTEGERS), 3: _all(Fill(-5.0, 5.0))}
SOFTMAX: Modes = {**USUAL, 1: _all(Fill(-5, 5))}
POOL: Modes = {0: _all(ONES), 1: _all(INTEGERS), 2: _all(CENTRED)}
NORM: Modes = {**POOL, 2: Mode(POSITIVE, CENTRED, CENTRED)}
NORM_DATA: Modes = {**POOL, 2: Mode(POSITIVE, POSITIVE, CENTRED)}
NORM_GAMMA_BETA: Modes = {
    0: _all(ONES),
    1: Mode(INTEGERS, INTEGERS, Fill(0, 4), between=(INTEGERS,)),
    2: Mode(POSITIVE, POSITIVE, Fill(0.0, 0.5), between=(CENTRED,)),
}
BATCH: Modes = {0: UNSET, 1: Mode(ONES, ZEROS), 2: _all(INTEGERS), 3: _all(Fill(-1.0, 1.0))}  # of scale and bias
BATCH_BACKWARD: Modes = {0: UNSET, 1: _all(ONES), 2: Mode(Fill(-2, 1), INTEGERS), 3: Mode(Fill(-0.2, 0.2), CENTRED)}


def normal(mean: float, deviation: float) -> Draw:
    return lambda count, random: mean + deviation * random.standard_normal(count, np.float32)


def describe(modes: Modes) -> str:
    return "; ".join(f"{number}: {mode}" for number, mode in modes.items())


def make_arrays(problem: Problem, mode: Mode) -> tuple[list[Any], Any]:
    """The arguments and `out=` of a call, the same on every run."""
    random = np.random.default_rng(0)
    fills = itertools.chain((mode.a, mode.b, *mode.between), itertools.repeat(mode.d))
    arguments = [_array(x, _own_draw(problem, x) or next(fills), random) for x in problem.arguments]
    return arguments, _array(problem.out, mode.d, random)


def _own_draw(problem: Problem, argument: Input) -> Draw | None:
    return problem.drawn.get(argument.name) if isinstance(argument, NamedTensor) else None


def _array(argument: Input | tuple[NamedTensor, ...], fill: Fill | Draw, random: np.random.Generator) -> Any:
    if isinstance(argument, list | tuple):
        return type(argument)(_array(x, fill, random) for x in argument)
    if not isinstance(argument, NamedTensor):
        return argument
    layout, dtype = argument.type, argument.type.dtype
    if isinstance(fill, Fill):  # in an integer type decimals would all become 0, which any kernel multiplies correctly
        fill = (INTEGERS if isinstance(fill.low, float) and not dtype.is_float else fill).draw
    memory = fill(layout.span_at({}), random).astype(dtype.numpy)
    return np.ndarray(layout.shape_at({}), dtype.numpy, memory, 0, [x * dtype.size for x in layout.strides_at({})])
