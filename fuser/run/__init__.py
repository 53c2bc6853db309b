"""Running models in onnxruntime: sessions with our operators, `verify` and `bench`."""
