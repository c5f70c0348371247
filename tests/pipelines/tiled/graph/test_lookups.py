"""Positions that are read from an integer tensor, in each family that does not expect them."""

import numpy as np
import pytest

import ck_mlir as ck
from support import assert_close, f32, random, target_of, wide

GATHER = """
func.func @f(%table: tensor<50x40xf16>, %ids: tensor<70xi32>, %w: tensor<40x24xf16>) -> RESULT {
  %e = tensor.empty() : tensor<70x40xf16>
  %rows = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i, j)>],
      iterator_types = ["parallel", "parallel"]} ins(%ids : tensor<70xi32>) outs(%e : tensor<70x40xf16>) {
  ^bb0(%id: i32, %old: f16):
    %i = arith.index_cast %id : i32 to index
    %j = linalg.index 1 : index
    %zero = arith.constant 0 : index
    %size = arith.constant 50 : index
    %inside = arith.cmpi ult, %i, %size : index
    %safe = arith.select %inside, %i, %zero : index
    %x = tensor.extract %table[%safe, %j] : tensor<50x40xf16>
    linalg.yield %x : f16
  } -> tensor<70x40xf16>
  LAST
  return %r : RESULT
}"""
USES = {
    "copy": ("tensor<70x40xf16>", "%r = arith.negf %rows : RESULT", lambda rows, w: -rows),
    "product": (
        "tensor<70x24xf32>",
        """%z = arith.constant dense<0.0> : RESULT
        %r = linalg.matmul ins(%rows, %w : tensor<70x40xf16>, tensor<40x24xf16>) outs(%z : RESULT) -> RESULT""",
        np.matmul,
    ),
    "sum": (
        "tensor<70xf32>",
        """%z = arith.constant dense<0.0> : RESULT
        %wide = arith.extf %rows : tensor<70x40xf16> to tensor<70x40xf32>
        %r = linalg.reduce { arith.addf } ins(%wide : tensor<70x40xf32>) outs(%z : RESULT) dimensions = [1]""",
        lambda rows, w: rows.sum(1),
    ),
}


@pytest.mark.parametrize("use", USES)
def test_gathered_rows(device, use):
    result, last, expected = USES[use]
    kernel = ck.compile(GATHER.replace("LAST", last).replace("RESULT", result), target_of(device), "pipeline=tiled")
    table, w, ids = random(50, 40), random(40, 24), (random(70, dtype=f32) * 30).astype(np.int32)
    ids[:2] = np.iinfo(np.int32).min, np.iinfo(np.int32).max
    rows = table[np.where((ids >= 0) & (ids < 50), ids, 0)]
    assert_close(kernel(table, ids, w, device=device), expected(*wide(rows, w)), 40)
