"""onnxruntime's MoE and QMoE as a router, and our operator after it.

Where the operators' description and their CPU kernels part, the kernels count. A form that those kernels
lack is read by the description.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from fuser.formats import BITS, INT8_LEVEL, is_block_size, pack_bits, unpack_bits
from fuser.graph.editing import Patch
from fuser.layers.experts import operator as experts
from fuser.layers.experts.matrices import Coding, Matrices
from fuser.operators.layer import Layer, Results, Unreadable
from fuser.operators.lowbit.packed import Arrays
from fuser.operators.operator import MICROSOFT
from fuser.targets.versions import is_newer
from matchers.graph.constants import constant_tensor, fixed_array, origin
from matchers.graph.ops import op_of, operand, operands
from matchers.layers.activation.curves import Curve
from matchers.layers.experts.mlps import Gating
from matchers.lazy.expr import Array


class Places(NamedTuple):
    """The inputs that hold one stack."""

    weight: int
    bias: int
    scales: int | None = None
    zero_points: int | None = None
    global_scale: int | None = None


PLACES = {
    "MoE": (Places(2, 3), Places(4, 5), Places(6, 7)),
    "QMoE": (Places(2, 4, 3, 11, 15), Places(5, 7, 6, 12, 16), Places(8, 10, 9, 13)),
}
"""Of the first product, of `down`, and of an `up` that is not a part of the first."""
LOGITS, ROUTER_WEIGHTS = 1, 14
UNGATED = {"relu": Curve("relu"), "gelu": Curve("gelu_tanh"), "silu": Curve("silu")}
_CURVES = {**UNGATED, "relu2": Curve("relu2"), "geglu": Curve("gelu_tanh"), "swiglu": Curve("silu")}
_INTERLEAVED, _HALVES = 1, 2
# No logarithm of a positive float32 comes near enough to this for a softmax to give it any weight.
_NO_CHANCE = -1000
_KEEPS_INPUT_SINCE = "1.32"
_EMPTY_TOPK_SINCE = "1.31"
_ATTRIBUTES = """k normalize_routing_weights use_sparse_mixer activation_type activation_alpha activation_beta
    swiglu_fusion swiglu_limit block_size expert_weight_bits fc1_expert_weight_bits fc2_expert_weight_bits
    fc3_expert_weight_bits quant_type weights_prepacked accuracy_level"""
_FP4_BLOCKS = {"fp4": 32, "nvfp4": 16}
_FP4_LEVELS = tuple(sign * level for sign in (1, -1) for level in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))
# A column with one scale gets blocks that all repeat it.
_SHORTEST_BLOCK, _LONGEST_BLOCK = 16, 128


def expand(layer: Layer) -> Results:
    return emit(layer, stacks(layer)).outputs


def stacks(layer: Layer) -> dict[int, Matrices]:
    """By the places of their weights. No weight is read yet."""
    layer.only(inputs=17, outputs=1, attributes=_ATTRIBUTES, swiglu_limit_after_activation=0)
    if layer.setting("use_sparse_mixer", 0):
        raise Unreadable("it asks for the sparse mixer, which onnxruntime ignores on a CPU but not on a GPU")
    first, down, up = PLACES[layer.node.op_type]
    dims, hidden = _tensor(layer, down.weight).shape.numpy(), layer.size(0)
    # Early releases named the last two axes the other way round, for the same bytes.
    each = math.prod(dims[1:]) * (8 if down.scales else 1) // (_bits(layer, down) if down.scales else 1)
    if len(dims) != 3 or min(dims[0], hidden) < 1 or each < hidden or not 1 <= _chosen(layer) <= dims[0]:
        raise Unreadable("its weights do not fit its input, or its number of experts")
    count, inner = dims[0], each // hidden
    sizes = {first: (inner * (2 if _fusion(layer) else 1), hidden), down: (hidden, inner)}
    if layer.optional(up.weight):
        sizes[up] = inner, hidden
    return {places.weight: _matrices(layer, places, count, *size) for places, size in sizes.items()}


def emit(layer: Layer, held: Mapping[int, Matrices], release: str | None = None) -> ir.Node:
    """Writes the router, and our node with these stacks. Without a release, they run on any."""
    mlps = mlps_of(layer, held)
    return experts.emit(
        layer.patch, layer.input(0), *route(layer, mlps.down.count, release), mlps, layer.dtype
    )


def held_by(layer: Layer) -> dict[int, Matrices]:
    """The stacks of a MoE, a QMoE or a node of ours, by their places."""
    if layer.node.domain == MICROSOFT:
        return stacks(layer)
    places = (experts.Input.GATE, experts.Input.UP, experts.Input.DOWN)
    return {place: each for place, each in zip(places, experts.read(layer.node)[:3], strict=True) if each}


def mlps_of(layer: Layer, held: Mapping[int, Matrices]) -> experts.Mlps:
    """What such a node computes with these stacks in the places of its own."""
    if layer.node.domain != MICROSOFT:
        gate, up, down = held[experts.Input.GATE], held.get(experts.Input.UP), held[experts.Input.DOWN]
        return experts.read(layer.node)._replace(gate=gate, up=up, down=down)
    first, down, *others = held.values()
    gate, up, half = first, next(iter(others), None), first.n // 2
    if _fusion(layer) == _INTERLEAVED:
        gate, up = first.columns(slice(0, None, 2)), first.columns(slice(1, None, 2))
    elif _fusion(layer) == _HALVES:
        gate, up = first.columns(slice(half)), first.columns(slice(half, None))
    return experts.Mlps(gate, up, down, _gating(layer))


def has_usual_kernel(layer: Layer) -> bool:
    """Whether it runs in the CPU kernel for floats or for plain integers, whose routing is its own."""
    first, _, up = PLACES[layer.node.op_type]
    name = _activation(layer)
    runs = name in UNGATED or (name, _fusion(layer)) == ("swiglu", _INTERLEAVED)
    is_plain = layer.setting("quant_type", "int") == "int" and not _has_three_bits(layer)
    return runs and not layer.optional(up.weight) and (first.scales is None or is_plain)


def always_rounds(node: ir.Node) -> bool:
    """Whether it is a QMoE whose CPU kernel takes no float activations, at any `accuracy_level`."""
    if (node.domain, node.op_type) != (MICROSOFT, "QMoE"):
        return False
    given = {name: attr.value for name, attr in node.attributes.items()}
    widths = {value for name, value in given.items() if name.endswith("expert_weight_bits")}
    return given.get("weights_prepacked") == 1 or bool(given.get("block_size") and widths - {4})


def may_clear_its_input(node: ir.Node, release: str) -> bool:
    """Whether it is a MoE that goes wrong where the runtime gives its input and output one buffer."""
    is_float = (node.domain, node.op_type) == (MICROSOFT, "MoE")
    return (
        is_float
        and not node.attributes.get_int("normalize_routing_weights")
        and is_newer(_KEEPS_INPUT_SINCE, release)
    )


def ignores_its_setting(layer: Layer) -> bool:
    """The usual QMoE takes the softmax of the chosen logits alone, even where it is asked not to."""
    routes = layer.node.op_type == "QMoE" and has_usual_kernel(layer) and not layer.optional(ROUTER_WEIGHTS)
    return routes and not layer.setting("normalize_routing_weights", 0)


def _has_three_bits(layer: Layer) -> bool:
    return any(_bits(layer, places) == 3 for places in PLACES["QMoE"])


def _chosen(layer: Layer) -> int:
    return int(layer.setting("k", 1))


def _activation(layer: Layer) -> str:
    if (name := layer.setting("activation_type", "relu")) not in _CURVES:
        raise Unreadable(f"its activation {name!r} has no fused form", "other-function")
    return str(name)


def _fusion(layer: Layer) -> int:
    """How the first stack holds `up` too. 0 if it does not."""
    if not _activation(layer).endswith("glu"):
        return 0
    fusion, is_apart = layer.setting("swiglu_fusion", 0), layer.optional(PLACES[layer.node.op_type][2].weight)
    if fusion not in ((0,) if is_apart else (_INTERLEAVED, _HALVES)):
        raise Unreadable(f"its attribute swiglu_fusion={fusion} does not fit its inputs")
    return int(fusion)


def _gating(layer: Layer) -> Gating:
    if (name := _activation(layer)) != "swiglu":
        return Gating(_CURVES[name])
    curve = Curve("silu", layer.setting("activation_alpha", 1.0))
    limit = layer.setting("swiglu_limit", math.inf)
    return Gating(curve, -math.inf, limit, -limit, limit, layer.setting("activation_beta", 0.0))


def route(layer: Layer, count: int, release: str | None) -> tuple[ir.Value, ir.Value]:
    """The ids and the weights. Our own node is given them."""
    if layer.node.domain != MICROSOFT:
        return layer.input(experts.Input.IDS), layer.input(experts.Input.WEIGHTS)
    patch, is_usual, given = layer.patch, has_usual_kernel(layer), layer.typed(ROUTER_WEIGHTS)
    normalizes = layer.setting("normalize_routing_weights", 0) or ignores_its_setting(layer)
    if given is None and (chosen := _chosen_before(layer)) is not None:
        return chosen[0], patch.op("Softmax", chosen[1], axis=1)
    scores = layer.wide(LOGITS)
    if not normalizes and given is None:
        scores = patch.op("Softmax", scores, axis=1)
    if is_usual:  # Of equal experts it takes the last, and TopK the first.
        scores = patch.op("Gather", scores, patch.ints(range(count - 1, -1, -1)), axis=1)
    weights, ids = _largest(patch, scores, _chosen(layer), release)
    if is_usual:
        ids = patch.op("Sub", patch.scalar(count - 1, ir.DataType.INT64), ids)
    if given is None:
        return ids, patch.op("Softmax", weights, axis=1) if normalizes else weights
    weights = patch.op("GatherElements", given, ids, axis=1)
    if not is_usual:
        raise Unreadable("it has router_weights in a form for which their normalization is not described")
    if normalizes:
        total, zero = patch.with_axes("ReduceSum", weights, [1]), patch.scalar(0)
        weights = patch.op("Where", patch.op("Equal", total, zero), zero, patch.op("Div", weights, total))
    return ids, patch.op("Max", weights, patch.scalar(0))  # It skips an expert whose weight is not positive.


def _largest(patch: Patch, scores: ir.Value, chosen: int, release: str | None) -> Sequence[ir.Value]:
    """Older releases crash on a TopK of no rows, so there it gets one more."""
    is_padded = release is None or is_newer(_EMPTY_TOPK_SINCE, release)
    scores = patch.op("Pad", scores, patch.ints([0, 0, 1, 0])) if is_padded else scores
    found = patch.node("TopK", [scores, patch.ints([chosen])], {}, outputs=2).outputs
    return [patch.slice(each, 0, 0, -1) for each in found] if is_padded else found


def _chosen_before(layer: Layer) -> Sequence[ir.Value] | None:
    """The ids and the logits of a router that has chosen already, and gives every other expert no chance.

    ScatterElements(ConstantOfShape(very low), a TopK's ids, Log(Clip(weights, over 0)))
    """
    scatter = layer.input(LOGITS).producer()
    if scatter is None or op_of(scatter) != "ScatterElements" or len(operands(scatter)) != 3:
        return None
    _, ids, logits = operands(scatter)
    fill, top, log = (value.producer() for value in operands(scatter))
    if not (fill and top and log) or list(map(op_of, (fill, top, log))) != ["ConstantOfShape", "TopK", "Log"]:
        return None
    low, clip = fill.attributes.get_tensor("value"), operands(log)[0].producer()
    least = None if clip is None or op_of(clip) != "Clip" or operand(clip, 2) else operand(clip, 1)
    if low is None or least is None or (floor := fixed_array(least)) is None:
        return None
    axes = {scatter.attributes.get_int("axis", 0), top.attributes.get_int("axis", -1)}
    is_plain = axes <= {1, -1} and scatter.attributes.get_string("reduction", "none") == "none"
    rows = (layer.fact(LOGITS).dims or [None])[0]
    is_whole = rows is not None and layer.shapes.fact(ids).dims == (rows, _chosen(layer))
    is_apart = bool((floor > 0).all() and (low.numpy() < _NO_CHANCE).all())
    return (ids, logits) if is_plain and is_whole and is_apart else None


def _tensor(layer: Layer, place: int, size: int | None = None) -> ir.TensorProtocol:
    value = layer.input(place)
    if (tensor := constant_tensor(value if size is None else origin(value))) is None:
        raise Unreadable(f"its input '{value.name}' is not constant")
    if size not in (None, tensor.size):
        raise Unreadable(f"its input '{value.name}' has {tensor.size} elements, and not {size}")
    return tensor


def _optional(layer: Layer, place: int | None, size: int) -> ir.TensorProtocol | None:
    return None if place is None or layer.optional(place) is None else _tensor(layer, place, size)


def _bits(layer: Layer, places: Places) -> int:
    own = f"fc{PLACES['QMoE'].index(places) + 1}_expert_weight_bits"
    if (bits := layer.setting(own, layer.setting("expert_weight_bits", 4))) not in (*BITS, 3):
        raise Unreadable(f"its codes have {bits} bits")
    return int(bits)


def _matrices(layer: Layer, places: Places, count: int, n: int, k: int) -> Matrices:
    stored = _optional(layer, places.bias, count * n)
    bias = None if stored is None else stored.numpy()
    if places.scales is None:
        return Matrices.of_floats(_tensor(layer, places.weight, count * n * k).numpy, count, n, k, bias)
    _require_rows(layer)
    bits, rows, kind = _bits(layer, places), count * n, layer.setting("quant_type", "int")
    group = _FP4_BLOCKS.get(kind) or layer.setting("block_size", 0)
    codes = _tensor(layer, places.weight, rows * k * bits // 8)
    if (
        codes.dtype != ir.DataType.UINT8
        or k * bits % 8
        or (group and (k % group or not is_block_size(group)))
    ):
        raise Unreadable("its codes are not bytes that fill whole rows and blocks")
    groups = k // group if group else 1
    scales, factors = (
        _tensor(layer, places.scales, rows * groups),
        _optional(layer, places.global_scale, count),
    )
    # With one scale for a column, the zero points are packed along the columns.
    lines, length = (rows, groups) if group else (count, n)
    zeros = _optional(layer, places.zero_points, lines * -(-length * bits // 8))
    if (kind == "int" and factors is not None) or (zeros is not None and (kind != "int" or bits == 3)):
        raise Unreadable("its zero points or global scales do not go with its type of codes")
    block = group or min(max(k & -k, _SHORTEST_BLOCK), _LONGEST_BLOCK)
    blocks, wide = -(-k // block), 4 if bits == 3 else bits

    def per_block(values: Array) -> Array:
        return values.reshape(rows, groups).repeat(blocks // groups, axis=1)

    def load() -> Arrays:
        b = codes.numpy().reshape(rows, -1)
        b = pack_bits(unpack_bits(b, bits) + np.uint8(4), wide) if bits == 3 else b
        if k % block:
            b = np.pad(b, [(0, 0), (0, -k % block * wide // 8)])
        steps = scales.numpy().astype(np.float32).reshape(count, -1)
        steps = steps if factors is None else steps * factors.numpy().reshape(count, 1)
        points = None
        if zeros is not None:
            points = pack_bits(
                per_block(unpack_bits(zeros.numpy().reshape(lines, -1), bits)[:, :length]), bits
            )
        return Arrays(b.reshape(rows, blocks, -1), per_block(steps), points)

    # Blocks of 8 bits have no kernel for float activations.
    is_rounded = group and (bits == 8 or layer.setting("accuracy_level", 0) == INT8_LEVEL)
    zero_point, accuracy = "none" if zeros is None else "packed", "int8" if is_rounded else "exact"
    coding = Coding(wide, block, zero_point, accuracy, _FP4_LEVELS if kind in _FP4_BLOCKS else None)
    return Matrices.of_codes(load, count, n, k, coding, bias)


def _require_rows(layer: Layer) -> None:
    """The codes must lie row by row. For each type of code, another value of the attribute says so."""
    kind, layout = layer.setting("quant_type", "int"), layer.setting("weights_prepacked", -1)
    if kind != "int" and kind not in _FP4_BLOCKS:
        raise Unreadable(f"its codes are of the type {kind}", "unsupported-type")
    # By default that is left to the provider, and only the CPU's takes plain rows.
    if not (layout == (kind != "int") or (layout == -1 and has_usual_kernel(layer))):
        raise Unreadable("its weights are prepacked in a layout of the CUDA provider")
