"""Every form of cache, generating with bound buffers beside the original."""

import numpy as np
import onnx
import pytest

import fuser
from fuser.layers.attention.signature import In
from tests.models.exports import FOLDER, TARGETS, assert_same, assert_settled
from tests.models.generating import assert_generates_alike
from tests.run.builders import parsed
from tests.running import session
from tests.weights.checking import nodes, operators

pytestmark = pytest.mark.slow

GROWING = "k = Concat<axis=2>(pk, h)  v = Concat<axis=2>(pv, g)"
PLACES = """count = Shape<start=1>(input_ids)  n = Squeeze(count)  steps = Range(zero, n, one)
    places = Add(steps, start)"""
SCATTERS = {
    "elements": """column = Unsqueeze(places, first)  size = Shape(h)  picks = Expand(column, size)
        k = ScatterElements<axis=2>(pk, picks, h)  v = ScatterElements<axis=2>(pv, picks, g)""",
    "index_copy": """column = Unsqueeze(places, first)  whole = Shape(pk)  many = Shape(places)
        size = ScatterElements(whole, second, many)  picks = Expand(column, size)
        k = ScatterElements<axis=2>(pk, picks, h)  v = ScatterElements<axis=2>(pv, picks, g)""",
    "transposed": "picks = Unsqueeze(places, first)"
    + "".join(
        f""" {x}1 = Transpose<perm=[2,0,1,3]>(p{x})  {x}2 = Transpose<perm=[2,0,1,3]>({new})
        {x}3 = ScatterND({x}1, picks, {x}2)  {x} = Transpose<perm=[1,2,0,3]>({x}3)"""
        for x, new in ("kh", "vg")
    ),
    "coordinates": """batch = Shape<end=1>(h)  m = Squeeze(batch)  rows = Range(zero, m, one)
        lead = Shape<end=3>(h)  size = Concat<axis=0>(lead, first)
        axes = Constant<value=int64[3]{1,2,3}>()  row = Unsqueeze(rows, axes)  c0 = Expand(row, size)
        head = Constant<value=int64[2,1,1]{0,1}>()  c1 = Expand(head, size)
        column = Unsqueeze(places, first)  c2 = Expand(column, size)  picks = Concat<axis=3>(c0, c1, c2)
        k = ScatterND(pk, picks, h)  v = ScatterND(pv, picks, g)""",
}


def attending(query, result, keys="k", values="v", bias=""):
    masked = f"Add({result}s, {bias})" if bias else f"Identity({result}s)"
    return f"""{result}t = Transpose<perm=[0,1,3,2]>({keys})  {result}s = MatMul({query}, {result}t)
        {result}m = {masked}  {result}p = Softmax({result}m)  {result} = MatMul({result}p, {values})"""


def decoder(body, inputs="", outputs=""):
    """`body` makes `y` and the presents `k` and `v` of the pasts and of the new `h` and `g`."""
    model = parsed(f"""(int64[b,s] input_ids, float[b,2,p,8] pk, float[b,2,p,8] pv {inputs})
        => (float[b,s,64] logits, float[b,2,t,8] k, float[b,2,t,8] v {outputs})
        <int64[4] apart = {{0,0,2,8}}, int64[3] flat = {{0,0,16}}, int64 zero = {{0}}, int64 one = {{1}},
         int64[1] first = {{1}}, int64[1] second = {{2}}, int64[1] back = {{-3}}, int64[1] end = {{999}},
         float none = {{0}}, float lowest = {{-3e38}}> {{
        x = Gather(words, input_ids)  r = Reshape(x, apart)  h = Transpose<perm=[0,2,1,3]>(r)  g = Sin(h)
        {body}
        z = Transpose<perm=[0,2,1,3]>(y)  joined = Reshape(z, flat)
        logits = MatMul(joined, head_weight) }}""")
    random = np.random.default_rng(0)
    for name, shape in {"words": (64, 16), "head_weight": (16, 64), "mixer": (8, 8)}.items():
        weight = random.standard_normal(shape, np.float32) / 2
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return model


def static(write):
    body = f"{PLACES} {write} bias = Where(mask, none, lowest) {attending('h', 'y', bias='bias')}"
    return decoder(body, ", bool[b,1,s,p] mask, int64 start")


def attentions(model):
    return [node for node in nodes(model) if node.op_type == "TiledAttention"]


def shared(model, target="fuser", **options):
    result = fuser.fuse(model, target=target, shared_cache=True, **options)
    assert_generates_alike(model, result.model, tolerance=2e-2 if "cache_type" in options else 2e-4)
    return result


@pytest.mark.parametrize("target", TARGETS)
def test_without_a_mask_an_input_tells_the_length(target):
    result = shared(decoder(GROWING + attending("h", "y")), target)
    assert result.model.graph.input[-1].name == "past_sequence_length"
    assert_settled(result, target=target, shared_cache=True)


def unmasked():
    turned = """f = Cast<to=1>(position_ids)  axes = Constant<value=int64[2]{1,3}>()  a = Unsqueeze(f, axes)
        e = Mul(a, a)  c = Cos(e)  q = Mul(h, c)"""
    return decoder(turned + GROWING + attending("q", "y"), ", int64[b,s] position_ids")


@pytest.mark.parametrize("target", TARGETS)
def test_positions_may_start_anywhere_and_differ_in_a_batch(target):
    result = fuser.fuse(unmasked(), target=target, shared_cache=True).model
    assert_generates_alike(unmasked(), result, offset=np.array([[2], [5]]))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["optimum_t5", "optimum_whisper"])
def test_a_merged_decoder_writes_its_prompt_and_its_steps_into_the_buffers(name, target):
    result = shared(onnx.load(FOLDER.parent / "pairs" / name / "decoder_model_merged.onnx"), target)
    assert_settled(result, target=target, shared_cache=True)


def test_a_merged_decoder_converts_its_cache_in_both_branches():
    shared(onnx.load(FOLDER.parent / "pairs/optimum_t5/decoder_model_merged.onnx"), cache_type="float16")


@pytest.mark.parametrize("options", [{"target": "onnxruntime"}, {}, {"cache_type": "float16"}])
def test_a_second_layer_reads_the_first_ones_cache(options):
    model = decoder(GROWING + attending("h", "q") + attending("q", "y"))
    result = shared(model, **options).model
    assert all(node.input[In.PAST_KEY] for node in attentions(result))
    assert_generates_alike(model, fuser.unfuse(result).model, tolerance=2e-2, bindings=[False])


@pytest.mark.parametrize("options", [{}, {"cache_type": "float16"}])
def test_a_cache_that_is_projected_before_it_is_read(options):
    model = decoder(f"{GROWING} wide = MatMul(k, mixer) {attending('h', 'y', 'wide')}")
    assert any("copied to be read" in note for note in shared(model, **options).report.notes)


def test_a_cast_that_changes_nothing_does_not_copy_the_buffer():
    body = "joint = Concat<axis=2>(pk, h)  k = Cast<to=1>(joint)  v = Concat<axis=2>(pv, g)"
    (node,) = attentions(shared(decoder(body + attending("h", "y", "joint"))).model)
    assert node.output[1:] == ["k", "v"]


@pytest.mark.parametrize("target", TARGETS)
def test_a_tail_beside_the_cache_stays_as_it_is(target):
    body = """longer = Concat<axis=1>(tail, x)  next = Slice(longer, back, end, first)
        mean = ReduceMean(next, first)  spread = Unsqueeze(mean, first)  wide = Reshape(spread, apart)
        term = Transpose<perm=[0,2,1,3]>(wide)  q = Add(h, term)"""
    shared(
        decoder(body + GROWING + attending("q", "y"), ", float[b,3,16] tail", ", float[b,3,16] next"), target
    )


@pytest.mark.parametrize("form", SCATTERS)
def test_a_static_cache_goes_inside_its_attention(form):
    model = static(SCATTERS[form])
    result = fuser.fuse(model, target="fuser").model
    assert attentions(result)[0].input[In.PLACES] and not any("Scatter" in op for op in operators(result))
    assert_generates_alike(model, result, padding=2)
    assert_same(model, fuser.unfuse(result).model)
    shared(model, "onnxruntime")


@pytest.mark.parametrize("form", SCATTERS)
@pytest.mark.parametrize("target", TARGETS)
def test_an_input_may_give_any_places_within_a_static_cache(form, target):
    body = f"{SCATTERS[form]} bias = Where(mask, none, lowest) {attending('h', 'y', bias='bias')}"
    model = decoder(body, ", bool[b,1,s,p] mask, int64[s] places")
    result = session(fuser.fuse(model, target=target, shared_cache=True).model)
    random = np.random.default_rng(0)
    feed = {name: random.standard_normal((2, 2, 12, 8), np.float32) for name in ("pk", "pv")}
    feed |= {"input_ids": random.integers(0, 64, (2, 4)), "mask": random.random((2, 1, 4, 12)) < 0.7}
    feed["places"] = np.array([7, 0, -1, 7])
    for found, expected in zip(result.run(None, feed), session(model).run(None, feed), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-4)
    with pytest.raises(Exception, match=r"places|out of data bounds"):
        result.run(None, feed | {"places": np.array([0, 1, 2, 12])})


def test_a_scatter_that_swaps_the_heads_stays():
    model = static(SCATTERS["coordinates"].replace("{0,1}", "{1,0}"))
    result = shared(model).model
    assert operators(result)["ScatterND"] == 2


@pytest.mark.parametrize("options", [{}, {"cache_type": "float16"}])
def test_a_flat_static_cache_with_a_start_for_each_row(options):
    model = decoder(
        """xg = Sin(x)  k = TensorScatter<axis=1>(pk, x, starts)
        v = TensorScatter<axis=1>(pv, xg, starts)
        a = Attention<q_num_heads=2, kv_num_heads=2, is_causal=1>(x, k, v, , , , lengths)
        parts = Reshape(a, apart)  y = Transpose<perm=[0,2,1,3]>(parts)""",
        ", int64[b] starts, int64[b] lengths",
    )
    model.opset_import[0].version = 24
    for value in (*model.graph.input[1:3], *model.graph.output[1:]):
        value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, onnx.TensorProto.FLOAT, ["b", 12, 16]))
    result = shared(model, **options).model
    assert "TensorScatter" not in operators(result)
    assert_generates_alike(model, fuser.unfuse(result).model, tolerance=2e-2, bindings=[False])


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (
            """all_k = Concat<axis=2>(pk, h)  all_v = Concat<axis=2>(pv, g)
            k = Slice(all_k, back, end, second)  v = Slice(all_v, back, end, second)"""
            + attending("h", "y", "all_k", "all_v"),
            "trims the cache 'pk' to a window",
        ),
        (
            f"{GROWING} sum = ReduceSum(pk, second) q = Add(h, sum) {attending('q', 'y')}",
            "before it is written",
        ),
    ],
    ids=["trimmed", "read before"],
)
def test_a_cache_that_cannot_be_one_buffer_is_refused_with_its_cause(body, reason):
    with pytest.raises(fuser.FuserError, match=reason):
        fuser.fuse(decoder(body), target="fuser", shared_cache=True)


@pytest.mark.parametrize("name", ["gemma4_text", "llama_static", "lfm2", "deepseek_v3"])
def test_recent_architectures_in_a_padded_batch(shared_models, name):
    model = onnx.load(shared_models / "modern" / f"transformers_{name}.onnx")
    assert_generates_alike(model, fuser.fuse(model, target="fuser", shared_cache=True).model, padding=2)
