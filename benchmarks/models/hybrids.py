"""Hybrids and mixtures of experts: a few layers at real widths, with random weights.

Their exporters need transformers 5, which optimum cannot share an environment with. So, in one that has
the `checkpoints` extra, `python -m benchmarks.models.hybrids FOLDER` makes them all for the race's --folder.
"""

import argparse
import importlib.util
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.models import hub

VOCABULARY = 8192
"""Small, so that the head does not hide the layers."""


@dataclass(frozen=True)
class Shape:
    name: str
    architecture: str
    """A class of transformers."""
    config: Mapping[str, Any]
    has_mxfp4: bool = False
    """The builder reads its experts only in that format."""

    def save(self, folder: Path) -> None:
        """As a checkpoint, with a tokenizer that only exists because the exporters ask for one."""
        import tokenizers
        import torch
        import transformers

        torch.manual_seed(0)
        architecture = getattr(transformers, self.architecture)
        model = architecture._from_config(architecture.config_class(**self.config), dtype=torch.bfloat16)
        for weight in model.parameters():
            if weight.min() == weight.max():  # a norm of ones or a bias of zeros would be folded away
                weight.data += 0.02 * torch.randn_like(weight)
        weights = model.state_dict()
        for name in [x for x in weights if self.has_mxfp4 and x.endswith("_proj")]:
            experts, depth, width = weights[name].shape
            blocks = (experts, width, depth // 32)
            weights[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
            weights[f"{name}_scales"] = torch.full(blocks, 127 - 7, dtype=torch.uint8)  # 2 ** -7
        model.save_pretrained(folder, state_dict=weights, save_original_format=False)
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, unk_token="?"))
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


_COMMON = {
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_QWEN_TEXT = _COMMON | {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}
QWEN = Shape("qwen3.5", "Qwen3_5ForCausalLM", _QWEN_TEXT)
"""Qwen3.5-0.8B: three delta layers of 16 heads of 128, and one attention."""
QWEN_WITH_VISION = Shape(
    "qwen3.5",
    "Qwen3_5ForConditionalGeneration",
    {"text_config": _QWEN_TEXT, "vision_config": {"depth": 1, "hidden_size": 64, "out_hidden_size": 1024}},
)
"""The builder only takes the checkpoint that has a vision tower, which it leaves out."""
LFM2 = Shape(
    "lfm2-moe",
    "Lfm2MoeForCausalLM",
    _COMMON
    | {
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "moe_intermediate_size": 512,
        "num_hidden_layers": 4,
        "num_dense_layers": 0,
        "layer_types": ["conv", "conv", "full_attention", "conv"],
        "num_attention_heads": 16,
    },
)
"""Three short convolutions and one attention, each followed by 4 of 32 experts."""
GPT_OSS = Shape(
    "gpt-oss", "GptOssForCausalLM", _COMMON | {"num_hidden_layers": 2, "num_local_experts": 8}, has_mxfp4=True
)
"""gpt-oss-20b: a windowed and a full attention, each followed by 4 of 8 experts of width 2,880."""


def deepseek(experts: int) -> Shape:
    """DeepSeek-V2-Lite's widths: latent attention, two shared experts and six chosen."""
    config = {
        "hidden_size": 2048,
        "moe_intermediate_size": 1408,
        "num_hidden_layers": 2,
        "first_k_dense_replace": 0,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": None,
        "n_shared_experts": 2,
        "n_routed_experts": experts,
        "num_experts_per_tok": 6,
        "n_group": 4,
        "topk_group": 3,
    }
    return Shape(f"deepseek-{experts}", "DeepseekV3ForCausalLM", _COMMON | config)


DEEPSEEKS = deepseek(8), deepseek(24)


def from_builder(shape: Shape, folder: Path) -> Path:
    """In four bits, with int8 activations."""
    if not (built := folder / "made" / f"{shape.name}-builder").exists():
        with _checkpoint(shape, built) as checkpoint:
            hub.from_genai_builder(str(checkpoint), built, "int4")
    return built / "model.onnx"


def from_mobius(shape: Shape, folder: Path) -> Path:
    """In float32. Every expert runs on every token, under a mask."""
    if not (built := folder / "made" / f"{shape.name}-mobius").exists():
        with _checkpoint(shape, built) as checkpoint:
            command = [sys.executable, "-m", "mobius", "build", "--config", ".", "--dtype", "f32", "built"]
            subprocess.run(command, cwd=checkpoint, check=True, stdout=sys.stderr)
            (checkpoint / "built").rename(built)
    return built / "model.onnx"


@contextmanager
def _checkpoint(shape: Shape, built: Path) -> Iterator[Path]:
    if importlib.util.find_spec("mobius") is None:
        raise hub.MissingError(f"with the `checkpoints` extra, run python -m {__name__} {built.parents[1]}")
    built.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=built.parent) as checkpoint:
        shape.save(Path(checkpoint))
        yield Path(checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models.hybrids", description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.absolute()
    for shape in (QWEN_WITH_VISION, LFM2, GPT_OSS):
        print(from_builder(shape, folder), flush=True)
    for shape in (QWEN, *DEEPSEEKS):
        print(from_mobius(shape, folder), flush=True)


if __name__ == "__main__":
    main()
