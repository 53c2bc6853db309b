"""The genai configs of an output folder: those of the input, brought up to date, and a new one."""

import json
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fuser.backends import backend_for
from fuser.errors import FuserError, InvalidModel, blaming, shown
from fuser.formats import LAST_SHOWN
from fuser.fusing.genai.checkpoint import (
    CONFIG,
    NAME,
    TOKENIZER,
    TOKENIZER_CONFIG,
    Json,
    JsonFile,
    read_json,
    special_tokens,
    with_tokenizer_class,
)
from fuser.fusing.genai.describing import complete, new_config
from fuser.fusing.genai.whisper import AUDIO, TYPE, Whisper
from fuser.fusing.members import Member, pairs_of
from fuser.fusing.options import Options
from fuser.io.folders.listing import Listing, is_our_library
from fuser.io.write.atomic import write_synced
from fuser.kernels import library
from fuser.passes.decoding.last_logits import MASK_OPSET
from fuser.results.report import Caution
from matchers.interface.pairs import Pair

_LIBRARY = "custom_ops_library"


class Configs:
    def __init__(
        self, listing: Listing, members: Sequence[Member], decoders: Sequence[Member], options: Options
    ) -> None:
        self.notes: list[str] = []
        self._listing, self._options = listing, options
        self._decoders = {each.name: each for each in decoders}
        found = [name for name in listing.names if posixpath.basename(name) == NAME]
        self._configs = {name: read_json(listing.root / name) for name in found}
        self._companions: dict[str, Json] = {}
        if options.genai and (pairs := pairs_of(members)):
            self._describe_whisper(pairs[0], {each.name: each.path for each in members})
        elif options.genai:
            self._describe(decoders)
        for name, config in self._configs.items():
            with _as_a_config(listing.root / name):
                self._update(name, config)
                if options.genai and name in found and config["model"].get("type") != TYPE:
                    self._correct(name, config["model"])
                json.dumps(config, allow_nan=False)

    @property
    def names(self) -> list[str]:
        return [*self._configs, *self._companions]

    def write(self, stage: Path) -> None:
        for name, config in (self._configs | self._companions).items():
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
                self._configs[name] = new_config(member.path, self._listing.root / home, filename, self.notes)
                if settings := with_tokenizer_class(self._listing.root / home, self._configs[name]["model"]):
                    self._companions[posixpath.join(home, TOKENIZER_CONFIG)] = settings
                self.notes += [f"{name} runs {member.name}, one of several decoders"] if others else []

    def _describe_whisper(self, pair: Pair, paths: Mapping[str, Path]) -> None:
        whisper = Whisper(self._listing, pair, paths)
        name, audio = (posixpath.join(whisper.home, each) for each in (NAME, AUDIO))
        try:
            with _as_a_config(self._listing.root / name):
                self._configs[name] = whisper.config(self._configs.get(name, {}), self.notes)
            if audio not in self._listing.names:
                self._companions[audio] = whisper.audio_config()
        except InvalidModel as error:
            raise FuserError(f"{shown(self._listing.root)}: --genai cannot be applied: {error}") from None
        self.notes += [
            Caution(f"genai's tokenizer needs a {file} beside {name}, which is missing")
            for file in (TOKENIZER, TOKENIZER_CONFIG)
            if posixpath.join(whisper.home, file) not in self._listing.names
        ]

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
            self.notes.append(Caution(message))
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
            # Whisper's prompts are not padded, and genai keeps sharing its cache with beams, which is wrong.
            is_whisper = config["model"].get("type") == TYPE
            if self._options.shared_cache:
                config.setdefault("search", {})["past_present_share_buffer"] = not is_whisper
            if fault := not is_whisper and self._cuts_at_padding(member):
                raise FuserError(f"{shown(member.path)}: genai pads a batch on the right, {fault}")

    def _correct(self, name: str, model: Json) -> None:
        path, file = self._listing.root / name, model["decoder"].get("filename", "")
        if member := self._decoders.get(_within(posixpath.dirname(name), file)):
            with blaming(member.path, "read it"):
                complete(model, member.path, path, self.notes)
        self._correct_tokens(path, model)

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


@contextmanager
def _as_a_config(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError:
        raise FuserError(f"{shown(path)}: genai cannot read its NaN or Infinity") from None
    except (KeyError, TypeError, AttributeError):
        raise FuserError(f"{shown(path)}: this is no config of genai") from None


def _within(home: str, filename: str) -> str:
    return posixpath.normpath(posixpath.join(home, filename))


def _parts(value: Any) -> Iterator[Json]:
    """Every object at any depth, such as the decoder, an encoder, or a stage of a pipeline."""
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _parts(inner)
