"""Which keys a tile of rows can see, from the mask alone. Causal masks, windows and lengths are all bands."""

from __future__ import annotations

from typing import NamedTuple

from ck_mlir.pipelines.tiled.graph.gemm import M, N
from ck_mlir.pipelines.tiled.kernels.attention.chain import REPEAT, Chain
from ck_mlir.signature import MAX_EXTENT
from ck_mlir.symbolic import Index, index, maximum, minimum, variable

_QUERY, _HEAD = "_query", "_head"


class _Edge(NamedTuple):
    """Holds where `per_key * key + per_query * query + rest >= 0`."""

    per_key: int
    per_query: int
    rest: Index


class Band:
    def __init__(self, chain: Chain) -> None:
        self._queries, self._keys, self._edges = chain.queries, chain.keys, list[_Edge]()
        self.is_exact = True  # whether the edges say all that the mask does
        row = variable(_QUERY) * chain.group + variable(_HEAD, chain.group - 1)
        for position, extent in chain.visible.tests:
            sides = [position] * (position.low < 0) + [extent - 1 - position] * (extent != MAX_EXTENT)
            edges = [_edge(x.substitute({M: row})) for x in sides]
            self._edges += filter(None, edges)
            self.is_exact &= all(edges)

    @property
    def slope(self) -> int:
        """1 if later rows see more keys, -1 if they see fewer, and otherwise 0."""
        total = sum(edge.per_query for edge in self._edges if edge.per_key)
        return (total > 0) - (total < 0)

    @property
    def is_empty(self) -> bool:
        """Whether the sizes and the mask prove that no query sees any key."""
        start, stop = self.seen(index(0), self._queries - 1, by_all=False)
        return (stop - start).high <= 0

    def seen(self, first: Index, last: Index, by_all: bool) -> tuple[Index, Index]:
        """The start and stop of the keys that any, or all, of these queries see. The stop may lie before the start."""
        start, stop = index(0), self._keys if self.is_exact or not by_all else index(0)
        for per_key, per_query, rest in self._edges:
            slack = rest + per_query * (first if (per_query > 0) == by_all else last)
            if per_key > 0:
                start = maximum(start, slack * -1)
            else:
                stop = minimum(stop, slack + 1 if per_key else minimum(maximum(slack + 1, 0), 1) * self._keys)
        return start, maximum(stop, 0)


def _edge(x: Index) -> _Edge | None:
    rest = x.substitute({N: 0, _QUERY: 0})
    per_key, per_query = (x.substitute({N: i, _QUERY: 1 - i}) - rest for i in (1, 0))
    if not (per_key.is_constant and per_query.is_constant and abs(int(per_key)) <= 1):
        return None
    is_linear = x == rest + per_key * variable(N) + per_query * variable(_QUERY)
    return (
        _Edge(int(per_key), int(per_query), rest) if is_linear and rest.variables.isdisjoint((_HEAD, REPEAT)) else None
    )
