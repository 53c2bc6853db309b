"""These tests run the kernels in Triton's interpreter, and skip without the `triton` extra."""

import importlib
import pkgutil

import pytest

from fuser.kernels import gpu
from fuser.kernels.gpu import devices, plans

if devices.missing_packages() is None:
    # Triton makes a function interpreted or compiled when it is defined.
    with pytest.MonkeyPatch.context() as importing:
        importing.setenv("TRITON_INTERPRET", "1")
        for module in pkgutil.iter_modules(gpu.__path__):
            importlib.import_module(f"{gpu.__name__}.{module.name}")


@pytest.fixture(autouse=True)
def interpreter(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("ONNX_FUSER_TUNING", str(tmp_path / "tuning.json"))
    plans.forget()
    yield
    plans.forget()


@pytest.fixture
def pretend(monkeypatch):
    """`pretend(arch)` has the interpreter run what that GPU would: its tiles, its types and its PTX."""
    from tests.gpu import emulation
    from tests.gpu.compiling import DEVICES

    def start(arch):
        emulation.extend_interpreter(monkeypatch)
        monkeypatch.setattr(devices, "runner_of", lambda name: DEVICES[arch])
        return DEVICES[arch]

    return start
