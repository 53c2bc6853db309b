"""Outputs that are no plain file, two runs on one output, and what must stay in the model file."""

import os
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from onnx import helper

import fuser
from fuser.io.write import atomic, saving
from fuser.probing.model_builder import model_of
from tests.io.models import X, assert_computes, info, tensor, unpack_chain

posix = pytest.mark.skipif(sys.platform == "win32", reason="it needs /dev and pipes")


@posix
@pytest.mark.parametrize("links", [0, 1, 2])
@pytest.mark.parametrize("kind", ["open file", "pipe"])
def test_a_stream_is_not_replaced_by_a_file(kind, links, tmp_path):
    with (tmp_path / "captured").open("wb") as captured:
        os.mkfifo(tmp_path / "pipe")
        output = Path("/dev/fd", str(captured.fileno())) if kind == "open file" else tmp_path / "pipe"
        for number in range(links):
            (link := tmp_path / f"link{number}").symlink_to(output)
            output = link
        with pytest.raises(fuser.FuserError, match="not a regular file"):
            fuser.fuse(unpack_chain(), output)
    assert sum(path.is_symlink() for path in tmp_path.iterdir()) == links
    assert (tmp_path / "pipe").is_fifo()
    assert (tmp_path / "captured").stat().st_size == 0


@pytest.mark.parametrize("moment", ["before the commit", "during the commit"])
def test_two_runs_never_mix_their_graph_and_data(moment, tmp_path, monkeypatch):
    output, errors = tmp_path / "out.onnx", {}
    owner, name = (saving, "locked") if moment == "before the commit" else (atomic, "copy_mode")
    step = getattr(owner, name)

    def write(seed):
        try:
            fuser.fuse(unpack_chain(seed), output, save_as_external_data=True)
        except fuser.FuserError as error:
            errors[seed] = str(error)

    def overtaken(*arguments):
        monkeypatch.setattr(owner, name, step)
        write(1)
        return step(*arguments)

    monkeypatch.setattr(atomic, "SECONDS_TO_LOCK", 0)
    monkeypatch.setattr(owner, name, overtaken)
    write(0)
    ((loser, message),) = errors.items()
    assert (loser, "another program" in message) == (moment == "during the commit", True)
    assert_computes(output, unpack_chain(1 - loser))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.onnx", "out.onnx.data"]


@pytest.mark.parametrize("as_node", [False, True])
def test_sizes_that_shape_inference_reads_stay_in_the_model_file(as_node, tmp_path):
    sizes, names = tensor("sizes", np.full(128, 2), np.int64), [f"part{number}" for number in range(128)]
    nodes = [helper.make_node("Constant", [], ["sizes"], value=sizes)] * as_node
    nodes += [
        helper.make_node("MatMul", ["x", "w"], ["y"]),
        helper.make_node("Split", ["y", "sizes"], names, axis=1),
    ]
    w = np.random.default_rng(0).standard_normal((128, 256), np.float32)
    stored = [tensor("w", w), *[sizes] * (not as_node)]
    model = model_of(nodes, [info("x", ["m", 128])], [info(name, ["m", 2]) for name in names], stored)
    fuser.fuse(model, tmp_path / "out.onnx", save_as_external_data=True)
    assert (tmp_path / "out.onnx.data").stat().st_size == w.nbytes
    parts = ort.InferenceSession(tmp_path / "out.onnx").run(None, {"x": X})
    np.testing.assert_allclose(np.hstack(parts), X @ w, atol=1e-4)
