"""Functions to trace, written as people write numpy. numpy itself is their reference."""

import inspect
import warnings

import numpy as np

import ck_mlir as ck

# These take x of shape [4, 3, 8] and y of shape [3, 8].
ON_FLOATS = [
    lambda x, y: (+x - -y) * 2 / (1 + abs(y)),
    lambda x, y: np.sin(3 * x) * np.cos(40 * y) + np.tanh(x),
    lambda x, y: np.exp(x) + np.exp2(y) + np.expm1(x),
    lambda x, y: np.log(x * x) + np.log2(np.fabs(y)) + np.log10(abs(x)) + np.log1p(abs(y)),
    lambda x, y: ck.rsqrt(1 + x * x) + (1 + y * y) ** -0.5 + np.reciprocal(1 + np.square(x)),
    lambda x, y: x**2 + np.power(y, 3) + abs(x) ** 0.5 + abs(y) ** 1.7 + 2**x + x**2.0,
    lambda x, y: np.floor(4 * x) + np.ceil(y) + np.trunc(x) + y.round() + np.around(x),
    lambda x, y: np.copysign(x, y) + np.sign(y) + np.logaddexp(x, y) + np.fmax(x, y),
    lambda x, y: x.clip(-1, y) + np.clip(x, min=0) + np.clip(y, a_min=None, a_max=0.5),
    lambda x, y: np.where((x > 0) ^ (y <= 0), x, np.zeros_like(x)) + (x > y) + np.full_like(y, 2),
    lambda x, y: (x.view(np.uint32) & 0xFFFF0000).view(np.float32),
    lambda x, y: x.sum(),
    lambda x, y: np.sum(x * y, axis=(0, 2), keepdims=True) + x.prod(1, keepdims=True),
    lambda x, y: x.mean(-1) + np.var(x, axis=-1) + x.std(axis=2, ddof=1),
    lambda x, y: x.max(0) - np.amin(x, axis=0) + y.max(initial=9),
    lambda x, y: x.argmax(-1) + np.argmin(x * y, axis=2) + x.argmax(),
    lambda x, y: (x > 1).any(-1) | np.all(x > -1, axis=-1),
    lambda x, y: np.count_nonzero(x > y, axis=1) + (x > 0).sum(1),
    lambda x, y: np.linalg.norm(x, axis=-1) + np.linalg.norm(x, 1, -1) + np.linalg.norm(y),
    lambda x, y: ((x - x.mean(0)) ** 2).sum(-1).max(0) * y.sum(-1),
]
SHAPES = [
    lambda x, y: x,
    lambda x, y: x.T + y.mT[..., None] + x.transpose(2, 1, 0),
    lambda x, y: np.moveaxis(x, 0, -1) * np.swapaxes(x, 0, 1).transpose((0, 2, 1)),
    lambda x, y: x.reshape(6, -1) + np.reshape(x * 2, (2, 3, 16)).sum(0).repeat(2, 0),
    lambda x, y: (x.reshape(4, 3, 2, 4) / abs(x).reshape(4, 3, 2, 4).max(-1, keepdims=True)).reshape(x.shape),
    lambda x, y: x.T.ravel() + x.flatten() / x.size * len(x) * x.ndim,
    lambda x, y: np.expand_dims(y, (0, 2)) + x[:, :, None].squeeze(2)[:, :, np.newaxis],
    lambda x, y: x[1] + x[-1, :, 2:3] + y[0] + x[2, 1, 0],
    lambda x, y: x[..., :4] * x[..., 4:] + x[:, :, 1::2] + x[::-1, :, 7:0:-2],
    lambda x, y: np.concatenate([-x[..., 4:], x[..., :4]], axis=-1) * y,
    lambda x, y: np.stack([x[..., ::2], 2 * x[..., 1::2]], -1).reshape(x.shape),
    lambda x, y: np.hstack(np.split(y, [1, 5], axis=1)[::-1]) + np.roll(x, 3, -1) + np.flip(x, (0, 1)) + np.roll(y, -1),
    lambda x, y: np.pad(x * y, ((0, 0), (1, 0), (2, 3)), constant_values=-1),
    lambda x, y: np.tile(y, (2, 1, 2)) + np.repeat(x[:2], 2, axis=-1),
    lambda x, y: np.broadcast_to(y[:, :1], x.shape).sum(-1),
    lambda x, y: np.where(np.arange(8) > x.argmax(-1, keepdims=True), x, np.ones((3, 1), np.float32)),
    lambda x, y: sum(part * part for part in x),
]
# These are made of the others, so the interpreter alone runs them.
DERIVED = [
    lambda x, y: np.maximum.reduce(x) + np.add.reduce(x, axis=1)[0] + np.ptp(y, 0) + np.nansum(x),
    lambda x, y: np.vstack([y, y[0]]) + x.take(-1, axis=1) + np.array_split(x, 3, -1)[1].sum(),
    lambda x, y: np.tril(x, 1) + np.triu(y, -1) * np.diff(x, axis=0).sum(0),
    lambda x, y: np.lib.stride_tricks.sliding_window_view(x, (3, 2), (-1, 1))[:, :, ::2].max((-1, -2)),
    lambda x, y: np.where(x > 0, 200, 0) + y.astype(np.int8).clip(-300, 1) + (x > y) * 100_000 * 100_000,
    lambda x, y: updated_in_place(x, y),
]


def updated_in_place(x, y):
    total = x * 2
    alias, copy, steps = total, total.copy(), y.astype(np.int8)
    total += y
    total /= abs(total).sum(-1, keepdims=True)
    steps *= steps.astype(np.int32) + 100
    return alias, copy, steps


# These take two integer tensors of one type.
ON_INTEGERS = [
    lambda x, y: x * y - (x + y) + abs(-x) + x**5,
    lambda x, y: (x & y) ^ (~x | 5),
    lambda x, y: (x << y) ^ (x << 4 >> 4),
    lambda x, y: x >> y,
    lambda x, y: x // y,
    lambda x, y: x % y + x % 7,
    lambda x, y: np.where(x < y, np.maximum(x, 3), np.minimum(x, y)) + np.sign(x),
    lambda x, y: (x >= y) ^ (x < 300) ^ (y > -1 if y.dtype != np.uint64 else y > 0),
    lambda x, y: (x ^ y).max(-1) ^ (x | y).min(0),
    lambda x, y: (x & y).sum(0),
]


def edge_integers(dtype):
    info = np.iinfo(dtype)
    values = 0, 1, 3, 7, info.bits - 1, info.bits, 100, info.max, info.max // 2 + 1, info.min, -1, -7
    return np.array([x for x in values if x >= info.min], dtype)


def by_numpy(function, *arguments):
    with warnings.catch_warnings(action="ignore"):
        values = function(*arguments)
    return [np.asarray(x) for x in (values if isinstance(values, tuple | list) else [values])]


def source(function):
    """For the name of a test."""
    return inspect.getsource(function).partition(": ")[2][:48].strip() if callable(function) else str(function)
