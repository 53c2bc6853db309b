"""Other tests skip what the library says it cannot do. These hold its word against the machine's."""

from pathlib import Path

import pytest

from fuser.kernels import library
from fuser.kernels.variants import INSTRUCTION_SETS, VARIANTS
from tests.kernels.weights import NATIVE

CPUINFO = Path("/proc/cpuinfo")
FLAGS = {
    "portable": None,
    "avx2": "avx2",
    "avxvnni": "avx_vnni",
    "avx512vnni": "avx512_vnni",
    "neon": "asimddp",
}

pytestmark = pytest.mark.skipif(
    not Path(library.__file__).with_name(library.FILE_NAME).is_file(), reason="no library was built"
)


def test_a_library_that_was_built_loads():
    assert library.missing() is None


def test_python_and_the_library_list_the_same_instruction_sets():
    assert library.load().fuser_check_isa(b"?").decode().endswith("one of " + ", ".join(INSTRUCTION_SETS))


@pytest.mark.skipif(not CPUINFO.exists(), reason="needs Linux's list of processor flags")
def test_the_kernels_that_the_processor_can_run_are_tested():
    flags = {None, *CPUINFO.read_text().split()}
    assert [v.name for v in VARIANTS if v.backend == "native" and FLAGS[v.family] in flags] == NATIVE
