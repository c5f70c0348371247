"""The product's plans, each followed by the best one for the rest. Its schedule is the product's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.graph.function import Graph
from ck_mlir.pipelines.tiled.kernels.launcher import Launcher
from ck_mlir.pipelines.tiled.kernels.plan import Bound, Plan, Request, Workspace, shared
from ck_mlir.pipelines.tiled.kernels.staging.cut import Cut, cut
from ck_mlir.symbolic import Index

Planner = Callable[[Graph, Request], Sequence[Plan]]

_NOTE = "A product's result goes through memory as {}, to a further launch."


class StagingPlan(Plan):
    def __init__(self, where: Cut, first: Plan, rest: Plan) -> None:
        self._cut, self._first, self._rest = where, first, rest
        self.schedule, self.cost = first.schedule, first.cost

    @property
    def bound(self) -> Bound | None:
        return self._first.bound

    @property
    def notes(self) -> Sequence[str]:
        return [*self._first.notes, _NOTE.format(self._cut.workspace.dtype), *self._rest.notes]

    def cost_for(self, request: Request) -> tuple[float, ...] | None:
        return self._first.cost_for(request)

    @property
    def workspaces(self) -> dict[str, Workspace]:
        return shared([{self._cut.name: self._cut.workspace.near}, self._first.workspaces, self._rest.workspaces])

    @property
    def counters(self) -> list[Index]:
        size = self._cut.workspace.bytes
        return [*self._first.counters, *self._rest.counters, *[size] * (not size.is_constant)]

    def emit(self, launcher: Launcher, name: str) -> None:
        self._first.emit(launcher, f"{name}_product")
        self._rest.emit(launcher, f"{name}_rest")


def plans(graph: Graph, request: Request, planner: Planner) -> list[StagingPlan]:
    """`planner` asks the families."""
    if (where := cut(graph)) is None:
        return []
    rest = planner(where.rest, replace(request, schedule=Schedule()))[0]
    return [StagingPlan(where, first, rest) for first in planner(where.first, request)]
