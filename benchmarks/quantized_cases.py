"""Quantised and gated GEMMs, groups and layers of experts, in the shapes of Llama 3, Mixtral, Qwen3 and DeepSeek-V3."""

import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from gemm_sizes import HIDDEN, WIDE
from problem import Case, Problem, eager_and_compiled, normal

import ck_mlir as ck

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
DEEPSEEK = ((24576, 1536), (7168, 16384), (4096, 7168), (7168, 2048))  # N and K
LLAMA = ((6144, 4096), (28672, 4096), (4096, 14336), (8192, 28672))
LAYERS = {"Mixtral": (4096, 14336, 8, 2), "Qwen": (4096, 1536, 128, 8)}  # hidden, inner, experts and top-k


def _weights(*shape: int) -> torch.Tensor:
    return normal(*shape, dtype=BF16).mul_(shape[-1] ** -0.5)


def _spread(scales: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    return scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)


def block_scaled(m: int, n: int, k: int) -> Problem:
    """torch wants A's scales contiguous in M, and B's in K."""
    a, w, out = normal(m, k).to(FP8), normal(n, k).to(FP8), normal(m, n, dtype=BF16)
    a_scales, w_scales = (torch.rand(*x, device="cuda") + 0.5 for x in ((k // 128, m), (n // 128, k // 128)))
    arguments = ck.scaled(a, a_scales.T, (1, 128)), ck.scaled(w.T, w_scales.T, (128, 128))
    return Problem(
        ck.Gemm.like(*arguments, out=out),
        arguments,
        out,
        lambda: (a.float() * _spread(a_scales.T, 1, 128)) @ (w.float() * _spread(w_scales, 128, 128)).T,
        {"torch._scaled_mm": lambda: torch._scaled_mm(a, w.T, a_scales.T, w_scales.T, out_dtype=BF16)},
        2 * m * n * k,
        tolerance=1e-2,
    )


def int4(m: int, n: int, k: int, layout: str) -> Problem:
    """With groups of 128. The words are [N, K / 8], or [K / 8, N] as in GPTQ."""
    codes = torch.randint(16, (n, k), device="cuda", dtype=torch.uint8)
    x, scales, out = normal(m, k, dtype=BF16), _weights(k // 128, n), normal(m, n, dtype=BF16)
    words = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32).T
    w = ck.scaled(ck.packed(words.contiguous() if layout == "GPTQ" else words, "uint4", 0), scales, (128, 1), 8)
    dense = (codes.to(BF16) - 8) * _spread(scales.T, 1, 128)
    tiled = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    with_zeros = torch.stack([scales, torch.zeros_like(scales)], -1)
    return Problem(
        ck.Gemm.like(x, w, out=out),
        (x, w),
        out,
        lambda: x.float() @ ((codes.float() - 8) * _spread(scales.T, 1, 128)).T,
        {"torch._weight_int4pack_mm": lambda: torch._weight_int4pack_mm(x, tiled, 128, with_zeros)},
        2 * m * n * k,
        {"bf16 torch.mm": lambda: x @ dense.T},
    )


def _int8(n: int, k: int) -> tuple[Any, torch.Tensor]:
    """With a scale for each channel. Gives B, and the [N, K] values."""
    codes, scales = torch.randint(-128, 128, (n, k), device="cuda", dtype=torch.int8), _weights(n)
    return ck.scaled(codes.T, scales), codes.float() * scales[:, None]


def _mxfp4(n: int, k: int) -> tuple[Any, torch.Tensor]:
    codes = torch.randint(16, (n, k), device="cuda", dtype=torch.uint8)
    exponents = torch.randint(120, 124, (n, k // 32), device="cuda", dtype=torch.uint8)
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device="cuda")
    data = ck.packed((codes[:, ::2] | codes[:, 1::2] << 4).T, "fp4", 0)
    values = torch.cat([sizes, -sizes])[codes.int()] * _spread(2 ** (exponents.float() - 127), 1, 32)
    return ck.scaled(data, exponents.view(torch.float8_e8m0fnu).T, (32, 1)), values


def linear(m: int, n: int, k: int, quantized: Callable[[int, int], tuple[Any, torch.Tensor]] | None) -> Problem:
    """cuBLAS gets bf16 weights in any case."""
    x, w, out = normal(m, k, dtype=BF16), _weights(n, k), normal(m, n, dtype=BF16)
    b, values = quantized(n, k) if quantized else (w.T, w)
    peers = {"bf16 torch.mm": lambda: x @ w.T}
    return Problem(ck.Gemm.like(x, b, out=out), (x, b), out, lambda: x.float() @ values.T.float(), peers, 2 * m * n * k)


def gated(m: int, n: int, k: int) -> Problem:
    def in_torch(x: Any, w: Any) -> Any:
        gate, up = (x @ w.T).chunk(2, -1)
        return F.silu(gate) * up

    x, w, out = normal(m, k, dtype=BF16), _weights(2 * n, k), normal(m, n, dtype=BF16)
    arguments, peers = (x, w[:n].T, w[n:].T), eager_and_compiled(in_torch, x, w)
    op = ck.GatedGemm.like(*arguments, out=out)
    return Problem(op, arguments, out, lambda: in_torch(x.float(), w.float()), peers, 4 * m * n * k)


def _routing(tokens: int, experts: int, chosen: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Some experts are liked better than others."""
    logits = torch.randn(tokens, experts, device="cuda") + 0.3 * torch.randn(experts, device="cuda")
    weights, ids = logits.softmax(-1).topk(chosen)
    return weights, ids.int()


def _by_group(x: Any, w: Any, ends: Any) -> Any:
    parts = x.tensor_split(ends[:-1].tolist())
    return torch.cat([part.float() @ own.float() for part, own in zip(parts, w, strict=True)])


def grouped(tokens: int, n: int, k: int, experts: int, chosen: int) -> Problem:
    ends = _routing(tokens, experts, chosen)[1].flatten().bincount(minlength=experts).cumsum(0).int()
    x, w, out = (
        normal(tokens * chosen, k, dtype=BF16),
        _weights(experts, n, k).mT,
        normal(tokens * chosen, n, dtype=BF16),
    )
    op = ck.RaggedGemm.like(x, w, offsets=ends, out=out)
    peers = {"torch._grouped_mm": lambda: torch._grouped_mm(x, w, ends)}
    return Problem(op, (x, w, ends), out, lambda: _by_group(x, w, ends), peers, 2 * len(x) * n * k)


def moe(tokens: int, hidden: int, inner: int, experts: int, chosen: int) -> Problem:
    def in_torch(x: Any, w1: Any, w2: Any, weights: Any, ids: Any, multiply: Any = torch._grouped_mm) -> Any:
        keys, order = ids.flatten().sort()
        ends = torch.searchsorted(keys, torch.arange(experts, device="cuda", dtype=keys.dtype), right=True).int()
        gate, up = multiply(x[order // chosen], w1.mT, ends).chunk(2, -1)
        y = multiply(F.silu(gate) * up, w2.mT, ends)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device="cuda"))
        return (y[places].view(tokens, chosen, hidden) * weights[..., None]).sum(1).to(y.dtype)

    x, out = normal(tokens, hidden, dtype=BF16), normal(tokens, hidden, dtype=BF16)
    arguments = (
        x,
        _weights(experts, 2 * inner, hidden),
        _weights(experts, hidden, inner),
        *_routing(tokens, experts, chosen),
    )
    op, flop = ck.Moe.like(*arguments, out=out), 6 * tokens * chosen * hidden * inner
    peers = eager_and_compiled(in_torch, *arguments)
    return Problem(op, arguments, out, lambda: in_torch(*arguments, _by_group), peers, flop, tolerance=6e-2)


def quantized_cases() -> Iterator[Case]:
    for m in (64, 4096):
        yield from (Case("block_scaled", f"{m}x{n}x{k}", block_scaled, (m, n, k)) for n, k in DEEPSEEK)
    for m, layout in ((1, "K-major"), (16, "GPTQ")):
        yield from (Case("int4", f"{m}x{n}x{k} {layout}", int4, (m, n, k, layout)) for n, k in LLAMA)
    for m, n, k in ((16, 14336, 4096), (512, 14336, 4096), (4096, 14336, 4096), (2048, 28672, 8192)):
        yield Case("gated", f"{m}x{n}x{k}", gated, (m, n, k))
    for name, (hidden, inner, experts, chosen) in LAYERS.items():
        for tokens in (16, 8192):
            yield Case("grouped_offsets", f"{name} {tokens}", grouped, (tokens, hidden, inner, experts, chosen))
            yield Case("moe", f"{name} {tokens}", moe, (tokens, hidden, inner, experts, chosen))


def few_rows_cases(seed: int) -> Iterator[Case]:
    """Linear layers of real models, for up to 16 tokens."""
    draw = random.Random(seed)
    kinds = [
        *[("few_rows", linear, None)] * 2,
        ("few_rows_int8", linear, _int8),
        ("few_rows_mxfp4", linear, _mxfp4),
        *(("few_rows_int4", int4, layout) for layout in ("K-major", "GPTQ")),
    ]
    for (group, make, kind), is_one_token in itertools.product(kinds, (True, False) * 4):
        n, k = draw.sample([draw.choice(HIDDEN), draw.choice(draw.choice((HIDDEN, WIDE)))], 2)
        m = 1 if is_one_token else draw.randint(2, 16)
        yield Case(group, f"{m}x{n}x{k}" + f" {kind}" * (make is int4), make, (m, n, k, kind))
