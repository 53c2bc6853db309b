"""com.microsoft MoE and QMoE, and how our node is written as one.

They route by themselves, with a softmax that cannot give just any weights. So each choice of a row becomes a
row of its own, whose logits name one expert. That gets the weight 1, and ours are applied outside.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from fuser.formats import INT8_LEVEL
from fuser.graph.editing import Patch
from fuser.layers.experts import operator as experts
from fuser.layers.experts.matrices import Matrices
from fuser.layers.experts.stock import reading
from fuser.layers.experts.stock.choices import Choices, biases, keeps_scales
from fuser.layers.experts.stock.reading import PLACES, UNGATED
from fuser.operators.layer import Layer, Results
from fuser.operators.operator import MICROSOFT, LayerOperator, like_input
from fuser.storage.tensors import Bytes, Payload, StoredTensor, raw_size
from matchers.layers.experts.mlps import Gating
from matchers.lazy.expr import Array

LEVEL_SINCE = "1.31"
"""The release that gave QMoE its `accuracy_level`. Earlier ones expand the chosen weights on every run."""
FAST_BITS = 4
"""It rounds the activations of other widths at any level, and runs them slower than MatMulNBits does."""


def _activation(mlps: experts.Mlps) -> dict[str, Any] | None:
    """Its attributes, if the CPU kernels have it."""
    gating, limit = mlps.gating, mlps.gating.gate_max
    if mlps.up is None:
        names = [name for name, curve in UNGATED.items() if gating == Gating(curve)]
        return {"activation_type": names[0]} if names else None
    if (gating.curve.name, *gating[1:5]) != ("silu", -math.inf, limit, -limit, limit):
        return None
    return {
        "activation_type": "swiglu",
        "swiglu_fusion": 1,
        "activation_alpha": float(gating.curve.alpha),
        "activation_beta": float(gating.up_offset),
        **({"swiglu_limit": float(limit)} if math.isfinite(limit) else {}),
    }


def _fits(mlps: experts.Mlps) -> bool:
    return _activation(mlps) is not None and mlps.down.n == mlps.gate.k


def _takes_floats(node: ir.Node, dtype: ir.DataType) -> bool:
    mlps = experts.read(node)
    return _fits(mlps) and mlps.gate.coding is None and mlps.down.coding is None


def _takes_codes(node: ir.Node, dtype: ir.DataType) -> bool:
    mlps = experts.read(node).in_whole_bits()
    first, second = mlps.gate.coding, mlps.down.coding
    if (
        not _fits(mlps)
        or first is None
        or second is None
        or first != second._replace(zero_point=first.zero_point)
    ):
        return False
    in_blocks = mlps.gate.k % first.block_size == mlps.down.k % first.block_size == 0
    is_plain = first.codebook is None and "float" not in (first.zero_point, second.zero_point)
    return first.bits == FAST_BITS and in_blocks and is_plain and keeps_scales(mlps, dtype)


def _interleaved(parts: Sequence[Array]) -> Array:
    """The rows of gate and up in turn."""
    return np.stack(parts, axis=1).reshape(len(parts) * len(parts[0]), -1)


def _stored(
    parts: Sequence[Matrices], pick: Callable[[Any], Array], dtype: ir.DataType, width: int
) -> ir.TensorProtocol:
    """[experts, rows, width], which is put together whenever it is read."""
    shape = parts[0].count, sum(part.n for part in parts), width

    def read() -> Bytes:
        stack = np.empty(shape, dtype.numpy())
        for place, *matrices in zip(stack, *(part.each() for part in parts), strict=True):
            place[:] = _interleaved([pick(matrix) for matrix in matrices])
        return stack.reshape(-1).view(np.uint8).data

    return StoredTensor(Payload(raw_size(dtype, shape), read), dtype, shape)


def _inputs(
    patch: Patch, parts: Sequence[Matrices], places: reading.Places, dtype: ir.DataType
) -> Iterator[tuple[int | None, ir.Value]]:
    first, uint8 = parts[0], ir.DataType.UINT8
    if added := biases(parts, dtype):
        yield places.bias, patch.constant("bias", np.stack(added, axis=-1).reshape(first.count, -1))
    if (coding := first.coding) is None:
        yield places.weight, patch.constant("weight", _stored(parts, np.asarray, dtype, first.k))
        return
    blocks = first.k // coding.block_size
    yield places.weight, patch.constant("weight", _stored(parts, lambda x: x.b, uint8, first.k // 2))
    yield places.scales, patch.constant("scales", _stored(parts, lambda x: x.scales, dtype, blocks))
    if coding.zero_point == "packed":
        points = _stored(parts, lambda x: x.zero_points, uint8, -(-blocks // 2))
        yield places.zero_points, patch.constant("zero_points", points)


def _emit(layer: Layer) -> Results:
    patch, dtype, mlps = layer.patch, layer.dtype, experts.read(layer.node).in_whole_bits()
    choices, coding = Choices.of(layer, mlps), mlps.gate.coding
    # Without normalization, MoE may overwrite its input before it has read it.
    name, attrs = "MoE", {"k": 1, "normalize_routing_weights": 1, **(_activation(mlps) or {})}
    if coding is not None:
        name, attrs = "QMoE", attrs | {"expert_weight_bits": coding.bits, "block_size": coding.block_size}
        attrs |= {"accuracy_level": INT8_LEVEL} if coding.accuracy == "int8" else {}
    is_chosen = patch.op("Equal", patch.unsqueeze(choices.ids, [1]), patch.ints(range(mlps.gate.count)))
    inputs: dict[int | None, ir.Value] = {0: choices.rows(), 1: patch.cast(is_chosen, dtype)}
    for parts, places in zip((choices.first, [mlps.down]), PLACES[name], strict=False):
        inputs.update(_inputs(patch, parts, places, dtype))
    node = patch.node(name, [*map(inputs.get, range(reading.ROUTER_WEIGHTS))], attrs, domain=MICROSOFT)
    return [choices.summed(node.outputs[0])]


def _release(node: ir.Node) -> str | None:
    return LEVEL_SINCE if "accuracy_level" in node.attributes else None


def _operator(name: str, takes: Callable[[ir.Node, ir.DataType], bool]) -> LayerOperator:
    held = {x.weight: tuple(filter(None, (x.scales, x.zero_points, x.global_scale))) for x in PLACES[name]}
    return LayerOperator(
        MICROSOFT, name, like_input, reading.expand, _emit, takes, release=_release, weights=held
    )


FLOATS, CODES = _operator("MoE", _takes_floats), _operator("QMoE", _takes_codes)
