"""The `tiled` pipeline: our own lowering of contractions, attention and permutes to per-thread kernels."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from iree.compiler import ir, passmanager

from ck_mlir import mlir
from ck_mlir.errors import OperandError
from ck_mlir.mlir import Operation
from ck_mlir.pipelines import host
from ck_mlir.pipelines.program import Program
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.graph.function import Graph, Unsupported
from ck_mlir.pipelines.tiled.graph.loops import LONGEST
from ck_mlir.pipelines.tiled.graph.reader import read
from ck_mlir.pipelines.tiled.kernels.attention import plan as attention
from ck_mlir.pipelines.tiled.kernels.contraction import plan as contraction
from ck_mlir.pipelines.tiled.kernels.elementwise import permute
from ck_mlir.pipelines.tiled.kernels.launcher import Executable
from ck_mlir.pipelines.tiled.kernels.plan import Bound, Plan, Request
from ck_mlir.pipelines.tiled.kernels.rows import plan as rows
from ck_mlir.pipelines.tiled.lang.memory import NEAR_BYTES, WIDEST
from ck_mlir.signature import Signature
from ck_mlir.symbolic import index
from ck_mlir.targets import Target

_FAMILIES = (attention, contraction, permute, rows)  # each has no plans for a graph that is not of its kind


class Ranked(NamedTuple):
    schedule: Schedule  # with every field that applies filled in
    cost: tuple[float, ...]  # compares with those of the same linalg, target and sizes; lower is better
    bound: Bound | None


def lower(linalg: str, target: Target, schedule: Schedule) -> Program:
    """Raises `Unsupported` for IR outside the accepted form."""
    with mlir.context():
        source, module = Source(linalg, target), ir.Module.create()
        request, executable = Request(source.signature, target, schedule), Executable(module)
        best = source.choices(request)[0]
        settled, entries = replace(request, schedule=best.schedule), []
        for suffix, multiples in _variants(source.signature, best).items():
            plan = source.plans(settled, multiples)[0] if source.signature.symbols else best
            entries.append(plan.generate(executable, source.name + suffix, settled, multiples))
        flags = host.select_target(module, target)
        _run(module, "canonicalize,cse")
        stages = {"generic": str(source.module), "kernel": str(module)}
    return Program(source.signature, target, best.schedule, stages, flags, tuple(entries), max_dynamic_bytes=NEAR_BYTES)


def ranked(linalg: str, target: Target, schedule: Schedule, typical: Mapping[str, int]) -> list[Ranked]:
    """The schedules that agree with the fields that are given, best first. Raises `Unsupported`."""
    with mlir.context():
        source = Source(linalg, target)
        plans = source.choices(Request(source.signature, target, schedule, typical))
        return [Ranked(plan.schedule, plan.cost, plan.bound) for plan in plans]


class Source:
    def __init__(self, linalg: str, target: Target) -> None:
        if target.family == "cpu":
            raise Unsupported("it has no main loop for the CPU")
        self.module = mlir.parse(linalg)
        _run(self.module, "linalg-generalize-named-ops")
        self._function: Operation = mlir.only_function(self.module)
        self.signature: Signature = mlir.read_signature(self._function)
        self.name = mlir.symbol_of(self._function)
        self._graph = functools.cache(self._read)

    def choices(self, request: Request) -> Sequence[Plan]:
        """The plans of the variant that decides the schedule, best first."""
        plans, aligned = self.plans(request, {}), _aligned(self.signature)
        return self.plans(request, aligned) if aligned and plans[0].prefers_aligned else plans

    def plans(self, request: Request, multiples: Mapping[str, int]) -> Sequence[Plan]:
        """Best first, given that `multiples` divide the run-time sizes."""
        try:
            graph = self._graph(frozenset(multiples.items()))
            return next(plans for family in _FAMILIES if (plans := family.plans(graph, request)))
        except OverflowError as error:
            raise OperandError(f"{error}; the limit is {LONGEST}. Split the call.") from None

    def _read(self, multiples: frozenset[tuple[str, int]]) -> Graph:
        units = dict.fromkeys(self.signature.symbols, 1) | dict(multiples)
        return read(self._function, self.signature, {x: index(x) // unit * unit for x, unit in units.items()})


def _aligned(signature: Signature) -> dict[str, int]:
    """What must divide the run-time sizes for every access to be of the widest kind."""
    aligned: dict[str, int] = {}
    for tensor in (p.tensor for p in signature.tensors):
        contiguous = [size for size, stride in zip(tensor.shape, tensor.strides, strict=True) if stride == 1]
        for symbol in (x for x in (*contiguous, *tensor.strides, tensor.offset) if contiguous and isinstance(x, str)):
            aligned[symbol] = math.lcm(aligned.get(symbol, 1), WIDEST // tensor.dtype.size)
    return aligned


def _variants(signature: Signature, plan: Plan) -> dict[str, dict[str, int]]:
    """What divides the run-time sizes in each variant: one for whole tiles, one for aligned runs, one for anything."""
    aligned = _aligned(signature)
    whole = dict(aligned)
    for extent, size in plan.tile_sizes:
        if extent.text in signature.symbols:
            whole[extent.text] = math.lcm(whole.get(extent.text, 1), size)
    variants = {"_whole": whole, "_aligned": aligned, "": {}}
    return {suffix: x for (suffix, x), after in zip(variants.items(), (aligned, {}, None), strict=True) if x != after}


def _run(module: ir.Module, passes: str) -> None:
    passmanager.PassManager.parse(f"builtin.module({passes})").run(module.operation)
