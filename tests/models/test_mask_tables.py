"""A mask becomes a table of a few rows, with the same results at every position."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx_ir.passes.common import RemoveUnusedNodesPass

import fuser
from tests.kernels.weights import needs_native
from tests.models.exports import assert_settled, export
from tests.models.test_masks import ADDED, CAUSAL, OPEN, decoder, random_mask
from tests.models.test_stored import DATA
from tests.running import assert_close, run, session

pytestmark = needs_native
BLIND = "last = Constant<value = int64[1] {-1}>()  usual = And(seen, real)"
SEE_ALL = "keep = Or(usual, blind)  bias = Where(keep, none, low)"
WINDOW = "d = Sub(query, key)  near = Less(d, twenty)  seen = And(near, c)"
OTHERS = {
    "padding alone": "all = Expand(real, size)  bias = Where(all, none, low)",
    "a small fill": "fill = Constant<value = float {-2.5}>()  k = And(c, real)  bias = Where(k, none, fill)",
    "two fills": "a = Where(c, none, low)  b = Where(real, none, low)  bias = Add(a, b)",
    "a window": f"{WINDOW}  {ADDED}",
    "a window both ways": f"d = Sub(query, key)  a = Abs(d)  seen = LessOrEqual(a, twenty)  {ADDED}",
    "all but a window": f"d = Sub(query, key)  a = Abs(d)  seen = Greater(a, twenty)  {ADDED}",
    "a window without end": f"""most = Constant<value = int64 {{{2**63 - 1}}}>()  d = Sub(query, key)
        a = Abs(d)  seen = Less(a, most)  {ADDED}""",
    "joined to a part of the past": f"""before = Range(zero, start, one)  old = Less(before, twenty)
        wide = Concat<axis=0>(new, past)  left = Expand(old, wide)  square = Concat<axis=0>(new, new)
        all = Expand(yes, square)  right = Trilu<upper=0>(all)
        seen = Concat<axis=1>(left, right)  {ADDED}""",
    "causal chunks": f"""q = Div(query, twenty)  k = Div(key, twenty)  e = Equal(k, q)
        seen = And(e, c)  {ADDED}""",
    "an upper triangle": """all = Expand(low, size)  next = Add(start, one)  later = Trilu(all, next)
        bias = Where(real, later, low)""",
    "reshaped": """keep = And(c, real)  all = Where(keep, none, low)  rows = Shape<end=1>(input_ids)
        shape = Concat<axis=0>(rows, second, size)  bias = Reshape<allowzero=1>(all, shape)""",
    "blind rows see all": f"""seen = Identity(c)  {BLIND}  n = Cast<to=7>(usual)  sum = ReduceSum(n, last)
        blind = Equal(sum, zero)  {SEE_ALL}""",
    "blind rows of a window": f"""{WINDOW}  {BLIND}  hidden = Not(usual)  n = Cast<to=6>(hidden)
        all = ReduceMin(n, last)  blind = Cast<to=9>(all)  {SEE_ALL}""",
}
MASKS = CAUSAL | OPEN | OTHERS
LEFT = ("a dent in the table", "places that wrap", "a window without end")


def largest_mask(model, feed):
    """The most elements in any tensor of a run on this feed."""
    model = ir.to_proto(RemoveUnusedNodesPass()(ir.from_proto(model)).model)
    for name in (name for node in model.graph.node for name in node.output):
        if name not in {output.name for output in model.graph.output}:
            model.graph.output.add().name = name
    return max(x.size for x in session(model).run(None, feed))


def feed_of(batch, past, tokens, low=0, high=1):
    random = np.random.default_rng(0)
    mask = random.integers(low, high + 3, (batch, past + tokens)).clip(low, high)
    mask[-1:, : past + tokens // 2] = 0
    feed = {"input_ids": random.integers(13, 16, (batch, tokens)), "attention_mask": mask}
    return feed | {name: random.standard_normal((batch, 1, past, 8), np.float32) for name in ("pk", "pv")}


def assert_same_everywhere(original, *others):
    expected, *sessions = (session(x) for x in (original, *others))
    for sizes in ((3, 0, 40), (2, 25, 9), (3, 30, 1), (2, 3, 30, -1, 2), (0, 2, 3), (1, 0, 1)):
        for loaded in sessions:
            feed = feed_of(*sizes)
            assert_close(loaded.run(None, feed), expected.run(None, feed), message=str(sizes))


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_keeps_its_results_at_every_position(name):
    model = decoder(MASKS[name])
    result = fuser.fuse(model, target="fuser")
    assert_same_everywhere(model, result.model)
    assert any("queries x keys" in x for x in result.report.notes) == (name in LEFT), result.report.notes
    if name not in (*LEFT, "table"):  # The table ends at 64 keys.
        assert largest_mask(result.model, feed_of(1, 0, 200)) < 200 * 200 // 4


def test_a_mask_that_is_cut_to_the_keys_goes_with_one_that_is_not():
    longer = """more = Add(end, one)  wide = Range(zero, more, one)  d = Sub(query, wide)
        near = Less(d, twenty)  flat_bias = Where(near, none, low)
        lead = Constant<value = int64[2] {0, 1}>()  uncut = Unsqueeze(flat_bias, lead)
        last = Constant<value = int64[1] {3}>()  bias = Slice(uncut, first, total, last)"""
    model = decoder(longer, "added = Add(scores, bias)  masked = Where(c, added, low)")
    result = fuser.fuse(model, target="fuser")
    assert_same_everywhere(model, result.model)
    assert largest_mask(result.model, feed_of(1, 0, 200)) < 200 * 200 // 4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["counted", "causal chunks", "a small fill"])
def test_a_table_is_written_back_for_any_target(name):
    model = decoder(MASKS[name])
    result = fuser.fuse(model, target="fuser")
    assert_settled(result, target="fuser")
    shared = fuser.fuse(result.model, target="fuser", shared_cache=True)
    assert_same_everywhere(
        model, fuser.unfuse(result.model).model, fuser.fuse(result.model).model, shared.model
    )


@pytest.mark.slow
def test_random_masks():
    random = np.random.default_rng(1)
    for _ in range(8):
        model = decoder(random_mask(random))
        assert_same_everywhere(model, fuser.fuse(model, target="fuser").model)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["optimum_llama", "transformers_gemma2", "transformers_phi"])
def test_an_export_holds_nothing_of_queries_x_keys(name):
    fused, tokens = fuser.fuse(export(name), target="fuser").model, 512
    past = np.zeros((1, 4 if "phi" in name else 2, 0, 16), np.float32)
    by_rank = {0: np.array(5), 2: np.ones((1, tokens), np.int64), 4: past}
    feed = {x.name: by_rank[len(x.shape)] for x in session(fused).get_inputs()}
    assert largest_mask(fused, feed) < tokens * tokens


def test_a_stored_table_keeps_its_meaning():
    """The numpy reference gave the stored result."""
    stored, arrays = onnx.load(DATA / "attention_bounds_v1.onnx"), np.load(DATA / "attention_bounds_v1.npz")
    again = (fuser.unfuse(stored), fuser.fuse(stored), fuser.fuse(stored, target="fuser"))
    for model in (stored, *(result.model for result in again)):
        assert_close(run(model, {"q": arrays["q"]})[0], arrays["y"])
