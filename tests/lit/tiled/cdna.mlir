// RUN: ck-mlir opt %S/../matmul.inc --target gfx942 --schedule block=256x128x32 --stop-after kernel | FileCheck %s

// CHECK: no_pipeline workgroup_size = [256, 1, 1] subgroup_size = 64
// CHECK: hal.executable.export public @matmul
// CHECK: func.func @matmul()
// CHECK: rocdl.make.buffer.rsrc
// CHECK: memref.alloc() {{.*}} memref<32768xi8, #gpu.address_space<workgroup>>
// CHECK: scf.for
// CHECK: amdgpu.mfma 32x32x8
// CHECK: amdgpu.lds_barrier
// CHECK: llvm.store {{.*}} vector<4xi32>, !llvm.ptr<3>
// CHECK: rocdl.raw.ptr.buffer.load {{.*}} vector<4xi32>
// CHECK: amdgpu.mfma 32x32x8
// CHECK: amdgpu.lds_barrier
// CHECK: scf.yield
// CHECK: rocdl.raw.ptr.buffer.store {{.*}} vector<4xi32>
// CHECK: util.func public @matmul(%arg0: !hal.buffer, %arg1: !hal.buffer, %arg2: !hal.buffer)
// CHECK: flow.dispatch @kernels::@matmul[%c4]
// CHECK-NOT: flow.dispatch
