// RUN: ck-mlir opt %S/../matmul.inc --target gfx942 --schedule block=256x128x32 --stop-after isa | FileCheck %s
// RUN: ck-mlir opt %S/../matmul.inc --target gfx942 --schedule block=256x128x32 --stop-after llvm \
// RUN:   | FileCheck %s --check-prefix=LLVM

// LLVM: define amdgpu_kernel void @matmul(
// LLVM: @llvm.amdgcn.mfma.f32.32x32x8f16

// CHECK-LABEL: matmul:
// CHECK: ds_read_b128
// CHECK: v_mfma_f32_32x32x8_f16
// CHECK: s_barrier
// CHECK: ds_write_b128
// CHECK: buffer_load_dwordx4
// CHECK: v_mfma_f32_32x32x8_f16
// CHECK: s_cbranch
// CHECK: buffer_store_dwordx4
// CHECK: .amdhsa_private_segment_fixed_size 0
