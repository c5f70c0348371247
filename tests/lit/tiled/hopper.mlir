// RUN: ck-mlir opt %S/../matmul.inc --target sm_90a --schedule block=128x256x64,copy=threads --stop-after kernel | FileCheck %s
// RUN: ck-mlir opt %S/../matmul.inc --target sm_90a --schedule block=128x256x64,cluster=2x1 --stop-after kernel | FileCheck %s --check-prefix TMA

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

// TMA: "nvvm.cluster_dim", "2,1,1"
// TMA-COUNT-3: prefetch.tensormap
// TMA: barrier.cluster.wait
// TMA: setmaxnreg.inc
// TMA: mbarrier.arrive.shared::cluster
// TMA: cp.async.bulk.tensor.4d.global.shared::cta
// TMA: setmaxnreg.dec
// TMA: mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;
// TMA: multicast::cluster
// TMA-NOT: cp.async.cg
