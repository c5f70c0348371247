"""Kernels that are numpy functions, so that any fault can be written in a line and costs no compile."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np

import ck_mlir as ck
from ck_mlir.targets import TARGETS


def impostor(op, function, chip="gfx942", mma=None):
    """It claims to be `op`. `function` gets f32 or i64 inputs; its results are rounded as a kernel's are."""
    signature = op._signature

    def one(arguments, out):
        values = function(*map(_widened, arguments, signature.inputs))
        values = values if isinstance(values, tuple) else (values,)
        results = [_rounded(value, p.dtype) for value, p in zip(values, signature.outputs, strict=True)]
        if getattr(op, "_accumulate", False):
            results[0] = (out.astype(np.float64) + results[0].astype(np.float64)).astype(out.dtype)
        return tuple(results) if len(results) > 1 else results[0]

    def run(arguments, out, device, poison):
        with np.errstate(all="ignore"):
            if not signature.grouped:
                return one(arguments, out)
            groups = range(len(arguments[0]))
            return [one([x[i] if isinstance(x, list) else x for x in arguments], out and out[i]) for i in groups]

    kernel = object.__new__(ck.Kernel)
    entries = (SimpleNamespace(multiples={}, regions=(), dispatches=[SimpleNamespace(mma=mma)]),)
    kernel._op, kernel._run = op, run
    kernel._program = SimpleNamespace(signature=signature, target=TARGETS[chip], entries=entries)
    return kernel


def verify(op, function, *arguments, chip="gfx942", mma=None, **options):
    return ck.verify(impostor(op, function, chip, mma), *arguments, device="cpu", **options)


def _widened(x, parameter):
    if not isinstance(x, np.ndarray):
        return parameter.dtype.numpy.type(x)
    return x.astype(np.int64 if x.dtype.kind == "i" else np.promote_types(x.dtype, np.float32))


def _rounded(value, dtype):
    if dtype.is_fp8:
        value = np.clip(value, -(largest := float(ml_dtypes.finfo(dtype.numpy).max)), largest)
    return np.asarray(value if dtype.is_float else np.asarray(value).astype(np.int64)).astype(dtype.numpy)


def in_order(a, b):
    """A matrix product that rounds after every term, as the f32 MFMA does."""
    terms = a[:, None, :].astype(np.float32) * b.T.astype(np.float32)
    return np.cumsum(terms, axis=-1, dtype=np.float32)[..., -1]


def truncating(a, b, run=8):
    """One whose instructions add `run` products exactly, and then round toward zero."""
    total = np.zeros((len(a), b.shape[1]), np.float32)
    for k in range(0, len(b), run):
        exact = total + a[:, k : k + run].astype(np.float64) @ b[k : k + run]
        total = exact.astype(np.float32)
        total = np.where(np.abs(total) > np.abs(exact), np.nextafter(total, np.float32(0)), total)
    return total


def fp8_wgmma(a, b, promote=128):
    """One that cuts 32 products and the sum so far to 13 bits after the largest's first, and then cuts their sum.

    After `promote` terms the sum is added to one in f32.
    """

    def cut(x, exponent):
        return np.trunc(x * 2.0 ** (13 - exponent)) * 2.0 ** (exponent - 13)

    a, b = a.T.astype(np.float64)[:, :, None], b.astype(np.float64)[:, None, :]
    exponents = np.where(a * b == 0, -400, np.maximum(_exponent(a), -6) + np.maximum(_exponent(b), -6))
    total = np.zeros(exponents.shape[1:], np.float32)
    for first in range(0, len(a), promote):
        partial = np.zeros(total.shape)
        for k in (slice(k, k + 32) for k in range(first, min(first + promote, len(a)), 32)):
            largest = np.maximum(exponents[k].max(axis=0), _exponent(partial))
            partial = cut(partial, largest) + cut(a[k] * b[k], largest).sum(axis=0)
            partial = cut(partial, _exponent(partial))
        total += partial.astype(np.float32)
    return total


def rdna3(a, b):
    """One that adds two products at a time as gfx1100's WMMA was measured to.

    Terms are cut to a grid 24 bits below the products' exponents, or 26 below the largest term. One whose sign is not
    the accumulator's is then negated by inverting its bits, which makes it one unit too large.
    """
    a, b = (np.pad(x.astype(np.float64), ((0, 0), (0, -x.shape[1] % 16))) for x in (a, b.T))
    products = a.T[:, :, None] * b.T[:, None, :]
    exponents = np.where(products == 0, -999, _exponent(a.T)[:, :, None] + _exponent(b.T)[:, None, :])
    total = np.zeros(products.shape[1:])
    for k in range(0, len(products), 2):
        terms = np.array([total, *products[k : k + 2]])
        grid = 2.0 ** np.maximum(exponents[k : k + 2].max(axis=0) - 24, _exponent(np.abs(terms).max(axis=0)) - 26)
        units = np.floor(np.abs(terms) / grid)
        units = np.where(np.signbit(terms) == np.signbit(total), units, -units - 1).sum(axis=0)
        total = np.where(terms.any(axis=0), np.copysign(1, total) * units * grid, 0)
        total = total.astype(np.float32).astype(np.float64) + 0.0
    return total.astype(np.float32)


def _exponent(x):
    return np.where(x == 0, -400, np.frexp(x)[1] - 1)


def conv(x, w, padding=1, stride=1):
    """NHWC by KYXC."""
    return np.einsum("nhwcyx,kyxc->nhwk", windows(x, w.shape[1:3], padding, stride), w, optimize=True)


def windows(x, taps, padding=1, stride=1, mode="constant"):
    padded = np.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)], mode)
    return np.lib.stride_tricks.sliding_window_view(padded, taps, axis=(1, 2))[:, ::stride, ::stride]


def backward_data(dy, w):
    """Of a 3x3 `conv` with padding 1."""
    return conv(dy, w[:, ::-1, ::-1].transpose(3, 1, 2, 0))


def backward_weight(x, dy):
    return np.einsum("nhwcyx,nhwk->kyxc", windows(x, (3, 3)), dy, optimize=True)


def attention(q, k, v, bias=0, scale=None, visible=True, dtype=np.float16):
    scores = np.where(visible, q @ k.mT * np.float32(scale or q.shape[-1] ** -0.5) + bias, -np.inf)
    weights = np.exp(scores - np.maximum(scores.max(axis=-1, keepdims=True), np.finfo(np.float32).min))
    return weights.astype(dtype).astype(np.float32) @ v / np.maximum(weights.sum(axis=-1, keepdims=True), 1)


def changed(x, where, value=0):
    x = x.copy()
    x[where] = value
    return x
