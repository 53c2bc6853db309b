"""Each spec as a MatMulNBits node, and as the chain that it stands for. No value here comes from `fuser`."""

from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto

from fuser.probing.model_builder import ModelBuilder
from onnx_models.specs import BLOCK_SIZE, Arrays, Spec, operands, values


class _Graph(ModelBuilder):
    """It names nodes and constants as the stored models do."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        self.declare(spec.dtype, (*spec.batch, spec.k), "a")

    def new_name(self, stem: str) -> str:
        return f"const{len(self.constants)}"

    def ints(self, *numbers: int) -> str:
        return self.constant(np.array(numbers, np.int64))

    def store(self, arrays: Arrays) -> None:
        for name, array in arrays.items():
            if self.spec.as_inputs:
                self.declare(array.dtype, array.shape, name)
            else:
                self.constant(array, name)

    def op(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op.lower()}{len(self.nodes)}"
        self.node(op, *inputs, outputs=[f"{name}_out"], name=name, **attributes)
        return f"{name}_out"

    def reshape(self, value: str, *shape: int) -> str:
        return self.op("Reshape", value, self.ints(*shape))

    def cut(self, value: str, width: int) -> str:
        return self.op("Slice", value, self.ints(0), self.ints(width), self.ints(1))

    def finished(self) -> onnx.ModelProto:
        """The last node's output is the model's."""
        self.nodes[-1].output[0] = "c"
        self.output("c", self.spec.dtype, (*self.spec.batch, self.spec.n))
        return self.model(name=self.spec.name, producer_name="onnx-fuser")


def fused(spec: Spec, replaced: Arrays | None = None, **changed: int) -> onnx.ModelProto:
    """`replaced` tensors and `changed` attributes make the invalid models."""
    graph = _Graph(spec)
    # MatMulNBits is unsigned. Adding 8 to a signed nibble flips its top bit.
    arrays = operands(spec, shift=8 if spec.signed and not spec.as_inputs else 0) | (replaced or {})
    graph.store(arrays)
    names = list(arrays)
    if spec.signed and spec.as_inputs:
        flip = graph.constant(np.array(0x88, np.uint8))
        names = [name if name == "scales" else graph.op("BitwiseXor", name, flip) for name in names]
    attributes = {"K": spec.k, "N": spec.n, "bits": 4, "block_size": BLOCK_SIZE} | changed
    graph.op("MatMulNBits", "a", *names, domain="com.microsoft", **attributes)
    return graph.finished()


def chain(spec: Spec) -> onnx.ModelProto:
    """unpack_int4 -> DequantizeLinear -> Reshape -> [Slice] -> Transpose -> MatMul"""
    graph, n, blocks = _Graph(spec), spec.n, spec.blocks
    codes, scales, zeros = (_nibble_tensors if spec.unpack == "implicit" else _unpacked)(graph)

    def spread(value: str) -> str:
        value = graph.op(
            "Expand", graph.op("Unsqueeze", value, graph.ints(2)), graph.ints(n, blocks, BLOCK_SIZE)
        )
        return graph.reshape(value, n, blocks * BLOCK_SIZE)

    if spec.broadcast:
        weight = graph.op("DequantizeLinear", codes, spread(scales), spread(zeros), axis=1, block_size=1)
    else:
        weight = graph.op("DequantizeLinear", codes, scales, zeros, axis=2, block_size=BLOCK_SIZE)
    weight = graph.reshape(weight, n, -1)
    if spec.k % BLOCK_SIZE:
        weight = graph.cut(weight, spec.k)
    graph.op("MatMul", "a", graph.op("Transpose", weight, perm=[1, 0]))
    return graph.finished()


def _nibble_tensors(graph: _Graph) -> tuple[str, str, str]:
    data, nibble = values(graph.spec), ml_dtypes.int4 if graph.spec.signed else ml_dtypes.uint4
    assert data.zeros is not None and not graph.spec.broadcast
    zeros = data.zeros[..., None].astype(nibble)
    graph.store({"b": data.codes.astype(nibble), "scales": data.scales[..., None], "zp": zeros})
    return "b", "scales", "zp"


def _unpacked(graph: _Graph) -> tuple[str, str, str]:
    spec, n, blocks = graph.spec, graph.spec.n, graph.spec.blocks
    graph.store(operands(spec))
    grid = (n, blocks) if spec.broadcast else (n, blocks, 1)
    codes = _unpack_int4(graph, "b", (n, -1) if spec.broadcast else (n, blocks, -1))
    if spec.zero_points:
        zeros = _unpack_int4(graph, "zp", (n, -1))
        zeros = graph.reshape(graph.cut(zeros, blocks) if blocks % 2 else zeros, *grid)
    else:
        zeros = graph.constant(np.full(grid, 8, np.uint8))
    return codes, graph.reshape("scales", *grid), zeros


def _unpack_int4(graph: _Graph, packed: str, shape: tuple[int, ...]) -> str:
    def byte(number: int) -> str:
        return graph.constant(np.array(number, np.uint8))

    if graph.spec.unpack == "bitwise":
        low = graph.op("BitwiseAnd", packed, byte(15))
        high = graph.op("BitShift", packed, byte(4), direction="RIGHT")
    else:
        low, high = graph.op("Mod", packed, byte(16)), graph.op("Div", packed, byte(16))
    pairs = [graph.op("Unsqueeze", half, graph.ints(-1)) for half in (low, high)]
    codes = graph.reshape(graph.op("Concat", *pairs, axis=-1), *shape)
    if not graph.spec.signed:
        return codes
    # Sign extension: (x ^ 8) - 8.
    moved = graph.op("Cast", graph.op("BitwiseXor", codes, byte(8)), to=TensorProto.INT8)
    return graph.op("Sub", moved, graph.constant(np.array(8, np.int8)))
