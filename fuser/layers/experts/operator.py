"""ai.fuser Experts(X, ids, weights, gate, up?, down, gate_bias?, up_bias?, down_bias?) -> Y

Y[t] = sum over j of weights[t, j] * down(function(gate(X[t])) * up(X[t])), with the matrices of ids[t, j]
"""

import math
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from fuser.formats import DOMAIN
from fuser.graph.arranging import leading_shape, reshaped
from fuser.graph.editing import Patch
from fuser.layers.activation import operator as activation
from fuser.layers.experts.matrices import Matrices
from fuser.layers.experts.stacks import Stack
from fuser.operators.layer import FLOAT, Layer, Results, Unreadable, setting, without_defaults
from fuser.operators.operator import LayerOperator
from fuser.targets import Profile
from matchers.graph.constants import fixed_array
from matchers.graph.ops import operand
from matchers.interface.ports import Ports
from matchers.layers.experts.mlps import Gating
from matchers.shapes.call import Call
from matchers.shapes.facts import Fact

VERSION = 1
PREFIXES = ("gate_", "down_")
"""Of the attributes that describe low-bit stacks. Those of the gate describe `up` too."""


class Input(IntEnum):
    X = 0
    IDS = 1
    WEIGHTS = 2
    GATE = 3
    UP = 4
    DOWN = 5
    GATE_BIAS = 6
    UP_BIAS = 7
    DOWN_BIAS = 8


_BIAS_OF = {Input.GATE: Input.GATE_BIAS, Input.UP: Input.UP_BIAS, Input.DOWN: Input.DOWN_BIAS}


class Mlps(NamedTuple):
    gate: Matrices
    up: Matrices | None
    down: Matrices
    gating: Gating
    weights_first: bool = False
    """The routing weight multiplies an expert's input, and not its result."""

    def in_whole_bits(self) -> "Mlps":
        up = self.up and self.up.in_whole_bits()
        return self._replace(gate=self.gate.in_whole_bits(), up=up, down=self.down.in_whole_bits())


def emit(
    patch: Patch, x: ir.Value, ids: ir.Value, weights: ir.Value, mlps: Mlps, dtype: ir.DataType
) -> ir.Node:
    gate, up, down, gating, weights_first = mlps
    if down.k != gate.n or any(each and each.count != gate.count for each in (up, down)):
        raise Unreadable("the sizes of its experts' matrices do not fit together")
    if min(gate.count, gate.n, gate.k, down.n) < 1:
        raise Unreadable("its experts' matrices are empty", "unsupported-type")
    (inward, pair), (outward, _) = Stack.holding(*filter(None, (gate, up))), Stack.holding(down)
    inputs: list[ir.Value | None] = [x, ids, weights, *[None] * 6]
    held = [*zip((Input.GATE, Input.UP), (inward, inward), pair, strict=False), (Input.DOWN, outward, down)]
    for place, stack, matrices in held:
        inputs[place] = patch.constant(role := place.name.lower(), stack.tensor(matrices, dtype))
        if matrices.bias is not None:
            inputs[_BIAS_OF[place]] = patch.constant(
                f"{role}_bias", np.array(matrices.bias, np.float32, order="C")
            )
    attrs = {"version": VERSION, "experts": gate.count, "widths": [gate.k, gate.n, down.n]}
    attrs |= inward.attributes(PREFIXES[0]) | outward.attributes(PREFIXES[1])
    attrs |= without_defaults(
        {"alpha": 1.0, "weights_first": 0, **Gating._field_defaults},
        function=gating.curve.name,
        alpha=float(gating.curve.alpha),
        weights_first=int(weights_first),
        **{name: float(getattr(gating, name)) for name in Gating._field_defaults},
    )
    return patch.node(OPERATOR.name, inputs, attrs, domain=DOMAIN)


def _stacks(node: ir.Node) -> dict[Input, Stack]:
    """For each input that is one."""
    if (version := setting(node, "version")) != VERSION:
        raise Unreadable(f"its version {version} is unknown, as this release reads {VERSION}")
    count, widths = setting(node, "experts", 0), setting(node, "widths")
    if node.attributes["widths"].type != ir.AttributeType.INTS or len(widths) != 3 or min(count, *widths) < 1:
        raise Unreadable("it needs a number of experts, and three widths")
    inward, gated = Stack.of(node, PREFIXES[0], count, widths[1], widths[0]), operand(node, Input.UP)
    outward = Stack.of(node, PREFIXES[1], count, widths[2], widths[1])
    return {Input.GATE: inward, **({Input.UP: inward} if gated else {}), Input.DOWN: outward}


def _gating(node: ir.Node) -> Gating:
    return Gating(activation.read(node), *(setting(node, *each) for each in Gating._field_defaults.items()))


def read(node: ir.Node) -> Mlps:
    """The inverse of `emit`."""
    found = {}
    for place, stack in _stacks(node).items():
        value, given = operand(node, place), operand(node, _BIAS_OF[place])
        bias = None if given is None else fixed_array(given)
        if value is None or (given is not None and (bias is None or bias.shape != (stack.count, stack.n))):
            raise Unreadable(f"it lacks its {place.name.lower()}, or a constant bias that fits")
        found[place] = stack.matrices(value).with_bias(bias)
    weights_first = bool(setting(node, "weights_first", 0))
    return Mlps(found[Input.GATE], found.get(Input.UP), found[Input.DOWN], _gating(node), weights_first)


def infer(call: Call) -> list[Fact]:
    x = call.input(Input.X)
    return [Fact(x.dtype, (*x.dims[:-1], call.attrs["widths"][-1]) if x.dims else None)]


def _clipped(patch: Patch, x: ir.Value, low: float, high: float, dtype: ir.DataType) -> ir.Value:
    for op, limit in (("Max", low), ("Min", high)):
        x = patch.op(op, x, patch.scalar(limit, dtype)) if math.isfinite(limit) else x
    return x


def gated(layer: Layer, gate: ir.Value, up: ir.Value | None, profile: Profile | None = None) -> ir.Value:
    """What lies between the products, in standard operators or in those of a stock runtime."""
    patch, dtype, gating = layer.patch, layer.dtype, _gating(layer.node)
    gate = patch.retype(_clipped(patch, gate, gating.gate_min, gating.gate_max, dtype), dtype, FLOAT)
    spell = activation.spell if profile is None else partial(activation.spell_for, profile)
    inner = layer.narrow(spell(patch, gating.curve, gate))
    if up is None:
        return inner
    up = _clipped(patch, up, gating.up_min, gating.up_max, dtype)
    up = patch.op("Add", up, patch.scalar(gating.up_offset, dtype)) if gating.up_offset else up
    return patch.op("Mul", inner, up)


def expand(layer: Layer) -> Results:
    """Every expert takes every row, and each row then picks its results.

    Picking matrices instead would copy one for each row.
    """
    patch, dtype, stacks = layer.patch, layer.dtype, _stacks(layer.node)
    count, width = stacks[Input.DOWN].count, stacks[Input.DOWN].n
    x, ids = layer.input(Input.X), layer.input(Input.IDS)
    rows = patch.reshape(x, [1, -1, stacks[Input.GATE].k])

    def by_row(value: ir.Value) -> ir.Value:
        """[rows, chosen, 1]"""
        return patch.unsqueeze(patch.op("Flatten", value, axis=-1), [2])

    def linear(x: ir.Value, place: Input) -> ir.Value:
        return stacks[place].multiply(patch, x, layer.input(place), dtype)

    def biased(y: ir.Value, place: Input) -> ir.Value:
        if (bias := layer.typed(_BIAS_OF[place], dtype)) is None:
            return y
        return patch.op("Add", y, patch.reshape(bias, [count, 1, stacks[place].n]))

    def mlps(x: ir.Value) -> ir.Value:
        gate = biased(linear(x, Input.GATE), Input.GATE)
        up = biased(linear(x, Input.UP), Input.UP) if Input.UP in stacks else None
        return biased(linear(gated(layer, gate, up), Input.DOWN), Input.DOWN)

    picks, weights = by_row(ids), by_row(layer.typed(Input.WEIGHTS, dtype) or layer.input(Input.WEIGHTS))
    weights_first = layer.setting("weights_first", 0)
    if weights_first:
        # Each choice of a row has an input of its own, and so counts as a row.
        rows = patch.op("Mul", patch.op("Transpose", rows, perm=[1, 0, 2]), weights)
        rows, picks = patch.reshape(rows, [1, -1, stacks[Input.GATE].k]), patch.reshape(picks, [-1, 1, 1])
    results = patch.op("Transpose", mlps(rows), perm=[1, 0, 2])
    chosen = patch.op("GatherElements", results, patch.op("Expand", picks, patch.ints([width])), axis=1)
    chosen = _with_width(patch, chosen, weights, width) if weights_first else patch.op("Mul", chosen, weights)
    return [_with_width(patch, patch.with_axes("ReduceSum", chosen, [1], keepdims=0), x, width)]


def _with_width(patch: Patch, value: ir.Value, like: ir.Value, width: int) -> ir.Value:
    """In the shape of `like`, but for the last axis."""
    return reshaped(patch, value, [leading_shape(patch, patch.op("Shape", like), 1, [width])])


OPERATOR = LayerOperator(
    DOMAIN,
    "Experts",
    infer,
    expand,
    ports=Ports(indices={Input.IDS: lambda node, _: node.attributes.get_int("experts")}),
    weights=dict.fromkeys(_BIAS_OF, ()),
)
