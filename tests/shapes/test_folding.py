"""The `shapes` pass."""

import numpy as np
import pytest

import fuser
from tests.fusion.checking import operators, run
from tests.runtime.builders import parsed

CONSTANTS = """int64[1] one = {1}, int64[1] two = {2}, int64[2] tail = {2, 4}, int64[2] large = {512, 8},
    float unit = {1}, float zero = {0}"""


def model_of(body):
    return parsed(f"(float[b,s,8] x) => (float[] y) <{CONSTANTS}> {{ {body} }}")


@pytest.mark.parametrize(
    ("body", "after"),
    [
        ("a = Cast<to=1>(x)  s = Shape(a)  b = Reshape(a, s)  c = Mul(b, unit)  y = Neg(c)", "Neg"),
        (
            "lead = Shape<end=2>(x)  to = Concat<axis=0>(lead, tail)  a = Reshape(x, to)  y = Neg(a)",
            "Reshape Neg",
        ),
        ("s = Shape(x)  n = Gather(s, two)  f = Cast<to=1>(n)  r = Sqrt(f)  y = Div(x, r)", "Div"),
        ("a = Exp(x)  b = Exp(x)  y = Add(a, b)", "Exp Add"),
        ("a = Transpose<perm=[0,1,2]>(x)  y = Neg(a)", "Neg"),
    ],
)
def test_what_folds(body, after):
    model = model_of(body)
    result = fuser.fuse(model).model
    assert [node.op_type for node in result.graph.node] == after.split()
    for shape in ((2, 3, 8), (1, 1, 8), (1, 0, 8)):
        x = np.random.default_rng(0).standard_normal(shape).astype(np.float32)
        if "Reshape(a, s)" not in body or x.size:
            np.testing.assert_array_equal(run(result, {"x": x})[0], run(model, {"x": x})[0], strict=True)
    assert operators(fuser.fuse(model, skip="shapes").model) == operators(model)


@pytest.mark.parametrize(
    "body",
    [
        "a = Cast<to=10>(x)  b = Cast<to=1>(a)  y = Neg(b)",
        "a = Add(x, zero)  y = Reciprocal(a)",
        "a = RandomNormalLike(x)  b = RandomNormalLike(x)  y = Sub(a, b)",
        "a = Softmax<axis=1>(x)  b = Softmax<axis=2>(x)  y = Sub(a, b)",
        "wide = Expand(unit, large)  y = Add(x, wide)",
        "s = Shape(x)  n = Gather(s, one)  f = Cast<to=1>(n)  y = Div(x, f)",
    ],
)
def test_what_would_change_a_result_or_grow_the_file_stays(body):
    assert operators(fuser.fuse(model_of(body)).model) == operators(model_of(body))
