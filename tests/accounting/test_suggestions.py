"""Only options that apply are offered, and each can be typed as it stands."""

import json

import numpy as np
import onnx
import pytest

import fuser
from fuser.cli import main
from tests.models.exports import export
from tests.targets.builders import one_node
from tests.weights.spellings import K, qdq, weight


def offered(model, **options):
    return {each.options: each for each in fuser.explain(model, **options).suggestions}


def words(model, **options):
    return {f"--{part.strip()}" for each in offered(model, **options) for part in each.split("--")[1:]}


def low_bit(g, n=64, k=64):
    return g.case(g.MatMul(g.x(1, k), qdq(g, weight(g, n=n, k=k)))).model


def test_faster_kernels_are_offered_with_their_price_and_no_figure(g):
    found = offered(low_bit(g))
    assert list(found) == ["--target fuser", "--accuracy int8"]
    assert "rounds the activations" in found["--accuracy int8"].caveat
    assert [each.speedup for each in found.values()] == [None, None]


@pytest.mark.slow
def test_kernels_that_are_slow_on_many_rows_are_for_a_decoder_and_not_an_encoder():
    option = "--quantize int8 --accuracy int8"
    assert offered(export("optimum_llama"))[option].workload == "each token"
    assert option not in offered(export("optimum_bert"))


@pytest.mark.slow
def test_our_attention_is_offered_to_a_float_model_by_itself():
    assert "--target fuser" in offered(export("optimum_bert"))


def test_weights_that_are_inputs_are_offered_no_kernel_that_needs_constants():
    assert "--target fuser" in offered(one_node().model())
    assert offered(one_node(variable=["b", "scales"]).model()) == {}


def test_what_was_given_is_not_offered(g):
    assert offered(low_bit(g), target="fuser", accuracy="int8") == {}


def test_quantizing_comes_with_the_accuracy_that_makes_it_pay(g):
    model = g.case(g.MatMul(g.x(1, 512), g.normal(512, 512))).model
    assert "--quantize int4 --accuracy int8" in offered(model)
    assert not {"--quantize int4", "--accuracy int8", "--target fuser"} & set(offered(model))
    assert "--quantize int4" in offered(model, target="fuser")
    assert not any("quantize" in word for word in words(model, quantize="int8"))


def test_a_table_that_is_only_looked_up_gets_smaller_and_no_faster(g):
    rows = g.Gather(g.normal(512, K), g.input(np.array([1])))
    report = fuser.explain(g.case(g.MatMul(rows, qdq(g))).model)
    assert not any("--quantize" in each.options for each in report.suggestions)
    assert any("--quantize int8" in note for note in report.notes)


def test_a_float_model_that_cannot_be_quantized_says_so(g):
    report = fuser.explain(g.case(g.Conv(g.x(1, 16, 8, 8), g.normal(32, 16, 3, 3))).model)
    assert report.suggestions == ()
    assert any("--quantize would take none" in note for note in report.notes)


def test_weights_that_may_be_overridden(g):
    case = g.case(g.MatMul(g.x(1, K), qdq(g)))
    codes = case.model.graph.initializer[0]
    case.model.graph.input.append(onnx.helper.make_tensor_value_info(codes.name, codes.data_type, codes.dims))
    assert "--freeze-initializers" in offered(case.model)


def test_a_codebook_that_was_left_points_to_our_target(g):
    codes, scales = g.rng.integers(0, 256, 256 * 256 // 2, np.uint8), np.ones(256 * 4, np.float32)
    sizes = {"K": 256, "N": 256, "block_size": 64, "quant_type": 1}
    model = g.case(g.MatMulBnb4(g.x(1, 256), codes, scales, domain="com.microsoft", **sizes)).model
    assert list(offered(model)) == ["--target fuser"]


@pytest.mark.slow
def test_a_target_that_was_never_timed_says_so():
    found = offered(export("optimum_llama"), target="cuda")
    assert {"--quantize int8", "--last-logits"} <= set(found)
    assert all(each.caveat.endswith("not timed on this target") for each in found.values())


@pytest.mark.slow
def test_only_a_decoder_is_offered_what_is_for_decoders():
    for_decoders = {"--shared-cache", "--last-logits"}
    assert for_decoders <= words(export("optimum_llama"))
    assert for_decoders <= words(export("transformers_phi"))
    assert not for_decoders & words(export("optimum_bert"))
    assert "--shared-cache" in words(export("optimum_whisper_merged"))
    given = words(export("optimum_llama"), target="fuser", shared_cache=True, last_logits=True)
    assert "--cache-type float16" in given
    assert not for_decoders & given


@pytest.mark.slow
@pytest.mark.parametrize("name", ["optimum_gpt2", "transformers_gemma2"])
def test_all_that_is_offered_can_be_typed(name, tmp_path, capsys):
    onnx.save(export(name), path := tmp_path / "model.onnx")
    assert main(["explain", str(path), "--json"]) == 0
    typed = " ".join(each["options"] for each in json.loads(capsys.readouterr().out)["suggestions"])
    assert main(["fuse", str(path), *typed.replace("--target fuser", "").split()]) == 0


def test_a_model_with_no_node(g):
    assert offered(g.case(g.x(3, K)).model) == {}
