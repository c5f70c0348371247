// A @ B.T + bias, then a signed square root on and below the diagonal and a ramp above it.
//   ck-mlir opt examples/banded_gemm.mlir --target gfx942 --stop-after isa
func.func @banded_gemm(%a: tensor<100x96xf16>, %b: tensor<72x96xf16>, %bias: tensor<72xf32>, %slope: f32)
    -> tensor<100x72xf16> {
  %zeros = arith.constant dense<0.0> : tensor<100x72xf32>
  %c = linalg.matmul
      indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
      ins(%a, %b : tensor<100x96xf16>, tensor<72x96xf16>) outs(%zeros : tensor<100x72xf32>) -> tensor<100x72xf32>
  %empty = tensor.empty() : tensor<100x72xf16>
  %e = linalg.generic {
      indexing_maps = [affine_map<(m, n) -> (m, n)>, affine_map<(m, n) -> (n)>, affine_map<(m, n) -> (m, n)>],
      iterator_types = ["parallel", "parallel"]}
      ins(%c, %bias : tensor<100x72xf32>, tensor<72xf32>) outs(%empty : tensor<100x72xf16>) {
  ^bb0(%sum: f32, %shift: f32, %unused: f16):
    %x = arith.addf %sum, %shift : f32
    %size = math.absf %x : f32
    %root = math.sqrt %size : f32
    %signed = math.copysign %root, %x : f32
    %row = linalg.index 0 : index
    %column = linalg.index 1 : index
    %whole = arith.index_cast %column : index to i32
    %real = arith.sitofp %whole : i32 to f32
    %ramp = arith.mulf %real, %slope : f32
    %is_below = arith.cmpi sle, %column, %row : index
    %y = arith.select %is_below, %signed, %ramp : f32
    %rounded = arith.truncf %y : f32 to f16
    linalg.yield %rounded : f16
  } -> tensor<100x72xf16>
  return %e : tensor<100x72xf16>
}
