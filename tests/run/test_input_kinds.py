"""Kinds and sizes come from what the graph does with an input. The names here say nothing."""

import itertools

import numpy as np
import pytest
from onnx import numpy_helper

import fuser
from fuser.run.inputs.feeds import Feeder, Variation
from fuser.run.inputs.sizing import StepSizes
from fuser.run.measured import MeasuredModel
from matchers.interface.inputs import InputKind
from tests.run.builders import parsed
from tests.run.layers import WORDS, group_query, spelled_out


def feeder(model, **weights):
    model.graph.initializer.extend(
        numpy_helper.from_array(np.ones(shape, np.float32), name) for name, shape in weights.items()
    )
    return Feeder(MeasuredModel(model, "model", None))


@pytest.mark.parametrize("layer", [spelled_out, group_query])
def test_a_decoder_is_understood_without_names_or_declared_sizes(layer):
    made = feeder(layer())
    assert [spec.kind for spec in made.interface.inputs] == [
        InputKind.TOKENS,
        InputKind.MASK,
        InputKind.STATE,
        InputKind.STATE,
    ]
    assert list(made.interface.presents.values()) == ["keys", "values"]
    arrays = made.feed(StepSizes(3, 40, 5)).arrays
    assert [array.shape for array in arrays.values()] == [(3, 40), (3, 45), (3, 2, 5, 16), (3, 2, 5, 16)]
    assert arrays["a"].max() == WORDS - 1


def test_padding_is_on_the_left_on_the_right_and_in_holes():
    mask = feeder(spelled_out()).feed(StepSizes(3, 8), Variation(padding=0)).arrays["m"]
    assert mask.tolist() == [[0, 0, 0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0, 0, 0], [1, 0, 1, 0, 1, 1, 1, 1]]


@pytest.mark.parametrize(
    ("kind", "nodes", "shown"),
    [
        ("bool", "s = Where(m, x, low)", 1),
        ("bool", "s = Where(m, low, x)", 0),
        ("bool", "n = Not(m) s = Where(n, low, x)", 1),
        ("int64", "f = Cast<to=1>(m) n = Sub(one, f) b = Mul(n, low) s = Add(x, b)", 1),
        ("int64", "f = Cast<to=1>(m) b = Mul(f, low) s = Add(x, b)", 0),
        ("float", "n = Sub(one, m) b = Mul(n, low) s = Add(x, b)", 1),
        ("float", "e = Equal(m, one) s = Where(e, low, x)", 0),
        ("float", "s = Add(x, m)", 0),
    ],
)
def test_a_mask_hides_nothing_until_it_is_padded(kind, nodes, shown):
    made = feeder(
        parsed(f"""(float[a, b] z, {kind}[c, d] m) => (float[?, ?] y)
            <float one = {{1}}, float low = {{-1e4}}>
            {{ x = Tanh(z) {nodes} y = Softmax(s) }}""")
    )
    assert [spec.kind for spec in made.interface.inputs] == [InputKind.OTHER, InputKind.MASK]
    assert (made.feed(StepSizes(2, 6)).arrays["m"] == shown).all()
    assert made.feed(StepSizes(1, 6), Variation(padding=0)).arrays["m"][0, 0] != shown


def test_activations_that_reach_a_softmax_are_no_mask():
    model = parsed(
        """(float[a, b] mask_logits) => (float[a, b] y)
        { t = Tanh(mask_logits) s = Add(mask_logits, t) y = Softmax(s) }"""
    )
    assert len(np.unique(feeder(model).feed(StepSizes(2, 6)).arrays["mask_logits"])) == 12


def test_integers_that_become_angles_are_positions():
    model = parsed("""(int64[b, s] n) => (float[b, s] y) <float rate = {0.1}>
        { f = Cast<to=1>(n) angle = Mul(f, rate) y = Cos(angle) }""")
    assert feeder(model).feed(StepSizes(1, 6), Variation(padding=2)).arrays["n"].tolist() == [
        [0, 0, 1, 1, 2, 2]
    ]


def test_an_index_with_an_offset_stays_inside_its_table():
    model = parsed(
        "(int64[b, s] n) => (float[?, ?, 4] y) <int64 two = {2}> { i = Add(n, two) y = Gather(t, i) }"
    )
    assert feeder(model, t=(10, 4)).feed(StepSizes(4, 100)).arrays["n"].max() == 7


def test_a_model_that_finds_its_own_padding_gets_some():
    model = parsed("""(int64[b, s] n) => (float[?, ?, 4] y, bool[b, s] p) <int64 pad = {1}>
        { p = Equal(n, pad) y = Gather(t, n) }""")
    assert (
        feeder(model, t=(1000, 4)).feed(StepSizes(1, 6), Variation(padding=1)).arrays["n"][0, 3:] == 1
    ).all()


def test_a_table_of_positions_fixes_the_size_of_an_image():
    model = parsed("""(float[n, c, h, w] x) => (float[?, ?, ?] y) <int64[3] flat = {0, 0, -1}>
        { p = Conv<strides=[8, 8]>(x, k) f = Reshape(p, flat) y = Add(f, places) }""")
    made = feeder(model, k=(4, 3, 8, 8), places=(4, 36))
    assert made.feed(StepSizes(2, 9)).arrays["x"].shape == (2, 3, 48, 48)


def test_a_size_may_be_written_as_a_string():
    model = parsed("(float[b, h, 4] x) => (float[?, ?, 4] y) { y = Abs(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "2"
    assert feeder(model).feed(StepSizes(1, 9)).arrays["x"].shape == (1, 2, 4)


def test_a_signal_is_long_enough_for_its_convolutions():
    model = parsed("""(float[b, n] x) => (float[?, ?, ?] y) <int64[1] one = {1}>
        { c = Unsqueeze(x, one) y = Conv<strides=[320]>(c, k) }""")
    assert feeder(model, k=(2, 1, 400)).feed(StepSizes(1, 9)).arrays["x"].shape == (1, 16000)


@pytest.mark.parametrize("folder", ["layers", "exports", "reports"])
def test_every_shared_model_passes_against_itself(shared_models, folder):
    # The two with misshapen zero points are invalid.
    paths = [path for path in (shared_models / folder).glob("*.onnx") if "zero_points" not in path.name]
    assert paths
    for path in paths:
        found = fuser.verify(path, path)
        assert found.passed, f"{path.name}: {found.summary}"


def test_every_modern_model_passes_against_its_result(shared_models):
    """The targets take turns."""
    paths = sorted((shared_models / "modern").glob("*.onnx"))
    assert len(paths) > 40
    for path, target in zip(paths, itertools.cycle(["fuser", "onnxruntime"])):
        assert fuser.fuse(path, target=target, check=True).verification.passed, path.name
