"""The `search` of a genai config, from the `generation_config.json` of transformers."""

from fuser.fusing.genai.settings import Json, Settings

_DEFAULT_TOP_K, _MOST_BEAMS = 50, 32
_DEFAULT_LENGTH = 2048
"""genai makes a shared cache as long as `max_length` at once, which at the whole context can be gigabytes."""


def search(given: Settings, context: int, vocabulary: int, notes: list[str]) -> Json:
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
