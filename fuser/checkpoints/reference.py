"""A checkpoint as transformers runs it. Only the child process imports this."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.utils.parametrize import register_parametrization

from fuser.checkpoints.comparing import DECODER_TOKENS, TOKENS
from fuser.checkpoints.files import MODULES
from fuser.checkpoints.masks import MASK
from fuser.errors import FuserError
from fuser.fusing.genai.checkpoint import CONFIG, read_json
from fuser.run.engine import Arrays

_PRETRAINING = ("ForMaskedLM", "ForPreTraining")
_MOST_WIDENED_BYTES = 500e6
"""A larger checkpoint stays in its files, and each weight is made float32 while it is used."""
_IMAGE_SIZE, _SAMPLES_PER_TOKEN = 224, 640


class Reference:
    def __init__(self, root: Path) -> None:
        """Reads no weights."""
        self._root, given = root, read_json(root / CONFIG)
        if not isinstance(kind := given.get("model_type"), str) or kind not in transformers.CONFIG_MAPPING:
            raise FuserError(
                f"its architecture {kind!r} needs the checkpoint's own code, which is never run"
                if "auto_map" in given
                else f"its architecture {kind!r} is unknown to transformers {transformers.__version__}"
            )
        self.config = transformers.AutoConfig.from_pretrained(root, trust_remote_code=False)
        name = next(iter(self.config.architectures or ()), "")
        own: Any = getattr(transformers, name, None)
        if not hasattr(own, "can_generate"):
            if "auto_map" in given:
                raise FuserError(f"its class {name!r} needs the checkpoint's own code, which is never run")
            own = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(self.config), None) if name else None
        embeds = (root / MODULES).exists() and own and own.can_generate()
        self.kind: Any = own
        """The class. It has no head if the model is only pretrained, or embeds text."""
        if own is None or embeds or name.endswith(_PRETRAINING):
            self.kind = transformers.MODEL_MAPPING[type(self.config)]
        self.generates: bool = self.kind.can_generate()

    def case(self, batch: int, length: int) -> Arrays:
        """Inputs under transformers' names. The last row of an encoder's text is padded."""
        random, config, text = np.random.default_rng(length), self.config, self.config.get_text_config()
        takes, case = set(inspect.signature(self.kind.forward).parameters), dict[str, Any]()
        limits = (getattr(text, key, None) for key in ("max_position_embeddings", "max_target_positions"))
        length = min([length, *(x - 2 for x in limits if x and x > 4)])
        if self.generates and not config.is_encoder_decoder:
            return {TOKENS: random.integers(text.vocab_size, size=(batch, length))}
        if TOKENS in takes:
            mask, pad = np.ones((batch, length), np.int64), getattr(text, "pad_token_id", None) or 0
            mask[1:, -(length // 3) :] = 0
            tokens = random.integers(text.vocab_size - 1, size=mask.shape)
            case |= {TOKENS: np.where(mask, tokens + (tokens >= pad), pad), MASK: mask}
            if isinstance(end := getattr(text, "eos_token_id", None), int) and end < text.vocab_size:
                case[TOKENS][range(batch), mask.sum(1) - 1] = end  # some classifiers read that place
            if "token_type_ids" in takes and getattr(text, "type_vocab_size", 0) > 1:
                case["token_type_ids"] = random.integers(2, size=mask.shape)
        if "pixel_values" in takes:
            vision = getattr(config, "vision_config", config)
            size = np.broadcast_to(getattr(vision, "image_size", _IMAGE_SIZE), 2)
            shape = (batch, getattr(vision, "num_channels", 3), *size)
            case["pixel_values"] = random.standard_normal(shape, np.float32)
        if "input_features" in takes and hasattr(config, "max_source_positions"):
            shape = (batch, config.num_mel_bins, 2 * config.max_source_positions)
            case["input_features"] = random.standard_normal(shape, np.float32)
        if "input_values" in takes:
            case["input_values"] = random.standard_normal((batch, _SAMPLES_PER_TOKEN * length), np.float32)
        if self.kind.main_input_name not in case:
            raise FuserError(f"no graph is built for a {self.kind.__name__}; export it to ONNX first")
        if self.generates:
            case[DECODER_TOKENS] = random.integers(text.vocab_size, size=(batch, length - 2))
        return case

    def load(self, weights: Sequence[Path], *, whole: bool = False) -> tuple[Any, list[str]]:
        """The model, which computes in float32, and the names of the weights that it has no use for."""
        is_small = sum(path.stat().st_size for path in weights) < _MOST_WIDENED_BYTES
        model, found = self.kind.from_pretrained(
            self._root,
            dtype=torch.float32 if whole or is_small else "auto",
            trust_remote_code=False,
            use_safetensors=True,
            attn_implementation="eager",  # a config may name a kernel on the hub
            experts_implementation="eager",
            output_loading_info=True,
        )
        lacks = sorted(found["missing_keys"])
        if any(name.startswith("pooler.") for name in lacks):  # a head for masked words has no use for it
            model.pooler, lacks = None, [name for name in lacks if not name.startswith("pooler.")]
        if lacks := [name for name in lacks if not name.endswith("masked_spec_embed")]:
            raise FuserError(f"it lacks {listed(lacks)}, which a {self.kind.__name__} needs")
        for module in list(model.modules()):
            for name, weight in [
                *module.named_parameters(recurse=False),
                *module.named_buffers(recurse=False),
            ]:
                if weight.dtype in (torch.float16, torch.bfloat16):
                    register_parametrization(module, name, _Widened(), unsafe=True)
        return model, sorted(found["unexpected_keys"])


class _Widened(torch.nn.Module):  # type: ignore[misc]
    def forward(self, weight: Any) -> Any:
        return weight.float()


def tensors_of(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Its outputs, the main one first."""
    options = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
    found = model(**inputs, **options, return_dict=True)
    return {name: value for name, value in found.items() if isinstance(value, torch.Tensor)}


def run(model: Any, case: Arrays) -> Arrays:
    with torch.no_grad():
        found = tensors_of(model, {name: torch.from_numpy(array) for name, array in case.items()})
    return {name: value.numpy() for name, value in found.items()}


def listed(names: Sequence[str]) -> str:
    return f"the weight {names[0]}" if len(names) == 1 else f"{len(names):,} weights, such as {names[0]}"
