"""GEMMs that are drawn from a seed: those of models' layers, and ragged ones."""

import math
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

# Hidden, feed-forward and fused projection widths of BERT, GPT-2, ViT, Llama, Mistral, Qwen and DeepSeek.
HIDDEN = (768, 1024, 1280, 1536, 2048, 2560, 3072, 3584, 4096, 5120, 7168, 8192)
WIDE = (2304, 3072, 4608, 6144, 8960, 11008, 12288, 13824, 14336, 18944, 28672)
MOST_FLOP = 10**12


class Size(NamedTuple):
    m: int
    n: int
    k: int
    layout: str  # of A and B: R for row-major, and C for column-major

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k} {self.layout}"


def between(draw: random.Random, least: int, most: int, multiple: int = 1) -> int:
    """Uniform in its logarithm."""
    return max(round(math.exp(draw.uniform(math.log(least), math.log(most))) / multiple), 1) * multiple


def layer(draw: random.Random) -> Size:
    """A linear layer's forward pass for any number of tokens, or one of its gradients."""
    tokens = between(draw, 1, 256) if draw.random() < 0.3 else between(draw, 256, 16384, draw.choice((1, 8, 128)))
    features = [draw.choice(HIDDEN), draw.choice(draw.choice((HIDDEN, WIDE)))]
    draw.shuffle(features)
    forward, of_input = Size(tokens, *features, "RC"), Size(tokens, *features, "RR")
    return draw.choice((forward, forward, of_input, Size(*features, max(tokens, 256), "CR")))


def ragged(draw: random.Random) -> Size:
    """Most have rows of whole 16 bytes, as a framework would pad them."""
    multiple = draw.choice((8,) * 7 + (64, 64, 1))
    return Size(*(between(draw, 128, 10000, multiple) for _ in "mnk"), draw.choice(("RR", "RC", "CR", "CC")))


def lopsided(draw: random.Random) -> Size:
    """Decoding, a small product, a 1x1 convolution with few channels, or the gradient of one."""
    few, many = [between(draw, 16, 768, 8) for _ in "12"], between(draw, 4096, 400_000, 8)
    decoding = between(draw, 1, 64), draw.choice(HIDDEN), draw.choice(HIDDEN + WIDE[:9])
    small = between(draw, 64, 1024), *(between(draw, 128, 5000, draw.choice((8, 64))) for _ in "nk")
    return Size(*draw.choice((decoding, small, small, (many, *few), (*few, many // 32 * 8))), "RC")


def sizes(seed: int, count: int, kinds: Sequence[Callable[[random.Random], Size]] = (layer, ragged)) -> list[Size]:
    draw, found = random.Random(seed), []
    while len(found) < count:
        size = kinds[len(found) % len(kinds)](draw)
        if 2 * size.m * size.n * size.k <= MOST_FLOP:
            found.append(size)
    return found
