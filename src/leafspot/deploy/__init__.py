"""Loading, ONNX export and batch prediction."""
