"""The JSON files that come with a checkpoint, and their values by type."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Self

from fuser.errors import FuserError, InvalidModel, blaming, shown

Json = dict[str, Any]
CONFIG, GENERATION = "config.json", "generation_config.json"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"

_LARGEST = (1 << 31) - 1
_LONGEST_SHOWN = 40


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
