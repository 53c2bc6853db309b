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
from fuser.results.report import Caution
from fuser.run.measured import MeasuredModel
from matchers.interface.description import Interface
from matchers.interface.inputs import Input, InputKind
from matchers.interface.states import StateKind

PLAIN = "decoder"
"""The type of model. genai's others are its builder's; "gpt2" even means another layout of the cache."""
_TYPES = frozenset(
    f"""{PLAIN} chatglm ernie4_5 gemma gemma2 gemma3_text gemma3_vl_text gemma4_text gpt2 gptoss granite
    granitemoehybrid hunyuandensev1 internlm2 lfm2 lfm2_audio_text lfm2_moe lfm2_vl_text llama mistral
    mistral3_text nemotron olmo phi phi3 phi3small phimoe qwen2 qwen2_5_vl_text qwen3 qwen3_5_moe_text
    qwen3_5_text qwen3_vl_text smollm3""".split()
)
"""The decoders that genai 0.18 knows."""
_INPUTS = {
    InputKind.TOKENS: "input_ids",
    InputKind.MASK: "attention_mask",
    InputKind.POSITIONS: "position_ids",
}
"""The config's keys, under which it gives the model's own names."""
_STATES = {(StateKind.TAIL, 3): "conv", (StateKind.RECURRENT, 4): "recurrent"}
"""The words in those keys for the other states, by their kind and their rank."""
_LENGTHS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length", "seq_length")
_DEFAULT_TOP_K, _MOST_BEAMS = 50, 32
_ANY_LENGTH = 1 << 20
"""The context of a model that has only recurrent states."""
_DEFAULT_LENGTH = 2048
"""genai makes a shared cache as long as `max_length` at once, which at the whole context can be gigabytes."""


def new_config(model: Path, home: Path, filename: str, notes: list[str]) -> Json:
    """For a plain decoder: names and sizes from its graph, and the rest from its config.json.

    `home` is the folder of the config, and `filename` the model's path from there.
    """
    config, generation = JsonFile.of(home / CONFIG), JsonFile.of(home / GENERATION)
    with blaming(model, "read it"):
        try:
            interface = MeasuredModel(model, "", model).interface
            decoder, vocabulary = _decoder(interface, config)
            has_caches = any(state.is_cache for state in interface.states)
            context = config.size(*_LENGTHS) if has_caches else _ANY_LENGTH
        except InvalidModel as error:
            raise InvalidModel(f"--genai cannot be applied: {error}") from None
    return {
        "model": {
            "type": PLAIN,
            "context_length": context,
            "vocab_size": vocabulary,
            **special_tokens(home, (generation, config), vocabulary, notes),
            "decoder": {"filename": filename, "session_options": {"provider_options": []}, **decoder},
        },
        "search": search_options(generation, context, vocabulary, notes),
    }


def complete(model: Json, path: Path, config: Path, notes: list[str]) -> None:
    """mobius writes configs with a type that genai does not know, and leaves out the names of states."""
    own, interface = model["decoder"], MeasuredModel(path, "", path).interface
    is_alone = "pipeline" not in own and sum(isinstance(part, dict) for part in model.values()) == 1
    lacks_names = interface.mixing_states and "past_conv_names" not in own.get("inputs", {})
    if not is_alone or (model.get("type") in _TYPES and not (lacks_names or interface.repeated_positions)):
        return
    sizes = {"head_dim": own.get("head_size"), "vocab_size": model.get("vocab_size"), **own}
    try:
        own |= _decoder(interface, JsonFile(config, sizes))[0]
    except InvalidModel as error:
        notes.append(Caution(f"{config.name} is kept, though genai may not run it: {error}"))
    else:
        notes.append(f"{config.name} now has the type {PLAIN!r}, with the names that are in the graph")
        model["type"] = PLAIN


def _decoder(interface: Interface, config: JsonFile) -> tuple[Json, int]:
    presents, logits, counters = interface.presents, interface.logits, interface.counters
    if not interface.is_decoder:
        raise InvalidModel("the model takes no cache; export it for the task text-generation-with-past")
    for static in (x for x in interface.states if x.is_scattered):
        raise InvalidModel(f"genai does not feed a static cache such as {static.past.name!r}")
    is_plain = not any(spec.is_cross for spec in interface.inputs)
    for switch in interface.of_kind(InputKind.BRANCH) if is_plain else ():
        raise InvalidModel(
            f"genai does not feed a merged decoder its {switch.name!r}; export one model for the task "
            "text-generation-with-past, or use --shared-cache alone"
        )
    for count in filter(None, (interface.flow.size(x.value, 1) for x in interface.of_kind(InputKind.TOKENS))):
        raise InvalidModel(f"genai feeds a whole prompt at once, and the model's tokens are fixed at {count}")
    axes = interface.repeated_positions and interface.repeated_positions.value
    inputs, caches, others = {}, [], dict[str, dict[str, str]]()
    for spec in interface.inputs:
        key = _INPUTS.get(spec.kind) if spec.masking.shown > spec.masking.hidden else None
        state = spec.state if spec.name in presents else None
        if state and state.is_cache and spec.rank == 4:
            caches.append(spec)
        elif state and (role := _STATES.get((state.kind, spec.rank))) and _is_fixed(spec):
            others.setdefault(role, {})[spec.name] = presents[spec.name]
        elif key and key not in inputs and (spec.rank == 2 or spec.value is axes):
            inputs[key] = spec.name
        elif not spec.optional and spec not in counters:
            raise InvalidModel(f"genai does not feed a plain decoder an input such as {spec.name!r}")
    if logits is None or not (caches or "recurrent" in others) or "input_ids" not in inputs:
        raise InvalidModel("the model does not take token ids and a cache, and give logits")
    if caches and not inputs.keys() & {"attention_mask", "position_ids"}:
        raise InvalidModel("genai tells a decoder its length by a mask or by positions, and it takes neither")
    pasts, outputs = cache_names({spec.name: presents[spec.name] for spec in caches}) if caches else ({}, {})
    layers = {role: set(map(_layer, own)) for role, own in others.items()}
    if "recurrent" in layers and layers["recurrent"] != layers.get("conv"):
        raise InvalidModel("genai needs a convolution's state beside each recurrent state, and no others")
    for role, own in others.items():
        ((past, present),) = _patterns(own, 1, f"at most one {role} state").items()
        pasts[f"past_{role}_names"], outputs[f"present_{role}_names"] = past, present
    heads, size = (
        _cache_sizes(sorted(caches, key=lambda spec: _layer(spec.name)), config) if caches else (1, 1)
    )
    names = [spec.name for spec in caches] + [name for own in others.values() for name in own]
    count = max(map(_layer, names)) + 1
    decoder: Json = {
        "num_hidden_layers": count,
        "num_key_value_heads": heads,
        "head_size": size,
        "inputs": {**inputs, **pasts},
        "outputs": {"logits": logits.name, **outputs},
    }
    if others.keys() == {"conv"}:  # Without recurrent states beside them, genai finds them only by this.
        kinds = ("conv" if layer in layers["conv"] else "full_attention" for layer in range(count))
        decoder["layer_types"] = list(kinds)
    return decoder, interface.flow.size(logits, -1) or config.size("vocab_size")


def _is_fixed(spec: Input) -> bool:
    """But for its batch."""
    return all(str(size).isdecimal() for size in (spec.dims or ())[1:])


def _cache_sizes(caches: list[Input], config: JsonFile) -> tuple[int, int]:
    """Of the first layer. genai reads the others' from the graph, where they differ."""
    if any(spec.state and spec.state.axis != 2 for spec in caches):
        raise InvalidModel("genai needs caches of [batch, heads, tokens, size]")
    found = [
        tuple(int(str(x)) if str(x).isdecimal() else None for x in (spec.dims or ())[1::2]) for spec in caches
    ]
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
    (keys, present_keys), (values, present_values) = _patterns(presents, 2, "a key and a value").items()
    return (
        {f"{prefix}past_key_names": keys, f"{prefix}past_value_names": values},
        {f"{prefix}present_key_names": present_keys, f"{prefix}present_value_names": present_values},
    )


def _patterns(presents: Mapping[str, str], count: int, what: str) -> dict[str, str]:
    """Of the inputs, each with that of its outputs. The layers' numbers may have gaps."""
    found, layers = {_pattern(x): _pattern(presents[x]) for x in sorted(presents)}, set(map(_layer, presents))
    names = {
        past.replace("%d", str(layer)): present.replace("%d", str(layer))
        for past, present in found.items()
        for layer in layers
    }
    if len(found) != count or -1 in layers or names.keys() != presents.keys():
        raise InvalidModel(f"genai needs {what} for a layer, named by its number, unlike {[*presents][-1]!r}")
    for name in (name for name in names if names[name] != presents[name]):
        raise InvalidModel(f"genai needs each output numbered as its cache is, unlike {presents[name]!r}")
    return found


def _layer(name: str) -> int:
    number = re.search(r"\d+", name)
    return int(number[0]) if number else -1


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
