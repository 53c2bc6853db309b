"""The shapes of onnxruntime's operators that we do not read, against its kernels."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema, get_all_opkernel_def

from fuser import io
from fuser.registry import infer_shapes
from tests.running import session

KERNELS = {each.op_name for each in get_all_opkernel_def() if each.domain == "com.microsoft"}
ATTRIBUTES = {x.name: set(x.attributes) for x in get_all_operator_schema() if x.domain == "com.microsoft"}
ROWS, HEADS, CACHE = (2, 3, 8), (2, 3, 2, 4), (2, 2, 6, 4)
LINEAR = {"q_num_heads": 2, "update_rule": "linear"}
CASES = [
    ("CausalConvWithState", [(2, 8, 3), (8, 1, 4)], 2, {}),
    ("CausalConvWithState", [(2, 8, 3), (8, 1, 4), None, (2, 8, 6)], 2, {"dilation": 2}),
    ("CausalConvWithState", [ROWS, (8, 1, 3)], 2, {"channels_last": 1}),
    ("LinearAttention", [ROWS, (2, 3, 4), (2, 3, 5)], 2, {**LINEAR, "kv_num_heads": 1}),
    ("LinearAttention", [ROWS, ROWS, (2, 3, 20), (2, 4, 4, 5)], 2, {**LINEAR, "kv_num_heads": 4}),
    ("GatedDeltaNet", [HEADS, HEADS, (2, 3, 4, 5), None, (2, 3, 4), (2, 3, 4), (2, 4, 5, 4)], 2, {}),
    ("GatedDeltaNet", [(6, 36), None, None, None, (6, 4), (6, 4), (2, 4, 5, 4)], 2, {}),
    ("LinearAttentionGate", [ROWS, (8,), (8,), ROWS], 2, {}),
    ("GatedRMSNorm", [ROWS, (4,), ROWS], 1, {}),
    ("GatedAdd", [ROWS, ROWS, (2, 3, 1)], 1, {}),
    (
        "MRotaryEmbedding",
        [ROWS, np.zeros((3, 2, 3), np.int64), (9, 4), (9, 4)],
        1,
        {"mrope_section": [2, 1, 1], "num_heads": 1},
    ),
    ("MoE", [ROWS, (6, 4), (4, 5, 8), None, (4, 8, 5)], 1, {"k": 2}),
    ("MoEGroupRouter", [ROWS, (8,)], 1, {"n_group": 2, "topk_group": 1, "top_k": 2, "group_topk": 2}),
    (
        "DecoderMaskedMultiHeadAttention",
        [*[(2, 1, 8)] * 3, None, None, CACHE, CACHE, np.array([2], np.int32)],
        3,
        {"num_heads": 2, "past_present_share_buffer": 1},
    ),
    ("FusedGemm", [(3, 8), (5, 8)], 1, {"transB": 1, "activation": "Relu"}),
    ("FusedConv", [(1, 2, 7, 7), (3, 2, 3, 3)], 1, {"strides": [2, 2], "activation": "Relu"}),
    ("DynamicQuantizeMatMul", [ROWS, np.ones((8, 5), np.int8), ()], 1, {}),
    (
        "QAttention",
        [np.ones(ROWS, np.uint8), np.ones((8, 24), np.int8), (24,), (), (), None, None, None, (2, *CACHE)],
        2,
        {"num_heads": 2},
    ),
    ("MatMulIntegerToFloat", [np.ones(ROWS, np.uint8), np.ones((8, 5), np.int8), (), ()], 1, {}),
]


@pytest.mark.parametrize(("op", "inputs", "count", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_a_rule_gives_the_shapes_that_the_kernel_does(op, inputs, count, attributes):
    if op not in KERNELS or not ATTRIBUTES[op] >= attributes.keys():
        pytest.skip("this onnxruntime lacks the operator, or one of its attributes")
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    feed = {
        name: np.ones(x, np.float32) if isinstance(x, tuple) else x
        for name, x in zip(names, inputs, strict=True)
        if name
    }
    results = [f"y{index}" for index in range(count)]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, domain="com.microsoft", **attributes)],
        op,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in results],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    loaded = io.load(model).model
    facts = map(infer_shapes(loaded).fact, loaded.graph.outputs)
    arrays = session(model).run(None, feed)
    assert [(fact.dtype.numpy(), fact.dims) for fact in facts] == [(y.dtype, y.shape) for y in arrays]


def test_every_output_of_a_recent_export_has_a_rank(shared_models):
    for path in sorted((shared_models / "modern").glob("[gm]*.onnx")):
        model = io.load(path).model
        shapes = infer_shapes(model)
        assert [y.name for y in model.graph.outputs if shapes.fact(y).dims is None] == [], path.name
