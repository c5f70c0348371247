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
from ck_mlir.pipelines.tiled.kernels.plan import Bound, Plan, Request, Workspace, rank
from ck_mlir.pipelines.tiled.kernels.rows import column_totals
from ck_mlir.pipelines.tiled.kernels.rows.choice import Chooser
from ck_mlir.pipelines.tiled.kernels.rows.cost import Estimate, Model
from ck_mlir.pipelines.tiled.kernels.rows.geometry import Geometry
from ck_mlir.pipelines.tiled.kernels.rows.kernel import RowKernel
from ck_mlir.pipelines.tiled.kernels.rows.match import match
from ck_mlir.pipelines.tiled.kernels.rows.split import split
from ck_mlir.pipelines.tiled.kernels.rows.stage import ROW, Scratch, Stage
from ck_mlir.pipelines.tiled.lang.memory import WIDEST
from ck_mlir.symbolic import Index, ceil_div, index

_WORKSPACE = "_workspace"  # holds all scratch tensors, since a kernel can take only a few buffers
_Matched = tuple[Sequence[Stage], Scratch]  # with no row split


class RowsPlan(Plan):
    prefers_aligned = True

    def __init__(self, graph: Graph, request: Request, matched: _Matched, chooser: Chooser, schedule: Schedule) -> None:
        self._graph, self._request, self._matched, self._chooser = graph, request, matched, chooser
        self._main = chooser.geometry(schedule)
        self.schedule, self.cost = self._main.schedule, chooser.cost(self._main)

    def estimate(self, model: Model | None = None) -> Estimate:
        return self._chooser.estimate(self._main, model)

    @property
    def bound(self) -> Bound:
        return self.estimate().bound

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
        stages, split_rows = list(self._matched[0]), set[Index]()
        scratch = Scratch(self._matched[1])
        while found := {x.rows for x in stages if x.element_stores and geometry(x).needs_merging}:
            split_rows |= found
            stages = match(self._graph, scratch := Scratch(), split_rows)
        takes_riders = self._chooser.takes_riders(self._main) and not split_rows
        for later in range(1, len(stages) if takes_riders else 0):
            if totals := column_totals.offered(stages, later):
                both = column_totals.taken_over(stages[0], stages[later], totals, self._main.workers, scratch)
                stages[0], stages[later] = both

        launches = []
        for stage in (stage for stage in stages if stage.rows != 0):
            if stage.column_totals:
                launches.append(self._main.running(stage))
            elif not (own := geometry(stage)).needs_merging:
                launches.append(own)
            else:
                for parts, merging in split(own, scratch):
                    launches += [own.running(parts), self._chooser_of(merging).best(Schedule(split_k=1))]
        return launches, scratch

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

    def _attributes(self, launch: Geometry) -> dict[str, object]:
        """The kernel's attributes for LLVM. Without a limit, ptxas takes so many registers that fewer rows fit."""
        if self._request.target.is_amd:
            return {}
        # Where no barrier parts the passes, a limit only makes it unpack the row early and then spill.
        is_tight = launch.stays or (launch.repacks and launch.block[ROW] == 1 and launch.lds_bytes > 0)
        return HopperCluster.attributes(launch.cluster_size) | ({"nvvm.minctasm": launch.resident} if is_tight else {})

    def emit(self, launcher: Launcher, name: str) -> None:
        launches, scratch = self._expanded
        for number, launch in enumerate(launches):
            symbol = name if len(launches) == 1 else f"{name}_{number}"
            dispatch = Dispatch(symbol, launch.grid, launch.threads, launch.lds_bytes)
            with launcher.kernel(dispatch, self._attributes(launch)) as kernel:
                for (tensor, space), start in zip(scratch.items(), self._starts, strict=False):
                    kernel.memory.add_part(tensor, space.region, _WORKSPACE, start * WIDEST)
                RowKernel(kernel, launch, backwards=_reads_again(launch, launches[:number])).emit()


def _reads_again(launch: Geometry, earlier: Sequence[Geometry]) -> bool:
    """Whether it is the second launch to go through some tensor."""
    tensors = {load.tensor for load in launch.stage.element_loads}
    return sum(not tensors.isdisjoint(load.tensor for load in x.stage.element_loads) for x in earlier) == 1


def _matched(graph: Graph) -> _Matched:
    return match(graph, scratch := Scratch()), scratch


def plans(graph: Graph, request: Request) -> Sequence[RowsPlan]:
    request.refuse_fields("a function over rows", "block", "waves", "stages", "split_k")
    stages, scratch = graph.derived(_matched)
    main = max(stages, key=lambda stage: (stage.rows * stage.columns).evaluate(request.sizes))
    guests = range(1, len(stages)) if main is stages[0] else ()
    riders = [total for later in guests for total in column_totals.offered(stages, later).values()]
    chooser = Chooser(main, request.target, request.sizes, riders)
    plan = functools.partial(RowsPlan, graph, request, (stages, scratch), chooser)
    return rank(chooser.candidates(request.schedule), lambda schedule: [plan(schedule)])
