"""What TMA is asked to do, replayed in numpy by the PTX manual's rules."""

import itertools

import pytest

from ck_mlir import dtypes
from ck_mlir.pipelines.tiled.arch.hopper.boxes import ADDRESS_BITS, ADDRESS_SHIFTS, Matrices, TensorMap
from ck_mlir.pipelines.tiled.arch.hopper.slabs import Slabs
from ck_mlir.pipelines.tiled.lang.layout import Place
from ck_mlir.symbolic import ALWAYS, index, variable, within
from support import reseed

ROW, COLUMN, BATCH = variable("_row"), variable("_column"), variable("_batch", 2)
ADDRESS = 0x3_FFFF_FF00  # of the tensor, which then reaches across a step of the last coordinate


def matrices(offset, mask=ALWAYS, dtype=dtypes.f16):
    return Matrices("x", dtype, offset, mask, "_column", "_row")


def moved_by_tma(tensor_map, at, sizes):
    """The offset of the element that each address of shared memory gets, or None for a zero."""
    view, slabs, found = tensor_map.matrices, tensor_map.slabs, {}

    def holds(mask):
        return mask.substitute(sizes).is_always

    for corner in (x for rank in range(tensor_map.sharers) for x in tensor_map.boxes(index(rank))):
        if not holds(tensor_map.is_wanted(corner.from_origin(at))):
            continue
        own = tensor_map if holds(tensor_map.is_whole(corner.from_origin(at))) else tensor_map.edge
        skipped, dimensions = 0, own.dimensions()
        if own.usual_stride:
            lines = own.heights[own.height_number.evaluate(sizes)]
            skipped, dimensions = own.skipped_rows.evaluate(sizes), own.usual_dimensions(lines)
        dimensions = [[x.evaluate(sizes) for x in dimension] for dimension in dimensions]
        first = (
            ADDRESS + (view.start.substitute(at) - skipped * view.stride).evaluate(sizes) * view.dtype.size
        ) % 2**64
        along, across = (x.evaluate(sizes) for x in tensor_map.coordinates(corner.from_origin(at)))
        starts = along, across + skipped, *((first >> shift) % 2**ADDRESS_BITS for shift in ADDRESS_SHIFTS)
        boxes = [range(start, start + box) for start, (*_, box) in zip(starts, dimensions, strict=True)]
        for number, place in enumerate(x[::-1] for x in itertools.product(*boxes[::-1])):
            address = int(slabs.unswizzled(corner)) + number * view.dtype.size
            address ^= (address >> 7) % (slabs.line_bytes // 16) << 4
            is_inside = all(x < extent for x, (extent, *_) in zip(place, dimensions, strict=True))
            assert address not in found
            source = sum(x * stride for x, (_, stride, _) in zip(place, dimensions, strict=True)) % 2**64
            found[address] = (source - ADDRESS) // view.dtype.size if is_inside else None
    return found


@pytest.mark.draws(27)
def test_a_tile_lands_where_its_slabs_say(seed):
    draw = reseed(seed)
    dtype = (dtypes.i8, dtypes.f16, dtypes.f32)[seed % 3]
    sizes = {"rows": int(draw.choice([0, 21, 45, 400])), "columns": int(draw.integers(1, 200)), "pitch": 13}
    offset = 32 + COLUMN + ROW * 16 * index("pitch") + int(draw.choice([0, 96_000])) * (2 - BATCH)
    rows, columns = (sizes[x] if draw.random() < share else x for x, share in (("rows", 0.3), ("columns", 0.7)))
    view = matrices(offset, within(ROW, rows) & within(COLUMN, columns), dtype)
    line_bytes, lines = int(draw.choice([32, 64, 128])), int(draw.choice([16, 48, 320]))
    slabs = Slabs("_column", 48, "_row", lines, dtype, line_bytes)
    top, spare = lines * int(draw.integers(2)), (None, "_row", "_column")[seed // 3 % 3]
    at = {"_row": index(top), "_column": index(32), "_batch": index(seed % 3)}

    assert view.obstacle() is None
    tensor_map = TensorMap(view, slabs, 1 + seed % 2, spare).for_rows_of(index(16 * sizes["pitch"]))
    assert bool(tensor_map.usual_stride) == (columns != "columns")
    found = moved_by_tma(tensor_map, at, sizes)

    assert set(found) <= set(range(0, slabs.bytes, dtype.size))
    assert len(found) * dtype.size == tensor_map.loaded_bytes(at).evaluate(sizes)
    for row, column in zip(draw.integers(0, lines, 60).tolist(), draw.integers(0, 48, 60).tolist(), strict=True):
        place = sizes | {"_row": top + row, "_column": 32 + column, "_batch": seed % 3}
        is_inside = place["_row"] < sizes["rows"] and place["_column"] < sizes["columns"]
        address = int(slabs.address(Place({"_row": index(row), "_column": index(column)})))
        if spare is None or place[spare] < sizes[f"{spare[1:]}s"]:
            assert found[address] == (offset.evaluate(place) if is_inside else None)


@pytest.mark.parametrize(
    ("view", "reason"),
    [
        (matrices(2 * COLUMN + 64 * ROW), "contiguous rows"),
        (matrices(COLUMN + 64 * (ROW // 7)), "contiguous rows"),
        (matrices(COLUMN + 64 * ROW * BATCH), "contiguous rows"),
        (matrices(COLUMN + 6400 - 64 * ROW), "contiguous rows"),
        (matrices(COLUMN + 60 * ROW), "not aligned"),
        (matrices(COLUMN + 64 * ROW + 4), "not aligned"),
        (matrices(COLUMN + index("pitch") * ROW), "not aligned"),
        (matrices(COLUMN + 64 * ROW, within(ROW - 1, 9)), "padded"),
        (matrices(COLUMN + 64 * ROW, within(ROW, 9 + BATCH)), "varies"),
    ],
)
def test_obstacles(view, reason):
    assert reason in view.obstacle()
