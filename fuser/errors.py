"""The errors that users see."""


class FuserError(Exception):
    """Bad usage or bad input. The message is one line that names the cause; the CLI exits with 2."""


class CheckError(FuserError):
    """A check failed, or `strict` found a weight left. Nothing was written; the CLI exits with 1."""
