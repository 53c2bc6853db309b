"""The attentions that the probe tries."""

from collections.abc import Iterator
from math import inf

import numpy as np
import onnx_ir as ir

from fuser.layers.attention import operator as attention
from fuser.layers.attention.signature import In, Settings
from fuser.layers.attention.stock import group_query_attention
from fuser.layers.kind import LayerSample, ProbeCases
from fuser.layers.rotary.kind import sample_head
from fuser.targets import STANDARD_ATTENTION


def _samples(sample: LayerSample) -> Iterator[ir.Node]:
    has, (size, pairing) = sample.has, sample_head(sample)
    heads, kv_heads, value_size = 4, 2 if has("grouped") else 4, size + 8 * has("two_sizes")
    # Without a cache there are more keys than queries, unless the two share their positions.
    cross = not (has("cache") or has("rotary") or has("causal"))
    new, keys = "keys" if cross else "tokens", "keys" if cross or has("cache") else "tokens"
    inputs = {In.QUERY: sample.noise("query", "batch", "tokens", heads * size)}
    for index, past, width in ((In.KEY, In.PAST_KEY, size), (In.VALUE, In.PAST_VALUE, value_size)):
        dims = (kv_heads, new, width) if has("by_heads") else (new, kv_heads * width)
        inputs[index] = sample.noise(index.name, "batch", *dims)
        if has("cache"):
            inputs[past] = sample.noise(past.name, "batch", kv_heads, "past", width)
    if has("shared_cache"):
        for index, name in ((In.PAST_LENGTHS, "past"), (In.TOTAL_LENGTH, "keys")):
            lengths = [np.array([sizes[name]], np.int64) for sizes in sample.sizes]
            inputs[index] = sample.input(index.name, (1,), lengths)
    for index in (In.COS, In.SIN) if has("rotary") else ():
        inputs[index] = sample.noise(index.name, "batch", "tokens", pairing.width // 2, scale=0.7)
    if has("sinks"):
        inputs[In.SINKS] = sample.row("sinks", heads)
    fill = -inf if has("guard") or sample.form.dtype == "float16" else float(np.finfo(np.float32).min)
    inputs |= _masks(sample, heads, keys, empty_rows=has("guard") or not has("keep") or fill > -inf)
    settings = Settings(
        heads,
        kv_heads,
        scale=0.3,
        softcap=1.5 * has("softcap"),
        fill=fill if has("keep") else -inf,
        causal=int(has("causal")),
        window=3 * has("window"),
        guard=int(has("guard")),
        rotary_width=pairing.width * has("rotary"),
        interleaved=int(pairing.interleaved),
    )
    yield attention.emit(sample.patch, inputs, settings)


def _masks(sample: LayerSample, heads: int, keys: str, *, empty_rows: bool) -> dict[In, ir.Value]:
    """A decoder's mask. The batch's last row is padded on the left, so its first queries see no key."""
    seen = []
    for sizes in sample.sizes:
        places = np.arange(sizes[keys])
        mask = np.tile(places <= places[-sizes["tokens"] :, None], (sizes["batch"], 1, 1, 1))
        mask[-1, ..., int(not empty_rows) : 2] = False
        if not empty_rows:
            mask[..., -sizes["tokens"] :] |= np.eye(sizes["tokens"], dtype=bool)
        seen.append(mask)
    inputs = {}
    if sample.has("keep"):
        inputs[In.KEEP] = sample.input("keep", ("batch", 1, "tokens", keys), seen)
    if sample.has("bias"):
        inputs[In.BIAS] = sample.noise(
            "bias", "batch", heads if sample.has("head_bias") else 1, "tokens", keys
        )
        for feed, mask in zip(sample.feeds, seen, strict=True) if not sample.has("keep") else ():
            feed["bias"] = np.where(mask, feed["bias"], np.finfo(feed["bias"].dtype).min)
    # The manual names both exceptions: a shared cache, and a float16 mask that is added.
    if inputs and (sample.has("shared_cache") or (sample.form.dtype == "float16" and not sample.has("keep"))):
        sample.unsettled = [np.asarray(~mask[:, 0].any(-1)) for mask in seen]
    return inputs


CASES = ProbeCases(
    _samples,
    traits=(
        *("grouped", "cache", "bias", "head_bias", "keep", "guard", "softcap", "sinks", "causal", "window"),
        *("by_heads", "two_sizes", "rotary", "interleaved", "partial", "odd_size"),
    ),
    usual=("grouped", "cache", "bias", "rotary"),
    # A trait may select another kernel, and kernels differ most on a row that sees no key.
    beside_each=("guard",),
    long_input=("many_queries",),
    implied={
        "head_bias": "bias",
        "guard": "keep",
        "window": "causal",
        "interleaved": "rotary",
        "partial": "rotary",
    },
    required={group_query_attention.OPERATOR.name: frozenset({"cache", "shared_cache", "causal"})},
    standard=(STANDARD_ATTENTION,),
)
