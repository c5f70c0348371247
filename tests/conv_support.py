"""Convolutions to test with, and what they should give."""

import math

import ck_mlir as ck
from ck_mlir.ops import conv_reference
from ck_mlir.ops.conv_geometry import LAYOUTS, describe_geometry
from support import assert_close, f16, random, reseed, wide

DIRECTIONS = ("forward", "data", "weight")


class Problem:
    """Operands in a layout, and the results by numpy."""

    def __init__(self, layout, n, g, c, k, image, taps, dtype=f16, **window):
        hidden = 1 if "G" in layout else g
        self.layout, self.keywords = layout, {"layout": layout, "groups": g, **window}
        x_sizes = {"N": n, "G": g, "C": c * hidden, **dict(zip("DHW"[-len(image) :], image, strict=True))}
        w_sizes = {"G": g, "K": k * hidden, "C": c, **dict(zip("ZYX"[-len(taps) :], taps, strict=True))}
        self.x = random(*(x_sizes[axis] for axis in layout), dtype=dtype)
        self.w = random(*(w_sizes[axis] for axis in LAYOUTS[layout][1]), dtype=dtype)
        settings = (window.get(name, default) for name, default in (("stride", 1), ("padding", 0), ("dilation", 1)))
        self.geometry = describe_geometry(layout, self.x.shape, self.w.shape, *settings, g)
        self.dy = random(*self.geometry.output_shape, dtype=dtype)
        self.terms = math.prod(taps) * max(c, k) + self.dy.size // (g * k)

    def expected(self, direction):
        x, w, dy = wide(self.x, self.w, self.dy)
        if direction == "forward":
            return conv_reference.forward(self.geometry, x, w)
        if direction == "data":
            return conv_reference.backward_data(self.geometry, dy, w)
        return conv_reference.backward_weight(self.geometry, x, dy)

    def _call(self, direction):
        return {
            "forward": (ck.conv, ck.Conv, (self.x, self.w), {}),
            "data": (ck.conv_backward_data, ck.ConvBackwardData, (self.dy, self.w), {"input_shape": self.x.shape}),
            "weight": (
                ck.conv_backward_weight,
                ck.ConvBackwardWeight,
                (self.x, self.dy),
                {"weight_shape": self.w.shape},
            ),
        }[direction]

    def operands(self, direction):
        return self._call(direction)[2]

    def op(self, direction, **options):
        _, kind, operands, shape = self._call(direction)
        return kind.like(*operands, **shape, **self.keywords, **options)

    def run(self, direction, **options):
        call, _, operands, shape = self._call(direction)
        return call(*operands, **shape, **self.keywords, **options)

    def check(self, direction, **options):
        assert_close(self.run(direction, **options), self.expected(direction), self.terms)

    def check_kernel(self, kernel, direction, device):
        result = kernel._run(self.operands(direction), None, device, poison=True)
        assert_close(result, self.expected(direction), self.terms)

    def resized(self, batch, strides):
        """The same convolution on another batch, of images that are longer by so many strides."""
        geometry, window = self.geometry, {x: y for x, y in self.keywords.items() if x not in ("layout", "groups")}
        image = [w.size + more * w.stride for w, more in zip(geometry.windows, strides, strict=False)]
        sizes = batch, geometry.groups, geometry.channels, geometry.filters, image, [w.taps for w in geometry.windows]
        return Problem(self.layout, *sizes, self.x.dtype, **window)


def draw_problem(seed, layout, dtype=f16, groups=(1, 2, 3), channels=(1, 3, 5, 8, 8, 16, 24), most_taps=3):
    draw, rank = reseed(seed), sum(axis in layout for axis in "DHW")

    def per_axis(most):
        return [int(x) for x in draw.integers(1, most + 1, rank)]

    taps, dilation, stride = per_axis(most_taps), per_axis(2), per_axis(3)
    padding = [tuple(map(int, draw.integers(0, 3, 2))) for _ in range(rank)]
    least = [max((f - 1) * d + 1 - sum(p), 1) for f, d, p in zip(taps, dilation, padding, strict=True)]
    image = [size + extra - 1 for size, extra in zip(least, per_axis((24, 8, 4)[rank - 1]), strict=True)]
    n, g = (int(x) for x in draw.integers(1, [4, len(groups) + 1]))
    c, k = (int(x) for x in draw.choice(channels, 2))
    return Problem(
        layout, n, groups[g - 1], c, k, image, taps, dtype, stride=stride, padding=padding, dilation=dilation
    )
