"""The attention problems that gpu.py times: those of Llama, and others drawn from a seed. The peer is cuDNN."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from problem import Case, Problem, normal
from torch.nn.attention import SDPBackend, sdpa_kernel

import ck_mlir as ck
from ck_mlir.verification.samples import sizes_of

PAGE = 16
# The weights are rounded to bf16, which shows in rows that average few keys and are far above the mean.
TOLERANCE = 0.25
Heads = tuple[int, int]  # of the queries, and of the keys


def _sdpa(backend: SDPBackend, *tensors: torch.Tensor, causal: bool = False) -> torch.Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(*tensors, is_causal=causal, enable_gqa=True)


def _in_f32(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool = False) -> torch.Tensor:
    k, v = (x.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    return F.scaled_dot_product_attention(q.float(), k, v, is_causal=causal)


def _peers(call: Callable[[SDPBackend], Callable[[], Any]]) -> dict[str, Any]:
    return {"peers": {"cuDNN": call(SDPBackend.CUDNN_ATTENTION)}, "others": {"flash": call(SDPBackend.FLASH_ATTENTION)}}


def _eager(problem: Problem) -> Problem:
    """With run-time sizes, ours is the one schedule that an eager call of these sizes gets."""
    signature = problem.op._signature
    sizes = {x: n for x, n in sizes_of(signature, problem.arguments).items() if x in signature.free_sizes}
    return replace(problem, default=lambda: ck.compile(problem.op, sizes=sizes or None))


def _operands(batch: int, heads: Heads, queries: int, keys: int, size: int) -> list[torch.Tensor]:
    """As a model holds them: [batch, sequence, heads, size] in memory."""
    shapes = (queries, heads[0]), (keys, heads[1]), (keys, heads[1])
    return [normal(batch, *shape, size, dtype=torch.bfloat16).transpose(1, 2) for shape in shapes]


def prefill(batch: int, heads: Heads, length: int, size: int, causal: bool, dynamic: str = "") -> Problem:
    tensors = _operands(batch, heads, length, length, size)
    out, flop = torch.empty_like(tensors[0]), 4 * batch * heads[0] * length * length * size // (1 + causal)
    op = ck.Attention.like(*tensors, causal=causal, out=out, dynamic=dynamic)
    peers = _peers(lambda backend: lambda: _sdpa(backend, *tensors, causal=causal))
    return _eager(
        Problem(op, tuple(tensors), out, lambda: _in_f32(*tensors, causal), flop=flop, tolerance=TOLERANCE, **peers)
    )


def varlen(heads: Heads, lengths: Sequence[int]) -> Problem:
    """Causal. The peers take the sequences one by one."""
    padded, starts = _operands(1, heads, sum(lengths), sum(lengths), 128), [0, *itertools.accumulate(lengths)]
    each = [[x[:, :, start:stop] for x in padded] for start, stop in itertools.pairwise(starts)]
    offsets = torch.tensor(starts, dtype=torch.int32, device="cuda")
    arguments = (*(x[0].transpose(0, 1) for x in padded), offsets, offsets)
    out, flop = torch.empty_like(arguments[0]), sum(2 * heads[0] * n * n * 128 for n in lengths)
    op = ck.VarlenAttention.like(*arguments, causal=True, out=out, dynamic="bmn")
    peers = _peers(lambda backend: lambda: [_sdpa(backend, *x, causal=True) for x in each])

    def expected() -> torch.Tensor:
        return torch.cat([_in_f32(*x, True) for x in each], 2)[0].transpose(0, 1)

    return _eager(Problem(op, arguments, out, expected, flop=flop, tolerance=TOLERANCE, **peers))


def decode(batch: int, heads: Heads, length: int, size: int = 128, cache: torch.dtype = torch.bfloat16) -> Problem:
    """Ours reads shuffled pages. The peers read dense tensors in bf16."""
    q, *dense = (x.contiguous() for x in _operands(batch, heads, 1, length, size))
    dense, width = [x.to(cache).to(q.dtype) for x in dense], -(-length // PAGE)
    table = torch.randperm(batch * width, device="cuda").view(batch, width)
    caches = [x.new_empty(batch * width, PAGE, heads[1], size) for x in dense]
    for pages, x in zip(caches, dense, strict=True):
        pages[table] = F.pad(x.transpose(1, 2), (0, 0, 0, 0, 0, -length % PAGE)).view(batch, width, *pages.shape[1:])
    lengths = torch.full((batch,), length, dtype=torch.int32, device="cuda")
    arguments = (q.view(batch, 1, heads[0], size), *(x.to(cache) for x in caches), table.int(), lengths)
    out = torch.empty_like(arguments[0])
    op = ck.PagedAttention.like(*arguments, out=out, dynamic="bn")
    peers = _peers(lambda backend: lambda: _sdpa(backend, q, *dense))

    def expected() -> torch.Tensor:
        return _in_f32(q.view(batch, heads[1], -1, size), *dense).reshape(out.shape)

    return _eager(Problem(op, arguments, out, expected, tolerance=0.03, **peers))


def backward(batch: int, heads: Heads, length: int, size: int, causal: bool) -> Problem:
    tensors = _operands(batch, heads, length, length, size)
    leaves, do = [x.detach().requires_grad_() for x in tensors], torch.randn_like(tensors[0])
    o, lse = torch.ops.aten._scaled_dot_product_flash_attention(*tensors, is_causal=causal)[:2]
    arguments, out = (do, *tensors, o, lse), tuple(map(torch.empty_like, tensors))
    op = ck.AttentionBackward.like(*arguments, causal=causal, out=out)

    def gradients(backend: SDPBackend) -> Callable[[], Any]:
        result = _sdpa(backend, *leaves, causal=causal)
        return lambda: torch.autograd.grad(result, leaves, do, retain_graph=True)

    def expected() -> Any:
        return torch.autograd.grad(_in_f32(*leaves, causal), leaves, do.float())

    flop = 10 * batch * heads[0] * length * length * size // (1 + causal)
    return Problem(op, arguments, out, expected, flop=flop, tolerance=2 * TOLERANCE, **_peers(gradients))


def attention_cases(seed: int) -> Iterator[Case]:
    draw = random.Random(seed)

    def named(batch: int, heads: Heads, length: int, size: int = 128, causal: bool = False, dynamic: str = "") -> str:
        return f"{batch}x{heads[0]}/{heads[1]}x{length}x{size}" + ", causal" * causal + ", run-time" * bool(dynamic)

    def heads() -> Heads:
        return draw.choice([(32, 8), (64, 8), (28, 4), (16, 16), (40, 8), (24, 8)])

    def drawn(size: int) -> tuple[int, Heads, int, int, bool]:
        length = round(2 ** draw.uniform(10, 13.5))
        return max(round(2 ** draw.uniform(13, 14.5) / length), 1), heads(), length, size, draw.random() < 0.7

    llama = [(1, (32, 8), 8192, 128, True), (4, (32, 8), 2048, 128, True), (4, (16, 16), 4096, 128, False)]
    for settings in (*llama, (1, (64, 8), 4096, 128, True), *((*drawn(128), "mn" * (i % 2)) for i in range(8))):
        yield Case("prefill", named(*settings), prefill, settings)
    for settings in map(drawn, (64, 64, 64, 96, 256, 256)):
        yield Case("prefill_other_heads", named(*settings), prefill, settings)
    for count in (4, 24):
        lengths = [round(draw.uniform(0.1, 1.9) * 16384 / count) for _ in range(count)]
        yield Case("varlen", f"{count} sequences, {sum(lengths)} tokens", varlen, ((32, 8), lengths))
    steps = [(1, (32, 8), 32768), (8, (32, 8), 8192), (32, (32, 8), 8192), (64, (64, 8), 2048)]
    steps += [(round(2 ** draw.uniform(0, 6)), heads(), round(2 ** draw.uniform(11, 14.5))) for _ in range(8)]
    steps = [(batch, both, min(length, 2**22 // (batch * both[1]))) for batch, both, length in steps]  # 2 GiB
    for step in steps:
        yield Case("decode", named(*step), decode, step)
    for step in steps[1:3]:
        yield Case("decode_fp8", named(*step), decode, (*step, 128, torch.float8_e4m3fn))
    for settings in (*llama, *map(drawn, (128, 128, 128, 64))):
        yield Case("attention_backward", named(*settings), backward, settings)
