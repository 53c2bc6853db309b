from tests.fusion.conftest import g, native, target

__all__ = ["g", "native", "target"]
