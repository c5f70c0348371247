"""Neighbouring groups of a convolution as one GEMM, whose tiles then load whole cache lines.

A narrow group has only a few bytes of each pixel. Its neighbours have the rest of the line.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.graph.expressions import choose, masked
from ck_mlir.pipelines.tiled.graph.gemm import BATCH, GemmView, K, M, N
from ck_mlir.pipelines.tiled.graph.loops import counter, counters, nominal_stride
from ck_mlir.pipelines.tiled.graph.nodes import Constant, Load, Node, substituted
from ck_mlir.symbolic import ALWAYS, Index, Mask, ceil_div, variable, within
from ck_mlir.targets import Target

LINE = 64  # the 16-bit elements in a cache line
_WGMMA_WIDTHS = (16, 32)  # of a group whose products are whole wgmmas


def merged(problem: GemmView, schedule: Schedule, target: Target) -> GemmView:
    """With as many groups in a tile as its block has room for. The problem itself, if that is one."""
    assert schedule.block
    (rows, columns, depth), extents = schedule.block, problem.extents
    if not _is_plain_batch(problem):
        return problem
    assert problem.operands
    if (channels := _channels(problem.operands[1], N, extents[N])) and extents[M].is_constant:
        most = min(min(rows, LINE) // int(extents[M]), LINE // channels, 2 * int(extents[BATCH]) - 1)
        return _side_by_side(problem, channels, 1 << most.bit_length() - 1) if most > 1 else problem
    channels = _channels(problem.operands[0], K, extents[K])
    if target.family != "hopper" or channels not in _WGMMA_WIDTHS or extents[N] not in _WGMMA_WIDTHS:
        return problem
    waves, filters = schedule.waves or (1, 1), int(extents[N])
    fits = (columns, depth, waves[1], rows % (64 * waves[0])) == (LINE // channels * filters, LINE, 1, 0)
    return _on_a_diagonal(problem, channels) if fits and schedule.mma in (None, (64, filters, 16)) else problem


def _is_plain_batch(problem: GemmView) -> bool:
    groups = problem.extents[BATCH]
    if not (problem.multiplies and groups.is_constant and int(groups) > 1):
        return False
    are_loads = all(isinstance(x, Load) and x.type.width == 16 and not x.lookups for x in problem.operands or ())
    return are_loads and not (problem.reductions or problem.scales or problem.twin or problem.routing)


def _channels(operand: Node, axis: str, extent: Index) -> int:
    """How many contiguous elements along the axis a group has, before the next group's follow. 0 if they do not."""
    assert isinstance(operand, Load)
    count = nominal_stride(operand.offset, BATCH)
    if not (0 < count < LINE and extent.is_multiple_of(count)):
        return 0
    channel = variable("_channel", count - 1)
    start = operand.offset.substitute({axis: variable("_tap") * count + channel}) - channel - variable(BATCH) * count
    return count * start.variables.isdisjoint(("_channel", BATCH))


def _side_by_side(problem: GemmView, channels: int, groups: int) -> GemmView:
    """A filter's gradient. Each group's filters meet every group's channels, and only its own sums are stored."""
    assert problem.operands
    filters, extents = int(problem.extents[M]), _widened(problem.extents, groups, M, N)
    at = counters(extents)
    (of_row, row), (of_column, column) = _parted(at[M], filters, groups), _parted(at[N], channels, groups)
    by_row, row_exists = _place(problem, groups, of_row, {M: row, N: column})
    by_column, column_exists = _place(problem, groups, of_column, {M: row, N: column})
    a, b = _moved(problem.operands[0], by_row, row_exists), _moved(problem.operands[1], by_column, column_exists)
    stored = _storing(problem, extents, by_row, row_exists & within(of_row - of_column, 1))
    return replace(stored, operands=(a, b))


def _on_a_diagonal(problem: GemmView, channels: int) -> GemmView:
    """The other directions. A step is one tap of all the groups, and each takes its own part of that."""
    assert problem.operands
    filters, groups = int(problem.extents[N]), LINE // channels
    extents = _widened(problem.extents, groups, N, K)
    at = counters(extents)
    (of_column, column), (of_term, term) = _parted(at[N], filters, groups), _parted(at[K], channels, groups)
    by_column, column_exists = _place(problem, groups, of_column, {N: column, K: term})
    by_term, term_exists = _place(problem, groups, of_term, {N: column, K: term})
    a = _moved(problem.operands[0], by_term, term_exists)
    b = _moved(problem.operands[1], by_column, column_exists & within(of_column - of_term, 1))
    stored = _storing(problem, extents, by_column, column_exists)
    return replace(stored, operands=(a, b), diagonal=(filters, channels))


def _widened(extents: Mapping[str, Index], groups: int, *axes: str) -> dict[str, Index]:
    return {**extents, BATCH: ceil_div(extents[BATCH], groups), **{axis: extents[axis] * groups for axis in axes}}


def _parted(position: Index, width: int, groups: int) -> tuple[Index, Index]:
    """The group of a position along a merged axis, and the position within that group's own axis."""
    return position // width % groups, position // (width * groups) * width + position % width


def _place(problem: GemmView, groups: int, own: Index, at: Mapping[str, Index]) -> tuple[dict[str, Index], Mask]:
    """A point of the problem in one of the merged groups, and whether there is such a group."""
    count = problem.extents[BATCH]
    group = counter(BATCH, ceil_div(count, groups)) * groups + own
    return {**at, BATCH: group}, ALWAYS if count.is_multiple_of(groups) else within(group.recombined(), count)


def _moved(operand: Node, values: Mapping[str, Index], mask: Mask) -> Node:
    return choose(mask, substituted(operand, values), Constant(operand.type, 0))


def _storing(problem: GemmView, extents: dict[str, Index], values: Mapping[str, Index], mask: Mask) -> GemmView:
    stores = (x.over({axis: extents[axis] for axis in x.loops}, values) for x in problem.stores)
    guarded = tuple(replace(x, mask=x.mask & mask, value=masked(x.value, mask)) for x in stores)
    return replace(problem, extents=extents, stores=guarded)
