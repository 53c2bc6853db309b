"""Zero points of a MatMulNBits in a wrong shape are repaired where only one reading fits."""

import numpy as np
import pytest

import fuser
from fuser.formats import pack_bits
from tests.graphs import Graph
from tests.running import assert_close, run
from tests.weights.checking import assert_settled
from tests.weights.spellings import weight

SHAPES = {
    "packed rows": lambda zeros: pack_bits(zeros, 4).reshape(-1, 1),
    "one in each byte": lambda zeros: zeros,
    "packed with no padding": lambda zeros: pack_bits(zeros.ravel(), 4),
    "one for each block": lambda zeros: zeros.astype(np.float32).reshape(1, -1),
}


def node_with(stored, n=6, bits=4, fed=()):
    """A node of three blocks whose zero points are `stored(zeros)`, and what it should give."""
    g = Graph()
    w, x = weight(g, n, 96, bits=bits), g.x(3, 96)
    parts = {"b": pack_bits(w.codes, bits).reshape(n, 3, -1), "scales": w.scales, "zeros": stored(w.zeros)}
    inputs = [g.input(array) if name in fed else array for name, array in parts.items()]
    y = g.MatMulNBits(x, *inputs, domain="com.microsoft", K=96, N=n, bits=bits, block_size=32)
    return g.case(y), [(g.feeds[x] @ w.values().T).astype(np.float32)]


@pytest.mark.parametrize("fed", [(), ("b",)], ids=["constant", "codes as an input"])
@pytest.mark.parametrize("reading", SHAPES)
def test_fuse_repairs_and_warns(target, reading, fed):
    case, expected = node_with(SHAPES[reading], fed=fed)
    result = fuser.fuse(case.model, target=target)
    (report,) = result.report.weights
    assert report.status == "rewritten"
    assert any(f"read as {reading}" in warning for warning in report.warnings)
    assert_close(run(result.model, case.feeds), expected)
    assert_settled(result, target=target)


@pytest.mark.parametrize("style", ["qdq", "unpack"])
@pytest.mark.parametrize("reading", SHAPES)
def test_so_does_unfuse(reading, style):
    case, expected = node_with(SHAPES[reading])
    with pytest.warns(UserWarning, match=f"read as {reading}"):
        model = fuser.unfuse(case.model, style=style).model
    assert_close(run(model, case.feeds), expected)


UNREADABLE = {
    "no size fits": lambda: node_with(lambda zeros: zeros.ravel()[:-1]),
    "bytes that are no zero points": lambda: node_with(lambda zeros: zeros | 16),
    "bytes that show nothing": lambda: node_with(np.zeros_like),
    "transposed or mislabelled": lambda: node_with(lambda zeros: zeros.T),
    "padded or not": lambda: node_with(lambda zeros: np.full((1, 3), 0b00011011, np.uint8), n=3, bits=2),
    "not constant": lambda: node_with(lambda zeros: zeros, fed=("zeros",)),
}


@pytest.mark.parametrize("why", UNREADABLE)
def test_anything_else_is_an_error(why):
    with pytest.raises(fuser.FuserError, match=r"input zero_points .*expected shape"):
        fuser.fuse(UNREADABLE[why]()[0].model)
