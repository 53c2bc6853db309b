"""The errors that users see."""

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
