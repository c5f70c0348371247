"""A ResNet bottleneck block as four fused convolutions, compared with torch.

python examples/resnet_bottleneck.py [DEVICE]
"""

import sys

import torch
from torch import nn

import ck_mlir as ck


def bias_relu(c, bias):
    return ck.relu(c + bias)


def bottleneck(x, layers, stride, device):
    """`layers` holds the weight and bias of each convolution, with batch norm folded in."""
    narrow, spatial, widen, project = layers
    options = {"layout": "NCHW", "device": device}
    y = ck.conv(x, *narrow, epilogue=bias_relu, **options)
    y = ck.conv(y, *spatial, stride=stride, padding=1, epilogue=bias_relu, **options)
    shortcut = ck.conv(x, *project, stride=stride, epilogue=lambda c, bias: c + bias, **options)
    return ck.conv(y, *widen, shortcut, epilogue=lambda c, bias, shortcut: ck.relu(c + bias + shortcut), **options)


@torch.no_grad()
def main(device="emulator:gfx942"):
    torch.manual_seed(0)
    convs = nn.Conv2d(64, 32, 1), nn.Conv2d(32, 32, 3, 2, 1), nn.Conv2d(32, 128, 1), nn.Conv2d(64, 128, 1, 2)
    x = torch.randn(2, 64, 14, 14)
    expected = (convs[2](convs[1](convs[0](x).relu()).relu()) + convs[3](x)).relu()

    def channels_last(tensor):
        return tensor.half().contiguous(memory_format=torch.channels_last)

    layers = [(channels_last(conv.weight), conv.bias.half()) for conv in convs]
    y = bottleneck(channels_last(x), layers, 2, device)
    torch.testing.assert_close(y.float(), expected, rtol=2e-3, atol=2e-3)
    print(f"The block agrees with torch on {device}; largest difference {(y - expected).abs().max():.1e}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
