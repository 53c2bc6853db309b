"""Results that are marked as having a shared cache, a float16 cache or only the last logits."""

import pytest

import fuser
from fuser.run.bench.benchmark import bench
from tests.run.builders import saved
from tests.run.layers import (
    COUNTING,
    FAULTS,
    group_query,
    marked,
    spelled_out,
    with_half_cache,
    with_last_position,
)


def shared(**fault):
    return marked(group_query(**fault), "shared_cache")


def test_a_shared_cache_is_run_in_one_buffer_and_plainly():
    found = fuser.verify(spelled_out(), shared())
    assert found.passed, found.summary
    for shapes in ("a:2,9 m:2,9", "a:1,5 m:1,14", "a:1,1 m:1,8"):  # a prompt, a chunk, a token
        assert any(run.startswith(shapes) and "shared cache" in run for run in found.runs)
    assert any("shared cache" not in run for run in found.runs)


def test_without_the_mark_a_result_must_take_what_the_original_takes():
    refused = fuser.verify(spelled_out(), group_query(), input_shapes={"a": (2, 3)})
    assert not refused.passed and "unusable" in refused.summary


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault", ["mask dropped", "holes in the mask filled", "scale changed", "cache reversed"]
)
def test_faults_are_still_caught(fault):
    found = fuser.verify(spelled_out(), shared(**FAULTS[fault]))
    assert not found.passed and not found.inconclusive


@pytest.mark.slow
def test_a_length_that_is_read_from_the_buffer_is_caught():
    """In a plain run the buffer is as long as the past, and this is right."""
    fault = {"prepare": "room = Shape<start=2, end=3>(u) all = Add(room, new) end = Sub(all, axis_1)"}
    fault["lasts"] = "Expand(end, rows)"
    assert fuser.verify(group_query(), group_query(**fault)).passed
    assert not fuser.verify(group_query(), shared(**fault)).passed


def test_a_cache_that_grows_by_a_copy_cannot_carry_the_mark():
    assert "unusable" in fuser.verify(spelled_out(), marked(spelled_out(), "shared_cache")).summary


@pytest.mark.slow
def test_padded_positions_may_differ_only_under_the_mark():
    original, shapes = spelled_out(blind_rows=True), {"a": (1, 6)}
    assert fuser.verify(original, shared(), input_shapes=shapes).passed
    assert not fuser.verify(original, group_query(), input_shapes=shapes).passed


def test_an_attention_that_counts_its_mask_is_compared_as_far_as_it_counts():
    found = fuser.verify(group_query(**COUNTING), shared(**COUNTING))
    assert found.passed, found.summary


@pytest.mark.slow
def test_a_float16_cache_has_the_tolerance_of_float16():
    found = fuser.verify(spelled_out(), with_half_cache(shared()))
    assert found.passed and found.tolerance.dtype == "float16", found.summary
    wrong = fuser.verify(spelled_out(), with_half_cache(shared(**FAULTS["cached heads swapped"])))
    assert wrong.first_divergence.node == "attention"


@pytest.mark.slow
def test_only_the_last_logits_are_compared_where_that_is_marked():
    def last(start=-1, **fault):
        return marked(with_last_position(group_query(**fault), start), "shared_cache", "last_logits")

    assert fuser.verify(spelled_out(), last()).passed
    assert fuser.verify(last(), last()).passed
    assert not fuser.verify(spelled_out(), last(start=0)).passed
    assert fuser.verify(spelled_out(), last(scale=0.2)).first_divergence.node == "attention"
    assert "has the shape" in fuser.verify(spelled_out(), with_last_position(shared())).summary


@pytest.mark.slow
def test_bench_shares_the_cache_wherever_a_model_allows(tmp_path):
    models = [spelled_out(), group_query(**COUNTING), with_half_cache(shared())]
    paths = [saved(model, tmp_path / f"{index}.onnx") for index, model in enumerate(models)]
    quick = {"rounds": 1, "turn_seconds": 0, "threads": 1}
    decode, prefill = bench(*paths, depth=(30,), prompt=512, profile=True, **quick).measurements
    assert [timing.shared_cache for timing in decode.timings] == [False, True, True]
    assert prefill.timings[1].inputs.startswith("a:1,512 m:1,542")
    assert not bench(*paths[1:2], share_cache=False, **quick).measurements[0].timings[0].shared_cache
