"""The contenders of benchmarks/gemm.py. Each runs the same stack of independent layers.

A layer has an input of its own, so a run chooses which layers work: the others are given no rows.
"""

import importlib.util
import os
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Protocol

import numpy as np
import onnxruntime
from numpy.typing import NDArray

import fuser
from fuser.formats import DOMAIN
from fuser.kernels.reference import dequantize
from fuser.kernels.tiled import TileLayout
from fuser.probing.model_builder import ModelBuilder

LEVELS = {"level 0": 0, "level 4": 4}
OPENVINO = "OpenVINO"
_CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []

Array = NDArray[Any]


@dataclass(frozen=True)
class Form:
    k: int
    n: int
    block_size: int
    zero_point: str
    bits: int = 4
    scale_type: str | None = None
    """Of a tiled weight. By default it is the activations' type."""

    def layout(self, dtype: str = "float32") -> TileLayout:
        return TileLayout(self.k, self.bits, self.block_size, self.zero_point, self.scale_type or dtype)

    def __str__(self) -> str:
        zero = "no" if self.zero_point == "none" else self.zero_point
        return f"{self.k}x{self.n}, block {self.block_size}, {zero} zero points"


class Stack:
    """Seeded layers of one form. They all differ, as runtimes store equal weights once."""

    def __init__(self, form: Form, count: int) -> None:
        self.form = form
        self.layers = [self._layer(np.random.default_rng(seed)) for seed in range(count)]

    def _layer(self, rng: np.random.Generator) -> tuple[Array, Array, Array | None]:
        form, blocks = self.form, self.form.layout().blocks
        b = np.frombuffer(rng.bytes(form.n * blocks * form.block_size * form.bits // 8), np.uint8)
        scales = (0.5 + rng.random((form.n, blocks), np.float32)) / 2**form.bits
        zero_points: Array | None = None
        if form.zero_point == "packed":
            zero_points = rng.integers(0, 256, (form.n, -(-blocks * form.bits // 8)), np.uint8)
        elif form.zero_point == "float":
            zero_points = rng.random((form.n, blocks), np.float32) * (2**form.bits - 1)
        return b.reshape(form.n, blocks, -1), scales, zero_points

    def expected(self, a: Array, columns: int, dtype: str = "float32") -> Array:
        """The first columns of the first layer's product, in float64."""
        b, scales, zero_points = self.layers[0]
        weight = dequantize(
            b[:columns],
            scales[:columns].astype(self.form.layout(dtype).scale_type),
            None if zero_points is None else zero_points[:columns],
            k=self.form.k,
            bits=self.form.bits,
            block_size=self.form.block_size,
        )
        return a.astype(np.float64) @ weight.astype(np.float64).T

    def stock_model(self, level: int) -> bytes:
        form = self.form
        attributes = {"K": form.k, "N": form.n, "bits": form.bits, "block_size": form.block_size}
        constants = [[x for x in layer if x is not None] for layer in self.layers]
        return self._model("com.microsoft", "MatMulNBits", attributes | {"accuracy_level": level}, constants)

    def tiled_model(self, accuracy: str, dtype: str) -> bytes:
        layout = self.form.layout(dtype)
        attributes = layout.attributes() | {"N": [self.form.n], "accuracy": accuracy}
        constants = [
            [layout.pack(b, scales.astype(layout.scale_type), zeros)] for b, scales, zeros in self.layers
        ]
        return self._model(DOMAIN, "TiledMatMulNBits", attributes, constants, dtype)

    def _model(
        self, domain: str, op: str, attributes: Any, constants: list[list[Array]], dtype: str = "float32"
    ) -> bytes:
        g = ModelBuilder()
        for i, arrays in enumerate(constants):
            a = g.declare(dtype, [f"m{i}", self.form.k], f"a{i}")
            g.node(op, a, *arrays, outputs=[f"y{i}"], domain=domain, **attributes)
            g.output(f"y{i}", dtype, [f"m{i}", self.form.n])
        return bytes(g.model().SerializeToString())


class Contender(Protocol):
    def run(self, a: Array, layers: Collection[int]) -> tuple[float, Array]:
        """Multiply `a` by each of `layers`. Gives the seconds taken, and the last result."""


def contender(name: str, stack: Stack, threads: int) -> Contender:
    """`name` is a peer, or one of our accuracies, which may be followed by " float16"."""
    if name == OPENVINO:
        return _OpenVino(stack, threads)
    if name in LEVELS:
        return OnnxRuntime(stack, stack.stock_model(LEVELS[name]), threads, "float32")
    accuracy, _, dtype = name.partition(" ")
    return OnnxRuntime(stack, stack.tiled_model(accuracy, dtype or "float32"), threads, dtype or "float32")


def openvino() -> Any:
    """The module, or None if it is not installed."""
    if importlib.util.find_spec("openvino") is None:
        return None
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # a stub then sends nothing
    return import_module("openvino")


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


@contextmanager
def _on_first_core() -> Iterator[None]:
    """Linux may wake a pool's thread on the caller's core, and the run then takes twice as long."""
    if _CORES:
        os.sched_setaffinity(0, _CORES[:1])
    try:
        yield
    finally:
        if _CORES:
            os.sched_setaffinity(0, _CORES)


def unpin() -> None:
    """From now on the system places onnxruntime's threads, as it does for users."""
    _CORES.clear()


class OnnxRuntime:
    def __init__(self, stack: Stack, model: bytes, threads: int, dtype: str) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if 1 < threads <= len(_CORES):
            # The option counts processors from 1, and leaves the calling thread out.
            others = ";".join(str(core + 1) for core in _CORES[1:threads])
            options.add_session_config_entry("session.intra_op_thread_affinities", others)
        self._session = fuser.session(model, options)
        self._count, self._n, self._dtype = len(stack.layers), stack.form.n, dtype

    def run(self, a: Array, layers: Collection[int]) -> tuple[float, Array]:
        # Buffers are bound and touched beforehand, and shared as a model's arena shares them.
        a, result = a.astype(self._dtype, copy=False), np.ones((len(a), self._n), self._dtype)
        idle, working = self._bound(a, result, ()), self._bound(a, result, layers)
        with _on_first_core():
            # Reads no weight. Without it, whoever runs first pays for everyone's cold onnxruntime code.
            self._session.run_with_iobinding(idle)
            return _seconds(lambda: self._session.run_with_iobinding(working)), result

    def _bound(self, a: Array, result: Array, layers: Collection[int]) -> onnxruntime.IOBinding:
        binding = self._session.io_binding()
        for i in range(self._count):
            m = len(a) if i in layers else 0
            binding.bind_input(f"a{i}", "cpu", 0, a.dtype.type, (m, a.shape[1]), a.ctypes.data)
            binding.bind_output(f"y{i}", "cpu", 0, a.dtype.type, (m, self._n), result.ctypes.data)
        return binding


class _OpenVino:
    """Left to its default on quantizing activations; the table of errors shows what it did."""

    SETTLING_SECONDS = 0.002  # its threads spin after a run, and would slow the next contender

    def __init__(self, stack: Stack, threads: int) -> None:
        self._ov, self._count, self._n = openvino(), len(stack.layers), stack.form.n
        core = self._ov.Core()
        config = {
            "INFERENCE_NUM_THREADS": threads,
            "INFERENCE_PRECISION_HINT": "f32",
            "ENABLE_CPU_PINNING": False,
        }
        compiled = core.compile_model(core.read_model(stack.stock_model(0)), "CPU", config)
        self._request = compiled.create_infer_request()
        self._shapes: object = None

    def run(self, a: Array, layers: Collection[int]) -> tuple[float, Array]:
        for i in range(self._count):
            self._request.set_tensor(f"a{i}", self._ov.Tensor(a if i in layers else a[:0]))
        if self._shapes != (shapes := (len(a), sorted(layers))):
            self._request.infer(share_outputs=True)  # new shapes make it choose kernels and allocate
            self._shapes = shapes
        seconds = _seconds(lambda: self._request.infer(share_outputs=True))
        time.sleep(self.SETTLING_SECONDS)
        return seconds, self._request.get_tensor(f"y{max(layers)}").data
