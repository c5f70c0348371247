# RUN: %python %s | FileCheck %s
import numpy as np

import ck_mlir as ck
from ck_mlir import dialects, pipelines
from ck_mlir.targets import as_target

q = np.empty((2, 256, 64), "f2")
linalg = dialects.build(ck.Attention.like(q, q, q, causal=True))

# LDS holds a tile of K and one of V, and no scores. Only tiles on the diagonal take the branch that masks.
# CHECK: memref.alloc() {{.*}} memref<16384xi8, #gpu.address_space<workgroup>>
# CHECK: scf.for
# CHECK: amdgpu.lds_barrier
# CHECK-COUNT-16: amdgpu.mfma 32x32x8
# CHECK: scf.if
# CHECK: rocdl.exp2
# CHECK: amdgpu.lds_barrier
# CHECK-COUNT-16: amdgpu.mfma 32x32x8
# CHECK: scf.yield
# CHECK-COUNT-4: rocdl.raw.ptr.buffer.store {{.*}} vector<4xi32>
# CHECK: flow.dispatch @kernels::@attention[%c4]
# CHECK-NOT: flow.dispatch
print(pipelines.lower(linalg, as_target("gfx942"), ck.Schedule(block=(128, 64, 64))).module)

# The next products and the last sums are both under way, and only the products are waited for before the softmax.
# CHECK-LABEL: arch = "sm_90a"
# CHECK: wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16
# CHECK: scf.for
# CHECK: wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16
# CHECK: wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16
# CHECK: wgmma.wait_group.sync.aligned 1
# CHECK: nvvm.ex2
# CHECK: wgmma.wait_group.sync.aligned 0
# CHECK: cp.async.cg.shared.global
print(pipelines.lower(linalg, as_target("sm_90a"), ck.Schedule(block=(128, 128, 64))).module)

# CHECK-LABEL: arch = "sm_90a"
# CHECK: scf.for
# CHECK-COUNT-32: mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32
# CHECK: nvvm.ex2
# CHECK-COUNT-32: mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32
# CHECK: scf.yield
print(pipelines.lower(linalg, as_target("sm_90a"), ck.Schedule(block=(64, 64, 64), waves=(4, 1))).module)
