"""One-node models of the layer operators, and seeded cases for them."""

import numpy as np

from fuser.probing.model_builder import ModelBuilder
from tests.kernels.weights import NATIVE, write_layer

INSTRUCTION_SETS = sorted({name.partition("-")[0] for name in NATIVE})
ROUNDING = 2e-6
"""Of a few operations in float32."""
LOWEST = np.finfo(np.float32).min
ATTENTION_INPUTS = (
    *("q", "k", "v", "bias", "keep", "past_key", "past_value"),
    *("cos", "sin", "sinks", "past_lengths", "total_length", "beams", "places", "query_cos", "query_sin"),
    *("ends", "expansion", "marks", "bounds", "tokens"),
)


def layer_model(op_type, inputs, output_types, shapes=False, **attributes):
    """`inputs` maps names, in the operator's order, to arrays or None. Gives the model and its feed."""
    g, feed = ModelBuilder(), {name: value for name, value in inputs.items() if value is not None}
    for name, x in feed.items():
        g.declare(x.dtype, x.shape if shapes else None, name)
    write_layer(g, op_type, [name if name in feed else None for name in inputs], output_types, attributes)
    return g.model(), feed


def attention_model(inputs, shapes=False, **attributes):
    types = [inputs["q"].dtype] + ([inputs["past_key"].dtype] * 2 if "past_key" in inputs else [])
    ordered = {name: inputs.get(name) for name in ATTENTION_INPUTS}
    return layer_model("TiledAttention", ordered, types, shapes, **attributes)


def product_model(members, inputs, shapes=False, **attributes):
    given = inputs | {"w": np.concatenate([member.blob() for member in members])}
    ordered = {name: given.get(name) for name in ("a", "w", "bias", "gain", "shift", "residual")}
    form = members[0].layout.attributes() | {"N": [member.n for member in members], "accuracy": "exact"}
    types = [inputs["a"].dtype] * (1 if attributes.get("gated") else len(members))
    return layer_model("TiledLayerMatMul", ordered, types, shapes, **form | attributes)


def conv_model(weight, x, bias, shapes=False, **attributes):
    form = weight.layout.attributes() | {"N": [weight.n], "accuracy": "exact"}
    return layer_model(
        "TiledConv", {"x": x, "w": weight.blob(), "bias": bias}, [x.dtype], shapes, **form | attributes
    )


def stack_model(weight, count, a, indices, shapes=False, **attributes):
    form = weight.layout.attributes() | {"N": [weight.n], "matrices": count, "accuracy": "exact"}
    inputs = {"a": a, "w": weight.blob(), "indices": indices}
    return layer_model("TiledStackMatMul", inputs, [a.dtype], shapes, **form | attributes)


def random_attention(seed):
    """The inputs and attributes of a TiledAttention in which every option is drawn independently."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    def normal(*shape, dtype):
        return rng.standard_normal(shape).astype(dtype)

    def heads_of(count, length, size):
        return normal(*pick((batch, count, length, size), (batch, length, count * size)), dtype=dtype)

    dtype = pick("float32", "float32", "float16")
    batch, kv_heads, tokens = pick(1, 2, 3), pick(1, 2), pick(1, 1, 2, 5, 23, 70, 131)
    heads, size = kv_heads * pick(1, 1, 2, 3, 7), pick(1, 6, 16, 40, 64, 80)
    value_size, fresh = pick(size, size, 3, 72), pick(tokens, tokens, tokens, 1, 37, 300)
    inputs = {"q": heads_of(heads, tokens, size), "k": heads_of(kv_heads, fresh, size)}
    inputs["v"] = heads_of(kv_heads, fresh, value_size)
    attributes = {"heads": heads, "kv_heads": kv_heads, "scale": size**-0.5, "softcap": pick(0.0, 0.0, 3.0)}
    attributes |= {"causal": pick(0, 1), "guard": pick(0, 1), "crop": pick(0, 1), "tokens_first": pick(0, 1)}
    attributes |= {"window": attributes["causal"] * pick(0, 0, 1, 40), "fill": pick(-np.inf, -1e9, -3.0, 0.0)}
    attributes["keep_first"] = seed % 3 // 2

    length = fresh
    if pick(0, 1, 1):
        past, cache_type = pick(0, 1, 50, 530), pick(dtype, "float16")
        axes = (past, kv_heads) if attributes["tokens_first"] else (kv_heads, past)
        inputs["past_key"] = normal(batch, *axes, size, dtype=cache_type)
        inputs["past_value"] = normal(batch, *axes, value_size, dtype=cache_type)
        length += past
        if pick(0, 1):
            inputs["past_lengths"] = rng.integers(0, past + 1, pick(1, batch))
            length = int(inputs["past_lengths"].max()) + fresh + pick(0, 0, 9)
            inputs["total_length"] = np.array(length).reshape(pick((), (1,)))
    if fresh == tokens and size > 1 and pick(0, 1):
        width = pick(size, size // 4 * 2)
        angles = normal(
            pick(1, batch), pick(1, tokens), pick(width, width // 2), dtype=pick(dtype, "float32")
        )
        inputs |= {"cos": np.cos(angles), "sin": np.sin(angles)}
        attributes |= {"rotary_width": width, "interleaved": pick(0, 1)}
    if pick(0, 0, 1):
        inputs["sinks"] = normal(heads, dtype="float32")

    def shown():
        """A mask of padding on the left and the right, perhaps causal and with holes."""
        shape = pick(1, batch), pick(1, 1, heads), pick(1, tokens, tokens)
        key = np.arange(pick(1, *[length + 5 * attributes["crop"]] * 7))
        left, right = (rng.integers(0, pick(1, length + 1), (*shape[:2], 1, 1)) for _ in range(2))
        last = np.arange(shape[2])[:, None] + length - pick(0, shape[2])
        holes = rng.random((*shape, len(key))) < pick(0, 0, 0.3)
        return (key >= left) & (key < length - right) & (key <= last) & ~holes

    if pick(0, 1):
        mask, bias_type = shown(), pick(dtype, "float32")
        hidden = pick(-np.inf, np.finfo(bias_type).min, -1e9) if bias_type == "float32" else -np.inf
        inputs["bias"] = np.where(mask, rng.standard_normal(mask.shape) * pick(0, 1), hidden).astype(
            bias_type
        )
    if pick(0, 0, 1):
        inputs["keep"] = shown()
    if (masks := sorted(inputs.keys() & {"bias", "keep"})) and pick(0, 1):
        tests, keys = pick(1, 2, 3), pick(1, *[length + 5 * attributes["crop"]] * 7)
        steps = rng.integers(pick(1, 1, 0, -1), 2, (pick(1, batch), pick(1, tests), 1, keys))
        places = np.arange(pick(1, tokens, tokens))[:, None] + length - tokens
        inputs["marks"] = steps.cumsum(3)
        inputs["bounds"] = places - rng.integers(-2, pick(2, length + 1), (pick(1, batch), tests, 1, 1))
        for name in masks:
            table = inputs[name][:, :, rng.integers(inputs[name].shape[2], size=pick(1, *[1 << tests] * 3))]
            table[:, :, rng.random(table.shape[2]) < 0.4] = False if name == "keep" else hidden
            inputs[name] = table
    if size > 1 and pick(0, 0, 1):
        width = attributes.get("rotary_width", size // 2 * 2)
        angles = normal(pick(1, batch), pick(1, tokens), pick(width, width // 2), dtype=dtype)
        inputs |= {"query_cos": np.cos(angles), "query_sin": np.sin(angles)}
        attributes |= {"rotary_width": width * pick(1, -1), "interleaved": pick(0, 1, 2)}
    return inputs, attributes
