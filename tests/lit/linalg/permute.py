# RUN: %python %s | FileCheck %s
import numpy as np

import ck_mlir as ck
from ck_mlir import dialects

# CHECK: [[X:#map[0-9]*]] = affine_map<(d0, d1, d2) -> (d0, d2, d1)>
# CHECK: linalg.generic {indexing_maps = {{.}}[[X]],
# CHECK-SAME: ins(%arg0 : tensor<2x3x4xf16>) outs(%arg1 : tensor<2x4x3xf16>)
# CHECK-NEXT: ^bb0
# CHECK-NEXT: linalg.yield %in
print(dialects.build(ck.Permute.like(np.empty((2, 3, 4), "f2"), (0, 2, 1))))
