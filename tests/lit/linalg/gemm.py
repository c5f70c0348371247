# RUN: %python %s | FileCheck %s
import numpy as np

import ck_mlir as ck
from ck_mlir import dialects

a, b, d = np.empty((64, 32), "f2"), np.empty((48, 32), "f2").T, np.empty((64, 48), "f2")

# CHECK-DAG: [[A:#map[0-9]*]] = affine_map<(d0, d1, d2) -> (d0, d2)>
# CHECK-DAG: [[B:#map[0-9]*]] = affine_map<(d0, d1, d2) -> (d2, d1)>
# CHECK: func.func @gemm(%arg0: tensor<64x32xf16> {ck.name = "a"}
# CHECK-SAME: tensor<32x48xf16> {ck.name = "b", ck.strides = [1, 32]}
# CHECK-SAME: %arg3: f32
# CHECK-SAME: ck.role = "output"
# CHECK: linalg.fill
# CHECK: linalg.generic {indexing_maps = {{.}}[[A]], [[B]],
# CHECK-SAME: iterator_types = ["parallel", "parallel", "reduction"]
# CHECK: -> tensor<64x48xf32>
# CHECK: linalg.generic
# CHECK-COUNT-2: arith.mulf
# CHECK-NEXT: arith.addf
# CHECK-NEXT: arith.truncf {{.*}} f32 to f16
# CHECK-NEXT: linalg.yield
print(dialects.build(ck.Gemm.like(a, b, d, 0.5, 0.5, epilogue=lambda c, d, alpha, beta: alpha * c + beta * d)))

# CHECK-LABEL: func.func @gemm_reduce(
# CHECK-SAME: tensor<?x32xf16> {ck.name = "a", ck.offset = "a_offset", ck.shape = ["m", 32]
# CHECK-SAME: -> (tensor<?x48xf16>, tensor<?xf32>, tensor<?xf32>)
# CHECK: iterator_types = ["parallel", "reduction"]
# CHECK: arith.divf
print(dialects.build(ck.GemmReduce.like(a, b, dynamic="m")))
