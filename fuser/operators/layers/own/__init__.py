"""Our own layer operators. docs/kernels.md defines them, and each `expand` says the same in standard ONNX."""
