"""Running formulas on a chip or on the interpreter, and comparing them with float64."""

import ml_dtypes
import numpy as np

import ck_mlir as ck
from ck_mlir import dialects
from ck_mlir.interpreter import interpret
from ck_mlir.targets import TARGETS
from support import target_of

AMD = tuple(name for name, target in TARGETS.items() if target.is_amd)
INTERPRETER = "interpreter"


def any_chip(request, number):
    """The AMD chips in turn, Radeons too, or else the device that the tests were told to run on."""
    return request.config.getoption("--device") or f"emulator:{AMD[number % len(AMD)]}"


def operands_of(arguments, options):
    """What a kernel is passed. `options` must be in the order of the function's parameters."""
    by_position = [x for x in arguments if isinstance(x, np.ndarray | np.number | float) or type(x) is int]
    return by_position + [x for x in options.values() if isinstance(x, np.ndarray)]


def run(where, kind, *arguments, schedule=None, **options):
    """The results of `kind.like(...)`, as a tuple. The interpreter needs no compile, so it can take many cases."""
    op, operands = kind.like(*arguments, **options), operands_of(arguments, options)
    if where == INTERPRETER:
        return interpreted(op, *operands)
    sizes = {name: max(n, 1) for name, n in _sizes(op, operands).items() if isinstance(name, str)}
    kernel = ck.compile(op, target_of(where), schedule, sizes=None if schedule else sizes)
    assert kernel.schedule.pipeline == ("iree" if where == "cpu" else "tiled")
    results = kernel._run(operands, None, where, poison=True)
    return results if isinstance(results, tuple) else (results,)


def _sizes(op, operands):
    tensors = [
        (p.tensor.shape, x.shape) for p, x in zip(op._inputs, operands, strict=True) if isinstance(x, np.ndarray)
    ]
    return {name: n for names, shape in tensors for name, n in zip(names, shape, strict=True)}


def interpreted(op, *operands):
    """The middle of each element's bounds."""
    sizes = _sizes(op, operands)
    olds = [np.zeros(x.shape_at(sizes)) for x in op._outputs]
    results = []
    for x, kind in zip(interpret(dialects.build(op), [*operands, *olds]), op._outputs, strict=True):
        assert not np.any(x.undefined)
        middle = np.where(x.low == x.high, x.low, x.low / 2 + x.high / 2) if kind.dtype.is_float else x.low
        results.append(np.asarray(middle).astype(kind.dtype.numpy))
    return tuple(results)


def assert_all_match(results, expected, scale=None, slack=1):
    assert len(results) == len(expected)
    for result, value in zip(results, expected, strict=True):
        assert_matches(result, value, scale, slack)


def assert_matches(result, expected, scale=None, slack=1):
    """One rounding to the result's type, after a few in f32 on values of about `scale`. Integers are exact."""
    expected = np.asarray(expected)
    assert result.shape == expected.shape
    if result.dtype.kind in "iub":
        np.testing.assert_array_equal(result, expected)
        return
    info, expected = ml_dtypes.finfo(result.dtype), expected.astype(np.float64)
    if scale is None:
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    if result.itemsize == 1:
        expected = np.clip(expected, -float(info.max), float(info.max))
    computing = 16 * slack * scale * np.finfo(np.float64 if result.itemsize == 8 else np.float32).eps
    absolute = computing + float(info.smallest_subnormal)
    np.testing.assert_allclose(result.astype(np.float64), expected, rtol=0.51 * float(info.eps), atol=absolute)
