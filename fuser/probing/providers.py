"""Sessions on one of onnxruntime's execution providers, whether it is built in or a plug-in."""

from importlib import import_module
from typing import Any

from fuser.errors import FuserError

CPU = "CPUExecutionProvider"
WEBGPU = "WebGpuExecutionProvider"
_PLUGINS = {WEBGPU: "onnxruntime-ep-webgpu"}


class Provider:
    def __init__(self, name: str) -> None:
        self.name = name
        self._ort = import_module("onnxruntime")
        self._ort.disable_telemetry_events()
        self.version = str(self._ort.__version__)
        self.description = name
        self._device: Any = None
        if name in _PLUGINS:
            self._plug_in(_PLUGINS[name])
        if name not in (available := self._ort.get_available_providers()):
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
        if self.name not in self._ort.get_available_providers():
            try:
                self._ort.register_execution_provider_library(self.name, library)
            except Exception as error:  # onnxruntime's exceptions have no other common base.
                raise FuserError(f"cannot load {package}: {' '.join(str(error).split())}") from None
        self._device = next((each for each in self._ort.get_ep_devices() if each.ep_name == self.name), None)
        if self._device is None:
            raise FuserError(
                f"cannot probe {self.name!r}: {package} found no GPU; "
                "set ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1 to use a software adapter"
            )
        software = self._device.device.type == self._ort.OrtHardwareDeviceType.CPU
        adapter = "a software adapter" if software else f"a GPU of {self._device.device.vendor}"
        self.description = f"{self.name} {self._device.ep_metadata.get('version', '')} on {adapter}"

    def session(self, model: bytes | str, *, fallback: bool, optimize: bool = True) -> Any:
        """Without `fallback`, a model is refused unless the provider takes every node."""
        options = self._ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        if not optimize:
            options.graph_optimization_level = self._ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if self.name != CPU:
            key = "record_ep_graph_assignment_info" if fallback else "disable_cpu_ep_fallback"
            options.add_session_config_entry(f"session.{key}", "1")
        if self._device is not None:
            options.add_provider_for_devices([self._device], {})
        providers = [self.name] if self._device is None else None
        session = self._ort.InferenceSession(model, options, providers=providers, enable_fallback=False)
        if session.get_providers()[0] != self.name:
            raise RuntimeError(f"{self.name} did not start")
        return session

    def placed(self, session: Any) -> dict[str, str]:
        """The type of each node that the provider took, by the node's name. The session has `fallback`."""
        return _nodes_on(self.name, session)

    def fallen_back(self, session: Any) -> dict[str, str]:
        """The same for the nodes that the CPU runs in the provider's place."""
        return {} if self.name == CPU else _nodes_on(CPU, session)


def _nodes_on(provider: str, session: Any) -> dict[str, str]:
    parts = (part for part in session.get_provider_graph_assignment_info() if part.ep_name == provider)
    return {node.name: node.op_type for part in parts for node in part.get_nodes()}
