"""The `onnx-fuser` command: it turns arguments into calls, and outcomes into exit codes."""

import errno
import os
import sys
import warnings
from collections.abc import Sequence
from typing import cast

import typer

from fuser.cli.commands import app
from fuser.cli.console import complain
from fuser.cli.flags import spread_shapes
from fuser.errors import CheckError, FuserError

CHECK_FAILED = 1
BAD_INPUT = 2
# As a shell reports a process that SIGINT or SIGPIPE ended.
INTERRUPTED = 130
PIPE_CLOSED = 141

# typer does not export this base class, and its home differs between releases.
_UsageError = cast(type[typer.BadParameter], typer.BadParameter.__base__)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and give its exit code."""
    try:
        with warnings.catch_warnings():
            # One line, without the source code that Python would quote.
            warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
            code = _run(list(sys.argv[1:] if arguments is None else arguments))
        sys.stdout.flush()
    except KeyboardInterrupt:
        complain("interrupted")
        return INTERRUPTED
    except OSError as error:
        _discard_output()
        if _is_closed_pipe(error):
            return PIPE_CLOSED
        complain(str(error))  # such as a full disk behind a redirected standard output
        return BAD_INPUT
    return code


def _run(arguments: list[str]) -> int:
    # Not `app()`, which ends a broken pipe with 1: that code means a failed check here.
    command = typer.main.get_command(app)
    try:
        with command.make_context("onnx-fuser", spread_shapes(arguments) or ["--help"]) as context:
            command.invoke(context)
    except typer.Exit as stop:
        return stop.exit_code
    except _UsageError as error:
        usage = error.ctx.command_path if error.ctx else "onnx-fuser"
        complain(f"{error.format_message().rstrip('.')} (see `{usage} --help`)")
        return BAD_INPUT
    except FuserError as error:
        complain(str(error))
        return CHECK_FAILED if isinstance(error, CheckError) else BAD_INPUT
    except MemoryError:
        complain("out of memory")
        return BAD_INPUT
    return 0


def _is_closed_pipe(error: OSError) -> bool:
    """Windows calls writing to one an invalid argument."""
    nameless = error.errno == errno.EINVAL and error.filename is None
    return isinstance(error, BrokenPipeError) or (sys.platform == "win32" and nameless)


def _discard_output() -> None:
    """Python flushes standard output at exit, which would fail again and print a traceback."""
    if sys.__stdout__ and sys.stdout == sys.__stdout__:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.__stdout__.fileno())
