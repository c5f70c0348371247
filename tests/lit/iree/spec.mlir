// RUN: ck-mlir opt %S/../matmul.inc --target gfx942 --stop-after storage \
// RUN:   --schedule pipeline=iree,block=256x128x32,waves=2x2,mma=32x32x8 | FileCheck %s --check-prefix=STORAGE
// RUN: ck-mlir opt %S/../matmul.inc --target gfx942 --stop-after spec \
// RUN:   --schedule pipeline=iree,block=256x128x32,waves=2x2,mma=32x32x8 | FileCheck %s

// B's column-major layout costs no copy: it becomes an indexing map.
// STORAGE: affine_map<(d0, d1, d2) -> (d1, d2)>
// STORAGE: util.func public @{{.*}}(%arg0: !hal.buffer, %arg1: !hal.buffer, %arg2: !hal.buffer)
// STORAGE-NOT: linalg.transpose

// CHECK: MFMA_F32_32x32x8_F16, col_major = true
// CHECK-SAME: reduction = [0, 0, 4], subgroup = [4, 2, 0], workgroup = [256, 128, 0]
// CHECK: flow.dispatch.region
