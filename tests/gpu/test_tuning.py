"""The tuner and the benchmark, with interpreted kernels and a clock that the tests control."""

import json
from dataclasses import replace

import pytest

pytest.importorskip("torch")
pytest.importorskip("triton")

import torch
from triton.runtime.errors import OutOfResources

from benchmarks import gpu_gemm
from fuser.errors import CheckError, FuserError
from fuser.kernels import cache
from fuser.kernels.dispatch import choose
from fuser.kernels.gpu import devices, plans, search, tiles, timing, tuning
from fuser.kernels.gpu.plans import Measured, Plan
from fuser.kernels.variants import Problem

LAYER = Problem(16, 4096, 4096, dtype="float16", device="cuda:0")


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(timing, "ROTATED_BYTES", 1024)
    monkeypatch.setattr(tuning, "SHAPES", ((16, 256),))


@pytest.mark.slow
def test_tune_caches_the_fastest_plan_beside_the_other_devices(small, pretend, monkeypatch):
    device = pretend("sm_80")
    winner = Plan("splitk", tiles.candidates("splitk", 1, device)[1], 2)

    def seconds(product, weights):
        assert len({weight.words.data_ptr() for weight in weights}) > 1
        if product.keywords["plan"].algorithm == "gemv":
            raise OutOfResources(2, 1, "shared memory")
        return 1 if product.keywords["plan"] == winner else 2

    monkeypatch.setattr(timing, "seconds", seconds)
    monkeypatch.setattr(tuning, "ROWS", (1,))
    monkeypatch.setattr(tuning, "_no_gpu", lambda: None)
    monkeypatch.setattr(tuning, "_gpus", lambda: {device: "cpu"})
    cache.store("a processor", {"kept": True})
    progress = []
    rows = dict(tuning.tune(lambda *counts: progress.append(counts)))

    assert progress == [(1, 1)]
    assert plans.measured(device) == (Measured(1, 16, 256, winner),)
    assert cache.load("a processor", dict) == {"kept": True}
    assert rows["cpu, M=1"].startswith("triton-splitk, tile 8x64x128, split_k 2 (measured")
    assert "shipped" in rows["cpu, M=16"]


def test_a_wrong_kernel_stops_the_tuning(small, monkeypatch):
    monkeypatch.setattr(search, "multiply", lambda a, weight, **_: a[:, :16])
    with pytest.raises(FuserError, match="is wrong on"):
        next(search.measure(16, 256, [1], "cpu", devices.INTERPRETER))


def test_the_shipped_plan_is_always_a_contender(report_gpus):
    report_gpus("sm_90")
    device = devices.gpu("cuda:0")
    for m in tuning.ROWS:
        assert plans.plan(replace(LAYER, m=m), device)[0] in search.contenders(m, 4096, 4096, device)


@pytest.fixture
def tuned(report_gpus):
    report_gpus("sm_80", "sm_90")
    device = devices.gpu("cuda:0")
    tile = tiles.candidates("splitk", 16, device)[1]
    results = [Measured(16, n, 4096, Plan("splitk", tile, split)) for n, split in ((4096, 6), (11008, 1))]
    plans.save(device, results)


def test_results_apply_by_bucket_nearest_shape_and_gpu(tuned):
    assert [choose(replace(LAYER, m=m)).split_k for m in (9, 16)] == [6, 6]
    assert choose(replace(LAYER, n=2048)).split_k == 12
    assert choose(replace(LAYER, n=9000)).split_k == 1
    for change in ({"m": 8}, {"m": 17}, {"device": "cuda:1"}, {"bits": 8}, {"dtype": "float32"}):
        assert choose(replace(LAYER, **change)).reason.startswith("shipped")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"columns": 64', '"columns": 512'),
        ('"splitk"', '"atomic"'),
        ('"n": 4096', '"n": 0'),
        ('"tile"', '"tiles"'),
    ],
)
def test_a_damaged_cache_is_ignored_with_a_warning(tuned, old, new):
    cache.path().write_text(cache.path().read_text().replace(old, new))
    plans.forget()
    with pytest.warns(UserWarning, match="ignoring the tuning cache"):
        assert choose(LAYER).reason.startswith("shipped")


def test_timing_divides_a_round_among_its_weights(monkeypatch):
    called = []
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr("triton.testing.do_bench_cudagraph", lambda run, **_: run() or 6.0)
    assert timing.seconds(called.append, "abc") == pytest.approx(0.002)
    assert called == ["a", "b", "c"]


@pytest.mark.slow
def test_benchmark_checks_and_reports_each_contender(small, monkeypatch, capsys):
    def int4_for_cpu(packed, inner_tiles):
        codes = torch.stack([packed >> 4, packed & 15], dim=-1).flatten(1).int()
        return torch._convert_weight_to_int4pack_for_cpu(codes, inner_tiles)

    def seconds(call, weights):
        call(weights[-1])
        return {torch.Tensor: 4e-6, tuple: 2e-6}.get(type(weights[0]), 1e-6)

    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", int4_for_cpu)
    monkeypatch.setattr(torch, "_weight_int4pack_mm", torch._weight_int4pack_mm_for_cpu)
    monkeypatch.setattr(timing, "seconds", seconds)
    record = json.loads(json.dumps(gpu_gemm.benchmark("cpu", 128, [1, 4])))

    printed = capsys.readouterr().out
    assert "| 16x256 | 4 | 1.0 | 0% | 4.00x | 2.00x |" in printed
    assert "M up to 16: 4.00x float16" in printed
    moved = 16 * 128 + 16 * 2 * 2 + 2 * (256 + 16)
    assert record["results"][0]["bandwidth_share"] == pytest.approx(moved / 1e-6 / (2 * 1024 / 4e-6))


def test_benchmark_stops_at_a_wrong_result(small, monkeypatch, capsys):
    monkeypatch.setattr(gpu_gemm.kernels, "prepare", lambda b, *_, **__: lambda a, **_: a[:, : len(b)])
    with pytest.raises(CheckError):
        next(gpu_gemm.race(16, 256, 128, [1], "cpu", 1.0))
    assert gpu_gemm.main(["--check-only"]) == 1
    assert "gemv at M=1" in capsys.readouterr().err


def test_benchmark_does_not_time_the_interpreter(capsys):
    assert gpu_gemm.main([]) == 2
    assert "not timed" in capsys.readouterr().err
