#map = affine_map<(d0, d1, d2) -> (d0, d2)>
#map1 = affine_map<(d0, d1, d2) -> (d2, d1)>
#map2 = affine_map<(d0, d1, d2) -> (d0, d1)>
#map3 = affine_map<(d0, d1) -> (d0, d1)>
#map4 = affine_map<(d0, d1) -> ()>
module {
  func.func @gemm(%arg0: tensor<32x128xf16> {ck.name = "a"}, %arg1: tensor<128x32xf16> {ck.name = "b", ck.strides = [1, 128]}, %arg2: f32 {ck.name = "d0"}, %arg3: tensor<32x32xf16> {ck.name = "out", ck.role = "output"}) -> tensor<32x32xf16> {
    %0 = tensor.empty() : tensor<32x32xf32>
    %cst = arith.constant 0.000000e+00 : f32
    %1 = linalg.fill ins(%cst : f32) outs(%0 : tensor<32x32xf32>) -> tensor<32x32xf32>
    %2 = linalg.generic {indexing_maps = [#map, #map1, #map2], iterator_types = ["parallel", "parallel", "reduction"]} ins(%arg0, %arg1 : tensor<32x128xf16>, tensor<128x32xf16>) outs(%1 : tensor<32x32xf32>) {
    ^bb0(%in: f16, %in_0: f16, %out: f32):
      %4 = arith.extf %in : f16 to f32
      %5 = arith.extf %in_0 : f16 to f32
      %6 = arith.mulf %4, %5 : f32
      %7 = arith.addf %out, %6 : f32
      linalg.yield %7 : f32
    } -> tensor<32x32xf32>
    %3 = linalg.generic {indexing_maps = [#map3, #map4, #map3], iterator_types = ["parallel", "parallel"]} ins(%2, %arg2 : tensor<32x32xf32>, f32) outs(%arg3 : tensor<32x32xf16>) {
    ^bb0(%in: f32, %in_0: f32, %out: f16):
      %4 = arith.mulf %in_0, %in fastmath<contract> : f32
      %5 = arith.truncf %4 : f32 to f16
      linalg.yield %5 : f16
    } -> tensor<32x32xf16>
    return %3 : tensor<32x32xf16>
  }
}
