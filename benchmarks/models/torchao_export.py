"""A Llama-like model quantized by torchao and exported with a KV cache by torch.onnx.export."""

from pathlib import Path
from typing import Any

import torch
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_
from transformers import AutoModelForCausalLM, DynamicCache

from benchmarks.models.hub import BLOCK_SIZE


class FlatCache(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    """Takes and returns the cache as plain tensors, and builds the mask itself: transformers' own does not
    export with a dynamic past."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, input_ids: Any, attention_mask: Any, position_ids: Any, past: list[Any]
    ) -> tuple[Any, ...]:
        cache = DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        seen, new = past[0].shape[2], input_ids.shape[1]
        cache_position = torch.arange(seen, seen + new)
        causal = torch.arange(seen + new)[None, :] <= cache_position[:, None]
        visible = causal[None, None] & (attention_mask[:, None, None, :] != 0)
        logits = self.model(
            input_ids=input_ids,
            attention_mask=torch.where(visible, 0.0, torch.finfo(torch.float32).min),
            position_ids=position_ids,
            past_key_values=cache,
            cache_position=cache_position,
            use_cache=True,
        ).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def export(name: str, output: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    quantize_(model, IntxWeightOnlyConfig(torch.int4, PerGroup(BLOCK_SIZE)))
    config = model.config
    slots = [f"{layer}.{kind}" for layer in range(config.num_hidden_layers) for kind in ("key", "value")]

    # The exporter takes a size of 0 or 1 for a constant, so every example size is larger.
    batch, new, seen = 2, 3, 5
    example = (
        torch.ones(batch, new, dtype=torch.int64),
        torch.ones(batch, seen + new, dtype=torch.int64),
        torch.arange(seen, seen + new).repeat(batch, 1),
        [torch.zeros(batch, config.num_key_value_heads, seen, config.head_dim) for _ in slots],
    )
    tokens = {0: "batch", 1: "sequence"}
    torch.onnx.export(
        FlatCache(model).eval(),
        example,
        output,
        dynamo=True,
        opset_version=21,
        verbose=False,
        input_names=["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{s}" for s in slots)],
        output_names=["logits", *(f"present.{slot}" for slot in slots)],
        dynamic_shapes=(tokens, {0: "batch", 1: "total"}, tokens, [{0: "batch", 2: "past"} for _ in slots]),
    )
