"""A genai config for a plain decoder: names and sizes from its graph, and the rest from its config.json."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fuser.storage.faults import InvalidModel, blaming

if TYPE_CHECKING:
    from fuser.runtime.inputs.specs import InputSpec

Json = dict[str, Any]
CONFIG, TOKENIZER = "config.json", "tokenizer.json"

_LENGTHS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length", "seq_length")
_SEARCH = (
    "do_sample",
    "length_penalty",
    "min_length",
    "num_beams",
    "repetition_penalty",
    "temperature",
    "top_k",
    "top_p",
)
_DEFAULT_LENGTH = 2048
"""genai makes a shared cache as long as `max_length` at once, which at the whole context can be gigabytes."""


def read_json(path: Path) -> Json:
    with blaming(path, "read it"):
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise InvalidModel(f"this is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise InvalidModel("this is not a JSON object")
        return content


def describe(model: Path, home: Path, filename: str) -> Json:
    """`home` is the folder of the config, and `filename` the model's path from there."""
    config = read_json(home / CONFIG)
    if isinstance(config.get("text_config"), dict):
        config = {**config, **config["text_config"]}
    generation = home / "generation_config.json"
    given = read_json(generation) if generation.exists() else {}
    config |= {key: value for key, value in given.items() if value is not None}
    with blaming(model, "read it"):
        try:
            decoder, vocabulary = _decoder(model, config)
            context, tokens = _number(config, *_LENGTHS), _special_tokens(config)
        except InvalidModel as error:
            raise InvalidModel(f"--genai cannot be applied: {error}") from None
    return {
        "model": {
            # genai's other types are its builder's; "gpt2" even means another layout of the cache.
            "type": "decoder",
            "context_length": context,
            "vocab_size": vocabulary,
            **tokens,
            "decoder": {"filename": filename, "session_options": {"provider_options": []}, **decoder},
        },
        "search": {
            "max_length": min(context, _DEFAULT_LENGTH),
            **{key: given[key] for key in _SEARCH if given.get(key) is not None},
        },
    }


def _decoder(path: Path, config: Json) -> tuple[Json, int]:
    from fuser.runtime.inputs.roles import describe_inputs  # it loads onnxruntime
    from fuser.runtime.inputs.specs import Role, is_decoder
    from fuser.runtime.subjects import Subject

    subject = Subject(path, "", path)
    keys = {Role.TOKENS: "input_ids", Role.MASK: "attention_mask", Role.POSITIONS: "position_ids"}
    specs, inputs, caches = describe_inputs(subject), {}, []
    if not is_decoder(specs):
        raise InvalidModel("the model takes no cache; export it for the task text-generation-with-past")
    for spec in specs:
        if spec.role is Role.CACHE and spec.present and len(spec.dims or ()) == 4:
            caches.append(spec)
        elif spec.role in keys and keys[spec.role] not in inputs and len(spec.dims or ()) == 2:
            inputs[keys[spec.role]] = spec.name
        elif not spec.optional:
            raise InvalidModel(f"genai does not feed a plain decoder an input such as {spec.name!r}")
    logits = next((value for value in subject.model.graph.outputs if value.name == "logits"), None)
    if logits is None or not caches or "input_ids" not in inputs:
        raise InvalidModel("the model does not take token ids and a cache, and give 'logits'")
    vocabulary = (subject.shapes.fact(logits).dims or (None,))[-1]
    heads, size = _cache_sizes(caches, config)
    past_keys, past_values = _patterns([spec.name for spec in caches])
    present_keys, present_values = _patterns([spec.present or "" for spec in caches])
    decoder = {
        "num_hidden_layers": len(caches) // 2,
        "num_key_value_heads": heads,
        "head_size": size,
        "inputs": {**inputs, "past_key_names": past_keys, "past_value_names": past_values},
        "outputs": {
            "logits": "logits",
            "present_key_names": present_keys,
            "present_value_names": present_values,
        },
    }
    return decoder, vocabulary if isinstance(vocabulary, int) else _number(config, "vocab_size")


def _cache_sizes(caches: "list[InputSpec]", config: Json) -> tuple[int, int]:
    if any(spec.cache and spec.cache.axis != 2 for spec in caches):
        raise InvalidModel("genai needs caches of [batch, heads, tokens, size]")
    found = {tuple(x if isinstance(x, int) else None for x in (spec.dims or ())[1::2]) for spec in caches}
    if len(found) > 1:
        raise InvalidModel("genai needs the same heads in every cache, for the keys and the values")
    heads, size = found.pop()
    query_heads = ("num_attention_heads", "n_head")
    return (
        heads or _number(config, "num_key_value_heads", *query_heads),
        size
        or config.get("head_dim")
        or _number(config, "hidden_size", "n_embd") // _number(config, *query_heads),
    )


def _patterns(names: list[str]) -> tuple[str, str]:
    """Those of the keys and of the values, in which genai puts each layer's number for `%d`."""
    patterns = sorted({re.sub(r"\d+", "%d", name, count=1) for name in names})
    layers = range(len(names) // 2)
    written = {pattern.replace("%d", str(layer)) for pattern in patterns for layer in layers}
    if len(patterns) != 2 or written != set(names):
        raise InvalidModel(
            f"genai needs a key and a value for each layer, numbered from 0, unlike {names[-1]!r}"
        )
    return patterns[0], patterns[1]


def _special_tokens(config: Json) -> Json:
    ends = config.get("eos_token_id")
    listed = ends if isinstance(ends, list) else [ends]
    if not listed or not all(isinstance(token, int) for token in listed):
        raise InvalidModel(f"{CONFIG} gives no eos_token_id")
    tokens = {"bos_token_id": listed[0], "eos_token_id": ends, "pad_token_id": listed[0]}
    given = {key: config.get(key) for key in ("bos_token_id", "pad_token_id")}
    return tokens | {key: token for key, token in given.items() if isinstance(token, int) and token >= 0}


def _number(config: Json, *keys: str) -> int:
    for key in keys:
        if isinstance(value := config.get(key), int) and value > 0:
            return value
    raise InvalidModel(f"{CONFIG} gives no {keys[0]}")
