import pytest

from fuser.kernels import crossovers
from tests.kernels.layers import INSTRUCTION_SETS


@pytest.fixture(autouse=True)
def tuning_file(tmp_path, monkeypatch):
    """Each test starts from the shipped defaults, and leaves the user's tuning cache alone."""
    path = tmp_path / "tuning.json"
    monkeypatch.setenv("ONNX_FUSER_TUNING", str(path))
    monkeypatch.delenv("ONNX_FUSER_ISA", raising=False)
    crossovers.apply.cache_clear()
    yield path
    crossovers.apply.cache_clear()


@pytest.fixture(params=INSTRUCTION_SETS)
def each_isa(request, tuning_file, monkeypatch):
    """Pins each instruction set that runs here in turn."""
    monkeypatch.setenv("ONNX_FUSER_ISA", request.param)
