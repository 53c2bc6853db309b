"""The layer operators of the domain ai.fuser in numpy: the readable definitions of what the kernels compute.

Each function takes its operator's inputs in order, and its attributes as keywords. None of them checks sizes.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuser.kernels.byte_rows import retyped

Array = NDArray[Any]


@np.errstate(all="ignore")
def norm(
    x: Array,
    gain: Array | None = None,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    centred: int = 0,
    epsilon: float = 0.0,
    offset: float = 0.0,
    floor: float = 0.0,
) -> tuple[Array, Array]:
    """Give the RMS norm or layer norm of `x + residual`, and that sum."""
    total = x if residual is None else x + residual
    values, size = total.astype(np.float32), x.shape[-1]
    if centred:
        values = values - values.sum(-1, keepdims=True) / size
    square = (values * values).sum(-1, keepdims=True) / size
    y = values / np.maximum(np.sqrt(square + epsilon) + offset, floor)
    if gain is not None:
        y = y * gain
    if bias is not None:
        y = y + bias
    return y.astype(x.dtype), total


@np.errstate(all="ignore")
def activation(
    x: Array, up: Array | None = None, *, function: str, alpha: float = 1.0, halves: int = 0
) -> Array:
    """Give `function(x) * up`. With `halves` the last axis of `x` is [gate, up] (1) or [up, gate] (2)."""
    if halves:
        x, up = np.split(x, 2, axis=-1)[:: 1 if halves == 1 else -1]
    gate = x.astype(np.float64)
    if function == "silu":
        y = gate / (1 + np.exp(-alpha * gate))
    elif function == "gelu":
        y = gate * np.vectorize(math.erfc, [np.float64])(-gate / math.sqrt(2)) / 2
    elif function == "gelu_tanh":
        y = gate / (1 + np.exp(-math.sqrt(8 / math.pi) * (gate + 0.044715 * gate**3)))
    else:
        y = np.maximum(gate, 0) ** {"relu": 1, "relu2": 2}[function]
    y = y.astype(np.float32)
    return np.asarray(y if up is None else y * up, x.dtype)


@np.errstate(all="ignore")
def rotary(
    x: Array, cos: Array, sin: Array, *, width: int, interleaved: int = 0, broadcast: int = 0
) -> Array:
    """Turn pairs of the first `width` features, or of the last. The tables are laid out as the result is."""
    start, width = (x.shape[-1] + width) * (width < 0), abs(width)
    halves, neighbours = np.arange(width).reshape(2, -1), np.arange(width).reshape(-1, 2).T
    if interleaved == 3:
        halves = np.arange(width).reshape(2, 2, -1).swapaxes(0, 1).reshape(2, -1)
    first, second = neighbours if interleaved == 1 else halves

    def paired(table: Array) -> tuple[Array, Array]:
        return (table[..., first], table[..., second]) if table.shape[-1] == width else (table, table)

    (cos_a, cos_b), (sin_a, sin_b) = paired(cos), paired(sin)
    a, b = (
        x[..., start + each].astype(np.float32)
        for each in (neighbours if interleaved == 2 else (first, second))
    )
    rows = np.broadcast_shapes(*(each.shape[:-1] for each in ((x, cos, sin) if broadcast else (x,))))
    y = np.broadcast_to(x, (*rows, x.shape[-1])).copy()
    y[..., start + first] = a * cos_a - b * sin_a
    y[..., start + second] = b * cos_b + a * sin_b
    return y


@np.errstate(all="ignore")
def attention(
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None = None,
    keep: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    cos: Array | None = None,
    sin: Array | None = None,
    sinks: Array | None = None,
    past_lengths: Array | None = None,
    total_length: Array | None = None,
    beams: Array | None = None,
    places: Array | None = None,
    query_cos: Array | None = None,
    query_sin: Array | None = None,
    ends: Array | None = None,
    expansion: Array | None = None,
    marks: Array | None = None,
    bounds: Array | None = None,
    tokens: Array | None = None,
    *,
    heads: int,
    kv_heads: int,
    scale: float,
    softcap: float = 0.0,
    fill: float = -np.inf,
    keep_first: int = 0,
    causal: int = 0,
    window: int = 0,
    guard: int = 0,
    crop: int = 0,
    tokens_first: int = 0,
    rotary_width: int = 0,
    interleaved: int = 0,
    broadcast: int = 0,
    strict_keep: int = 0,
) -> tuple[Array, ...]:
    """Give the result, and then the present keys and values if there are past ones.

    The whole score matrix is built, and the keys are repeated. A tiled `expansion` is given dequantized.
    """
    q, k, v = _by_head(q, heads), _by_head(k, kv_heads), _by_head(v, kv_heads)
    if beams is not None:
        k, v = (np.repeat(x[:: beams.item()], beams.item(), axis=0)[: len(x)] for x in (k, v))

    def turned(x: Array, cos: Array | None, sin: Array | None) -> Array:
        if cos is None or sin is None or not x.shape[2]:
            return x
        form = {"width": rotary_width, "interleaved": interleaved, "broadcast": broadcast}
        return rotary(x, cos[:, None], sin[:, None], **form)

    if past_key is not None and past_key.dtype == np.int8:
        k = k.astype(np.float32)  # It is rounded only once.
    q, k = turned(q, *((cos, sin) if query_cos is None else (query_cos, query_sin))), turned(k, cos, sin)
    if tokens is not None:
        q, k, v = (_padded(x, tokens) for x in (q, k, v))
    fresh = length = v.shape[2]
    starts = np.zeros(1, np.int64)
    presents: tuple[Array, ...] = ()
    if past_key is not None and past_value is not None:
        order = (0, 2, 1, 3) if tokens_first else (0, 1, 2, 3)
        flat_shapes = [x.shape if x.ndim == 3 else None for x in (past_key, past_value)]
        past_key, past_value = (
            _by_head(x, kv_heads) if x.ndim == 3 else x.transpose(order) for x in (past_key, past_value)
        )
        starts = starts + past_key.shape[2] if past_lengths is None else past_lengths
        length = past_key.shape[2] + fresh if total_length is None else total_length.item()
        if ends is not None:
            step = past_key.shape[2] - window + 1
            before, after = (np.maximum(count - window, 0) // step * step for count in (starts, ends))
            starts, kept = starts - before, (after - before)[:, None] + np.arange(past_key.shape[2])
            length = int(starts.max(initial=0)) + fresh
        k, v = retyped(k, past_key.dtype), retyped(v, past_value.dtype)
        if places is None:
            k, v = _append(past_key, k, starts, length), _append(past_value, v, starts, length)
        else:
            k, v = _scatter(past_key, k, places), _scatter(past_value, v, places)
            length, fresh = past_key.shape[2], 0
        presents = k.transpose(order), v.transpose(order)
        presents = tuple(x.reshape(shape or x.shape) for x, shape in zip(presents, flat_shapes, strict=True))
        if ends is not None:
            padded = (np.concatenate([x, np.zeros_like(x)], axis=2) for x in presents)
            presents = tuple(np.take_along_axis(x, kept[:, None, :, None], 2) for x in padded)
    k, v = (np.repeat(retyped(x[:, :, :length], np.float32), heads // kv_heads, axis=1) for x in (k, v))
    if expansion is not None:
        made = v @ expansion.astype(np.float32).reshape(heads, -1, v.shape[3]).swapaxes(1, 2)
        front, v = np.split(made, [q.shape[3] - k.shape[3]], axis=3)
        (batch,) = np.broadcast_shapes(len(k), len(v))
        k = np.concatenate(
            [np.broadcast_to(x, (batch, *v.shape[1:3], x.shape[3])) for x in (front, k)], axis=3
        )

    scores = q.astype(np.float32) @ k.swapaxes(2, 3) * scale
    if softcap:
        scores = np.tanh(scores / softcap) * softcap
    if marks is not None and bounds is not None:
        tests = (marks[..., :length] if crop else marks) < bounds
        picks = (tests << np.arange(tests.shape[1])[:, None, None]).sum(1, keepdims=True)
        bias, keep = (
            x if x is None else _picked(x[..., :length] if crop else x, picks) for x in (bias, keep)
        )
    added = np.float32(0) if bias is None else bias[..., :length] if crop else bias
    scores, dropped = scores + added, np.float32(fill) + added if keep_first else np.float32(fill)
    if keep is not None:
        scores = np.where(keep[..., :length] if crop else keep, scores, dropped)
    batch, _, queries, _ = np.broadcast_shapes(scores.shape, (len(v), 1, 1, 1))
    key, start = np.arange(length), starts.reshape(-1, 1, 1, 1)
    first = np.maximum(start - queries, 0) if past_lengths is not None and not fresh else start
    own = first + np.arange(queries)[:, None]
    exists = key < start + fresh if tokens is None else tokens[:, None, None]
    if causal:
        exists = exists & (key <= own) & (key > own - window if window else True)
    weights = _softmax(np.where(exists, scores, -np.inf), sinks)
    weights[np.isnan(weights) & (bool(guard) | (start + fresh == 0))] = 0
    y = (weights @ v).swapaxes(1, 2).reshape(batch, queries, heads * v.shape[3])
    return (y if tokens is None else y[tokens][None]).astype(q.dtype), *presents


def _padded(x: Array, tokens: Array) -> Array:
    whole = np.zeros((*tokens.shape, *x.shape[1::2]), x.dtype)
    whole[tokens] = x[0].swapaxes(0, 1)
    return whole.swapaxes(1, 2)


def _picked(table: Array, rows: Array) -> Array:
    return np.take_along_axis(table, rows % table.shape[2], 2)


def _by_head(x: Array, heads: int) -> Array:
    """Give [batch, heads, tokens, size], from that or from [batch, tokens, heads * size]."""
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def _append(past: Array, fresh: Array, starts: Array, length: int) -> Array:
    batch, heads, _, size = fresh.shape
    present = np.zeros((batch, heads, max(past.shape[2], length), size), past.dtype)
    for b, start in enumerate(np.broadcast_to(starts, batch)):
        if start:
            present[b, :, :start] = past[b, :, :start]
        present[b, :, start : start + fresh.shape[2]] = fresh[b]
    return present


def _scatter(past: Array, fresh: Array, places: Array) -> Array:
    present = past.copy()
    np.put_along_axis(present, places[:, None, :, None], fresh, 2)
    return present


def _softmax(scores: Array, sinks: Array | None) -> Array:
    sink = np.float32(-np.inf) if sinks is None else sinks[:, None, None]
    most = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sink)
    weights = np.exp(scores - most)
    return np.asarray(weights / (weights.sum(-1, keepdims=True) + np.exp(sink - most)))


_normalize = norm  # TiledLayerMatMul has an attribute of that name


@np.errstate(all="ignore")
def layer_matmul(
    a: Array,
    members: Sequence[Array],
    bias: Array | None = None,
    gain: Array | None = None,
    shift: Array | None = None,
    residual: Array | None = None,
    *,
    norm: str = "none",
    epsilon: float = 0.0,
    offset: float = 0.0,
    floor: float = 0.0,
    function: str = "none",
    alpha: float = 1.0,
    gated: int = 0,
) -> list[Array]:
    """Give the outputs, from each member's dequantized weights [n, k]. Only they are rounded."""
    x = a.astype(np.float32)
    if norm != "none":
        x, _ = _normalize(
            x, gain, shift, centred=norm == "layer", epsilon=epsilon, offset=offset, floor=floor
        )
    product = x @ np.concatenate(members).T + (0 if bias is None else bias)
    parts = np.split(product, np.cumsum([len(member) for member in members])[:-1], axis=-1)
    up = parts.pop() if gated else 1
    if function != "none":
        parts = [activation(part, function=function, alpha=alpha) for part in parts]
    return [(part * up + (0 if residual is None else residual)).astype(a.dtype) for part in parts]


def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    channels_first: int = 0,
    function: str = "none",
    alpha: float = 1.0,
) -> Array:
    """`weight` is dequantized, [n, k]. A row of it has the channels of one tap after another."""
    rank, x = len(kernel_shape), np.moveaxis(x, 1, -1) if channels_first else x
    x = np.pad(x, [(0, 0), *zip(pads[:rank], pads[rank:], strict=True), (0, 0)])
    spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(kernel_shape, dilations, strict=True)]
    for axis, span in enumerate(spans, 1):
        x = np.lib.stride_tricks.sliding_window_view(x, span, axis)
    steps = tuple(slice(None, None, step) for step in (1, *strides, 1, *dilations))
    windows = np.moveaxis(x[steps], rank + 1, -1)
    rows = windows.reshape(*windows.shape[: rank + 1], weight.shape[1])
    return layer_matmul(rows, [weight], bias, function=function, alpha=alpha)[0]


@np.errstate(all="ignore")
def stack_matmul(a: Array, weight: Array, indices: Array, *, matrices: int) -> Array:
    """`weight` is dequantized, [matrices * n, k]. Only the result is rounded to the type of `a`."""
    stack = weight.reshape(matrices, -1, weight.shape[1]).swapaxes(1, 2)
    return np.asarray(a.astype(np.float32) @ stack[indices]).astype(a.dtype)


@np.errstate(all="ignore")
def experts(
    x: Array,
    ids: Array,
    weights: Array,
    gate: Array,
    up: Array | None,
    down: Array,
    gate_bias: Array | None = None,
    up_bias: Array | None = None,
    down_bias: Array | None = None,
    *,
    function: str,
    alpha: float = 1.0,
    weights_first: int = 0,
    **limits: float,
) -> Array:
    """`gate`, `up` and `down` are dequantized, [experts, n, k]. Only the result is rounded to `x`'s type."""
    rows = x.reshape(-1, x.shape[-1]).astype(np.float32)
    ids = ids.reshape(len(rows), ids.shape[-1])
    weights = weights.astype(np.float32).reshape(ids.shape)
    y = np.zeros((len(rows), down.shape[1]), np.float32)

    def linear(values: Array, stack: Array, bias: Array | None, expert: int) -> Array:
        return np.asarray(stack[expert].astype(np.float32) @ values + (0 if bias is None else bias[expert]))

    for (row, choice), expert in np.ndenumerate(ids):
        before, after = (weights[row, choice], 1) if weights_first else (1, weights[row, choice])
        stacks = [(gate, gate_bias)] if up is None else [(gate, gate_bias), (up, up_bias)]
        products = (linear(before * rows[row], stack, bias, expert) for stack, bias in stacks)
        inner = gated(*products, function=function, alpha=alpha, **limits)
        y[row] += after * linear(inner, down, down_bias, expert)
    return y.reshape(*x.shape[:-1], y.shape[1]).astype(x.dtype)


@np.errstate(all="ignore")
def gated(
    gate: Array,
    up: Array | None = None,
    /,
    *,
    function: str,
    alpha: float,
    gate_min: float = -math.inf,
    gate_max: float = math.inf,
    up_min: float = -math.inf,
    up_max: float = math.inf,
    up_offset: float = 0.0,
) -> Array:
    """What lies between an expert's products."""
    inner = activation(np.clip(gate, gate_min, gate_max), function=function, alpha=alpha)
    return inner if up is None else np.asarray(inner * (np.clip(up, up_min, up_max) + up_offset))


@np.errstate(all="ignore")
def recurrence(
    query: Array,
    key: Array,
    value: Array,
    past: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    gate: Array | None = None,
    mask: Array | None = None,
    decay_bias: Array | None = None,
    decay_scale: Array | None = None,
    skip: Array | None = None,
    gain: Array | None = None,
    *,
    heads: int,
    key_heads: int,
    key_size: int,
    value_size: int,
    **form: Any,
) -> tuple[Array, Array]:
    """Give what the queries read from a state that each token decays and updates, and the last state."""
    leading = [x.shape[:2] for x in (query, key, value, decay, beta, gate) if x is not None]
    batch, tokens = np.broadcast_shapes(*leading, *((len(x), 1) for x in (past, mask) if x is not None))
    has = form.get

    def apart(x: Array, name: str, count: int, size: int) -> Array:
        start = has(f"{name}_start", 0)
        x = np.broadcast_to(x[..., start : start + count * size], (batch, tokens, count * size))
        x = x.astype(np.float64).reshape(batch, tokens, count, size)
        if has(f"unit_{name}"):
            length = np.sqrt((x * x).sum(-1, keepdims=True) + has("unit_epsilon", 0))
            length = np.maximum(length, has("unit_floor", 0))
            x = np.where(length == 0, 0, x / length)
        return x.repeat(heads // count, axis=2)

    def sigmoid(x: Array) -> Array:
        return np.asarray(1 / (1 + np.exp(-x)))

    q, k = apart(query, "query", key_heads, key_size), apart(key, "key", key_heads, key_size)
    v = apart(value, "value", heads, value_size)
    step = rate = np.ones((batch, tokens, heads, 1))
    if decay is not None:
        step = apart(decay, "decay", heads, key_size if has("channel_decay") else 1)
        step = step if decay_bias is None else step + decay_bias.reshape(heads, -1)
        step = np.logaddexp(step, 0) if has("softplus") else step
        step = np.minimum(np.maximum(step, has("step_min", -np.inf)), has("step_max", np.inf))
    factor = np.exp(step * (decay is not None if decay_scale is None else decay_scale.reshape(heads, -1)))
    if beta is not None:
        rate = apart(beta, "beta", heads, 1)
        rate = sigmoid(rate) if has("beta_sigmoid") else rate
    rate = has("beta_scale", 1) * rate * (step if has("stepped") else 1)
    kept = np.broadcast_to(True if mask is None else mask[:, mask.shape[1] - tokens :] != 0, (batch, tokens))

    state, y = np.zeros((batch, heads, key_size, value_size)), np.zeros_like(v)
    if past is not None:
        state += past.swapaxes(2, 3) if has("values_first") else past
    for t in range(tokens):
        new = state * factor[:, t, :, :, None]
        held = (k[:, t, :, :, None] * new).sum(2) if has("delta") else 0
        new += k[:, t, :, :, None] * (rate[:, t] * (v[:, t] - held))[:, :, None]
        state[kept[:, t]] = new[kept[:, t]]
        y[:, t] = has("scale", 1) * (q[:, t, :, :, None] * state).sum(2)

    y = y if skip is None else y + skip.reshape(heads, -1) * v
    opened: Array | int = 1
    if gate is not None:
        z = apart(gate, "gate", heads, value_size)
        opened = sigmoid(z) * (1 if has("gate_sigmoid") else z)
    y = y * opened if has("gate_first") else y
    if size := has("norm_size"):
        runs = y.reshape(batch, tokens, heads * value_size // size, size)
        y = (runs / np.sqrt((runs * runs).mean(-1, keepdims=True) + has("epsilon", 0))).reshape(y.shape)
    y = y * (1 if gain is None else gain.reshape(heads, -1)) * (1 if has("gate_first") else opened)
    y = np.where(kept[..., None], y.reshape(batch, tokens, heads * value_size), 0)
    state = state.swapaxes(2, 3) if has("values_first") else state
    return y.astype(query.dtype), state.astype(query.dtype if past is None else past.dtype, order="C")


def short_convolution(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    past: Array | None = None,
    mask: Array | None = None,
    *,
    start: int = 0,
    before: int | None = None,
    after: int | None = None,
    function: str | None = None,
    alpha: float = 1.0,
    dilation: int = 1,
    ahead: int = 0,
    state_in_rows: int = 0,
    kept: int | None = None,
    first: int | None = None,
) -> tuple[Array, Array]:
    """Give `function(convolution(x * before) + bias) * after`, and the last tokens that went into it."""
    (batch, tokens, _), (channels, _, taps) = x.shape, weight.shape
    reach = (taps - 1) * dilation
    new, gate, factor = (
        np.ones((batch, tokens, channels)) if at is None else x[..., at : at + channels].astype(np.float64)
        for at in (start, before, after)
    )
    old = (
        np.zeros((batch, reach, channels)) if past is None else past if state_in_rows else past.swapaxes(1, 2)
    )
    length = old.shape[1]
    counts = np.broadcast_to(
        True if mask is None else mask[:, mask.shape[1] - tokens :] != 0, (batch, tokens)
    )
    place = length + ahead if first is None else min(first, length + reach)
    y = np.zeros((batch, tokens, channels))
    present = np.zeros((batch, length if kept is None else min(kept, length + tokens), channels), x.dtype)
    for row, own in enumerate(counts):
        sequence = np.concatenate([old[row], (new * gate)[row, own]])
        present[row] = sequence[len(sequence) - present.shape[1] :]
        padded = np.pad(sequence, [(reach, reach), (0, 0)])[place:]
        sums = sum(weight[:, 0, tap] * padded[tap * dilation :][: own.sum()] for tap in range(taps))
        sums = np.asarray(sums if bias is None else sums + bias)
        y[row, own] = (activation(sums, function=function, alpha=alpha) if function else sums) * factor[
            row, own
        ]
    return y.astype(x.dtype), present if state_in_rows else present.swapaxes(1, 2)
