"""What only looks like attention must be refused, since the kernel never looks at the IR again."""

import re

import numpy as np
import pytest
from graph_values import graph_of

import ck_mlir as ck
from ck_mlir import dialects
from ck_mlir.pipelines.tiled.graph.function import Unsupported
from ck_mlir.pipelines.tiled.kernels.attention.match import match
from support import bf16, random, target_of, wide

HALF, FULL, ROW = "tensor<16x16xf16>", "tensor<16x16xf32>", "tensor<16xf32>"
ATTENTION = f"""
func.func @f(%q: {HALF}, %k: {HALF}, %v: {HALF}) -> RESULT {{
  %zeros = arith.constant dense<0.0> : {FULL}
  %none = arith.constant dense<0.0> : {ROW}
  %floor = arith.constant dense<-1.0e30> : {ROW}
  %scores = linalg.matmul ins(%q, %k : {HALF}, {HALF}) outs(%zeros : {FULL}) -> {FULL}
  %largest = linalg.reduce {{ arith.maximumf }} ins(%scores : {FULL}) outs(%floor : {ROW}) dimensions = [1]
  %each = linalg.broadcast ins(%largest : {ROW}) outs(%zeros : {FULL}) dimensions = [1]
  %lowered = arith.subf %scores, %each : {FULL}
  %weights = math.exp %lowered : {FULL}
  %total = linalg.reduce {{ arith.addf }} ins(%weights : {FULL}) outs(%none : {ROW}) dimensions = [1]
  %rounded = arith.truncf %weights : {FULL} to {HALF}
  %sums = linalg.matmul ins(%rounded, %v : {HALF}, {HALF}) outs(%zeros : {FULL}) -> {FULL}
  %divisors = linalg.broadcast ins(%total : {ROW}) outs(%zeros : {FULL}) dimensions = [1]
  %o = arith.divf %sums, %divisors : {FULL}
  LAST
  return %r : RESULT
}}"""


def attention(last=f"%r = arith.negf %o : {FULL}", result=FULL):
    return ATTENTION.replace("LAST", last).replace("RESULT", result)


def test_a_slice_of_attention_that_was_written_by_hand(device):
    part = "tensor<5x8xf32>"
    text = attention(f"%r = tensor.extract_slice %o[3, 8] [5, 8] [2, 1] : {FULL} to {part}", part)
    q, k, v = (random(16, 16) for _ in range(3))
    weights = np.exp(np.matmul(*wide(q, k)))
    o = ck.compile(text, target_of(device), "pipeline=tiled")(q, k, v, device=device)
    np.testing.assert_allclose(o, (weights / weights.sum(1, keepdims=True) @ v)[3:13:2, 8:], atol=4e-3)


def test_the_result_may_use_the_maximum(device):
    q, k, v = (random(16, 16) for _ in range(3))
    scores = np.matmul(*wide(q, k))
    o = ck.compile(attention(f"%r = arith.addf %o, %each : {FULL}"), target_of(device), "pipeline=tiled")
    expected = np.exp(scores) / np.exp(scores).sum(1, keepdims=True) @ v + scores.max(1, keepdims=True)
    np.testing.assert_allclose(o(q, k, v, device=device), expected, atol=4e-3)


def test_two_products_in_a_chain_are_one_kernel(device):
    text = attention(f"%r = arith.negf %sums : {FULL}").replace("truncf %weights", "truncf %scores")
    q, k, v = (random(16, 16) for _ in range(3))
    with ck.record() as launches:
        o = ck.compile(text, target_of(device), "pipeline=tiled")(q, k, v, device=device)
    np.testing.assert_allclose(o, -np.matmul(*wide(q, k)) @ v, atol=3e-2)
    assert len(launches) == 1


def test_weights_that_are_exact_round_their_ties_to_even(device):
    text = attention(f"%r = arith.negf %sums : {FULL}").replace("truncf %weights", "truncf %scores")
    q, k, v = np.zeros((3, 16, 16), bf16)
    q[0, :2], k[:2, 0], v[0, 0] = 1, (256, 1), 1  # 257 lies between two bf16
    kernel = ck.compile(text.replace("xf16", "xbf16"), target_of(device), "pipeline=tiled")
    assert kernel(q, k, v, device=device)[0, 0] == -256


@pytest.mark.parametrize(
    "last",
    [
        f"""%one = arith.constant 1.0 : f32
        %r = tensor.pad %o low[0, 0] high[16, 0] {{ ^bb0(%i: index, %j: index): tensor.yield %one : f32 }}
            : {FULL} to tensor<32x16xf32>""",
        f"%r = tensor.concat dim(0) %zeros, %o : ({FULL}, {FULL}) -> tensor<32x16xf32>",
    ],
    ids=["pad", "concat"],
)
def test_a_result_with_more_rows_than_there_are_queries_is_refused(last):
    with graph_of(attention(last, "tensor<32x16xf32>")) as graph, pytest.raises(Unsupported, match="padded or joined"):
        match(graph)


@pytest.mark.parametrize(
    ("line", "old", "new", "message"),
    [
        ("%largest", "[1]", "[0]", "own maximum"),
        ("%each", "[1]", "[0]", "one maximum from each row"),
        ("%total", "[1]", "[0]", "one maximum from each row"),
        ("%divisors", "[1]", "[0]", "not multiplied by the rounded weights"),
        ("%lowered", "%scores, %each", "%each, %scores", "one maximum from each row|not those of a softmax"),
        ("%weights", "math.exp", "math.exp2", "no math.exp"),
        ("%rounded", "%weights", "%lowered", "not multiplied by the rounded weights"),
        ("%none", "0.0", "1.0", "does not start at zero"),
        ("%floor", "-1.0e30", "0xFF800000", "no finite start"),
        ("%sums", "%v :", "%rounded :", "is not|comes from a reduction"),
    ],
)
def test_one_changed_line_is_refused(line, old, new, message):
    lines = [x.replace(old, new) if x.startswith(f"  {line} =") else x for x in attention().splitlines()]
    with graph_of("\n".join(lines)) as graph, pytest.raises(Unsupported, match=message):
        match(graph)


def test_a_mask_that_hides_every_key_is_refused():
    """The compiler would remove the whole loop, and leave no kernel that has the schedule."""
    q = random(1, 1, 24, 32)
    text = dialects.build(ck.Attention.like(q, q, q, causal=True))
    hidden = re.sub(r"arith.cmpi sle, (%\w+), (%\w+)", r"arith.cmpi slt, \1, %zero", text)
    hidden = hidden.replace("    %0 = ", "    %zero = arith.constant 0 : index\n    %0 = ", 1)
    with pytest.raises(ck.ScheduleError, match="its mask hides every key"):
        ck.compile(hidden, "gfx942", "pipeline=tiled")
