"""A mask is taken for causal only where that is proved, and the results are the same either way."""

import numpy as np
import onnx
import onnxruntime
import pytest

import fuser
from fuser.targets.versions import is_newer
from tests.models.exports import export
from tests.models.test_decoding import DECODERS
from tests.running import session

HAS_BOTH_WAYS = not is_newer("1.30", onnxruntime.__version__)
TRIANGLE = np.tri(64, dtype=bool)
DENTED = TRIANGLE | (np.arange(64 * 64).reshape(64, 64) == 30 * 64 + 31)

ADDED = "keep = And(seen, real)  bias = Where(keep, none, low)"
CAUSAL = {
    "compared": f"seen = LessOrEqual(key, query)  {ADDED}",
    "distance": f"d = Sub(key, query)  seen = Less(d, one)  {ADDED}",
    "triangle": f"""all = Expand(yes, size)  k = Squeeze(past)  seen = Trilu<upper=0>(all, k)  {ADDED}""",
    "table": f"rows = Slice(triangle, past, total)  seen = Slice(rows, first, total, second)  {ADDED}",
    "joined": f"""old = Concat<axis=0>(new, past)  square = Concat<axis=0>(new, new)  left = Expand(yes, old)
        all = Expand(yes, square)  right = Trilu<upper=0>(all)
        seen = Concat<axis=1>(left, right)  {ADDED}""",
    "counted": f"""count = CumSum(attention_mask, one)  own = Slice(count, past, total, second)
        q = Unsqueeze(own, by_query)  k = Unsqueeze(count, by_key)  seen = GreaterOrEqual(q, k)  {ADDED}""",
    "narrowed by the tokens": f"t = Not(block)  s = Or(t, same)  seen = And(c, s)  {ADDED}",
    "with no padding": "bias = Where(c, none, low)",
    "padding sees all": """own = Slice(attention_mask, past, total, second)  q = Unsqueeze(own, by_query)
        blind = Equal(q, zero)  usual = And(c, real)  keep = Or(usual, blind)
        bias = Where(keep, none, low)""",
    "in floats": """a = Cast<to=1>(c)  b = Cast<to=1>(entries)  both = Mul(a, b)
        unit = Cast<to=1>(one)  hidden = Sub(unit, both)  bias = Mul(hidden, low)""",
}
OPEN = {
    "both ways": f"seen = Identity(yes)  {ADDED}",
    "image tokens": f"seen = Or(c, block)  {ADDED}",
    "one ahead": f"q = Add(query, one)  seen = LessOrEqual(key, q)  {ADDED}",
    "from the 20th on": f"far = Greater(query, twenty)  seen = Or(c, far)  {ADDED}",
    "far ahead": f"q = Add(query, twenty)  f = Greater(key, q)  seen = Or(c, f)  {ADDED}",
    "chunks": f"q = Div(query, twenty)  k = Div(key, twenty)  seen = LessOrEqual(k, q)  {ADDED}",
    "a dent in the table": CAUSAL["table"].replace("triangle", "dented"),
    "in a long run": f"long = Greater(total, twenty)  seen = Or(c, long)  {ADDED}",
    "marked in the mask": f"m = Greater(entries, one)  seen = Or(c, m)  {ADDED}",
    "later padding": "keep = Equal(c, real)  bias = Where(keep, none, low)",
    "a prefix marked by zeros": """own = Slice(attention_mask, past, total, second)
        q = Unsqueeze(own, by_query)  sum = Add(q, entries)  prefix = Equal(sum, zero)
        seen = Or(c, prefix)  bias = Where(seen, none, low)""",
    "all hidden alike": "far = Greater(key, twenty)  s = And(c, far)  bias = Where(s, none, low)",
    "places that wrap": f"""ten = Mul(twenty, twenty)  k = Mul(key, ten)  q = Mul(query, ten)
        a = Cast<to=3>(k)
        b = Cast<to=3>(q)  seen = LessOrEqual(a, b)  {ADDED}""",
}


def decoder(masking, applying="masked = Add(scores, bias)"):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        decoder (int64[b,s] input_ids, int64[b,t] attention_mask, float[b,1,p,8] pk, float[b,1,p,8] pv)
            => (float[b,s,8] y, float[b,1,t,8] nk, float[b,1,t,8] nv)
        <int64 zero = {{0}}, int64 one = {{1}}, int64 twenty = {{20}}, int64 image = {{15}}, bool yes = {{1}},
         float none = {{0}}, float low = {{-3e38}}, int64[1] first = {{0}}, int64[1] second = {{1}},
         int64[2] by_key = {{1, 2}}, int64[2] by_query = {{1, 3}}, int64[3] flat = {{0, 0, 8}}> {{
        past = Shape<start=2, end=3>(pk)  new = Shape<start=1>(input_ids)  total = Add(past, new)
        size = Concat<axis=0>(new, total)  start = Squeeze(past)  end = Squeeze(total)
        key = Range(zero, end, one)  places = Range(start, end, one)  query = Unsqueeze(places, second)
        same = Equal(key, query)  entries = Unsqueeze(attention_mask, by_key)  real = Cast<to=9>(entries)
        is_image = Equal(input_ids, image)  pads = Concat<axis=0>(first, past, first, first)
        images = Pad(is_image, pads)  iq = Unsqueeze(is_image, by_query)  ik = Unsqueeze(images, by_key)
        block = And(iq, ik)  c = LessOrEqual(key, query)  {masking}
        h = Gather(table, input_ids)  x = Unsqueeze(h, second)
        nk = Concat<axis=2>(pk, x)  nv = Concat<axis=2>(pv, x)  kt = Transpose<perm=[0,1,3,2]>(nk)
        scores = MatMul(x, kt)  {applying}  weights = Softmax(masked)  o = MatMul(weights, nv)
        turned = Transpose<perm=[0,2,1,3]>(o)  y = Reshape(turned, flat) }}""")
    table = np.random.default_rng(0).standard_normal((16, 8), np.float32) / 2
    stored = {"table": table, "triangle": TRIANGLE, "dented": DENTED}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in stored.items())
    return model


def is_causal(model):
    nodes = [node for node in model.graph.node if node.op_type == "GroupQueryAttention"]
    assert nodes
    return all(attribute.name != "causal" for node in nodes for attribute in node.attribute)


def assert_same_for_tokens(original, fused):
    random, sessions = np.random.default_rng(0), [session(x) for x in (original, fused)]
    for batch, past, tokens, most in ((3, 0, 40, 1), (1, 25, 9, 1), (3, 30, 1, 1), (1, 0, 9, 2)):
        mask = np.minimum(random.integers(0, 5, (batch, past + tokens)), most)
        feed = {"input_ids": random.integers(10, 16, (batch, tokens)), "attention_mask": mask}
        feed |= {name: random.standard_normal((batch, 1, past, 8), np.float32) for name in ("pk", "pv")}
        expected, found = (loaded.run(["y"], feed)[0][mask[:, past:] > 0] for loaded in sessions)
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", DECODERS)
def test_the_exporters_masks_are_proved_causal(name):
    assert is_causal(fuser.fuse(export(name), shared_cache=True, runtime_version="1.24").model)


@pytest.mark.parametrize("name", CAUSAL)
def test_a_causal_mask_is_proved_so_in_any_spelling(name):
    fused = fuser.fuse(decoder(CAUSAL[name]), shared_cache=True, runtime_version="1.24").model
    assert is_causal(fused)
    if name != "in floats":  # which has no meaning for an entry of 2
        assert_same_for_tokens(decoder(CAUSAL[name]), fused)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPEN)
def test_any_other_mask_keeps_its_results_or_is_refused(name):
    model = decoder(OPEN[name])
    with pytest.raises(fuser.FuserError, match=r"may let a token see later ones.* before 1\.30"):
        fuser.fuse(model, shared_cache=True, runtime_version="1.29")
    result = fuser.fuse(model, shared_cache=True)
    assert not is_causal(result.model) and result.report.runtime_version == "onnxruntime 1.30"
    assert fuser.fuse(result.model).report.runtime_version == "onnxruntime 1.30"
    if HAS_BOTH_WAYS:
        assert_same_for_tokens(model, result.model)


def random_mask(random):
    """A few tests of the places and the tokens, joined at random."""
    lines, truths = [], ["c", "c", "c", "block", "same", "real"]
    for step in range(random.integers(1, 5)):
        compare, join = (
            random.choice(["Less", "Greater", "Equal", "LessOrEqual"]),
            random.choice(["And", "Or"]),
        )
        offset, other = random.choice(["one", "zero", "twenty", "past", "new"]), random.choice(truths)
        lines += [
            f"n{step} = {random.choice(['Add', 'Sub', 'Mul', 'Min', 'Max'])}(query, {offset})",
            f"t{step} = {compare}(key, n{step})",
            f"u{step} = {join}({random.choice([f't{step}', 'c'])}, {other})",
        ]
        truths += [f"u{step}", f"t{step}"]
    return "  ".join([*lines, f"seen = Or({truths[-2]}, same)", ADDED])


@pytest.mark.slow
def test_a_random_mask_that_is_taken_for_causal_is_so():
    random, proved = np.random.default_rng(0), 0
    for _ in range(30):
        model = decoder(random_mask(random))
        if is_causal(fused := fuser.fuse(model, shared_cache=True).model):
            assert_same_for_tokens(model, fused)
            proved += 1
    assert 5 < proved < 25
