"""A profile's rules about layer operators, and what `fuse` writes under those of `webgpu`."""

from pathlib import Path

import numpy as np
import pytest

import fuser
from fuser.probing.layer_cases import KIND_OF, base_layers, layer_sample, layer_variations, with_many_queries
from fuser.probing.probe import survey_layers
from fuser.probing.rules import operators_from
from fuser.probing.trials import Finding
from fuser.registry import infer_shapes
from fuser.targets import LayerForm, load_profile
from fuser.targets.profile_files import profile_from_text, to_toml
from fuser.targets.schema import LayerFault
from tests.models.exports import assert_same, assert_settled, export
from tests.models.test_fused_nodes import grouped, noise, single
from tests.targets.builders import one_token
from tests.weights.checking import operators

ACME = Path(__file__).parent / "data" / "format1_operators.toml"
MHA = "MultiHeadAttention"


def layer(operator=MHA, dtype="float32", traits=""):
    return LayerForm(operator, dtype, frozenset(traits.split()))


def test_a_rule_holds_for_a_layer_with_all_its_traits():
    profile = load_profile(ACME)
    assert profile_from_text(to_toml(profile), "text") == profile
    assert profile.allows(layer(traits="grouped bias")) and profile.allows(
        layer(dtype="float16", traits="cache")
    )
    assert profile.fault(layer(traits="grouped cache bias")).why == "the past of a group is lost"
    assert not profile.allows(layer(dtype="float16", traits="bias"))
    assert not profile.allows(layer("RotaryEmbedding", "float16"))
    assert [each.allows(layer("Gelu")) for each in (profile, profile.for_release("3.2"))] == [False, True]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('traits = ["partial"]\n', "", "RotaryEmbedding.wrong[0]: Object missing required field `traits`"),
        ('["partial"]', "[]", "traits: Expected `array` of length >= 1"),
        ('dtype = "float16"', 'dtypes = "float16"', 'unknown key "dtypes"; did you mean "dtype"?'),
    ],
)
def test_mistakes_in_a_rule_are_named(old, new, message):
    with pytest.raises(fuser.FuserError) as caught:
        profile_from_text(ACME.read_text().replace(old, new, 1), "mine")
    assert message in str(caught.value)


def test_a_trait_that_no_kind_has_is_refused(tmp_path):
    (tmp_path / "mine.toml").write_text(ACME.read_text().replace('"grouped", ', '"group", ', 1))
    with pytest.raises(fuser.FuserError, match=f"{MHA} has the unknown trait 'group'; did you mean .grouped"):
        fuser.fuse(tmp_path / "unread.onnx", target=tmp_path / "mine.toml")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "counts"),
    [("optimum_llama", (0, 4)), ("optimum_gpt2", (2, 0)), ("transformers_phi", (2, 0))],
    ids=["grouped with a cache", "not grouped", "partial rotary"],
)
def test_fuse_follows_the_rules(name, counts, tmp_path):
    text = ACME.read_text()
    if name == "transformers_phi":  # Its rotary would otherwise go into the attention.
        text += f'[[operators.{MHA}.wrong]]\ntraits = ["partial"]\nwhy = "as the rotary"\n'
    (tmp_path / "acme.toml").write_text(text)
    model = fuser.fuse(export(name), target=tmp_path / "acme.toml").model
    assert (operators(model)[MHA], operators(model)["RotaryEmbedding"]) == counts
    assert_same(export(name), model)


@pytest.mark.slow
def test_each_sample_has_the_traits_that_it_stands_for():
    """Its tokens are an open axis, so whether it has many queries is up to the feeds."""
    for base in base_layers()[::2]:
        for form in (base, *layer_variations(with_many_queries(base))):
            model = layer_sample(form).model
            found = KIND_OF[form.operator].traits(model.graph[0], infer_shapes(model))
            assert found - {"many_queries"} == form.traits - {"many_queries"}, form


class Flawed:
    """A runtime whose faults the probe has to name."""

    def finding(self, form):
        if form.operator == "Gelu" or (form.operator, form.dtype) == ("FastGelu", "float16"):
            return Finding("refused", "no kernel")
        if form.operator == MHA and form.traits >= {"grouped", "cache"}:
            return Finding("wrong", "off")
        if (form.operator, form.dtype) == (MHA, "float16") and "guard" in form.traits:
            return Finding("crashed", "gone")
        return Finding("ok")


def test_the_probe_names_the_cause_of_a_failure():
    found = operators_from(survey_layers(Flawed()), load_profile("onnxruntime").operators)
    assert "Gelu" not in found
    assert (found["FastGelu"].dtypes, found["FastGelu"].measured) == (("float32",), True)
    assert found[MHA].wrong == (LayerFault(traits=("grouped", "cache"), why="off"),)
    assert found[MHA].unsupported == (LayerFault(traits=("guard",), dtypes=("float16",), why="gone"),)
    assert found["SkipLayerNormalization"] == load_profile("onnxruntime").operators["SkipLayerNormalization"]


@pytest.mark.slow
def test_webgpu_gets_one_attention_node_only_for_few_queries():
    for model, count in ((export("optimum_llama"), 0), (one_token("optimum_llama"), 2)):
        result = fuser.fuse(model, target="webgpu")
        found = operators(result.model)
        assert (found[MHA], found["Softmax"], found["RotaryEmbedding"]) == (count, 2 - count, 4)
        assert (found["SimplifiedLayerNormalization"], found["QuickGelu"]) == (5, 2)
        assert_same(model, result.model)
        assert_settled(result, target="webgpu")


@pytest.mark.parametrize("size", ["odd_size", "two_sizes"])
def test_webgpus_other_attention_shader_gets_no_guard(size):
    allowed = [load_profile("webgpu").allows(layer(traits=each)) for each in (size, "guard", f"{size} guard")]
    assert allowed == [True, True, False]


@pytest.mark.slow
def test_an_older_webgpu_gets_no_layer_operators():
    model = fuser.fuse(export("optimum_llama"), target="webgpu", runtime_version="1.24").model
    assert operators(model)["ReduceMean"] == 5
    assert {node.domain for node in model.graph.node} == {""}


@pytest.mark.slow
def test_webgpu_shares_no_cache_for_prompts():
    with pytest.raises(fuser.FuserError, match=r"GroupQueryAttention, which fails on webgpu: .*32 or more"):
        fuser.fuse(export("optimum_llama"), target="webgpu", shared_cache=True)


@pytest.mark.parametrize(("tokens", "stays"), [(3, True), (40, False)])
def test_an_existing_attention_that_would_be_wrong_is_taken_apart(tokens, stays):
    model, _ = single(MHA, {name: noise(1, tokens, 32) for name in "qkv"}, num_heads=2)
    result = fuser.fuse(model, target="webgpu")
    assert operators(result.model)[MHA] == stays
    assert any("--skip attention keeps it" in note for note in result.report.notes) != stays
    assert_same(model, result.model)
    assert operators(fuser.fuse(model, target="webgpu", skip="attention").model)[MHA] == 1


def test_a_grouped_attention_that_would_be_wrong_stays_with_a_warning():
    model, _ = grouped(9, np.array([12]))
    result = fuser.fuse(model, target="webgpu")
    assert operators(result.model) == {"GroupQueryAttention": 1}
    assert any("stays for its cache; on webgpu it may give wrong results" in x for x in result.report.notes)
