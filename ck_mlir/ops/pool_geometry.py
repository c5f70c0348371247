"""A pooling's windows: which inputs each covers, which of them cover an input, and what an average divides by."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ck_mlir.arguments import as_flag, as_integer, refuse
from ck_mlir.dtypes import i32
from ck_mlir.errors import OperandError
from ck_mlir.ops.conv_geometry import Window, padding_sides, per_axis
from ck_mlir.ops.rows import CHANNEL_AXES, check_choice, check_tensor
from ck_mlir.signature import MAX_EXTENT
from ck_mlir.tracing import Traced, windows
from ck_mlir.tracing.steps import Shape, product
from ck_mlir.tracing.traced import Size, refuse_run_time


@dataclass(frozen=True)
class Pooling:
    shape: Shape  # of the input
    windows: Mapping[int, Window]  # by axis
    ceil_mode: bool  # a last window may reach past the padding

    @classmethod
    def describe(
        cls,
        shape: Shape,
        layout: Any,
        window: Any,
        stride: Any,
        padding: Any,
        dilation: Any,
        ceil_mode: Any,
        layouts: Iterable[str] = CHANNEL_AXES,
    ) -> Pooling:
        check_choice(layout, "layout", [name for name in layouts if name != "NC"])
        if len(shape) != len(layout):
            raise OperandError(f"the input has shape {shape}, but {layout} has {len(layout)} axes. Check layout=.")
        image = [letter for letter in layout if letter not in "NGC"]
        settings = {"window": window, "stride": window if stride is None else stride, "dilation": dilation}
        columns = [
            [
                as_integer(x, f"the {name} on axis {letter}", 1, MAX_EXTENT)
                for letter, x in zip(image, per_axis(value, name, image), strict=True)
            ]
            for name, value in settings.items()
        ]
        windows = {}
        for letter, sides, *steps in zip(image, per_axis(padding, "padding", image), *columns, strict=True):
            size = shape[layout.index(letter)]
            size = size if isinstance(size, int) else refuse_run_time(size, "a window")
            windows[layout.index(letter)] = Window(letter, size, *steps, *padding_sides(sides, letter))
        pooling = cls(shape, windows, as_flag(ceil_mode, "ceil_mode"))
        for axis, w in windows.items():
            if pooling.outputs(axis) < 1 or w.size == 0:
                raise OperandError(
                    f"on axis {w.axis} the window reaches over {w.reach} positions, but the input has {w.size}, and "
                    f"{w.left + w.right} of padding. Use a smaller window, or add padding."
                )
            as_integer(w.size + sum(pooling.padding(axis)), f"the padded input on axis {w.axis}", most=MAX_EXTENT)
        return pooling

    @classmethod
    def for_result(cls, dy: Traced, input_shape: Any, layout: Any, *settings: Any) -> Pooling:
        given = input_lengths(input_shape, "pool")
        pooling = cls.describe(given, layout, *settings)
        # The batch and the channels are dy's, which may be left to run time.
        loose = {axis: n for axis, n in enumerate(dy.lengths) if not isinstance(n, int) and axis not in pooling.windows}
        pooling = cls(tuple(loose.get(axis, n) for axis, n in enumerate(given)), pooling.windows, pooling.ceil_mode)
        expected = tuple(
            pooling.outputs(axis) if axis in pooling.windows else n for axis, n in enumerate(pooling.shape)
        )
        check_tensor(dy, "dy", expected, f"which is what these windows make of input_shape={given}")
        own = tuple(n if axis in pooling.windows else dy.lengths[axis] for axis, n in enumerate(given))
        return cls(own, pooling.windows, pooling.ceil_mode)

    def outputs(self, axis: int) -> int:
        w = self.windows[axis]
        has_rest = (w.left + w.size + w.right - w.reach) % w.stride > 0
        return w.outputs + (self.ceil_mode and has_rest and w.outputs * w.stride < w.left + w.size)

    def padding(self, axis: int) -> tuple[int, int]:
        """With what a last window reaches past it."""
        if (w := self.windows.get(axis)) is None:
            return 0, 0
        return w.left, max(w.right, (self.outputs(axis) - 1) * w.stride + w.reach - w.left - w.size)

    def slide(self, x: Traced, filler: float) -> Any:
        """The windows over `x`. Their taps are new axes at the end."""
        padded: Any = np.pad(x, [self.padding(axis) for axis in range(x.ndim)], constant_values=filler)
        return windows(padded, {axis: (w.taps, w.stride, w.dilation) for axis, w in self.windows.items()})

    def divisor(self, outputs: Mapping[int, Any], counts_padding: bool) -> Any:
        """The number of taps that an average counts, at these positions of the output."""

        def counted(axis: int, w: Window) -> Any:
            first, end = (0, w.left + w.size + w.right) if counts_padding else (w.left, w.left + w.size)
            if first == 0 and (self.outputs(axis) - 1) * w.stride + w.reach <= end:
                return w.taps
            gaps = (np.maximum(limit - outputs[axis] * w.stride, 0) for limit in (first, end))
            before, up_to_end = (np.minimum((gap + (w.dilation - 1)) // w.dilation, w.taps) for gap in gaps)
            return (up_to_end - before).astype(i32)

        return functools.reduce(operator.mul, map(counted, self.windows, self.windows.values()))

    def most_covering(self, axis: int) -> int:
        """How many windows can cover one input."""
        return min(math.ceil(self.windows[axis].reach / self.windows[axis].stride), self.outputs(axis))

    def covering(self, axis: int, position: Any, back: Any) -> tuple[Any, Any]:
        """The window that lies `back` before the last to start by `position`, and whether it has a tap there."""
        w = self.windows[axis]
        output = np.minimum((position + w.left) // w.stride, self.outputs(axis) - 1) - back
        distance = position + w.left - output * w.stride
        covers = (output >= 0) & (distance < w.reach)
        if w.dilation > 1:
            covers = covers & (np.maximum(distance, 0) % w.dilation == 0)
        return np.maximum(output, 0), covers

    def index_of(self, positions: Sequence[Traced], is_global: bool) -> Traced:
        """The number of the input at those positions, in its image or in the whole tensor."""
        first, *others = axes = range(len(self.shape)) if is_global else self.windows
        if isinstance(total := product([self.shape[axis] for axis in axes]), int) and total > MAX_EXTENT:
            raise OperandError(f"indices would count {total} elements; the limit is {MAX_EXTENT}. Split the call.")
        index = positions[first]
        for axis in others:
            index = index * index.tape.index(self.shape[axis]) + positions[axis]
        return index.astype(i32)

    def random_indices(self, shape: Sequence[int], are_global: bool, random: np.random.Generator) -> np.ndarray:
        """For a result of `shape`, the index of some element of each window."""
        positions, lengths = list(np.indices(shape)), list(shape)
        for axis, w in self.windows.items():
            start = positions[axis] * w.stride - w.left
            taps = random.integers(w.taps, size=shape).clip(-(start // w.dilation), (w.size - 1 - start) // w.dilation)
            positions[axis], lengths[axis] = start + taps * w.dilation, w.size
        axes = range(len(shape)) if are_global else self.windows
        return np.ravel_multi_index([positions[i] for i in axes], [max(lengths[i], 1) for i in axes], mode="clip")


def input_lengths(input_shape: Any, forward: str) -> Shape:
    """A gradient's `input_shape`. In a fused function it may be a traced tensor's shape."""
    if not isinstance(input_shape, list | tuple):
        refuse(input_shape, "input_shape", f"the shape of {forward}'s input")
    return tuple(n.length if isinstance(n, Size) else as_integer(n, "a length of input_shape") for n in input_shape)
