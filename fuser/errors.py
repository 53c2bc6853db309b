"""The errors that users see."""

import difflib
from collections.abc import Iterable

from fuser.results.report import Report
from fuser.results.verification import Verification


class FuserError(Exception):
    """Bad usage or bad input. The message is one line that names the cause; the CLI exits with 2."""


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
