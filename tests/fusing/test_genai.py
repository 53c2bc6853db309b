"""What genai would refuse or misread in a config, or in the model that it names."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import fuser
from fuser.formats import UNPADDED_DISTANCES
from tests.fusing.building import decoder, put
from tests.fusing.test_decoders import genai_config
from tests.models.exports import TARGETS, export
from tests.models.generating import assert_generates_alike
from tests.models.test_caches import GROWING, SCATTERS, attending, static, unmasked
from tests.models.test_caches import decoder as tiny_decoder
from tests.models.test_masks import HAS_BOTH_WAYS
from tests.running import session

pytestmark = pytest.mark.slow
needs_both_ways = pytest.mark.skipif(not HAS_BOTH_WAYS, reason="the hybrid's mask is not causal")

SPECIAL = ["<|endoftext|>", "<|im_end|>", "<|im_start|>", "<think>"]
CHAT = {
    "tokenizer.json": {
        "added_tokens": [{"id": n, "content": word, "special": True} for n, word in enumerate(SPECIAL)],
        "model": {"vocab": {f"word{n}": n for n in range(4, 64)}},
    },
    "tokenizer_config.json": {"eos_token": "<|im_end|>", "chat_template": "<|im_start|>{{ x }}<think>"},
}


def configured(tmp_path, files, *, check=False, **config):
    fuser.fuse(put(decoder(tmp_path / "in", **config), files), tmp_path / "out", genai=True, check=check)
    return genai_config(tmp_path / "out")


def generate(loaded, prompts, steps=3):
    """Each row's logits, fed as genai feeds them: padded on the right, and then a token at a time."""
    lengths, inputs = np.array([len(prompt) for prompt in prompts]), loaded.get_inputs()
    mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
    tokens, positions, last, found = np.zeros_like(mask), (mask.cumsum(1) - 1) * mask, lengths - 1, []
    tokens[mask > 0] = np.concatenate(prompts)
    pasts = [x for x in inputs if len(x.shape) > 2]
    sizes = ([size if isinstance(size, int) else 0 for size in x.shape[1:]] for x in pasts)
    caches = [np.zeros((len(prompts), *each), np.float32) for each in sizes]
    for step in range(steps):
        feed = {"input_ids": tokens, "attention_mask": mask, "position_ids": positions}
        feed |= {x.name: cache for x, cache in zip(pasts, caches, strict=True)} | {"count": np.array(0)}
        logits, *others = loaded.run(None, {x.name: feed[x.name] for x in inputs})
        caches = [x for x in others if x.ndim > 2]
        found.append(logits[np.arange(len(prompts)), last if logits.shape[1] > 1 else 0])
        tokens, positions, last = np.full((len(prompts), 1), 7 + step), (lengths + step)[:, None], 0
        mask = np.pad(mask, ((0, 0), (0, 1)), constant_values=1)
    return np.stack(found, 1)


def windowed(model):
    """A query sees five keys."""
    node = next(node for node in model.graph.node if node.op_type == "LessOrEqual")
    (key, query), seen, node.output[0] = node.input, node.output[0], "causal"
    nodes = onnx.parser.parse_graph(f"""g () => () <int64 width = {{5}}> {{
        edge = Sub("{query}", width)  near = Greater("{key}", edge)  "{seen}" = And(causal, near) }}""")
    model.graph.node.extend(nodes.node)
    model.graph.initializer.extend(nodes.initializer)
    return model


def without_positions(model):
    """As optimum exports Gemma: the positions count on from the past's length."""
    nodes = onnx.parser.parse_graph("""g () => () <int64 at = {2}, int64 by = {1}, int64[1] axis = {0}> {
        old = Shape("past_key_values.0.key")  new = Shape(input_ids)  from = Gather(old, at)
        n = Gather(new, by)  to = Add(from, n)
        places = Range(from, to, by)  position_ids = Unsqueeze(places, axis) }""")
    model.graph.input.remove(next(x for x in model.graph.input if x.name == "position_ids"))
    model.graph.node.extend(nodes.node)
    model.graph.initializer.extend(nodes.initializer)
    return model


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "model",
    [windowed(export("optimum_llama")), without_positions(export("optimum_llama"))],
    ids=["window", "no positions"],
)
def test_a_prompt_gets_the_same_logits_in_a_padded_batch_as_alone(tmp_path, model, target):
    source = put(decoder(tmp_path / "in"), {"model.onnx": model, **CHAT})
    report = fuser.fuse(source, tmp_path / "out", genai=True, target=target, check=True).report
    assert not any("one prompt at a time" in note for note in report.models[0].notes)
    prompts, original = [[5, 9, 7], list(range(10, 30)), [4] * 12], session(model)
    alone = np.concatenate([generate(original, [prompt]) for prompt in prompts])
    assert np.abs(generate(original, prompts) - alone).max() > 1e-2
    np.testing.assert_allclose(
        generate(fuser.session(tmp_path / "out/model.onnx"), prompts), alone, atol=2e-4
    )


def test_the_last_logits_of_a_windowed_model_skip_the_padding(tmp_path):
    model, prompts = windowed(export("optimum_llama")), [[5, 9, 7], list(range(10, 30))]
    fuser.fuse(
        put(decoder(tmp_path / "in"), {"model.onnx": model}), tmp_path / "out", genai=True, last_logits=True
    )
    alone = np.concatenate([generate(session(model), [prompt]) for prompt in prompts])
    np.testing.assert_allclose(
        generate(fuser.session(tmp_path / "out/model.onnx"), prompts), alone, atol=2e-4
    )


def test_positions_that_cannot_be_corrected_make_a_padded_batch_an_error(tmp_path):
    model = without_positions(windowed(export("optimum_llama")))
    model.graph.output.append(onnx.helper.make_tensor_value_info("twice", onnx.TensorProto.INT64, [1, "s"]))
    model.graph.node.append(onnx.helper.make_node("Add", ["position_ids"] * 2, ["twice"]))
    result = fuser.fuse(
        put(decoder(tmp_path / "in"), {"model.onnx": model}), tmp_path / "out", genai=True, check=True
    )
    assert any("one prompt at a time" in note for note in result.report.models[0].notes)
    assert result.verifications["model.onnx"].passed
    assert_refuses_padding(tmp_path / "out/model.onnx", model)


def assert_refuses_padding(path, original):
    loaded, even = fuser.session(path), [[5, 9, 7], [4, 8, 3]]
    np.testing.assert_allclose(generate(loaded, even), generate(session(original), even), atol=2e-4)
    with pytest.raises(Exception, match="one prompt at a time"):
        generate(loaded, [[5, 9, 7], [4, 8]])


@pytest.mark.parametrize("target", TARGETS)
def test_without_a_mask_positions_tell_the_length_and_padding_is_an_error(tmp_path, target):
    names = {"pk": "past.0.key", "pv": "past.0.value", "k": "present.0.key", "v": "present.0.value"}
    model = renamed(unmasked(), names)
    source = put(decoder(tmp_path / "in"), {"model.onnx": model})
    fuser.fuse(source, tmp_path / "out", genai=True, target=target, check=True)
    assert_generates_alike(model, onnx.load(tmp_path / "out/model.onnx"))
    assert_refuses_padding(tmp_path / "out/model.onnx", model)


def test_a_plain_decoder_needs_no_change(tmp_path):
    configured(tmp_path, {})
    assert UNPADDED_DISTANCES not in {x.key for x in onnx.load(tmp_path / "out/model.onnx").metadata_props}


def test_a_mask_and_positions_get_one_type(tmp_path):
    model = export("optimum_llama")
    next(x for x in model.graph.input if x.name == "attention_mask").type.tensor_type.elem_type = 6
    configured(tmp_path, {"model.onnx": model}, check=True)
    loaded, prompts = fuser.session(tmp_path / "out/model.onnx"), [[5, 9, 7], [3]]
    assert {value.type for value in loaded.get_inputs()[:3]} == {"tensor(int64)"}
    expected = generate(session(export("optimum_llama")), prompts)
    np.testing.assert_allclose(generate(loaded, prompts), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("files", "config", "ends", "pad"),
    [
        (CHAT, {"pad_token_id": 1}, 1, 0),
        (CHAT, {"pad_token_id": 9}, 1, 9),
        (CHAT, {"eos_token_id": None}, 1, 0),
        (
            CHAT | {"tokenizer_config.json": {"eos_token": {"content": "<|im_end|>"}}},
            {"eos_token_id": 0},
            [0, 1],
            3,
        ),
        (CHAT | {"tokenizer_config.json": {"pad_token": "word8"}}, {"pad_token_id": -1}, 1, 8),
        ({"tokenizer.json": {"model": {"vocab": [["a", 0], ["b", 0]]}}}, {"pad_token_id": 1}, 1, 63),
    ],
)
def test_the_pad_token_is_in_no_prompt_and_a_turn_ends(tmp_path, files, config, ends, pad):
    model = configured(tmp_path, files, **config)["model"]
    assert (model["eos_token_id"], model["pad_token_id"]) == (ends, pad)


def test_the_tokens_of_an_existing_config_are_corrected(tmp_path):
    model = {"vocab_size": 64, "eos_token_id": 1, "pad_token_id": 1, "decoder": {"filename": "model.onnx"}}
    assert configured(tmp_path, CHAT | {"genai_config.json": {"model": model}})["model"]["pad_token_id"] == 0


def test_the_search_is_one_that_genai_takes(tmp_path):
    given = {
        "do_sample": True,
        "num_beams": 2.0,
        "no_repeat_ngram_size": 3,
        "top_k": 0,
        "early_stopping": "never",
    }
    config = configured(tmp_path, {"generation_config.json": given}, max_position_embeddings=128.0)
    search = {"max_length": 128, "do_sample": False, "early_stopping": False, "no_repeat_ngram_size": 3}
    search |= {"num_beams": 2, "top_k": 64, "past_present_share_buffer": True}
    assert json.dumps(config["search"]) == json.dumps(search)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (
            "generation_config.json",
            {"temperature": np.nan},
            "temperature must be a finite number, and is NaN",
        ),
        ("generation_config.json", {"num_beams": 40}, "num_beams must be from 1 to 32, and is 40"),
        ("generation_config.json", {"top_p": 90}, "top_p must be from 0 to 1, and is 90"),
        ("generation_config.json", {"do_sample": "true"}, 'must be true or false, and is the text "true"'),
        (
            "generation_config.json",
            {"eos_token_id": True},
            "eos_token_id must be a whole number, and is true",
        ),
        ("config.json", {"n_positions": "128"}, 'n_positions must be a whole number, and is the text "128"'),
        ("config.json", {"n_positions": 128.5}, r"n_positions must be a whole number, and is 128\.5"),
        ("tokenizer_config.json", {"eos_token": 2}, "eos_token must be a token's text, and is 2"),
        ("tokenizer.json", {"added_tokens": [1]}, "has a damaged list of tokens"),
        (
            "genai_config.json",
            {"model": {"decoder": {"filename": "model.onnx"}}, "x": np.inf},
            "NaN or Infinity",
        ),
    ],
)
def test_a_wrong_value_is_named(tmp_path, name, content, cause):
    with pytest.raises(fuser.FuserError, match=f"{name}.*{cause}"):
        configured(tmp_path, {name: content})


def hybrid(extra="", inputs="", outputs=""):
    """Named as by transformers 5: a convolution's state and a counter in layer 0, and a cache in layer 1."""
    body = """columns = Transpose<perm=[0,2,1]>(x)  longer = Concat<axis=2>(tail, columns)
        next = Slice(longer, back, end, second)  counted = Add(count, one)
        shown = Cast<to=1>(attention_mask)  hidden = Log(shown)  axes = Constant<value=int64[2]{1,2}>()
        bias = Unsqueeze(hidden, axes)"""
    model = tiny_decoder(
        body + extra + GROWING + attending("h", "y", bias="bias"),
        f", int64[b,n] attention_mask, float[b,16,3] tail, int64 count {inputs}",
        f", float[b,16,3] next, int64 counted {outputs}",
    )
    names = {"pk": "input.1.keys", "pv": "input.1.values", "tail": "input.0.conv_states.0"}
    names |= {"k": "output.1.keys", "v": "output.1.values", "next": "output.0.conv_states.0"}
    return renamed(model, names | {"memory": "input.0.recurrent", "updated": "output.0.recurrent"})


def renamed(model, names):
    model = ir.from_proto(model)
    for value in (*model.graph.inputs, *model.graph.outputs):
        value.name = names.get(value.name, value.name)
    return ir.to_proto(model)


@needs_both_ways
def test_a_hybrid_gets_its_states_named_and_its_counter_a_default(tmp_path):
    source = put(decoder(tmp_path / "in"), {"model.onnx": hybrid()})
    report = fuser.fuse(source, tmp_path / "out", genai=True, check=True).report
    assert any("one prompt at a time" in note for note in report.models[0].notes)
    config = genai_config(tmp_path / "out")["model"]["decoder"]
    assert config["inputs"]["past_conv_names"] == "input.%d.conv_states.0"
    assert config["outputs"]["present_key_names"] == "output.%d.keys"
    assert config["layer_types"] == ["conv", "full_attention"]
    assert "count" not in {x.name for x in fuser.session(tmp_path / "out/model.onnx").get_inputs()}


@needs_both_ways
@pytest.mark.parametrize("target", TARGETS)
def test_a_padded_batch_is_an_error_on_a_hybrid(tmp_path, target):
    source = put(decoder(tmp_path / "in"), {"model.onnx": hybrid()})
    fuser.fuse(source, tmp_path / "out", genai=True, target=target)
    assert_refuses_padding(tmp_path / "out/model.onnx", hybrid())


def test_a_model_without_any_positions_takes_a_padded_batch(tmp_path):
    body = """shown = Cast<to=1>(attention_mask)  hidden = Log(shown)  axes = Constant<value=int64[2]{1,2}>()
        bias = Unsqueeze(hidden, axes)"""
    model = tiny_decoder(body + GROWING + attending("h", "y", bias="bias"), ", int64[b,n] attention_mask")
    model = renamed(model, {"pk": "past.0.key", "pv": "past.0.value", "k": "new.0.key", "v": "new.0.value"})
    fuser.fuse(
        put(decoder(tmp_path / "in"), {"model.onnx": model}), tmp_path / "out", genai=True, target="fuser"
    )
    prompts = [[5, 9, 7], [4, 8]]
    alone = np.concatenate([generate(session(model), [prompt]) for prompt in prompts])
    np.testing.assert_allclose(
        generate(fuser.session(tmp_path / "out/model.onnx"), prompts), alone, atol=2e-4
    )


@needs_both_ways
def test_beams_are_an_error_with_a_recurrent_state(tmp_path):
    update = (
        " across = Transpose<perm=[0,1,3,2]>(h)  outer = MatMul(across, g)  updated = Add(memory, outer) "
    )
    model = hybrid(update, ", float[b,2,8,8] memory", ", float[b,2,8,8] updated")
    configured(tmp_path, {"model.onnx": model}, check=True)
    assert_refuses_padding(tmp_path / "out/model.onnx", model)
    with pytest.raises(Exception, match="use no beams"):
        generate(fuser.session(tmp_path / "out/model.onnx"), [[5, 9, 7]] * 3)


def test_a_merged_decoder_is_refused_with_what_to_do(tmp_path):
    branches = """y, k, v = If(use_cache_branch) <
        then_branch = step () => (y1, k1, v1) { k1 = Concat<axis=2>(pk, h)  v1 = Concat<axis=2>(pv, g) %s },
        else_branch = first () => (y0, k0, v0) { k0 = Identity(h)  v0 = Identity(g) %s }>"""
    body = branches % (attending("h", "y1", "k1", "v1"), attending("h", "y0", "k0", "v0"))
    model = tiny_decoder(body, ", bool[1] use_cache_branch")
    with pytest.raises(fuser.FuserError, match="does not feed a merged decoder"):
        configured(tmp_path, {"model.onnx": model})
    assert_generates_alike(model, fuser.fuse(model, target="fuser", shared_cache=True).model)


def test_a_static_cache_is_refused(tmp_path):
    with pytest.raises(fuser.FuserError, match="does not feed a static cache"):
        configured(tmp_path, {"model.onnx": static(SCATTERS["elements"])})
