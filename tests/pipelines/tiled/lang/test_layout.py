import itertools
import re

import pytest

from ck_mlir.pipelines.tiled.lang import layout as module
from ck_mlir.pipelines.tiled.lang.layout import Layout
from ck_mlir.pipelines.tiled.lang.reduction import Sharers
from ck_mlir.symbolic import index

EXAMPLE = Layout().in_registers("column", 2).across_threads("column", 4).across_threads("row", 2)
EXAMPLE = EXAMPLE.in_registers("column", 2)


def test_the_table_in_the_file_is_true():
    rows = re.findall(r"^    row \d +(.*)", module.__doc__, re.MULTILINE)
    cells = [(row, column, cell) for row, line in enumerate(rows) for column, cell in enumerate(line.split())]
    assert len(cells) == EXAMPLE.thread_count * EXAMPLE.register_count
    for row, column, cell in cells:
        assert EXAMPLE.at(*map(int, cell.split(":"))) == {"row": row, "column": column}
    assert (EXAMPLE.vector_width("column"), EXAMPLE.vector_width("row")) == (2, 1)


def test_sizes_need_not_be_powers_of_two():
    layout = Layout().in_registers("m", 4).across_threads("m", 4).in_registers("m", 7).across_threads("m", 2)
    held = [int(layout.at(thread, register)["m"]) for thread, register in itertools.product(range(8), range(28))]
    assert sorted(held) == list(range(224))


def test_a_reduction_leaves_copies_of_which_one_is_first():
    rows = EXAMPLE.without("column")
    assert [rows.at(thread)["row"] for thread in range(8)] == [0, 0, 0, 0, 1, 1, 1, 1]
    assert [thread for thread in range(8) if rows.is_first_copy(index(thread)).is_always] == [0, 4]


def test_broadcasting_finds_each_register_and_never_changes_thread():
    both = EXAMPLE.in_registers("row", 2)
    assert both.without("column").registers_for(both) == (0, 0, 0, 0, 1, 1, 1, 1)
    assert both.without("row").registers_for(both) == (0, 1, 2, 3, 0, 1, 2, 3)
    with pytest.raises(AssertionError, match="not part of"):
        Layout().across_threads("row", 2).across_threads(None, 4).registers_for(EXAMPLE)


def test_a_digit_that_straddles_waves_is_split_into_lanes_and_waves():
    sharers = Sharers(Layout().across_threads("row", 8).across_threads("column", 24), "column", 64)
    assert (sharers.distances, sharers.waves, sharers.groups) == ([8, 16, 32], 3, 8)
    assert sharers.numbers(index(2 * 64 + 5 * 8 + 3)) == (3, 2, 5)


def elements(layout, thread):
    places = (layout.at(thread, register) for register in range(layout.register_count))
    return [(int(place["row"]), int(place["column"])) for place in places]


@pytest.mark.parametrize("extents", [{"column": 2}, {"column": 4, "row": 1}, {"column": 16, "row": 2}, {"row": 6}])
def test_each_element_is_a_corner_plus_a_place_in_a_part(extents):
    layout = EXAMPLE.in_registers("row", 3).in_registers("column", 5)
    inner, outer = layout.split(extents)
    assert {axis: inner.extent(axis) for axis in extents} == extents
    for thread in range(layout.thread_count):
        pairs = itertools.product(elements(outer, thread), elements(inner, thread))
        assert sorted((i + di, j + dj) for (i, j), (di, dj) in pairs) == sorted(elements(layout, thread))


def test_threads_in_memory_order_take_one_run_after_another():
    layout = Layout.in_memory_order({"column": 12, "row": 5}, 4)
    held = [element for thread in range(layout.thread_count) for element in elements(layout, thread)]
    assert held == list(itertools.product(range(5), range(12)))
