"""The JSON files that come with a checkpoint: their values by type, and the special tokens."""

import json
import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Self

from fuser.errors import FuserError, InvalidModel, blaming, shown
from fuser.results.report import Caution

Json = dict[str, Any]
NAME, CONFIG, GENERATION = "genai_config.json", "config.json", "generation_config.json"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"

_LARGEST = (1 << 31) - 1
_LONGEST_SHOWN = 40
_SPARE = re.compile("pad|unused|reserved", re.IGNORECASE)
_NEVER_IN_UTF8 = ("<0xFF>", "\xff")
"""The byte 255, as a tokenizer that falls back to bytes names it, and as one that works on bytes does."""


def read_json(path: Path) -> Json:
    with blaming(path, "read it"):
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise InvalidModel(f"this is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise InvalidModel("this is not a JSON object")
        return content


@dataclass(frozen=True)
class JsonFile:
    """A key that is missing or null gives None. A value of the wrong type is an error that names it."""

    path: Path
    values: Json

    @classmethod
    def of(cls, path: Path) -> Self:
        """A file that is missing sets nothing. A multimodal model's `text_config` goes over the rest."""
        values = read_json(path) if path.exists() else {}
        inner = values["text_config"] if isinstance(values.get("text_config"), dict) else {}
        return cls(path, {k: v for part in (values, inner) for k, v in part.items() if v is not None})

    def whole(self, key: str, least: int = 0, most: int = _LARGEST) -> int | None:
        value = self.values.get(key)
        return None if value is None else int(self._number(key, value, least, most, whole=True))

    def wholes(self, key: str) -> list[int]:
        """One number, or a list of them."""
        given = self.values.get(key, [])
        listed = given if isinstance(given, list) else [given]
        return [int(self._number(key, each, -1, _LARGEST, whole=True)) for each in listed]

    def size(self, *keys: str) -> int:
        """By the first of its names that is there."""
        for key in keys:
            if size := self.whole(key, 1):
                return size
        raise InvalidModel(f"{self.path.name} gives no {keys[0]}")

    def real(self, key: str, least: float = -_LARGEST, most: float = _LARGEST) -> float | None:
        return self._number(key, self.values[key], least, most, whole=False) if key in self.values else None

    def flag(self, key: str) -> bool | None:
        value = self.values.get(key)
        if value not in (None, False, True):
            self.reject(key, value, "true or false")
        return None if value is None else bool(value)

    def reject(self, key: str, value: object, wanted: str) -> NoReturn:
        text = json.dumps(value)
        text = text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."
        kind = "the text " if isinstance(value, str) else ""
        raise FuserError(f"{shown(self.path)}: {key} must be {wanted}, and is {kind}{text}")

    def _number(self, key: str, value: Any, least: float, most: float, *, whole: bool) -> float:
        if type(value) not in (int, float) or not abs(value) < math.inf or (whole and value % 1):
            self.reject(key, value, "a whole number" if whole else "a finite number")
        if not least <= value <= most:
            self.reject(key, value, f"from {least:,} to {most:,}")
        return float(value)


class Tokenizer:
    """As much as the files of a folder say. Any of them may be missing."""

    def __init__(self, home: Path) -> None:
        whole, config, older = (
            JsonFile.of(home / name) for name in (TOKENIZER, TOKENIZER_CONFIG, "special_tokens_map.json")
        )
        self._settings = config, older
        try:
            model, added = whole.values.get("model") or {}, whole.values.get("added_tokens", [])
            words = model.get("vocab") or {}
            ids = words if isinstance(words, dict) else {word: n for n, (word, _) in enumerate(words)}
            listed = [{**x, "id": n} for n, x in config.values.get("added_tokens_decoder", {}).items()]
            self._ids = {word: int(n) for word, n in ids.items()}
            self._ids |= {x["content"]: int(x["id"]) for x in (*added, *listed)}
            special = {int(x["id"]): str(x["content"]) for x in (*added, *listed) if x.get("special")}
            self._special = dict(sorted(special.items()))
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
            raise FuserError(
                f"{shown(home)}: {TOKENIZER} or {TOKENIZER_CONFIG} has a damaged list of tokens"
            ) from None
        self._is_bytewise = "ByteLevel" in str(whole.values.get("decoder"))
        self._templates = str([config.values.get("chat_template"), whole.values.get("post_processor")])
        if (path := home / "chat_template.jinja").is_file():
            with blaming(path, "read it"):
                self._templates += path.read_text("utf-8", "replace")

    def named(self, key: str) -> int | None:
        """Such as `eos_token`."""
        for settings in self._settings:
            token = settings.values.get(key)
            word = token.get("content") if isinstance(token, dict) else token
            if isinstance(word, str):
                return self._ids.get(word)
            if token is not None:
                settings.reject(key, token, "a token's text")
        return None

    def word(self, token: int) -> str | None:
        return next((word for word, n in reversed(self._ids.items()) if n == token), None)

    def in_templates(self) -> set[int]:
        return {token for token, word in self._special.items() if word in self._templates}

    def unspoken(self, vocabulary: int) -> Iterator[int | None]:
        """The tokens that ordinary text never gives, the least likely to be typed first."""
        unknown = self.named("unk_token")
        yield self.named("pad_token")
        yield from (token for token, word in self._special.items() if _SPARE.search(word))
        yield unknown if self._is_bytewise else None
        yield from (token for token in reversed(self._special) if token != unknown)
        known = set(self._ids.values())
        yield next((token for token in reversed(range(vocabulary)) if token not in known), None)
        yield from map(self._ids.get, _NEVER_IN_UTF8[: 1 + self._is_bytewise])
        yield unknown


def with_tokenizer_class(home: Path, model: Json) -> Json | None:
    """The tokenizer's config, unless that names a class. genai needs one, and old checkpoints have none.

    This class takes all from tokenizer.json. Which tokens start and end a text, it has to be told.
    """
    config = JsonFile.of(home / TOKENIZER_CONFIG)
    if "tokenizer_class" in config.values:
        return None
    tokenizer, ids, tokens = Tokenizer(home), JsonFile(home / NAME, model), {}
    for key in ("bos_token", "eos_token"):
        if (word := tokenizer.word(ids.wholes(f"{key}_id")[0])) is not None and tokenizer.named(key) is None:
            tokens[key] = word
    return {**tokens, **config.values, "tokenizer_class": "PreTrainedTokenizerFast"}


def special_tokens(home: Path, sources: Collection[JsonFile], vocabulary: int, notes: list[str]) -> Json:
    """Each is that of the first of the `sources` that has it.

    genai makes its mask by comparing a prompt with the pad token, and passes over those at a prompt's end.
    So the pad token must be one that no prompt holds, which the end token of a chat is not.
    """
    tokenizer = Tokenizer(home)

    def given(key: str) -> int | None:
        found = (each.whole(key, -1) for each in sources)  # Some configs write -1 for none.
        return next((token for token in found if token is not None and 0 <= token < vocabulary), None)

    ends = next(filter(None, (each.wholes("eos_token_id") for each in sources)), [])
    turn = tokenizer.named("eos_token")
    ends = [
        token for token in dict.fromkeys([*ends, turn]) if token is not None and token in range(vocabulary)
    ]
    if not ends:
        raise FuserError(
            f"{shown(home)}: the config gives no eos_token_id among the model's {vocabulary:,} tokens"
        )
    start = given("bos_token_id")
    in_prompts = {None, start, tokenizer.named("bos_token"), *ends, *tokenizer.in_templates()}
    pads = (given("pad_token_id"), *tokenizer.unspoken(vocabulary))
    pad = next((token for token in pads if token not in in_prompts and (token or 0) < vocabulary), None)
    if pad is None:
        notes.append(
            Caution(
                f"every token may occur in a prompt, and genai takes the token {ends[0]} there for padding"
            )
        )
    return {
        "bos_token_id": ends[0] if start is None else start,
        "eos_token_id": ends if len(ends) > 1 else ends[0],
        "pad_token_id": ends[0] if pad is None else pad,
    }
