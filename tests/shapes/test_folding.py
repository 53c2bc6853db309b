"""The `shapes` pass."""

import numpy as np
import pytest

import fuser
from tests.fusion.checking import open_session, operators, run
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


MISLEADING = {
    "a loop's input has the name of an outer value": """a = Identity(x)  z = Neg(x)
        y = Loop(turns, yes, z) <body = b(int64 k, bool c, float[1,1,5] x) => (bool d, float[1,1,5] o) {
            d = Identity(c)  o = Add(x, a) }>""",
    "a branch's initializer has the name of an outer value": """a = Identity(x)
        y = If(yes) <then_branch = t() => (float[1,1,5] o) <float[1] x = {7}> { o = Add(x, a) },
            else_branch = e() => (float[1,1,5] o) { o = Neg(a) }>""",
    "a carried value outgrows its declaration": """
        z, y = Loop(turns, yes, x) <body = b(int64 k, bool c, float[1,1,5] v)
            => (bool d, float[] o, float f) {
            d = Identity(c)  o = Concat<axis=2>(v, x)  n = Size(v)  f = Cast<to=1>(n) }>""",
    "a last window starts in the padding": """
        p = MaxPool<kernel_shape=[2], strides=[2], pads=[1,1], ceil_mode=1>(x)
        n = Size(p)  y = Cast<to=1>(n)""",
    "a scaled size depends on the precision": "r = Resize(x, , scales)  n = Size(r)  y = Cast<to=1>(n)",
}


@pytest.mark.parametrize("name", MISLEADING)
def test_names_and_sizes_that_mislead_change_no_result(name):
    stored = "int64 turns = {3}, bool yes = {1}, float[3] scales = {1, 1, 1.4}"
    model = parsed(f"(float[1,1,5] x) => (float[] y) <{stored}> {{ {MISLEADING[name]} }}")
    model.opset_import[0].version = 19
    feed = {"x": np.arange(1, 6, dtype=np.float32).reshape(1, 1, 5)}
    expected, found = (
        open_session(each, optimize=False).run(None, feed)[0] for each in (model, fuser.fuse(model).model)
    )
    np.testing.assert_array_equal(found, expected, strict=True)
