"""Reads typed values out of a TOML table, with one-line errors that name the key."""

import difflib
import json
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from fuser.errors import FuserError

REQUIRED: Any = object()


@dataclass(frozen=True)
class Kind:
    """The values that a key may have."""

    expected: str
    accepts: Callable[[Any], bool]
    choices: tuple[object, ...] = ()


def one_of(*choices: object) -> Kind:
    # The types are compared too: in Python, true equals 1 and 4.0 equals 4.
    return Kind(
        "one of " + ", ".join(map(shown, choices)),
        lambda value: any(type(value) is type(choice) and value == choice for choice in choices),
        choices,
    )


def shown(value: object) -> str:
    """A value much as TOML spells it, on one short line."""
    text = json.dumps(value, default=str)
    return text if len(text) <= 60 else text[:57] + "..."


def suggestion(word: object, choices: Collection[object]) -> str:
    words = [choice for choice in choices if isinstance(choice, str)]
    close = difflib.get_close_matches(word.lower(), words, n=1) if isinstance(word, str) else []
    return f"; did you mean {shown(close[0])}?" if close else ""


FLAG = Kind("true or false", lambda value: isinstance(value, bool))
TEXT = Kind("text in quotes", lambda value: isinstance(value, str) and bool(value.strip()))
NOTE = Kind("text in quotes", lambda value: isinstance(value, str))
POSITIVE = Kind("a number above 0", lambda value: type(value) in (int, float) and 0 < value < math.inf)


class Table:
    """One table of a file. `where` starts every message."""

    def __init__(self, data: Mapping[str, Any], file: str, section: str = "", where: str = "") -> None:
        self.data = data
        self.file = file
        self.section = section
        self.where = f"{file}, {where}" if where else file

    def fail(self, message: str) -> NoReturn:
        raise FuserError(f"{self.where}: {message}")

    def allow(self, keys: Collection[str], misplaced: Collection[str] = ()) -> None:
        """Refuse other keys. `misplaced` are those of the top level, which TOML gives to the last header."""
        for key in self.data:
            if key in keys:
                continue
            if key in misplaced:
                self.fail(f"{shown(key)} belongs at the top of the file, above the first [section]")
            self.fail(f"unknown key {shown(key)}" + (suggestion(key, keys) or f"; known: {', '.join(keys)}"))

    def one(self, key: str, kind: Kind, default: Any = REQUIRED) -> Any:
        if key not in self.data:
            return self._absent(key, kind, default)
        value = self._checked(key, self.data[key], kind)
        return " ".join(value.split()) if isinstance(value, str) else value

    def many(self, key: str, kind: Kind, default: Any = REQUIRED, *, empty: bool = False) -> tuple[Any, ...]:
        """A list, or a single value standing for a list of one."""
        if key not in self.data:
            return tuple(self._absent(key, kind, default))
        values = self.data[key] if isinstance(self.data[key], list) else [self.data[key]]
        if not values and not empty:
            self.fail(f"{key} is empty; list at least one value")
        return tuple(dict.fromkeys(self._checked(key, value, kind) for value in values))

    def table(self, key: str) -> "Table | None":
        if key not in self.data:
            return None
        section = f"{self.section}.{key}" if self.section else key
        if not isinstance(self.data[key], dict):
            self.fail(f"{key} must be a section, written [{section}]")
        return Table(self.data[key], self.file, section, f"[{section}]")

    def tables(self, key: str) -> list["Table"]:
        rows, header = self.data.get(key, []), f"[[{self.section}.{key}]]"
        if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
            self.fail(f"{key} must be a list of rules, each under {header}")
        return [Table(row, self.file, key, f"{header} number {place}") for place, row in enumerate(rows, 1)]

    def _absent(self, key: str, kind: Kind, default: Any) -> Any:
        if default is REQUIRED:
            self.fail(f"{key} is missing; expected {kind.expected}")
        return default

    def _checked(self, key: str, value: Any, kind: Kind) -> Any:
        if not kind.accepts(value):
            self.fail(f"{key} has {shown(value)}; expected {kind.expected}{suggestion(value, kind.choices)}")
        return value
