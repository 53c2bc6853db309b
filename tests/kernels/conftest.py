import pytest

from fuser.kernels import crossovers


@pytest.fixture(autouse=True)
def tuning_file(tmp_path, monkeypatch):
    """Each test starts from the shipped defaults, and leaves the user's tuning cache alone."""
    path = tmp_path / "tuning.json"
    monkeypatch.setenv("ONNX_FUSER_TUNING", str(path))
    monkeypatch.delenv("ONNX_FUSER_ISA", raising=False)
    crossovers.apply.cache_clear()
    yield path
    crossovers.apply.cache_clear()
