"""Expert blocks without our kernel: in onnxruntime's MoE and QMoE, or with a product for each expert."""
