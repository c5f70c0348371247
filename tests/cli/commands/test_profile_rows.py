"""`ck-mlir profile` for reductions, norms and pooling: CK's arguments, formulas, byte counts and lines."""

import itertools
import re

import numpy as np
import pytest
from formula_support import interpreted

from ck_mlir.cli.commands import profile
from ck_mlir.cli.parsing.options import Parser
from ck_mlir.cli.problems import inits
from ck_mlir.cli.programs.row_operations import ROW_OPERATIONS
from ck_mlir.cli.running import instances
from ck_mlir.targets import as_target

EMULATOR = "--device emulator:gfx942 --schedule default"
IMAGE = "--length 2 8 5 6 --wsize 2 3 --wstride 2 1 --wdilation 1 2 --pad1 1 1 --pad2 0 1"  # gives 3 x 4
VOLUME = "--length 1 8 3 4 5 --wsize 2 2 2 --wstride 1 2 2 --wdilation 1 1 1 --pad1 0 1 0 --pad2 0 1 1"  # 2 x 3 x 3
GROUPS, BATCH = "--length 2 3 4 2 8", "-D 3,4,2,8 -R 0,1,2 -v 1"
RATE = "nan ms, nan GB/s"

# The arguments, the number of results, CK's count of bytes, and its closing lines up to the instance's name.
CASES = {
    "reduce": ("--half -D 6,4,10 -R 0,2 -O 4 -I 1 -S 2,1 -v 1 3 1", 8, 488, f"Best Perf: {RATE}\n"),
    "softmax": (
        "1 1 2 0 1 --length 2 3 40 --stride 144 48 1 --reduce 1 2 --alpha 2 --beta 2",
        240,
        1440,
        "Best Perf for datatype = f16_f16, length = 2,3,40, stride = 144,48,1, reduce dims 1,2, alpha = 2, beta = 2, "
        f"{RATE}, ",
    ),
    "layernorm_fwd": (
        "0 1 2 0 1 --length 3 2 4 5",
        120,
        640,
        f"length = 3,2,4,5, stride = 40,20,5,1, reduce dims 1,2,3\nbest perf = {RATE}, ",
    ),
    "layernorm_bwd_data": ("0 1 2 0 1 --length 4 33", 132, 874, f"length = 4,33, reduce dims 1\nbest perf = {RATE},"),
    "layernorm_bwd_gamma_beta": ("1 1 2 0 1 --length 4 33", 66, 1352, f"4,33, reduce dims 0\nbest perf = {RATE},"),
    "groupnorm": (f"0 1 2 0 1 {GROUPS}", 384, 1600, f"length = 2,3,4,2,8\nbest perf = {RATE}, "),
    "groupnorm_bwd_data": (f"1 1 2 0 1 {GROUPS}", 384, 4704, f"reduce dims 1,2,4\nbest perf = {RATE},"),
    "groupnorm_bwd_gamma_beta": (f"1 1 2 0 1 {GROUPS}", 32, 3232, f"reduce dims 0,1,2\nbest perf = {RATE},"),
    "bnorm_fwd": (f"{BATCH} 0 1 1 3 1", 224, 992, f"\nbest perf = {RATE}, "),
    "bnorm_bwd": (f"{BATCH} 5 0 3 1", 208, 1984, f"\nbest perf = {RATE}, "),
    "bnorm_infer": ("-D 3,8,2,4 -R 0,2,3 -v 1 6 2 1", 192, 3264, f"\nbest perf = {RATE}, "),
    "max_pool2d_fwd": (f"3 1 1 0 1 1 {IMAGE}", 384, 1440, f"length = 2,8,5,6\nbest perf = {RATE}, "),
    "pool3d_fwd": (f"5 1 2 0 1 0 1 {VOLUME}", 144, 1248, f"length = 1,8,3,4,5\nbest perf = {RATE}, "),
    "max_pool2d_bwd": (f"3 1 1 0 1 {IMAGE}", 480, 1440, f"length = 2,8,3,4\nbest perf = {RATE}, "),
    "max_pool3d_bwd": (f"0 1 2 0 1 {VOLUME}", 480, 1824, f"length = 1,8,2,3,3\nbest perf = {RATE}, "),
    "avg_pool2d_bwd": (f"7 1 2 0 1 {IMAGE}", 480, 672, f"length = 2,8,3,4\nbest perf = {RATE}, "),
    "avg_pool3d_bwd": (f"1 1 2 0 1 {VOLUME}", 480, 2496, f"length = 1,8,2,3,3\nbest perf = {RATE}, "),
}


def parsed(line):
    profile.add_arguments(parser := Parser())
    arguments = parser.parse_args(line.split())
    operation = ROW_OPERATIONS[arguments.name]
    values = operation.read(arguments)
    return values, operation.build(values, as_target("gfx942"))


@pytest.mark.parametrize("name", ROW_OPERATIONS)
def test_each_operation_verifies_on_the_emulator_and_prints_cks_lines(cli, name):
    arguments, elements, nbytes, closing = CASES[name]
    run = cli(f"profile {name} {arguments} {EMULATOR}")
    assert run.passed_on_emulator(elements)
    assert re.fullmatch(rf"Perf: +{RATE}, pipeline=tiled,\S+", run.lines("Perf:")[0])
    assert bool(run.lines("pass")) == (name.split("_")[0] not in ("reduce", "softmax", "bnorm"))
    assert closing + "pipeline=tiled" * (name != "reduce") in run.out
    assert parsed(f"{name} {arguments}")[1].nbytes == nbytes


def normalized(x, axes, eps):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def data_gradient(g, normal, inv_std, axes):
    return inv_std * (g - g.mean(axes, keepdims=True) - normal * (g * normal).mean(axes, keepdims=True))


def reduce(x, old):
    magnitudes = abs(x).transpose(1, 0, 2).reshape(4, -1)
    return 2 * magnitudes.max(1) + old, magnitudes.argmax(1)


def bnorm_fwd(x, scale, bias, mean, variance):
    own, spread = x.mean((0, 1, 2)), x.var((0, 1, 2))
    y = normalized(x, (0, 1, 2), 2**-23) * scale + bias
    return y, own, (spread + 2**-23) ** -0.5, 0.9 * mean + 0.1 * own, 0.9 * variance + 0.1 * spread


def bnorm_bwd(x, dy, scale):
    axes = 0, 1, 2
    normal = normalized(x, axes, 2**-23)
    return data_gradient(dy * scale, normal, x.var(axes) ** -0.5, axes), (dy * normal).sum(axes), dy.sum(axes)


def taps(values, pooled):
    """Each output's position in a channels-last tensor, with that of each of its taps that is not padding."""
    for out in np.ndindex(pooled[1:-1]):
        for tap in itertools.product(*map(range, values["wsize"])):
            at = np.multiply(out, values["wstride"]) + np.multiply(tap, values["wdilation"]) - values["pad1"]
            if (at >= 0).all() and (at < values["length"][2:]).all():
                yield (slice(None), *out), (slice(None), *at)


def pooling(name, values, shape, x, indices=None):
    result = np.zeros(shape)
    if name == "max_pool2d_fwd":
        result[:], offsets, chosen = -np.inf, np.arange(x.size).reshape(x.shape), np.zeros(shape)
        for out, at in taps(values, shape):
            chosen[out] = np.where(x[at] > result[out], offsets[at], chosen[out])
            result[out] = np.maximum(result[out], x[at])
        return result, chosen
    if indices is not None:
        np.add.at(result.reshape(-1), indices.astype(int), x)
    for out, at in taps(values, shape if "fwd" in name else x.shape) if indices is None else ():
        source, destination = (at, out) if "fwd" in name else (out, at)
        result[destination] += x[source] / np.prod(values["wsize"])
    return (result,)


def each_group(statistic):
    return statistic[:, None, None, :, None]


FORMULAS = {
    "reduce": reduce,
    "softmax": lambda x, old: [2 * np.exp(x) / np.exp(x).sum((1, 2), keepdims=True) + 2 * old],
    "layernorm_fwd": lambda x, gamma, beta: [normalized(x, (1, 2, 3), 1e-4) * gamma + beta],
    "layernorm_bwd_data": lambda dy, x, gamma, m, r: [
        data_gradient(dy * gamma, (x - m[:, None]) * r[:, None], r[:, None], 1)
    ],
    "layernorm_bwd_gamma_beta": lambda dy, x, m, r: [(dy * (x - m[:, None]) * r[:, None]).sum(0), dy.sum(0)],
    "groupnorm": lambda x, gamma, beta: [normalized(x, (1, 2, 4), 1e-6) * gamma + beta],
    "groupnorm_bwd_data": lambda dy, x, gamma, m, r: [
        data_gradient(dy * gamma, (x - each_group(m)) * each_group(r), each_group(r), (1, 2, 4))
    ],
    "groupnorm_bwd_gamma_beta": lambda dy, x, m, r: [
        (dy * (x - each_group(m)) * each_group(r)).sum((0, 1, 2)),
        dy.sum((0, 1, 2)),
    ],
    "bnorm_fwd": bnorm_fwd,
    "bnorm_bwd": bnorm_bwd,
    "bnorm_infer": lambda x, scale, bias, m, v: [
        ((x.transpose(0, 2, 3, 1) - m) / np.sqrt(v + 2**-23) * scale + bias).transpose(0, 3, 1, 2)
    ],
}


@pytest.mark.parametrize("name", ROW_OPERATIONS)
def test_each_operation_states_cks_formula(name):
    """The command holds a kernel to its op's linalg. This holds that linalg to CK's definition, in f32 or f64."""
    values, _ = parsed(f"{name} {CASES[name][0]}")
    operation, wide = ROW_OPERATIONS[name], parsed("pool3d_fwd 1 1 2 0 1 0 1 " + VOLUME)[0]["dtype"]
    problem = operation.build(values | {"dtype": wide, "half": False}, as_target("gfx942"))
    arguments, _ = inits.make_arrays(problem, operation.modes[values["init"]])
    results, exact = interpreted(problem.op, *arguments), [x.astype(float) for x in arguments]
    expected = FORMULAS[name](*exact) if name in FORMULAS else pooling(name, values, results[0].shape, *exact)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-5, atol=5e-6)


def test_a_pooling_with_no_arguments_has_cks_defaults():
    _, problem = parsed("avg_pool2d_bwd")
    assert [(x.type.dtype.name, x.lengths, x.strides) for x in problem.tensors] == [
        ("f8E4M3FNUZ", [2, 32, 16, 16], [8192, 1, 512, 32]),
        ("f8E4M3FNUZ", [2, 32, 30, 30], [28800, 1, 960, 32]),
    ]


def test_a_sweep_tries_the_models_first_choices_whole():
    _, problem = parsed("reduce -D 4,1469440 -R 1 2 1")
    found = instances.find(problem, as_target("gfx942"), None, instances.whole_k({}))
    assert len(found.schedules) == 12 and min(x.split_k for x in found.schedules) > 1


@pytest.mark.parametrize(
    ("line", "phrases"),
    [
        ("reduce -D 4,8 2 1", ["-R is missing"]),
        ("reduce -D 4,8 -R 1,1 2 1", ["-R is 1,1", "from 0 to 1"]),
        ("reduce -D 4,8 -R 1 -O 1 2 1", ["reduceOp is '1'", "7 (norm2)"]),
        ("reduce -D 4,8 -R 1 -I 1 2 1", ["a sum has no indices"]),
        ("reduce -D 4,8 -R 1 -S 2 2 1", ["-S has 1 values"]),
        ("softmax 0 1 1 0 0 --length 4 8 2 --stride 8 1 --reduce 2", ["--stride has 2 values"]),
        ("groupnorm 0 1 1 0 0 --length 4 8", ["N H W G C"]),
        ("bnorm_infer -D 2,3,4,5 -R 0,1 0 1 0", ["-R has 2 axes"]),
        ("max_pool2d_bwd 0 1 1 0 0 --length 2 8 5 6", ["--wsize is missing"]),
        ("max_pool2d_bwd --wsize 3 3", ["got 0 arguments"]),
    ],
)
def test_refusals(cli, line, phrases):
    assert cli(f"profile {line}").refused(*phrases)
