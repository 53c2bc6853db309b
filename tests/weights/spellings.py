"""Random low-bit weights, and the ways in which exporters store, unpack and dequantize them."""

from dataclasses import dataclass

import numpy as np
from ml_dtypes import int4, uint4

K, N = 64, 24


@dataclass
class Weight:
    """`codes` is [n, k]; `scales` and `zeros` have one column for each block."""

    codes: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray
    block: int

    def spread(self, per_block):
        return np.repeat(per_block, self.block, axis=1)[:, : self.codes.shape[1]]

    def values(self):
        return (self.codes.astype(np.float64) - self.spread(self.zeros)) * self.spread(self.scales)


def weight(g, n=N, k=K, *, bits=4, block=32, signed=False, dtype=np.float32):
    low, storage = (-(2 ** (bits - 1)), np.int8) if signed else (0, np.uint8)
    blocks = -(-k // block)
    codes = g.rng.integers(low, low + 2**bits, (n, k)).astype(storage)
    zeros = g.rng.integers(low, low + 2**bits, (n, blocks)).astype(storage)
    return Weight(codes, (g.rng.uniform(0.2, 1, (n, blocks)) / 2**bits).astype(dtype), zeros, block)


def qdq(g, w=None, axis=0):
    """One DequantizeLinear of a 4-bit tensor. It gives [k, n], or [n, k] with `axis=1`."""
    w = w or weight(g)
    nibble = int4 if w.codes.dtype == np.int8 else uint4
    arrays = w.codes.astype(nibble), w.scales, w.zeros.astype(nibble)
    return g.DequantizeLinear(*(a if axis else a.T for a in arrays), axis=axis, block_size=w.block)


def product(g, w_nk, k=K, dtype=np.float32):
    """The model `x @ w_nk.T`."""
    return g.case(g.MatMul(g.x(3, k, dtype=dtype), g.Transpose(w_nk, perm=[1, 0])))


# Storage: each function below gives a [rows, columns] value that equals `codes`, in a type of its own.


def pack(fields, bits, word):
    """Join the last axis into one word, its first element in the lowest bits."""
    shifts = np.arange(fields.shape[-1], dtype=np.uint64) * np.uint64(bits)
    return ((fields.astype(np.uint64) & np.uint64(2**bits - 1)) << shifts).sum(-1).astype(word)


def _shift_and_mask(g, words, shifts, bits, word):
    return g.BitwiseAnd(g.BitShift(words, shifts.astype(word), direction="RIGHT"), word(2**bits - 1))


def _shift_twice(g, words, shifts, bits, word):
    width = 8 * np.dtype(word).itemsize
    top = g.BitShift(words, (width - bits - shifts).astype(word), direction="LEFT")
    return g.BitShift(top, word(width - bits), direction="RIGHT")


def _div_and_mod(g, words, shifts, bits, word):
    return g.Mod(g.Div(g.cast(words, np.int64), 2**shifts), 2**bits)


def _floor(g, words, shifts, bits, word):
    upper = g.Floor(g.Div(g.cast(words, np.float64), 2.0**shifts))
    return g.Sub(upper, g.Mul(g.Floor(g.Div(upper, 2.0**bits)), 2.0**bits))


EXTRACTORS = {
    "shift-and-mask": _shift_and_mask,
    "shift-twice": _shift_twice,
    "div-and-mod": _div_and_mod,
    "floor": _floor,
}


def packed(
    g, codes, *, bits=4, word=np.uint8, extract="shift-and-mask", order=None, axis=1, join="broadcast"
):
    """Codes in words along `axis`. `order[i]` is the place in its word of a word's code `i`.

    `join` is how the graph reads them: all at once ("broadcast"), or a place at a time. Then neighbours
    share a word ("interleave"), or each place holds one stretch of the axis ("concat").
    """
    per_word = 8 * np.dtype(word).itemsize // bits
    order = np.arange(per_word) if order is None else np.asarray(order)
    rows = codes if axis else codes.T
    if join == "concat":
        fields = rows.reshape(len(rows), per_word, -1).transpose(0, 2, 1)
    else:
        fields = rows.reshape(len(rows), -1, per_word)
    words = pack(fields[..., np.argsort(order)], bits, word)
    words = g.constant(words if axis else words.T)
    if join == "broadcast":
        shifts = (order * bits).reshape(-1, *[1] * (1 - axis))
        return g.Reshape(
            EXTRACTORS[extract](g, g.Unsqueeze(words, [axis + 1]), shifts, bits, word), codes.shape
        )
    planes = [EXTRACTORS[extract](g, words, np.asarray(place * bits), bits, word) for place in order]
    if join == "concat":
        return g.Concat(*planes, axis=axis)
    return g.Reshape(
        g.Concat(*(g.Unsqueeze(plane, [axis + 1]) for plane in planes), axis=axis + 1), codes.shape
    )


def looked_up(g, codes, bits=4):
    """Each byte indexes a table of the codes it holds."""
    table = (np.arange(256)[:, None] >> np.arange(0, 8, bits)) % 2**bits
    data = pack(codes.reshape(len(codes), -1, 8 // bits), bits, np.uint8)
    return g.Reshape(g.Gather(table.astype(np.uint8), g.cast(data, np.int64)), codes.shape)


def unpack_int4(g, data, shape, *, style="bitwise", signed=False):
    """MIGraphX's operator in ONNX's: the low nibble first, along the last axis. `shape` is the result's."""
    if style == "bitwise":
        nibbles = g.BitwiseAnd(data, np.uint8(15)), g.BitShift(data, np.uint8(4), direction="RIGHT")
    else:
        wide = g.cast(data, np.int32)
        nibbles = [
            g.cast(nibble, np.uint8) for nibble in (g.Mod(wide, np.int32(16)), g.Div(wide, np.int32(16)))
        ]
    codes = g.Reshape(g.Concat(*(g.Unsqueeze(nibble, [-1]) for nibble in nibbles), axis=-1), shape)
    return g.Sub(g.cast(g.BitwiseXor(codes, np.uint8(8)), np.int8), np.int8(8)) if signed else codes


# Dequantization: each function takes the [n, k] codes, in any type, and gives the [n, k] weight.


def _in_blocks(formula):
    def dequantize(g, codes, w):
        blocks = g.Reshape(codes, [len(w.codes), -1, w.block])
        scales, zeros = w.scales[..., None], w.zeros[..., None].astype(w.scales.dtype)
        return g.Reshape(formula(g, blocks, scales, zeros), w.codes.shape)

    return dequantize


sub_mul = _in_blocks(lambda g, q, s, z: g.Mul(g.Sub(g.cast(q, s.dtype), z), s))


def blocked(g, codes, w):
    return g.DequantizeLinear(g.cast(codes, w.codes.dtype), w.scales, w.zeros, axis=1, block_size=w.block)


def _row_per_block(g, codes, w):
    rows = g.Reshape(g.cast(codes, w.codes.dtype), [-1, w.block])
    return g.Reshape(g.DequantizeLinear(rows, w.scales.ravel(), w.zeros.ravel(), axis=0), w.codes.shape)


def gathered(g, codes, w, groups=None):
    """GPTQ: `groups[i]` is the block of column `i`."""
    groups = np.arange(w.codes.shape[1]) // w.block if groups is None else groups
    centred = g.Sub(g.cast(codes, np.int32), g.Gather(w.zeros.astype(np.int32), groups, axis=1))
    return g.Mul(g.Gather(w.scales, groups, axis=1), g.cast(centred, w.scales.dtype))


def folded(g, codes, w, scales=None):
    """An exporter has expanded scales and zero points to the weight's size."""
    scales = w.spread(w.scales) if scales is None else scales
    return g.Mul(g.Sub(g.cast(codes, scales.dtype), w.spread(w.zeros).astype(scales.dtype)), scales)


DEQUANTIZERS = {
    "blocked": blocked,
    "row-per-block": _row_per_block,
    "sub-mul": sub_mul,
    "mul-add": _in_blocks(lambda g, q, s, z: g.Add(g.Mul(g.cast(q, s.dtype), s), -z * s)),
    "mul-sub": _in_blocks(lambda g, q, s, z: g.Sub(g.Mul(s, g.cast(q, s.dtype)), z * s)),
    "inverse-scale": _in_blocks(lambda g, q, s, z: g.Div(g.Sub(g.cast(q, s.dtype), z), 1 / s)),
    "negated": _in_blocks(lambda g, q, s, z: g.Neg(g.Mul(g.Sub(z, g.cast(q, s.dtype)), s))),
    "add-first": _in_blocks(lambda g, q, s, z: g.Mul(g.Add(-z, g.cast(q, s.dtype)), s)),
    "two-scales": _in_blocks(
        lambda g, q, s, z: g.Mul(g.Mul(g.Sub(g.cast(q, s.dtype), z), s * 4), s.dtype.type(0.25))
    ),
    "gathered": gathered,
    "folded": folded,
}
