"""A Llama-3-8B layer as people write it by hand, with none of the masks and copies of transformers."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH, INNER, HEADS, SHARED_HEADS, HEAD = 4096, 14336, 32, 8, 128


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = (nn.RMSNorm(WIDTH, 1e-5) for _ in range(2))
        self.q, self.k, self.v, self.o = (
            nn.Linear(WIDTH, heads * HEAD, bias=False) for heads in (HEADS, SHARED_HEADS, SHARED_HEADS, HEADS)
        )
        self.gate, self.up = (nn.Linear(WIDTH, INNER, bias=False) for _ in range(2))
        self.down = nn.Linear(INNER, WIDTH, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cache: list[Tensor] | None, at: Tensor | None) -> Tensor:
        normed, mask = self.attention_norm(x), None
        q, k, v = (f(normed).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        if cache:
            k, v = cache[0].index_copy_(2, at, k), cache[1].index_copy_(2, at, v)
            mask = torch.arange(k.shape[2], device=x.device) <= at[:, None]
        heads = F.scaled_dot_product_attention(q, k, v, mask, is_causal=not cache, enable_gqa=True)
        x = x + self.o(heads.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Layers(nn.ModuleList):
    def __init__(self, count: int) -> None:
        super().__init__(Layer() for _ in range(count))

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, caches: list | None = None, at: Tensor | None = None
    ) -> Tensor:
        """With caches, `x` is the one token at that position."""
        for i, layer in enumerate(self):
            x = layer(x, cos, sin, caches and caches[i], at)
        return x
