"""ShortConvolution against its numpy reference and its expansion, on every instruction set that runs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import fuser
from fuser.kernels import layers
from tests.kernels.layers import layer_model
from tests.kernels.test_layer_errors import ERRORS
from tests.kernels.weights import activations, needs_native
from tests.running import assert_close, run, session

pytestmark = needs_native


def random_convolution(seed):
    """The inputs and attributes of a node in which every option is drawn independently."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    def normal(*shape):
        return rng.standard_normal(shape).astype(dtype)

    dtype, batch, tokens = pick("float32", "float32", "float16"), pick(1, 3), pick(0, 1, 2, 11)
    channels, taps, dilation = pick(3, 16, 45, 530), pick(1, 2, 3, 4, 7), pick(1, 1, 2)
    reach, in_rows = (taps - 1) * dilation, pick(0, 1)
    length = pick(1, reach, reach + 1)
    past = pick(None, *[normal(batch, *(channels, length)[:: -1 if in_rows else 1])] * 3)
    form = {"dilation": dilation, "state_in_rows": in_rows, "start": pick(0, 5)}
    form |= pick({}, {"before": channels}) | pick({}, {"after": 2 * channels})
    form |= pick({}, {"function": "silu", "alpha": 1.5}, {"function": "gelu"})
    placed = pick({}, {}, {"ahead": reach // 2}, {} if past is None else {"first": taps, "kept": taps})
    mask = None if placed else pick(None, rng.integers(0, 2, (pick(1, batch), tokens + pick(0, 3))))
    inputs = {"x": normal(batch, tokens, 3 * channels), "weight": normal(channels, 1, taps)}
    return inputs | {"bias": pick(None, normal(channels)), "past": past, "mask": mask}, form | placed


def model_of(inputs, form, shapes=False):
    return layer_model("ShortConvolution", inputs, [inputs["x"].dtype] * 2, shapes, **form)


@pytest.mark.slow
@pytest.mark.usefixtures("each_isa")
def test_it_gives_what_the_reference_does():
    for inputs, form in map(random_convolution, range(60)):
        wanted = layers.short_convolution(*inputs.values(), **form)
        assert_close(run(*model_of(inputs, form)), wanted, message=str(form))


@pytest.mark.slow
def test_its_standard_form_does_too():
    for inputs, form in map(random_convolution, range(60)):
        model, feed = model_of(inputs, form, shapes=True)
        found = run(fuser.unfuse(model).model, feed, optimize=True)
        wanted = layers.short_convolution(*inputs.values(), **form)
        assert_close(found, wanted, {"float32": 2e-5, "float16": 1e-2}, message=str(form))


def large(batch=2, tokens=40):
    shapes = {"x": (batch, tokens, 1100), "weight": (1100, 1, 4), "bias": (1100,), "past": (batch, 1100, 3)}
    return {name: activations(*shape, seed=len(name)) for name, shape in shapes.items()}


def test_padded_tokens_are_skipped_wherever_they_lie():
    inputs, counts = large(1, 6), np.array([0, 1, 1, 0, 1, 0], bool)
    alone = run(*model_of(inputs | {"x": inputs["x"][:, counts]}, {}))
    inputs["x"][:, ~counts] = np.nan
    y, present = run(*model_of(inputs | {"mask": np.r_[1, 0, counts][None]}, {}))
    np.testing.assert_array_equal(y[:, counts], alone[0])
    np.testing.assert_array_equal(present, alone[1])
    assert not y[:, ~counts].any()


def test_threads_concurrent_runs_and_a_shared_state_change_no_bit():
    model, feed = model_of(large(), {"function": "silu"})
    wanted, loaded = run(model, feed), session(model, threads=3)

    def in_place(_):
        values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()) for name, x in feed.items()}
        binding = loaded.io_binding()
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        binding.bind_output("y0")
        binding.bind_ortvalue_output("y1", values["past"])
        loaded.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()

    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(in_place, range(6)):
            np.testing.assert_equal(found, wanted)


@pytest.mark.parametrize(
    ("changes", "form", "message"),
    [
        ({"x": activations(2, 1100)}, {}, r"X must be \[batch, tokens, width\]"),
        ({"weight": activations(1100, 2, 4)}, {}, r"weight must be \[channels, 1, taps\]"),
        ({"weight": activations(1100, 1, 0)}, {}, "weight must be"),
        ({"bias": activations(3)}, {}, r"bias must be \[1100\]"),
        ({"past": activations(1, 1100, 3)}, {}, r"past must be \[2, 1100, 3\]"),
        ({"mask": np.ones((2, 4), np.int64)}, {}, "mask must be"),
        ({"mask": np.ones((3, 5), np.int64)}, {}, "mask must be"),
        ({"mask": np.ones((2, 5), np.int64)}, {"ahead": 1}, "no mask"),
        ({}, {"after": 1}, "at least 1101 wide"),
        ({}, {"start": -1}, "start must be from 0"),
        ({}, {"ahead": 4}, "reach of the taps"),
        ({}, {"dilation": 0}, "dilation must be from 1"),
    ],
)
def test_a_bad_node(changes, form, message):
    with pytest.raises(ERRORS, match=message):
        run(*model_of(large(tokens=5) | changes, form))
