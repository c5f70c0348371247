"""MIOpen's tensors. Their lengths are N, C and the image, whatever their order in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ck_mlir.cli.problems.problem import NamedTensor, packed
from ck_mlir.dtypes import DType
from ck_mlir.signature import TensorType

LAYOUTS = ("NCW", "NCHW", "NCDHW", "NWC", "NHWC", "NDHWC", "CHWN")


def in_memory(layout: str, image: str) -> str:
    """A layout's axes, slowest first, with these letters for those of the image."""
    return f"C{image}N" if layout[0] == "C" else f"N{image}C" if layout[-1] == "C" else f"NC{image}"


@dataclass(frozen=True)
class Descriptor:
    """With neither a layout nor strides, it is packed in the order of its lengths."""

    lengths: Sequence[int] = ()
    layout: str = ""
    strides: Sequence[int] = ()

    def filled_from(self, other: Descriptor) -> Descriptor:
        placed = self if self.layout or self.strides else other
        return Descriptor(self.lengths or other.lengths, placed.layout, placed.strides)

    def tensor(self, name: str, dtype: DType) -> NamedTensor:
        if self.strides:
            return NamedTensor(name, TensorType(dtype, tuple(self.lengths), tuple(self.strides)))
        axes = "NC0123456789"[: len(self.lengths)]
        memory = in_memory(self.layout, axes[2:]) if self.layout else axes
        return NamedTensor(name, packed(dtype, dict(zip(axes, self.lengths, strict=True)), axes, memory))
