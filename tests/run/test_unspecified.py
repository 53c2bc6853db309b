"""What GroupQueryAttention leaves unspecified is not compared, and all else is."""

import numpy as np
import pytest
from onnx import numpy_helper

import fuser
from fuser.run.verify.unspecified import COMPUTES_PADDING
from tests.run.builders import parsed

pytestmark = pytest.mark.slow

WINDOW, WINDOWED_CACHE = ", local_window_size=4", ", local_window_size=4, sliding_window_cache=1"


def decoder(attributes, output="Identity(attended)", keys="Identity(written)", nodes=""):
    """A row has as many keys as its mask has ones. `spare` is true at each new token past those."""
    model = parsed(f"""(int64[b, s] ids, int64[b, t] attention_mask, float[b, 2, p, 8] u, float[b, 2, p, 8] v)
        => (float[b, s, 16] y, float[b, 2, ?, 8] keys, float[b, 2, ?, 8] values)
        <int64[1] axis = {{1}}, int64 zero = {{0}}, int64 one = {{1}}, int64[1] third = {{2}},
         int64 two = {{2}}, int64[3] by_row = {{-1, 1, 1}}, float other = {{9}}, float nan = {{nan}}> {{
        x = Gather(table, ids)  count = ReduceSum(attention_mask, axis)  last = Sub(count, one)
        lasts = Cast<to=6>(last)  sizes = Shape(attention_mask)  t = Gather(sizes, one)  total = Cast<to=6>(t)
        attended, written, values =
            com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2 {attributes}>(
                x, x, x, u, v, lasts, total)
        shape = Shape(ids)  s = Gather(shape, one)  steps = Range(zero, s, one)
        after = Greater(steps, last)  spare = Unsqueeze(after, third)  {nodes}
        y = {output}  keys = {keys} }}""")
    table = np.random.default_rng(0).standard_normal((50, 16), "f")
    model.graph.initializer.append(numpy_helper.from_array(table, "table"))
    return model


def cache_from(first):
    """With other numbers in the rows from `first` on."""
    nodes = f"""room = Shape(written)  size = Gather(room, two)  range = Range(zero, size, one)
        rows = Unsqueeze(range, axis)  first = {first}  firsts = Reshape(first, by_row)
        each = Unsqueeze(firsts, axis)  beyond = GreaterOrEqual(rows, each)"""
    return {"nodes": nodes, "keys": "Where(beyond, other, written)"}


def test_padding_is_free_only_with_a_window_and_must_stay_finite():
    found = fuser.verify(decoder(WINDOW), decoder(WINDOW, "Where(spare, other, attended)"))
    assert found.passed and "unspecified" in found.notes[-1]
    assert fuser.verify(decoder(""), decoder("", "Where(spare, other, attended)")).passed != COMPUTES_PADDING
    assert "NaN" in fuser.verify(decoder(WINDOW), decoder(WINDOW, "Where(spare, nan, attended)")).summary


def test_a_fault_at_the_last_real_token_of_a_padded_row_is_caught():
    nodes = (
        "at = Equal(steps, last)  short = Less(count, s)  both = And(at, short)  bad = Unsqueeze(both, third)"
    )
    found = fuser.verify(decoder(WINDOW), decoder(WINDOW, "Where(bad, other, attended)", nodes=nodes))
    assert not found.passed and not found.inconclusive


def test_a_window_is_converted():
    result = fuser.fuse(decoder(WINDOW), target="fuser", check=True)
    assert result.verification.passed
    assert not fuser.verify(decoder(", local_window_size=5"), result.model).passed


def test_a_cache_is_compared_up_to_each_rows_length():
    assert fuser.verify(decoder(""), decoder("", **cache_from("Identity(count)"))).passed
    assert not fuser.verify(decoder(""), decoder("", **cache_from("Identity(last)"))).passed


@pytest.mark.parametrize(("fewer", "passes"), [(0, True), (1, False)])
def test_a_windowed_cache_is_compared_as_far_as_it_is_filled(fewer, passes):
    original = decoder(WINDOWED_CACHE)
    if "Unrecognized attribute" in fuser.verify(decoder(WINDOW), original).summary:
        pytest.skip("this onnxruntime has no windowed cache")
    # With 7 places and a window of 4, it drops 4 rows at a time.
    held = f"""Constant<value_int=4>()  round = Mod(count, first)  kept = Add(first, round)
        held = Min(count, kept)  less = Constant<value_int={fewer}>()  start = Sub(held, less)"""
    changes = cache_from(held)
    changes["nodes"] = changes["nodes"].replace("Reshape(first,", "Reshape(start,")
    found = fuser.verify(original, decoder(WINDOWED_CACHE, **changes))
    assert found.passed == passes and any(run.startswith("ids:1,70") for run in found.runs)
