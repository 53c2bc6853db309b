"""A decoder with Llama-2's weight shapes and random int4 weights, written one tensor at a time.

Each weight is a chain: unpack -> broadcast scales -> dequantize -> transpose -> MatMul. The input is
hidden states: an embedding table, which a run barely reads, would flatter the figures for memory.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from fuser import io

BLOCK_SIZE = 32
HEAD_SIZE = 64
_CODE_DEVIATION = 4.6
"""Of codes drawn evenly from 0 to 15."""


@dataclass(frozen=True)
class Size:
    layers: int = 32
    hidden: int = 4096
    intermediate: int = 11008
    vocabulary: int = 32000

    @property
    def weights(self) -> int:
        return 7 * self.layers + 1

    @property
    def name(self) -> str:
        return f"llama-{self.layers}x{self.hidden}x{self.intermediate}x{self.vocabulary}"


def write(size: Size, path: Path) -> None:
    model = build(size)
    io.save(model, path, source=io.Source(model), external_data=True)


def build(size: Size) -> ir.Model:
    """No weight exists until it is read."""
    given = ir.val("hidden_states", ir.DataType.FLOAT, ["tokens", size.hidden])
    graph = ir.Graph([given], [], nodes=[], opset_imports={"": 21}, name=size.name)
    builder = _Builder(graph, size)
    x = given
    for layer in range(size.layers):
        x = builder.op("Add", x, builder.attention(f"layers.{layer}", builder.norm(x)))
        x = builder.op("Add", x, builder.mlp(f"layers.{layer}", builder.norm(x)))
    logits = builder.linear("lm_head", builder.norm(x), size.hidden, size.vocabulary)
    logits.name, logits.dtype = "logits", ir.DataType.FLOAT
    logits.shape = ir.Shape(["tokens", size.vocabulary])
    graph.outputs.append(logits)
    return ir.Model(graph, ir_version=10)


class _Builder:
    def __init__(self, graph: ir.Graph, size: Size) -> None:
        self._graph = graph
        self._size = size

    def op(self, op: str, *inputs: ir.Value, **attrs: Any) -> ir.Value:
        node = ir.node(op, inputs, attrs)
        self._graph.append(node)
        return node.outputs[0]

    def norm(self, x: ir.Value) -> ir.Value:
        power = self.op("ReduceMean", self.op("Mul", x, x), self._ints(-1))
        return self.op("Div", x, self.op("Sqrt", self.op("Add", power, self._scalar(1e-5, np.float32))))

    def attention(self, layer: str, x: ir.Value) -> ir.Value:
        """Without positions, mask or cache, which hold no weights."""
        hidden = self._size.hidden

        def heads(name: str, perm: list[int]) -> ir.Value:
            projected = self.linear(f"{layer}.{name}", x, hidden, hidden)
            return self.op(
                "Transpose", self.op("Reshape", projected, self._ints(0, -1, HEAD_SIZE)), perm=perm
            )

        scores = self.op("MatMul", heads("q_proj", [1, 0, 2]), heads("k_proj", [1, 2, 0]))
        odds = self.op("Softmax", self.op("Mul", scores, self._scalar(HEAD_SIZE**-0.5, np.float32)))
        mixed = self.op("Transpose", self.op("MatMul", odds, heads("v_proj", [1, 0, 2])), perm=[1, 0, 2])
        return self.linear(
            f"{layer}.o_proj", self.op("Reshape", mixed, self._ints(0, hidden)), hidden, hidden
        )

    def mlp(self, layer: str, x: ir.Value) -> ir.Value:
        hidden, wide = self._size.hidden, self._size.intermediate
        gate = self.linear(f"{layer}.gate_proj", x, hidden, wide)
        up = self.linear(f"{layer}.up_proj", x, hidden, wide)
        gated = self.op("Mul", self.op("Mul", gate, self.op("Sigmoid", gate)), up)
        return self.linear(f"{layer}.down_proj", gated, wide, hidden)

    def linear(self, name: str, x: ir.Value, k: int, n: int) -> ir.Value:
        blocks = k // BLOCK_SIZE

        def draw_codes(rng: np.random.Generator) -> NDArray[Any]:
            return np.frombuffer(rng.bytes(n * k // 2), np.uint8)

        def draw_scales(rng: np.random.Generator) -> NDArray[Any]:
            # Of either sign, so that the codes' mean cancels, and of a size that keeps unit variance.
            sizes = rng.uniform(0.5, 1.5, n * blocks) / (_CODE_DEVIATION * math.sqrt(k))
            return np.asarray(sizes * rng.choice([-1, 1], n * blocks), np.float32)

        packed = self._random(f"{name}.packed", ir.DataType.UINT8, (n, k // 2, 1), draw_codes)
        scales = self._random(f"{name}.scales", ir.DataType.FLOAT, (n, blocks, 1), draw_scales)
        low = self.op("BitwiseAnd", packed, self._scalar(15, np.uint8))
        high = self.op("BitShift", packed, self._scalar(4, np.uint8), direction="RIGHT")
        codes = self.op("Reshape", self.op("Concat", low, high, axis=2), self._ints(n, k))
        spread = self.op(
            "Reshape", self.op("Expand", scales, self._ints(n, blocks, BLOCK_SIZE)), self._ints(n, k)
        )
        centred = self.op("Sub", self.op("Cast", codes, to=ir.DataType.FLOAT), self._scalar(8, np.float32))
        return self.op("MatMul", x, self.op("Transpose", self.op("Mul", centred, spread), perm=[1, 0]))

    def _random(
        self,
        name: str,
        dtype: ir.DataType,
        shape: Sequence[int],
        draw: Callable[[np.random.Generator], NDArray[Any]],
    ) -> ir.Value:
        def make() -> ir.TensorProtocol:
            return ir.Tensor(draw(np.random.default_rng(list(name.encode()))).reshape(shape))

        return self._stored(name, ir.LazyTensor(make, dtype, ir.Shape(shape)))

    def _ints(self, *values: int) -> ir.Value:
        return self._stored(f"ints{list(values)}", ir.Tensor(np.array(values, np.int64)))

    def _scalar(self, value: float, dtype: type[np.generic]) -> ir.Value:
        return self._stored(f"{dtype.__name__}({value})", ir.Tensor(np.array(value, dtype)))

    def _stored(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        if name not in self._graph.initializers:
            self._graph.register_initializer(ir.Value(name=name, const_value=tensor))
        return self._graph.initializers[name]
