"""The contraction's plans, each after the launch that repacks its operands. Its schedule is theirs."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ck_mlir import mlir
from ck_mlir.pipelines.tiled.graph.function import Graph
from ck_mlir.pipelines.tiled.kernels.contraction import plan as contraction
from ck_mlir.pipelines.tiled.kernels.launcher import MAX_BINDINGS, Launcher
from ck_mlir.pipelines.tiled.kernels.plan import Bound, Plan, Request, Workspace
from ck_mlir.pipelines.tiled.kernels.repacking.aligned_rows import with_aligned_rows
from ck_mlir.pipelines.tiled.kernels.repacking.kernel import repack
from ck_mlir.pipelines.tiled.kernels.repacking.rewrite import Repacking, repacked
from ck_mlir.symbolic import Index, product

_WORKSPACES = 3  # the two copies and the tensor maps, beside one for each reduction
_FOR_CHANNELS = "Each call first repacks {}. Channels that are last, and a multiple of 16 bytes, spare that."
_FOR_ROWS = "Unless its rows all start at multiples of 16 bytes, a call first repacks {}."


class RepackingPlan(Plan):
    def __init__(self, copies: Sequence[Repacking], product_plan: Plan, note: str) -> None:
        self._copies, self.product, self._note = copies, product_plan, note
        self.schedule, self.cost = product_plan.schedule, product_plan.cost

    @property
    def bound(self) -> Bound | None:
        return self.product.bound

    @property
    def notes(self) -> Sequence[str]:
        tensors = " and ".join(copy.source.tensor for copy in self._copies)
        return [*self.product.notes, self._note.format(tensors)]

    def cost_for(self, request: Request) -> tuple[float, ...] | None:
        return self.product.cost_for(request)

    @functools.cached_property
    def _own(self) -> dict[str, Workspace]:
        return {x.name: Workspace(mlir.dtype_of(x.source.type), product(x.extents.values())) for x in self._copies}

    @property
    def workspaces(self) -> dict[str, Workspace]:
        return {**self.product.workspaces, **{name: x.near for name, x in self._own.items()}}

    @property
    def counters(self) -> list[Index]:
        places = (extent for copy in self._copies for extent in copy.extents.values())
        return [*self.product.counters, *places, *(x.bytes for x in self._own.values() if not x.bytes.is_constant)]

    def emit(self, launcher: Launcher, name: str) -> None:
        repack(launcher, f"{name}_repack", self._copies)
        self.product.emit(launcher, name)


def plans(graph: Graph, request: Request) -> list[RepackingPlan]:
    (graph, copies), note = graph.derived(repacked), _FOR_CHANNELS
    has_room = len(request.signature.tensors) + len(graph.reductions) + _WORKSPACES <= MAX_BINDINGS
    if not copies and request.target.family == "hopper" and request.schedule.copy != "threads" and has_room:
        (graph, copies), note = graph.derived(with_aligned_rows), _FOR_ROWS
    return [RepackingPlan(copies, plan, note) for plan in contraction.plans(graph, request)] if copies else []
