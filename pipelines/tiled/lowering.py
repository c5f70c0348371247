"""The `tiled` pipeline: our own lowering of a function to per-thread kernels, by the family that takes it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from iree.compiler import ir

from ck_mlir import mlir
from ck_mlir.pipelines import host
from ck_mlir.pipelines.program import ANY_SIZES, Expected, Program
from ck_mlir.pipelines.schedule import Schedule
from ck_mlir.pipelines.tiled.kernels.launcher import Executable
from ck_mlir.pipelines.tiled.kernels.plan import Bound
from ck_mlir.pipelines.tiled.lang.memory import NEAR_BYTES
from ck_mlir.pipelines.tiled.source import Source
from ck_mlir.targets import Target

# Our module is already as IREE's early phases would leave it, and its passes verify it. These save 40% of a compile.
# It has one executable, so threads only cost.
_SHORTCUTS = ("--compile-from=flow", "--verify=false", "--mlir-disable-threading")


class Ranked(NamedTuple):
    schedule: Schedule  # with every field that applies filled in
    cost: tuple[float, ...]  # compares with those of the same linalg, target and sizes; lower is better
    bound: Bound | None


def lower(linalg: str, target: Target, schedule: Schedule, expected: Expected = ANY_SIZES) -> Program:
    """Raises `Unsupported` for IR outside the accepted form."""
    with mlir.context():
        source, module = Source(linalg, target), ir.Module.create()
        executable, entries = Executable(module), []
        main, variants = source.variants(schedule, expected)
        for suffix, multiples, own, plan in variants:
            entry = plan.generate(
                executable, source.name + suffix, source.request(own.schedule, own.typical), multiples
            )
            entries.append(replace(entry, schedule=None if own.schedule == main else own.schedule, regions=own.regions))
        flags = (*host.select_target(module, target), *_SHORTCUTS)
        mlir.run_passes(module, "canonicalize,cse")
        stages = {"generic": str(source.module), "kernel": str(module)}
        note = " ".join(dict.fromkeys(note for variant in variants for note in variant.plan.notes))
    return Program(source.signature, target, main, stages, flags, tuple(entries), note, max_dynamic_bytes=NEAR_BYTES)


def ranked(
    linalg: str, target: Target, schedule: Schedule, typical: Mapping[str, int], is_aligned: bool | None = None
) -> list[Ranked]:
    """The schedules that agree with the fields that are given, best first. Raises `Unsupported`.

    With `is_aligned` they are for that variant alone, and otherwise for a kernel that has one schedule in all.
    """
    with mlir.context(builds=()):
        source = Source(linalg, target)
        request = source.request(schedule, typical)
        plans = source.choices(request) if is_aligned is None else source.plans(request, source.multiples(is_aligned))
        return [Ranked(plan.schedule, plan.cost, plan.bound) for plan in plans]
