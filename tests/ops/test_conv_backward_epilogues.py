"""Epilogues on the gradient of a convolution's input."""

import numpy as np
import pytest
from formula_support import any_chip

import ck_mlir as ck
from ck_mlir.ops.conv_geometry import LAYOUTS
from conv_support import Problem, draw_problem
from support import assert_close, random, target_of, wide


def epilogue(dx, bias, residual, scale):
    return ck.relu(dx + bias) + scale * residual


def operands_for(problem, by_group=False):
    geometry, layout, shape = problem.geometry, problem.layout, problem.x.shape
    bias = random(geometry.groups, geometry.channels) if by_group else random(shape[layout.index("C")])
    kept = "GC" if by_group else "C"
    spread = bias.reshape([n if axis in kept else 1 for axis, n in zip(layout, shape, strict=True)])
    residual = random(*shape)
    expected = np.maximum(problem.expected("data") + wide(spread)[0], 0) + 0.5 * wide(residual)[0]
    return (problem.dy, problem.w, bias, residual, 0.5), expected


def op_for(problem, operands, **options):
    return ck.ConvBackwardData.like(
        *operands, input_shape=problem.x.shape, **problem.keywords, epilogue=epilogue, **options
    )


@pytest.mark.draws(8)
@pytest.mark.usefixtures("device")
def test_any_geometry(seed, request):
    problem, where = draw_problem(seed, list(LAYOUTS)[2 * seed % len(LAYOUTS)]), any_chip(request, seed)
    operands, expected = operands_for(problem, by_group=seed % 2)
    schedule = (None, "block=64x64x64", "block=64x64x64,split_k=2")[seed % 3]
    kernel = ck.compile(op_for(problem, operands), target_of(where), schedule)
    assert kernel.schedule.pipeline == "tiled"
    assert_close(kernel._run(operands, None, where, poison=True), expected, problem.terms)


def test_positions_that_no_tap_reaches_get_the_epilogue_of_zero(device):
    problem = Problem("NHWC", 2, 2, 8, 8, (7, 6), (1, 2), stride=(2, 3))
    operands, expected = operands_for(problem)
    op = op_for(problem, operands)
    for where in device, "cpu":
        assert_close(ck.compile(op, target_of(where))._run(operands, None, where, poison=True), expected, 16)
    ck.verify(ck.compile(op, target_of(device)), device=device)
    assert "wgmma" in ck.compile(op, "sm_90a", "block=64x64x64").asm
    assert_close(problem.run("data", epilogue=lambda dx: dx + 1, device=device), problem.expected("data") + 1, 16)


def test_run_time_sizes(device):
    example = Problem("NHWC", 2, 1, 8, 8, (7, 6), (3, 3), stride=(2, 1), padding=1)
    op = op_for(example, operands_for(example)[0], dynamic="nh")
    kernel = ck.compile(op, target_of(device), "block=64x64x64")
    problem = example.resized(3, (2, 0))
    operands, expected = operands_for(problem)
    assert_close(kernel._run(operands, None, device, poison=True), expected, problem.terms)


def test_a_bias_is_per_channel_of_the_input():
    problem = Problem("NHWC", 2, 1, 8, 16, (4, 4), (1, 1))
    with pytest.raises(ck.OperandError, match="d0 has 16 values, but axis C has 8 channels"):
        op_for(problem, (problem.dy, problem.w, random(16), problem.x, 1.0))
