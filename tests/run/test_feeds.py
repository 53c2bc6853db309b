import numpy as np
import pytest
from onnx import numpy_helper

import fuser
from fuser import FuserError
from fuser.run.engine import Engine, SessionSettings
from fuser.run.inputs.feeds import Feeder, primed
from fuser.run.inputs.sizing import StepSizes
from fuser.run.measured import MeasuredModel
from tests.run.builders import VOCABULARY, WIDTH, decoder, mlp, parsed

STEP = StepSizes(batch=2, sequence=9, past=5)


def feed(model, sizes=STEP, input_shapes=None, inputs=None):
    return Feeder(MeasuredModel(model, "model", None), input_shapes, inputs).feed(sizes).arrays


def with_inputs(declarations):
    return parsed(f"({declarations}) => (float y) {{ y = Constant<value_float=1.0>() }}")


def test_a_decoders_inputs_agree():
    arrays = feed(decoder(), StepSizes(batch=3, sequence=100, past=5))
    ids = arrays["input_ids"]
    assert ids.shape == (3, 100) and (ids.min(), ids.max()) == (0, VOCABULARY - 1)
    assert arrays["attention_mask"].shape == (3, 105) and arrays["attention_mask"].all()
    assert arrays["position_ids"].tolist() == [list(range(5, 105))] * 3
    assert arrays["past_key_values.0.key"].shape == (3, 1, 5, WIDTH)
    assert arrays["use_cache_branch"].tolist() == [True]
    assert feed(decoder(), StepSizes(1, 4))["use_cache_branch"].tolist() == [False]


@pytest.mark.parametrize(
    ("given", "batch", "sequence", "past"),
    [
        ({"input_ids": (4, 3)}, 4, 3, 5),
        ({"past_key_values.0.key": (1, 1, 20, WIDTH)}, 1, 9, 20),
        ({"input_ids": (1, 2), "attention_mask": (1, 30)}, 1, 2, 28),
        ({"attention_mask": (1, 4)}, 1, 4, 0),
    ],
)
def test_the_other_inputs_follow_a_given_shape(given, batch, sequence, past):
    arrays = feed(decoder(), input_shapes=given)
    assert arrays["input_ids"].shape == arrays["position_ids"].shape == (batch, sequence)
    assert arrays["attention_mask"].shape == (batch, past + sequence)
    assert arrays["past_key_values.0.key"].shape == (batch, 1, past, WIDTH)


def test_a_primed_cache_is_the_models_own_unless_one_is_given(tmp_path):
    subject = MeasuredModel(decoder(), "model", tmp_path / "model.onnx")
    engine, name = Engine(subject.path, SessionSettings()), "past_key_values.0.key"
    feeder = Feeder(subject, {"input_ids": (2, 3)})
    written = engine.run(feed(decoder(), StepSizes(2, 5)))["present.0.key"]
    assert np.array_equal(primed(feeder.feed(STEP), engine.run, feeder).arrays[name], written)

    feeder = Feeder(subject, None, {name: np.zeros_like(written)})
    assert not primed(feeder.feed(STEP), engine.run, feeder).arrays[name].any()


def test_a_four_dimensional_mask_is_causal():
    model = with_inputs("float[b, 1, s, t] attention_mask, float16[2, b, 4, p, 8] past_0")
    arrays = feed(model, StepSizes(1, 2, 1))
    assert (arrays["attention_mask"][0, 0] == 0).tolist() == [[True, True, False], [True, True, True]]
    assert arrays["past_0"].shape == (2, 1, 4, 1, 8) and arrays["past_0"].dtype == np.float16


def test_a_cross_attention_cache_is_as_long_as_the_encoders_output():
    arrays = feed(
        with_inputs(
            "float[b, e, 8] encoder_hidden_states, int64[b, e] encoder_attention_mask,"
            "float[b, 2, p, 4] past_0_decoder_key, float[b, 2, q, 4] past_0_encoder_key"
        )
    )
    assert [array.shape for array in arrays.values()] == [(2, 16, 8), (2, 16), (2, 2, 5, 4), (2, 2, 16, 4)]


def test_an_encoder_has_no_past():
    arrays = feed(
        with_inputs("int64[b, s] input_ids, int64[b, s] attention_mask, int64[b, s] token_type_ids")
    )
    assert {array.shape for array in arrays.values()} == {(2, 9)}
    assert not arrays["token_type_ids"].any()


def test_images_and_spectrograms_take_their_channels_from_the_convolution():
    for name, dims, kernel, shape in [
        ("pixel_values", "n, c, h, w", (8, 4, 3, 3), (2, 4, 224, 224)),
        ("input_features", "n, c, t", (8, 80, 3), (2, 80, 3000)),
    ]:
        model = parsed(f"(float[{dims}] {name}) => (float[] y) {{ y = Conv({name}, w) }}")
        model.graph.initializer.append(numpy_helper.from_array(np.ones(kernel, np.float32), "w"))
        assert feed(model)[name].shape == shape


def test_weights_that_are_inputs_use_every_code_and_small_positive_scales():
    arrays = feed(
        parsed("""(float[m, k] a, uint8[64, 4, 16] b, float[256] s) => (float[m, 64] y)
            { y = com.microsoft.MatMulNBits<K=128, N=64, bits=4, block_size=32>(a, b, s) }""")
    )
    assert arrays["a"].shape == (2, 128)
    assert len(np.unique(arrays["b"])) == 256
    assert 0 < arrays["s"].min() < arrays["s"].max() < 0.1


def test_an_input_with_a_default_keeps_it_unless_given():
    model = parsed("(float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}> { y = Mul(x, w) }")
    assert list(feed(model)) == ["x"]
    assert feed(model, inputs={"w": [3, 4]})["w"].tolist() == [3, 4]


def test_arrays_from_a_file_are_used_and_the_rest_made_to_fit(tmp_path):
    np.savez(tmp_path / "inputs.npz", input_ids=np.array([[1, 2, 3]], np.int32))
    arrays = feed(decoder(), inputs=tmp_path / "inputs.npz")
    assert arrays["input_ids"].tolist() == [[1, 2, 3]] and arrays["input_ids"].dtype == np.int64
    assert arrays["attention_mask"].shape == (1, 8)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"input_shapes": {"input_id": (1, 2)}}, "no input 'input_id'; it has 'input_ids'"),
        ({"input_shapes": {"input_ids": (1,)}}, r"\[batch, sequence\], which \[1\] does not fit"),
        ({"input_shapes": {"input_ids": (1, -2)}}, "does not fit"),
        ({"input_shapes": {"use_cache_branch": (2,)}}, "does not fit"),
        ({"input_shapes": {"input_ids": (1, 2.5)}}, "whole numbers"),
        ({"input_shapes": {"input_ids": (2**40, 2**40)}}, "cannot make input"),
        ({"input_shapes": "input_ids:1,2"}, "must map names to shapes"),
        ({"inputs": {"input_ids": [[0.5]]}}, "cannot hold the given float64"),
        ({"inputs": {"input_ids": [[1]]}, "input_shapes": {"input_ids": (1, 2)}}, "is given as"),
        ({"inputs": "absent.npz"}, "cannot read absent.npz"),
        ({"inputs": __file__}, "not an .npz file"),
    ],
)
def test_bad_shapes_and_arrays_are_refused(given, message):
    with pytest.raises(FuserError, match=message):
        feed(decoder(), **given)


def test_an_input_of_unknown_rank_needs_a_shape():
    model = mlp()
    model.graph.input[0].type.tensor_type.ClearField("shape")
    with pytest.raises(FuserError, match="'x' declares no shape"):
        feed(model)
    assert feed(model, input_shapes={"x": (3, WIDTH)})["x"].shape == (3, WIDTH)


def test_a_size_of_minus_one_is_open():
    model = mlp()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    assert feed(model)["x"].shape == (2, WIDTH)
    assert feed(model, input_shapes={"x": (3, WIDTH)})["x"].shape == (3, WIDTH)


@pytest.mark.slow
@pytest.mark.parametrize("words", [["né", "b"], ["né".encode(), b"b"]])
def test_strings_come_from_a_file_as_text_or_bytes(tmp_path, words):
    def model(tail):
        return parsed(
            f'(string[n] x) => (string[n] y) <string t = {{"{tail}"}}> {{ y = StringConcat(x, t) }}'
        )

    path = tmp_path / "inputs.npz"
    np.savez(path, x=words)
    assert feed(model("!"), inputs=path)["x"].tolist() == ["né", "b"]
    for inputs in (path, None):
        assert fuser.verify(model("!"), model("!"), inputs=inputs).passed
        assert not fuser.verify(model("!"), model("?"), inputs=inputs).passed
    assert fuser.bench(model("!"), inputs=path, rounds=1).measurements[0].timings[0].inputs == "x:2"


def test_strings_are_never_unpickled_nor_made_of_numbers(tmp_path):
    model = with_inputs("string[n] x")
    np.savez(tmp_path / "inputs.npz", x=np.array(["a"], object))
    for inputs, message in [
        (tmp_path / "inputs.npz", "plain arrays: .* save strings as"),
        ({"x": [1]}, "is string, which cannot hold"),
        ({"x": [b"\xff"]}, "UTF-8"),
        ({"x": np.array([None])}, "takes strings"),
    ]:
        with pytest.raises(FuserError, match=message):
            feed(model, inputs=inputs)


def test_of_many_sizes_that_fit_the_nearest_is_taken():
    model = parsed("""(float[b,s] x) => (float[b,n] y) <int64[3] runs = {0, -1, 4}, int64[2] flat = {0, -1}> {
        cut = Reshape(x, runs)  y = Reshape(cut, flat) }""")
    assert feed(model, StepSizes(2, 69))["x"].shape == (2, 68)
