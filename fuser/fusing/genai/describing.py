"""A new genai config for a plain decoder, and the parts that Whisper's has too."""

import re
from collections.abc import Mapping
from pathlib import Path

from fuser.errors import InvalidModel, blaming
from fuser.fusing.genai.checkpoint import (
    CONFIG,
    GENERATION,
    Json,
    JsonFile,
    special_tokens,
)
from fuser.run.measured import MeasuredModel
from matchers.interface.inputs import Input, InputKind

_INPUTS = {
    InputKind.TOKENS: "input_ids",
    InputKind.MASK: "attention_mask",
    InputKind.POSITIONS: "position_ids",
}
"""The config's keys, under which it gives the model's own names."""
_LENGTHS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length", "seq_length")
_DEFAULT_TOP_K, _MOST_BEAMS = 50, 32
_DEFAULT_LENGTH = 2048
"""genai makes a shared cache as long as `max_length` at once, which at the whole context can be gigabytes."""


def new_config(model: Path, home: Path, filename: str, notes: list[str]) -> Json:
    """For a plain decoder: names and sizes from its graph, and the rest from its config.json.

    `home` is the folder of the config, and `filename` the model's path from there.
    """
    config, generation = JsonFile.of(home / CONFIG), JsonFile.of(home / GENERATION)
    with blaming(model, "read it"):
        try:
            decoder, vocabulary = _decoder(model, config)
            context = config.size(*_LENGTHS)
        except InvalidModel as error:
            raise InvalidModel(f"--genai cannot be applied: {error}") from None
    return {
        "model": {
            # genai's other types are its builder's; "gpt2" even means another layout of the cache.
            "type": "decoder",
            "context_length": context,
            "vocab_size": vocabulary,
            **special_tokens(home, (generation, config), vocabulary, notes),
            "decoder": {"filename": filename, "session_options": {"provider_options": []}, **decoder},
        },
        "search": search_options(generation, context, vocabulary, notes),
    }


def _decoder(path: Path, config: JsonFile) -> tuple[Json, int]:
    interface, inputs, caches = MeasuredModel(path, "", path).interface, {}, []
    presents, logits = interface.presents, interface.logits
    if not interface.is_decoder:
        raise InvalidModel("the model takes no cache; export it for the task text-generation-with-past")
    for spec in interface.inputs:
        key = _INPUTS.get(spec.kind) if spec.masking.shown > spec.masking.hidden else None
        if spec.state and spec.state.is_cache and spec.name in presents and spec.rank == 4:
            caches.append(spec)
        elif key and key not in inputs and spec.rank == 2:
            inputs[key] = spec.name
        elif not spec.optional:
            raise InvalidModel(f"genai does not feed a plain decoder an input such as {spec.name!r}")
    if logits is None or not caches or "input_ids" not in inputs:
        raise InvalidModel("the model does not take token ids and a cache, and give logits")
    pasts, outputs = cache_names({spec.name: presents[spec.name] for spec in caches})
    named = {spec.name: spec for spec in caches}
    heads, size = _cache_sizes(
        [named[x.replace("%d", str(layer))] for layer in range(len(caches) // 2) for x in pasts.values()],
        config,
    )
    decoder = {
        "num_hidden_layers": len(caches) // 2,
        "num_key_value_heads": heads,
        "head_size": size,
        "inputs": {**inputs, **pasts},
        "outputs": {"logits": logits.name, **outputs},
    }
    return decoder, interface.flow.size(logits, -1) or config.size("vocab_size")


def _cache_sizes(caches: list[Input], config: JsonFile) -> tuple[int, int]:
    """Of the first layer. genai reads the others' from the graph, where they differ."""
    if any(spec.state and spec.state.axis != 2 for spec in caches):
        raise InvalidModel("genai needs caches of [batch, heads, tokens, size]")
    found = [tuple(x if isinstance(x, int) else None for x in (spec.dims or ())[1::2]) for spec in caches]
    if found[::2] != found[1::2]:
        raise InvalidModel("genai needs the same heads for a layer's keys and for its values")
    heads, size = found[0]
    query_heads = ("num_attention_heads", "n_head")
    return (
        heads or config.size("num_key_value_heads", *query_heads),
        size
        or config.whole("head_dim", 1)
        or config.size("hidden_size", "n_embd") // config.size(*query_heads),
    )


def cache_names(presents: Mapping[str, str], prefix: str = "") -> tuple[Json, Json]:
    """The config's entries for the inputs of keys and values, and for the outputs that they get."""
    patterns = sorted(set(map(_pattern, presents)))
    names = [pattern.replace("%d", str(layer)) for layer in range(len(presents) // 2) for pattern in patterns]
    if len(patterns) != 2 or set(names) != presents.keys():
        raise InvalidModel(
            f"genai needs a key and a value for each layer, numbered from 0, unlike {[*presents][-1]!r}"
        )
    outputs = [_pattern(presents[name]) for name in names[:2]]
    for number, name in enumerate(names):
        if presents[name] != outputs[number % 2].replace("%d", str(number // 2)):
            raise InvalidModel(f"genai needs each output numbered as its cache is, unlike {presents[name]!r}")
    return (
        {f"{prefix}past_key_names": patterns[0], f"{prefix}past_value_names": patterns[1]},
        {f"{prefix}present_key_names": outputs[0], f"{prefix}present_value_names": outputs[1]},
    )


def _pattern(name: str) -> str:
    """genai puts each layer's number for `%d`."""
    return re.sub(r"\d+", "%d", name, count=1)


def search_options(given: JsonFile, context: int, vocabulary: int, notes: list[str]) -> Json:
    """From the `generation_config.json` of transformers."""
    found = {
        "max_length": min(context, _DEFAULT_LENGTH),
        "do_sample": given.flag("do_sample"),
        "early_stopping": False
        if given.values.get("early_stopping") == "never"
        else given.flag("early_stopping"),
        "length_penalty": given.real("length_penalty"),
        "min_length": given.whole("min_length"),
        "no_repeat_ngram_size": given.whole("no_repeat_ngram_size"),
        "num_beams": given.whole("num_beams", 1, _MOST_BEAMS),
        "repetition_penalty": given.real("repetition_penalty", 0),
        "temperature": given.real("temperature", 0),
        "top_k": given.whole("top_k", -1),
        "top_p": given.real("top_p", 0, 1),
    }
    config: Json = {key: value for key, value in found.items() if value is not None}
    if not 0 < config.get("top_k", _DEFAULT_TOP_K) <= vocabulary:  # Any token may be drawn.
        config["top_k"] = vocabulary
    if config.get("do_sample") and config.get("num_beams", 1) > 1:
        config["do_sample"] = False
        notes.append(
            f"{given.path.name} asks to sample with beams, which genai cannot; it searches the beams"
        )
    return config
