"""LinearAttention, of ONNX and of onnxruntime, and onnxruntime's GatedDeltaNet and LinearAttentionGate.

Only onnxruntime's LinearAttention is written. Its GatedDeltaNet takes several times as long on a CPU.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from math import lcm

import numpy as np
import onnx_ir as ir

from fuser.graph.arranging import reshaped
from fuser.layers.recurrence.operator import emit
from fuser.layers.recurrence.parts import RecurrenceLayer, repeated
from fuser.layers.recurrence.signature import In, Settings
from fuser.operators.layer import FLOAT, Layer, Results, Unreadable
from fuser.operators.operator import MICROSOFT, LayerOperator, like_input
from matchers.graph.ops import operand
from matchers.interface.ports import Ports
from matchers.lazy.expr import Array
from matchers.shapes import sizes
from matchers.shapes.call import Call
from matchers.shapes.facts import Fact

# By whether the state decays, and whether it is read back.
_RULES = {
    (False, False): "linear",
    (True, False): "gated",
    (False, True): "delta",
    (True, True): "gated_delta",
}
_KIMI_GATES = "sigmoid", "kda"

_Inputs = dict[In, ir.Value | None]


def _rule(layer: Layer) -> tuple[bool, bool]:
    name = layer.setting("update_rule", "gated_delta")
    if name not in _RULES.values():
        raise Unreadable(f"its update rule {name!r} is unknown")
    return next(terms for terms, own in _RULES.items() if own == name)


def _settings(layer: Layer, heads: int, key_heads: int, key_size: int, value_size: int) -> Settings:
    if min(heads, key_heads, key_size, value_size) < 1 or heads % key_heads:
        raise Unreadable("several heads of queries read one state")
    scale = layer.setting("scale", 0.0) or key_size**-0.5
    return Settings(heads, key_heads, key_size, value_size, scale, delta=_rule(layer)[1])


def _from_linear_attention(layer: Layer) -> Results:
    """(query, key, value, past, decay, beta)"""
    attributes = "q_num_heads kv_num_heads update_rule scale chunk_size"
    layer.only(inputs=6, outputs=2, attributes=attributes, state_window=0)
    patch, (decays, delta) = layer.patch, _rule(layer)
    heads, query_heads = layer.setting("kv_num_heads"), layer.setting("q_num_heads")
    if min(heads, query_heads) < 1 or not (key_size := layer.size(0) // query_heads):
        raise Unreadable("its queries do not fill its heads")
    own_heads = {In.QUERY: query_heads, In.KEY: layer.size(1) // key_size}
    settings = _settings(layer, heads, lcm(*own_heads.values()), key_size, layer.size(2) // heads)
    inputs: _Inputs = {index: layer.optional(index) for index in (In.QUERY, In.KEY, In.VALUE, In.PAST)}
    for index, count in own_heads.items():
        if count != settings.key_heads:
            x = patch.reshape(layer.input(index), [0, 0, count, key_size])
            x = repeated(patch, x, count, settings.key_heads)
            inputs[index] = patch.reshape(x, [0, 0, settings.width(index)])
    if decays:
        inputs[In.DECAY] = layer.input(4)
        settings = replace(settings, channel_decay=layer.size(4) != heads)
    if delta:
        is_shared = layer.size(5) != heads
        inputs[In.BETA] = (
            patch.op("Expand", layer.input(5), patch.ints([heads])) if is_shared else layer.input(5)
        )
    settings = _take_gates(inputs, settings)
    return emit(patch, inputs, settings).outputs


def _take_gates(inputs: _Inputs, settings: Settings) -> Settings:
    """Reads past a LinearAttentionGate."""

    def gate_before(index: In, output: int) -> ir.Node | None:
        if (value := inputs.get(index)) is None or (node := value.producer()) is None:
            return None
        is_gate = GATE.describes(node) and not node.attributes and len(node.inputs) <= 4
        return node if is_gate and value.index() == output else None

    if gate := gate_before(In.DECAY, 0):
        inputs.update(zip((In.DECAY, In.DECAY_BIAS, In.DECAY_SCALE), gate.inputs, strict=False))
        settings = replace(settings, softplus=1)
    if gate := gate_before(In.BETA, 1):
        inputs[In.BETA] = operand(gate, 3)
        settings = replace(settings, beta_sigmoid=1)
    return settings


def _from_gate(layer: Layer) -> Results:
    """(a, bias, scale, b) -> decay, beta"""
    layer.only(inputs=4, outputs=2, attributes="")
    patch = layer.patch
    step = patch.op("Softplus", patch.op("Add", layer.wide(0), layer.input(1)))
    beta = layer.optional(3) and patch.op("Sigmoid", layer.input(3))
    return [layer.narrow(patch.op("Mul", step, layer.input(2))), beta]


def _from_gated_delta_net(layer: Layer) -> Results:
    """(query, key, value, cu_seqlens, decay, beta, past, a_log, dt_bias)"""
    attributes = "update_rule scale chunk_size qk_l2_norm gate_activation beta_activation gate_lower_bound"
    layer.only(inputs=9, outputs=2, attributes=attributes, state_update_capacity=0)
    if layer.optional(3) is not None:
        raise Unreadable("its sequences are packed end to end")
    patch, is_packed, (decays, delta) = layer.patch, layer.optional(1) is None, _rule(layer)
    if is_packed:
        heads, value_size, key_size = (layer.size(6, axis) for axis in (1, 2, 3))
        key_heads = (layer.size(0) - heads * value_size) // max(2 * key_size, 1)
    else:
        (key_heads, key_size), (heads, value_size) = ((layer.size(x, -2), layer.size(x)) for x in (0, 2))
    unit = layer.setting("qk_l2_norm", 0) != 0
    # Its schema names neither.
    epsilon = 1e-6 if layer.setting("gate_activation", "none") in _KIMI_GATES else 1e-12
    settings = replace(
        _settings(layer, heads, key_heads, key_size, value_size),
        values_first=1,
        unit_query=unit,
        unit_key=unit,
        unit_epsilon=unit * epsilon,
        key_start=is_packed * key_heads * key_size,
        value_start=is_packed * 2 * key_heads * key_size,
    )
    # Without an axis for the batch, the state tells how many sequences the tokens are.
    token_axes = len(layer.dims(0)) - (1 if is_packed else 2)
    lead: list[int | ir.Value] = [0, 0]
    if token_axes == 1:
        batch = patch.size(layer.input(6), 0)
        lead = [batch, patch.op("Div", patch.size(layer.input(0), 0), batch)]

    def rows(index: int) -> ir.Value:
        x, rest = (
            layer.input(index),
            [layer.size(index, axis) for axis in range(token_axes, len(layer.dims(index)))],
        )
        return x if (token_axes, len(rest)) == (2, 1) else reshaped(patch, x, [*lead, int(np.prod(rest))])

    operands = [rows(0)] * 3 if is_packed else map(rows, range(3))
    inputs: _Inputs = dict(zip((In.QUERY, In.KEY, In.VALUE), operands, strict=True))
    inputs[In.PAST] = layer.optional(6)
    if decays:
        settings = replace(settings, channel_decay=len(layer.dims(4)) - token_axes == 2)
        gates, settings = _decay_of(layer, rows(4), settings)
        inputs |= gates
    if delta:
        if (function := layer.setting("beta_activation", "none")) not in ("none", "sigmoid"):
            raise Unreadable(f"its beta_activation {function!r} is unknown")
        inputs[In.BETA], settings = rows(5), replace(settings, beta_sigmoid=function == "sigmoid")
    if inputs[In.PAST] is None and layer.dtype != FLOAT:  # Its state is float32 whatever the tokens are.
        shape = patch.op("Concat", patch.size(layer.input(0), 0), patch.ints(settings.state), axis=0)
        inputs[In.PAST] = patch.op("Expand", patch.scalar(0), shape)
    y, present = emit(patch, inputs, settings).outputs
    return [patch.reshape(y, [*([0, 0] if token_axes == 2 else [-1]), heads, value_size]), present]


def _decay_of(layer: Layer, decay: ir.Value, settings: Settings) -> tuple[_Inputs, Settings]:
    patch, function = layer.patch, layer.setting("gate_activation", "none")
    if function == "none":
        return {In.DECAY: decay}, settings

    def spread(row: ir.Value) -> ir.Value:
        """A number for each head, or for each column, as one for each column."""
        by_heads = patch.reshape(row, [settings.heads, -1])
        return patch.reshape(patch.op("Expand", by_heads, patch.ints(settings.by_heads(In.DECAY))), [-1])

    bias, rate = spread(layer.input(8)), patch.op("Exp", layer.input(7))
    if function in ("softplus", "qwen"):
        gates: _Inputs = {In.DECAY: decay, In.DECAY_BIAS: bias, In.DECAY_SCALE: patch.op("Neg", rate)}
        return gates, replace(settings, softplus=1)
    if function not in _KIMI_GATES:
        raise Unreadable(f"its gate_activation {function!r} is unknown")
    biased = patch.op("Add", patch.retype(decay, layer.fact(4).dtype, FLOAT), bias)
    bound = patch.scalar(layer.setting("gate_lower_bound", -5.0))
    return {
        In.DECAY: patch.op("Mul", patch.op("Sigmoid", patch.op("Mul", biased, spread(rate))), bound)
    }, settings


class _OnStock(RecurrenceLayer):
    def normalized(self, y: ir.Value) -> ir.Value:
        ones = self.patch.constant("gain", np.ones(self.settings.norm_size, np.float32))
        return self.patch.op("SimplifiedLayerNormalization", y, ones, axis=-1, epsilon=self.settings.epsilon)


def _as_linear_attention(node: Layer) -> Results:
    layer = _OnStock.of(node)
    patch, settings, decay, rate = layer.patch, layer.settings, layer.log_decay(), layer.rate()

    def flat(x: ir.Value, width: int) -> ir.Value:
        return patch.reshape(x, [0, 0, width])

    value = layer.masked(layer.value)
    inputs = [
        flat(layer.unit(In.QUERY), settings.width(In.QUERY)),
        flat(layer.masked(layer.unit(In.KEY)), settings.width(In.KEY)),
        flat(value if settings.delta else layer.times(value, rate), settings.width(In.VALUE)),
        layer.turned(layer.past()),
        decay and flat(decay, _decays(layer)),
        flat(rate or layer.ones(), settings.heads) if settings.delta else None,
    ]
    attributes = {
        "q_num_heads": settings.key_heads,
        "kv_num_heads": settings.heads,
        "update_rule": _RULES[decay is not None, bool(settings.delta)],
        "scale": settings.scale,
    }
    y, state = patch.node(LINEAR_ATTENTION.name, inputs, attributes, domain=MICROSOFT, outputs=2).outputs
    return [layer.result(y), layer.present(layer.turned(state))]


def _decays(layer: RecurrenceLayer) -> int:
    """How many a token has, once they are scaled."""
    own = layer.settings.width(In.DECAY) if layer.optional(In.DECAY) else 0
    return max(own, layer.size(In.DECAY_SCALE) if layer.optional(In.DECAY_SCALE) else 0)


def _infer_linear_attention(call: Call) -> list[Fact]:
    (batch, tokens, width), heads, states = call.dims(), call.attrs["q_num_heads"], call.attrs["kv_num_heads"]
    key_size, value_size = sizes.quotient(width, heads), sizes.quotient(call.dims(2)[2], states)
    result = batch, tokens, sizes.multiply(max(heads, states), value_size)
    window, past = call.attrs.get("state_window", 0), call.input(3)
    dims = (*[window] * bool(window), batch, states, key_size, value_size)
    if past.dims is not None:
        dims = tuple(call.same(*pair) for pair in zip(dims, past.dims, strict=True))
    return [Fact(call.input(0).dtype, result), Fact(past.dtype or call.input(0).dtype, dims)]


def _infer_gated_delta_net(call: Call) -> list[Fact]:
    """Without values, the first input holds them too, and only the state tells the heads."""
    state = Fact(FLOAT, call.input(6).dims)
    result = call.dims(2) if call.has(2) else (*call.dims()[:-1], *call.dims(6)[1:3])
    if not call.has(6):
        state = state._replace(dims=(None, *result[-2:], call.dims()[-1]))
    return [Fact(call.input(0).dtype, result), state]


def _settling(node: ir.Node, inputs: Mapping[int, Array]) -> dict[int, Array]:
    """Short keys and a decay below 1, as the state would otherwise grow, and each rounding with it."""
    key = 1 if 1 in inputs else 0
    decay = {4: -abs(inputs[4])} if 4 in inputs else {}
    return {key: inputs[key] / 16, **decay}


_linear_attention = partial(
    LayerOperator,
    name="LinearAttention",
    infer=_infer_linear_attention,
    expand=_from_linear_attention,
    input_axes=("bs.", "bs.", "bs.", "b...", "bs.", "bs."),
    adjust=_settling,
    ports=Ports(recurrences={3: 1}),
)
# It reads a scale of 0 as its default.
LINEAR_ATTENTION = _linear_attention(
    MICROSOFT, emit=_as_linear_attention, takes=lambda node, dtype: Settings.of(node).scale != 0
)
GATED_DELTA_NET = LayerOperator(
    MICROSOFT,
    "GatedDeltaNet",
    _infer_gated_delta_net,
    _from_gated_delta_net,
    input_axes=(*["b.|b..|b..."] * 7, ".", ".|.."),
    adjust=_settling,
    ports=Ports(recurrences={6: 1}),
)
STOCK = (LINEAR_ATTENTION, _linear_attention("", since=27), GATED_DELTA_NET)
GATE = LayerOperator(MICROSOFT, "LinearAttentionGate", lambda call: like_input(call) * 2, _from_gate)
