# RUN: %python %s | FileCheck %s
import numpy as np

import ck_mlir as ck
from ck_mlir import dialects

x, w, dy = np.empty((2, 9, 8), "f2"), np.empty((16, 3, 8), "f2"), np.empty((2, 5, 16), "f2")
window = {"layout": "NWC", "stride": 2, "padding": 1}

# CHECK: affine_map<(d0, d1, d2, d3, d4) -> (d0, d1 * 2 + d3, d4)>
# CHECK: func.func @conv(
# CHECK: tensor.pad %arg0 low[0, 1, 0] high[0, 1, 0]
# CHECK: iterator_types = ["parallel", "parallel", "parallel", "reduction", "reduction"]
print(dialects.build(ck.Conv.like(x, w, **window)))

# Odd inputs meet two taps and even ones one, so there are two dense products.
# CHECK-LABEL: func.func @conv_backward_data(
# CHECK: tensor.extract %arg1
# CHECK: -> tensor<16x1x2x8xf16>
# CHECK: iree_linalg_ext.map_store
# CHECK: -> tensor<16x1x1x8xf16>
# CHECK: iree_linalg_ext.map_store
print(dialects.build(ck.ConvBackwardData.like(dy, w, input_shape=x.shape, **window)))
