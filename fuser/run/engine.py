"""onnxruntime sessions that can run the ai.fuser operators: the user's, and those of a measurement.

The processes whose memory `bench` reports import this, so it imports neither onnx nor onnx-ir.
"""

import ctypes
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from fuser.errors import FuserError
from fuser.formats import pack_bits
from fuser.kernels import crossovers, library, native

if TYPE_CHECKING:
    from fuser.io import Loadable

Providers = str | Sequence[str | tuple[str, dict[str, Any]]]
_CPU = "CPUExecutionProvider"
Arrays = dict[str, NDArray[Any]]
Shared = Mapping[str, str]  # outputs that are written into the array of an input, and that input
UNSHARED: Shared = MappingProxyType({})

# Types that onnxruntime does not take from numpy: their ONNX type number and width in bits.
_FOREIGN = {
    np.dtype(ml_dtypes.bfloat16): (16, 16),
    np.dtype(ml_dtypes.uint4): (21, 4),
    np.dtype(ml_dtypes.int4): (22, 4),
    np.dtype(ml_dtypes.uint2): (25, 2),
    np.dtype(ml_dtypes.int2): (26, 2),
}


class EngineError(FuserError):
    """onnxruntime refused to load or run a model."""


@dataclass(frozen=True)
class SessionSettings:
    optimize: bool = True
    tiled: bool = False  # the model holds ai.fuser operators
    exact: bool = False  # what onnxruntime fuses at load keeps float activations
    qdq: bool = True  # onnxruntime fuses DequantizeLinear at load; if not, it folds the weights to float
    threads: int | None = None
    data_folder: Path | None = None  # the external data of a model given as bytes
    profile: Path | None = None


class Engine:
    """One loaded model."""

    def __init__(self, model: Path | bytes, settings: SessionSettings) -> None:
        options = _options(settings)
        with _refusals("load it"):
            self.session = ort.InferenceSession(
                model if isinstance(model, bytes) else str(model), options, providers=[_CPU]
            )
        inputs = [*self.session.get_inputs(), *self.session.get_overridable_initializers()]
        self._inputs = {value.name for value in inputs}
        self._outputs = {value.name: value.type for value in self.session.get_outputs()}

    def run(
        self, feed: Mapping[str, NDArray[Any]], names: Sequence[str] | None = None, shared: Shared = UNSHARED
    ) -> Arrays:
        """The outputs `names` (default: all). Arrays that the model has no input for are passed over."""
        wanted = list(self._outputs if names is None else names)
        with _refusals("run it"):
            if shared:
                values = self._values(feed)
                binding = self._binding(values, wanted, shared)
                self.session.run_with_iobinding(binding)
                results = [
                    feed[shared[name]]
                    if name in shared and _is_lent(feed[shared[name]])
                    else np.array(_from_value(value))
                    for name, value in zip(wanted, binding.get_outputs(), strict=True)
                ]
            else:
                results = run_session(self.session, {x: feed[x] for x in feed if x in self._inputs}, wanted)
            return dict(zip(wanted, results, strict=True))

    def prepare(self, feed: Mapping[str, NDArray[Any]], shared: Shared = UNSHARED) -> Callable[[], None]:
        """A run with the feed converted once, so that calling it times the model alone."""
        with _refusals("take its inputs"):
            values = self._values(feed)
            binding = self._binding(values, list(self._outputs), shared) if shared else None
        has_text = any(isinstance(value, np.ndarray) for value in values.values())

        def call() -> None:
            with _refusals("run it"):
                if has_text:
                    self.session.run(None, values)
                elif binding is None:
                    self.session.run_with_ort_values(None, values)
                else:
                    self.session.run_with_iobinding(binding)

        return call

    def _values(self, feed: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
        return {name: _to_value(array) for name, array in feed.items() if name in self._inputs}

    def _binding(self, values: dict[str, Any], outputs: list[str], shared: Shared) -> Any:
        binding = self.session.io_binding()
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        for name in outputs:
            if name in shared:
                binding.bind_ortvalue_output(name, values[shared[name]])
            else:
                binding.bind_output(name)
        return binding


def run_session(session: Any, feed: Mapping[str, NDArray[Any]], names: Sequence[str]) -> list[Any]:
    """As `session.run`, but also in the types that onnxruntime does not convert from or to numpy."""
    values = {name: _to_value(array) for name, array in feed.items()}
    if any(output.type == "tensor(bfloat16)" and output.name in names for output in session.get_outputs()):
        return list(map(_from_value, session.run_with_ort_values(names, values)))
    return list(session.run(names, values))


def _options(settings: SessionSettings) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 4  # what matters is raised
    options.intra_op_num_threads = settings.threads or 0
    # An idle pool that spins takes cores from whichever model runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not settings.optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_mem_pattern = False  # it would plan room for the dequantized weights in one block
    if settings.exact:
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "0")
    if not settings.qdq:
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    if settings.data_folder:
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(settings.data_folder))
    if settings.profile:
        options.enable_profiling = True
        options.profile_file_prefix = str(settings.profile)
    if settings.tiled:
        options.register_custom_ops_library(ops_library_path())
    return options


@contextmanager
def _refusals(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's exceptions have no other common base
        text = " ".join(str(error).split())
        text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?", "", text)
        text = re.sub(r"\S+\.(cc|h):\d+ [^()]*\(.*?\)( const)? ", "", text)  # C++ source and signature
        text = re.sub(
            r"Non-zero status code .*? running (\w+) node\. Name:('.*?') Status Message:", r"\1 \2:", text
        )
        raise EngineError(f"onnxruntime cannot {action}: {text[:400]}") from error


def _is_lent(array: NDArray[Any]) -> bool:
    """Whether onnxruntime uses this array's own memory."""
    return array.flags.c_contiguous and array.dtype not in _FOREIGN


def _to_value(array: NDArray[Any]) -> Any:
    if isinstance(array, list) or array.dtype.kind == "O":
        return array  # an OrtValue cannot be made of these, but `run` takes them as they are
    if array.dtype not in _FOREIGN:
        return ort.OrtValue.ortvalue_from_numpy(np.asarray(array, order="C"))
    number, bits = _FOREIGN[array.dtype]
    raw = array.ravel().view(np.uint8)
    if bits < 8:
        raw = pack_bits(raw & np.uint8(2**bits - 1), bits)
    value = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, number)
    ctypes.memmove(value.data_ptr(), raw.tobytes(), raw.nbytes)
    return value


def _from_value(value: Any) -> Any:
    if value.data_type() != "tensor(bfloat16)":
        return value.numpy()
    raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(raw, ml_dtypes.bfloat16).reshape(value.shape())


def ops_library_path() -> str:
    """The library to give to `register_custom_ops_library`, or to its like in onnxruntime's other bindings.

    Raises FuserError, with the reason, if the package was installed without it.
    """
    crossovers.apply(native.default_isa())  # onnxruntime will open the copy that this process has loaded
    return library.path()


def session(
    path: "Loadable | bytes",
    sess_options: ort.SessionOptions | None = None,
    providers: Providers = _CPU,
) -> ort.InferenceSession:
    """Open a file or a model in memory with the ai.fuser operators registered, on `sess_options` if given.

    `providers` are onnxruntime's. The ai.fuser operators run on the CPU, whichever are named.
    """
    options = ort.SessionOptions() if sess_options is None else sess_options
    operators, known = ops_library_path(), ort.get_available_providers()
    chosen = [providers] if isinstance(providers, str) else list(providers or [_CPU])
    names = [each if isinstance(each, str) else each[0] for each in chosen]
    if not any(name in known for name in names):  # onnxruntime would run on the CPU instead
        raise FuserError(f"this onnxruntime has no {names[0]}, only {', '.join(known)}")
    if isinstance(path, str | os.PathLike) and os.path.isdir(path):  # noqa: PTH112
        raise FuserError(f"{os.fspath(path)}: this is a folder; name a model file")
    with ExitStack() as stack:
        model = os.fspath(path) if isinstance(path, str | bytes | os.PathLike) else _saved(path, stack)
        try:
            options.register_custom_ops_library(operators)
            opened = ort.InferenceSession(model, options, providers=chosen)
        except Exception as error:  # onnxruntime's errors have no base class of their own
            name = os.fspath(path) if isinstance(path, str | os.PathLike) else "the model"
            raise FuserError(f"onnxruntime cannot load {name}: {' '.join(str(error).split())}") from error
        weakref.finalize(opened, stack.pop_all().close)
    return opened


def _saved(model: "Loadable", stack: ExitStack) -> str:
    """As a file that lasts as long as the session, which maps it. Bytes could hold only 2 GB."""
    # Late, because the processes whose memory `bench` reports import this module.
    from fuser import io

    source = io.load(model)
    path = Path(tempfile.mkdtemp(prefix="onnx-fuser-"), "model.onnx")
    stack.callback(shutil.rmtree, path.parent, ignore_errors=True)
    io.save(source.model, path, source=source)
    return str(path)
