"""A permute's tile: a box of the loops, which is walked once in the input's order and once in the output's."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from ck_mlir.pipelines.tiled.kernels.elementwise.match import Elementwise
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.layout import Layout
from ck_mlir.symbolic import ALWAYS, Index, delinearize, index, minimum, variable, within

PLACE = "_place"  # an element's number within the tile, in the order of one side


class Side:
    """The tile, walked in one tensor's order."""

    def __init__(self, problem: Elementwise, box: Mapping[str, int], order: Sequence[str]) -> None:
        self.order = [loop for loop in order if box[loop] > 1]
        self.strides = {loop: math.prod(box[x] for x in self.order[:i]) for i, loop in enumerate(self.order)}
        self.volume = math.prod(box.values())
        place = variable(PLACE, self.volume - 1)
        digits = delinearize(place, [index(box[loop]) for loop in reversed(self.order)])
        self.local = dict(zip(reversed(self.order), digits, strict=True))
        corner = {
            loop: variable(tile_number(loop), (n - 1) // box[loop]) * box[loop] for loop, n in problem.extents.items()
        }
        self.store = problem.at({loop: first + self.local.get(loop, 0) for loop, first in corner.items()})
        self.inside = ALWAYS
        for loop, size in problem.extents.items():
            if size % box[loop]:
                # Tested on the place and not on the loop, so that a run may span short, faster loops: C=3, say.
                unit, stride = math.gcd(size, box[loop]), self.strides[loop]
                left = minimum((size - corner[loop]) // unit, box[loop] // unit) * unit
                self.inside &= within(place % (stride * box[loop]), left * stride)

    def longest(self, count: int) -> int:
        return math.gcd(self.volume, count)

    def layout(self, threads: int, width: int) -> Layout:
        """Over `PLACE`. The last threads may lie beyond the tile."""
        first = Layout().in_registers(PLACE, width).across_threads(PLACE, threads)
        return first.in_registers(PLACE, -(-self.volume // (threads * width)))

    def starts(self, kernel: KernelBuilder, width: int) -> list[Index]:
        """Of this thread's runs."""
        layout = self.layout(kernel.threads, width)
        return [layout.at(kernel.thread, register)[PLACE] for register in range(0, layout.register_count, width)]


def tile_number(loop: str) -> str:
    return f"_tile{loop}"


def choose_box(extents: Mapping[str, int], sides: Sequence[tuple[Sequence[str], int]], volume: int) -> dict[str, int]:
    """Each loop's share of a tile: a power of two, or all of it. The sides' runs grow first, then the shorter one."""
    box = dict.fromkeys(extents, 1)

    def run(order: Sequence[str]) -> tuple[int, str]:
        """The tile's extent in a side's memory, and the loop that ends it."""
        cut = next((i for i, loop in enumerate(order) if box[loop] < extents[loop]), len(order) - 1)
        return math.prod(box[loop] for loop in order[: cut + 1]), order[cut]

    while box != extents and 3 * math.prod(box.values()) < 2 * volume:
        _, loop = min((run(order)[0] / least, run(order)[1]) for order, least in sides)
        box[loop] = min(2 * box[loop], extents[loop])
    return box
