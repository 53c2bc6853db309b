import itertools
import json
from dataclasses import asdict

import psutil
import pytest
from rich.console import Console

from fuser import FuserError
from fuser.report.measurements import render_bench
from fuser.run.bench import timed
from fuser.run.bench.benchmark import bench
from fuser.run.isolation import Child
from tests.run.builders import decoder, mlp, needs_a_long_input, parsed, saved, stale

pytestmark = pytest.mark.slow

QUICK = {"rounds": 3, "turn_seconds": 0, "threads": 1}


def shown(result):
    console = Console(width=300, color_system=None)
    with console.capture() as capture:
        console.print(render_bench(result))
    return capture.get()


def test_decoders_are_timed_at_each_depth_and_profiled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [saved(decoder(form), tmp_path / f"{form}.onnx") for form in ("chain", "stock")]
    children = psutil.Process().children()
    result = bench(*paths, depth=(0, 40), profile=True, input_shapes={"input_ids": (2, 6)}, **QUICK)

    assert [(each.kind, each.depth, *each.timings[1].inputs.split()[:2]) for each in result.measurements] == [
        ("decode", 0, "input_ids:2,1", "attention_mask:2,2"),
        ("prefill", 0, "input_ids:2,6", "attention_mask:2,6"),
        ("decode", 40, "input_ids:2,1", "attention_mask:2,41"),
        ("prefill", 40, "input_ids:2,6", "attention_mask:2,46"),
    ]
    chain, fused = result.measurements[-1].timings
    assert chain.speedup == 1
    assert fused.tokens_per_second == pytest.approx(12 / fused.median_seconds)
    calls = {operator.op_type: operator.calls for operator in fused.operators}
    assert calls["MatMulNBits"] == 2 and "If" not in calls
    assert sum(operator.share for operator in fused.operators) == pytest.approx(1)
    assert all(word in shown(result) for word in ("Prefill at depth 40", "tokens/s", "MatMulNBits"))
    assert json.loads(json.dumps(asdict(result)))["rounds"] == 3
    assert psutil.Process().children() == children and sorted(tmp_path.iterdir()) == paths


def test_models_take_turns_and_are_compared_round_by_round(tmp_path, monkeypatch):
    turns, numbers = [], itertools.count()

    class Scripted:
        """The second model takes half as long, on a machine that gets slower with every round."""

        hold = close = rss = lambda *_: 0

        def __init__(self):
            self.number = next(numbers)

        def call(self, method, *arguments):
            if method != "time":
                return 0
            turns.append(self.number)
            return (2, 1)[self.number] * turns.count(self.number)

    monkeypatch.setattr(timed, "Child", Scripted)
    path = saved(mlp(), tmp_path / "a.onnx")
    (run,) = bench(path, path, rounds=3).measurements
    assert turns == [0, 1, 1, 0, 0, 1]
    assert [(each.median_seconds, each.spread, each.speedup) for each in run.timings] == [
        (4, 0.5, 1),
        (2, 0.5, 2),
    ]
    assert (run.kind, run.timings[0].tokens_per_second) == ("run", None)


def test_memory_is_each_models_own(tmp_path):
    text = """(int64[1] n) => (float[1] y) <int64[1] size = {%d}>
        { count = Mul(size, n) big = ConstantOfShape<value = float[1] {1}>(count) y = ReduceSum(big) }"""
    paths = [saved(parsed(text % size), tmp_path / f"{size}.onnx") for size in (25_000_000, 1)]
    big, small = bench(*paths, **QUICK).measurements[0].timings
    assert big.rss_bytes - small.rss_bytes > 90e6


def test_a_model_that_onnxruntime_refuses_is_loaded_another_way_and_said_to_be(tmp_path):
    result = bench(saved(stale(mlp()), tmp_path / "stale.onnx"), **QUICK)
    assert "stale value_info" in shown(result)


def test_dequantize_in_a_branch_is_timed_whatever_onnxruntime_makes_of_it(tmp_path):
    """Some releases fail to load it when optimizing, because the weights are in the outer graph."""
    result = bench(saved(decoder("qdq"), tmp_path / "merged.onnx"), **QUICK)
    assert result.loads[0].note in (None, "loads only with session.disable_quant_qdq, so in float")
    assert [each.kind for each in result.measurements] == ["decode", "prefill"]


def test_a_failure_names_the_model_and_leaves_no_process(tmp_path):
    model = needs_a_long_input()
    children = psutil.Process().children()
    with pytest.raises(
        FuserError, match=r"bad\.onnx on the inputs x:1,128 \(choose .*: onnxruntime cannot run"
    ):
        bench(saved(model, tmp_path / "bad.onnx"), **QUICK)
    assert psutil.Process().children() == children


def test_a_process_that_dies_is_an_error():
    worker = Child()
    worker._process.kill()
    with pytest.raises(FuserError, match="died with status"):
        worker.call("time", 0)
    worker.close()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": (0, 64)}, "needs a KV cache"),
        ({"depth": (-1,)}, "zero or more"),
        ({"threads": 0}, "at least 1"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, message):
    with pytest.raises(FuserError, match=message):
        bench(saved(mlp(), tmp_path / "a.onnx"), **options)


def test_depth_applies_whatever_shapes_are_given(tmp_path):
    shapes = {"input_ids": (2, 3), "attention_mask": (2, 8), "past_key_values.0.key": (2, 1, 5, 64)}
    result = bench(saved(decoder(), tmp_path / "a.onnx"), depth=(20,), input_shapes=shapes, **QUICK)
    assert [each.timings[0].inputs.split()[:2] for each in result.measurements] == [
        ["input_ids:2,1", "attention_mask:2,21"],
        ["input_ids:2,3", "attention_mask:2,23"],
    ]
