"""Whisper, the one encoder-decoder that genai runs: what it asks of the pair, and its two configs."""

import posixpath
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from fuser.errors import FuserError, InvalidModel, shown
from fuser.fusing.genai.checkpoint import (
    CONFIG,
    GENERATION,
    NAME,
    TOKENIZER,
    Json,
    JsonFile,
    special_tokens,
)
from fuser.fusing.genai.describing import cache_names, search_options
from fuser.io.folders.listing import Listing
from fuser.run.measured import MeasuredModel
from matchers.interface.flow import CARRIERS, convolves
from matchers.interface.inputs import InputKind
from matchers.interface.pairs import Pair

TYPE, AUDIO = "whisper", "audio_processor_config.json"
_FRAMES, _RATE, _CONTEXT = 3000, 16000, 448
_FED = (InputKind.TOKENS, InputKind.POSITIONS, InputKind.PAST, InputKind.BEAMS)


def check_pair(listing: Listing, pair: Pair) -> None:
    """What can be refused before the pair is rewired."""
    path = listing.root / pair.encoder
    found = MeasuredModel(path, "", path).interface
    inputs = [each for each in found.inputs if not each.optional]
    through = CARRIERS | {"Gather"}  # which picks the distinct rows in an encoder that we wrote
    readers = found.flow.readers(inputs[0].value, through) if [each.rank for each in inputs] == [3] else []
    if not any(convolves(node) for node, _ in readers):
        raise FuserError(
            f"{shown(listing.root)}: --genai cannot be applied: genai runs no encoder-decoder but Whisper; "
            "use --shared-cache, and run the result with onnxruntime or optimum"
        )
    if (frames := found.flow.size(inputs[0].value, 2)) not in (None, _FRAMES):
        raise FuserError(f"{shown(path)}: --genai needs {_FRAMES:,} frames, and this one takes {frames:,}")
    _home(listing, pair)


def is_whisper(listing: Listing, pair: Pair) -> bool:
    """One that genai could run."""
    try:
        check_pair(listing, pair)
    except FuserError:
        return False
    return True


def _home(listing: Listing, pair: Pair) -> str:
    for folder in PurePosixPath(posixpath.commonpath([pair.encoder, pair.step]), NAME).parents:
        if any(str(folder / name) in listing.names for name in (NAME, TOKENIZER)):
            return "/".join(folder.parts)
    raise FuserError(
        f"{shown(listing.root)}: --genai needs {TOKENIZER} in a folder that holds {pair.encoder} and "
        f"{pair.step}; copy the tokenizer's files there from the checkpoint"
    )


class Whisper:
    """`paths` has the file of each model, once the pair is rewired."""

    def __init__(self, listing: Listing, pair: Pair, paths: Mapping[str, Path]) -> None:
        self.home = _home(listing, pair)
        self._pair, self._folder = pair, listing.root / self.home
        self._config = JsonFile.of(self._folder / CONFIG)
        self._encoder, self._decoder = (
            MeasuredModel(paths[name], "", paths[name]).interface for name in (pair.encoder, pair.step)
        )
        self._features = next(each.value for each in self._encoder.inputs if not each.optional)

    def config(self, old: Json, notes: list[str]) -> Json:
        """An `old` config that genai could run keeps all that the graphs do not decide."""
        earlier = JsonFile(self._folder / NAME, old.get("model", {}))
        if old and "encoder" not in earlier.values:
            notes.append(f"{NAME} is written anew, as genai cannot run a Whisper config without an encoder")
            old = {}
        found, config, generation = self._decoder, self._config, JsonFile.of(self._folder / GENERATION)
        parts, vocabulary = self._parts(), found.flow.size(found.logits, -1) or config.size("vocab_size")
        tables = (each.rows for each in found.of_kind(InputKind.POSITIONS) if each.rows)
        context = config.whole("max_target_positions", 1) or next(tables, _CONTEXT)
        tokens = special_tokens(self._folder, (generation, config, earlier), vocabulary, [])
        # genai passes over pad tokens at a prompt's end, where any special token but this one may stand.
        tokens["pad_token_id"] = JsonFile(earlier.path, tokens).wholes("eos_token_id")[0]
        model = {"type": TYPE, "context_length": context, "vocab_size": vocabulary, **tokens}
        model |= old.get("model", {})
        for (key, part), name in zip(parts.items(), (self._pair.encoder, self._pair.step), strict=True):
            model[key] = model.get(key, {}) | {"filename": name.removeprefix(f"{self.home}/"), **part}
        session = model["encoder"].get("session_options", model["decoder"].get("session_options", {}))
        # Otherwise the encoder's idle threads spin on, and take the cores from the decoder's.
        model["encoder"]["session_options"] = {"session.force_spinning_stop": "1"} | session
        return {"model": model, "search": search_options(generation, context, vocabulary, notes)} | {
            key: value for key, value in old.items() if key != "model"
        }

    def audio_config(self) -> Json:
        """With it, genai computes the features that transformers' WhisperFeatureExtractor does."""
        given = JsonFile.of(self._folder / "preprocessor_config.json")
        mels = self._encoder.flow.size(self._features, 1) or self._config.size("num_mel_bins")
        window, hop = given.whole("n_fft", 1) or 400, given.whole("hop_length", 1) or 160
        seconds = _FRAMES * hop // _RATE
        for key, size in {"feature_size": mels, "sampling_rate": _RATE, "chunk_length": seconds}.items():
            if given.whole(key) not in (None, size):
                given.reject(key, given.values[key], f"{size} for this encoder in genai")
        spectrum = {"n_fft": window, "hop_length": hop}
        steps: dict[str, Json] = {
            "AudioDecoder": {},
            "STFTNorm": {"attrs": {**spectrum, "frame_length": window}},
            "LogMelSpectrum": {"attrs": {**spectrum, "chunk_size": seconds, "n_mel": mels}},
        }
        sequence = [{"operation": {"name": kind, "type": kind, **more}} for kind, more in steps.items()]
        return {"feature_extraction": {"sequence": sequence}}

    def _parts(self) -> dict[str, Json]:
        """The names and sizes of the encoder, and of the decoder."""
        found, flow, encoded = self._decoder, self._encoder.flow, self._pair.encoded
        caches = [x.past for x in found.states if x.is_cache and x.axis == 2 and x.present is not None]
        for each in found.inputs:
            if not (each.kind in _FED or each.value in caches or each.name in encoded or each.optional):
                raise InvalidModel(f"genai does not feed Whisper's decoder an input such as {each.name!r}")
        hidden = next((value for value in flow.graph.outputs if flow.rank(value) == 3), None)
        tokens = found.of_kind(InputKind.TOKENS)
        if hidden is None or found.logits is None or len(tokens) != 1 or not caches:
            raise InvalidModel("genai needs the encoder's hidden states, and a decoder from tokens to logits")
        width = flow.size(hidden, 2) or self._config.size("d_model")
        heads = found.flow.size(caches[0], 1) or self._config.size("decoder_attention_heads")
        pasts, presents = cache_names({x.name or "": found.presents[x.name or ""] for x in caches})
        cross = {each.name: encoded[each.name] for each in found.inputs if each.is_cross}
        reads, gives = cache_names(cross, "cross_") if cross else ({}, {})
        for each in found.of_kind(InputKind.ENCODED):
            reads["encoder_hidden_states"] = each.name
        return {
            "encoder": {
                "hidden_size": width,
                "inputs": {"audio_features": self._features.name},
                "outputs": {"encoder_hidden_states": hidden.name, **gives},
            },
            "decoder": {
                "num_hidden_layers": len(caches) // 2,
                "num_attention_heads": heads,
                "num_key_value_heads": heads,
                "head_size": found.flow.size(caches[0], 3) or width // heads,
                "inputs": {"input_ids": tokens[0].name, **pasts, **reads},
                "outputs": {"logits": found.logits.name, **presents},
            },
        }
