import pytest

import fuser
from tests.fusion.building import Graph


@pytest.fixture
def g():
    return Graph()


@pytest.fixture(scope="session")
def native():
    """Models written for the `fuser` target run only with the native library."""
    try:
        fuser.ops_library_path()
    except fuser.FuserError as error:
        pytest.skip(str(error))


@pytest.fixture(params=["onnxruntime", "fuser"])
def target(request):
    if request.param == "fuser":
        request.getfixturevalue("native")
    return request.param
