"""Embeddings that are dequantized after their Gather."""

import numpy as np
import pytest

from tests.weights.checking import fused, operators, outcomes, preserved, stored_bytes
from tests.weights.spellings import K, N, pack, weight

IDS = np.array([[0, 5, N - 1], [-1, 2, 5]])


def ids_of(g, open_sizes):
    return g.input(IDS, ("batch", "tokens") if open_sizes else ...)


def shaped(g, value, ids, *rest):
    return g.Reshape(value, g.Concat(g.Shape(ids), np.array(rest), axis=0))


def per_tensor(g, ids):
    return g.DequantizeLinear(g.Gather(weight(g, bits=8).codes, ids), np.float32(0.1), np.uint8(99))


def per_row(g, ids):
    w = weight(g, bits=8, block=K, signed=True)
    return g.Mul(g.cast(g.Gather(w.codes, ids), np.float32), g.Unsqueeze(g.Gather(w.scales[:, 0], ids), [-1]))


def in_blocks(g, ids):
    w = weight(g)
    codes, scales, zeros = (g.Gather(x, ids) for x in (w.codes, w.scales, w.zeros))
    return g.DequantizeLinear(codes, scales, zeros, axis=-1, block_size=32)


def unpacked(g, ids):
    w = weight(g)
    data = g.Unsqueeze(g.Gather(pack(w.codes.reshape(N, -1, 2), 4, np.uint8), ids), [-1])
    codes = g.Concat(
        g.BitwiseAnd(data, np.uint8(15)), g.BitShift(data, np.uint8(4), direction="RIGHT"), axis=-1
    )

    def grouped(value, size):
        return shaped(g, value, ids, 2, size)

    scales, offsets = (grouped(g.Gather(x, ids), 1) for x in (w.scales, w.zeros * w.scales))
    return shaped(g, g.Sub(g.Mul(g.cast(grouped(codes, 32), np.float32), scales), offsets), ids, K)


@pytest.mark.parametrize("open_sizes", [False, True])
@pytest.mark.parametrize("spelling", [per_tensor, per_row, in_blocks, unpacked])
def test_the_rows_come_from_one_node(g, target, spelling, open_sizes):
    rows = spelling(g, ids_of(g, open_sizes))
    result = fused(g.case(g.Add(g.Mul(rows, np.float32(8)), g.normal(K))), target=target)
    assert not operators(result.model)["Gather"]


def test_a_head_shares_the_table(g, target):
    w = weight(g, n=256, bits=8, block=K, signed=True)
    codes, scales, ids = g.constant(w.codes), g.constant(w.scales), ids_of(g, True)
    rows = g.Mul(g.cast(g.Gather(codes, ids), np.float32), g.Gather(scales, ids))
    head = g.Transpose(g.Mul(g.cast(codes, np.float32), scales))
    result = fused(g.case(g.MatMul(g.Tanh(rows), head)), 2, target=target)
    assert stored_bytes(result.model) < 1.5 * w.codes.size


@pytest.mark.parametrize("change", ["by position", "by other rows", "along the tokens", "turned"])
def test_a_scale_that_is_not_the_rows_own(g, change):
    w, ids = weight(g, bits=8, block=K), ids_of(g, False)
    codes = g.Gather(w.codes, ids)
    floats = g.cast(codes, np.float32)
    rows = {
        "by position": lambda: g.Mul(floats, g.normal(3, 1)),
        "by other rows": lambda: g.Mul(floats, g.Gather(w.scales, g.input(IDS[::-1].copy()))),
        "along the tokens": lambda: g.DequantizeLinear(codes, g.normal(3), axis=1),
        "turned": lambda: g.Mul(g.Reshape(floats, [3, 2, K]), g.Reshape(g.Gather(w.scales, ids), [3, 2, 1])),
    }[change]()
    assert outcomes(g.case(rows)) == ["unsupported-consumer"]


def test_rows_that_are_read_elsewhere_keep_their_results(g):
    codes = g.Gather(weight(g, bits=8).codes, ids_of(g, True))
    preserved(g.case(g.DequantizeLinear(codes, np.float32(0.1)), g.cast(codes, np.float32)))
