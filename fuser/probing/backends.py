"""The runtimes that can be probed. Only the child process imports them."""

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, Protocol

import numpy as np
import onnx
from numpy.typing import NDArray

from fuser.errors import FuserError

Feeds = Sequence[dict[str, NDArray[Any]]]
Results = list[list[NDArray[Any]]]
CPU = "CPUExecutionProvider"


class Backend(Protocol):
    version: str

    def run(self, model: onnx.ModelProto, feeds: Feeds) -> Results:
        """Load the model once, and give its outputs for each feed."""
        ...


class OnnxRuntime:
    def __init__(self, provider: str) -> None:
        self._ort = import_module("onnxruntime")
        self._ort.disable_telemetry_events()
        if provider not in (available := self._ort.get_available_providers()):
            raise FuserError(
                f"cannot probe {provider!r}: the installed onnxruntime has {', '.join(available)};"
                " give one of those, or openvino"
            )
        self._provider = provider
        self.version = str(self._ort.__version__)

    def run(self, model: onnx.ModelProto, feeds: Feeds) -> Results:
        options = self._ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        if self._provider != CPU:
            # Otherwise the CPU would quietly run whatever the provider lacks.
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        session = self._ort.InferenceSession(
            model.SerializeToString(), options, providers=[self._provider], enable_fallback=False
        )
        if session.get_providers()[0] != self._provider:
            raise RuntimeError(f"{self._provider} did not start")
        if not any(array.dtype.name == "bfloat16" for array in feeds[0].values()) and not any(
            "bfloat16" in output.type for output in session.get_outputs()
        ):
            return [session.run(None, feed) for feed in feeds]
        return [self._run_bfloat16(session, feed) for feed in feeds]

    def _run_bfloat16(self, session: Any, feed: dict[str, NDArray[Any]]) -> list[NDArray[Any]]:
        """`run` cannot convert bfloat16, so the outputs are written into arrays of ours."""
        binding, rows = session.io_binding(), len(feed["x0"])
        dtype = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
        outputs = {output.name: np.zeros((rows, output.shape[1]), dtype) for output in session.get_outputs()}
        for bind, arrays in ((binding.bind_input, feed), (binding.bind_output, outputs)):
            for name, array in arrays.items():
                kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
                bind(name, "cpu", 0, kind, array.shape, array.ctypes.data)
        session.run_with_iobinding(binding)
        return list(outputs.values())


class OpenVino:
    # By default OpenVINO rounds activations to int8 or bfloat16 where the CPU makes that faster.
    EXACT = (("INFERENCE_PRECISION_HINT", "f32"), ("DYNAMIC_QUANTIZATION_GROUP_SIZE", "0"))

    def __init__(self) -> None:
        # Importing openvino sends a usage event, unless this module is missing: then a stub stands in.
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        try:
            self._ov = import_module("openvino")
        except ImportError:
            raise FuserError("cannot probe openvino: it is not installed; run pip install openvino") from None
        self._core = self._ov.Core()
        self.version = str(self._ov.__version__).split("-")[0]

    def run(self, model: onnx.ModelProto, feeds: Feeds) -> Results:
        config = {**dict(self.EXACT), "INFERENCE_NUM_THREADS": "1"}
        compiled = self._core.compile_model(self._core.read_model(model.SerializeToString()), "CPU", config)
        request = compiled.create_infer_request()
        results = []
        for feed in feeds:
            request.infer({name: self._tensor(array) for name, array in feed.items()})
            results.append([self._array(tensor) for tensor in request.output_tensors])
        return results

    def _tensor(self, array: NDArray[Any]) -> Any:
        if array.dtype.name == "bfloat16":
            return self._ov.Tensor(array.view(np.uint16), array.shape, self._ov.Type.bf16)
        return array

    def _array(self, tensor: Any) -> NDArray[Any]:
        array = np.array(tensor.data)
        if tensor.element_type == self._ov.Type.bf16:
            return array.view(onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16))
        return array


def open_backend(name: str) -> Backend:
    return OpenVino() if name == "openvino" else OnnxRuntime(name)
