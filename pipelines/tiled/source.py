"""A function as `tiled` reads it, the families' plans for it, and the variants that serve its run-time sizes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ck_mlir import declarations, mlir
from ck_mlir.errors import OperandError
from ck_mlir.mlir import Operation
from ck_mlir.pipelines.program import Expected
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.graph.function import Graph, Unsupported
from ck_mlir.pipelines.tiled.graph.loops import LONGEST
from ck_mlir.pipelines.tiled.graph.reader import read
from ck_mlir.pipelines.tiled.kernels.attention import plan as attention
from ck_mlir.pipelines.tiled.kernels.contraction import plan as contraction
from ck_mlir.pipelines.tiled.kernels.direct import plan as direct
from ck_mlir.pipelines.tiled.kernels.elementwise import permute
from ck_mlir.pipelines.tiled.kernels.plan import Plan, Request
from ck_mlir.pipelines.tiled.kernels.repacking import plan as repacking
from ck_mlir.pipelines.tiled.kernels.rows import plan as rows
from ck_mlir.pipelines.tiled.kernels.staging import plan as staging
from ck_mlir.pipelines.tiled.sizes.classes import Planner, SizeClass, classify
from ck_mlir.pipelines.tiled.sizes.samples import spread
from ck_mlir.pipelines.tiled.sizes.variants import for_whole_tiles, for_wide_accesses, known_sizes
from ck_mlir.signature import Signature
from ck_mlir.targets import Target

# They are asked in this order. Each has no plans for a graph that is not of its kind.
_FAMILIES = (attention, direct, repacking, contraction, permute, rows)
# The most classes of size, and the ratio of costs that is worth a further one: for aligned sizes, then for the rest.
_CLASS_LIMITS = (8, 1.08), (2, 2.0)
_HOPPER_CLASS_LIMITS = (12, 1.05), (2, 2.0)  # its model is close enough to timings for finer classes to pay


class Variant(NamedTuple):
    suffix: str
    multiples: Mapping[str, int]
    size_class: SizeClass
    plan: Plan


class Source:
    """A function, read once for each thing that is known of its run-time sizes, and the plans for it."""

    def __init__(self, linalg: str, target: Target) -> None:
        if target.family == "cpu":
            raise Unsupported("it has no main loop for the CPU")
        self.module = mlir.parse(linalg)
        mlir.run_passes(self.module, "linalg-generalize-named-ops")
        self._function: Operation = mlir.only_function(self.module)
        self.signature: Signature = declarations.read_signature(self._function)
        self.name = mlir.symbol_of(self._function)
        self._target, self._graph = target, functools.cache(self._read)

    def request(self, schedule: Schedule, typical: Mapping[str, int]) -> Request:
        return Request(self.signature, self._target, schedule, typical)

    def multiples(self, is_aligned: bool) -> dict[str, int]:
        return for_wide_accesses(self.signature) if is_aligned else {}

    def variants(self, given: Schedule, expected: Expected) -> tuple[Schedule, list[Variant]]:
        """The schedule for the largest aligned sizes, and all variants in the order in which a call tries them."""
        if not self.signature.symbols:
            best = self.plans(self.request(given, {}), {})[0]
            return best.schedule, [Variant("", {}, SizeClass(best.schedule, {}, ()), best)]
        samples = spread(self.signature, {name: (least, most) for name, least, most in expected.ranges})
        if expected.is_aligned is not None:
            kinds = [self.multiples(expected.is_aligned)]
        else:
            kinds = [aligned, {}] if (aligned := self.multiples(True)) else [{}]
        if given.block:
            typical = samples[len(samples) // 2] if expected.ranges else {}
            only = SizeClass(self.choices(self.request(given, typical))[0].schedule, typical, ())
            classes = [[only] for _ in kinds]
        else:
            most = _HOPPER_CLASS_LIMITS if self._target.family == "hopper" else _CLASS_LIMITS
            classes = [
                classify(self._planner(given, multiples), samples, *limits)
                for multiples, limits in zip(kinds, most, strict=False)
            ]
        variants = [
            self._variant("_aligned" * bool(multiples) + f"_class{number}" * bool(own.regions), multiples, own)
            for multiples, listed in zip(kinds, classes, strict=True)
            for number, own in enumerate(listed)
        ]
        place, largest = len(classes[0]) - 1, classes[0][-1]
        if expected.is_aligned is None and (whole := for_whole_tiles(self.signature, variants[place].plan)) != kinds[0]:
            variants.insert(place, self._variant("_whole", whole, largest))
        return largest.schedule, variants

    def _variant(self, suffix: str, multiples: Mapping[str, int], own: SizeClass) -> Variant:
        return Variant(suffix, multiples, own, self._planner(own.schedule, multiples).at(own.typical)[0])

    def _planner(self, schedule: Schedule, multiples: Mapping[str, int]) -> Planner:
        return Planner(self.request(schedule, {}), functools.partial(self.plans, multiples=multiples))

    def choices(self, request: Request) -> Sequence[Plan]:
        """Where one schedule must serve all variants, the plans of the variant that decides it, best first."""
        plans, aligned = self.plans(request, {}), self.multiples(True)
        return self.plans(request, aligned) if aligned and plans[0].prefers_aligned else plans

    def plans(self, request: Request, multiples: Mapping[str, int]) -> Sequence[Plan]:
        """Best first, given that `multiples` divide the run-time sizes."""
        try:
            return _plans(self._graph(frozenset(multiples.items())), request)
        except OverflowError as error:
            raise OperandError(f"{error}; the limit is {LONGEST}. Split the call.") from None

    def _read(self, multiples: frozenset[tuple[str, int]]) -> Graph:
        return read(self._function, self.signature, known_sizes(self.signature, dict(multiples)))


def _plans(graph: Graph, request: Request) -> Sequence[Plan]:
    """Those of the first family that takes the graph. What is refused whole may still be taken in two parts."""
    try:
        return next(plans for family in _FAMILIES if (plans := family.plans(graph, request)))
    except Unsupported:
        with contextlib.suppress(Unsupported):
            if staged := staging.plans(graph, request, _plans):
                return staged
        raise
