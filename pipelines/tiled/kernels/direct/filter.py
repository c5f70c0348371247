"""A workgroup's part of the filter, in LDS and in the type of the sums.

A filter's memory does not run along the channels that neighbouring lanes take, so each lane would load from a cache
line of its own. Here their runs lie side by side.
"""

from __future__ import annotations

from collections.abc import Callable

from ck_mlir import mlir
from ck_mlir.mlir import Value
from ck_mlir.pipelines.tiled.graph.loops import slowest_first
from ck_mlir.pipelines.tiled.graph.nodes import Node, loads
from ck_mlir.pipelines.tiled.kernels.direct.geometry import CHANNEL, Geometry
from ck_mlir.pipelines.tiled.kernels.direct.patch import Step
from ck_mlir.pipelines.tiled.lang import vectors
from ck_mlir.pipelines.tiled.lang.kernel import KernelBuilder
from ck_mlir.pipelines.tiled.lang.memory import WIDEST, Lds
from ck_mlir.pipelines.tiled.lang.view import Point, View
from ck_mlir.symbolic import Index, Varies, delinearize, index, linearize, minimum, product, within

_TOGETHER = 8  # loads that a thread has in flight


class StagedFilter:
    def __init__(self, kernel: KernelBuilder, geometry: Geometry) -> None:
        self._kernel, self._geometry = kernel, geometry
        self._lds, self._dtype = Lds(kernel.builder, geometry.lds_bytes), mlir.dtype_of(geometry.problem.total.type)
        self._run = WIDEST // self._dtype.size

    def _address(self, channel: Index, step: Index, number: Index | int) -> Index:
        run = step * (self._geometry.filter_bytes // WIDEST) + number // self._run
        return (run * self._geometry.across[CHANNEL] + channel) * WIDEST + number % self._run * self._dtype.size

    def _number(self, step: Point | Step) -> Index:
        """An element's place among those of a thread's step."""
        loops, held = self._geometry.filter_loops[::-1], self._geometry.held
        return linearize((index(step[loop]) for loop in loops), (index(held[loop]) for loop in loops))

    def fill(self, node: Node, origin_of: Callable[[Index], Point]) -> None:
        """`origin_of` tells where the patch of a thread's place along the channels starts. A barrier must follow."""
        kernel, geometry, held, over = self._kernel, self._geometry, self._geometry.held, self._geometry.problem.over
        offset, view = loads(node)[0].offset, View(kernel, [node], CHANNEL, 1)
        digits = {loop: geometry.patches(loop) * held[loop] for loop in over}
        digits |= {loop: index(held[loop]) for loop in geometry.problem.channel_loops}
        order = [CHANNEL, *slowest_first(digits, offset)]
        sizes = [digits.get(loop, index(geometry.across[CHANNEL])) for loop in order]
        count = int(product(sizes))

        def fetch(number: Index) -> tuple[Index, Index, Point, list[Value]]:
            own = kernel.builder.settle(minimum(number, count - 1))
            digit = dict(zip(order, delinearize(own, sizes), strict=True))
            origin, stepped = origin_of(digit[CHANNEL]), geometry.problem.stepped[::-1]
            at = {loop: x + origin.get(loop, 0) for loop, x in digit.items()}
            step = linearize((digit[loop] // held[loop] for loop in stepped), map(geometry.patches, stepped))
            place = self._number({loop: digit[loop] % held[loop] for loop in digits})
            return number, self._address(digit[CHANNEL], step, place), at, view.fetch(at)

        rounds = -(-count // kernel.threads)
        groups = -(-rounds // _TOGETHER)
        together = -(-rounds // groups)
        with kernel.builder.loop(0, groups, varies=Varies.STEP | Varies.THREAD) as loop:
            numbers = [(loop.index * together + i) * kernel.threads + kernel.thread for i in range(together)]
            for number, address, at, fetched in list(map(fetch, numbers)):
                with kernel.builder.when(within(number, count)):
                    self._lds.write(address, view.finish(at, fetched)[0])

    def read(self, channel: Index, step: Index, own: Step) -> Value:
        first, place = divmod(int(self._number(own)), self._run)
        count = min(self._run, self._geometry.volume(self._geometry.filter_loops) - first * self._run)
        address = self._address(channel, step, first * self._run)

        def run() -> Value:
            if count.bit_count() == 1:
                return self._lds.read(address, count, self._dtype)
            places = (address + i * self._dtype.size for i in range(count))
            return vectors.pack([self._lds.read_scalar(x, mlir.element(self._dtype)) for x in places])

        return vectors.item(self._kernel.builder.once(("filter", address), run), place)
