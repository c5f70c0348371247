"""How a kernel of plain loops shares the positions of a shape among its workgroups."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from iree.compiler.dialects import gpu, stream

from ck_mlir.pipelines.iree import scalar
from ck_mlir.pipelines.iree.scalar import Range, Scalar, Size

GPU_THREADS = 256
MOST_WORKGROUPS = 2**21  # with GPU_THREADS, well below HIP's limit of 2**32 threads in a launch
CPU_ELEMENTS = 16384  # per task, about


class GpuGrid:
    """One thread for each element, until the grid is full."""

    def __init__(self, shape: Sequence[Size]) -> None:
        self.shape, self.total = shape, math.prod(shape)
        needed = scalar.at_least_one(scalar.ceil_div(self.total, GPU_THREADS))
        self.workgroups = scalar.minimum(needed, MOST_WORKGROUPS)

    @contextmanager
    def positions(self) -> Iterator[list[Scalar]]:
        first, most = _workgroup() * GPU_THREADS + Scalar(gpu.thread_id(gpu.Dimension.x)), MOST_WORKGROUPS * GPU_THREADS
        if isinstance(self.total, int) and self.total <= most:
            with scalar.only_if(first < self.total):
                yield scalar.delinearize(first, self.shape)
        else:
            with scalar.loops([(first, self.total, most)]) as (flat,):
                yield scalar.delinearize(flat, self.shape)


class CpuGrid:
    """A task takes a run of one axis, and all of the faster ones, in a nest of loops."""

    def __init__(self, shape: Sequence[Size], elements: int, first_axis: int = 0) -> None:
        """A task has about so many `elements`, and one position of each axis before `first_axis`."""
        self.rank, self.shape = len(shape), list(shape) or [1]
        self.axis, self.run = len(self.shape) - 1, elements
        while self.axis > first_axis and isinstance(size := self.shape[self.axis], int) and 0 < size <= self.run:
            self.axis, self.run = self.axis - 1, self.run // size
        self.counts = [*self.shape[: self.axis], scalar.ceil_div(self.shape[self.axis], self.run)]
        self.workgroups = math.prod(self.counts)

    def task(self) -> list[Scalar]:
        """Its position along the slow axes, then the number of its run."""
        return scalar.delinearize(_workgroup(), self.counts)

    @contextmanager
    def positions(self) -> Iterator[list[Scalar]]:
        *slow, run = self.task()
        ranges: list[Range] = [(0, size, 1) for size in self.shape[self.axis :]]
        ranges[0] = run * self.run, scalar.minimum((run + 1) * self.run, self.shape[self.axis]), 1
        with scalar.loops(ranges) as fast:
            yield [*slow, *fast][: self.rank]


def _workgroup() -> Scalar:
    return Scalar(stream.DispatchWorkgroupIDOp(0).result)
