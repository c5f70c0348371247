"""Arguments for a program: small whole numbers, whose sums are exact, normal ones, and large and special ones."""

import ml_dtypes
import numpy as np

from ck_mlir.dtypes import as_dtype

FINITE = ("whole", "normal")
KINDS = (*FINITE, "special")
GAP = 0x55  # the bytes between the elements of a strided tensor


def numbers(random, kind, dtype, shape):
    if kind == "whole":
        return random.integers(-4, 5, shape).astype(dtype)
    if dtype.kind == "i":
        info = np.iinfo(dtype)
        ordinary = random.integers(*((-100, 100) if kind == "normal" else (info.min, info.max)), shape, dtype)
        special = np.array([0, 1, -1, 2, info.min, info.max, info.min + 1], dtype)
    else:
        info, ordinary = ml_dtypes.finfo(dtype), random.standard_normal(shape)
        if kind == "special":
            exponents = np.where(
                random.random(shape) < 0.7,
                random.integers(-12, 13, shape),
                random.integers(info.minexp, info.maxexp, shape),
            )
            ordinary = np.ldexp(ordinary / 4, exponents)
        sizes = [0, 0.5, 1, 1 + float(info.eps), 1 - float(info.epsneg), 2.5, np.pi, np.inf, np.nan]
        sizes += [float(x) for x in (info.max, info.smallest_normal, info.smallest_subnormal)]
        special = np.array([*sizes, *(-x for x in sizes)])
    rate = random.choice([0.01, 0.3]) * (kind == "special")
    with np.errstate(all="ignore"):
        return np.where(random.random(shape) < rate, random.choice(special, shape), ordinary).astype(dtype)


def draw(random, kind, argument):
    """The argument's value, and the memory that it lies in."""
    dtype = as_dtype(argument.element).numpy
    values = numbers(random, kind, dtype, argument.shape or ())
    if argument.shape is None:
        return values[()], None
    if not argument.strides:
        return (values := np.array(values)), values
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(argument.shape, argument.strides, strict=True))
    memory = np.full((span + 4) * dtype.itemsize, GAP, np.uint8)
    view = np.ndarray(argument.shape, dtype, memory, strides=[stride * dtype.itemsize for stride in argument.strides])
    view[...] = values
    return view, memory
