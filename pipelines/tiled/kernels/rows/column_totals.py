"""Sums down the columns, taken on the way by a stage that reads the same elements row by row.

A norm's backward pass needs both kinds: sums along each row for dx, and sums down each column for dweight.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ck_mlir.pipelines.tiled.graph.nodes import Load, Node, loads, replaced, substituted
from ck_mlir.pipelines.tiled.kernels.rows.stage import COLUMN, PART, ROW, Scratch, Stage, Total, inside, read_back
from ck_mlir.symbolic import Index, index, variable

_TRANSPOSED = {ROW: variable(COLUMN), COLUMN: variable(ROW)}


def offered(stages: Sequence[Stage], later: int) -> dict[Total, Total]:
    """The totals of a later stage as column totals of the first stage. None, unless they need no further load."""
    host, guest = stages[0], stages[later]
    if len(guest.levels) != 1 or guest.element_stores or guest.rows != host.columns:
        return {}
    at_hand = {(store.tensor, store.offset): store.value for store in host.stores if store.mask == inside(store.loops)}
    found = {}
    for total in guest.totals:
        term = substituted(total.term, _TRANSPOSED)
        term = replaced(term, {x: at_hand[x.tensor, x.offset] for x in loads(term) if _is_at_hand(x, at_hand, host)})
        large = {load for load in loads(term) if {ROW, COLUMN} <= load.offset.variables}
        is_early = any(stage.writes(load.tensor for load in loads(term)) for stage in stages)
        if total.extent != host.rows or is_early or not large or not large <= set(host.element_loads):
            return {}
        found[total] = replace(total, term=term, axis=ROW)
    return found


def _is_at_hand(load: Load, values: dict[tuple[str, Index], Node], host: Stage) -> bool:
    return (load.tensor, load.offset) in values and load.mask == inside({ROW: host.rows})


def taken_over(
    host: Stage, guest: Stage, totals: dict[Total, Total], workers: int, scratch: Scratch
) -> tuple[Stage, Stage]:
    """The host, in which each of so many workers stores its part of the totals, and the guest, which merges them."""
    columns, offset = {COLUMN: host.columns}, variable(PART) * host.columns + variable(COLUMN)
    parts = {x: scratch.store(y, columns, offset, host.columns * workers, inside(columns)) for x, y in totals.items()}
    place, mask = {PART: variable(COLUMN), COLUMN: variable(ROW)}, inside({ROW: guest.rows, COLUMN: index(workers)})
    merged = {x: replace(x, term=read_back(part, place, mask), extent=index(workers)) for x, part in parts.items()}
    stores = (replace(store, value=replaced(store.value, merged)) for store in guest.stores)
    return Stage(host.rows, (*host.stores, *parts.values())), Stage(guest.rows, tuple(stores))
