from typing import NamedTuple

import onnx
import pytest

from fuser.cli import main
from tests.graphs import Graph
from tests.weights.spellings import K, qdq


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run a command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")

    def run(line, *more):
        return Outcome(main([*line.split(), *more]), *capsys.readouterr())

    return run


@pytest.fixture(autouse=True)
def models(tmp_path):
    """good.onnx has two weights that fuse. other.onnx differs in their values, and mixed.onnx leaves one."""
    for name, seed, step in (("good", 0, "Identity"), ("other", 1, "Identity"), ("mixed", 0, "Tanh")):
        g = Graph(seed=seed)
        x, y = (g.declare("float32", [f"{label}_rows", K], label) for label in ("x", "y:0"))
        case = g.case(g.MatMul(x, qdq(g)), g.MatMul(y, g.node(step, qdq(g))))
        onnx.save(case.model, tmp_path / f"{name}.onnx")
