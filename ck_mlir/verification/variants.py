"""Run-time sizes and strides: ragged ones, and those that make a call take each variant of a kernel."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

from ck_mlir.pipelines.program import Entry, Program
from ck_mlir.signature import Signature, resolve

_RAGGED_SIZES = {"m": 77, "n": 136, "k": 200}  # any other is 3
_GROUPS = 3


def ragged_sizes(signature: Signature, given: Mapping[str, int]) -> list[dict[str, int]]:
    """For each group. They differ in the sizes that are not given."""
    names = [name for p in signature.tensors for name in p.tensor.shape if isinstance(name, str)]
    return [
        {x: given.get(x, _RAGGED_SIZES[x] + 24 * group if x in _RAGGED_SIZES else 3) for x in names}
        for group in range(_GROUPS if signature.grouped else 1)
    ]


def each_variant(program: Program) -> Iterator[list[dict[str, int]]]:
    """For each entry and each group, sizes and padded strides that it takes and that no earlier entry does."""
    signature = program.signature
    for position, entry in enumerate(program.entries if signature.symbols else ()):
        earlier = program.entries[:position]
        yield [_extents(signature, sizes, entry, earlier) for sizes in ragged_sizes(signature, {})]


def _extents(signature: Signature, near: Mapping[str, int], entry: Entry, earlier: Sequence[Entry]) -> dict[str, int]:
    def from_on(least: int, name: str) -> int:
        unit = entry.multiples.get(name, 1)
        stricter = [x.multiples[name] for x in earlier if unit % x.multiples.get(name, 1)] + [2] * (unit == 1)
        counts = itertools.count(max(-(-least // unit), 2))  # a single tile or step would hide a wrong advance
        return next(unit * count for count in counts if all(unit * count % other for other in stricter))

    extents = {name: from_on(size, name) for name, size in near.items()}
    for tensor in (p.tensor for p in signature.tensors):
        axes = list(zip(tensor.shape_at(extents), tensor.strides, strict=True))
        for _, name in reversed(axes):
            if isinstance(name, str) and name not in extents:
                placed = [size * resolve(x, extents) for size, x in axes if isinstance(x, int) or x in extents]
                extents[name] = from_on(max(placed, default=1) + 1, name)
    return extents
