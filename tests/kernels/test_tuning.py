"""The tuning cache, and how measurements become crossovers."""

import json
from pathlib import Path

import numpy as np
import pytest

from fuser import FuserError
from fuser.kernels import cache, crossovers, info, tuning
from fuser.kernels.dispatch import choose
from fuser.kernels.variants import Problem
from tests.kernels.weights import activations, needs_native, random_weight, tiled_model
from tests.running import run

STORED = (Path(__file__).parent / "data" / "tuning_v1.json").read_text()


@pytest.fixture(autouse=True)
def known_device(tuning_file, monkeypatch):
    monkeypatch.setattr(crossovers, "processor", lambda: "Test processor")
    monkeypatch.setenv("ONNX_FUSER_ISA", "portable")


def algorithm(m, accuracy):
    return choose(Problem(m, 64, 64, accuracy=accuracy)).variant.algorithm


@needs_native
def test_a_stored_cache_of_version_1_steers_the_choice(tuning_file):
    tuning_file.write_text(STORED)
    for accuracy, rows in (("exact", 3), ("int16", 50), ("int8", 7)):
        assert [algorithm(rows - 1, accuracy), algorithm(rows, accuracy)] == ["stream", "panel"]
    assert choose(Problem(64, 16, 65536)).split_k == 2
    assert dict(info.describe())["tuning"] == str(tuning_file)


@needs_native
def test_the_cache_steers_the_operator_too(tuning_file):
    tuning_file.write_text(STORED)
    weight, a = random_weight(32, 256), activations(3, 256)
    (actual,) = run(tiled_model(weight), {"a": a})
    np.testing.assert_array_equal(actual, weight.prepare("portable-panel")(a))
    assert not np.array_equal(actual, weight.prepare("portable-stream")(a))


@needs_native
@pytest.mark.parametrize(
    "damaged",
    [
        b"",
        b"\xff\x00",
        b"[]",
        b"[" * 100_000,
        b'{"version": 1}',
        STORED[:90].encode(),
        *(
            STORED.replace(old, new).encode()
            for old, new in [
                ('"version": 1', '"version": 2'),
                ("32768", "0"),
                ("32768", "1e400"),
                ("32768", '"deep"'),
                ('"int8"', '"int4"'),
                ('{"exact": 3, "int16": 50, "int8": 7}', "[3]"),
            ]
        ),
    ],
    ids=lambda content: str(len(content)),
)
def test_a_damaged_cache_is_ignored_with_one_warning(tuning_file, damaged):
    tuning_file.write_bytes(damaged)
    with pytest.warns(UserWarning, match="ignoring the tuning cache") as caught:
        assert [algorithm(3, "exact"), algorithm(500, "exact")] == ["stream", "panel"]
    assert len(caught) == 1


@needs_native
def test_tune_saves_what_it_measured_beside_other_devices(tuning_file, monkeypatch):
    tuning_file.write_text(STORED)
    for name, value in {
        "ROWS": (2, 4),
        "SHAPES": ((32, 64),),
        "PART_DEPTHS": (64,),
        "ROTATED_BYTES": 0,
    }.items():
        monkeypatch.setattr(tuning, name, value)
    monkeypatch.setattr(tuning.gpu, "tune", lambda progress: [])
    steps = []
    rows = dict(tuning.tune(lambda done, total: steps.append((done, total))))
    assert steps == [(done, 7) for done in range(1, 8)]
    devices = json.loads(tuning_file.read_text())["devices"]
    assert devices["Another device"] == {"kept": True}
    measured = devices["Test processor / portable"]["panel_rows"]
    assert set(measured.values()) <= {2, 4, 8}
    assert crossovers.in_use("portable").panel_rows == measured
    assert rows["int16"] == f"panels from {measured['int16']} rows"


@pytest.mark.parametrize(
    ("gains", "expected"),
    [
        ([0.7, 0.9, 1.1, 1.2], 16),
        ([1.01, 0.8, 1.1, 1.2], 16),
        ([0.7, 1.3, 0.99, 1.2], 8),
        ([1.1, 1.1, 1.1, 1.1], 4),
        ([0.9, 0.9, 0.9, 0.9], 64),
    ],
)
def test_a_crossover_withstands_one_noisy_gain(gains, expected):
    assert tuning.crossover((4, 8, 16, 32), gains) == expected


def test_storing_repairs_a_damaged_cache_and_reports_an_unwritable_one(tuning_file, monkeypatch):
    tuning_file.write_text("{")
    cache.store("device", [1])
    assert cache.load("device", tuple) == (1,)
    assert list(tuning_file.parent.iterdir()) == [tuning_file]
    monkeypatch.setenv("ONNX_FUSER_TUNING", str(tuning_file / "below-a-file.json"))
    with pytest.raises(FuserError, match="cannot write the tuning cache"):
        cache.store("device", [1])
