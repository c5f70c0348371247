"""One arith or math op, on any number of elements: conversions, comparisons, and the flags that ops carry."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from ck_mlir.interpreter import bounds, floats, integers
from ck_mlir.interpreter.bounds import Bounds
from ck_mlir.interpreter.elements import F32, Array, Element, Float, Integer, Leeway, unknown
from ck_mlir.interpreter.program import IS_WEIGHT, Instruction

# For each predicate in MLIR's order, the outcomes that make it true. "?" is unordered.
_CMPF = ("", "=", ">", ">=", "<", "<=", "<>", "<=>", "?=", "?>", "?>=", "?<", "?<=", "?<>", "?", "?<=>")
_CMPI = ("=", "<>", "<", "<=", ">", ">=", "u<", "u<=", "u>", "u>=")
_ROUNDING_MODES = (np.rint, np.floor, np.ceil, np.trunc, floats.round_half_away)
_LOW_HALVES = {
    "arith.mulsi_extended": "muli",
    "arith.mului_extended": "muli",
    "arith.addui_extended": "addi",
    "arith.subui_extended": "subi",
}
_CLASSES: dict[str, Callable[[Array, Float], Array]] = {
    "math.isnan": lambda x, _: np.isnan(x),
    "math.isinf": lambda x, _: np.isinf(x),
    "math.isfinite": lambda x, _: np.isfinite(x),
    "math.isnormal": lambda x, kind: np.isfinite(x) & (np.abs(x) >= kind.least_normal),
}


def evaluate(op: Instruction, operands: Sequence[Bounds], leeway: Leeway) -> list[Bounds]:
    if op.name == "arith.constant":
        return [Bounds.of(op.attributes["value"], op.results[0].element)]
    if op.name == "arith.select":  # it may become a minimum or a maximum, which flushes
        chosen, kind = bounds.select(*operands), op.results[0].element
        return [floats.flushed(chosen, kind) if isinstance(kind, Float) and kind.name in leeway.flushed else chosen]
    results = _results(op, operands, leeway)
    poison = functools.reduce(np.logical_or, (x.undefined for x in operands))
    return [x.undefined_where(poison | _breaks_promise(op, operands, x)) for x in results]


def _results(op: Instruction, operands: Sequence[Bounds], leeway: Leeway) -> list[Bounds]:
    name, source, kind = op.name, op.operands[0].element, op.results[0].element
    approximate = op.flagged("fastmath", "afn", "arcp", "fast")

    def on_floats(name: str, *operands: Bounds) -> Bounds:
        result = floats.apply(name, operands, kind, leeway, approximate)
        return floats.any_zero(result) if op.flagged("fastmath", "nsz", "fast") else result

    if op.attributes.get("roundingmode") and name != "arith.truncf":
        raise unknown(f"a rounding mode on {name}")
    if name in floats.RULES:
        return [on_floats(name, *operands)]
    if name in _LOW_HALVES:
        low, high = (integers.apply(x, operands, source) for x in (f"arith.{_LOW_HALVES[name]}", name))
        return [low, integers.wrapped(high, op.results[1].element)]
    if name in integers.FUNCTIONS:
        return [integers.apply(name, operands, kind)]
    if name == "math.fma":
        return [on_floats("arith.addf", on_floats("arith.mulf", *operands[:2]), operands[2])]
    if name == "math.clampf":
        return [on_floats("arith.maximumf", on_floats("arith.minimumf", operands[0], operands[2]), operands[1])]
    if name == "math.sincos":
        return [on_floats("math.sin", *operands), on_floats("math.cos", *operands)]
    if name == "arith.flush_denormals":
        ends = [np.where(np.abs(end) < kind.least_normal, end * 0, end) for end in operands[0].ends]
        return [Bounds(ends[0], ends[-1], operands[0].nan)]
    if name == "math.fpowi":
        return [floats.whole_power(operands[0], operands[1], kind, leeway)]
    if isinstance(source, Float) and source.name in leeway.flushed:
        operands = [floats.flushed(x, source) for x in operands]
    if name in ("arith.cmpf", "arith.cmpi"):
        outcomes = (_CMPF if name == "arith.cmpf" else _CMPI)[op.attributes["predicate"]]
        x, y = (integers.as_unsigned(z, source) for z in operands) if "u" in outcomes else operands
        return [_compare(outcomes, x, y, is_same=op.operands[0] is op.operands[1])]
    if name in _CLASSES:
        return [_classify(_CLASSES[name], operands[0], source)]
    is_weight = IS_WEIGHT in op.attributes
    result = floats.rounded_at_any_scale(operands[0], kind) if is_weight else _convert(op, operands[0], source, kind)
    return [floats.flushed(result, kind) if isinstance(kind, Float) and kind.name in leeway.flushed else result]


def _compare(outcomes: str, x: Bounds, y: Bounds, is_same: bool) -> Bounds:
    may_equal = (x.low <= y.high) & (y.low <= x.high)
    possible = {"<": x.low < y.high, ">": x.high > y.low, "=": may_equal, "?": x.nan | y.nan}
    if is_same:
        del possible["<"], possible[">"]
    never = np.zeros(np.broadcast_shapes(x.shape, y.shape), bool)

    def any_of(holds: bool) -> Array:
        return functools.reduce(np.logical_or, (may for o, may in possible.items() if (o in outcomes) == holds), never)

    return bounds.truth(any_of(True), any_of(False))


def _classify(test: Callable[[Array, Float], Array], x: Bounds, kind: Float) -> Bounds:
    points = [*x.ends, np.clip(0, x.low, x.high), np.clip(1, x.low, x.high), np.clip(-1, x.low, x.high)]
    answers = np.array(np.broadcast_arrays(*(test(at, kind) for at in (*points, np.where(x.nan, np.nan, x.low)))))
    return bounds.truth(answers.any(axis=0), ~answers.all(axis=0))


def _convert(op: Instruction, x: Bounds, source: Element, kind: Element) -> Bounds:
    name = op.name.removeprefix("arith.")
    if name == "bitcast":
        return bitcast(x, source, kind)
    if name in ("extui", "uitofp", "index_castui") and isinstance(source, Integer):
        x = integers.as_unsigned(x, source)
    if name in ("extsi", "extui", "trunci", "index_cast", "index_castui") and isinstance(kind, Integer):
        return integers.wrapped(x, kind)
    if name in ("fptosi", "fptoui") and isinstance(kind, Integer):
        return _to_integer(x, kind, signed=name == "fptosi")
    if name not in ("extf", "truncf", "convertf", "sitofp", "uitofp") or not isinstance(kind, Float):
        raise unknown(op.name)
    ends = [end.astype(np.float64) for end in x.ends]
    if isinstance(source, Integer) and kind.bits < 64 and np.any(huge := np.abs(ends[0]) + np.abs(ends[-1]) > 2**53):
        ends = [np.where(huge, np.nextafter(ends[i], limit), ends[i]) for i, limit in ((0, -np.inf), (-1, np.inf))]
    wide, mode = Bounds(ends[0], ends[-1], x.nan), _ROUNDING_MODES[op.attributes.get("roundingmode", 0)]
    result = floats.rounded(wide, kind, mode)
    if kind.bits < 32 and (isinstance(source, Integer) or (source.bits, kind.bits) == (64, 8)):
        return bounds.either(result, floats.rounded(floats.rounded(wide, F32), kind, mode))  # may go through f32
    return result


def _to_integer(x: Bounds, kind: Integer, signed: bool) -> Bounds:
    lowest, beyond = (float(kind.lowest), -float(kind.lowest)) if signed else (0.0, 2.0**kind.bits)
    fits = (np.trunc(x.low) >= lowest) & (x.high < beyond) & ~x.nan
    ends = [np.where(fits, np.trunc(end), 0).astype(np.int64 if signed else np.uint64) for end in x.ends]
    return integers.wrapped(Bounds(ends[0], ends[-1]), kind).undefined_where(~fits)


def bitcast(x: Bounds, source: Element, kind: Element) -> Bounds:
    if isinstance(source, Float):
        x = floats.rounded(x, source)
        bits = [np.asarray(end).astype(source.numpy).view(f"i{source.bits // 8}").astype(np.int64) for end in x.ends]
        is_unsure = x.nan | (np.signbit(x.low) != np.signbit(x.high))
        x = bounds.where(bounds.uniform(is_unsure), Bounds.anything(Integer(source.bits)), bounds.spanning(bits))
    if isinstance(kind, Float):
        ends = [np.asarray(end).astype(f"i{kind.bits // 8}").view(kind.numpy).astype(np.float64) for end in x.ends]
        result = bounds.spanning(ends)
        is_unsure = x.is_open & (result.nan | ((x.low < 0) != (x.high < 0)))
        return bounds.where(bounds.uniform(is_unsure), Bounds.anything(kind), result)
    return x


def _breaks_promise(op: Instruction, operands: Sequence[Bounds], result: Bounds) -> Array:
    """Where a flag's promise fails, which makes the result poison."""
    broken, kind, x, y = np.False_, op.results[0].element, operands[0], operands[-1]
    for z in (*operands, result):
        if op.flagged("fastmath", "nnan", "fast"):
            broken = broken | z.nan
        if op.flagged("fastmath", "ninf", "fast"):
            broken = broken | np.isinf(z.magnitude)
    for flag in ("nsw", "nuw"):
        if op.flagged("overflowFlags", flag) and op.name == "arith.trunci":
            lowest, largest = (kind.lowest, kind.largest) if flag == "nsw" else (0, 2**kind.bits - 1)
            broken = broken | (x.low < lowest) | (x.high > largest)
        elif op.flagged("overflowFlags", flag):
            broken = broken | integers.overflows(op.name, operands, kind, signed=flag == "nsw")
    if "nonNeg" in op.attributes:
        broken = broken | (x.low < 0)
    if "isExact" in op.attributes:
        back = integers.apply("arith.shli" if "sh" in op.name else "arith.muli", [result, y], kind)
        broken = broken | back.is_open | (back.low != x.low)
    return broken
