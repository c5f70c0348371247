"""Convolutions that gpu.py times against cuDNN: layers of real networks drawn from a seed, and known cliffs."""

import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from problem import Case, Problem, normal

import ck_mlir as ck

DIRECTIONS = "forward", "data", "weight"
DRAWN = 60


class Layer(NamedTuple):
    channels: int
    filters: int
    shrink: int  # how many times smaller its input is than the network's
    taps: int = 3
    stride: int = 1
    groups: int = 1


def _bottlenecks(widths: tuple[int, ...], groups: int) -> Iterator[Layer]:
    yield Layer(3, 64, 1, 7, 2)
    for stage, width in enumerate(widths):
        shrink, channels = 4 << stage, 256 << stage
        yield from (Layer(channels, width, shrink, 1), Layer(width, channels, shrink, 1))
        yield Layer(width, width, shrink, groups=groups)
        if stage:
            yield Layer(width, width, shrink // 2, stride=2, groups=groups)


def _inverted_residuals(*stages: tuple[int, int, int]) -> Iterator[Layer]:
    """Each stage has its channels, taps and stride."""
    yield from (Layer(3, 32, 1, stride=2), Layer(32, 32, 2, groups=32))
    before, shrink = 16, 2
    for channels, taps, stride in stages:
        yield from (
            Layer(before, 6 * before, shrink, 1),
            Layer(6 * before, 6 * before, shrink, taps, stride, 6 * before),
        )
        before, shrink = channels, shrink * stride
        yield from (Layer(6 * before, 6 * before, shrink, taps, 1, 6 * before), Layer(6 * before, before, shrink, 1))


def _convnext() -> Iterator[Layer]:
    yield Layer(3, 96, 1, 4, 4)
    for stage in range(4):
        width, shrink = 96 << stage, 4 << stage
        yield from (Layer(width, width, shrink, 7, 1, width), Layer(width, 4 * width, shrink, 1))
        if stage < 3:
            yield Layer(width, 2 * width, shrink, 2, 2)


def _regnet(widths: tuple[int, ...], group: int) -> Iterator[Layer]:
    for stage, width in enumerate(widths):
        shrink, groups = 4 << stage, width // group
        yield from (Layer(width, width, shrink // 2, 3, 2, groups), Layer(width, width, shrink, groups=groups))
        yield Layer(width, width, shrink, 1)


def _plain(widths: tuple[int, ...], stride: int) -> Iterator[Layer]:
    for stage, width in enumerate(widths):
        yield Layer(width, width, 1 << stage)
        yield from (Layer(width, after, 1 << stage, 3, stride) for after in widths[stage + 1 : stage + 2])


# Each network's layers, the sizes of its input, and its batches.
NETWORKS = {
    "ResNet-50": ([*_bottlenecks((64, 128, 256, 512), 1)], (160, 224, 288), (32, 64, 128, 256)),
    "ResNeXt-50": ([*_bottlenecks((128, 256, 512, 1024), 32)], (160, 224, 288), (32, 64, 128)),
    "MobileNetV2": (
        [*_inverted_residuals((24, 3, 2), (32, 3, 2), (64, 3, 2), (96, 3, 1), (160, 3, 2))],
        (192, 224, 256),
        (64, 128, 256),
    ),
    "EfficientNet-B0": (
        [*_inverted_residuals((24, 3, 2), (40, 5, 2), (80, 3, 2), (112, 5, 1), (192, 5, 2))],
        (224, 256, 288),
        (32, 64, 128),
    ),
    "ConvNeXt-T": ([*_convnext()], (224, 288, 384), (32, 64, 128)),
    "RegNetY-800MF": ([*_regnet((64, 128, 320, 768), 16)], (224, 288), (64, 128, 256)),
    "VGG-16": ([Layer(3, 64, 1), *_plain((64, 128, 256, 512), 1)], (160, 224), (16, 32, 64)),
    "Stable Diffusion": ([*_plain((320, 640, 1280), 2)], (64, 96, 128), (2, 4, 8, 16)),
}


def convolution(
    direction: str, batch: int, size: int, layer: Layer, channels_last: bool = True, dynamic: str = ""
) -> Problem:
    def image(*shape: int) -> torch.Tensor:
        tensor = normal(*shape, dtype=torch.bfloat16)
        return tensor.contiguous(memory_format=torch.channels_last) if channels_last else tensor

    channels, filters, shrink, taps, stride, groups = layer
    size, padding = size // shrink, (taps - 1) // 2 * (taps % 2)
    x, w = image(batch, channels, size, size), image(filters, channels // groups, taps, taps)
    y = image(batch, filters, *[(size + 2 * padding - taps) // stride + 1] * 2)
    window = {"stride": stride, "padding": padding, "groups": groups}

    def in_torch(x: Any, w: Any, y: Any) -> Any:
        if direction == "forward":
            return F.conv2d(x, w, **window)
        wanted, settings = [direction == "data", direction == "weight", False], ([stride] * 2, [padding] * 2, [1, 1])
        return torch.ops.aten.convolution_backward(y, x, w, None, *settings, False, [0, 0], groups, wanted)[wanted[1]]

    kind, arguments, like, shape = {
        "forward": (ck.Conv, (x, w), y, {}),
        "data": (ck.ConvBackwardData, (y, w), x, {"input_shape": x.shape}),
        "weight": (ck.ConvBackwardWeight, (x, y), w, {"weight_shape": w.shape}),
    }[direction]
    out = torch.empty_like(like)
    op = kind.like(*arguments, **shape, **window, layout="NCHW", out=out, dynamic=dynamic)
    peers, flop = {"cuDNN": lambda: in_torch(x, w, y)}, 2 * y.numel() * w[0].numel()
    return Problem(op, arguments, out, lambda: in_torch(x.float(), w.float(), y.float()), peers, flop)


def _case(group: str, direction: str, batch: int, size: int, layer: Layer, *more: Any, prefix: str = "") -> Case:
    channels, filters, shrink, taps, stride, groups = layer
    name = f"{prefix}{batch}x{channels}x{size // shrink}x{size // shrink} to {filters}, {taps}x{taps}/{stride}"
    name += f" in {groups} groups" * (groups > 1) + f", {direction}"
    return Case(group, name, convolution, (direction, batch, size, layer, *more))


def conv_cases(seed: int) -> Iterator[Case]:
    for layer in Layer(256, 256, 1), Layer(384, 384, 1, groups=384):
        yield _case("conv_cliffs", "forward", 64, 28, layer, True, "nhw", prefix="run-time sizes, ")
    for direction in DIRECTIONS:
        yield _case("conv_cliffs", direction, 64, 28, Layer(384, 384, 1, groups=384))
        yield _case("conv_cliffs", direction, 64, 28, Layer(256, 256, 1, groups=32))
        yield _case("conv_cliffs", direction, 64, 28, Layer(256, 256, 1), False, prefix="NCHW ")
        yield _case("conv_cliffs", direction, 256, 224, Layer(3, 64, 1, 7, 2))
    for channels in 160, 320:
        yield _case("conv_cliffs", "forward", 8, 64, Layer(channels, channels, 1))
    draw = random.Random(seed)
    for number in range(DRAWN):
        name, (layers, sizes, batches) = draw.choice(list(NETWORKS.items()))
        settings = DIRECTIONS[number % 3], draw.choice(batches), draw.choice(sizes), draw.choice(layers)
        yield _case("conv_networks", *settings, prefix=f"{name} ")
