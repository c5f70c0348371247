"""The plans of a function of element-wise ops and reductions. A schedule is that of its largest stage."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from ck_mlir.dtypes import i8
from ck_mlir.pipelines.program import Dispatch
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.arch.hopper.cluster import HopperCluster
from ck_mlir.pipelines.tiled.graph.function import Graph
from ck_mlir.pipelines.tiled.kernels.launcher import Launcher
from ck_mlir.pipelines.tiled.kernels.plan import Plan, Request, Workspace, rank
from ck_mlir.pipelines.tiled.kernels.rows import column_totals
from ck_mlir.pipelines.tiled.kernels.rows.choice import Chooser
from ck_mlir.pipelines.tiled.kernels.rows.geometry import Geometry, Traffic
from ck_mlir.pipelines.tiled.kernels.rows.kernel import RowKernel
from ck_mlir.pipelines.tiled.kernels.rows.match import match
from ck_mlir.pipelines.tiled.kernels.rows.split import split
from ck_mlir.pipelines.tiled.kernels.rows.stage import Scratch, Stage
from ck_mlir.pipelines.tiled.lang.memory import WIDEST
from ck_mlir.symbolic import Index, ceil_div, index

_WORKSPACE = "_workspace"  # holds all scratch tensors, since a kernel can take only a few buffers


class RowsPlan(Plan):
    prefers_aligned = True

    def __init__(self, graph: Graph, request: Request, chooser: Chooser, schedule: Schedule) -> None:
        self._graph, self._request, self._chooser = graph, request, chooser
        self._main = chooser.geometry(schedule)
        self.schedule, self.cost = self._main.schedule, chooser.cost(self._main)

    def _chooser_of(self, stage: Stage) -> Chooser:
        return Chooser(stage, self._request.target, self._request.sizes)

    def _geometry(self, stage: Stage) -> Geometry:
        """Under this plan's schedule if the stage is shaped as the largest is, and otherwise under its own best."""
        chooser, main = self._chooser_of(stage), self._main
        if (stage.rows, stage.columns, chooser.traffic.axis) == (main.stage.rows, main.stage.columns, main.axis):
            return chooser.geometry(self.schedule)
        return chooser.best(Schedule())

    @functools.cached_property
    def _expanded(self) -> tuple[list[Geometry], Scratch]:
        """Each launch, and what they hand on."""
        geometry = functools.cache(self._geometry)
        stages = match(self._graph, scratch := Scratch())
        if long_rows := {(x.rows, x.columns) for x in stages if x.element_stores and geometry(x).needs_merging}:
            stages = match(self._graph, scratch := Scratch(), long_rows)
        workers = self._chooser.workers(self._main) if self._chooser.takes_riders(self._main) else 0
        for later in range(1, len(stages) if workers and not long_rows else 0):
            if totals := column_totals.offered(stages, later):
                stages[0], stages[later] = column_totals.taken_over(stages[0], stages[later], totals, workers, scratch)

        launches, waiting = [], stages[::-1]
        while waiting:
            stage = waiting.pop()
            if stage.column_totals:
                launches.append(Geometry(stage, Traffic(stage), self._request.target, self.schedule, workers))
            elif not (own := geometry(stage)).needs_merging:
                launches.append(own)
            else:
                for parts, merging in split(stage, own.parts, own.part_length, scratch):
                    launches.append(Geometry(parts, Traffic(stage), self._request.target, own.schedule))
                    launches.append(self._chooser_of(merging).best(Schedule(split_k=1)))
        return [launch for launch in launches if launch.stage.rows != 0], scratch

    @functools.cached_property
    def _starts(self) -> list[Index]:
        """Of each scratch tensor in the workspace, in units of the widest access. The last is where they end."""
        sizes = (ceil_div(tensor.bytes, WIDEST) for tensor in self._expanded[1].values())
        return list(itertools.accumulate(sizes, initial=index(0)))

    @property
    def workspaces(self) -> dict[str, Workspace]:
        return {_WORKSPACE: Workspace(i8, self._starts[-1] * WIDEST)} if self._expanded[1] else {}

    @property
    def counters(self) -> list[Index]:
        stages = [launch.stage for launch in self._expanded[0]]
        return [*(extent for stage in stages for extent in (stage.rows, stage.columns)), self._starts[-1]]

    def emit(self, launcher: Launcher, name: str) -> None:
        launches, scratch = self._expanded
        for number, launch in enumerate(launches):
            symbol = name if len(launches) == 1 else f"{name}_{number}"
            dispatch = Dispatch(symbol, launch.grid, launch.threads, launch.lds_bytes)
            with launcher.kernel(dispatch, HopperCluster.attributes(launch.cluster_size)) as kernel:
                for (tensor, space), start in zip(scratch.items(), self._starts, strict=False):
                    kernel.memory.add_part(tensor, space.region, _WORKSPACE, start * WIDEST)
                RowKernel(kernel, launch).emit()


def plans(graph: Graph, request: Request) -> Sequence[RowsPlan]:
    request.refuse_fields("a function over rows", "block", "waves", "split_k")
    stages = match(graph, Scratch())
    main = max(stages, key=lambda stage: (stage.rows * stage.columns).evaluate(request.sizes))
    riders = sum(len(column_totals.offered(stages, later)) for later in range(1, len(stages))) * (main is stages[0])
    chooser = Chooser(main, request.target, request.sizes, riders)
    return rank(chooser.candidates(request.schedule), lambda schedule: [RowsPlan(graph, request, chooser, schedule)])
