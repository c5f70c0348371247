// RUN: ck-mlir opt %s --target gfx942 --stop-after kernel | FileCheck %s

// H and W are one loop of 640, so each image is ten tiles. Both sides move 16 bytes per lane.
// CHECK-COUNT-2: rocdl.raw.ptr.buffer.load {{.*}} vector<4xi32>
// CHECK-COUNT-2: llvm.store {{.*}} vector<4xi32>, !llvm.ptr<3>
// CHECK: amdgpu.lds_barrier
// CHECK-COUNT-2: rocdl.raw.ptr.buffer.store {{.*}} vector<4xi32>
// CHECK: flow.dispatch @kernels::@channels_last[%c20]
// CHECK-NOT: flow.dispatch
func.func @channels_last(%x: tensor<2x64x128x5xf16>) -> tensor<2x128x5x64xf16> {
  %empty = tensor.empty() : tensor<2x128x5x64xf16>
  %y = linalg.transpose ins(%x : tensor<2x64x128x5xf16>) outs(%empty : tensor<2x128x5x64xf16>) permutation = [0, 2, 3, 1]
  return %y : tensor<2x128x5x64xf16>
}
