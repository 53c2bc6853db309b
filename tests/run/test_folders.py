"""Encoder-decoders as wholes: `verify`, `--check` and `bench` run the encoder, a prompt, and then steps."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import fuser
import onnx_models
from fuser.cli import main
from fuser.errors import CheckError
from fuser.fusing.rewiring.folder import _Rewiring
from fuser.run.generation import in_folder
from fuser.run.verify.folders import Samples

PAIRS = Path(onnx_models.__file__).with_name("pairs")
ENCODER, DECODER = "encoder/model.onnx", "decoder/model.onnx"
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    """A folder whose cross projections have moved into the encoder, and what `--check` found."""
    output = tmp_path_factory.mktemp("checked") / "out"
    return output, fuser.fuse(PAIRS / "mobius_whisper", output, shared_cache=True, target="fuser", check=True)


def mutate(path, change):
    model = onnx.load(path)
    change(model.graph)
    onnx.save(model, path)


def swap_outputs(graph, stem):
    """Those of the first two layers."""
    one, other = [each.name for each in graph.output if stem in each.name][:2]
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [{one: other, other: one}.get(name, name) for name in names]


def wrong_projection(graph):
    producers, weights = (
        {x: node for node in graph.node for x in node.output},
        {x.name: x for x in graph.initializer},
    )
    node = producers["present_key_cross_1"]
    while node.op_type != "MatMul":
        node = producers[node.input[0]]
    weight = weights[node.input[1]]
    weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight).T.copy(), weight.name))


def swapped_caches(graph):
    swap_outputs(graph, "value")


def not_causal(graph):
    for attribute in (each for node in graph.node for each in node.attribute if "causal" in each.name):
        attribute.i = 0


def test_check_compares_the_folders_whose_interfaces_differ(checked):
    _, result = checked
    [(name, found)] = result.wholes.items()
    assert name == f"{ENCODER} + {DECODER}" and found.passed and "one shared buffer" in found.notes[0]
    assert {"logits of the prompt", "logits of the steps", "present.1.key"} <= {x.name for x in found.outputs}
    assert set(result.verifications) == {ENCODER, DECODER}
    assert result.verifications[DECODER].notes[0] == f"the encoder's states are those of {ENCODER}"


@pytest.mark.parametrize(
    ("name", "change", "failed"),
    [
        (ENCODER, wrong_projection, "logits of the prompt"),
        (DECODER, swapped_caches, "logits of the steps"),
        (DECODER, not_causal, "logits of the prompt"),
    ],
)
def test_verify_finds_a_mutant(checked, tmp_path, name, change, failed):
    mutate(shutil.copytree(checked[0], tmp_path / "b") / name, change)
    found = fuser.verify(PAIRS / "mobius_whisper", tmp_path / "b")
    assert not found.passed and not found.inconclusive and f"output {failed!r} is off" in found.summary


@pytest.mark.parametrize("options", [{}, {"quantize": "int8"}])
def test_check_writes_nothing_if_each_model_is_right_and_the_whole_is_not(tmp_path, monkeypatch, options):
    stand_in = _Rewiring._stand_in

    def spoiled(self, *names):
        mutate(self.scratch / ENCODER, swapped_caches)
        stand_in(self, *names)

    monkeypatch.setattr(_Rewiring, "_stand_in", spoiled)
    with pytest.raises(CheckError, match=rf"{ENCODER} \+ {DECODER}: --check failed, so nothing was written"):
        fuser.fuse(PAIRS / "mobius_whisper", tmp_path / "out", shared_cache=True, check=True, **options)
    assert not list(tmp_path.iterdir())


def test_check_measures_the_distance_of_a_quantized_whole():
    result = fuser.fuse(PAIRS / "mobius_t5", quantize="int8", shared_cache=True, last_logits=True, check=True)
    [found] = result.wholes.values()
    assert found.passed and "quantized weights" in found.notes[0]
    assert 0 < {each.name: each.kl for each in found.distances}["logits of the steps"] < 0.01


def test_unmerged_decoders_match_the_merged_one(tmp_path):
    merged, unmerged = (
        shutil.copytree(PAIRS / "optimum_t5", tmp_path / name, ignore=shutil.ignore_patterns(*others))
        for name, others in (("a", ["decoder_model.onnx", "*past*"]), ("b", ["*merged*"]))
    )
    fuser.fuse(unmerged, tmp_path / "out", shared_cache=True)
    found = fuser.verify(merged, tmp_path / "out", input_shapes={"input_ids": (2, 7)})
    assert found.passed and all(run.startswith("input_ids:2,7 attention_mask:2,7") for run in found.runs)
    assert "present.1.encoder.key" in {each.name for each in found.outputs}

    samples = Samples.of(in_folder(unmerged, tmp_path)[0])
    assert samples.notes[-1] == "the caches are those of decoder_model.onnx"
    assert np.ptp(samples.arrays["past_key_values.1.encoder.key"]) > 0


def test_bench_times_the_encoder_a_step_and_a_sequence(checked, capsys):
    folders = [str(PAIRS / "mobius_whisper"), str(checked[0])]
    assert main(["bench", *folders, "--json", "--profile", "--rounds", "1", "--depth", "3"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [each["files"] for each in found["loads"]] == [[ENCODER, DECODER]] * 2
    kinds = [(each["kind"], each["depth"]) for each in found["measurements"]]
    assert kinds == [("encode", None), ("decode", 3), ("sequence", None)]
    assert [each["shared_cache"] for each in found["measurements"][1]["timings"]] == [False, True]
    encode, decode, sequence = (
        {x["op_type"]: x["calls"] for x in each["timings"][1]["operators"]}["TiledAttention"]
        for each in found["measurements"]
    )
    assert sequence == encode + 32 * decode


@pytest.mark.parametrize("command", [fuser.verify, fuser.bench])
def test_folders_that_cannot_be_compared_are_refused(command):
    folder = PAIRS / "mobius_t5"
    with pytest.raises(fuser.FuserError, match=r"model\.onnx: this is no folder"):
        command(folder / DECODER, folder)
    with pytest.raises(fuser.FuserError, match=r"without an encoder .* such as 'model\.onnx'"):
        command(folder / "decoder", folder)
