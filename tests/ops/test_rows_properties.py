"""Reductions, norms, pooling and their gradients against torch in float64: drawn shapes, axes, strides and types."""

import math

import numpy as np
import pytest
from formula_support import INTERPRETER, any_chip, assert_all_match, run

import ck_mlir as ck
from support import bf16, embedded, f16, f32, f64, random, reseed

torch = pytest.importorskip("torch")
F = torch.nn.functional


class Draw:
    def __init__(self, seed):
        self.random = reseed(seed)
        self.dtype = self.pick([f16, f16, bf16, f32, f32, f64])
        self.statistics = f64 if self.dtype is f64 else f32
        self.eps = self.pick([0.01, 0.1])  # a tiny one would make the gradient of a short row ill-conditioned

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def flag(self):
        return self.pick([False, True])

    def shape(self, rank):
        lengths = [self.pick([1, 2, 3, 4, 5, 8]) for _ in range(rank)]
        lengths[self.pick([-1, self.pick(range(rank))])] = self.pick([1, 7, 16, 64, 72, 131, 520][: 9 - rank])
        return tuple(lengths)

    def axes(self, rank):
        chosen = self.random.permutation(rank)[: self.pick([1, self.pick(range(1, rank + 1))])]
        return tuple(int(axis) - rank * self.flag() for axis in chosen)

    def laid_out(self, values):
        """Packed, or a part of a larger array whose axes lie in any order."""
        if values.ndim == 0 or self.flag():
            return values
        return embedded(
            values, self.pick([range(values.ndim), self.random.permutation(values.ndim)]), self.pick([0, 3, 8])
        )[0]

    def tensor(self, shape, dtype=None):
        return self.laid_out(random(*shape, dtype=dtype or self.dtype))

    def with_ties(self, shape, dtype=None):
        return self.laid_out(self.random.integers(-3, 4, shape).astype(dtype or self.dtype))

    def parameter(self, shape):
        """A weight or a bias, in the data's type or in f32, or none."""
        return self.pick([None, self.tensor(shape), self.tensor(shape), self.tensor(shape, self.statistics)])

    def dynamic(self):
        return self.pick([(), (), 0])


def leaf(x, shape=(), default=0.0):
    values = np.full(shape, default) if x is None else x.astype(f64)
    return torch.tensor(values, requires_grad=True)


def plain(*tensors):
    return [x.detach().numpy() for x in tensors]


def gradients(y, dy, *leaves):
    return plain(*torch.autograd.grad(y, leaves, torch.tensor(dy.astype(f64))))


def reduce(draw):
    kind, shape = draw.pick(["sum", "mean", "max", "min", "amax", "norm2"]), draw.shape(draw.pick([1, 2, 3, 4]))
    is_extreme, axes, keepdims = kind in ("max", "min", "amax"), draw.axes(len(shape)), draw.flag()
    x = draw.with_ties(shape) if is_extreme else draw.tensor(shape)
    tx, options = leaf(x), {"axes": axes, "dynamic": draw.dynamic()}
    if is_extreme and draw.flag():
        reduced = sorted(axis % x.ndim for axis in axes)
        rows = tx.movedim(reduced, list(range(-len(axes), 0))).flatten(-len(axes))
        y, indices = rows.min(-1) if kind == "min" else (rows.abs() if kind == "amax" else rows).max(-1)
        if keepdims:
            y, indices = (t.reshape(tx.sum(axes, keepdim=True).shape) for t in (y, indices))
        yield ck.Reduce, (x, kind), {**options, "keepdims": keepdims, "return_indices": True}, plain(y, indices)
        options["indices"] = draw.laid_out(indices.numpy().astype(draw.pick([np.int32, np.int64])))
    else:
        functions = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin, "amax": torch.amax}
        y = functions.get(kind, torch.linalg.vector_norm)(
            tx.abs() if kind == "amax" else tx, dim=axes, keepdim=keepdims
        )
        yield ck.Reduce, (x, kind), {**options, "keepdims": keepdims}, plain(y)
    dy = draw.tensor(tuple(y.shape))
    yield ck.ReduceBackward, (dy, x, kind), {**options, "dynamic": ()}, gradients(y, dy, tx)


def softmax(draw):
    x = draw.tensor(draw.shape(draw.pick([1, 2, 3, 4])))
    options = {"axes": draw.pick([-1, draw.axes(x.ndim)]), "dynamic": draw.dynamic()}
    tx = leaf(x)
    y = (tx - tx.logsumexp(options["axes"], keepdim=True)).exp()
    yield ck.Softmax, (x,), options, plain(y)
    dy = draw.tensor(x.shape)
    rounded = draw.laid_out(plain(y)[0].astype(draw.statistics))
    yield ck.SoftmaxBackward, (dy, rounded), options, gradients(y, dy, tx)


def rows_and_weight(draw):
    x = draw.tensor(draw.shape(draw.pick([1, 2, 2, 3, 4])))
    weight = draw.parameter(x.shape[-draw.pick([1, draw.pick(range(1, x.ndim + 1))]) :])
    row = x.shape[-1:] if weight is None else weight.shape
    return x, weight, row, tuple(range(-len(row), 0))


def rms_norm(draw):
    x, weight, row, axes = rows_and_weight(draw)
    residual, dynamic = draw.pick([None, draw.tensor(x.shape)]), draw.dynamic()
    total, tw = leaf(x) + leaf(residual), leaf(weight, row, 1.0)
    y, rstd = F.rms_norm(total, row, tw, draw.eps), (total.square().mean(axes) + draw.eps).rsqrt()
    options = {"eps": draw.eps, "residual": residual, "return_stats": True, "dynamic": dynamic}
    yield ck.RmsNorm, (x, weight), options, plain(y, *[total] * (residual is not None), rstd)
    dy, saved = draw.tensor(x.shape), x if residual is None else plain(total)[0].astype(draw.statistics)
    arguments = dy, saved, weight, plain(rstd)[0].astype(draw.statistics)
    yield ck.RmsNormBackward, arguments, {"dynamic": dynamic}, gradients(y, dy, total, tw)


def layer_norm(draw):
    x, weight, row, axes = rows_and_weight(draw)
    bias, dynamic = draw.parameter(row), draw.dynamic()
    leaves = leaf(x), leaf(weight, row, 1.0), leaf(bias, row)
    y, *statistics = torch.native_layer_norm(leaves[0], row, *leaves[1:], draw.eps)
    options = {"eps": draw.eps, "return_stats": True, "dynamic": dynamic}
    yield ck.LayerNorm, (x, weight, bias), options, plain(y, *(t.squeeze(axes) for t in statistics))
    dy, keeps_axes = draw.tensor(x.shape), draw.flag()
    saved = [t.astype(draw.statistics) for t in plain(*(t if keeps_axes else t.squeeze(axes) for t in statistics))]
    yield ck.LayerNormBackward, (dy, x, weight, *saved), {"dynamic": dynamic}, gradients(y, dy, *leaves)


class Image:
    """Shapes are torch's, with channels second. `ours` puts an array's channels where the layout has them."""

    def __init__(self, draw, channels, least_rank, lengths=(1, 2, 5, 8)):
        self.rank = draw.pick(range(least_rank, 4))
        self.shape = (draw.pick([2, 3]), channels, *(draw.pick(lengths) for _ in range(self.rank)))
        self.is_last, image = draw.flag(), "DHW"[3 - self.rank :]
        self.layout = f"N{image}C" if self.is_last else f"NC{image}"
        self._draw = draw

    def ours(self, x):
        return np.moveaxis(x, 1, -1) if self.is_last else x

    def given(self, x):
        return self._draw.laid_out(np.ascontiguousarray(self.ours(x)))


def group_norm(draw):
    groups = draw.pick([1, 2, 3, 8])
    image = Image(draw, channels := groups * draw.pick([1, 2, 5, 8]), 0)
    x, dy = random(2, *image.shape, dtype=draw.dtype)
    weight, bias = draw.parameter((channels,)), draw.parameter((channels,))
    leaves = leaf(x), leaf(weight, channels, 1.0), leaf(bias, channels)
    y, *statistics = torch.native_group_norm(*leaves, *x.shape[:2], math.prod(x.shape[2:]), groups, draw.eps)
    options = {"layout": image.layout, "dynamic": draw.dynamic()}
    expected = [image.ours(*plain(y)), *plain(*statistics)]
    forward = {**options, "groups": groups, "eps": draw.eps, "return_stats": True}
    yield ck.GroupNorm, (image.given(x), weight, bias), forward, expected
    dx, *others = gradients(y, dy, *leaves)
    arguments = image.given(dy), image.given(x), weight, *(t.astype(draw.statistics) for t in plain(*statistics))
    yield ck.GroupNormBackward, arguments, options, [image.ours(dx), *others]


def batch_norm(draw):
    image = Image(draw, channels := draw.pick([1, 3, 8, 24]), 0)
    x, dy = random(2, *image.shape, dtype=draw.dtype)
    weight, bias = draw.parameter((channels,)), draw.parameter((channels,))
    leaves = leaf(x), leaf(weight, channels, 1.0), leaf(bias, channels)
    training, momentum = draw.pick([True, True, False]), draw.pick([0.1, 0.75])
    running = draw.tensor((channels,), draw.statistics), abs(random(channels, dtype=draw.statistics))
    updated = [torch.tensor(t.astype(f64)) for t in running]
    y, *statistics = torch.native_batch_norm(*leaves, *updated, training, momentum, draw.eps)
    statistics = statistics if training else [updated[0], (updated[1] + draw.eps).rsqrt()]
    options = {"training": training, "layout": image.layout, "dynamic": draw.dynamic()}
    forward = {**options, "momentum": momentum, "eps": draw.eps, "return_stats": True}
    if keeps_running := not training or draw.flag():
        forward |= {"running_mean": running[0], "running_var": running[1]}
    expected = [image.ours(*plain(y)), *plain(*statistics, *updated * (training and keeps_running))]
    yield ck.BatchNorm, (image.given(x), weight, bias), forward, expected
    dx, *others = gradients(y, dy, *leaves)
    arguments = image.given(dy), image.given(x), weight, *(t.astype(draw.statistics) for t in plain(*statistics))
    yield ck.BatchNormBackward, arguments, options, [image.ours(dx), *others]


def pool(draw):
    kind, image = draw.pick(["max", "avg"]), Image(draw, draw.pick([1, 3, 8]), 1, lengths=(5, 6, 9))
    window, stride = ([draw.pick(choices) for _ in range(image.rank)] for choices in ([1, 2, 3], [1, 2, 2, 3, 4]))
    geometry = {"stride": stride, "padding": [draw.pick([0, n // 2]) for n in window], "ceil_mode": draw.flag()}
    x = draw.random.integers(-9, 0, image.shape).astype(draw.dtype)  # with ties, and all below a padding of zeros
    tx, torch_pool = leaf(x), getattr(F, f"{kind}_pool{image.rank}d")
    options = {"window": window, "layout": image.layout, "dynamic": draw.dynamic()}
    if kind == "max":
        geometry["dilation"] = [draw.pick([1, 1, 2]) for _ in window]
        y, indices = torch_pool(tx, window, **geometry, return_indices=True)
        expected = [image.ours(t) for t in plain(y, indices)]
        yield ck.Pool, (image.given(x), kind), {**options, **geometry, "return_indices": True}, expected
        options["indices"] = image.given(indices.numpy())
    else:
        geometry["count_include_pad"] = draw.flag()
        y = torch_pool(tx, window, **geometry)
        yield ck.Pool, (image.given(x), kind), options | geometry, [image.ours(*plain(y))]
    dy = random(*y.shape, dtype=draw.dtype)
    options |= {**geometry, "input_shape": image.ours(x).shape}
    yield ck.PoolBackward, (image.given(dy), kind), options, [image.ours(*gradients(y, dy, tx))]


FAMILIES = reduce, softmax, rms_norm, layer_norm, group_norm, batch_norm, pool


def check(family, seed, where):
    for kind, arguments, options, expected in family(Draw([seed, FAMILIES.index(family)])):
        slack = max(math.sqrt(arguments[0].size) / 8, 1)  # a sum's error grows with its terms, if its value does not
        assert_all_match(run(where, kind, *arguments, **options), expected, slack=slack)


@pytest.mark.draws(12)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_linalg_states_what_torch_computes(family, seed):
    check(family, 1000 + seed, INTERPRETER)


@pytest.mark.draws(2)
@pytest.mark.parametrize("family", FAMILIES)
def test_on_a_gpu(family, seed, request):
    check(family, seed, any_chip(request, 2 * FAMILIES.index(family) + seed))


@pytest.mark.draws(1)
@pytest.mark.parametrize("family", FAMILIES)
def test_on_the_cpu(family, seed):
    check(family, 2000 + seed, "cpu")
