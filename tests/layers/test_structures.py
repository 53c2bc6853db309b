"""Layers whose tensors have unusual axes, or are shared with something else."""

import numpy as np
import pytest

from tests.layers import norms, rotaries
from tests.layers.building import Expressions
from tests.layers.comparing import assert_all_fused, feeds_of, fused, fused_alike
from tests.layers.composing import spelled
from tests.layers.scores import lowest

ATTENTIONS = []


def attention(function):
    ATTENTIONS.append(function)
    return function


def heads(x, count=3):
    return x.g.linear(x, 24, count * 8).reshape(0, 0, count, 8).permute(0, 2, 1, 3)


def logits(x, keys=None):
    return heads(x) @ (keys or heads(x)).permute(0, 1, 3, 2) * 0.3


def masked(s, keep):
    return s + keep.unsqueeze(1, 2).where(s.g.constant(0, s.dtype), lowest(s))


def model_of(function, **settings):
    g = Expressions(**settings)
    x, mask = g.input("x", "batch", "tokens", 24), g.input("mask", "batch", "tokens", dtype="int64")
    g.output(function(x, mask.to("bool")))
    return g.model()


@attention
def one_head_without_an_axis(x, keep):
    return keep.unsqueeze(1).where(x @ x.permute(0, 2, 1) * 0.1, -1e9).Softmax() @ x


@attention
def no_batch(x, keep):
    rows = x.reshape(-1, 24)
    return (x.g.linear(rows, 24, 24) @ rows.Transpose() / 5.0).Softmax() @ x.g.linear(rows, 24, 7)


@attention
def one_key_head_by_broadcasting(x, keep):
    return masked(logits(x, heads(x, 1)), keep).Softmax() @ heads(x, 1)


@attention
def one_key_head_but_values_for_each(x, keep):
    return masked(logits(x, heads(x, 1)), keep).Softmax() @ heads(x)


@attention
def one_mixing_for_all_heads(x, keep):
    return masked(heads(x, 1) @ heads(x, 1).permute(0, 1, 3, 2) * 0.3, keep).Softmax() @ heads(x)


@attention
def learned_queries(x, keep):
    return masked(
        x.g.constant(x.g.noise(3, 4, 8) / 3) @ heads(x).permute(0, 1, 3, 2), keep
    ).Softmax() @ heads(x)


@attention
def one_query(x, keep):
    return masked(heads(x.cut(1, 0, 1)) @ heads(x).permute(0, 1, 3, 2), keep).Softmax() @ heads(x)


@attention
def learned_prefix(x, keep):
    k, v = (x.g.constant(x.g.noise(1, 3, 2, 8)).expand(x.size(0), 1, 1, 1).join(2, heads(x)) for _ in "kv")
    return logits(x, k).Softmax() @ v


@attention
def mask_for_batch_times_heads(x, keep):
    q, k, v = (heads(x).reshape(-1, x.size(1), 8) for _ in "qkv")
    hidden = keep.Not().unsqueeze(1, 2).expand(1, 3, 1, 1).reshape(-1, 1, x.size(1))
    return hidden.where(-np.inf, q @ k.permute(0, 2, 1)).Softmax() @ v


@attention
def mask_tiled_by_heads(x, keep):
    q, k, v = (x.g.op("Concat", *x.g.linear(x, 24, 24).split(2, 8, 8, 8), axis=0) for _ in "qkv")
    return keep.Tile(x.g.shape(3, 1)).unsqueeze(1).where(q @ k.permute(0, 2, 1), -(2.0**32)).Softmax() @ v


@attention
def five_axes(x, keep):
    q, k, v = (x.g.linear(x, 24, n * 8).reshape(0, 0, 2, n // 2, 8) for n in (6, 2, 2))
    s = q.Einsum(k.squeeze(3), equation="btkgh,bskh->bkgts") + x.g.noise(2, 3, 1, 1)
    return (
        keep.unsqueeze(1, 2, 3)
        .where(s, -2.38e38)
        .Softmax()
        .Einsum(v.squeeze(3), equation="bkgts,bskh->btkgh")
    )


@attention
def keys_before_queries(x, keep):
    s = heads(x).Einsum(heads(x), equation="bhid,bhjd->ijbh") * 0.3
    s -= 1e30 * keep.Not().to(x.dtype).Transpose().unsqueeze(0, 3)
    return s.Softmax(axis=1).Einsum(heads(x), equation="ijbh,bhjd->ibhd")


@attention
def shifted_windows(x, keep):
    windows = x.g.linear(x.reshape(-1, 24), 24, 4 * 5 * 24).reshape(-1, 5, 24)
    s = (logits(windows) + x.g.noise(1, 3, 5, 5)).reshape(-1, 4, 3, 5, 5)
    s += np.where(x.g.noise(1, 4, 1, 5, 5) > 0.5, -100, 0)
    return s.reshape(-1, 3, 5, 5).Softmax() @ heads(windows)


@attention
def over_channels(x, keep):
    return (heads(x).permute(0, 1, 3, 2) @ heads(x) * 0.1).Softmax() @ heads(x).permute(0, 1, 3, 2)


@attention
def image_with_channels_first(x, keep):
    q, k, v = (x.g.linear(x, 24, 24).permute(0, 2, 1).reshape(0, 3, 8, -1) for _ in "qkv")
    return (v @ (q.permute(0, 1, 3, 2) @ k * 0.3).Softmax().permute(0, 1, 3, 2)).reshape(0, 24, -1)


@attention
def two_products_added(x, keep):
    return masked((logits(x) + logits(x)) / 2.0, keep).Softmax() @ heads(x)


@attention
def scale_for_each_head(x, keep):
    return masked(logits(x) * x.g.noise(3, 1, 1), keep).Softmax() @ heads(x)


@attention
def scale_from_the_length(x, keep):
    return masked(logits(x) / x.size(1).to(x.dtype).Sqrt(), keep).Softmax() @ heads(x)


@attention
def divided_after_the_second_product(x, keep):
    s = masked(logits(x), keep)
    weights = (s - s.reduce("Max")).Exp()
    return weights @ heads(x) / weights.reduce("Sum")


@attention
def hidden_probabilities_zeroed(x, keep):
    hidden = keep.Not().unsqueeze(1, 2)
    return hidden.where(0.0, hidden.where(lowest(x), logits(x)).Softmax()) @ heads(x)


@attention
def zeroed_after_relative_positions(x, keep):
    hidden, relative = keep.Not().unsqueeze(1, 2), heads(x) @ x.g.noise(8, 64)
    s = logits(x) + relative.take(3, x.g.count(0, x.size(1))) / 3.0
    return hidden.where(0.0, hidden.where(lowest(x), s).Softmax()) @ heads(x)


@attention
def bare_exponentials_with_a_guard(x, keep):
    weights = masked(logits(x), keep).Exp()
    shares = weights / weights.reduce("Sum")
    return shares.test("IsNaN").where(0.0, shares) @ heads(x)


@attention
def result_zeroed_for_padding(x, keep):
    y = (masked(logits(x), keep).Softmax() @ heads(x)).permute(0, 2, 1, 3).reshape(0, 0, -1)
    return keep.unsqueeze(2).where(y, 0.0)


@attention
def keys_are_also_an_output(x, keep):
    keys = heads(x)
    x.g.output(keys)
    return masked(logits(x, keys), keep).Softmax() @ keys


@attention
def shape_of_the_scores_is_an_output(x, keep):
    s = masked(logits(x), keep)
    x.g.output(s.Shape(dtype="int64").to(x.dtype))
    return s.Softmax() @ heads(x)


@attention
def sizes_in_int32_as_tensorflow_has_them(x, keep):
    batch, tokens, _ = x.Shape(dtype="int64").to("int32").split(0, 1, 1, 1)

    def dense():
        rows = x.Reshape((batch * tokens).join(0, [24]).to("int64"))
        return x.g.linear(rows, 24, 24).Reshape(batch.join(0, tokens, [3, 8]).to("int64")).permute(0, 2, 1, 3)

    return masked(dense() @ dense().permute(0, 1, 3, 2), keep).Softmax() @ dense()


@attention
def less_the_logarithm_of_the_sum(x, keep):
    s = logits(x)
    return (s - s.reduce("LogSumExp")).Exp() @ heads(x)


@pytest.mark.slow
@pytest.mark.parametrize("function", ATTENTIONS)
def test_an_attention_with_unusual_axes_is_fused(function):
    assert_all_fused(fused_alike(model_of(function)), attention=1)


def test_a_float32_mask_in_a_float16_model_still_absorbs_the_scores():
    def layer(x, keep):
        return masked(logits(x).to("float32"), keep).Softmax().to("float16") @ heads(x)

    assert_all_fused(fused_alike(model_of(layer, dtype="float16")), attention=1)


@pytest.mark.slow
def test_a_mask_may_turn_out_to_have_a_batch_of_one():
    model = model_of(one_key_head_by_broadcasting)
    feeds = [feed | {"mask": feed["mask"][-1:]} for feed in feeds_of(model)]
    assert_all_fused(fused_alike(model, feeds=feeds), attention=1)


@pytest.mark.slow
def test_two_attentions_may_read_one_cache():
    g = Expressions()
    x = g.input("x", "batch", "tokens", 24)
    k, v = (g.input(name, "batch", 3, "past", 8).join(2, heads(x)) for name in ("past_key", "past_value"))
    first = (logits(x, k).Softmax() @ v).permute(0, 2, 1, 3).reshape(0, 0, -1)
    g.output(k, v, logits(first, k).Softmax() @ v)
    assert_all_fused(fused_alike(g.model(), thorough=True), attention=2)


@pytest.mark.slow
def test_queries_may_be_computed_from_the_cache():
    g = Expressions()
    x = g.input("x", "batch", "tokens", 24)
    k, v = (g.input(name, "batch", 3, "past", 8).join(2, heads(x)) for name in ("past_key", "past_value"))
    g.output(k, v, ((heads(x) + v.reduce("Mean", 2)) @ k.permute(0, 1, 3, 2)).Softmax() @ v)
    assert_all_fused(fused_alike(g.model()), attention=1)


@pytest.mark.slow
def test_probabilities_zeroed_by_another_mask_are_left():
    def layer(x, keep):
        return keep.unsqueeze(1, 3).where(keep.unsqueeze(1, 2).where(logits(x), -1e9).Softmax(), 0.0) @ heads(
            x
        )

    assert not fused(fused_alike(model_of(layer)), "attention")


def test_a_finite_mask_that_absorbs_the_logarithm_of_the_sum_is_left():
    def layer(x, keep):
        s = masked(logits(x), keep)
        return (s - s.reduce("LogSumExp")).Exp() @ heads(x)

    assert not fused(fused_alike(model_of(layer)), "attention")


def test_scores_that_are_their_own_bias_are_not_computed_twice():
    def layer(x, keep):
        s = logits(x)
        return (s + s).Softmax() @ heads(x)

    assert not fused(fused_alike(model_of(layer)), "attention")


def test_probabilities_zeroed_beside_a_second_mask_are_left():
    def layer(x, keep):
        hidden = keep.Not().unsqueeze(1, 2)
        s = masked(logits(x), keep.Not())
        return hidden.where(0.0, hidden.where(lowest(x), s).Softmax()) @ heads(x)

    assert not fused(fused_alike(model_of(layer)), "attention")


def test_sums_that_divide_other_rows_are_left():
    def layer(x, keep):
        weights = logits(x).Exp()
        return weights @ heads(x) / weights.reduce("Sum", 2).permute(0, 1, 3, 2)

    assert not fused(fused_alike(model_of(layer)), "attention")


@pytest.mark.slow
@pytest.mark.parametrize("spelling", ["rotate_half", "complex"])
def test_a_rotary_before_the_heads_are_moved_is_fused(spelling):
    def layer(x, keep):
        tables = rotaries.Tables(x.g.count(0, x.size(1)), 8, "stored", 2)
        q, k = (
            rotaries.rotary(y.reshape(0, 0, 3, 8), tables, 8, spelled(rotary=spelling)) for y in (x, x.Tanh())
        )
        return masked(q.Einsum(k, equation="bqhd,bkhd->bhqk"), keep).Softmax() @ heads(x)

    assert_all_fused(fused_alike(model_of(layer)), attention=1, rotary=2)


def test_tables_from_the_legacy_repeat_interleave_have_a_known_width():
    def layer(x, keep):
        g, repeats = x.g, x.g.constant([2] * 4, "int64")
        slots = g.op("Range", 0, repeats.reduce("Max", 0, keep=0), 1)
        places = slots.test("Less", repeats.unsqueeze(1)).NonZero(dtype="int64").Transpose()
        angles = (g.count(0, x.size(1)).to("float32") * g.noise(4, 1)).unsqueeze(1).expand(1, 2, 1)
        angles = angles.GatherND(places).Transpose()
        return rotaries.ROTARIES["every_two"](heads(x), lambda twice: (angles.Cos(), angles.Sin()))

    assert_all_fused(fused_alike(model_of(layer)), rotary=1)


@pytest.mark.parametrize("shape", [(5, 1), (5, 24), (2, 1, 24), (3, 1, 1, 24), (1, 1, 1, 1)], ids=str)
def test_a_gain_that_broadcasts_stays_outside_the_norm(shape):
    model = model_of(lambda x, keep: norms.NORMS["rms"](x) * x.g.noise(*shape), sizes="fixed")
    assert_all_fused(fused_alike(model), norm=1)


def test_a_statistic_that_broadcasts_sideways_is_no_norm():
    g = Expressions()
    x = g.input("x", 6, 6)
    g.output(x / ((x * x).reduce("Mean", keep=0) + 1e-4).Sqrt())
    assert not fused(fused_alike(g.model()), "norm")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_residual_before_a_norm_may_be_an_output(dtype):
    def layer(x, keep):
        x += x.g.linear(x, 24, 24) + x.g.noise(24)
        x.g.output(x)
        return norms.norm(x, spelled(norm="layer", gain="gain_bias", norm_type="float32"))

    assert_all_fused(fused_alike(model_of(layer, dtype=dtype), thorough=True), norm=1)


@pytest.mark.slow
def test_layers_after_strided_convolutions_are_checked_on_enough_samples():
    g = Expressions()
    x = g.input("x", "batch", 1, "samples")
    for channels, width, stride in ((1, 100, 20), (24, 16, 16)):
        x = x.Conv(g.noise(24, channels, width) / 10, strides=[stride])
    x = norms.NORMS["layer"](x.permute(0, 2, 1))
    g.output(logits(x).Softmax() @ heads(x * x.Sigmoid()))
    feeds = [{"x": g.noise(2, 1, samples).astype(np.float32)} for samples in (400, 2000)]
    assert_all_fused(fused_alike(g.model(), feeds=feeds), attention=1, norm=1, activation=1)


def test_a_gate_that_broadcasts_stays_outside_the_activation():
    layers = fused_alike(model_of(lambda x, keep: x * x.Sigmoid() * x.g.linear(x, 24, 1)))
    assert [layer.description for layer in layers] == ["SiLU"]
