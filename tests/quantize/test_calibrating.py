"""Calibration lowers the loss wherever a matrix is read, and `--bits` is spent where the loss is."""

from itertools import product

import numpy as np
import pytest

import fuser
from fuser.formats import Scheme
from fuser.fusing.sampling.sampler import Sampler
from fuser.quantize.calibration import sweep, trials
from fuser.quantize.calibration.widths import spend
from fuser.quantize.moments import Moments
from tests.graphs import Graph
from tests.running import run

pytestmark = pytest.mark.slow

K, COUNT, SAMPLES, ROWS = 64, 4, 24, 40


def signal(g, *shape):
    """A few directions hold most of it, as in real activations."""
    mixing = np.random.default_rng(1).standard_normal((K, K)) * 0.8 ** np.arange(K)[:, None]
    return (g.normal(*shape, K) @ mixing).astype(np.float32)


def given(g, dtype=np.float32):
    return g.input(signal(g, SAMPLES, ROWS).astype(dtype), ["batch", ROWS, K])


def weight(g, *shape, dtype=np.float32):
    return (g.normal(*shape) / 8).astype(dtype)


def calibrated(case, folder, **options):
    """On all samples but the last four."""
    np.savez(folder / "x.npz", **{name: x[:-4] for name, x in case.feeds.items()})
    return fuser.fuse(case.model, calibrate=folder / "x.npz", **options)


def error(case, result):
    feeds = {name: x[-4:] for name, x in case.feeds.items()}
    got, want = (run(model, feeds)[0].astype(np.float64) for model in (result.model, case.model))
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def choice(g, x):
    """[batch, rows], and never the last expert."""
    return g.ArgMax(g.Slice(x, [0], [COUNT - 1], [-1]), axis=-1, keepdims=0)


def picked(g):
    x = given(g)
    return g.MatMul(g.Unsqueeze(x, [2]), g.Gather(weight(g, COUNT, K, K), choice(g, x)))


def moe(g):
    x = g.Reshape(given(g), [-1, K])
    logits = g.Pad(g.Slice(x, [0], [COUNT - 1], [-1]), [0, 0, 0, 1], np.float32(-99))
    stacks = weight(g, COUNT, 2 * K, K), None, weight(g, COUNT, K, K)
    settings = {"k": 2, "normalize_routing_weights": 1, "activation_type": "swiglu", "swiglu_fusion": 1}
    return g.cast(g.MoE(x, logits, *stacks, domain="com.microsoft", **settings), np.float32)


def twice(g):
    shared = g.Identity(weight(g, K, K))
    return g.MatMul(g.MatMul(given(g), shared), shared)


def in_a_branch(g):
    x, shared, branches = given(g), g.Identity(weight(g, K, K)), {}
    for name in ("then_branch", "else_branch"):
        body = g.body()
        branches[name] = body.graph(body.MatMul(x, shared))
    return g.If(g.Greater(g.Size(x), np.int64(0)), **branches)


READERS = {
    "matmul": lambda g: g.MatMul(given(g), weight(g, K, K)),
    "float16": lambda g: g.MatMul(given(g, np.float16), weight(g, K, K, dtype=np.float16)),
    "on the left": lambda g: g.MatMul(weight(g, K, K), g.Transpose(given(g), perm=[0, 2, 1])),
    "gemm": lambda g: g.Gemm(g.Reshape(given(g), [-1, K]), weight(g, 48, K), transB=1),
    "einsum": lambda g: g.Einsum(given(g), weight(g, 4, K, 12), equation="bsd,hde->bshe"),
    "conv": lambda g: g.Conv(g.Transpose(given(g), perm=[0, 2, 1]), weight(g, 256, K, 3)),
    "stack": lambda g: g.MatMul(g.Unsqueeze(given(g), [1]), weight(g, COUNT, K, K)),
    "picked": picked,
    "moe": moe,
    "twice": twice,
    "in a branch": in_a_branch,
}


@pytest.mark.parametrize("name", READERS)
def test_samples_lower_the_error_on_other_inputs(name, tmp_path):
    g, options = Graph(), {"quantize": "int4", "target": "fuser"}
    case = g.case(READERS[name](g))
    result = calibrated(case, tmp_path, **options)
    assert error(case, result) < 0.7 * error(case, fuser.fuse(case.model, **options))
    assert result.report.calibration == "inputs"
    assert sum(each.loss_share for each in result.report.weights) == pytest.approx(1)


def deep(g):
    x = given(g)
    for _ in range(8):
        x = g.Add(x, g.MatMul(g.Tanh(x), weight(g, K, K) / 2))
    return g.MatMul(x, weight(g, K, K))


def test_later_matrices_make_up_for_earlier_ones(tmp_path, monkeypatch):
    g, options = Graph(), {"quantize": "int4", "target": "fuser", "check": True}
    case = g.case(deep(g))
    followed = calibrated(case, tmp_path, **options)
    monkeypatch.setattr(sweep, "_MOST_FOLLOWED_WEIGHTS", 0)
    alone = calibrated(case, tmp_path, **options)
    assert error(case, followed) < 0.95 * error(case, alone)
    shares = ([each.loss_share for each in result.report.weights] for result in (followed, alone))
    assert next(shares) == pytest.approx(next(shares), rel=0.3)


def test_rows_that_rounding_selects_otherwise_are_not_compared(tmp_path):
    g, options = Graph(), {"quantize": "int4", "target": "fuser"}
    x = g.Reshape(g.MatMul(given(g), weight(g, K, K)), [-1, K])
    kept = g.Compress(x, g.Greater(g.Gather(x, np.int64(0), axis=1), np.float32(0)), axis=0)
    case = g.case(g.ReduceMean(g.Abs(g.MatMul(kept, weight(g, K, K))), [0]))
    result = calibrated(case, tmp_path, **options)
    assert result.report.calibration == "inputs"
    assert error(case, result) < 0.1


def test_our_own_float_experts_are_calibrated(tmp_path):
    g, options = Graph(), {"quantize": "int4", "target": "fuser"}
    case = g.case(moe(g))
    case.model = fuser.fuse(case.model, target="fuser").model
    assert "Experts" in {node.op_type for node in case.model.graph.node}
    plain = error(case, fuser.fuse(case.model, **options))
    assert error(case, calibrated(case, tmp_path, check=True, **options)) < 0.7 * plain


def test_an_expert_that_no_sample_chose_is_rounded_as_without_them(tmp_path):
    g = Graph()
    x, ids = given(g), g.input(np.zeros((SAMPLES, 1), np.int64), ["batch", 1])
    case = g.case(g.MatMul(g.Unsqueeze(x, [1]), g.Gather(weight(g, COUNT, K, K), ids)))
    options, feeds = {"quantize": "int4", "target": "fuser"}, case.feeds | {ids: case.feeds[ids] + 1}
    results = calibrated(case, tmp_path, **options), fuser.fuse(case.model, **options)
    np.testing.assert_array_equal(*(run(each.model, feeds)[0] for each in results))


def test_a_very_long_and_narrow_matrix_gathers_no_statistics(tmp_path, monkeypatch):
    monkeypatch.setattr(Moments, "_sums", property(lambda _: pytest.fail("they would take 400 MB")))
    g = Graph()
    case = g.case(g.MatMul(g.input(g.normal(8, 10240), ["batch", 10240]), weight(g, 10240, 16)))
    assert error(case, calibrated(case, tmp_path, bits=5.5, target="fuser")) < 0.06


def loud_and_quiet():
    g = Graph()
    x = given(g)
    loud, quiet = (g.MatMul(g.Relu(x) if n else g.Tanh(x), weight(g, K, K)) for n in range(2))
    return g.case(g.Add(loud, g.Mul(quiet, np.float32(0.02)))), loud, quiet


@pytest.mark.parametrize(
    ("target", "bits"), [("fuser", 3.5), ("fuser", 5), ("fuser", 6.2), ("onnxruntime", 7.5)]
)
def test_the_budget_goes_to_the_matrix_that_matters(target, bits, tmp_path):
    case, loud, quiet = loud_and_quiet()
    report = calibrated(case, tmp_path, bits=bits, target=target, check=True).report
    widths = {each.node: each.bits for each in report.weights}
    assert widths[loud] > widths[quiet]
    assert bits - 0.8 < 8 * report.storage.low_bit / (2 * K * K) <= bits


def test_the_report_names_the_matrix_that_loses_most(tmp_path):
    case, loud, _ = loud_and_quiet()
    weights = calibrated(case, tmp_path, quantize="int4").report.weights
    assert {each.node: each.loss_share for each in weights}[loud] > 0.95


def test_a_budget_holds_without_samples():
    report = fuser.explain(loud_and_quiet()[0].model, bits=5, target="fuser")
    assert 4.5 < 8 * report.storage.low_bit / (2 * K * K) <= 5
    assert report.calibration is None


def test_a_budget_holds_with_dead_channels():
    g = Graph()
    matrix = weight(g, 256, 256)
    matrix[:, :3] *= 1e-7
    report = fuser.explain(g.case(g.MatMul(g.x(4, 256), matrix)).model, bits=4.5, target="fuser")
    assert 4 < 8 * report.storage.low_bit / matrix.size <= 4.5


UNMEASURABLE = {
    "integers": lambda g, y: g.cast(g.Relu(y), np.int64),
    "empty": lambda g, y: g.Slice(y, [0], [0], [2]),
    "nan": lambda g, y: g.Log(g.Neg(g.Abs(y))),
}


@pytest.mark.parametrize("name", UNMEASURABLE)
def test_a_matrix_whose_loss_does_not_show_is_calibrated_and_gets_its_bits(name, tmp_path):
    g = Graph()
    case = g.case(UNMEASURABLE[name](g, READERS["matmul"](g)))
    report = calibrated(case, tmp_path, bits=5.5, target="fuser").report
    assert [each.bits for each in report.weights] == [5]
    assert report.calibration == "inputs"


@pytest.mark.parametrize("stage", ["sampler.Sampler._rows_of", "sampled.loss_of"])
def test_running_out_of_memory_on_samples_leaves_a_note(stage, monkeypatch):
    def fail(*_):
        raise MemoryError("no room")

    monkeypatch.setattr(f"fuser.fusing.sampling.{stage}", fail)
    report = fuser.explain(loud_and_quiet()[0].model, quantize="int4")
    assert [each.bits for each in report.weights] == [4, 4]
    assert any("no room" in note for note in report.notes)


@pytest.mark.parametrize("share", [0.3, 0.7])
def test_an_interrupt_leaves_nothing(share, tmp_path):
    def interrupt(done, total):
        if done > share * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        calibrated(loud_and_quiet()[0], tmp_path, output=tmp_path / "out.onnx", bits=5, progress=interrupt)
    assert [each.name for each in tmp_path.iterdir()] == ["x.npz"]


def test_too_small_a_budget_gives_the_narrowest_and_says_so():
    report = fuser.explain(loud_and_quiet()[0].model, bits=2.5)
    assert {each.bits for each in report.weights} == {4}
    assert any("--bits 2.5 is too few" in note for note in report.notes)


def test_two_runs_give_the_same_file_whether_trials_wait_in_memory_or_on_disk(tmp_path, monkeypatch):
    g = Graph()
    case = g.case(g.MatMul(g.Relu(g.MatMul(g.Tanh(twice(g)), weight(g, K, K))), weight(g, K, K)))
    first = calibrated(case, tmp_path, bits=4.5, target="fuser")
    monkeypatch.setattr(trials, "_MEMORY_BYTES", 0)
    monkeypatch.setattr(trials, "_SMALL_BYTES", 0)
    assert calibrated(case, tmp_path, bits=4.5, target="fuser").model == first.model


@pytest.mark.parametrize("seed", range(20))
def test_spending_keeps_to_the_budget_and_comes_near_the_best(seed):
    random, schemes = np.random.default_rng(seed), [Scheme.usual(bits) for bits in (3, 4, 5, 6)]
    sizes, stakes = random.integers(1, 4, 6), random.lognormal(size=6)
    choices = [{x: (n * x.bits, y / 4**x.bits) for x in schemes} for n, y in zip(sizes, stakes, strict=True)]
    budget = random.uniform(3, 6) * sizes.sum()

    def totals(chosen):
        return np.sum([own[x] for own, x in zip(choices, chosen, strict=True)], axis=0)

    best = min(loss for size, loss in map(totals, product(schemes, repeat=6)) if size <= budget)
    size, loss = totals(spend(budget, choices))
    assert size <= budget
    assert loss <= 1.3 * best


def test_no_text_is_written_where_only_an_embedding_is_float(monkeypatch):
    monkeypatch.setattr(Sampler, "draw", lambda *_: pytest.fail("there is no product to calibrate"))
    g = Graph()
    case = g.case(g.Gather(g.normal(200, K), g.input(np.arange(8).reshape(2, 4))))
    assert [each.bits for each in fuser.explain(case.model, quantize="int4").weights] == [8]
