"""onnxruntime sessions that can run the ai.fuser operators."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnxruntime

from fuser.errors import FuserError
from fuser.kernels import crossovers, library, native

if TYPE_CHECKING:
    from fuser.io import Loadable

Providers = str | Sequence[str | tuple[str, dict[str, Any]]]
_CPU = "CPUExecutionProvider"


def ops_library_path() -> str:
    """The library to give to `register_custom_ops_library`, or to its like in onnxruntime's other bindings.

    Raises FuserError, with the reason, if the package was installed without it.
    """
    crossovers.apply(native.default_isa())  # onnxruntime will open the copy that this process has loaded
    return library.path()


def session(
    path: "Loadable | bytes",
    sess_options: onnxruntime.SessionOptions | None = None,
    providers: Providers = _CPU,
) -> onnxruntime.InferenceSession:
    """Open a file or a model in memory with the ai.fuser operators registered, on `sess_options` if given.

    `providers` are onnxruntime's. The ai.fuser operators run on the CPU, whichever are named.
    """
    options = onnxruntime.SessionOptions() if sess_options is None else sess_options
    operators, chosen = ops_library_path(), _available(providers)
    if isinstance(path, str | os.PathLike) and os.path.isdir(path):  # noqa: PTH112
        raise FuserError(f"{os.fspath(path)}: this is a folder; name a model file")
    with ExitStack() as stack:
        model = os.fspath(path) if isinstance(path, str | bytes | os.PathLike) else _saved(path, stack)
        try:
            options.register_custom_ops_library(operators)
            opened = onnxruntime.InferenceSession(model, options, providers=chosen)
        except Exception as error:  # onnxruntime's errors have no base class of their own
            name = os.fspath(path) if isinstance(path, str | os.PathLike) else "the model"
            raise FuserError(f"onnxruntime cannot load {name}: {' '.join(str(error).split())}") from error
        weakref.finalize(opened, stack.pop_all().close)
    return opened


def _available(providers: Providers | None) -> Providers:
    """onnxruntime would run on the CPU in the place of one that it lacks."""
    chosen = [providers] if isinstance(providers, str) else providers or [_CPU]
    known = onnxruntime.get_available_providers()
    names = [each if isinstance(each, str) else each[0] for each in chosen]
    if not any(name in known for name in names):
        raise FuserError(f"this onnxruntime has no {names[0]}, only {', '.join(known)}")
    return list(chosen)


def _saved(model: "Loadable", stack: ExitStack) -> str:
    """As a file that lasts as long as the session, which maps it. Bytes could hold only 2 GB."""
    # Late, because the processes whose memory `bench` reports import this module.
    from fuser import io

    source = io.load(model)
    path = Path(tempfile.mkdtemp(prefix="onnx-fuser-"), "model.onnx")
    stack.callback(shutil.rmtree, path.parent, ignore_errors=True)
    io.save(source.model, path, source=source)
    return str(path)
