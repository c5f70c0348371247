// RUN: ck-mlir opt %S/../matmul.inc --target gfx942 --schedule block=256x128x32,stream_k=7 --stop-after kernel \
// RUN:   | FileCheck %s

// Partial sums go through a workspace, the fourth buffer, and nothing is added atomically.
// CHECK-NOT: atomicrmw
// CHECK: util.func public @matmul({{.*}}%arg3: !hal.buffer)
// CHECK: flow.dispatch @kernels::@matmul[%c7]
// CHECK-NEXT: flow.dispatch @kernels::@matmul_add_up
