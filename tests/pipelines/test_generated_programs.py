"""Generated linalg is right, or refused with the reason. tests/sweep_programs.py runs any number of seeds."""

import dataclasses
import re

import pytest

from ck_mlir import pipelines
from programs import compile_seeds, generate, judge, judge_seeds
from programs.scalars import FLOAT_OPS, INTEGER_OPS

BATCH = 20


def assert_right(seeds, device, pipeline=None):
    verdicts = judge_seeds(seeds, device, pipeline)
    assert {seed: x.detail for seed, x in verdicts.items() if x.is_fault} == {}
    assert sum(x.outcome == "refused" for x in verdicts.values()) <= 1
    assert sum(x.sharp > x.elements / 2 for x in verdicts.values()) > len(seeds) / 2, "the bounds say too little"


@pytest.mark.draws(5)
def test_on_the_cpu(seed):
    assert_right(range(3 * BATCH * seed, 3 * BATCH * (seed + 1), 3), "cpu")


@pytest.mark.draws(4)
def test_on_each_chip(seed, some_chip):
    assert_right(range(3 * BATCH * seed + 1, 3 * BATCH * (seed + 1), 3), some_chip)


@pytest.mark.draws(1)
def test_through_the_iree_pipeline(seed, device):
    assert_right(range(3 * BATCH * seed + 2, 3 * BATCH * (seed + 1), 3), device, "iree")


@pytest.mark.draws(2)
def test_the_forms_of_tiled_under_drawn_schedules(seed, some_chip):
    """Some have a step that `tiled` refuses."""
    verdicts = judge_seeds(range(BATCH // 2 * seed, BATCH // 2 * (seed + 1)), some_chip, "tiled")
    assert {seed: x.detail for seed, x in verdicts.items() if x.is_fault} == {}
    assert sum(x.outcome == "right" and x.sharp > x.elements / 2 for x in verdicts.values()) >= 3


@pytest.mark.draws(1)
def test_they_compile_for_hopper(seed):
    assert ".entry" in compile_seeds(range(BATCH * seed, BATCH * (seed + 1)), "sm_90a", "iree")


def test_programs_depend_on_their_seed_alone_and_use_every_op():
    texts = [generate(seed).text for seed in range(1500)]
    assert generate(7).text == texts[7]
    used = set(re.findall(r"\b(?:arith|math|scf|tensor|linalg)\.\w+", "".join(texts)))
    assert {*FLOAT_OPS, *INTEGER_OPS, "scf.for", "tensor.pad", "tensor.insert", "linalg.conv_2d_nhwc_hwcf"} <= used


@pytest.mark.parametrize(
    ("right", "wrong", "outcome"), [("arith.addf", "arith.subf", "wrong"), ("memref.store", "lost", "failed")]
)
def test_the_judge_notices_a_broken_pipeline(right, wrong, outcome, monkeypatch):
    def lower(*arguments, original=pipelines.lower):
        lowered = original(*arguments)
        return dataclasses.replace(lowered, stages={"broken": lowered.module.replace(right, wrong)})

    program = next(
        x for x in map(generate, range(1000)) if "accumulate" in x.text and "f32" in x.text and len(x.text) < 1500
    )
    monkeypatch.setattr(pipelines, "lower", lower)
    assert judge(dataclasses.replace(program, text=f"{program.text}// {wrong}"), "cpu").outcome == outcome
