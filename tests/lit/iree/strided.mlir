// RUN: ck-mlir opt %s --target cpu --stop-after copies | FileCheck %s --check-prefix=COPIES
// RUN: ck-mlir opt %s --target cpu --stop-after numerics | FileCheck %s

// COPIES: stream.executable
// COPIES-NOT: iree_linalg_ext.map_store

// fp8 is decoded from its bits.
// CHECK-NOT: arith.extf
// CHECK: arith.bitcast {{.*}} f8E4M3FN to i8
// CHECK-NOT: arith.extf
func.func @widen(%x: tensor<8x8xf8E4M3FN>, %out: tensor<8x8xf32> {ck.role = "output", ck.strides = [9, 1]})
    -> tensor<8x8xf32> {
  %y = linalg.copy ins(%x : tensor<8x8xf8E4M3FN>) outs(%out : tensor<8x8xf32>) -> tensor<8x8xf32>
  return %y : tensor<8x8xf32>
}
