import json

import onnx
import onnxruntime as ort
import pytest
from onnx import helper

import fuser
from fuser.cli import main
from tests.models.exports import export

pytestmark = pytest.mark.slow


@pytest.fixture
def path(tmp_path):
    """A Llama whose first attention's probabilities are an output too."""
    model = export("optimum_llama")
    softmax = next(node for node in model.graph.node if node.op_type == "Softmax")
    model.graph.output.append(
        helper.make_tensor_value_info(softmax.output[0], onnx.TensorProto.FLOAT, [None] * 4)
    )
    onnx.save(model, tmp_path / "model.onnx")
    return str(tmp_path / "model.onnx")


def test_the_json_counts_each_kind_and_gives_the_reason(path, capsys):
    assert main(["explain", path, "--target", "fuser", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    counts = {kind: (found["fused"], found["left"]) for kind, found in report["layer_counts"].items()}
    present = {"attention": (1, 1), "rotary": (4, 0), "norm": (5, 0), "activation": (2, 0)}
    assert counts == present | dict.fromkeys(("convolution", "experts", "recurrence"), (0, 0))
    (left,) = [layer for layer in report["layers"] if layer["status"] == "left"]
    assert left["reason"]["code"] == "read-outside"
    assert left["reason"]["node"] == left["node"] == "/model/layers.0/self_attn/Softmax"


@pytest.mark.parametrize("command", ["fuse --verbose", "explain"])
def test_the_text_names_what_was_left(path, command, capsys):
    assert main([*command.split(), path]) == 0
    text = capsys.readouterr().out
    assert all(part in text for part in ("1 fused, 1 left", "read-outside", "layers.0/self_attn/Softmax"))


def test_the_summary_says_why_a_layer_was_left(path, capsys):
    assert main(["fuse", path]) == 0
    assert "1 attention (read-outside)" in capsys.readouterr().out


def test_the_page_names_what_was_left(path, tmp_path):
    assert main(["fuse", path, "--report", str(tmp_path / "report.html")]) == 0
    page = (tmp_path / "report.html").read_text()
    assert all(part in page for part in ("read-outside", "output_attentions", "RMS norm"))


def test_strict_is_about_weights(path):
    assert [layer.status for layer in fuser.fuse(path, strict=True).report.layers].count("left") == 1


def test_the_line_that_loads_our_library_is_never_cut(path, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    assert main(["fuse", path, str(tmp_path / "out.onnx"), "--target", "fuser"]) == 0
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "register_custom" in line]
    options = ort.SessionOptions()
    eval(line.split(maxsplit=1)[1], {"options": options})
    assert ort.InferenceSession(tmp_path / "out.onnx", options).get_outputs()[0].name == "logits"
