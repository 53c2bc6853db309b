"""onnxruntime sessions that can run the ai.fuser operators."""

import os

import onnxruntime

from fuser.errors import FuserError
from fuser.kernels import crossovers, library, native


def ops_library_path() -> str:
    """The library to give to `register_custom_ops_library`, in any language.

    Raises FuserError, with the reason, if the package was installed without it.
    """
    crossovers.apply(native.default_isa())  # onnxruntime will open the copy that this process has loaded
    return library.path()


def session(
    path: str | os.PathLike[str] | bytes, sess_options: onnxruntime.SessionOptions | None = None
) -> onnxruntime.InferenceSession:
    """Open a model on the CPU with the ai.fuser operators registered, on `sess_options` if given."""
    options = onnxruntime.SessionOptions() if sess_options is None else sess_options
    operators = ops_library_path()
    model = path if isinstance(path, bytes) else os.fspath(path)
    try:
        options.register_custom_ops_library(operators)
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors have no base class of their own
        name = "the model" if isinstance(model, bytes) else model
        raise FuserError(f"onnxruntime cannot load {name}: {' '.join(str(error).split())}") from error
