# RUN: %python %s | FileCheck %s
import numpy as np

import ck_mlir as ck
from ck_mlir import dialects

q, k, bias = np.empty((2, 3, 8, 32), "f2"), np.empty((2, 3, 16, 32), "f2"), np.empty((3, 1, 16), "f2")

# CHECK-LABEL: func.func @attention(
# CHECK-SAME: %arg4: f32 {ck.name = "scale"}
# CHECK: iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction"]} ins(%arg0, %arg1
# CHECK: -> tensor<2x3x8x16xf32>
# CHECK: tensor.collapse_shape %arg3 {{.*}} into tensor<3x16xf16>
# CHECK: arith.mulf %in, %arg4
# CHECK: arith.cmpi sle
# CHECK: arith.constant -3.40282347E+38
# CHECK: arith.maximumf
# CHECK: arith.subf
# CHECK-NEXT: math.exp
# CHECK: arith.truncf {{.*}} f32 to f16
# CHECK: -> tensor<2x3x8x32xf32>
# CHECK: arith.divf
print(dialects.build(ck.Attention.like(q, k, k, bias, 0.5, causal=True)))
