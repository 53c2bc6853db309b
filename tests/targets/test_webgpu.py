"""The `webgpu` target on that provider. These skip without it; `.ci/webgpu` installs it and runs them."""

import numpy as np
import onnxruntime
import pytest

import fuser
from benchmarks.webgpu import on_webgpu
from fuser.probing.judging import judge, judge_layer
from fuser.probing.layer_cases import base_layers, layer_mixtures, layer_variations, with_many_queries
from fuser.probing.runtimes import CPU, WEBGPU, Provider, nodes_on
from fuser.probing.trials import Trial
from fuser.targets import load_profile
from tests.models.exports import export, quantized
from tests.models.test_fused_nodes import noise, single
from tests.running import session
from tests.targets.builders import form, label, one_node, one_token, parse

PROFILE = load_profile("webgpu")


@pytest.fixture(scope="module")
def provider():
    try:
        return Provider(WEBGPU)
    except fuser.FuserError as error:
        pytest.skip(str(error))


def agreeing(provider, model, **options):
    """The fused nodes that WebGPU ran."""
    fused = fuser.fuse(model, target="webgpu", **options).model
    outcome = on_webgpu(provider, model, fused, lossy="quantize" in options)
    assert (outcome.problem, outcome.strays) == (None, {})
    return outcome.placed


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"bits": 2, "partial_block": True, "bias": True},
        {"bits": 8, "zero_point": "packed", "block_size": 256, "odd_blocks": True},
        {"dtype": "float16", "zero_point": "packed", "variable": ("b", "scales", "zero_points")},
        {"accuracy": "int8", "zero_point": "packed"},
        {"op": "gather", "zero_point": "packed", "partial_block": True},
        {"op": "gather", "bits": 2, "zero_point": "packed", "odd_blocks": True, "dtype": "float16"},
    ],
    ids=label,
)
def test_promised_weights_run_without_the_cpu(provider, fields):
    assert PROFILE.rejects(form(**fields)) is None
    assert judge(provider, Trial(form(**fields))).verdict == "ok"


@pytest.mark.parametrize("base", base_layers(), ids=lambda base: f"{base.operator}-{base.dtype}")
def test_promised_layers_run_without_the_cpu(provider, base):
    base = longer if PROFILE.allows(longer := with_many_queries(base)) else base
    if not PROFILE.allows(base):
        pytest.skip("the profile does not list it")
    working = [each for each in layer_variations(base) if PROFILE.allows(each)]
    promised = filter(PROFILE.allows, {base, *layer_mixtures(base, working, 1)})
    findings = {each: judge_layer(provider, each) for each in promised}
    assert findings[base].verdict == "ok"
    assert {each: x for each, x in findings.items() if x.verdict not in ("ok", "unwritten")} == {}


def test_a_decoder_with_low_bit_weights(provider):
    placed = agreeing(provider, quantized("optimum_llama"))
    assert (placed["RotaryEmbedding"], placed["SimplifiedLayerNormalization"], placed["QuickGelu"]) == (
        4,
        5,
        2,
    )
    assert placed["MatMulNBits"] >= 8


def test_a_quantized_decoder(provider):
    placed = agreeing(provider, export("optimum_llama"), quantize="int4", check=True)
    assert placed["GatherBlockQuantized"] == 1 and placed["MatMulNBits"] >= 8


def test_onnxs_attention_leaves_the_cpu(provider):
    model = fuser.fuse(export("transformers_llama_op23"), target="webgpu").model
    loaded = provider.session(model.SerializeToString(), fallback=True)
    assert "Attention" not in nodes_on(CPU, loaded).values()
    assert list(nodes_on(provider.name, loaded).values()).count("Softmax") == 2
    agreeing(provider, export("transformers_llama_op23"))


@pytest.mark.parametrize("op", ["Attention", "MultiHeadAttention"])
def test_an_existing_attention_is_right_on_a_long_prompt(provider, op):
    x, stored = noise(1, 40, 64), {"w": noise(64, 192) / 8, "b": noise(192)}
    if op == "Attention":
        model, _ = single(op, {"x": x, **stored}, stored="w b", num_heads=4)
    else:
        model, _ = single(op, dict.fromkeys("qkv", x), num_heads=4)
    assert op not in agreeing(provider, model)


def test_the_sweep_sees_a_wrong_result_and_a_node_on_the_cpu(provider):
    header = '<ir_version: 10, opset_import: ["" : 21]> g (float[2, 8] x) => (float[2, 8] y)'
    original = parse(header + "{ y = Neg(x) }")
    outcome = on_webgpu(provider, original, parse(header + "{ nan = IsNaN(x) y = Where(nan, x, x) }"))
    assert outcome.problem.startswith("y is off by")
    assert outcome.strays == {"IsNaN": 1}


def test_single_tokens_get_one_attention_node(provider):
    assert agreeing(provider, one_token("optimum_llama"))["MultiHeadAttention"] == 2


@pytest.mark.parametrize("index", [np.array(3), np.array([3, -1])], ids=["scalar", "vector"])
def test_an_embedding_with_an_odd_number_of_blocks(provider, index):
    built = one_node(op="gather", zero_point="packed", block_size=16)
    model = built.model()
    del model.graph.input[0].type.tensor_type.shape.dim[index.ndim :]
    model.graph.output[0].type.tensor_type.ClearField("shape")
    loaded = provider.session(fuser.fuse(model, target="webgpu").model.SerializeToString(), fallback=True)
    expected = session(model).run(None, {"x0": index})[0]
    assert "GatherBlockQuantized" not in nodes_on(CPU, loaded).values()
    np.testing.assert_allclose(loaded.run(None, {"x0": index})[0], expected, rtol=1e-6)


def test_one_buffer_on_the_device_is_both_past_and_present(provider):
    """A batch whose second row is padded on the left, a token at a time."""
    original = session(export("optimum_llama"))
    fused = fuser.fuse(one_token("optimum_llama"), target="webgpu", shared_cache=True).model
    loaded = provider.session(fused.SerializeToString(), fallback=True)
    assert "GroupQueryAttention" not in nodes_on(CPU, loaded).values()
    pasts = [value for value in original.get_inputs() if value.name.startswith("past")]
    shapes = [(2, past.shape[1], 20, past.shape[3]) for past in pasts]
    memory = next(x for x in onnxruntime.get_ep_devices() if x.ep_name == WEBGPU).memory_info(
        onnxruntime.OrtDeviceMemoryType.DEFAULT
    )
    buffers = [
        onnxruntime.OrtValue.ortvalue_from_shape_and_type(shape, np.float32, memory_info=memory)
        for shape in shapes
    ]
    grown = [np.zeros(shape, np.float32)[:, :, :0] for shape in shapes]
    tokens, mask = np.random.default_rng(0).integers(64, size=(2, 12)), np.arange(12) >= np.array([[0], [3]])
    for step in range(12):
        feed = {
            "input_ids": tokens[:, step : step + 1].copy(),
            "attention_mask": mask[:, : step + 1].astype(np.int64),
            "position_ids": np.full((2, 1), step),
        }
        expected, *grown = original.run(None, feed | {x.name: y for x, y in zip(pasts, grown, strict=True)})
        binding = loaded.io_binding()
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("logits")
        for past, present, buffer in zip(pasts, loaded.get_outputs()[1:], buffers, strict=True):
            binding.bind_ortvalue_input(past.name, buffer)
            binding.bind_ortvalue_output(present.name, buffer)
        loaded.run_with_iobinding(binding)
        real = mask[:, step]
        np.testing.assert_allclose(binding.get_outputs()[0].numpy()[real], expected[real], atol=1e-4)
