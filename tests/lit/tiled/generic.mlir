// RUN: ck-mlir opt %S/../matmul.inc --target gfx942 --stop-after generic | FileCheck %s

// CHECK-NOT: linalg.matmul
// CHECK: iterator_types = ["parallel", "parallel", "reduction"]
// CHECK-COUNT-2: arith.extf
// CHECK-NEXT: arith.mulf
// CHECK-NEXT: arith.addf
