"""SmolLM2-135M-Instruct from export to generated text: `python -m benchmarks.smollm2`."""
