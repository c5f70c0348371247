"""Run-time sizes and strides: ragged ones, and those that make a call take each variant of a kernel."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ck_mlir.pipelines.program import Entry, Program
from ck_mlir.signature import Signature, resolve

_RAGGED_SIZES = {"m": 77, "n": 136, "k": 200, "depth": 5, "height": 9, "width": 11}  # any other is 3
_GROUPS, _MOST_TRIES = 3, 256


def ragged_sizes(signature: Signature, given: Mapping[str, int]) -> list[dict[str, int]]:
    """For each group. They differ in the sizes that are not given."""

    def ragged(group: int) -> dict[str, int]:
        near = {x: _RAGGED_SIZES[x] + 24 * group if x in _RAGGED_SIZES else 3 for x in signature.free_sizes}
        kept = signature.nearest(near)
        return signature.completed({name: given.get(name, kept[name]) for name in near})

    return list(map(ragged, range(_GROUPS if signature.grouped else 1)))


def each_variant(program: Program) -> Iterator[tuple[Program, list[dict[str, int]]]]:
    """For each entry, a program that takes it at small sizes, and each group's sizes and padded strides for that.

    A class of sizes only says where an entry is fastest. Its own may be too large to check.
    """
    signature, has_classes = program.signature, any(entry.regions for entry in program.entries)
    for position, entry in enumerate(program.entries if signature.symbols else ()):
        own = replace(program, entries=(replace(entry, regions=()),)) if has_classes else program
        earlier = program.entries[:position]
        yield own, [_extents(signature, sizes, entry, earlier) for sizes in ragged_sizes(signature, {})]


def _extents(signature: Signature, near: Mapping[str, int], entry: Entry, earlier: Sequence[Entry]) -> dict[str, int]:
    def from_on(least: int, name: str) -> int:
        unit = math.lcm(entry.multiples.get(name, 1), signature.promise(name).multiple or 1)
        stricter = [x.multiples[name] for x in earlier if unit % x.multiples.get(name, 1)] + [2] * (unit == 1)
        counts = itertools.count(max(-(-least // unit), 2))  # a single tile or step would hide a wrong advance
        return next(unit * count for count in counts if all(unit * count % other for other in stricter))

    free = {name: from_on(near[name], name) for name in signature.free_sizes}
    extents = signature.nearest(free)
    for promise in (x for x in signature.promises if x.name in entry.multiples and len(x.factors) == 1):
        (source,) = promise.factors  # look for a value of it at which both are aligned
        steps = (extents[source] + i * entry.multiples.get(source, 1) for i in range(_MOST_TRIES))
        trials = (signature.nearest(free | {source: size}) for size in steps)
        extents = next((x for x in trials if x[promise.name] % entry.multiples[promise.name] == 0), extents)
    for tensor in (p.tensor for p in signature.tensors):
        axes = list(zip(tensor.shape_at(extents), tensor.strides, strict=True))
        for _, name in reversed(axes):
            if isinstance(name, str) and name not in extents:
                placed = [size * resolve(x, extents) for size, x in axes if isinstance(x, int) or x in extents]
                extents[name] = from_on(max(placed, default=1) + 1, name)
    return extents
