"""Every real function on large, small and special arguments, against the interpreter's few ulps around numpy."""

import numpy as np
import pytest

from programs import judge_text
from programs.scalars import FLOAT_OPS
from support import random

TYPES = {"f32": np.float32, "f64": np.float64}


def arguments(dtype):
    info = np.finfo(dtype)
    powers = np.ldexp(
        1 + np.abs(random(200, dtype=dtype)) % 1, np.linspace(info.minexp, info.maxexp - 1, 200).astype(int)
    )
    near_one = 1 + np.ldexp([[1], [-1]], -np.arange(1, info.nmant, 3)).ravel()
    edges = [0, 0.5, 1, 1.5, 2.5, 8388609, 2.0**52 - 0.5, 88.5, 89.2, 104, 127.5, 709.7, 710.3, 1023.5, np.inf, np.nan]
    turns = np.pi / 2 * np.array([1, 2, 3, 4, 29, 1e5, 1e9])
    sizes = np.concatenate(
        [powers, near_one, edges, turns, np.linspace(0, 12, 150), [info.max, info.tiny, info.tiny / 3]]
    ).astype(dtype)
    return np.concatenate([sizes, -sizes])


@pytest.mark.parametrize("element", TYPES)
@pytest.mark.parametrize("part", range(3))
def test_real_functions(cpu_or_gpu, element, part):
    ops, x = list(FLOAT_OPS)[part::3], arguments(TYPES[element])
    y = np.where(random(len(x)) > 0, x[np.argsort(random(len(x)))], np.rint(3 * random(len(x)))).astype(x.dtype)
    lines = [f"%r{i} = {op} {', '.join(['%x', '%y', '%x'][: FLOAT_OPS[op]])} : !t" for i, op in enumerate(ops)]
    names, types, whole = ", ".join(f"%r{i}" for i in range(len(ops))), ", ".join(["!t"] * len(ops)), len(ops) * len(x)
    text = f"""!t = tensor<{len(x)}x{element}>
        !all = tensor<{whole}x{element}>
        func.func @f(%x: !t, %y: !t) -> !all {{ {" ".join(lines)}
          %all = tensor.concat dim(0) {names} : ({types}) -> !all
          return %all : !all }}"""
    verdict = judge_text(text, cpu_or_gpu, x, y, pipeline="iree")
    assert verdict.outcome == "right", f"{verdict.detail}; each of {ops} has {len(x)} elements"
    assert verdict.sharp > 0.95 * whole
