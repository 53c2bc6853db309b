"""Seeded weights, the float64 product they should give, and one-node models that hold them."""

from dataclasses import dataclass

import numpy as np
import onnxruntime
import pytest

import fuser
from fuser.formats import DOMAIN
from fuser.kernels import library, native
from fuser.kernels.tiled import TileLayout
from fuser.kernels.variants import VARIANTS
from fuser.probing.model_builder import ModelBuilder, onnx_type
from fuser.targets.versions import version_key
from tests.running import run

# Relative L2 error in float32. int8's is what a step of 1/127 of a group's largest value costs.
TOLERANCE = {"exact": 1e-5, "int16": 1e-4, "int8": 1.2e-2}
HALF_ROUNDING = 2**-11

NATIVE = [v.name for v in VARIANTS if v.backend == "native" and native.unavailable(v) is None]
needs_native = pytest.mark.skipif(library.missing() is not None, reason=str(library.missing()))
INFERS_LATER_OUTPUTS = version_key(onnxruntime.__version__) >= version_key("1.28")
"""Older releases are only told the shape of a node's first output."""


@dataclass
class Weight:
    n: int
    k: int
    bits: int
    block_size: int
    zero_point: str
    b: np.ndarray
    scales: np.ndarray
    zero_points: np.ndarray | None
    bias: np.ndarray | None
    codebook: tuple | None = None

    @property
    def layout(self):
        return TileLayout(
            self.k, self.bits, self.block_size, self.zero_point, self.scales.dtype.name, self.codebook
        )

    def blob(self):
        return self.layout.pack(self.b, self.scales, self.zero_points)

    def prepare(self, backend=None):
        operands = self.b, self.scales, self.zero_points, self.bias
        return fuser.kernels.prepare(
            *operands,
            k=self.k,
            bits=self.bits,
            block_size=self.block_size,
            codebook=self.codebook,
            backend=backend,
        )

    def dense(self):
        """[n, k] in float64, by way of single bits: it shares no code with the product."""

        def codes(packed):
            bits = np.unpackbits(packed.reshape(self.n, -1), axis=1, bitorder="little")
            whole = bits[:, : bits.shape[1] // self.bits * self.bits]
            return whole.reshape(self.n, -1, self.bits) @ 2.0 ** np.arange(self.bits)

        block = np.arange(self.k) // self.block_size
        if self.codebook is not None:
            return (
                np.array(self.codebook, np.float64)[codes(self.b)[:, : self.k].astype(int)]
                * self.scales[:, block]
            )
        zero = 2.0 ** (self.bits - 1)
        if self.zero_points is not None:
            zero = (codes(self.zero_points) if self.zero_point == "packed" else self.zero_points)[:, block]
        return (codes(self.b)[:, : self.k] - zero) * self.scales[:, block].astype(np.float64)

    def product(self, a):
        return a.astype(np.float64) @ self.dense().T + (0 if self.bias is None else self.bias)


def random_weight(n, k, bits=4, block_size=32, zero_point="none", dtype="float32", bias=False, seed=0):
    """The padding of a partial block is junk, and scales take both signs."""
    rng = np.random.default_rng([seed, n, k])
    blocks = -(-k // block_size)
    b = rng.integers(0, 256, (n, blocks, block_size * bits // 8), np.uint8)
    scales = (rng.uniform(0.5, 1.5, (n, blocks)) * rng.choice([-1, 1], (n, blocks)) / 2**bits).astype(dtype)
    zero_points = {
        "none": None,
        "packed": rng.integers(0, 256, (n, -(-blocks * bits // 8)), np.uint8),
        "float": rng.uniform(0, 2**bits - 1, (n, blocks)).astype(dtype),
    }[zero_point]
    biases = rng.standard_normal(n).astype(dtype) if bias else None
    return Weight(n, k, bits, block_size, zero_point, b, scales, zero_points, biases)


def activations(*shape, dtype="float32", seed=1):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual.astype(np.float64) - expected) / np.linalg.norm(expected)


def tolerance(accuracy, dtype="float32"):
    return TOLERANCE[accuracy] + (HALF_ROUNDING if dtype == "float16" else 0)


def write_layer(g, op_type, inputs, output_types, attributes):
    """A node of ours, whose outputs y0, y1, ... are the model's."""
    outputs = [f"y{i}" for i in range(len(output_types))]
    g.node(op_type, *inputs, outputs=outputs, name="layer", domain=DOMAIN, **attributes)
    for name, dtype in zip(outputs, output_types, strict=True):
        g.output(name, dtype)


def tiled_model(*members, dtype="float32", **changes):
    """A TiledMatMulNBits from a to y0, y1, ... An attribute changed to None is left out."""
    attributes = members[0].layout.attributes() | {"N": [w.n for w in members], "accuracy": "exact"} | changes
    g = ModelBuilder()
    inputs = [g.declare(dtype, None, "a"), g.constant(np.concatenate([w.blob() for w in members]), "w")]
    if members[0].bias is not None:
        inputs.append(g.constant(np.concatenate([w.bias for w in members]).astype(dtype), "bias"))
    write_layer(g, "TiledMatMulNBits", inputs, [dtype] * len(members), attributes)
    return g.model()


def gather_model(weight, index_type="int64", dtype="float32", **changes):
    attributes = weight.layout.attributes() | {"N": [weight.n], "output_type": onnx_type(dtype)} | changes
    g = ModelBuilder()
    inputs = g.constant(weight.blob(), "w"), g.declare(index_type, None, "ids")
    g.output(g.node("TiledGather", *inputs, outputs=["y"], name="table", domain=DOMAIN, **attributes), dtype)
    return g.model()


def stock_product(weight, a, level=0):
    """onnxruntime's own MatMulNBits."""
    g = ModelBuilder()
    inputs = g.declare(a.dtype, None, "a"), weight.b, weight.scales, weight.zero_points, None, weight.bias
    form = {"K": weight.k, "N": weight.n, "bits": weight.bits, "block_size": weight.block_size}
    g.output(g.node("MatMulNBits", *inputs, domain="com.microsoft", accuracy_level=level, **form), a.dtype)
    return run(g.model(), {"a": a}, optimize=True)[0]
