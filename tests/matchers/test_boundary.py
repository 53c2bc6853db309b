import subprocess
import sys

import pytest


@pytest.mark.slow
def test_matchers_import_nothing_from_fuser():
    script = """
import importlib, pkgutil, sys, matchers
names = [module.name for module in pkgutil.walk_packages(matchers.__path__, "matchers.")]
for name in names:
    importlib.import_module(name)
print(len(names), "fuser" in sys.modules)
"""
    count, imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert int(count) > 10
    assert imported == "False"
