import runpy
from pathlib import Path

import onnx
import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "export_with_torchao.py"


@pytest.mark.parametrize(
    ("target", "operator"), [("onnxruntime", "MatMulNBits"), ("fuser", "TiledMatMulNBits")]
)
def test_the_example_writes_a_fused_model_that_agrees_with_torch(
    tmp_path, monkeypatch, capsys, target, operator
):
    pytest.importorskip("torchao")
    pytest.importorskip("onnxscript")
    output = tmp_path / "model.onnx"
    monkeypatch.setattr("sys.argv", [str(SCRIPT), str(output), "--target", target])
    runpy.run_path(str(SCRIPT), run_name="__main__")

    printed = capsys.readouterr().out
    assert "Fused 3 of 3 weights" in printed
    assert float(printed.split()[-1]) < 1e-5
    operators = {node.op_type for node in onnx.load(output).graph.node}
    assert operator in operators and "MatMul" not in operators
