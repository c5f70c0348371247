// RUN: ck-mlir opt %S/../matmul.inc --target sm_90a --schedule block=128x256x64 --stop-after kernel | FileCheck %s

// CHECK: arch = "sm_90a"
// CHECK: workgroup_size = [384, 1, 1] subgroup_size = 32
// CHECK: mbarrier.init
// CHECK: setmaxnreg.inc
// CHECK: scf.for
// CHECK-COUNT-4: nvvm.wgmma.mma_async {{.*}}m = 64, n = 256, k = 16
// CHECK: nvvm.wgmma.wait.group.sync.aligned 1
// CHECK: setmaxnreg.dec
// CHECK-COUNT-24: cp.async.cg.shared.global
// CHECK: cp.async.mbarrier.arrive.noinc
