"""`torch.compile(model, backend="ck_mlir")`: an ATen graph is divided into regions, and each becomes one of our ops."""
