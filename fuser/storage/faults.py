"""Turns what is wrong with a file into one line that names the file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from fuser.errors import FuserError


class InvalidModel(Exception):
    """The cause alone. `blaming` adds the file."""


def shown(path: str | os.PathLike[str]) -> str:
    text = os.fspath(path)
    return text if text.isprintable() and text else repr(text)


def root_cause(error: BaseException) -> str:
    """The first line of the innermost error. The outer ones of onnx-ir quote whole graphs."""
    while error.__cause__ is not None:
        error = error.__cause__
    return shown(str(error).strip().partition("\n")[0][:200] or type(error).__name__)


@contextmanager
def blaming(name: str | os.PathLike[str], action: str) -> Iterator[None]:
    try:
        yield
    except InvalidModel as error:
        raise FuserError(f"{shown(name)}: {error}") from None
    except OSError as error:
        raise FuserError(f"{shown(name)}: cannot {action}: {error.strerror or error}") from None
