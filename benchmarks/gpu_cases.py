"""The GEMMs, convolutions, attention and transposes that gpu.py times, each with its peers in torch."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from problem import Case, Problem, eager_and_compiled, normal

import ck_mlir as ck


def matrix(rows: int, columns: int, layout: str, dtype: torch.dtype = torch.half) -> torch.Tensor:
    return normal(rows, columns, dtype=dtype) if layout == "R" else normal(columns, rows, dtype=dtype).T


def _image(*shape: int) -> torch.Tensor:
    return normal(*shape).contiguous(memory_format=torch.channels_last)


def gemm(m: int, n: int, k: int, layout: str = "RC", dtype: torch.dtype = torch.half) -> Problem:
    a, b, out = matrix(m, k, layout[0], dtype), matrix(k, n, layout[1], dtype), normal(m, n, dtype=dtype)
    peers = {"torch.mm": lambda: a @ b}
    return Problem(ck.Gemm.like(a, b, out=out), (a, b), out, lambda: a.float() @ b.float(), peers, 2 * m * n * k)


def few_tiles_gemm(m: int, n: int, k: int) -> Problem:
    problem = gemm(m, n, k)
    problem.schedules = {"data-parallel": "split_k=1", "Stream-K": "stream_k=auto"}
    return problem


def bilinear(m: int, n: int, k: int) -> Problem:
    from triton_gemm import triton_bilinear

    a, b, d, out = normal(m, k), normal(n, k).T, normal(m, n), normal(m, n)
    arguments = a, b, d, 0.5, 0.5
    return Problem(
        ck.Gemm.like(*arguments, epilogue=lambda c, d, alpha, beta: alpha * c + beta * d, out=out),
        arguments,
        out,
        lambda: 0.5 * (a.float() @ b.float()) + 0.5 * d,
        {"torch.addmm": lambda: torch.addmm(d, a, b, alpha=0.5, beta=0.5)},
        2 * m * n * k,
        {"Triton, autotuned": lambda: triton_bilinear(*arguments)},
    )


def add_add_fastgelu(m: int, n: int, k: int) -> Problem:
    def in_torch(a: Any, b: Any, bias: Any, d: Any) -> Any:
        return F.gelu(torch.addmm(bias, a, b) + d, approximate="tanh")

    arguments, out = (normal(m, k), normal(n, k).T, normal(n), normal(m, n)), normal(m, n)
    op = ck.Gemm.like(*arguments, epilogue=lambda c, bias, d: ck.fast_gelu(c + bias + d), out=out)
    peers = eager_and_compiled(in_torch, *arguments)
    return Problem(op, arguments, out, lambda: in_torch(*(x.float() for x in arguments)), peers, 2 * m * n * k)


def gemm_reduce(m: int, n: int, k: int) -> Problem:
    def in_torch(a: Any, b: Any) -> Any:
        c = a @ b
        return c, c.mean(1, dtype=torch.float32), torch.linalg.vector_norm(c, dim=1, dtype=torch.float32) ** 2 / n

    a, b = normal(m, k), normal(n, k).T
    out = normal(m, n), normal(m, dtype=torch.float32), normal(m, dtype=torch.float32)
    op, peers = ck.GemmReduce.like(a, b, out=out), eager_and_compiled(in_torch, a, b)
    return Problem(op, (a, b), out, lambda: in_torch(a.float(), b.float()), peers, 2 * m * n * k)


def conv(direction: str, n: int, c: int, k: int, size: int, taps: int, stride: int) -> Problem:
    x, w, bias = _image(n, c, size, size), _image(k, c, taps, taps), normal(k)
    geometry = {"stride": stride, "padding": taps // 2}
    y = _image(*F.conv2d(x, w, **geometry).shape)
    ours, flop = {"layout": "NCHW", **geometry}, 2 * y.numel() * c * taps * taps
    window = (stride,) * 2, (taps // 2,) * 2, (1, 1)

    def gradient(which: int, *tensors: Any) -> Any:
        wanted = [which == 0, which == 1, False]
        return torch.ops.aten.convolution_backward(*tensors, None, *window, False, (0, 0), 1, wanted)[which]

    if direction in ("data", "weight"):
        which = ("data", "weight").index(direction)
        arguments, out = ((y, w), (x, y))[which], torch.empty_like((x, w)[which])
        like = (
            ck.ConvBackwardWeight.like(x, y, weight_shape=w.shape, out=out, **ours)
            if which
            else ck.ConvBackwardData.like(y, w, input_shape=x.shape, out=out, **ours)
        )
        peers = {"cuDNN": lambda: gradient(which, y, x, w)}
        return Problem(like, arguments, out, lambda: gradient(which, y.float(), x.float(), w.float()), peers, flop)

    # cuDNN adds the residual before the relu. CK adds it after, which costs the same.
    arguments, epilogue, peer = {
        "bias_relu": (
            (x, w, bias),
            lambda c, b: ck.relu(c + b),
            lambda: torch.cudnn_convolution_relu(x, w, bias, *window, 1),
        ),
        "bias_add_relu": (
            (x, w, bias, y),
            lambda c, b, r: ck.relu(c + b + r),
            lambda: torch.cudnn_convolution_add_relu(x, w, y, 1.0, bias, *window, 1),
        ),
    }[direction]
    out = torch.empty_like(y)

    def expected() -> Any:
        return F.relu(F.conv2d(x.float(), w.float(), bias.float(), **geometry) + (y if len(arguments) == 4 else 0))

    op = ck.Conv.like(*arguments, epilogue=epilogue, out=out, **ours)
    return Problem(op, arguments, out, expected, {"cuDNN, fused": peer}, flop)


def attention(batch: int, heads: int, length: int, size: int, has_bias: bool, causal: bool = False) -> Problem:
    """Every tensor is in CK's layout, [batch, sequence, heads, size]."""
    q, k, v, out = (normal(batch, length, heads, size).transpose(1, 2) for _ in range(4))
    bias = [normal(batch, length, heads, length).transpose(1, 2)] if has_bias else []

    def in_torch(*tensors: Any) -> Any:
        return F.scaled_dot_product_attention(*tensors, is_causal=causal)

    arguments, flop = (q, k, v, *bias), 4 * batch * heads * length * length * size // (1 + causal)
    op, peers = ck.Attention.like(*arguments, causal=causal, out=out), {"torch SDPA": lambda: in_torch(*arguments)}
    # The weights are rounded to f16, which shows in rows that average few keys and are far above the mean.
    return Problem(op, arguments, out, lambda: in_torch(*(x.float() for x in arguments)), peers, flop, tolerance=3e-2)


def transpose(shape: tuple[int, ...], dtype: torch.dtype) -> Problem:
    """NCDHW to NDHWC. Its peer moves the same bytes without reordering them."""
    x, axes = normal(*shape, dtype=dtype), (0, 2, 3, 4, 1)
    out, plain = x.permute(axes).contiguous(), torch.empty_like(x)
    peers, others = {"plain copy": lambda: plain.copy_(x)}, {"torch": lambda: x.permute(axes).contiguous()}
    op = ck.Permute.like(x, axes, out=out)
    return Problem(op, (x,), out, lambda: x.permute(axes).float(), peers, 2 * x.numel(), others)


def _resnet50() -> Iterator[tuple[str, int, int, int, int, int]]:
    """Its distinct layers: the epilogue, C, K, the input's size, the filter's, and the stride."""
    yield "bias_relu", 3, 64, 224, 7, 2
    channels, size = 64, 56
    for width in (64, 128, 256, 512):
        stride = 1 if width == 64 else 2
        yield "bias_relu", channels, width, size, 1, 1
        yield "bias_relu", width, width, size, 3, stride
        channels, size = 4 * width, size // stride
        yield "bias_add_relu", width, channels, size, 1, 1
        yield "bias_relu", channels, width, size, 1, 1
        if stride > 1:
            yield "bias_relu", width, width, size, 3, 1


def cases() -> Iterator[Case]:
    for make in (bilinear, add_add_fastgelu, gemm_reduce):
        yield Case(make.__name__, "3840x4096x4096", make, (3840, 4096, 4096))
    for dtype in (torch.half, torch.bfloat16):
        for layout in ("RR", "RC", "CR", "CC"):
            for size in (2048, 3072, 4096, 6144, 8192):
                yield Case("gemm", f"{size}^3 {layout} {str(dtype)[6:]}", gemm, (size, size, size, layout, dtype))
    few_tiles = [(m, 4096, 4096) for m in (1, 16, 64, 128, 256)] + [(32, 512, 7168), (8, 8192, 8192), (200, 2112, 7168)]
    for shape in (*few_tiles, (1024, 1024, 16384), (512, 512, 8192), (256, 256, 32768), (1280, 1408, 8192)):
        yield Case("few_tiles", "x".join(map(str, shape)), few_tiles_gemm, shape)
    yield Case("ck_attention", "3x2x1024x64, bias", attention, (3, 2, 1024, 64, True))
    for settings in ((4, 16, 4096, 64, True), (4, 16, 4096, 64, False, True), (4, 16, 4096, 128, False, True)):
        name = "x".join(map(str, settings[:4])) + (", bias" if settings[4] else ", causal")
        yield Case("attention", name, attention, settings)
    for shape, dtype in (((16, 64, 32, 128, 128), torch.half), ((8, 64, 32, 128, 128), torch.float)):
        yield Case("transpose", f"{'x'.join(map(str, shape))} {str(dtype)[6:]}", transpose, (shape, dtype))
    yield Case("ck_conv", "128x192x71x71 to 256, 3x3/2", conv, ("bias_add_relu", 128, 192, 256, 71, 3, 2))
    for epilogue, c, k, size, taps, stride in _resnet50():
        name = f"{c}x{size}x{size} to {k}, {taps}x{taps}/{stride}"
        for group, direction in (("forward", epilogue), ("backward_data", "data"), ("backward_weight", "weight")):
            yield Case(f"resnet50_{group}", name, conv, (direction, 256, c, k, size, taps, stride))
