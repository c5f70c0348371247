"""IREE's attention op, which reaches our fused kernel."""

import re

import numpy as np
import pytest

import ck_mlir as ck
from ck_mlir.pipelines import adopt
from support import f32, random, target_of, wide


def attention(element="f16", keys="70", values="h, j, e", mask=None, attributes="<{MAPS}>"):
    sizes = {"h": "2", "i": "24", "j": keys, "d": "32", "e": "16"}
    axes = ["h, i, d", "h, j, d", values, "", *["i, j"] * bool(mask), "h, i, e"]
    q, k, v, _, *masks, o = (f"tensor<{''.join(sizes[x] + 'x' for x in own[::3])}{element}>" for own in axes)
    masks = [x.replace(element, mask) for x in masks]
    maps = ", ".join(f"affine_map<(h, i, e, d, j) -> ({x})>" for x in axes)
    return f"""
    func.func @f(%q: {q}, %k: {k}, %v: {v}{"".join(f", %mask: {x}" for x in masks)}) -> {o} {{
      %scale = arith.constant 0.25 : {element}
      %none = tensor.empty() : {o}
      %o = iree_linalg_ext.attention {attributes.replace("MAPS", f"indexing_maps = [{maps}]")}
          ins(%q, %k, %v, %scale{", %mask" * bool(mask)} : {", ".join([q, k, v, element, *masks])}) outs(%none : {o}) {{
        ^bb0(%score: f32): iree_linalg_ext.yield %score : f32
      }} -> {o}
      return %o : {o}
    }}"""


@pytest.mark.parametrize(
    "options",
    [
        {"attributes": "{MAPS,\n decomposition_config = {qk_attrs = {attention_qk_matmul}}\n}", "mask": "f32"},
        {"values": "h, e, j", "mask": "i8"},
        {"keys": "?"},
    ],
    ids=["older, with a bias", "transposed values, with a mask", "any keys"],
)
def test_it_is_one_fused_kernel(device, options):
    sizes = {"n": 70} if "keys" in options else None
    kernel = ck.compile(attention(**options), target_of(device), "pipeline=tiled,split_k=1", sizes=sizes)
    q, k, v, bias = random(2, 24, 32), random(2, 70, 32), random(2, 70, 16), random(24, 70, dtype=f32)
    masks = {"f32": [bias], "i8": [(bias > 0).astype(np.int8)], None: []}[options.get("mask")]
    added = {"f32": bias, "i8": np.where(bias > 0, 0, -np.inf), None: 0}[options.get("mask")]
    weights = np.exp(np.matmul(*wide(q, k.swapaxes(1, 2))) / 4 + added)
    with ck.record() as launches:
        o = kernel(q, k, v.swapaxes(1, 2) if "values" in options else v, *masks, device=device)
    np.testing.assert_allclose(o, weights / weights.sum(2, keepdims=True) @ v, atol=3e-3)
    assert len(launches) == 1
    ck.verify(kernel, device=device)


def test_the_form_from_before_it_had_a_region():
    older = re.sub(r"\{\s*\^bb0.*?\} (?=->)", "", attention(attributes="{MAPS}"), flags=re.DOTALL)
    assert "yield" not in older and adopt(older) == adopt(attention())


def test_it_stays_irees_in_f32_and_on_request():
    assert "iree_linalg_ext.attention" in adopt(attention("f32")).linalg
    assert "iree_linalg_ext.attention" in adopt(attention(), "iree").linalg
