"""The nodes around a low-bit product, which it drops or takes in."""

import numpy as np
import pytest
from onnx import numpy_helper

import fuser
from tests.models.exports import TARGETS
from tests.run.builders import parsed
from tests.running import run
from tests.weights.checking import operators

PRODUCT = "com.microsoft.MatMulNBits<K=32, N=32, bits=4, block_size=32>"
RANDOM = np.random.default_rng(0)


def with_weights(text, names="ab"):
    model = parsed(text)
    if all(each.domain != "com.microsoft" for each in model.opset_import):
        model.opset_import.add(domain="com.microsoft", version=1)
    for name in names:
        codes, scales = RANDOM.integers(0, 256, (32, 1, 16), np.uint8), RANDOM.random(32, np.float32) / 50
        model.graph.initializer.extend(
            [
                numpy_helper.from_array(codes, f"{name}_codes"),
                numpy_helper.from_array(scales, f"{name}_scales"),
            ]
        )
    return model


def assert_equal_on(model, result, feed):
    np.testing.assert_allclose(run(result, feed)[0], run(model, feed)[0], atol=1e-5, strict=True)


@pytest.mark.parametrize("target", TARGETS)
def test_a_reshape_between_two_products_goes_with_one_of_them(target):
    model = with_weights(f"""(float[b,s,32] x) => (float[] y) <int64[2] rows = {{-1, 32}}> {{
        flat = Reshape(x, rows)  p = {PRODUCT}(flat, a_codes, a_scales)  shape = Shape(x)
        tall = Reshape(p, shape)  q = {PRODUCT}(tall, b_codes, b_scales)
        z = Reshape(q, rows)  y = Softmax<axis=0>(z) }}""")
    result = fuser.fuse(model, target=target).model
    assert operators(result)["Reshape"] == 1
    assert_equal_on(model, result, {"x": RANDOM.random((2, 3, 32), np.float32)})


@pytest.mark.parametrize("added", ["xu", "ux"])
def test_branches_that_use_the_same_names_keep_their_own_shapes(added):
    first, second = (
        f"g() => (float[] o) {{ p = {PRODUCT}(x, {w}_codes, {w}_scales)  r = Neg({other})  o = Add(p, r) }}"
        for w, other in zip("ab", added, strict=True)
    )
    model = with_weights(f"""(float[b,4,32] x, float[b,1,32] u, bool c) => (float[] y) {{
        y = If(c) <then_branch = {first}, else_branch = {second}> }}""")
    result = fuser.fuse(model, target="fuser").model
    assert operators(result)["TiledLayerMatMul"] == 1
    feed = {"x": RANDOM.random((2, 4, 32), np.float32), "u": RANDOM.random((2, 1, 32), np.float32)}
    for taken in (True, False):
        assert_equal_on(model, result, feed | {"c": np.array(taken)})


def test_a_gate_goes_into_its_products_though_a_third_reads_their_input():
    model = with_weights(
        f"""(float[b,s,32] x) => (float[] y) {{
        gate = {PRODUCT}(x, a_codes, a_scales)  up = {PRODUCT}(x, b_codes, b_scales)
        step = Sigmoid(gate)  silu = Mul(gate, step)  mixed = Mul(silu, up)
        share = {PRODUCT}(x, c_codes, c_scales)  y = Sub(mixed, share) }}""",
        "abc",
    )
    result = fuser.fuse(model, target="fuser").model
    assert operators(result) == {"TiledLayerMatMul": 1, "TiledMatMulNBits": 1, "Sub": 1}
    assert_equal_on(model, result, {"x": RANDOM.random((2, 3, 32), np.float32)})
