"""The shared cache, its type, and the last logits."""

import numpy as np
import onnx
import pytest

import fuser
from fuser.cli import main
from tests.models.exports import FOLDER, TARGETS, assert_same, assert_settled, export, quantized
from tests.run.builders import parsed
from tests.running import session
from tests.weights.checking import operators

DECODERS = [
    "optimum_llama",
    "optimum_gpt2",
    "transformers_gemma2",
    "transformers_phi",
    "transformers_llama_op23",
]


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", DECODERS)
def test_a_shared_cache_gives_the_originals_results(name, target):
    result = fuser.fuse(export(name), target=target, shared_cache=True)
    assert operators(result.model)["TiledAttention" if target == "fuser" else "GroupQueryAttention"] == 2
    assert_same(export(name), result.model)
    assert_settled(result, target=target, shared_cache=True)
    assert_same(result.model, fuser.unfuse(result.model).model)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_one_buffer_is_both_past_and_present(target):
    """As a user would decode, with nothing of ours but the model."""
    original = session(export("optimum_llama"))
    shared = session(fuser.fuse(export("optimum_llama"), target=target, shared_cache=True).model, True)
    pasts = [value for value in original.get_inputs() if value.name.startswith("past")]
    buffers = [np.full((1, x.shape[1], 20, x.shape[3]), 1e3, np.float32) for x in pasts]
    grown, seen = [buffer[:, :, :0] for buffer in buffers], 0
    for tokens in ([5, 9, 33, 2], [7, 8], [60], [1]):
        feed = {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, seen + len(tokens)), np.int64),
            "position_ids": np.arange(seen, seen := seen + len(tokens))[None],
        }
        expected, *grown = original.run(
            None, feed | {x.name: past for x, past in zip(pasts, grown, strict=True)}
        )
        binding = shared.io_binding()
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("logits")
        for past, present, buffer in zip(pasts, shared.get_outputs()[1:], buffers, strict=True):
            place = "cpu", 0, np.float32, buffer.shape, buffer.ctypes.data
            binding.bind_input(past.name, *place)
            binding.bind_output(present.name, *place)
        shared.run_with_iobinding(binding)
        np.testing.assert_allclose(binding.get_outputs()[0].numpy(), expected, atol=1e-4)
        for buffer, past in zip(buffers, grown, strict=True):
            np.testing.assert_allclose(buffer[:, :, :seen], past, atol=1e-4)


@pytest.mark.slow
def test_a_float16_cache():
    model = quantized("optimum_llama")
    result = fuser.fuse(
        model, target="fuser", shared_cache=True, cache_type="float16", last_logits=True, check=True
    )
    values = [*result.model.graph.input, *result.model.graph.output]
    caches = [value for value in values if value.name.startswith(("past", "present"))]
    assert [value.type.tensor_type.elem_type for value in caches] == [onnx.TensorProto.FLOAT16] * 8
    assert result.verification.passed


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", DECODERS)
def test_last_logits(name, target):
    result = fuser.fuse(quantized(name), target=target, last_logits=True)
    logits = next(value for value in result.model.graph.output if value.name == "logits")
    assert logits.type.tensor_type.shape.dim[1].dim_value == 1
    assert_same(quantized(name), result.model)
    assert_settled(result, target=target, last_logits=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("optimum_bert", {"shared_cache": True}, "no attention of the model has a cache"),
        ("optimum_llama", {"shared_cache": True, "target": "cuda"}, "cuda has no attention"),
        ("optimum_llama", {"shared_cache": True, "skip": "attention"}, "--shared-cache"),
        ("optimum_llama", {"shared_cache": True, "cache_type": "float16"}, "--target fuser"),
        ("optimum_llama", {"cache_type": "float16", "target": "fuser"}, "--shared-cache"),
        ("optimum_llama", {"shared_cache": True, "cache_type": "int4", "target": "fuser"}, "float16 or int8"),
        ("optimum_bert", {"last_logits": True}, "gives no logits"),
    ],
)
def test_an_option_that_cannot_be_applied_is_refused(name, options, reason):
    with pytest.raises(fuser.FuserError, match=reason):
        fuser.fuse(export(name), **options)


def test_no_cache_is_left_to_an_attention_that_cannot_share_it():
    model = parsed("""(float[b,s,16] x, float[b,t] attention_mask, float[b,2,p,8] pk, float[b,2,p,8] pv,
        float[b,2,p,8] ok, float[b,2,p,8] ov) => (float[b,s,16] z, float[b,2,t,8] k, float[b,2,t,8] v,
        float[b,2,t,8] nk, float[b,2,t,8] nv, float[b,2,s,t] scores) <int64[2] axes = {1, 2}> {
        bias = Unsqueeze(attention_mask, axes)
        y, k, v = Attention<q_num_heads=2, kv_num_heads=2>(x, x, x, bias, pk, pv)
        z, nk, nv, scores = Attention<q_num_heads=2, kv_num_heads=2>(y, y, y, bias, ok, ov) }""")
    model.opset_import[0].version = 23
    with pytest.raises(fuser.FuserError, match="lengthens 'ok', and cannot do that in place"):
        fuser.fuse(model, target="fuser", shared_cache=True)


@pytest.mark.slow
def test_the_flags(tmp_path):
    flags = ["--target", "fuser", "--shared-cache", "--cache-type", "float16", "--last-logits", "--check"]
    assert main(["fuse", str(FOLDER / "optimum_llama.onnx"), str(tmp_path / "out.onnx"), *flags]) == 0
    marks = {entry.key for entry in onnx.load(tmp_path / "out.onnx").metadata_props}
    assert marks >= {"ai.fuser.shared_cache", "ai.fuser.last_logits"}


def decoder_with_mask(masking):
    model = parsed(f"""(float[b,s,16] x, float[b,n] attention_mask, float[b,2,p,8] pk, float[b,2,p,8] pv)
        => (float[b,s,16] y, float[b,2,t,8] k, float[b,2,t,8] v)
        <int64[2] axes = {{1, 2}}, int64[1] last = {{2}}, int64[4] pads = {{0, 2, 0, 0}}> {{ {masking}
        y, k, v = Attention<q_num_heads=2, kv_num_heads=2>(h, h, h, bias, pk, pv) }}""")
    model.opset_import[0].version = 23
    return model


def test_a_mask_of_every_key_tells_the_length():
    model = decoder_with_mask("h = Neg(x)  bias = Unsqueeze(attention_mask, axes)")
    assert operators(fuser.fuse(model, target="fuser", shared_cache=True).model)["TiledAttention"] == 1


@pytest.mark.parametrize(
    "masking",
    [
        "h = Neg(x)  longer = Pad(attention_mask, pads)  bias = Unsqueeze(longer, axes)",
        """column = Unsqueeze(attention_mask, last)  h = Mul(x, column)
        keys = Shape<start=2, end=3>(pk)  tokens = Shape<start=1, end=2>(x)  total = Add(keys, tokens)
        size = Concat<axis=0>(tokens, total)  bias = ConstantOfShape(size)""",
    ],
    ids=["without a prefix", "of the new tokens alone"],
)
def test_a_mask_of_another_length_tells_nothing(masking):
    result = fuser.fuse(decoder_with_mask(masking), target="fuser", shared_cache=True)
    assert result.model.graph.input[-1].name == "past_sequence_length"
