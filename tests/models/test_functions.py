"""Local functions that spell out an operator, and the inputs that their calls leave out."""

import numpy as np
import onnx
import pytest

import fuser
from tests.fusion.checking import assert_close, nodes, run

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
