"""The genai configs of an output folder: those of the input, brought up to date, and a new one."""

import json
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fuser.backends import backend_for
from fuser.errors import FuserError, InvalidModel, blaming, shown
from fuser.formats import LAST_SHOWN
from fuser.fusing.genai.checkpoint import (
    CONFIG,
    GENERATION,
    TOKENIZER,
    TOKENIZER_CONFIG,
    Json,
    JsonFile,
    read_json,
    special_tokens,
)
from fuser.fusing.members import Member
from fuser.fusing.options import Options
from fuser.io.folders.listing import Listing, is_our_library
from fuser.io.write.atomic import write_synced
from fuser.kernels import library
from fuser.passes.decoding.last_logits import MASK_OPSET
from fuser.run.measured import MeasuredModel
from matchers.interface.inputs import Input, InputKind

NAME = "genai_config.json"
_LIBRARY = "custom_ops_library"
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


class Configs:
    def __init__(self, listing: Listing, decoders: Sequence[Member], options: Options) -> None:
        self.notes: list[str] = []
        self._listing, self._options = listing, options
        self._decoders = {each.name: each for each in decoders}
        found = [name for name in listing.names if posixpath.basename(name) == NAME]
        self._configs = {name: read_json(listing.root / name) for name in found}
        if options.genai:
            self._describe(decoders)
        for name, config in self._configs.items():
            try:
                self._update(name, config)
                if options.genai and name in found:
                    self._correct_tokens(listing.root / name, config["model"])
                json.dumps(config, allow_nan=False)
            except ValueError:
                raise FuserError(
                    f"{shown(listing.root / name)}: genai cannot read its NaN or Infinity"
                ) from None
            except (KeyError, TypeError, AttributeError):
                raise FuserError(f"{shown(listing.root / name)}: this is no config of genai") from None

    @property
    def names(self) -> list[str]:
        return list(self._configs)

    def write(self, stage: Path) -> None:
        for name, config in self._configs.items():
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            text = json.dumps(config, indent=4, ensure_ascii=False)
            write_synced(stage / name, [f"{text}\n".encode(errors="backslashreplace")])

    def _describe(self, decoders: Sequence[Member]) -> None:
        """A config goes beside the tokenizer, where genai looks for that, and can name one decoder."""
        homes: dict[str, list[Member]] = {}
        for member in sorted(decoders, key=lambda each: posixpath.basename(each.name) != "model.onnx"):
            homes.setdefault(self._home(member), []).append(member)
        for home, (member, *others) in homes.items():
            name = posixpath.join(home, NAME)
            if name not in self._configs:
                filename = member.name.removeprefix(f"{home}/")
                self._configs[name] = _new_config(
                    member.path, self._listing.root / home, filename, self.notes
                )
                if posixpath.join(home, TOKENIZER_CONFIG) not in self._listing.names:
                    self.notes.append(
                        f"genai's tokenizer needs a {TOKENIZER_CONFIG} beside {name}, which is missing"
                    )
                self.notes += [f"{name} runs {member.name}, one of several decoders"] if others else []

    def _home(self, member: Member) -> str:
        folder = member.name
        while folder:
            folder = posixpath.dirname(folder)
            has = {x for x in (NAME, CONFIG, TOKENIZER) if posixpath.join(folder, x) in self._listing.names}
            if NAME in has or {CONFIG, TOKENIZER} <= has:
                return folder
        raise FuserError(
            f"{shown(member.path)}: --genai needs {CONFIG} and {TOKENIZER} beside the model, or in a folder "
            "above it"
        )

    def _update(self, name: str, config: Json) -> None:
        home, decoder = posixpath.dirname(name), config["model"]["decoder"]
        decoder.setdefault("session_options", {})  # the parts that have none take the decoder's
        parts = list(_parts(config["model"]))
        files = [x["filename"] for x in (decoder, *parts) if x.get("filename")]
        ours = [x for x in files if _within(home, x) in self._listing.models]
        if not ours:
            message = f"{shown(self._listing.root / name)}: it names no model of the folder"
            if self._options.genai:
                raise FuserError(f"{message}; correct it, or move it away to get a new one")
            self.notes.append(message)
        for session in (part["session_options"] for part in parts if "session_options" in part):
            if is_our_library(session.get(_LIBRARY, "")):
                del session[_LIBRARY]
            if ours and backend_for(self._options.profile).caches.needs_library:
                if _LIBRARY in session:
                    raise FuserError(
                        f"{shown(self._listing.root / name)}: it names the library {session[_LIBRARY]!r}, "
                        "and genai loads only one; use a stock target"
                    )
                session[_LIBRARY] = posixpath.join(posixpath.dirname(ours[0]), library.FILE_NAME)
        if member := self._decoders.get(_within(home, decoder.get("filename", ""))):
            if self._options.shared_cache:
                config.setdefault("search", {})["past_present_share_buffer"] = True
            if fault := self._cuts_at_padding(member):
                raise FuserError(f"{shown(member.path)}: genai pads a batch on the right, {fault}")

    def _correct_tokens(self, path: Path, model: Json) -> None:
        """Other tools pad with the end token, and some leave out the end of a turn."""
        given = JsonFile(path, {key: value for key, value in model.items() if value is not None})
        if given.wholes("eos_token_id") and (vocabulary := given.whole("vocab_size", 1)):
            tokens = special_tokens(path.parent, [given], vocabulary, self.notes)
            for key in ("eos_token_id", "pad_token_id"):
                if JsonFile(path, tokens).wholes(key) != given.wholes(key):
                    self.notes.append(
                        f"{path.name} now has the {key} {tokens[key]}, and had {model.get(key)}"
                    )
                    model[key] = tokens[key]

    def _cuts_at_padding(self, member: Member) -> str | None:
        """Why a short prompt would get the logits of its padding, if it would."""
        if member.last_logits not in (None, LAST_SHOWN):
            return "and an earlier --last-logits kept only the logits there; fuse the original instead"
        if member.last_logits or not self._options.last_logits:
            return None
        if not self._options.shared_cache:
            return "which --last-logits follows only with --shared-cache; add that"
        if member.opset < MASK_OPSET:
            return f"which --last-logits follows only from opset {MASK_OPSET}"
        return None


def _within(home: str, filename: str) -> str:
    return posixpath.normpath(posixpath.join(home, filename))


def _parts(value: Any) -> Iterator[Json]:
    """Every object at any depth, such as the decoder, an encoder, or a stage of a pipeline."""
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _parts(inner)


def _new_config(model: Path, home: Path, filename: str, notes: list[str]) -> Json:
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
        "search": _search(generation, context, vocabulary, notes),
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
    caches = _by_layer(caches, presents)
    heads, size = _cache_sizes(caches, config)
    past_keys, past_values = (_pattern(spec.name) for spec in caches[:2])
    present_keys, present_values = (_pattern(presents[spec.name]) for spec in caches[:2])
    decoder = {
        "num_hidden_layers": len(caches) // 2,
        "num_key_value_heads": heads,
        "head_size": size,
        "inputs": {**inputs, "past_key_names": past_keys, "past_value_names": past_values},
        "outputs": {
            "logits": logits.name,
            "present_key_names": present_keys,
            "present_value_names": present_values,
        },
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


def _by_layer(caches: list[Input], presents: dict[str, str]) -> list[Input]:
    """The keys and then the values of each layer, in turn."""
    named = {spec.name: spec for spec in caches}
    patterns = sorted({_pattern(name) for name in named})
    names = [pattern.replace("%d", str(layer)) for layer in range(len(caches) // 2) for pattern in patterns]
    if len(patterns) != 2 or set(names) != named.keys():
        raise InvalidModel(
            f"genai needs a key and a value for each layer, numbered from 0, unlike {caches[-1].name!r}"
        )
    for number, name in enumerate(names):
        if presents[name] != _pattern(presents[names[number % 2]]).replace("%d", str(number // 2)):
            raise InvalidModel(f"genai needs each output numbered as its cache is, unlike {presents[name]!r}")
    return [named[name] for name in names]


def _pattern(name: str) -> str:
    """genai puts each layer's number for `%d`."""
    return re.sub(r"\d+", "%d", name, count=1)


def _search(given: JsonFile, context: int, vocabulary: int, notes: list[str]) -> Json:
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
