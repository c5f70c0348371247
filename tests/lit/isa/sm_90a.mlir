// RUN: ck-mlir opt %S/../matmul.inc --target sm_90a --schedule block=128x256x64 --stop-after isa | FileCheck %s

// CHECK: .target sm_90a
// CHECK: .maxnreg 168
// CHECK-DAG: cp.async.bulk.tensor.4d.shared::cluster.global
// CHECK-DAG: wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16
// CHECK-DAG: cp.async.bulk.tensor.4d.global.shared::cta
