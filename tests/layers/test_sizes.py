"""Fused layers run wherever the original does: with sizes of 0, of 1, and unequal namesakes."""

from copy import deepcopy
from itertools import combinations

import numpy as np
import pytest
from onnx import helper

import fuser
from tests.layers import norms
from tests.layers.building import Expressions
from tests.layers.comparing import TOLERANCE, fused, fused_alike, targets
from tests.run.builders import parsed
from tests.running import assert_close, session
from tests.weights.checking import nodes

pytestmark = pytest.mark.slow

USUAL = {"batch": 3, "tokens": 4, "past": 2, "total": 6, "frames": 5, "heads": 2}
LAYERS = []


def layer(**counts):
    return lambda function: LAYERS.append(pytest.param(function, counts, id=function.__name__)) or function


def heads(x, count=2):
    return x.g.linear(x, 16, count * 8).reshape(0, 0, count, 8).permute(0, 2, 1, 3)


def together(y, width=16):
    return y.permute(0, 2, 1, 3).reshape(0, 0, width)


def scores(q, k):
    return q @ k.permute(0, 1, 3, 2) * 0.3


def turned(x, cos, sin):
    return x * cos + (-x.cut(3, 4)).join(3, x.cut(3, 0, 4)) * sin


def hidden(g, name="x", length="tokens"):
    return g.input(name, "batch", length, 16)


def tables(g):
    halves = (g.input(name, "batch", 1, "tokens", 4) for name in ("cos", "sin"))
    return [half.join(3, half) for half in halves]


def cached(g, name, new, count=2):
    present = g.input(name, "batch", count, "past", 8).join(2, new)
    g.output(present)
    return present


def repeated(x):
    sizes = x.size(0), x.size(2)
    return x.unsqueeze(2).expand(1, 1, 2, 1, 1).reshape(sizes[0], 4, sizes[1], 8)


@layer(attention=1)
def bare(g):
    q, k, v = (g.input(name, "batch", 2, "tokens" if name == "q" else "frames", 8) for name in "qkv")
    return together((scores(q, k) + g.input("bias", "batch", 1, "tokens", "frames")).Softmax() @ v)


@layer(attention=1)
def open_heads(g):
    q, k, v = (g.input(name, "batch", "heads", "tokens" if name == "q" else "frames", 8) for name in "qkv")
    return (scores(q, k) + g.input("bias", "batch", "heads", 1, "frames")).Softmax() @ v


@layer(attention=1)
def encoder(g):
    x, keep = hidden(g), g.input("keep", "batch", 1, 1, "tokens", dtype="bool")
    return x + g.linear(together(keep.where(scores(heads(x), heads(x)), -1e9).Softmax() @ heads(x)), 16, 16)


@layer(attention=1)
def one_source_for_several_beams(g):
    x, memory = hidden(g), hidden(g, "memory", "frames")
    s = scores(heads(x), heads(memory)) + g.input("bias", "batch", 1, 1, "frames")
    return together(s.Softmax() @ heads(memory))


@layer(attention=1)
def keys_of_an_encoder_handed_in(g):
    k, v = (g.input(name, "batch", 2, "frames", 8) for name in "kv")
    return together(scores(heads(hidden(g)), k).Softmax() @ v)


@layer(attention=1)
def keys_for_the_whole_batch(g):
    k, v = (g.input(name, 1, 2, "frames", 8) for name in "kv")
    return together(
        (scores(heads(hidden(g)), k) + g.input("bias", "batch", 1, "tokens", "frames")).Softmax() @ v
    )


@layer(attention=1)
def groups(g):
    x = hidden(g)
    s = scores(heads(x, 4), repeated(heads(x))) + g.input("bias", "batch", 4, "tokens", "tokens")
    return together(s.Softmax() @ repeated(heads(x)), 32)


@layer(attention=1)
def decoder_without_positions(g):
    x = hidden(g)
    k, v = (cached(g, name, heads(x)) for name in ("past_key", "past_value"))
    return together((scores(heads(x), k) + g.input("bias", "batch", 1, "tokens", "total")).Softmax() @ v)


@layer(attention=1, rotary=2)
def decoder(g):
    x, (cos, sin) = hidden(g), tables(g)
    k, v = cached(g, "past_key", turned(heads(x), cos, sin)), cached(g, "past_value", heads(x))
    s = scores(turned(heads(x, 4), cos, sin), repeated(k)) + g.input("bias", "batch", 1, "tokens", "total")
    return together(s.Softmax() @ repeated(v), 32)


@layer(attention=1, rotary=2)
def decoder_that_forces_its_batch(g):
    x, (cos, sin) = hidden(g), tables(g)
    k, v = cached(g, "past_key", turned(heads(x), cos, sin)), cached(g, "past_value", heads(x))
    s = scores(turned(heads(x, 4), cos, sin), repeated(k)) + g.input("bias", "batch", 1, "tokens", "total")
    y = (s.Softmax() @ repeated(v)).permute(0, 2, 1, 3)
    return x + g.linear(y.reshape(x.size(0), x.size(1), 32), 32, 16)


@layer(attention=1)
def one_prompt_for_the_whole_batch(g):
    x = hidden(g)
    k, v = (
        g.input(name, "batch", 2, "past", 8).expand(x.size(0), 1, 1, 1).join(2, heads(x)) for name in "kv"
    )
    return together(scores(heads(x), k).Softmax() @ v)


@layer(attention=1)
def keys_expanded_to_another_batch(g):
    x, other = hidden(g), hidden(g, "other")
    k, v = (heads(x).expand(other.size(0), 1, 1, 1) for _ in "kv")
    return together(scores(heads(x), k).Softmax() @ v)


@layer(attention=1)
def scale_and_guard_for_each_sequence(g):
    x, blind = hidden(g), g.input("blind", "batch", 1, "tokens", 1, dtype="bool")
    s = scores(heads(x), heads(x)) * g.input("scale", "batch", 1, "tokens", 1)
    return together(blind.where(0.0, s.Softmax() @ heads(x)))


@layer(attention=1)
def heads_folded_into_the_batch(g):
    x = hidden(g)
    q, k, v = (heads(x).reshape(-1, x.size(1), 8) for _ in "qkv")
    s = (q @ k.permute(0, 2, 1)).reshape(x.size(0), 2, x.size(1), x.size(1))
    s += g.input("bias", "batch", 1, "tokens", "tokens")
    return s.reshape(-1, x.size(1), x.size(1)).Softmax() @ v


@layer(attention=1)
def by_einsum_which_broadcasts_what_it_sums_over(g):
    q, k = g.input("q", "batch", "tokens", 2, 8), g.input("k", "batch", "frames", 2, 8)
    s = q.Einsum(k, equation="bqhd,bkhd->bhqk") + g.input("bias", "batch", 1, 1, "frames")
    return s.Softmax().Einsum(k.Tanh(), equation="bhqk,bkhd->bqhd")


@layer(attention=1)
def shape_of_the_scores_is_read(g):
    x, bias = hidden(g), g.input("bias", "batch", 1, "tokens", "tokens")
    s = scores(heads(x), heads(x)) + bias
    g.output(s.Shape(dtype="int64").to("float32"))
    return together(s.Softmax() @ heads(x))


@layer(rotary=1)
def rotary(g):
    return turned(g.input("x", "batch", 2, "tokens", 8), *tables(g))


@layer(norm=1)
def norm_expanded_by_another_input(g):
    x, other = hidden(g), hidden(g, "other")
    return x / x.reduce("L2").Max(1e-6).expand(other.size(0), x.size(1), 16)


@layer(norm=1, activation=1)
def residual_and_gate(g):
    x = norms.NORMS["rms"](
        g.linear(hidden(g), 16, norms.WIDTH) + g.input("skip", "batch", "tokens", norms.WIDTH)
    )
    gate = g.linear(x, norms.WIDTH, 16)
    return g.linear(gate * gate.Sigmoid() * hidden(g, "up"), 16, 16) + hidden(g, "residual")


def shapes_of(model):
    """The inputs' shapes, with each open size at 0, and with any of the inputs that have it set apart."""
    declared = {
        value.name: [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in model.graph.input
    }

    def shapes(sizes, name=None, inputs=(), own=1):
        sizes = sizes | {"total": sizes["past"] + sizes["tokens"]}
        return {
            value: [own if size == name and value in inputs else sizes.get(size, size) for size in dims]
            for value, dims in declared.items()
        }

    yield shapes(USUAL)
    for name in USUAL:
        having = [value for value, dims in declared.items() if name in dims]
        if having:
            yield shapes(USUAL | {name: 0})
        for some in (x for count in range(1, len(having) + 1) for x in combinations(having, count)):
            yield shapes(USUAL, name, some)
            yield shapes(USUAL, name, some, 7)
            yield shapes(USUAL | {name: 1}, name, some, USUAL[name])
    yield shapes(USUAL | {"past": 0}, "batch", [value for value, dims in declared.items() if "past" in dims])


def runs_of(model):
    """The feeds on which the original runs, with its results."""
    loaded, random = session(without_names(model)), np.random.default_rng(0)
    types = {x.name: helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type) for x in model.graph.input}
    # onnxruntime's Einsum ends the process on an empty size.
    least = int("Einsum" in {node.op_type for node in model.graph.node})
    for shapes in {repr(x): x for x in shapes_of(model) if min(map(min, x.values())) >= least}.values():
        noise = {name: random.standard_normal(dims) for name, dims in shapes.items()}
        feed = {
            name: x > -0.5 if types[name].kind == "b" else x.astype(types[name]) for name, x in noise.items()
        }
        try:
            yield feed, loaded.run(None, feed)
        except Exception:  # onnxruntime's exceptions have no other common base.
            continue


def model_of(function, **settings):
    g = Expressions(**settings)
    g.output(function(g))
    return g.model()


def without_names(model):
    """onnxruntime reuses a buffer for a shape of the same names, and then fails if they are unequal."""
    nameless = deepcopy(model)
    for dim in (dim for value in nameless.graph.input for dim in value.type.tensor_type.shape.dim):
        dim.ClearField("dim_param")
    return nameless


@pytest.mark.parametrize(("opset", "weights"), [(13, "float"), (17, "int4")])
@pytest.mark.parametrize(("function", "counts"), LAYERS)
def test_a_fused_layer_runs_wherever_the_original_does(function, counts, opset, weights):
    model = model_of(function, opset=opset, weights=weights)
    runs = list(runs_of(model))
    assert len(runs) > 4
    for target in targets():
        result = fuser.fuse(without_names(model), target=target)
        assert not [x.reason for x in result.report.layers if x.status == "left"]
        if target == "fuser":
            assert {kind: len(fused(result.report.layers, kind)) for kind in counts} == counts
        for written in (result.model, fuser.unfuse(result.model).model):
            # Optimizing would let the products of unfused low-bit weights round their activations.
            loaded = session(written, written is result.model or weights == "float")
            for feed, wanted in runs:
                label = f"{target} {[list(x.shape) for x in feed.values()]}"
                try:
                    found = loaded.run(None, feed)
                except Exception as error:
                    pytest.fail(f"{label}: {error}")
                assert_close(found, wanted, TOLERANCE, message=str(label))


@pytest.mark.parametrize("target", ["fuser", "onnxruntime"])
@pytest.mark.parametrize("function", [decoder, decoder_without_positions, keys_of_an_encoder_handed_in])
def test_no_cache_is_copied_to_broadcast_it(function, target):
    written = fuser.fuse(model_of(function), target=target).model
    caches = {"k", "v", "past_key", "past_value", *(value.name for value in written.graph.output)}
    assert not [node for node in nodes(written) if node.op_type == "Expand" and node.input[0] in caches]


def test_nothing_is_broadcast_where_the_graph_forces_the_sizes():
    model = model_of(decoder_that_forces_its_batch)
    assert "MultiHeadAttention" in {node.op_type for node in nodes(fuser.fuse(model).model)}
    (ours,) = (x for x in nodes(fuser.fuse(model, target="fuser").model) if x.op_type == "TiledAttention")
    assert "broadcast" not in {attribute.name for attribute in ours.attribute}


CORE = "t = Transpose<perm=[0,1,3,2]>(k)  a = MatMul(q, t)  p = Softmax(a)  y = MatMul(p, v)"
BY_HEADS = "".join(f"{x}1 = Reshape({x}0, cut)  {x} = Transpose<perm=[0,2,1,3]>({x}1)  " for x in "qkv")
NAMED_BY_NUMBER = {
    "a fused node": "y = com.microsoft.MultiHeadAttention<num_heads=4>(q0, k0, v0)",
    "more heads": "cut = Constant<value_ints=[0,0,-1,16]>()" + BY_HEADS + CORE,
    "larger heads": "cut = Constant<value_ints=[0,0,4,-1]>()" + BY_HEADS + CORE,
    "a norm": """last = Constant<value_ints=[-1]>()  e = Constant<value_float=0.001>()  a = Mul(q0, q0)
        m = ReduceMean(a, last)  n = Add(m, e)  r = Sqrt(n)  y = Div(q0, r)""",
}


@pytest.mark.parametrize("name", NAMED_BY_NUMBER)
def test_a_size_whose_name_is_a_number_may_be_another(name):
    names, random = ["q0", "k0", "v0"], np.random.default_rng(0)
    inputs = ", ".join(f'float[batch,tokens,"64"] {x}' for x in names)
    feeds = [{x: random.standard_normal((2, 3, width), np.float32) for x in names} for width in (64, 128)]
    fused_alike(parsed(f"({inputs}) => (float[] y) {{ {NAMED_BY_NUMBER[name]} }}"), feeds=feeds)


def test_a_size_that_is_taken_from_its_name_may_grow_by_whole_heads():
    model = parsed(f"""(float[batch,tokens,"64"] x, float[count,16] more) => (float[] y, float[] z)
        <int64[2] rows = {{-1, 16}}, int64[4] cut = {{0, 0, -1, 16}}> {{
        r = Reshape(x, rows)  z = Add(r, more)
        h = Reshape(x, cut)  q = Transpose<perm=[0,2,1,3]>(h)  k = Neg(q)  v = Abs(q)  {CORE} }}""")
    noise = np.random.default_rng(0).standard_normal
    feeds = [{"x": noise((2, 3, width), "f4"), "more": noise((1, 16), "f4")} for width in (64, 128)]
    fused_alike(model, feeds=feeds)
