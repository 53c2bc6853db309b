"""Every low-bit operator, in both styles, against the float64 result of its specification."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

from fuser import FuserError, unfuse
from fuser.formats import pack_bits
from fuser.kernels.tiled import TileLayout
from fuser.probing.judging import relative_error
from fuser.probing.trials import Sample
from fuser.targets.versions import version_key
from tests.running import run_each
from tests.targets.builders import assert_standard, error, label, one_node, ops, opset, parse, tolerance

EVERYTHING = ("b", "scales", "zero_points")
both_styles = pytest.mark.parametrize("style", ["qdq", "unpack"])

FORMS = [
    *(
        {"bits": bits, "zero_point": kind, "partial_block": bits != 8, "variable": variable}
        for bits in (2, 4, 8)
        for kind in ("none", "packed", "float")
        for variable in ((), EVERYTHING)
    ),
    *({"g_idx": True, "zero_point": kind, "partial_block": True} for kind in ("none", "packed", "float")),
    {"g_idx": True, "zero_point": "packed", "bits": 2},
    {"g_idx": True, "zero_point": "packed", "variable": ("g_idx",)},
    {"bias": True, "rank": 1, "zero_point": "packed", "blocks": 4},
    {"bias": True, "variable": ("bias", "scales"), "accuracy": "int8"},
    {"dtype": "float16", "zero_point": "packed", "bits": 8},
    {"dtype": "float64", "zero_point": "packed"},
    {"n": 1, "blocks": 1, "zero_point": "packed"},
    {"n": 1, "blocks": 1, "variable": ("b",)},
    {"n": 1, "blocks": 3},
    {"blocks": 1, "partial_block": True, "block_size": 128},
    *(
        {"op": "gather", "bits": bits, "zero_point": kind, "partial_block": partial, "variable": variable}
        for bits, kind in ((2, "packed"), (4, "none"), (4, "packed"), (8, "none"))
        for partial in (False, True)
        for variable in ((), EVERYTHING)
    ),
]


@pytest.mark.parametrize(
    ("style", "before", "after"), [("qdq", 17, 21), ("unpack", 11, 11), ("unpack", 19, 19)]
)
@pytest.mark.parametrize("fields", FORMS, ids=label)
def test_results_follow_the_specification(fields, style, before, after):
    built = one_node(**fields)
    given = built.model(opset=before)
    result = unfuse(given, style=style)
    assert result.count == 1
    assert_standard(result.model)
    assert opset(result.model) == after
    assert error(result.model, built) < tolerance(fields.get("dtype", "float32"))
    assert error(result.model, built, optimize=True) < 2e-2
    assert result.model.graph.input == given.graph.input
    assert result.model.graph.output == given.graph.output
    assert given == built.model(opset=before)


@both_styles
def test_bfloat16(style):
    built = one_node(dtype="bfloat16", zero_point="packed")
    model = unfuse(built.model(opset=12), style=style).model
    assert_standard(model)
    assert relative_error(built, [ReferenceEvaluator(model).run(None, feed) for feed in built.feeds]) < 3e-2


@pytest.mark.parametrize(
    ("bits", "zero_point", "types"),
    [
        (4, "none", ["INT4", "FLOAT"]),
        (8, "none", ["INT8", "FLOAT"]),
        (4, "packed", ["UINT4", "FLOAT", "UINT4"]),
    ],
)
def test_qdq_is_one_blocked_dequantize_signed_where_symmetric(bits, zero_point, types):
    model = unfuse(one_node(bits=bits, zero_point=zero_point, partial_block=True).model()).model
    assert ops(model) == ["DequantizeLinear", "MatMul"]
    assert [TensorProto.DataType.Name(tensor.data_type) for tensor in model.graph.initializer] == types
    assert model.graph.initializer[0].dims == [91, 5]
    assert {attr.name: attr.i for attr in model.graph.node[0].attribute} == {"axis": 0, "block_size": 32}
    assert model.graph.node[1].name == "node0"


def test_zero_points_that_are_all_the_middle_code_are_symmetric():
    built = one_node(zero_point="packed")
    built.constants["zero_points0"][:] = 0x88
    model = unfuse(built.model()).model
    assert [tensor.data_type for tensor in model.graph.initializer] == [TensorProto.INT4, TensorProto.FLOAT]
    np.testing.assert_allclose(
        run_each(model, built.feeds)[1], run_each(built.model(), built.feeds)[1], atol=1e-4
    )


@both_styles
def test_groups_of_unequal_size(style):
    built = one_node(g_idx=True)
    built.constants["g_idx0"][:50] = 2
    model = unfuse(built.model(), style=style).model
    np.testing.assert_allclose(
        run_each(model, built.feeds)[1], run_each(built.model(), built.feeds)[1], atol=1e-4
    )


@pytest.mark.slow
@both_styles
@pytest.mark.parametrize("variable", [False, True])
@pytest.mark.parametrize("with_zeros", [False, True])
@pytest.mark.parametrize(
    ("dtype", "shape", "gather_axis", "quantize_axis"),
    [
        (ml_dtypes.int4, (7, 41), 0, 1),
        (ml_dtypes.uint4, (7, 48), 0, -1),
        (ml_dtypes.int4, (35, 6), 1, 0),
        (ml_dtypes.uint4, (3, 33, 7), -1, 1),
        (np.uint8, (7, 3, 8), 0, 2),
    ],
)
def test_any_gather_agrees_with_onnxruntime(
    style, variable, with_zeros, dtype, shape, gather_axis, quantize_axis
):
    if dtype is np.uint8 and with_zeros and version_key(onnxruntime.__version__) < (1, 27):
        pytest.skip("this onnxruntime miscomputes an odd count of packed zero points")
    rng = np.random.default_rng(0)
    grid = list(shape)
    grid[quantize_axis] = -(-grid[quantize_axis] // 16)
    limits = ml_dtypes.iinfo(dtype)
    tensors = {
        "data": rng.integers(limits.min, limits.max + 1, shape).astype(dtype),
        "scales": rng.normal(size=grid).astype(np.float32),
        "zeros": rng.integers(limits.min, limits.max + 1, grid).astype(dtype),
    }
    dims = ",".join("?" * (len(shape) + 1))
    model = parse(
        f"""<ir_version: 10, opset_import: ["": 14, "com.microsoft": 1]>
        g (int64[2,2] i{f", float{grid} scales" * variable}) => (float[{dims}] y) {{
            y = com.microsoft.GatherBlockQuantized
                <block_size=16, gather_axis={gather_axis}, quantize_axis={quantize_axis}>
                (data, i, scales{", zeros" * with_zeros})
        }}""",
        **{name: array for name, array in tensors.items() if name != "zeros" or with_zeros},
    )
    feeds = [{"i": np.array([[0, -1], [5, 2]])}]
    unfused = unfuse(model, style=style).model
    assert_standard(unfused)
    assert opset(unfused) == (21 if style == "qdq" else 14)
    np.testing.assert_array_equal(run_each(unfused, feeds)[0][0], run_each(model, feeds)[0][0])


@both_styles
@pytest.mark.parametrize(
    ("dtype", "scale_type", "zero_point", "variable_bias"),
    [
        ("float32", "float16", "float", False),
        ("float16", "float32", "packed", True),
        ("float32", "float32", "none", False),
        ("float32", "bfloat16", "float", False),
    ],
)
def test_tiled_operators(style, dtype, scale_type, zero_point, variable_bias):
    rng, built, widths = np.random.default_rng(0), Sample(), [5, 32]
    layout, blobs, matrices = TileLayout(70, 4, 32, zero_point, scale_type), [], []
    for n in widths:
        codes, zeros = rng.integers(16, size=(n, 3, 32), dtype=np.uint8), rng.integers(16, size=(n, 3))
        scales = rng.normal(size=(n, 3)).astype(scale_type)
        zeros, stored = {
            "none": (np.full((n, 3), 8), None),
            "packed": (zeros, pack_bits(zeros.astype(np.uint8), 4)),
            "float": (zeros + 0.5, (zeros + 0.5).astype(scale_type)),
        }[zero_point]
        blobs.append(layout.pack(pack_bits(codes, 4), scales, stored))
        matrices.append(((codes - zeros[..., None]) * scales[..., None].astype(float)).reshape(n, -1)[:, :70])
    bias = (rng.normal(size=37) * 30).astype(dtype)
    x, rows = [rng.normal(size=(m, 70)).astype(dtype) for m in (1, 5)], [np.array([-1]), np.arange(5)]
    built.flow("0", x, np.dtype(dtype), [a @ matrices[0].T + bias[:5] for a in x])
    built.flow("1", x, np.dtype(dtype), [a @ matrices[1].T + bias[5:] for a in x])
    built.flow("2", rows, np.dtype(dtype), [matrices[1][indices] for indices in rows])
    inputs = ["x0", built.store("w", np.concatenate(blobs)), built.store("bias", bias, variable_bias)]
    common = {"domain": "ai.fuser", **layout.attributes()}
    output_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    built.nodes += [
        helper.make_node("TiledMatMulNBits", inputs, ["y0", "y1"], N=widths, accuracy="int8", **common),
        helper.make_node(
            "TiledGather",
            [built.store("e", blobs[1]), "x2"],
            ["y2"],
            N=[32],
            output_type=output_type,
            **common,
        ),
    ]
    model = built.model()
    model.opset_import.append(helper.make_opsetid("ai.fuser", 1))
    result = unfuse(model, style=style)
    assert result.count == 3
    assert_standard(result.model)
    assert error(result.model, built) < tolerance(dtype)
    assert not {"w", "e"} & {tensor.name for tensor in result.model.graph.initializer}


NODE = "com.microsoft.MatMulNBits <K=96, N=5, bits=4, block_size=32> (x0, b0, scales0, zero_points0)"
HEAD = '<ir_version: 10, opset_import: ["": 12, "com.microsoft": 1, "local": 1]>'


@both_styles
def test_subgraphs_with_outer_weights(style):
    built = one_node(zero_point="packed")
    model = parse(
        f"""{HEAD} g (bool go, float[m,96] x0) => (float[m,5] y) {{
            y = If(go) <then_branch = a () => (float[m,5] t) {{ t = {NODE} }},
                        else_branch = b () => (float[m,5] e) {{ p = {NODE}  e = Neg(p) }}>
        }}""",
        **built.constants,
    )
    unfused = unfuse(model, style=style).model
    assert_standard(unfused)
    feeds = [{**built.feeds[1], "go": np.array(go)} for go in (True, False)]
    (taken,), (other,) = run_each(unfused, feeds, optimize=True)
    np.testing.assert_allclose([taken, -other], built.expected[1] * 2, atol=1e-4)
    assert sum(np.prod(tensor.dims) >= 240 for tensor in unfused.graph.initializer) == 1


@both_styles
def test_functions_with_attributes_by_reference(style):
    built = one_node(zero_point="packed")
    header = '<domain: "local", opset_import: ["": 12, "com.microsoft": 1, "local": 1]>'
    names = "x0, b0, scales0, zero_points0"
    model = parse(
        f"""{HEAD} g (float[m,96] x0) => (float[m,5] y0) {{ p = local.Outer({names})  y0 = local.Same(p) }}
        {header} Outer ({names}) => (y) {{ y = local.Inner <depth=96> ({names}) }}
        {header} Inner <depth> ({names}) => (y) {{ y = {NODE.replace("K=96", "K: int = @depth")} }}
        {header} Unused ({names}) => (y) {{ y = {NODE} }}
        {header} Same (x) => (y) {{ u = Unsqueeze <axes=[0]> (x)  y = Squeeze <axes=[0]> (u) }}""",
        **built.constants,
    )
    unfused = unfuse(model, style=style).model
    assert_standard(unfused)
    assert [function.name for function in unfused.functions] == (["Same"] if style == "unpack" else [])
    assert error(unfused, built) < 1e-5


def test_an_import_that_is_still_used_stays():
    built = one_node()
    built.nodes[0].output[0] = "product"
    built.nodes.append(helper.make_node("Inverse", ["product"], ["y0"], domain="com.microsoft"))
    assert "com.microsoft" in {entry.domain for entry in unfuse(built.model()).model.opset_import}


def test_a_model_without_low_bit_nodes_keeps_its_opset():
    model = parse('<ir_version: 7, opset_import: ["": 12]> g (float[2] x) => (float[2] y) { y = Neg(x) }')
    result = unfuse(model)
    assert (result.count, opset(result.model), ops(result.model)) == (0, 12, ["Neg"])


@both_styles
def test_files_with_external_data(style, tmp_path):
    built = one_node(n=64, blocks=8, zero_point="packed")
    onnx.save(built.model(), tmp_path / "in.onnx")
    unfuse(tmp_path / "in.onnx", tmp_path / "out.onnx", style=style, save_as_external_data=True)
    assert (tmp_path / "out.onnx.data").stat().st_size >= 64 * 128
    assert error(onnx.load(tmp_path / "out.onnx"), built) < 1e-5


def test_a_layout_that_only_cuda_knows_is_refused(tmp_path):
    built = one_node()
    built.nodes[0].attribute.append(helper.make_attribute("weight_prepacked", 1))
    with pytest.raises(FuserError, match=r"cannot unfuse MatMulNBits node 'node0': .*prepacked"):
        unfuse(built.model(), tmp_path / "out.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zero_point", ["none", "packed"])
@pytest.mark.parametrize(("n", "blocks"), [(1, 1), (1, 2), (3, 1)])
def test_few_scales_in_a_subgraph_survive_optimization(n, blocks, zero_point, bits):
    built = one_node(n, blocks, bits=bits, zero_point=zero_point)
    built.nodes[0].output[0] = "inner"
    branch = helper.make_graph(built.nodes, "branch", [], [helper.make_empty_tensor_value_info("inner")])
    choice = built.store("choice", np.array(True), variable=True)
    built.nodes = [helper.make_node("If", [choice], ["y0"], then_branch=branch, else_branch=branch)]
    assert error(unfuse(built.model()).model, built, optimize=True) < 2e-2


def test_an_operator_of_a_later_release_is_refused_by_name(tmp_path):
    model = one_node().model()
    model.graph.node.append(helper.make_node("TiledExperts", ["y0"], ["z"], "experts", domain="ai.fuser"))
    with pytest.raises(FuserError, match="cannot unfuse TiledExperts node 'experts'"):
        unfuse(model, tmp_path / "out.onnx")
    assert not list(tmp_path.iterdir())


def test_unknown_style():
    with pytest.raises(FuserError, match="unknown style 'QDQ2': give qdq or unpack"):
        unfuse(one_node().model(), style="QDQ2")
