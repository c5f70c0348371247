"""Convolutions in numpy, one filter tap at a time.

The work is done with axes in the orders GN..C, GK..C and GN..K, whatever the layout.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ck_mlir.ops.conv_geometry import Geometry, grouped_layout


def forward(geometry: Geometry, x: np.ndarray, w: np.ndarray) -> np.ndarray:
    geometry = geometry.like(x.shape, geometry.layout)
    x, w = _padded(geometry, x), _regrouped(geometry, w, geometry.weight_layout)
    y = sum(np.einsum("gn...c,gkc->gn...k", x[read], w[tap], optimize=True) for tap, read in _taps(geometry))
    return _in_layout(np.asarray(y), geometry.output_layout)


def backward_data(geometry: Geometry, dy: np.ndarray, w: np.ndarray) -> np.ndarray:
    geometry = geometry.like(dy.shape, geometry.output_layout)
    dy, w = _regrouped(geometry, dy, geometry.output_layout), _regrouped(geometry, w, geometry.weight_layout)
    image = [window.left + window.size + window.right for window in geometry.windows]
    dx = np.zeros((*dy.shape[:2], *image, w.shape[-1]))
    for tap, read in _taps(geometry):
        dx[read] += np.einsum("gn...k,gkc->gn...c", dy, w[tap], optimize=True)
    unpadded = [slice(window.left, window.left + window.size) for window in geometry.windows]
    return _in_layout(dx[:, :, *unpadded], geometry.layout)


def backward_weight(geometry: Geometry, x: np.ndarray, dy: np.ndarray) -> np.ndarray:
    geometry = geometry.like(x.shape, geometry.layout)
    x, dy = _padded(geometry, x), _regrouped(geometry, dy, geometry.output_layout)
    dw = np.zeros((len(x), dy.shape[-1], *(w.taps for w in geometry.windows), x.shape[-1]))
    image = "dhw"[-len(geometry.windows) :]
    for tap, read in _taps(geometry):
        dw[tap] = np.einsum(f"gn{image}k,gn{image}c->gkc", dy, x[read], optimize=True)
    return _in_layout(dw, geometry.weight_layout)


def _taps(geometry: Geometry) -> Iterator[tuple[tuple[Any, ...], tuple[slice, ...]]]:
    """For each tap, its index in the weight and the part of the padded input that it reads."""
    for taps in itertools.product(*(range(window.taps) for window in geometry.windows)):
        read = [
            slice(tap * w.dilation, tap * w.dilation + (w.outputs - 1) * w.stride + 1, w.stride)
            for tap, w in zip(taps, geometry.windows, strict=True)
        ]
        yield (slice(None), slice(None), *taps), (slice(None), slice(None), *read)


def _padded(geometry: Geometry, x: np.ndarray) -> np.ndarray:
    sides = [(window.left, window.right) for window in geometry.windows]
    return np.pad(_regrouped(geometry, x, geometry.layout), [(0, 0), (0, 0), *sides, (0, 0)])


def _working_order(layout: str) -> list[int]:
    order = "GKZYXC" if "X" in layout else "GNDHWCK"
    return [grouped_layout(layout).index(axis) for axis in order if axis in grouped_layout(layout)]


def _regrouped(geometry: Geometry, array: np.ndarray, layout: str) -> np.ndarray:
    if "G" not in layout:
        axis, shape = grouped_layout(layout).index("G"), array.shape
        array = array.reshape(*shape[:axis], geometry.groups, shape[axis] // geometry.groups, *shape[axis + 1 :])
    return array.transpose(_working_order(layout))


def _in_layout(array: np.ndarray, layout: str) -> np.ndarray:
    array = array.transpose(np.argsort(_working_order(layout)))
    if "G" in layout:
        return array
    axis, shape = grouped_layout(layout).index("G"), array.shape
    return array.reshape(*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])
