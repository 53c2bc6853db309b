"""The errors that users see, and how what is wrong with a file becomes one line that names it."""

import difflib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from fuser.results.report import Report
from fuser.results.runs import Verification


class FuserError(Exception):
    """Bad usage or bad input. The message is one line that names the cause; the CLI exits with 2."""


class OptionError(FuserError):
    """An option cannot be applied to this input, which could be fused without it."""


class CheckError(FuserError):
    """A check failed, or `strict` found a weight left. Nothing was written; the CLI exits with 1."""

    def __init__(
        self, message: str, report: Report | None = None, verification: Verification | None = None
    ) -> None:
        super().__init__(message)
        self.report = report
        self.verification = verification


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown word. Empty if no choice is near it."""
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    return f'; did you mean "{close[0]}"?' if close else ""


def flag(keyword: str) -> str:
    return f"--{keyword.replace('_', '-')}"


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
