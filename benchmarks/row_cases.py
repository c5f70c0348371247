"""The norms, softmaxes, sums and pools that gpu.py times. Sizes are drawn from a seed, beside a few usual ones."""

import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from problem import Case, Problem, eager_and_compiled, normal

import ck_mlir as ck

ELEMENTS = 2**26  # per tensor, so that none fits in a cache
bf16, aten = torch.bfloat16, torch.ops.aten


def _problem(like: Any, tensors: tuple[Any, ...], in_torch: Callable[..., Any], *words: Any, **options: Any) -> Problem:
    """`in_torch` takes the same tensors. An option given as `...` is the last of them."""

    def blank(result: Any) -> Any:
        return torch.empty_like(tensors[0] if result.shape == tensors[0].shape else result)

    results = in_torch(*tensors)
    out = tuple(map(blank, results)) if isinstance(results, tuple) else blank(results)

    def expected() -> Any:
        return in_torch(*(x.float() if x.is_floating_point() else x for x in tensors))

    named = {name: tensors[-1] for name, value in options.items() if value is ...}
    op = like(*tensors[: len(tensors) - len(named)], *words, out=out, **options | named)
    return Problem(op, tensors, out, expected, eager_and_compiled(in_torch, *tensors))


def forward(name: str, columns: int, dtype: torch.dtype = bf16) -> Problem:
    """The peer is a copy of the same bytes."""
    x, weight, bias = normal(ELEMENTS // columns, columns, dtype=dtype), *normal(2, columns, dtype=dtype)
    weight, bias = weight.clone(), bias.clone()
    problem = {
        "rms_norm": lambda: _problem(ck.RmsNorm.like, (x, weight), lambda x, w: F.rms_norm(x, w.shape, w, 1e-6)),
        "layer_norm": lambda: _problem(
            ck.LayerNorm.like, (x, weight, bias), lambda x, w, b: F.layer_norm(x, w.shape, w, b)
        ),
        "softmax": lambda: _problem(ck.Softmax.like, (x,), lambda x: x.softmax(-1)),
    }[name]()
    problem.others = {"torch eager": problem.peers["torch eager"]}
    problem.peers = {"plain copy": lambda: problem.out.copy_(x)}
    return problem


def backward(name: str, columns: int) -> Problem:
    (dy, x), weight = (normal(ELEMENTS // columns, columns, dtype=bf16) for _ in range(2)), normal(columns, dtype=bf16)
    _, mean, rstd = aten.native_layer_norm(x, [columns], weight, None, 1e-5)

    def of_softmax(dy: Any, y: Any) -> Any:
        return aten._softmax_backward_data(dy, y, -1, y.dtype)

    def of_rms_norm(dy: Any, x: Any, weight: Any, rstd: Any) -> Any:
        return tuple(aten._fused_rms_norm_backward(dy, x, weight.shape, rstd, weight, [True] * 2))

    def of_layer_norm(dy: Any, x: Any, weight: Any, mean: Any, rstd: Any) -> Any:
        return tuple(aten.native_layer_norm_backward(dy, x, weight.shape, mean, rstd, weight, weight, [True] * 3))

    if name == "softmax":
        return _problem(ck.SoftmaxBackward.like, (dy, x.softmax(-1)), of_softmax)
    if name == "rms_norm":
        return _problem(ck.RmsNormBackward.like, (dy, x, weight, rstd), of_rms_norm)
    return _problem(ck.LayerNormBackward.like, (dy, x, weight, mean, rstd), of_layer_norm)


def column_sum(columns: int) -> Problem:
    return _problem(
        ck.Reduce.like, (normal(ELEMENTS // columns, columns, dtype=bf16),), lambda x: x.sum(0), "sum", axes=0
    )


def _images(channels: int, size: int, channels_last: bool) -> Any:
    x = normal(max(ELEMENTS // 2 // (channels * size * size), 1), channels, size, size, dtype=bf16)
    return x.contiguous(memory_format=torch.channels_last) if channels_last else x


def batch_norm(direction: str, *shape: Any) -> Problem:
    dy, x, (weight, bias) = _images(*shape), _images(*shape), (normal(shape[0], dtype=torch.float) for _ in range(2))

    def training(x: Any, weight: Any, bias: Any) -> Any:
        return tuple(aten.native_batch_norm(x, weight, bias, None, None, True, 0.1, 1e-5))

    def gradients(dy: Any, x: Any, weight: Any, mean: Any, rstd: Any) -> Any:
        return tuple(aten.native_batch_norm_backward(dy, x, weight, None, None, mean, rstd, True, 1e-5, [True] * 3))

    if direction == "forward":
        return _problem(ck.BatchNorm.like, (x, weight, bias), training, training=True, return_stats=True)
    tensors = dy, x, weight, *training(x, weight, bias)[1:]
    return _problem(ck.BatchNormBackward.like, tensors, gradients, training=True)


def group_norm(direction: str, *shape: Any) -> Problem:
    dy, x, (weight, bias) = _images(*shape), _images(*shape), (normal(shape[0], dtype=bf16) for _ in range(2))
    sizes = *x.shape[:2], shape[1] ** 2, 32

    def gradients(dy: Any, x: Any, weight: Any, mean: Any, rstd: Any) -> Any:
        return tuple(
            aten.native_group_norm_backward(dy.contiguous(), x.contiguous(), mean, rstd, weight, *sizes, [True] * 3)
        )

    if direction == "forward":
        problem = _problem(ck.GroupNorm.like, (x, weight, bias), lambda x, w, b: F.group_norm(x, 32, w, b), groups=32)
    else:
        statistics = aten.native_group_norm(x.contiguous(), weight, bias, *sizes, 1e-5)[1:]
        problem = _problem(ck.GroupNormBackward.like, (dy, x, weight, *statistics), gradients)
    return problem


def pool(direction: str, kind: str, window: int, stride: int, *shape: Any) -> Problem:
    x, padding = _images(*shape), (window - 1) // 2
    ours = {"window": window, "stride": stride, "padding": padding, "layout": "NCHW"}
    theirs = [window] * 2, [stride] * 2, [padding] * 2

    def pooled(x: Any) -> Any:
        return (F.max_pool2d if kind == "max" else F.avg_pool2d)(x, *theirs)

    def of_max(dy: Any, indices: Any) -> Any:
        return aten.max_pool2d_with_indices_backward(dy, x.to(dy.dtype), *theirs, [1, 1], False, indices)

    def of_avg(dy: Any) -> Any:
        # For the reference in f32, NCHW: torch 2.11 is wrong in NHWC with padding.
        like = x if dy.dtype == bf16 else x.float().contiguous()
        return aten.avg_pool2d_backward(dy, like, *theirs, False, True, None)

    if direction == "forward":
        return _problem(ck.Pool.like, (x,), pooled, kind, **ours)
    dy, ours = torch.randn_like(pooled(x)), {**ours, "input_shape": tuple(x.shape)}
    if kind == "avg":
        return _problem(ck.PoolBackward.like, (dy,), of_avg, kind, **ours)
    indices = F.max_pool2d(x, *theirs, return_indices=True)[1]
    return _problem(ck.PoolBackward.like, (dy, indices), of_max, kind, indices=..., **ours)


def row_cases(seed: int) -> Iterator[Case]:
    draws = random.Random(seed)

    def length(least: int, most: int, unit: int = 8) -> int:
        return round(math.exp(draws.uniform(math.log(least), math.log(most))) / unit) * unit

    for name in ("rms_norm", "layer_norm", "softmax"):
        usual = [512, 4096, 32768, *(length(512, 32768) for _ in range(3)), length(512, 32768) + 1]
        for group, lengths in (
            ("rows", usual),
            ("long_rows", [131072, length(32768, 2**18), length(32768, 2**20) + 1]),
        ):
            yield from (Case(group, f"{name} {n}", forward, (name, n)) for n in lengths)
        n = length(512, 32768)
        yield Case("rows", f"{name} {n} float32", forward, (name, n, torch.float))
        for n in (4096, length(512, 4096), length(4096, 32768)):
            yield Case("rows_backward", f"{name} {n}", backward, (name, n))
    for n in (4096, length(64, 1024), length(1024, 65536)):
        yield Case("column_sums", str(n), column_sum, (n,))
    for channels_last in (True, False):
        layout = "NHWC" if channels_last else "NCHW"
        for direction in ("forward", "backward"):
            for make in (batch_norm, group_norm):
                shape = length(64, 1280, 64), draws.choice((14, 16, 28, 32, 56, 64))
                name = f"{make.__name__} {direction} {layout} {shape[0]}x{shape[1]}x{shape[1]}"
                yield Case("image_norms", name, make, (direction, *shape, channels_last))
            for kind, window, stride in (("max", 3, 2), ("avg", draws.choice((2, 3)), 2)):
                shape = length(32, 512, 32), draws.choice((28, 56, 112))
                name = f"{kind} {window}/{stride} {direction} {layout} {shape[0]}x{shape[1]}x{shape[1]}"
                yield Case("pooling", name, pool, (direction, kind, window, stride, *shape, channels_last))
