"""Judges several programs with one run of the compiler, most of whose time on a small one is a fixed cost.

Each is lowered as it always is. Only the modules of the `iree` pipeline are put together, and each kernel calls its own
function. Those of `tiled` all give their executable the same name.
"""

import contextlib
import random
from dataclasses import replace
from unittest import mock

import ck_mlir as ck
from ck_mlir import compiler, mlir, pipelines
from ck_mlir.pipelines.tiled.kernels.repacking import rewrite
from ck_mlir.runtime import open_device
from ck_mlir.targets import as_target
from programs.generator import generate
from programs.judge import judge


def judge_seeds(seeds, device, pipeline=None):
    """A verdict for each seed. If they fail to compile together, each is compiled alone.

    For `tiled` the programs are in its families' forms, the schedules are drawn, and even small operands are repacked.
    """
    with (
        mock.patch.multiple(rewrite, LEAST_PRODUCTS=0, LEAST_USES=4)
        if pipeline == "tiled"
        else contextlib.nullcontext()
    ):
        return _judge_together({seed: generate(seed, pipeline == "tiled") for seed in seeds}, device, pipeline)


def _some_schedule(linalg, target, seed):
    """The default, or any that fits, perhaps with its sums split."""
    draw, default = random.Random(seed), ck.Schedule(pipeline="tiled")
    if draw.random() < 0.25:
        return default
    split = draw.choice([{}, {}, {}, {"split_k": 2}, {"split_k": 3}, {"split_k": 7}, {"stream_k": ck.StreamK(3)}])
    try:
        return draw.choice(pipelines.ranked(linalg, target, replace(default, **split), {})).schedule
    except ck.ScheduleError:
        return draw.choice(pipelines.ranked(linalg, target, default, {})).schedule


def _judge_together(programs, device, pipeline):
    schedules, lowered = dict.fromkeys(programs, ck.Schedule(pipeline=pipeline)), {}
    for seed, program in programs.items():
        with contextlib.suppress(Exception):  # the judge will meet it again
            target, linalg = as_target(open_device(device).target), pipelines.adopt(program.text, pipeline).linalg
            if pipeline == "tiled":
                schedules[seed] = _some_schedule(linalg, target, seed)
            if len(programs) > 1:
                lowered[linalg] = pipelines.lower(linalg, target, schedules[seed])
    binaries = {}
    for flags in {x.flags for x in lowered.values() if x.schedule.pipeline == "iree"}:
        modules = [x.module for x in lowered.values() if x.flags == flags]
        dumps = compiler._DUMPS[:2] if device == "cpu" else compiler._DUMPS  # no check reads the CPU's listing
        with contextlib.suppress(ck.CompileError), mock.patch.object(compiler, "_DUMPS", dumps):
            binaries |= dict.fromkeys(
                modules, compiler.compile_module(_joined(modules), (*flags, "--mlir-disable-threading"))
            )
    lower, compile_module = pipelines.lower, compiler.compile_module
    with (
        mock.patch.object(pipelines, "lower", lambda text, *rest: lowered.get(text) or lower(text, *rest)),
        mock.patch.object(
            compiler, "compile_module", lambda text, flags: binaries.get(text) or compile_module(text, flags)
        ),
    ):
        return {seed: judge(program, device, schedules[seed], seed) for seed, program in programs.items()}


def compile_seeds(seeds, target, pipeline=None):
    """For a chip that is not at hand: the lowered programs' listing. Raises if the compiler fails."""
    lowered = [
        pipelines.lower(pipelines.adopt(generate(seed).text).linalg, as_target(target), ck.Schedule(pipeline=pipeline))
        for seed in seeds
    ]
    (flags,) = {x.flags for x in lowered if x.schedule.pipeline == "iree"}
    return compiler.compile_module(_joined([x.module for x in lowered]), (*flags, "--mlir-disable-threading")).assembly


def _joined(modules):
    with mlir.context():
        first, *others = map(mlir.parse, modules)
        for op in [op for module in others for op in module.body.operations]:
            first.body.append(op)
        return str(first)
