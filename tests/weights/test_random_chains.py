"""Compose a storage layout, an unpacking and a dequantization at random, and perhaps break the result."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.graphs import Graph
from tests.running import assert_close, run
from tests.weights.checking import assert_settled, fused, preserved
from tests.weights.spellings import DEQUANTIZERS, EXTRACTORS, looked_up, packed, weight

pytestmark = pytest.mark.slow

BREAKS = ("non-linear", "float-delta", "stray-scale", "along-n", "codebook", "stray-code", "wrap-around")
# These can still be held without loss, in wider codes or in a block of their own.
MAY_FUSE = ("stray-code", "wrap-around", "stray-scale")


def stored(draw, g, codes, bits):
    """`codes`, from a random layout in memory."""
    layout = draw(st.sampled_from(["plain", "transposed", "reversed", "tiled", "shuffled"]))
    n, k = codes.shape
    if layout == "transposed":
        return g.Transpose(unpacked(draw, g, codes.T, bits))
    if layout == "reversed":
        return g.Slice(
            unpacked(draw, g, codes[::-1, ::-1], bits), [-1, -1], [-n - 1, -k - 1], [0, 1], [-1, -1]
        )
    if layout == "tiled":
        tiles = codes.reshape(n // 8, 8, k // 16, 16).transpose(2, 0, 3, 1)
        value = g.Reshape(unpacked(draw, g, tiles.reshape(n, k), bits), tiles.shape)
        return g.Reshape(g.Transpose(value, perm=[1, 3, 0, 2]), [n, k])
    if layout == "shuffled":
        order = g.rng.permutation(k)
        return g.Gather(unpacked(draw, g, codes[:, order], bits), np.argsort(order), axis=1)
    return unpacked(draw, g, codes, bits)


def unpacked(draw, g, codes, bits):
    form = draw(st.sampled_from(["words", "words", "words", "table", "elements"]))
    if form == "table":
        return looked_up(g, codes, bits)
    if form == "elements":
        return g.constant_node(codes.astype(draw(st.sampled_from([np.uint8, np.int32, np.float16]))))
    word = draw(st.sampled_from([np.uint8, np.uint32]))
    return packed(
        g,
        codes,
        bits=bits,
        word=word,
        extract=draw(st.sampled_from(list(EXTRACTORS))),
        order=g.rng.permutation(8 * np.dtype(word).itemsize // bits),
        axis=draw(st.integers(0, 1)),
        join=draw(st.sampled_from(["broadcast", "interleave", "concat"])),
    )


def break_codes(g, codes, w, change):
    if change == "stray-code":
        extra = np.zeros(w.codes.shape, np.int32)
        extra.flat[g.rng.integers(extra.size)] = g.rng.choice([16, 100, 1000])
        return g.Add(g.cast(codes, np.int32), extra)
    if change == "wrap-around":
        return g.Sub(g.cast(codes, np.uint8), np.uint8(2))
    return codes


def break_weight(g, matrix, w, change):
    if change == "non-linear":
        return g.Tanh(matrix)
    if change == "float-delta":
        return g.Add(matrix, g.normal(*w.codes.shape) / 8)
    if change == "stray-scale":
        factors = np.ones(w.codes.shape, np.float32)
        factors.flat[np.abs(w.values()).argmax()] = 1.37
        return g.Mul(matrix, factors)
    if change == "along-n":
        return g.Mul(matrix, np.repeat(g.normal(2, w.codes.shape[1]), len(w.codes) // 2, axis=0))
    return matrix


@st.composite
def chains(draw, change=None):
    """A model, and what it gives if `change` is None."""
    g = Graph(seed=draw(st.integers(0, 2**16)))
    bits, block = draw(st.sampled_from([4, 2, 8])), draw(st.sampled_from([32, 16, 48, 128]))
    n, k = draw(st.sampled_from([16, 48])), block * draw(st.integers(1, 3))
    w = weight(g, n, k, bits=bits, block=block)
    if draw(st.booleans()):
        w.zeros[:] = 2 ** (bits - 1)
    if draw(st.booleans()):
        w.scales *= g.rng.choice([-1, 1], w.scales.shape)

    codes = break_codes(g, stored(draw, g, w.codes, bits), w, change)
    if change == "codebook":
        matrix = g.Mul(g.Gather(g.normal(2**bits), g.cast(codes, np.int64)), w.spread(w.scales))
    else:
        matrix = break_weight(
            g, DEQUANTIZERS[draw(st.sampled_from(list(DEQUANTIZERS)))](g, codes, w), w, change
        )

    x = g.x(3, k)
    y = g.Gemm(x, matrix, transB=1) if draw(st.booleans()) else g.MatMul(x, g.Transpose(matrix))
    return g.case(y), (g.feeds[x] @ w.values().T).astype(np.float32)


@settings(max_examples=60)
@given(chains())
def test_every_valid_chain_fuses(chain):
    case, expected = chain
    assert_close(run(case.model, case.feeds), [expected])
    assert_settled(fused(case))


@settings(max_examples=30)
@given(chains())
def test_every_valid_chain_fuses_for_our_kernel(native, chain):
    fused(chain[0], target="fuser")


@pytest.mark.parametrize("change", BREAKS)
@settings(max_examples=12)
@given(st.data())
def test_no_breaking_change_changes_a_result(change, data):
    case, _ = data.draw(chains(change))
    report = preserved(case).report
    if change not in MAY_FUSE:
        assert not report.count("fused")
