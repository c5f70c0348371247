"""The `tiled` pipeline: our own lowering of contractions, attention and permutes to per-thread kernels."""

from __future__ import annotations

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
from ck_mlir.pipelines.tiled.graph.function import Unsupported
from ck_mlir.pipelines.tiled.graph.loops import LONGEST
from ck_mlir.pipelines.tiled.graph.reader import read
from ck_mlir.pipelines.tiled.kernels.attention import plan as attention
from ck_mlir.pipelines.tiled.kernels.contraction import plan as contraction
from ck_mlir.pipelines.tiled.kernels.elementwise import permute
from ck_mlir.pipelines.tiled.kernels.plan import Plan, Request
from ck_mlir.pipelines.tiled.lang.executable import Executable
from ck_mlir.pipelines.tiled.lang.memory import NEAR_BYTES, WIDEST
from ck_mlir.signature import Signature
from ck_mlir.symbolic import index
from ck_mlir.targets import Target

_FAMILIES = (attention, contraction, permute)  # each has no plans for a graph that is not of its kind


class Ranked(NamedTuple):
    schedule: Schedule  # with every field that applies filled in
    cost: tuple[float, ...]  # compares with those of the same linalg, target and sizes; lower is better


def lower(linalg: str, target: Target, schedule: Schedule) -> Program:
    """Raises `Unsupported` for IR outside the accepted form."""
    with mlir.context():
        source, module = Source(linalg, target), ir.Module.create()
        request, executable = Request(source.signature, target, schedule), Executable(module)
        # The general variant needs the most registers, so a schedule that suits it suits all.
        general = source.plans(request, {})[0]
        settled, entries = replace(request, schedule=general.schedule), []
        for suffix, multiples in _variants(source.signature, general).items():
            plan = source.plans(settled, multiples)[0] if multiples else general
            entries.append(plan.generate(executable, source.name + suffix, settled, multiples))
        flags = host.select_target(module, target)
        _run(module, "canonicalize,cse")
        stages = {"generic": str(source.module), "kernel": str(module)}
    return Program(
        source.signature, target, general.schedule, stages, flags, tuple(entries), max_dynamic_bytes=NEAR_BYTES
    )


def ranked(linalg: str, target: Target, schedule: Schedule, typical: Mapping[str, int]) -> list[Ranked]:
    """The schedules that agree with the fields that are given, best first. Raises `Unsupported`."""
    with mlir.context():
        source = Source(linalg, target)
        plans = source.plans(Request(source.signature, target, schedule, typical), {})
        return [Ranked(plan.schedule, plan.cost) for plan in plans]


class Source:
    def __init__(self, linalg: str, target: Target) -> None:
        if target.family == "cpu":
            raise Unsupported("it has no main loop for the CPU")
        self.module = mlir.parse(linalg)
        _run(self.module, "linalg-generalize-named-ops")
        self._function: Operation = mlir.only_function(self.module)
        self.signature: Signature = mlir.read_signature(self._function)
        name = self._function.attributes["sym_name"].value
        self.name = name if name.isascii() and name.isidentifier() else "kernel"

    def plans(self, request: Request, multiples: Mapping[str, int]) -> Sequence[Plan]:
        """Best first, given that `multiples` divide the run-time sizes."""
        sizes = {x: index(x) // multiples.get(x, 1) * multiples.get(x, 1) for x in self.signature.symbols}
        try:
            graph = read(self._function, self.signature, sizes)
            for family in _FAMILIES:
                if plans := family.plans(graph, request):
                    return plans
        except OverflowError as error:
            raise OperandError(f"{error}; the limit is {LONGEST}. Split the call.") from None
        raise Unsupported(
            "a reduction is not a sum of products of two tensors"
            if graph.reductions
            else "only a contraction may have run-time sizes, groups or several results, or accumulate"
        )


def _variants(signature: Signature, plan: Plan) -> dict[str, dict[str, int]]:
    """What divides the run-time sizes in each variant: one for whole tiles, one for aligned runs, one for anything."""
    aligned: dict[str, int] = {}
    for tensor in (p.tensor for p in signature.tensors):
        contiguous = [size for size, stride in zip(tensor.shape, tensor.strides, strict=True) if stride == 1]
        for symbol in (x for x in (*contiguous, *tensor.strides, tensor.offset) if contiguous and isinstance(x, str)):
            aligned[symbol] = math.lcm(aligned.get(symbol, 1), WIDEST // tensor.dtype.size)
    whole = dict(aligned)
    for extent, size in plan.tile_sizes:
        if extent.text in signature.symbols:
            whole[extent.text] = math.lcm(whole.get(extent.text, 1), size)
    variants = {"_whole": whole, "_aligned": aligned, "": {}}
    return {suffix: x for (suffix, x), after in zip(variants.items(), (aligned, {}, None), strict=True) if x != after}


def _run(module: ir.Module, passes: str) -> None:
    passmanager.PassManager.parse(f"builtin.module({passes})").run(module.operation)
