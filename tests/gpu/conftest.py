"""These tests run the kernels in Triton's interpreter, and skip without the `triton` extra."""

import importlib
import pkgutil
from types import SimpleNamespace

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


@pytest.fixture
def report_gpus(monkeypatch):
    """`report_gpus("sm_80", ...)` turns the interpreter off, and has torch report those GPUs."""
    torch = pytest.importorskip("torch")
    pytest.importorskip("triton")

    def report(*archs):
        def properties(name):
            arch = archs[torch.device(name).index]
            common = {"name": "A GPU", "multi_processor_count": 108, "shared_memory_per_block": 2**16}
            if arch.startswith("gfx"):
                return SimpleNamespace(gcnArchName=f"{arch}:sramecc+:xnack-", **common)
            major, minor = divmod(int(arch.removeprefix("sm_")), 10)
            return SimpleNamespace(major=major, minor=minor, shared_memory_per_block_optin=101376, **common)

        monkeypatch.delenv("TRITON_INTERPRET")
        monkeypatch.setattr(torch.version, "hip", "7.0" if archs and archs[0].startswith("gfx") else None)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(archs))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(archs))
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties)

    yield report
    devices.gpu.cache_clear()
