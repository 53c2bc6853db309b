"""The `shapes` pass."""

import numpy as np
import pytest

import fuser
from tests.run.builders import parsed
from tests.running import run, session
from tests.weights.checking import operators

CONSTANTS = """int64[1] one = {1}, int64[1] two = {2}, int64[2] tail = {2, 4}, int64[2] large = {512, 8},
    float unit = {1}, float zero = {0}"""


def model_of(body):
    return parsed(f"(float[b,s,8] x) => (float[] y) <{CONSTANTS}> {{ {body} }}")


@pytest.mark.slow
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
    expected, found = (session(each).run(None, feed)[0] for each in (model, fuser.fuse(model).model))
    np.testing.assert_array_equal(found, expected, strict=True)


def results_agree(model, feed):
    """Also with optimization on, where the runtime folds by its own inference. Gives the fused model."""
    fused = fuser.fuse(model).model
    for optimize in (False, True):
        expected, found = (run(each, feed, optimize=optimize)[0] for each in (model, fused))
        np.testing.assert_array_equal(found, expected, strict=True)
    return fused


def ones(**shapes):
    return {name: np.ones(shape, np.float32) for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("body", "feed"),
    [
        ("n = Shape<end=1>(z)  t = Concat<axis=0>(n, six)  r = Reshape(x, t)", ones(x=(2, 6), z=(0, 6))),
        ("r = Concat<axis=0>(z, x)", ones(x=(2, 6), z=(0, 5))),
        (
            "n = Shape<end=1>(z)  t = Concat<axis=0>(n, open)  r = Reshape<allowzero=1>(z, t)",
            ones(x=(2, 6), z=(0, 6)),
        ),
    ],
)
def test_an_empty_tensor_has_the_shape_that_the_runtime_gives_it(body, feed):
    stored = "int64[1] six = {6}, int64[1] open = {-1}"
    tail = "s = Shape(r)  k = Shape(z)  both = Concat<axis=0>(s, k)  y = Cast<to=1>(both)"
    model = parsed(f"(float[a,6] x, float[n,m] z) => (float[] y) <{stored}> {{ {body}  {tail} }}")
    try:
        run(model, feed)
    except Exception:
        pytest.skip("an older onnxruntime refuses a -1 beside a 0")
    results_agree(model, feed)


@pytest.mark.parametrize(("condition", "stays"), [("squeezable", False), ("asked", True)])
def test_a_branch_that_cannot_run_does_not_stop_the_model_from_loading(condition, stays):
    stored = "int64[2] rest = {-1, 2}, int64[1] one = {1}"
    model = parsed(f"""(float[b,8] x, bool asked) => (float[] y) <{stored}> {{
        lead = Shape<end=1>(x)  to = Concat<axis=0>(lead, rest)  v = Reshape(x, to)
        n = Shape<start=1, end=2>(v)  squeezable = Equal(n, one)
        y = If({condition}) <then_branch = t() => (float[] o) {{ o = Squeeze(v, one) }},
            else_branch = e() => (float[] o) <float k = {{2}}> {{ o = Mul(v, k) }}> }}""")
    assert ("If" in operators(results_agree(model, ones(x=(3, 8)) | {"asked": np.array(False)}))) == stays


def test_inputs_that_share_a_name_may_still_broadcast():
    model = parsed("""(float[b,s] x, float[b,s] p) => (float[] y) <int64[1] open = {-1}> {
        n = Shape<start=1>(x)  to = Concat<axis=0>(open, n)  r = Reshape(x, to)
        a = Neg(r)  q = Neg(p)  h = Add(a, q)  u = Sin(h)  v = Cos(u)  w = Abs(v)  y = Mul(w, h) }""")
    for feed in (ones(x=(2, 5), p=(1, 5)), ones(x=(1, 5), p=(2, 5))):
        fused = results_agree(model, feed)
    assert "Reshape" not in operators(fused)
    assert fused.graph.input == model.graph.input


def test_torch_s_rounded_division_of_a_size_folds():
    model = parsed("""(float[n] x) => (int64[] y) <int64[1] one = {1}, int64[1] four = {4}> {
        n = Shape(x)  sign = Sign(n)  positive = Equal(sign, one)  other = Not(positive)
        rest = Mod(n, four)  uneven = Cast<to=9>(rest)  both = And(other, uneven)  less = Cast<to=7>(both)
        whole = Div(n, four)  floor = Sub(whole, less)  y = Neg(floor) }""")
    for length in (0, 3, 9):
        assert set(operators(results_agree(model, ones(x=length)))) == {"Shape", "Div", "Neg"}


@pytest.mark.parametrize(
    ("body", "length"),
    [
        ("y = Resize(x, , scales)", 7),
        ("y = MaxPool<kernel_shape=[2], strides=[3], pads=[1,1], ceil_mode=1>(x)", 4),
        ("y = MaxPool<kernel_shape=[11], strides=[2]>(x)", 1),
        (
            """y = Loop(two, , x) <body = b(int64 i, bool c, float[1,1,10] v) => (bool d, float[] o) {
                d = Identity(c)  o = Concat<axis=2>(v, x) }>""",
            30,
        ),
    ],
)
def test_a_right_declared_shape_is_not_corrected(body, length):
    stored = "float[3] scales = {1, 1, 0.7}, int64 two = {2}"
    model = parsed(f"(float[1,1,10] x) => (float[1,1,{length}] y) <{stored}> {{ {body} }}")
    assert fuser.fuse(model).model.graph.output == model.graph.output
