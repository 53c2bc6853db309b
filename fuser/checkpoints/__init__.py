"""Checkpoints as input: a name on the Hugging Face hub, or a folder of safetensors."""
