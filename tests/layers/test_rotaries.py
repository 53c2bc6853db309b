"""On `fuser` a rotary goes inside its attention, or the report says what keeps it out."""

import pytest

import fuser
from tests.layers import attentions, rotaries
from tests.layers.building import Expressions
from tests.layers.comparing import feeds_of, fused_alike
from tests.layers.composing import model_of, spelled
from tests.running import assert_close, run
from tests.weights.checking import nodes

pytestmark = pytest.mark.slow
HEADS, SIZE, WIDTH = 3, 8, 16


def heads(x, count=HEADS, size=SIZE):
    return x.g.linear(x, WIDTH, count * size).reshape(0, 0, count, size).permute(0, 2, 1, 3)


def frames_of(x):
    """Other tokens, of the same batch."""
    return x.cut(1, 0, 1).join(1, x.g.input("frames", "batch", "frames", WIDTH))


def turned(x, width=SIZE, spelling="rotate_half", start=0):
    """By the positions from `start` to the end of x."""
    positions = x.g.count(start, x.size(2).Add([start]))
    return rotaries.ROTARIES[spelling](x, rotaries.Tables(positions, width, "computed", 1))


def attend(q, k, v):
    q.g.output((q @ k.permute(0, 1, 3, 2)).Softmax(axis=-1) @ v)


def queries_alone(x):
    attend(turned(heads(x)), heads(y := frames_of(x)), heads(y))


def other_angles_for_the_keys(x):
    k, v = heads(y := frames_of(x)), heads(y)
    attend(turned(heads(x), start=3), turned(k), v)


def one_rotary_key_for_all_heads(x):
    plain, part = heads(x).split(3, 4, 4)
    shared = turned(heads(x, 1, 4), 4, "pairs_to_halves").expand(1, HEADS, 1, 1)
    k = x.g.input("past_key", "batch", HEADS, "past", SIZE).join(2, heads(x, size=4).join(3, shared))
    v = x.g.input("past_value", "batch", HEADS, "past", SIZE).join(2, heads(x))
    attend(plain.join(3, turned(part, 4, "pairs_to_halves")), k, v)
    x.g.output(k, v)


def a_prefix_that_is_split_off(x):
    q, k = heads(x), heads(x)
    lengths = x.g.shape(1, q.size(2) - [1])
    parts = (y.Split(lengths, axis=2, outputs=2) for y in (q, k))
    attend(*(prefix.join(2, turned(rest)) for prefix, rest in parts), heads(x))


def a_prefix_that_is_sliced_off(x):
    q, k = heads(x), heads(x)
    attend(*(y.cut(2, 0, 1).join(2, turned(y.cut(2, 1))) for y in (q, k)), heads(x))


def tokens_of_two_inputs(x):
    y = frames_of(x)
    attend(
        *(turned(heads(x)).join(2, heads(y), heads(y)) for _ in "qk"), heads(x).join(2, heads(y), heads(y))
    )


def a_factor_for_each_token(x):
    q = turned(heads(x)) * x.g.input("factor", "batch", 1, "tokens", 1)
    attend(q, turned(heads(x)), heads(x))


def fused_nodes_with_a_cache(x):
    positions = x.g.count(0, x.size(1)).expand(x.size(0), 1)
    tables = [x.g.constant(x.g.noise(64, 2)) for _ in range(2)]
    q, k, v = (x.g.linear(x, WIDTH, count * SIZE) for count in (4, 2, 2))
    q, k = (
        y.RotaryEmbedding(*tables, positions, num_heads=count, rotary_embedding_dim=4)
        for y, count in ((q, 4), (k, 2))
    )
    pasts = [x.g.input(name, "batch", 2, "past", SIZE) for name in ("past_key", "past_value")]
    x.g.output(*q.Attention(k, v, None, *pasts, q_num_heads=4, kv_num_heads=2, is_causal=1, outputs=3))


def images_that_share_an_axis(x):
    """The tokens of all images lie in one row, and are cut apart only after the rotary."""
    rows = x.reshape(1, -1, WIDTH)
    q, k, v = turned(heads(rows)), turned(heads(rows)), heads(rows)
    apart = (y.permute(0, 2, 1, 3).reshape(x.size(0), x.size(1), HEADS, SIZE) for y in (q, k, v))
    attend(*(y.permute(0, 2, 1, 3) for y in apart))


def a_norm_after_it(x):
    attend(turned(heads(x)).MeanVarianceNormalization(axes=[3]), heads(x), heads(x))


def returned_keys(x):
    attend(turned(heads(x)), k := turned(heads(x)), heads(x))
    x.g.output(k)


def features_in_the_middle(x):
    first, middle, last = heads(x).split(3, 2, 4, 2)
    attend(first.join(3, turned(middle, 4), last), heads(x), heads(x))


def angles_for_each_head(x):
    tables = [x.g.input(name, "batch", HEADS, "tokens", SIZE) for name in ("cos", "sin")]
    q = heads(x)
    attend(q * tables[0] + (-q.cut(3, 4)).join(3, q.cut(3, 0, 4)) * tables[1], heads(x), heads(x))


def built(layer):
    g = Expressions(opset=23)
    layer(g.input("x", "batch", "tokens", WIDTH))
    return g.model()


@pytest.mark.parametrize(
    "layer",
    [
        queries_alone,
        other_angles_for_the_keys,
        one_rotary_key_for_all_heads,
        a_prefix_that_is_split_off,
        a_prefix_that_is_sliced_off,
        tokens_of_two_inputs,
        a_factor_for_each_token,
        fused_nodes_with_a_cache,
        images_that_share_an_axis,
    ],
)
def test_a_rotary_goes_inside_its_attention(layer):
    layers = fused_alike(model := built(layer), thorough=True)
    assert {(x.kind, x.operator, x.reason) for x in layers} == {
        (kind, "TiledAttention", None) for kind in ("attention", "rotary")
    }
    assert not {x.op_type for x in nodes(fuser.fuse(model, target="fuser").model)} & {"Rotary", "Split"}


@pytest.mark.parametrize("layer", [other_angles_for_the_keys, one_rotary_key_for_all_heads])
def test_such_an_attention_can_be_fused_again_for_stock_onnxruntime(layer):
    feed = list(feeds_of(model := built(layer)))[2]
    stock = fuser.fuse(fuser.fuse(model, target="fuser").model).model
    assert "ai.fuser" not in {node.domain for node in nodes(stock)}
    assert_close(run(stock, feed), run(model, feed))


def test_a_cache_of_fixed_sizes_still_grows_beside_tables_for_the_queries():
    """In a branch, onnxruntime allocates each output by the shape that the kernel declares."""
    fused_alike(
        model_of(
            attentions.attention,
            spelled(sizes="fixed", place="branch", tables="stored", cache="tokens_first"),
        )
    )


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (a_norm_after_it, "MeanVarianceNormalization"),
        (returned_keys, "not read by one attention alone"),
        (features_in_the_middle, "neither the first nor the last"),
        (angles_for_each_head, "differ between the heads"),
    ],
)
def test_a_rotary_that_stays_has_a_reason(layer, words):
    (stays,) = (x for x in fused_alike(built(layer)) if x.operator == "Rotary")
    assert words in stays.reason.message
