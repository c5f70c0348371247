func.func @matmul(%a: tensor<512x256xf16>, %b: tensor<256x256xf16> {ck.strides = [1, 256]}) -> tensor<512x256xf32> {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<512x256xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<512x256xf32>) -> tensor<512x256xf32>
  %c = linalg.matmul ins(%a, %b : tensor<512x256xf16>, tensor<256x256xf16>) outs(%zeros : tensor<512x256xf32>)
      -> tensor<512x256xf32>
  return %c : tensor<512x256xf32>
}
