"""The attention operators of ONNX and of onnxruntime."""
