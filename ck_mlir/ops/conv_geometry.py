"""A convolution's layouts and windows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ck_mlir.arguments import as_integer, refuse
from ck_mlir.errors import OperandError
from ck_mlir.signature import MAX_EXTENT

# The input's layout gives the weight's and the output's. S stands for the image's axes, F for the filter's.
_STYLES = (
    ("NSGC", "GKFC", "NSGK"),
    ("GNSC", "GKFC", "GNSK"),
    ("NGCS", "GKFC", "NGKS"),
    ("NSC", "KFC", "NSK"),
    ("NCS", "KCF", "NKS"),
)
LAYOUTS = {
    style[0].replace("S", image): tuple(x.replace("S", image).replace("F", taps) for x in style)
    for image, taps in (("W", "X"), ("HW", "YX"), ("DHW", "ZYX"))
    for style in _STYLES
}
_TAP_OF = {"D": "Z", "H": "Y", "W": "X"}


@dataclass(frozen=True)
class Window:
    """One spatial axis. Tap f of output o reads input `o * stride + f * dilation - left`."""

    axis: str
    size: int
    taps: int
    stride: int
    dilation: int
    left: int
    right: int

    @property
    def tap_axis(self) -> str:
        return _TAP_OF[self.axis]

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def outputs(self) -> int:
        return (self.left + self.size + self.right - self.reach) // self.stride + 1

    @property
    def spare(self) -> int:
        """How much longer the input is than a stride for each output."""
        return self.size - self.outputs * self.stride


@dataclass(frozen=True)
class Geometry:
    """`channels` (C) and `filters` (K) are per group."""

    layout: str
    batch: int
    groups: int
    channels: int
    filters: int
    windows: tuple[Window, ...]
    run_time_axes: str = ""  # their sizes here only stand in for those of a call

    def like(self, shape: Sequence[int], layout: str) -> Geometry:
        """With the run-time sizes that a call's input or output has."""
        sizes = {axis: size for axis, size in zip(layout, shape, strict=True) if axis in self.run_time_axes}

        def resized(w: Window) -> Window:
            size = sizes[w.axis] if layout == self.layout else sizes[w.axis] * w.stride + w.spare
            return replace(w, size=size)

        windows = tuple(resized(w) if w.axis in sizes else w for w in self.windows)
        return replace(self, batch=sizes.get("N", self.batch), windows=windows)

    @property
    def weight_layout(self) -> str:
        return LAYOUTS[self.layout][1]

    @property
    def output_layout(self) -> str:
        return LAYOUTS[self.layout][2]

    @property
    def output_shape(self) -> tuple[int, ...]:
        filters = self.filters * (1 if "G" in self.layout else self.groups)
        sizes = {"N": self.batch, "G": self.groups, "K": filters} | {w.axis: w.outputs for w in self.windows}
        return tuple(sizes[axis] for axis in self.output_layout)

    @property
    def labels(self) -> list[list[str]]:
        """For the input, the weight and the output: the letter of each axis that einsum could label, else ""."""
        plain = "NGCK" if "G" in self.layout or self.groups == 1 else "N"
        return [[axis if axis in plain else "" for axis in layout] for layout in LAYOUTS[self.layout]]


def grouped_layout(layout: str) -> str:
    """The layout once the group is split from the channel axis that holds it."""
    channel = "K" if "K" in layout else "C"
    return layout if "G" in layout else layout.replace(channel, f"G{channel}")


def describe_geometry(
    layout: str, x_shape: Any, w_shape: Any, stride: Any, padding: Any, dilation: Any, groups: int | None
) -> Geometry:
    if not isinstance(layout, str) or layout not in LAYOUTS:
        raise OperandError(f"layout={layout!r} is not known. Use one of {', '.join(LAYOUTS)}.")
    x, w = _sizes(x_shape, layout, "the input"), _sizes(w_shape, LAYOUTS[layout][1], "the weight")
    if groups is not None:
        groups = _whole(groups, "groups", least=1)
    if "G" in layout:
        if x["G"] != w["G"] or groups not in (None, x["G"]):
            told = "" if groups is None else f", and groups={groups}"
            raise OperandError(f"axis G has size {x['G']} in the input and {w['G']} in the weight{told}.")
        groups, together = x["G"], 1
    else:
        groups = together = groups or 1
    if x["C"] != w["C"] * together:
        each = f" for each of {groups} groups" if together > 1 else ""
        raise OperandError(
            f"axis C has {x['C']} channels in the input ({layout}) but {w['C']} in the weight "
            f"({LAYOUTS[layout][1]}){each}. Check layout= and groups=."
        )
    if w["K"] % together:
        raise OperandError(f"axis K has {w['K']} filters, which groups={groups} does not divide.")
    axes = [axis for axis in layout if axis in _TAP_OF]
    settings = (per_axis(value, name, axes) for value, name in ((stride, "stride"), (dilation, "dilation")))
    windows = tuple(
        _window(axis, x[axis], w[_TAP_OF[axis]], *values)
        for axis, *values in zip(axes, *settings, per_axis(padding, "padding", axes), strict=True)
    )
    return Geometry(layout, x["N"], groups, w["C"], w["K"] // together, windows)


def _window(axis: str, size: int, taps: int, stride: Any, dilation: Any, padding: Any) -> Window:
    window = Window(
        axis,
        size,
        _whole(taps, f"the filter's size on axis {axis}", least=1),
        _whole(stride, f"the stride on axis {axis}", least=1),
        _whole(dilation, f"the dilation on axis {axis}", least=1),
        *padding_sides(padding, axis),
    )
    padded = _whole(window.left + size + window.right, f"the padded input on axis {axis}", least=0)
    if window.reach > padded:
        raise OperandError(
            f"on axis {axis} the filter reaches over {window.reach} positions ({taps} taps, dilation "
            f"{dilation}), but the padded input has {padded}. Add padding, or use a smaller filter."
        )
    return window


def _sizes(shape: Any, layout: str, what: str) -> dict[str, int]:
    if not isinstance(shape, list | tuple) or len(shape) != len(layout):
        raise OperandError(f"{what} has shape {shape!r}, but its layout {layout} has {len(layout)} axes.")
    return {axis: _whole(size, f"axis {axis} of {what}", least=0) for axis, size in zip(layout, shape, strict=True)}


def per_axis(value: Any, name: str, axes: Sequence[str]) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * len(axes)
    if len(value) != len(axes):
        raise OperandError(f"{name}={value!r} must be an int, or have one entry for each of {', '.join(axes)}.")
    return value


def padding_sides(padding: Any, axis: str) -> list[int]:
    sides = padding if isinstance(padding, list | tuple) else (padding, padding)
    if len(sides) != 2:
        refuse(padding, f"the padding on axis {axis}", "an integer or a (left, right) pair")
    return [_whole(side, f"the padding on axis {axis}", least=0) for side in sides]


def _whole(value: Any, what: str, least: int) -> int:
    return as_integer(value, what, least, MAX_EXTENT)
