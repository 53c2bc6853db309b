"""The runtimes that can be probed: onnxruntime's execution providers, and OpenVINO."""

import sys
from collections.abc import Collection, Sequence
from importlib import import_module
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import NDArray

from fuser.errors import FuserError
from fuser.run.engine import run_session

CPU = "CPUExecutionProvider"
WEBGPU = "WebGpuExecutionProvider"
_PLUGINS = {WEBGPU: "onnxruntime-ep-webgpu"}
Feeds = Sequence[dict[str, NDArray[Any]]]
Results = list[list[NDArray[Any]]]


class Provider:
    """One of onnxruntime's, whether it is built in or a plug-in."""

    def __init__(self, name: str) -> None:
        self.name = name
        ort.disable_telemetry_events()
        self.version = str(ort.__version__)
        self.description = name
        self._device: Any = None
        if name in _PLUGINS:
            self._plug_in(_PLUGINS[name])
        if name not in (available := ort.get_available_providers()):
            advice = (
                f"run pip install {_PLUGINS[name]}" if name in _PLUGINS else "give one of those, or openvino"
            )
            raise FuserError(
                f"cannot probe {name!r}: the installed onnxruntime has {', '.join(available)}; {advice}"
            )

    def _plug_in(self, package: str) -> None:
        """Registers the package's library, unless onnxruntime has the provider already."""
        try:
            library = import_module(package.replace("-", "_")).get_library_path()
        except ImportError:
            return
        if self.name not in ort.get_available_providers():
            try:
                ort.register_execution_provider_library(self.name, library)
            except Exception as error:  # onnxruntime's exceptions have no other common base.
                raise FuserError(f"cannot load {package}: {' '.join(str(error).split())}") from None
        self._device = next((each for each in ort.get_ep_devices() if each.ep_name == self.name), None)
        if self._device is None:
            raise FuserError(
                f"cannot probe {self.name!r}: {package} found no GPU; "
                "set ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1 to use a software adapter"
            )
        software = self._device.device.type == ort.OrtHardwareDeviceType.CPU
        adapter = "a software adapter" if software else f"a GPU of {self._device.device.vendor}"
        self.description = f"{self.name} {self._device.ep_metadata.get('version', '')} on {adapter}"

    def session(self, model: bytes | str, *, fallback: bool, optimize: bool = True) -> Any:
        """Without `fallback`, a model is refused unless the provider takes every node."""
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        if not optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if self.name != CPU:
            key = "record_ep_graph_assignment_info" if fallback else "disable_cpu_ep_fallback"
            options.add_session_config_entry(f"session.{key}", "1")
        if self._device is not None:
            options.add_provider_for_devices([self._device], {})
        providers = [self.name] if self._device is None else None
        session = ort.InferenceSession(model, options, providers=providers, enable_fallback=False)
        if session.get_providers()[0] != self.name:
            raise RuntimeError(f"{self.name} did not start")
        return session

    def run(self, model: onnx.ModelProto, feeds: Feeds, anywhere: Collection[str] | None = None) -> Results:
        """The outputs for each feed. Only the nodes named in `anywhere` may fall back to the CPU."""
        session = self.session(model.SerializeToString(), fallback=anywhere is not None)
        if anywhere is not None and self.name != CPU:
            fallen = nodes_on(CPU, session)
            if strays := sorted({kind for name, kind in fallen.items() if name not in anywhere}):
                raise RuntimeError(f"the CPU would run its {' and '.join(strays)}")
        names = [output.name for output in session.get_outputs()]
        return [run_session(session, feed, names) for feed in feeds]


def nodes_on(provider: str, session: Any) -> dict[str, str]:
    """The type of each node that the provider took, by the node's name. The session has `fallback`."""
    parts = (part for part in session.get_provider_graph_assignment_info() if part.ep_name == provider)
    return {node.name: node.op_type for part in parts for node in part.get_nodes()}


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
        self.description = "CPU"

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


Runtime = Provider | OpenVino
