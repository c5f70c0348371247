"""What MIOpenDriver's lines compute. `ck.verify` holds a kernel to its op; these hold the op to MIOpen's meaning."""

import numpy as np
import pytest
from stated_problems import is_close, problems_of, results_of

from ck_mlir.cli.problems.miopen.activations import NAMES, Activation

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def run(device):
    return lambda words: results_of(f"miopen {words}", device)


def normalized(x, axes, eps):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def test_a_transposed_convolution_scatters_its_input(run):
    words = "convfp16 -m trans -b 1 -n 2 -c 8 -k 16 -g 2 -H 3 -W 2 -u 2 -v 1 -l 1 -j 3 -p 1 -q 1 -Y 1 -X 1 -O NHWC -F 1"
    (t,) = run(words)
    x, w, y = t["output"], t["weight"], np.zeros((2, 2, 8, 8, 9))
    for row, column in np.ndindex(3, 3):
        y[..., row : row + 6 : 2, 3 * column : 3 * column + 2] += np.einsum("gnchw,gck->gnkhw", x, w[..., row, column])
    assert is_close(t["input"], y[..., 1:-1, 1:-1] + t["bias"][:, None, :, None, None], 4e-3)


def test_a_bias_gradient_sums_all_but_the_channels():
    *_, problem = problems_of("miopen convfp16 -b 1 -F 4 -n 2 -c 8 -k 6 -g 2 -H 4 -W 5 -O CHWN")
    assert [(x.lengths, x.strides) for x in problem.tensors] == [([2, 2, 3, 2, 3], [36, 1, 12, 6, 2]), ([2, 3], [3, 1])]


@pytest.mark.parametrize("kind", [0, 1])
def test_the_fusion_is_bias_then_norm_then_activation(run, kind):
    (t,) = run(f"CBAInferfp16 -n 2 -c 8 -k 8 -H 3 -W 2 -y 1 -x 1 -M {kind} -m 8 -A 0.25")
    c = np.einsum("gnchw,gkc->gnkhw", t["input"], t["weight"][..., 0, 0]) + t["bias"].reshape(8, 1, 1)
    scale, shift, mean, variance = (t[x].reshape(8, -1, 2 - kind) for x in ("scale", "shift", "mean", "variance"))
    y = (c - mean) / np.sqrt(variance + 1e-6) * scale + shift
    assert is_close(t["output"], np.where(y > 0, y, y / 4), 4e-3)


def test_batch_norm_for_each_activation_in_channels_last(run):
    (t,) = run("bnorm -n 6 -c 4 -H 3 -W 2 -L NHWC -s 1 -r 1")
    x = np.moveaxis(t["x"], 1, -1).reshape(6, -1)
    assert is_close(np.moveaxis(t["y"], 1, -1), normalized(x, 0, 1e-3) * t["scale"] + t["shift"])
    assert is_close(t["saved_mean"], x.mean(0))
    assert is_close(t["new_running_variance"], 0.9 * t["running_variance"] + 0.1 * x.var(0, ddof=1))


def test_batch_norms_gradients_pass_through_its_activation(run):
    (t,) = run("bnorm -n 3 -c 4 -H 3 -W 2 -m 1 -b 1 -f 3")
    axes, scale, shift = (0, 2, 3), t["scale"][:, None, None], t["shift"][:, None, None]
    normal = normalized(t["x"], axes, 1e-3)
    dy = t["dy"] * (normal * scale + shift > 0)
    centred = dy - dy.mean(axes, keepdims=True) - normal * (dy * normal).mean(axes, keepdims=True)
    assert is_close(t["dx"], centred * scale / np.sqrt(t["x"].var(axes, keepdims=True) + 1e-3))
    assert is_close(t["dscale"], (dy * normal).sum(axes)) and is_close(t["dshift"], dy.sum(axes))


def test_layer_norm_of_a_sum_from_its_first_axis(run):
    (t,) = run("addlayernorm -X 2x3x4x5 -o 2 -m 3 -e 0.01")
    x = (t["x"] + t["x2"]).reshape(6, 20)
    assert is_close(t["y"], normalized(x, 1, 0.01) * t["weight"] + t["bias"]) and is_close(t["mean"], x.mean(1))


def test_rms_norm_and_its_gradients(run):
    t, back = run("t5layernormfp32 -n 2 -c 3 -W 8")
    assert is_close(t["y"], t["x"] / np.sqrt((t["x"] ** 2).mean(-1, keepdims=True) + 1e-5) * t["weight"])
    assert is_close(back["dweight"], (back["dy"] * back["x"] * back["inverse_deviation"].reshape(2, 3, 1)).sum((0, 1)))


def test_group_norm(run):
    (t,) = run("groupnorm -n 2 -c 6 -D 0 -H 3 -W 2 -g 3")
    assert is_close(t["y"], normalized(t["x"].reshape(2, 3, -1), -1, 1e-5))


def test_max_poolings_indices_count_the_window(run):
    t, back = run("pool --input 2x3x5x6,90x1x18x3 -y 3 -x 2 -p 1 -v 2 -u 1")
    padded = np.pad(t["input"], [(0, 0), (0, 0), (1, 1), (0, 0)], constant_values=-np.inf)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 2), (2, 3))[:, :, ::2].reshape(2, 3, 3, 5, 6)
    assert is_close(t["output"], windows.max(-1)) and (t["indices"] == windows.argmax(-1)).all()
    dx, (n, c, row, column), taps = np.zeros(padded.shape), np.indices((2, 3, 3, 5)), back["indices"].astype(int)
    np.add.at(dx, (n, c, 2 * row + taps // 2, column + taps % 2), back["doutput"])
    assert is_close(back["dinput"], dx[:, :, 1:-1]) and not dx[:, :, [0, -1]].any()


@pytest.mark.parametrize(("mode", "divisor"), [("avg", 2), ("avg_in", 9)])
def test_only_one_average_counts_what_lies_outside(run, mode, divisor):
    (t,) = run(f"pool --input 1x2x5x6,NHWC -z same -u 2 -v 2 -m {mode} -F 1")
    assert is_close(t["output"][..., 2, 2], t["input"][..., 4, 4:].sum(-1) / divisor)


def test_log_softmax_of_each_instance(run):
    t, back = run("softmax -n 2 -c 5 -H 3 -W 2 -a 2 -m 0 -A 2 -B 0.5")
    logs = t["x"] - np.log(np.exp(t["x"]).sum((1, 2, 3), keepdims=True))
    assert is_close(t["y"], 2 * logs + t["prior_y"] / 2)
    dx = back["dy"] - back["dy"].sum((1, 2, 3), keepdims=True) * np.exp(back["y"])
    assert is_close(back["dx"], 2 * dx + back["prior_dx"] / 2)


@pytest.mark.parametrize(("number", "name"), NAMES.items())
def test_activations_and_their_slopes(number, name):
    x, activation = np.linspace(-2.03, 2.03, 20), Activation(name, 0.5, 1.5, 2.0)
    expected = [
        *(x, 1 / (1 + np.exp(-x)), 1.5 * np.tanh(x / 2), x * (x > 0), np.log(1 + np.exp(x)), abs(x)),
        *((0.5 + 1.5 * x).clip(0) ** 2, x.clip(0, 0.5), np.maximum(x, x / 2)),
        *(np.where(x > 0, x, (np.exp(x) - 1) / 2), x.clip(0.5, 1.5)),
    ]
    slope = (activation(x + 1e-6) - activation(x - 1e-6)) / 2e-6
    assert is_close(activation(x), expected[number]) and is_close(activation.gradient(x, x, activation(x)), x * slope)
    assert len(problems_of(f"miopen activfp16 -m {number}")) == 2


def test_tensor_op_and_reduction(run):
    ((t,), (r,)) = run("tensorop -n 1 -c 2 -H 3 -W 4 -o 4 -A 2 -G 3"), run("reduce -D 4,5,6 -O 6 -A 2")
    assert is_close(t["c"], np.minimum(2 * t["a"], t["b"]) + 3 * t["prior_c"])
    assert is_close(r["out"], 2 * abs(r["in"]).sum((0, 2)))


def test_a_row_major_gemm_is_stated_transposed():
    (problem,) = problems_of("miopen gemm -m 20 -n 12 -k 8 -u 1")
    assert [(x.lengths, x.strides) for x in problem.tensors] == [
        ([12, 8], [1, 12]),
        ([8, 20], [20, 1]),
        ([12, 20], [1, 12]),
    ]


@pytest.mark.parametrize(
    ("words", "tensors"),
    [
        ("bnormfp16 -b 1 -s 1", "x:f16 dy:f16 scale:f32 mean:f32 inverse_deviation:f32 dx:f16 dscale:f32 dshift:f32"),
        ("bnormbfp16fp32 -b 1", "x:bf16 dy:f32 scale:bf16 dx:f32 dscale:f32 dshift:f32"),
        ("bnormbfp16 -F 2 -r 1 -I 1", "x:bf16 scale:f32 shift:f32 mean:f32 inverse_deviation:f32 y:bf16"),
        ("CBAInferbfp16 -F 2", "x:bf16 scale:f32 shift:f32 mean:f32 variance:f32 y:bf16"),
        ("layernormfp16", "x:f16 y:f16 mean:f16 inverse_deviation:f16"),
        ("groupnorm -m 1 -F 2", "dy:f32 x:f32 weight:f32 mean:f32 inverse_deviation:f32 dx:f32 dweight:f32 dbias:f32"),
        ("poolfp16 -M 1 -F 2", "doutput:f16 indices:u16 dinput:f16"),
        ("poolfp16 -F 1", "input:f16 output:f16"),
        ("convint8 -b 1", "input:i8 weight:i8 bias:i32 output:i32"),
        ("tensorop", "value:f32 c:f32"),
    ],
)
def test_tensors_and_types(words, tensors):
    (problem,) = problems_of(f"miopen {words}")
    assert [f"{x.name}:{x.type.dtype.name}" for x in problem.tensors] == tensors.split()
