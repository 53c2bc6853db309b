"""A Whisper for genai does the work on a sound once, however many beams follow it."""

import numpy as np
import onnx
import pytest

import fuser
from fuser.layers.attention.signature import In
from tests.fusing.test_decoders import genai_config
from tests.fusing.test_pairs import SOURCE
from tests.fusing.test_whisper import EXPORTS, transcribe, whisper
from tests.kernels.weights import needs_native
from tests.models.exports import TARGETS
from tests.running import run

pytestmark = pytest.mark.slow


def part(folder, name):
    return onnx.load(folder / genai_config(folder)["model"][name]["filename"])


@pytest.mark.parametrize("target", TARGETS)
def test_the_encoder_computes_equal_neighbours_once(tmp_path, target):
    fuser.fuse(whisper(tmp_path), tmp_path / "out", genai=True, target=target)
    encoder = part(tmp_path / "out", "encoder")
    convolved = next(node.input[0] for node in encoder.graph.node if node.op_type == "Conv")
    encoder.graph.output.append(onnx.helper.make_empty_tensor_value_info(convolved))
    sounds = SOURCE["input_features"][[0, 1, 1]]
    sounds[2, -1, -1] += 1
    *alone, _ = run(encoder, {"input_features": sounds})
    for rows, distinct in (([0], 1), ([0, 0, 0, 1, 2, 2, 0], 4), ([1, 1], 1)):
        *results, computed = run(encoder, {"input_features": sounds[rows]})
        assert len(computed) == distinct
        for result, expected in zip(results, alone, strict=True):
            np.testing.assert_allclose(result, expected[rows], atol=1e-5)


@needs_native
@pytest.mark.parametrize("name", EXPORTS)
def test_beams_read_one_copy_of_the_cross_keys_which_may_be_float16(tmp_path, name):
    wide, narrow = tmp_path / "wide", tmp_path / "narrow"
    fuser.fuse(whisper(tmp_path, name), wide, genai=True, target="fuser")
    fuser.fuse(wide, narrow, genai=True, target="fuser", cache_type="float16", check=name == EXPORTS[0])
    expected = transcribe(wide, shared=False, sounds=(1, 1))
    for folder, dtype, error in (
        (wide, onnx.TensorProto.FLOAT, 1e-4),
        (narrow, onnx.TensorProto.FLOAT16, 0.05),
    ):
        graph = part(folder, "decoder").graph
        types = {value.name: value.type.tensor_type.elem_type for value in graph.input}
        joined = [node for node in graph.node if any(node.input[In.BEAMS : In.BEAMS + 1])]
        assert [types[node.input[index]] for node in joined for index in (In.KEY, In.VALUE)] == [dtype] * 4
        found = transcribe(folder, shared=False, beams=2, sounds=(1, 1))
        np.testing.assert_allclose(found, expected, atol=error)
