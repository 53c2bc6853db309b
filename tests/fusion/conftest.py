import pytest

from tests.graphs import Graph
from tests.running import native_library


@pytest.fixture
def g():
    return Graph()


@pytest.fixture(scope="session")
def native():
    native_library()


@pytest.fixture(params=["onnxruntime", "fuser"])
def target(request):
    if request.param == "fuser":
        request.getfixturevalue("native")
    return request.param
