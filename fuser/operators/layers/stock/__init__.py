"""The layer operators of ONNX and of onnxruntime."""
