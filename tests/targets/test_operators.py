"""Reading existing nodes: their form, their arrays, and their faults."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

from fuser import FuserError
from fuser.kernels.reference import dequantize
from fuser.kernels.tiled import TileLayout
from tests.running import run
from tests.targets.builders import form, label, one_node, parse, weights


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"bits": 2, "zero_point": "float", "dtype": "float16", "partial_block": True},
        {"bits": 8, "zero_point": "packed", "accuracy": "int8", "bias": True, "g_idx": True},
        {"zero_point": "packed", "variable": ("scales", "zero_points")},
        {"g_idx": True, "variable": ("g_idx",)},
        {"op": "gather", "zero_point": "packed", "partial_block": True},
    ],
    ids=label,
)
def test_the_form_is_read_back(fields):
    (packed,) = weights(one_node(**fields).model())
    assert (packed.form, packed.n, packed.blocks, packed.plain) == (
        form(**fields, odd_blocks=True),
        5,
        3,
        True,
    )


def test_an_initializer_that_a_caller_can_override_is_not_constant():
    model = one_node().model()
    model.graph.input.append(helper.make_tensor_value_info("scales0", 1, [5, 3]))
    assert weights(model)[0].form.variable == {"scales"}


@pytest.mark.parametrize(("shape", "rank"), [((15,), 1), ((5, 3), 2), ((5, 3, 1), 3)])
def test_scales_of_any_rank(shape, rank):
    built = one_node(bias=True)
    scales = built.constants["scales0"]
    built.constants["scales0"] = scales.reshape(shape)
    (packed,) = weights(built.model())
    assert (packed.scales_rank, packed.zero_point_rank) == (rank, None)
    np.testing.assert_array_equal(packed.arrays().scales, scales)
    np.testing.assert_array_equal(packed.bias_array(), built.constants["bias0"])


def gather(text, **tensors):
    head = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
    return parse(f"{head} g (int64[3] i) => (float[3,?] y) {{ {text} }}", **tensors)


@pytest.mark.parametrize("zeros", ["", ", zeros"])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_nibble_tables_get_the_meaning_of_matmulnbits(dtype, zeros):
    rng = np.random.default_rng(0)
    model = gather(
        f"y = com.microsoft.GatherBlockQuantized <block_size=16> (data, i, scales{zeros})",
        data=rng.integers(16, size=(3, 41)).astype(dtype),
        scales=rng.normal(size=(3, 3)).astype(np.float32),
        zeros=rng.integers(16, size=(3, 3)).astype(dtype),
    )
    (packed,) = weights(model)
    arrays = packed.arrays()
    assert (arrays.zero_points is None) == (packed.form.zero_point == "none")
    table = dequantize(*arrays[:3], k=41, bits=4, block_size=16)
    np.testing.assert_array_equal(table, run(model, {"i": np.arange(3)})[0])


def test_a_table_shared_through_a_reshape_is_constant():
    b = np.arange(48, dtype=np.uint8).reshape(3, 2, 8)
    text = "rows = Reshape(b, to)  y = com.microsoft.GatherBlockQuantized <block_size=16> (rows, i, scales)"
    (packed,) = weights(gather(text, b=b, to=np.array([3, 16]), scales=np.ones((3, 2), np.float32)))
    np.testing.assert_array_equal(packed.arrays().b, b)


def test_valid_nodes_that_are_not_a_plain_matrix():
    text = "y = com.microsoft.GatherBlockQuantized <block_size=16, quantize_axis=0> (data, i, scales)"
    for dtype in (ml_dtypes.int4, ml_dtypes.float8_e4m3fn):
        model = gather(text, data=np.zeros((32, 2), dtype), scales=np.ones((2, 2), np.float32))
        assert not weights(model)[0].plain
    built = one_node()
    built.constants["b0"] = np.zeros((0, 3, 16), np.uint8)
    assert "omitted projection" in weights(built.model())[0].obstacle


@pytest.mark.parametrize(
    ("op", "name", "value", "message"),
    [
        ("matmul", "K", None, "attribute K: expected an integer, found none"),
        ("matmul", "N", -5, "attribute N: expected 1 or more, found -5"),
        ("matmul", "bits", 4.0, "attribute bits: expected an integer, found FLOAT"),
        ("matmul", "accuracy_level", 5, "attribute accuracy_level: expected 0 to 4, found 5"),
        ("matmul", "bias0", np.ones(4, np.float32), "input bias ('bias0'): expected shape [5], found [4]"),
        (
            "matmul",
            "scales0",
            np.ones((3, 5), np.float32),
            "input scales ('scales0'): expected shape [5, 3] or [15], found [3, 5]",
        ),
        (
            "matmul",
            "zero_points0",
            np.ones((5, 2), np.int8),
            "input zero_points ('zero_points0'): expected type uint8 or float32, found int8",
        ),
        ("gather", "block_size", 0, "attribute block_size: expected a power of 2 from 16, found 0"),
        ("gather", "quantize_axis", 2, "attribute quantize_axis: expected -2 to 1, found 2"),
        (
            "gather",
            "scales0",
            np.ones(15, np.float32),
            "input scales ('scales0'): expected shape [5, 3], found [15]",
        ),
        (
            "gather",
            "zero_points0",
            np.ones((5, 3), np.uint8),
            "input zero_points ('zero_points0'): expected shape [5, 2], found [5, 3]",
        ),
    ],
)
def test_faults_name_the_node_the_input_and_both_values(op, name, value, message):
    built = one_node(op=op, zero_point="packed", bias=op == "matmul")
    node = built.nodes[0]
    if name in built.constants:
        built.constants[name] = value
    else:
        kept = [attr for attr in node.attribute if attr.name != name]
        del node.attribute[:]
        node.attribute.extend(kept + ([] if value is None else [helper.make_attribute(name, value)]))
    with pytest.raises(FuserError) as caught:
        weights(built.model())
    assert str(caught.value) == f"{node.op_type} node 'node0': {message}"


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"N": [17]}, r"input W \('w'\): expected shape \[640\], found \[320\]"),
        ({"N": [8, 8]}, "outputs: expected 2, found 1"),
        ({"layout_version": 9}, "layout_version 9 is unknown"),
        ({"accuracy": "fast"}, "attribute accuracy: expected exact, int16 or int8, found 'fast'"),
    ],
)
def test_faults_of_a_tiled_node(changed, message):
    built, layout = one_node(n=16, blocks=1), TileLayout(32, 4, 32, "none", "float32")
    built.constants = {"w": layout.pack(built.constants["b0"], built.constants["scales0"])}
    attributes = layout.attributes() | {"N": [16], "accuracy": "exact"} | changed
    built.nodes = [
        helper.make_node("TiledMatMulNBits", ["x0", "w"], ["y0"], "t", domain="ai.fuser", **attributes)
    ]
    model = built.model()
    model.opset_import.append(helper.make_opsetid("ai.fuser", 1))
    with pytest.raises(FuserError, match=f"^TiledMatMulNBits node 't': {message}"):
        weights(model)
