"""Local functions that spell out an operator, and the inputs that their calls leave out."""

import numpy as np
import onnx
import pytest

import fuser
from tests.models.exports import domains
from tests.running import assert_close, run
from tests.weights.checking import nodes

RANDOM = np.random.default_rng(0)
HEADER = '<ir_version: 10, opset_import: ["" : 21, "local" : 1, "com.microsoft" : 1]>'


@pytest.mark.parametrize("target", ["onnxruntime", "fuser", "cuda", None])
def test_no_written_node_ends_in_an_empty_input(target):
    model = onnx.parser.parse_model(f"""{HEADER}
        g (float[2,3,4] x, float[2,3,4] z) => (float[2,3,4] y) <float[4] g = {{1, 2, -3, 4}}> {{
            a = local.AddNorm(x, z, g)
            y = Clip(a, "", "")
        }}
        <domain: "local", opset_import: ["" : 21, "com.microsoft" : 1]>
        AddNorm (x, z, gain, bias) => (y) {{
            wide = com.microsoft.Gelu(z)
            sum = Add(x, wide)
            y, mean, deviation = LayerNormalization(sum, gain, bias)
        }}""")
    written = (fuser.fuse(model, target=target) if target else fuser.unfuse(model)).model
    assert all(node.input[-1] for node in nodes(written) if node.input)
    feeds = {name: RANDOM.standard_normal((2, 3, 4), np.float32) for name in "xz"}
    assert_close(run(written, feeds, optimize=True), run(model, feeds))


def test_a_loop_that_carries_nothing_still_lists_its_condition():
    model = onnx.parser.parse_model(f"""{HEADER}
        g (int64 n) => (int64[?] y) {{
            y = Loop(n, "") <body = b (int64 i, bool go) => (bool on, int64 each) {{
                on = Identity(go)
                each = Mul(i, i)
            }}>
        }}""")
    assert run(fuser.fuse(model).model, {"n": np.array(4)})[0].tolist() == [0, 1, 4, 9]


def calling(call, function, body):
    """A graph of one call to a function in onnxruntime's domain, and its feeds."""
    model = onnx.parser.parse_model(f"""{HEADER}
        g (float[2,3,4] x, float[2,3,4] z) => (float[2,3,4] y) <float[4] g = {{1, 2, -3, 4}}> {{
            y = com.microsoft.{call}
        }}
        <domain: "com.microsoft", opset_import: ["" : 21]>
        {function} => (y) {{ {body} }}""")
    return model, {name: RANDOM.standard_normal((2, 3, 4), np.float32) for name in "xz"}


SILU = "s = Sigmoid(x)  y = Mul(x, s)"
# With a kernel in every release, and not read by any pass.
WITH_KERNEL = (
    "Trilu(x)",
    "Trilu (x)",
    "upper = Trilu(x)  no = Constant <value_float = 0.0> ()  e = Tanh(no)  y = Add(upper, e)",
)


@pytest.mark.parametrize(
    "options",
    [{}, {"target": "fuser"}, {"target": "cuda"}, {"quantize": "int8"}, {"runtime_version": "1.24"}],
    ids=str,
)
def test_a_function_with_a_kernel_stays_for_releases_without_it(options):
    model, feeds = calling(*WITH_KERNEL)
    written = fuser.fuse(model, **options).model
    assert [node.domain for node in written.graph.node] == ["com.microsoft"]
    assert [function.name for function in written.functions] == ["Trilu"]
    assert_close(run(written, feeds, optimize=True), run(model, feeds))


def test_a_function_is_inlined_for_a_runtime_without_the_kernel():
    written = fuser.fuse(calling(*WITH_KERNEL)[0], target="openvino").model
    assert domains(written) == {""}


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, "QuickGelu"), ({"runtime_version": "99.0"}, "Novel"), ({"target": "webgpu"}, "Novel")],
    ids=str,
)
def test_a_function_is_inlined_only_where_it_is_known_to_have_no_kernel(options, expected):
    model, feeds = calling("Novel(x)", "Novel (x)", SILU)
    written = fuser.fuse(model, **options).model
    assert [node.op_type for node in written.graph.node] == [expected]
    assert_close(run(written, feeds), run(model, feeds))


def test_a_function_that_spells_out_a_layer_is_read_as_that_layer():
    model, feeds = calling(
        "SkipLayerNormalization <epsilon = 0.5> (x, z, g)",
        "SkipLayerNormalization <epsilon> (x, skip, gain, bias)",
        "sum = Add(x, skip)  y = LayerNormalization <epsilon: float = @epsilon> (sum, gain, bias)",
    )
    result = fuser.fuse(model, target="fuser")
    assert [layer.description for layer in result.report.layers] == ["already SkipLayerNormalization"]
    for written in (result.model, fuser.fuse(model).model, fuser.unfuse(model).model):
        assert not written.functions
        assert_close(run(written, feeds, optimize=True), run(model, feeds))
