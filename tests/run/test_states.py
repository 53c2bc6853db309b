"""What a model carries from step to step: states, caches that do not grow, and an encoder's output."""

import numpy as np
import pytest
from onnx import numpy_helper

import fuser
from fuser.run.inputs.feeds import Feeder
from fuser.run.inputs.sizing import StepSizes
from fuser.run.measured import MeasuredModel
from fuser.run.verify.cases import LONG
from matchers.interface.states import StateKind
from tests.run.builders import parsed


def with_weights(text, **shapes):
    model, random = parsed(text), np.random.default_rng(0)
    for name, shape in shapes.items():
        model.graph.initializer.append(numpy_helper.from_array(random.standard_normal(shape, "f"), name))
    return model


def longest(found):
    return max(int(run.split()[0].split(",")[1]) for run in found.runs)


def hybrid(width=3, joined="past_conv, turned"):
    return with_weights(
        f"""(int64[b, s] ids, float[b, 1536, {width}] past_conv, float[b, 2, 96, 4] past_recurrent,
             float[b, 1, p, 1536] past_key)
        => (float[b, 1536, ?] y, float[b, 1536, 3] present_conv, float[b, 2, 96, 4] present_recurrent,
            float[b, 1, ?, 1536] present_key)
        <int64[1] one = {{1}}, int64[1] last = {{-1}}, int64[1] start = {{-3}}, int64[1] end = {{9999}}> {{
            x = Gather(table, ids)  turned = Transpose<perm=[0, 2, 1]>(x)
            joined = Concat<axis=2>({joined})  y = Conv<group=1536>(joined, kernel)
            present_conv = Slice(joined, start, end, last)  present_recurrent = Tanh(past_recurrent)
            key = Unsqueeze(x, one)  present_key = Concat<axis=2>(past_key, key) }}""",
        table=(9, 1536),
        kernel=(1536, 1, 4),
    )


@pytest.mark.slow
@pytest.mark.parametrize("width", [3, "w"])
def test_a_state_has_no_axis_of_tokens(width):
    feeder = Feeder(MeasuredModel(hybrid(width), "model", None))
    assert [x.kind for x in feeder.interface.states] == [
        StateKind.TAIL,
        StateKind.RECURRENT,
        StateKind.GROWING,
    ]
    assert [feeder.fit(StepSizes(1, 2, past)).past for past in (0, 7)] == [0, 7]
    found = fuser.verify(hybrid(width), hybrid(width))
    assert found.passed and not found.notes and longest(found) == LONG
    assert not fuser.verify(hybrid(width), hybrid(width, "turned, past_conv")).passed


@pytest.mark.parametrize(("dims", "axis"), [("1536, 3", 2), ("3, 1536", 1)])
def test_a_tail_that_no_convolution_reads_is_a_state_too(dims, axis):
    model = parsed(f"""(float[b, {dims}] past_tail, float[b, 1, p, 8] past_key, float[b, 1, s, 8] x)
        => (float[b, ?, ?] y, float[b, 1, ?, 8] present_key)
        {{ y = Concat<axis={axis}>(past_tail, past_tail)  key = Neg(x)
           present_key = Concat<axis=2>(past_key, key) }}""")
    assert Feeder(MeasuredModel(model, "model", None)).fit(StepSizes(1, 2, 7)).past == 7


def static(capacity, place="Add(steps, count)"):
    return with_weights(
        f"""(int64[b, s] ids, bool[b, 1, s, {capacity}] shown, float[b, 1, {capacity}, 8] u, int64 count)
        => (float[b, 1, s, 8] y, float[b, 1, {capacity}, 8] v)
        <int64[1] at = {{1}}, int64 zero = {{0}}, int64 one = {{1}}, float low = {{-1e9}}> {{
            x = Gather(table, ids)  q = Unsqueeze(x, at)  sizes = Shape(ids)  s = Gather(sizes, one)
            steps = Range(zero, s, one)  places = {place}  index = Unsqueeze(places, at)
            old = Transpose<perm=[2, 1, 0, 3]>(u)  new = Transpose<perm=[2, 1, 0, 3]>(q)
            written = ScatterND(old, index, new)  v = Transpose<perm=[2, 1, 0, 3]>(written)
            keys = Transpose<perm=[0, 1, 3, 2]>(v)  scores = MatMul(q, keys)
            masked = Where(shown, scores, low)  weights = Softmax(masked)  y = MatMul(weights, v) }}""",
        table=(9, 8),
    )


@pytest.mark.slow
@pytest.mark.parametrize("capacity", [4096, "c"])
def test_a_static_cache_is_written_after_its_past_and_its_size_is_no_past(capacity):
    arrays = Feeder(MeasuredModel(static(capacity), "model", None)).feed(StepSizes(1, 2, 5)).arrays
    assert arrays["count"] == 5 and arrays["shown"].sum(-1).ravel().tolist() == [6, 7]
    assert arrays["shown"].shape[-1] == arrays["u"].shape[2] > 7
    found = fuser.verify(static(capacity), static(capacity))
    assert found.passed and not found.notes and longest(found) == LONG
    assert not fuser.verify(static(capacity), static(capacity, "Add(steps, zero)")).passed


def test_a_case_that_is_too_long_for_the_original_is_shortened():
    def model(limit):
        return with_weights(
            f"""(int64[b, s] ids) => (float[b, s, 4] y)
            <int64 zero = {{0}}, int64 one = {{1}}, int64 most = {{{limit}}}>
            {{ sizes = Shape(ids)  s = Gather(sizes, one)  steps = Range(zero, s, one)  at = Min(steps, most)
               word = Gather(words, ids)  place = Gather(places, at)  y = Add(word, place) }}""",
            words=(9, 4),
            places=(40, 4),
        )

    assert longest(fuser.verify(model(99), model(99))) == LONG // 2
    assert not fuser.verify(model(99), model(30)).passed
