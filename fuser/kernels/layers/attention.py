"""TiledAttention, with its whole score matrix and its keys repeated."""

import numpy as np

from fuser.kernels.layers.rowwise import Array, rotary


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
    """Give the result, and then the present keys and values if there are past ones."""
    q, k, v = _by_head(q, heads), _by_head(k, kv_heads), _by_head(v, kv_heads)
    if cos is not None and sin is not None:
        turn = {"width": rotary_width, "interleaved": interleaved, "broadcast": broadcast}
        q, k = (rotary(x, cos[:, None], sin[:, None], **turn) if x.shape[2] else x for x in (q, k))
    fresh = length = v.shape[2]
    starts = np.zeros(1, np.int64)
    presents: tuple[Array, ...] = ()
    if past_key is not None and past_value is not None:
        order = (0, 2, 1, 3) if tokens_first else (0, 1, 2, 3)
        past_key, past_value = past_key.transpose(order), past_value.transpose(order)
        starts = starts + past_key.shape[2] if past_lengths is None else past_lengths
        length = past_key.shape[2] + fresh if total_length is None else total_length.item()
        k, v = _append(past_key, k, starts, length), _append(past_value, v, starts, length)
        presents = k.transpose(order), v.transpose(order)
    k, v = (np.repeat(x[:, :, :length], heads // kv_heads, axis=1).astype(np.float32) for x in (k, v))

    scores = q.astype(np.float32) @ k.swapaxes(2, 3) * scale
    if softcap:
        scores = np.tanh(scores / softcap) * softcap
    added = np.float32(0) if bias is None else bias[..., :length] if crop else bias
    scores, dropped = scores + added, np.float32(fill) + added if keep_first else np.float32(fill)
    if keep is not None:
        scores = np.where(keep[..., :length] if crop else keep, scores, dropped)
    batch, _, tokens, _ = np.broadcast_shapes(scores.shape, (len(v), 1, 1, 1))
    key, start = np.arange(length), starts.reshape(-1, 1, 1, 1)
    first = np.maximum(start - tokens, 0) if past_lengths is not None and not fresh else start
    own = first + np.arange(tokens)[:, None]
    exists = key < start + fresh
    if causal:
        exists = exists & (key <= own) & (key > own - window if window else True)
    weights = _softmax(np.where(exists, scores, -np.inf), sinks)
    weights[np.isnan(weights) & (bool(guard) | (start + fresh == 0))] = 0
    y = (weights @ v).swapaxes(1, 2).reshape(batch, tokens, heads * v.shape[3])
    return y.astype(q.dtype), *presents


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


def _softmax(scores: Array, sinks: Array | None) -> Array:
    sink = np.float32(-np.inf) if sinks is None else sinks[:, None, None]
    most = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sink)
    weights = np.exp(scores - most)
    return np.asarray(weights / (weights.sum(-1, keepdims=True) + np.exp(sink - most)))
