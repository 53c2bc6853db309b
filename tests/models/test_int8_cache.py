"""`--cache-type int8` on whole models."""

import numpy as np
import onnx
import pytest

import fuser
from fuser.errors import FuserError
from tests.fusing.test_decoders import decoder as exported_decoder
from tests.layers.test_latent import latent_model
from tests.models.exports import FOLDER
from tests.models.generating import assert_generates_alike, generated
from tests.models.test_caches import GROWING, SCATTERS, attending, attentions, decoder, static
from tests.running import session

pytestmark = pytest.mark.slow
INT8 = {"target": "fuser", "shared_cache": True, "cache_type": "int8"}
MEASURED = """sizes = Shape(k)  whole = Cast<to=1>(sizes)  last = Constant<value_int=3>()
    width = Gather(whole, last)  q = Div(h, width)"""
MODELS = {
    "growing": lambda: decoder(GROWING + attending("h", "y")),
    "static": lambda: static(SCATTERS["elements"]),
    "borrowed": lambda: decoder(GROWING + attending("h", "q") + attending("q", "y")),
    "projected": lambda: decoder(f"{GROWING} wide = MatMul(k, mixer) {attending('h', 'y', 'wide')}"),
    "measured": lambda: decoder(f"{GROWING} {MEASURED} {attending('q', 'y')}"),
    "merged": lambda: onnx.load(FOLDER.parent / "pairs/optimum_t5/decoder_model_merged.onnx"),
}


def cache_types(model):
    return {x.type.tensor_type.elem_type for x in model.graph.input if len(x.type.tensor_type.shape.dim) == 4}


@pytest.mark.parametrize("name", MODELS)
def test_every_form_of_cache_generates_as_before_and_can_be_unfused(name):
    model = MODELS[name]()
    result = fuser.fuse(model, **INT8).model
    assert onnx.TensorProto.INT8 in cache_types(result)
    assert_generates_alike(model, result, tolerance=5e-2)
    unfused = generated(model, fuser.unfuse(result).model, bound=False)
    np.testing.assert_allclose(unfused, generated(model, result, bound=False), atol=5e-3)


def test_an_export_is_checked_timed_and_fused_again(tmp_path):
    original, path, again = FOLDER / "optimum_llama.onnx", tmp_path / "int8.onnx", tmp_path / "again.onnx"
    result = fuser.fuse(original, path, check=True, **INT8)
    assert result.verification.passed
    assert result.model.graph.output[1].type.tensor_type.shape.dim[3].dim_value == 16 + 2
    assert fuser.bench(path, depth=20)
    assert fuser.fuse(path, again, target="onnxruntime", check=True).verification.passed
    wider = fuser.fuse(path, again, check=True, **INT8 | {"cache_type": "float16"})
    assert wider.verification.passed and cache_types(wider.model) == {onnx.TensorProto.FLOAT16}


def test_its_rows_are_decoded_where_models_are_compared_node_by_node():
    """A constant output proves nothing, which calls for that comparison."""
    model = onnx.load(FOLDER / "optimum_llama.onnx")
    model.graph.node.append(onnx.helper.make_node("Constant", [], ["window"], value_int=8))
    model.graph.output.append(onnx.helper.make_tensor_value_info("window", onnx.TensorProto.INT64, []))
    assert fuser.verify(model, fuser.fuse(model, **INT8).model).passed


def test_genai_is_told_the_length_of_a_row(tmp_path):
    source = exported_decoder(tmp_path / "in")
    fuser.fuse(source, tmp_path / "out", genai=True, **INT8)
    graph = onnx.load(tmp_path / "out/model.onnx").graph
    caches = [x.type.tensor_type for x in (*graph.input, *graph.output) if x.name.endswith(("key", "value"))]
    assert {(x.elem_type, x.shape.dim[3].dim_value) for x in caches} == {(onnx.TensorProto.INT8, 16 + 2)}


def test_a_latent_cache_stays_float16():
    result = fuser.fuse(latent_model(), **INT8)
    assert onnx.TensorProto.FLOAT16 in cache_types(result.model)
    assert any("not int8" in note for note in result.report.notes)


def test_the_caches_of_a_pair_stay_float16(tmp_path):
    result = fuser.fuse(FOLDER.parent / "pairs/optimum_t5", tmp_path / "out", **INT8)
    assert onnx.TensorProto.FLOAT16 in cache_types(onnx.load(tmp_path / "out/decoder_model_merged.onnx"))
    assert any("not int8" in note for note in result.report.notes)


def test_a_stock_target_refuses_it():
    with pytest.raises(FuserError, match="--target fuser"):
        fuser.fuse(MODELS["growing"](), **INT8 | {"target": "onnxruntime"})


def test_verify_tells_a_router_that_the_caches_rounding_tips_from_a_fault(shared_models, tmp_path):
    original, path = shared_models / "modern/transformers_deepseek_v3.onnx", tmp_path / "model.onnx"
    fuser.fuse(original, path, last_logits=True, **INT8 | {"cache_type": "float16"})
    found = fuser.verify(original, path)
    assert found.passed or found.matches_node_by_node


def test_verify_finds_a_wrong_scale_behind_an_int8_cache():
    original = FOLDER / "optimum_llama.onnx"
    result = fuser.fuse(original, **INT8).model
    for node in attentions(result):
        next(x for x in node.attribute if x.name == "scale").f *= 2
    assert not fuser.verify(original, result).passed


def test_a_few_tokens_after_a_long_past_read_no_more_of_their_mask_than_is_written():
    model = fuser.fuse(FOLDER / "optimum_llama.onnx", **INT8).model
    ids, opened = np.random.default_rng(0).integers(3, 60, (1, 125)), session(model, True)
    names = [x.name for x in model.graph.input if x.name.startswith("past_key")]

    def step(start, end, pasts):
        feed = {"input_ids": ids[:, start:end], "position_ids": np.arange(start, end)[None]}
        mask = {"attention_mask": np.ones((1, end), np.int64)}
        return opened.run(None, feed | mask | dict(zip(names, pasts, strict=True)))

    _, *pasts = step(0, 120, [np.zeros((1, 2, 0, 18), np.int8)] * len(names))
    np.testing.assert_allclose(step(120, 125, pasts)[0][:, :1], step(120, 121, pasts)[0], atol=2e-3)
