"""Spellings of an attention, from its input to its output projection."""

import numpy as np

from tests.layers import rotaries, scores
from tests.layers.norms import WIDTH

HEADS, SIZE = 4, 8
CHOICES = {
    "kv_heads": [2, 4, 1],
    "value_size": [SIZE, 6],
    "source": ["self", "cross"],
    "packing": ["separate", "split", "slices", "by_group", "einsum"],
    "on_heads": ["nothing", "clip", "norm"],
    "cache": ["heads_first", "none", "tokens_first", "keys_transposed"],
    "repeat": ["expand", "tile", "concat", "gather", "tile_inner"],
    "product": ["matmul", "folded", "sequence_first", "einsum", "keras", "grouped", "rows", "keys_first"],
    "scale": ["scores", "divided", "query", "key", "both", "computed", "after_mask", "per_head", "none"],
    "bias": ["none", "alibi", "table", "relative"],
    "cap": [0, 2.0],
    "sinks": ["none", "last", "first"],
}


def attention(x, spelling):
    return _Attention(x, spelling).result()


class _Attention:
    """Queries, keys and values are held as [batch, heads, tokens, size] between the steps."""

    def __init__(self, x, spelling):
        self.g, self.x, self.s = x.g, x, spelling
        self.batch, self.tokens, self.group = x.size(0), x.size(1), HEADS // spelling.kv_heads
        cross, cached = spelling.source == "cross", spelling.cache != "none"
        self.memory = x.g.input("memory", "batch", "frames", WIDTH) if cross else x
        length = "frames" if cross else "total" if cached else "tokens"
        self.mask = x.g.input("mask", "batch", length, dtype="int64")
        self.total = self.mask.size(1)
        self.positions = x.g.count(
            self.total - self.tokens if cached else 0, self.total if cached else self.tokens
        )

    def result(self):
        g, s = self.g, self.s
        q, k, v = (part.permute(0, 2, 1, 3) for part in self._projections())
        if s.on_heads == "clip":
            q, k, v = (part.Clip(-1.0, 1.0) for part in (q, k, v))
        elif s.on_heads == "norm":
            q, k = (y / ((y * y).reduce("Mean") + 1e-3).Sqrt() * g.noise(SIZE) for y in (q, k))
        if s.rotary != "none":
            tables = rotaries.Tables(self.positions, SIZE if s.rotated == "whole" else 4, s.tables, 1)
            q, k = (rotaries.rotary(part, tables, SIZE, s) for part in (q, k))
        if s.cache != "none":
            k, v = self._cached("key", k, SIZE), self._cached("value", v, s.value_size)
        if s.product not in ("grouped", "rows"):
            k, v = self._repeated(k, SIZE), self._repeated(v, s.value_size)
        root = SIZE**-0.25
        if s.scale == "computed":
            root = (1.0 / q.size(-1).to("float32").Sqrt()).Sqrt().to(g.dtype)
        if s.scale in ("both", "computed"):
            q, k = q * root, k * root
        q, k = q * root**2 if s.scale == "query" else q, k / SIZE**0.5 if s.scale == "key" else k
        y = self._core(q, k, v).reshape(self.batch, self.tokens, HEADS * s.value_size)
        return g.linear(y, HEADS * s.value_size, WIDTH)

    def _projections(self):
        """[batch, tokens, heads, size]"""
        g, s = self.g, self.s
        shapes = [(HEADS, SIZE), (s.kv_heads, SIZE), (s.kv_heads, s.value_size)]
        sources, widths = [self.x, self.memory, self.memory], [a * b for a, b in shapes]
        if s.packing == "einsum":
            weights = [g.noise(WIDTH, *shape) / WIDTH**0.5 for shape in shapes]
            return [x.Einsum(w, equation="abc,cde->abde") for x, w in zip(sources, weights, strict=True)]
        if s.packing == "separate":
            parts = [g.linear(x, WIDTH, width) for x, width in zip(sources, widths, strict=True)]
        else:
            packed, ends = g.linear(self.x, WIDTH, sum(widths)), np.cumsum(widths).tolist()
            if s.packing == "split":
                parts = packed.split(2, *widths)
            elif s.packing == "slices":
                parts = [packed.cut(-1, end - width, end) for end, width in zip(ends, widths, strict=True)]
            else:
                parts = packed.reshape(0, 0, s.kv_heads, -1).split(3, *(x // s.kv_heads for x in widths))
        return [
            part.reshape(self.batch, x.size(1), *shape)
            for part, x, shape in zip(parts, sources, shapes, strict=True)
        ]

    def _cached(self, name, new, size):
        layout, order = self.s.cache, [0, 1, 2, 3]
        if layout == "tokens_first":
            order = [0, 2, 1, 3]
        elif layout == "keys_transposed" and name == "key":
            order = [0, 1, 3, 2]
        dims = ["batch", self.s.kv_heads, "past", size]
        past = self.g.input(f"past_{name}", *(dims[axis] for axis in order))
        moved = order != sorted(order)
        present = past.join(order.index(2), new.permute(*order) if moved else new)
        self.g.output(present.cut(2, -4) if layout == "trimmed" else present)
        return present.permute(*order) if moved else present

    def _repeated(self, x, size):
        kv_heads, group, how = self.s.kv_heads, self.group, self.s.repeat
        if group == 1:
            return x
        if how == "tile":
            return x.Tile(self.g.shape(1, group, 1, 1))
        if how == "concat":
            return x.join(1, *[x] * (group - 1))
        if how in ("gather", "shuffle"):
            return x.take(1, np.arange(HEADS) // group if how == "gather" else [1, 0, 0, 1])
        apart = x.unsqueeze(2)
        if how == "expand":
            apart = apart.expand(self.batch, kv_heads, group, x.size(2), size)
        else:
            apart = apart.Tile(self.g.shape(1, 1, group, 1, 1))
        return apart.reshape(self.batch, HEADS, x.size(2), size)

    def _core(self, q, k, v):
        """[batch, tokens, heads, size]"""
        how, batch, tokens, keys, kv_heads = (
            self.s.product,
            self.batch,
            self.tokens,
            k.size(2),
            self.s.kv_heads,
        )
        if how in ("einsum", "keras"):
            q, k, v = (x.permute(0, 2, 1, 3) for x in (q, k, v))
            if how == "keras":
                return self._mixing(k.Einsum(q, equation="aecd,abcd->acbe")).Einsum(
                    v, equation="acbe,aecd->abcd"
                )
            return self._mixing(q.Einsum(k, equation="...qhd,...khd->...hqk")).Einsum(
                v, equation="bhqk,bkhd->bqhd"
            )
        if how == "matmul":
            y = self._mixing(q @ k.permute(0, 1, 3, 2)) @ v
        elif how == "keys_first":
            mixing = self._mixing((k @ q.permute(0, 1, 3, 2)).permute(0, 1, 3, 2))
            return (v.permute(0, 1, 3, 2) @ mixing.permute(0, 1, 3, 2)).permute(0, 3, 1, 2)
        elif how == "grouped":
            q, k, v = q.reshape(batch, kv_heads, self.group, tokens, SIZE), k.unsqueeze(2), v.unsqueeze(2)
            mixing = self._mixing((q @ k.permute(0, 1, 2, 4, 3)).reshape(batch, HEADS, tokens, keys))
            y = mixing.reshape(batch, kv_heads, self.group, tokens, keys) @ v
        elif how == "rows":
            logits = q.reshape(batch, kv_heads, -1, SIZE) @ k.permute(0, 1, 3, 2)
            y = (
                self._mixing(logits.reshape(batch, HEADS, tokens, keys)).reshape(batch, kv_heads, -1, keys)
                @ v
            )
        else:
            q, k, v = (
                x.reshape(batch * HEADS, x.size(2), -1)
                if how == "folded"
                else x.permute(2, 0, 1, 3).reshape(x.size(2), batch * HEADS, -1).permute(1, 0, 2)
                for x in (q, k, v)
            )
            mixing = self._mixing((q @ k.permute(0, 2, 1)).reshape(batch, HEADS, tokens, keys))
            y = mixing.reshape(-1, tokens, keys) @ v
        return y.reshape(batch, HEADS, tokens, self.s.value_size).permute(0, 2, 1, 3)

    def _mixing(self, logits):
        """From the first product to the second, as [batch, heads, tokens, keys]."""
        g, s, keys = self.g, self.s, self.g.count(0, self.total)
        logits = (
            logits * SIZE**-0.5 if s.scale == "scores" else logits / 3.0 if s.scale == "divided" else logits
        )
        if s.scale == "per_head":
            logits = g.noise(HEADS, 1, 1) / 3 * logits
        if s.cap:
            logits = (logits / s.cap).Tanh() * s.cap
        distances = keys - self.positions.unsqueeze(1)
        if s.bias == "alibi":
            logits = keys.to(g.dtype) * (0.5 ** np.arange(1, HEADS + 1)).reshape(-1, 1, 1) + logits
        elif s.bias == "table":
            logits += g.constant(g.noise(128, HEADS)).Gather(distances).permute(2, 0, 1).unsqueeze(0)
        elif s.bias == "relative":
            logits += (
                g.linear(self.x, WIDTH, 1)
                @ g.linear(self.mask.to(g.dtype).unsqueeze(2), 1, 1).permute(0, 2, 1)
            ).unsqueeze(1)
        pad = self.mask.to("bool").unsqueeze(1, 2)
        logits = scores.MASKS[s.mask](logits, pad, distances.test("Less", 1))
        logits = logits * 0.25 if s.scale == "after_mask" else logits
        if s.sinks != "none":
            sinks = g.constant(g.noise(1, HEADS, 1, 1)).expand(self.batch, 1, self.tokens, 1)
            logits = logits.join(-1, sinks) if s.sinks == "last" else sinks.join(3, logits)
        mixing = (scores.SOFTMAXES | scores.LOOK_ALIKES)[s.softmax](logits, 4)
        if s.sinks != "none":
            mixing = mixing.cut(3, 0, -1) if s.sinks == "last" else mixing.cut(-1, 1)
        return scores.AFTERWARDS[s.afterwards](mixing, pad)
