"""Sums of products with one result for each row, such as do . o, which a small kernel makes before the chains run."""

from __future__ import annotations

from dataclasses import dataclass

from ck_mlir import symbolic
from ck_mlir.dtypes import f32
from ck_mlir.pipelines.program import Dispatch
from ck_mlir.pipelines.tiled.graph.expressions import choose
from ck_mlir.pipelines.tiled.graph.function import Store
from ck_mlir.pipelines.tiled.graph.gemm import K, M
from ck_mlir.pipelines.tiled.graph.loops import counter
from ck_mlir.pipelines.tiled.graph.nodes import Constant, Load, Reduce, Reduction, rewrite
from ck_mlir.pipelines.tiled.kernels.launcher import Launcher
from ck_mlir.pipelines.tiled.kernels.plan import Workspace
from ck_mlir.pipelines.tiled.lang.layout import Layout
from ck_mlir.pipelines.tiled.lang.tile_view import TileView
from ck_mlir.symbolic import ALWAYS, Index, ceil_div, index, variable, within

_THREADS, _LANES, _RUN, _LONGEST = 256, 8, 8, 1024


@dataclass(frozen=True)
class RowSum:
    name: str  # of its workspace
    reduction: Reduction

    @staticmethod
    def suits(reduction: Reduction) -> bool:
        """Whether both factors run along all that it keeps, unlike those of a product of matrices."""
        a, b = (x.variables & reduction.kept.keys() for x in reduction.factors)
        (depth, *more), loads_both = reduction.over.values(), all(isinstance(x, Load) for x in reduction.factors)
        return a == b and loads_both and not more and depth.is_constant and int(depth) <= _LONGEST

    @property
    def rows(self) -> Index:
        return symbolic.product(self.reduction.kept.values())

    @property
    def workspace(self) -> Workspace:
        return Workspace(f32, self.rows)

    def load(self, use: Reduce) -> Load:
        at = tuple(use.at[name] for name in self.reduction.kept)
        return Load(use.type, self.name, at, symbolic.linearize(at, self.reduction.kept.values()), use.mask)

    def emit(self, launcher: Launcher, symbol: str) -> None:
        kept, ((along, depth),) = self.reduction.kept, self.reduction.over.items()
        layout = Layout().in_registers(K, _RUN).across_threads(K, _LANES).across_threads(M, _THREADS // _LANES)
        layout = layout.in_registers(K, -(-int(depth) // layout.extent(K)))
        row, inside = counter(M, self.rows), {M: within(variable(M), self.rows), K: within(variable(K), depth)}
        at = {**dict(zip(kept, symbolic.delinearize(row, list(kept.values())), strict=True)), along: counter(K, depth)}
        term = rewrite([self.reduction.term], at, inside)[self.reduction.term]
        with launcher.kernel(Dispatch(symbol, ceil_div(self.rows, layout.extent(M)), _THREADS)) as kernel:
            view = TileView(kernel, layout, K, _RUN, {M: kernel.workgroup * layout.extent(M), K: index(0)})
            terms = view.evaluate(choose(inside[K], term, Constant(term.type, 0))).broadcast(layout, _RUN)
            store = Store(self.name, {M: self.rows}, (), variable(M), ALWAYS, Constant(term.type, 0))
            view.store(store, terms.reduce("arith.addf", K), inside[M])
