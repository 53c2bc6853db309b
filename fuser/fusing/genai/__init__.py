"""The `genai_config.json` from which onnxruntime-genai runs a folder."""
