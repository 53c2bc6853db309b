"""One attention layer with a cache, spelled out and fused, and the faults that a fusion could have."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.run.builders import parsed

HEADS, KV_HEADS, SIZE, WORDS = 4, 2, 16, 50

# The names say nothing, so the roles of the inputs can only come from the graph.
_SIGNATURE = """(int64[b, s] a, int64[c, t] m, float[d, h, p, w] u, float[e, i, q, x] v)
    => (float[?, ?, 64] y, float[?, ?, ?, ?] keys, float[?, ?, ?, ?] values)"""

_BEFORE = """
    hidden = Gather(table, a)
    query = MatMul(hidden, wq)  key = MatMul(hidden, wk)  value = MatMul(hidden, wv)
    new = Shape<start=1>(a)  total_1 = Shape<start=1>(m)  past_1 = Sub(total_1, new)
    total = Squeeze(total_1)  past = Squeeze(past_1)
    key_places = Range(zero, total, one)  query_places = Range(past, total, one)
    query_column = Unsqueeze(query_places, axis_1)  causal = LessOrEqual(key_places, query_column)
    real = Cast<to=9>({mask})  real_4 = Unsqueeze(real, axes_1_2)  seen = And(real_4, causal)
    is_own = Equal(key_places, query_column)  kept = Or(seen, is_own)
    bias = Where(kept, nought, lowest)
"""

_SPELLED_OUT = """
    q4 = Reshape(query, split_q)  k4 = Reshape(key, split_kv)  v4 = Reshape(value, split_kv)
    qt = Transpose<perm=[0, 2, 1, 3]>(q4)  kt = Transpose<perm=[0, 2, 1, 3]>(k4)
    vt = Transpose<perm=[0, 2, 1, 3]>(v4)
    keys = Concat<axis=2>(u, kt)  values = Concat<axis=2>(v, vt)
    all_keys = Gather<axis=1>(keys, key_heads)  all_values = Gather<axis=1>(values, key_heads)
    turned = Transpose<perm=[0, 1, 3, 2]>(all_keys)
    products = MatMul(qt, turned)  scaled = Mul(products, quarter)  scores = Add(scaled, bias)
    weights = Softmax(scores)  mixed = MatMul(weights, all_values)
    back = Transpose<perm=[0, 2, 1, 3]>(mixed)  attended = Reshape(back, join)
"""

_GROUP_QUERY = """
    {prepare}
    rows = Shape<end=1>(a)  last_1 = Sub(total_1, axis_1)  lasts_64 = {lasts}
    lasts = Cast<to=6>(lasts_64)  count = Cast<to=6>(total)
    [attention] attended, keys, values = com.microsoft.GroupQueryAttention
        <num_heads=4, kv_num_heads=2, scale={scale}{more}>
        (query, key, value, {past_key}, {past_value}, lasts, count, "", "", "", {bias})
"""

_FUSED = {
    "lasts": "Expand(last_1, rows)",
    "prepare": "",
    "scale": 0.25,
    "more": "",
    "past_key": "u",
    "past_value": "v",
    "bias": "bias",
}

FAULTS = {
    "mask dropped": {"mask": "ones", "first": "shape = Shape(m) ones = Expand(one, shape)"},
    "mask of the first row for all": {
        "mask": "first_rows",
        "first": "shape = Shape(m) row = Gather(m, axis_0) first_rows = Expand(row, shape)",
    },
    "mask mirrored": {"mask": "mirrored", "first": "mirrored = Slice(m, back_1, far_back, axis_1, back_1)"},
    "holes in the mask filled": {
        "mask": "filled",
        "first": "up = CumSum(m, one) down = CumSum<reverse=1>(m, one) filled = Min(up, down)",
    },
    "left padding ignored": {"mask": "until_last", "first": "until_last = CumSum<reverse=1>(m, one)"},
    "right padding ignored": {"mask": "from_first", "first": "from_first = CumSum(m, one)"},
    "scale changed": {"scale": 0.249},
    "scores capped": {"more": ", softcap=30.0"},
    "a window of 64": {"more": ", local_window_size=64"},
    "keys and values of the cache exchanged": {"past_key": "v", "past_value": "u"},
    "cached heads swapped": {"prepare": "u2 = Gather<axis=1>(u, swap)", "past_key": "u2"},
    "cache reversed": {"prepare": "v2 = Slice(v, back_1, far_back, axis_2, back_1)", "past_value": "v2"},
    "caches of a batch mixed up": {
        "prepare": "u2 = Slice(u, back_1, far_back, axis_0, back_1)",
        "past_key": "u2",
    },
}

_INTEGERS = {
    **{"zero": 0, "one": 1, "axis_0": [0], "axis_1": [1], "axis_2": [2], "axes_1_2": [1, 2]},
    **{"back_1": [-1], "far_back": [-(10**9)], "swap": [1, 0], "key_heads": [0, 0, 1, 1]},
    **{"split_q": [0, 0, HEADS, SIZE], "split_kv": [0, 0, KV_HEADS, SIZE], "join": [0, 0, HEADS * SIZE]},
}


# As onnxruntime-genai's builder writes it: the number of keys in a row is the sum of its mask.
COUNTING = {"prepare": "ones = ReduceSum<keepdims=0>(m, axis_1)", "lasts": "Sub(ones, one)", "bias": '""'}


def spelled_out(*, blind_rows=False):
    """With `blind_rows`, a padded position does not see itself, and so gives other values."""
    before = _BEFORE.replace("Or(seen, is_own)", "Identity(seen)") if blind_rows else _BEFORE
    return _layer(before.format(mask="m") + _SPELLED_OUT)


def group_query(**fault):
    before = fault.pop("first", "") + _BEFORE.format(mask=fault.pop("mask", "m"))
    return _layer(before + _GROUP_QUERY.format(**_FUSED | fault))


def marked(model, *keys):
    helper.set_model_props(model, {f"ai.fuser.{key}": "1" for key in keys})
    return model


def with_last_position(model, start=-1):
    """Only one position reaches the last product."""
    bounds = {"from": start, "to": start + 1 or 10**9}
    model.graph.initializer.extend(numpy_helper.from_array(np.array([v]), k) for k, v in bounds.items())
    model.graph.node[-1].input[0] = "cut"
    model.graph.node.insert(
        len(model.graph.node) - 1, helper.make_node("Slice", ["attended", *bounds, "axis_1"], ["cut"])
    )
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 1
    return model


def with_half_cache(model):
    """The attention runs in float16, between Casts."""
    nodes = list(model.graph.node)
    index, attention = next((i, node) for i, node in enumerate(nodes) if node.name == "attention")
    before = []
    for slot in (0, 1, 2, 10):
        name = attention.input[slot]
        before.append(helper.make_node("Cast", [name], [f"{name}16"], to=TensorProto.FLOAT16))
        attention.input[slot] = f"{name}16"
    attention.output[0] = "attended16"
    after = helper.make_node("Cast", ["attended16"], ["attended"], to=TensorProto.FLOAT)
    for offset, node in enumerate(before):
        model.graph.node.insert(index + offset, node)
    model.graph.node.insert(index + len(before) + 1, after)
    for value in (*model.graph.input[2:], *model.graph.output[1:]):
        value.type.tensor_type.elem_type = TensorProto.FLOAT16
    return model


def _layer(nodes):
    model = parsed(f"{_SIGNATURE} {{ {nodes} y = MatMul(attended, wo) }}")
    random = np.random.default_rng(0)
    widths = {"wq": HEADS * SIZE, "wk": KV_HEADS * SIZE, "wv": KV_HEADS * SIZE, "wo": 64}
    floats = {name: random.standard_normal((64, width)) / 8 for name, width in widths.items()}
    floats |= {"table": random.standard_normal((WORDS, 64)), "quarter": 0.25, "nought": 0, "lowest": -1e30}
    for constants, dtype in ((_INTEGERS, np.int64), (floats, np.float32)):
        model.graph.initializer.extend(
            numpy_helper.from_array(np.asarray(value, dtype), name) for name, value in constants.items()
        )
    return model
