"""Loading and running a model in onnxruntime for a measurement, with failures as one line.

The processes whose memory `bench` reports import this, so it imports neither onnx nor onnx-ir.
"""

import ctypes
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

import ml_dtypes
import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from fuser.errors import FuserError
from fuser.formats import pack_bits
from fuser.run.sessions import ops_library_path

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
                model if isinstance(model, bytes) else str(model), options, providers=["CPUExecutionProvider"]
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
                results = [np.array(_from_value(value)) for value in binding.get_outputs()]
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


def _to_value(array: NDArray[Any]) -> Any:
    if array.dtype.kind == "O":
        return array  # an OrtValue cannot be made of strings, but `run` takes them as they are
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
