"""On onnxruntime's CPU, GroupQueryAttention does the work of the nodes around it where that is the same."""

import numpy as np
import onnx
import pytest

import fuser
from tests.models.exports import assert_settled, export, quantized
from tests.running import assert_close, session
from tests.weights.checking import operators


def with_one_row_of_positions(model):
    (positions,) = (x for x in model.graph.input if x.name == "position_ids")
    positions.type.tensor_type.shape.dim[0].dim_value = 1
    del model.graph.value_info[:]
    return onnx.ModelProto.FromString(model.SerializeToString())


@pytest.mark.slow
def test_it_turns_packed_heads_itself_where_one_table_serves_the_batch():
    model = with_one_row_of_positions(quantized("optimum_llama"))
    result = fuser.fuse(model, shared_cache=True)
    attentions = [node for node in result.model.graph.node if node.op_type == "GroupQueryAttention"]
    assert [node.input[1] for node in attentions] == ["", ""]
    assert "RotaryEmbedding" not in operators(result.model)
    assert_settled(result, shared_cache=True)
    random, sessions = np.random.default_rng(0), [session(x) for x in (model, result.model)]
    for batch, past, tokens in ((3, 0, 7), (3, 6, 1), (1, 4, 5)):
        feed = {
            x.name: random.standard_normal((batch, 2, past, 16), np.float32) for x in sessions[0].get_inputs()
        }
        feed["input_ids"] = random.integers(0, 64, (batch, tokens))
        feed["position_ids"] = random.integers(0, 500, (1, tokens))
        feed["attention_mask"] = np.ones((batch, past + tokens), np.int64)
        assert_close(sessions[1].run(None, feed), sessions[0].run(None, feed), 1e-4)


@pytest.mark.slow
def test_rows_with_positions_of_their_own_keep_their_rotary_and_older_releases_their_guard():
    old, new = (
        operators(fuser.fuse(export("optimum_llama"), shared_cache=True, runtime_version=release).model)
        for release in ("1.24", "1.32")
    )
    assert old["RotaryEmbedding"] == new["RotaryEmbedding"] == 4
    assert old["Equal"] == new["Equal"] + 2
