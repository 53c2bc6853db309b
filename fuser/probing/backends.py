"""The runtimes that can be probed. Only the child process imports them."""

import sys
from collections.abc import Collection, Sequence
from importlib import import_module
from typing import Any, Protocol

import numpy as np
import onnx
from numpy.typing import NDArray

from fuser.errors import FuserError
from fuser.probing.providers import Provider

Feeds = Sequence[dict[str, NDArray[Any]]]
Results = list[list[NDArray[Any]]]


class Backend(Protocol):
    version: str
    device: str

    def run(self, model: onnx.ModelProto, feeds: Feeds, anywhere: Collection[str] | None = None) -> Results:
        """Load the model once, and give its outputs for each feed.

        Only the nodes named in `anywhere` may fall back to the CPU.
        """
        ...


class OnnxRuntime:
    def __init__(self, provider: str) -> None:
        self._provider = Provider(provider)
        self.version, self.device = self._provider.version, self._provider.description

    def run(self, model: onnx.ModelProto, feeds: Feeds, anywhere: Collection[str] | None = None) -> Results:
        session = self._provider.session(model.SerializeToString(), fallback=anywhere is not None)
        if anywhere is not None:
            fallen = self._provider.fallen_back(session)
            if strays := sorted({kind for name, kind in fallen.items() if name not in anywhere}):
                raise RuntimeError(f"the CPU would run its {' and '.join(strays)}")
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
        self.device = "CPU"

    def run(self, model: onnx.ModelProto, feeds: Feeds, anywhere: Collection[str] | None = None) -> Results:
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
