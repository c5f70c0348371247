"""Runs the problems that a command line states, so that a test can hold them to formulas of its own."""

import shlex

import numpy as np

import ck_mlir as ck
from ck_mlir.cli.command_line import COMMANDS
from ck_mlir.cli.parsing.options import Parser
from ck_mlir.cli.problems import inits
from ck_mlir.cli.problems.problem import tensors_among
from ck_mlir.cli.programs.operations import OPERATIONS
from ck_mlir.runtime import open_device
from ck_mlir.targets import as_target, target_of


def jobs_of(line):
    name, *words = shlex.split(line)
    COMMANDS[name].add_arguments(parser := Parser())
    return COMMANDS[name].jobs(parser.parse_args(words))


def problems_of(line, target="gfx942"):
    return [(job.operation or OPERATIONS[job.name]).build(job.values, as_target(target)) for job in jobs_of(line)]


def results_of(line, device):
    return [tensors_after(problem, device) for problem in problems_of(line, target_of(open_device(device)))]


def tensors_after(problem, device):
    """By name, in float64, with their axes as they are printed."""
    arguments, out = inits.make_arrays(problem, inits.Mode(*[inits.Fill(-1.0, 1.0)] * 3))
    ck.compile(problem.op, target_of(open_device(device)))(*arguments, out=out, device=device)
    pairs = zip(problem.tensors, tensors_among([*arguments, out]), strict=True)
    return {x.name: array.transpose(x.shown or range(array.ndim)).astype(np.float64) for x, array in pairs}


def is_close(got, expected, tolerance=1e-4):
    np.testing.assert_allclose(got, np.reshape(expected, got.shape), rtol=tolerance, atol=tolerance)
    return True
