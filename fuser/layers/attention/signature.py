"""The inputs and attributes of TiledAttention by name, and the sizes and masks that follow from them."""

from dataclasses import dataclass, fields
from enum import IntEnum
from functools import reduce
from math import inf
from typing import TypeVar

import onnx_ir as ir

from fuser.graph.arranging import reshaped
from fuser.graph.editing import Patch
from fuser.layers.rotary.operator import Pairing
from fuser.operators.layer import Layer, Unreadable, setting

Scores = TypeVar("Scores", ir.Value, ir.Value | None)


class In(IntEnum):
    QUERY = 0
    KEY = 1
    VALUE = 2
    BIAS = 3
    KEEP = 4
    PAST_KEY = 5
    PAST_VALUE = 6
    COS = 7
    SIN = 8
    SINKS = 9
    PAST_LENGTHS = 10
    TOTAL_LENGTH = 11
    BEAMS = 12
    PLACES = 13
    QUERY_COS = 14
    QUERY_SIN = 15
    ENDS = 16
    EXPANSION = 17
    MARKS = 18
    BOUNDS = 19
    TOKENS = 20


@dataclass(frozen=True)
class Settings:
    heads: int
    kv_heads: int
    scale: float
    softcap: float = 0.0
    fill: float = -inf
    keep_first: int = 0
    causal: int = 0
    window: int = 0
    guard: int = 0
    crop: int = 0
    tokens_first: int = 0
    rotary_width: int = 0
    interleaved: int = 0
    broadcast: int = 0
    """The queries, keys or values may be 1 in the batch or the tokens, where another input is longer."""
    attention_accuracy: str = "exact"
    strict_keep: int = 0
    """A score that `keep` hides may be Inf or NaN, so a mask that is added cannot stand in for it."""
    bidirectional: int = 0
    """It is to become a GroupQueryAttention with `causal=0`, so no stored model has this."""

    @classmethod
    def of(cls, node: ir.Node) -> "Settings":
        found = cls(**{x.name: setting(node, x.name, getattr(cls, x.name, None)) for x in fields(cls)})
        are_counts = all(isinstance(count, int) and count > 0 for count in (found.heads, found.kv_heads))
        if not are_counts or found.heads % found.kv_heads:
            raise Unreadable("its heads are no multiple of its key heads")
        return found

    def attributes(self) -> dict[str, float | str]:
        named = ((each.name, getattr(self, each.name)) for each in fields(self))
        return {name: value for name, value in named if value != getattr(Settings, name, None)}

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def pairing(self) -> Pairing:
        return Pairing(self.rotary_width, self.interleaved)


def head_size(layer: Layer, index: int, heads: int) -> int:
    return layer.size(index) // (heads if len(layer.dims(index)) == 3 else 1)


def heads_apart(patch: Patch, value: ir.Value, heads: int, size: int | ir.Value) -> ir.Value:
    """[batch, tokens, heads * size] -> [batch, heads, tokens, size]"""
    return patch.op("Transpose", reshaped(patch, value, [0, 0, heads, size]), perm=[0, 2, 1, 3])


def heads_together(patch: Patch, value: ir.Value, width: int | ir.Value) -> ir.Value:
    return reshaped(patch, patch.op("Transpose", value, perm=[0, 2, 1, 3]), [0, 0, width])


def width_of(layer: Layer, index: int, heads: int, times: int = 1) -> int | ir.Value:
    """So many times the head size of an operand. In a Reshape, a -1 would fail beside an empty axis."""
    patch, dims = layer.patch, layer.dims(index)
    if isinstance(dims[-1], int):
        return times * head_size(layer, index, heads)
    whole = patch.op("Mul", patch.size(layer.input(index), len(dims) - 1), patch.ints([times]))
    return whole if len(dims) == 4 else patch.op("Div", whole, patch.ints([heads]))


@dataclass(frozen=True)
class AttentionLayer(Layer):
    """A TiledAttention that is about to be written in other operators. A length is written when asked for."""

    settings: Settings

    @classmethod
    def of(cls, layer: Layer) -> "AttentionLayer":
        return cls(layer.node, layer.patch, layer.shapes, Settings.of(layer.node))

    @property
    def is_shared(self) -> bool:
        return self.optional(In.PAST_LENGTHS) is not None

    def heads(self, index: In) -> int:
        return self.settings.heads if index is In.QUERY else self.settings.kv_heads

    def tokens(self, index: In = In.QUERY) -> ir.Value:
        """Of packed ones, as many as a row of the padded batch has."""
        if (packed := self.optional(In.TOKENS)) is not None:
            return self.patch.size(packed, 1)
        return self.patch.size(self.input(index), len(self.dims(index)) - 2)

    def past(self) -> ir.Value:
        """One length, or one for each of the batch."""
        if self.optional(In.ENDS) is not None:
            return self.patch.op("Sub", self.input(In.PAST_LENGTHS), self.dropped(In.PAST_LENGTHS))
        if self.is_shared:
            return self.input(In.PAST_LENGTHS)
        past = self.optional(In.PAST_KEY)
        return self.patch.ints([0]) if past is None else self.patch.size(past, 2 - self.settings.tokens_first)

    def dropped(self, count: In) -> ir.Value:
        """The positions that a windowed cache has lost, once it has been given so many."""
        patch, window = self.patch, self.settings.window
        step = patch.op("Sub", patch.size(self.input(In.PAST_KEY), 2), patch.ints([window - 1]))
        over = patch.op("Sub", self.input(count), patch.ints([window]))
        over = patch.op("Where", patch.op("Less", over, patch.ints([0])), patch.ints([0]), over)
        return patch.op("Sub", over, patch.op("Mod", over, step))

    def total(self) -> ir.Value:
        if self.optional(In.ENDS) is not None:
            most = self.patch.op(
                "ReduceMax", self.patch.op("Concat", self.past(), self.patch.ints([0]), axis=0)
            )
            return self.patch.op("Add", most, self.tokens(In.KEY))
        if (total := self.optional(In.TOTAL_LENGTH)) is not None:
            return self.patch.reshape(total, [1])
        if self.optional(In.PAST_KEY) is None:
            return self.tokens(In.KEY)
        if self.optional(In.PLACES) is not None:
            return self.past()
        return self.patch.op("Add", self.past(), self.tokens(In.KEY))

    def first_table(self, index: In) -> In | None:
        """The cosines that turn an operand. The sines are the next input."""
        choices = {In.QUERY: [In.QUERY_COS, In.COS], In.KEY: [In.COS]}.get(index, [])
        return next(filter(self.optional, choices), None)

    def tables(self, index: In, dtype: ir.DataType) -> list[ir.Value]:
        """cos and sin, for the queries or the keys. A shared cache may get no new keys beside its queries."""
        patch, first = self.patch, self.first_table(index) or In.COS
        tables = [self.typed(x, dtype) or self.input(x) for x in (first, first + 1)]
        if index is In.QUERY or not self.is_shared or self.settings.broadcast:
            return tables
        new = self.tokens(In.KEY)
        return [patch.op("Slice", table, patch.ints([0]), new, patch.ints([1])) for table in tables]

    def cropped(self, mask: ir.Value | None) -> ir.Value | None:
        if mask is None or not self.settings.crop:
            return mask
        return self.patch.op("Slice", mask, self.patch.ints([0]), self.total(), self.patch.ints([3]))

    def whole(self, index: In, mask: ir.Value | None) -> ir.Value | None:
        """As long as the keys. A table gives way to the mask that it stands for."""
        patch, mask = self.patch, self.cropped(mask)
        if mask is None or self.optional(In.BOUNDS) is None:
            return mask
        rows = [patch.slice(mask, 2, row, row + 1) for row in range(self.size(index, 2))]
        sides = {In.MARKS: self.cropped(self.input(In.MARKS)), In.BOUNDS: self.input(In.BOUNDS)}
        for test in range(len(rows).bit_length() - 1):
            own = (
                x if x is None or self.size(y, 1) == 1 else patch.slice(x, 1, test, test + 1)
                for y, x in sides.items()
            )
            holds, pairs = patch.op("Less", *own), zip(rows[::2], rows[1::2], strict=True)
            if index is In.BIAS:
                rows = [patch.op("Where", holds, yes, no) for no, yes in pairs]
            else:  # onnxruntime has no Where for booleans.
                fails = patch.op("Not", holds)
                rows = [
                    patch.op("Or", patch.op("And", holds, yes), patch.op("And", fails, no))
                    for no, yes in pairs
                ]
        return rows[0]

    def masked(self, scores: Scores, fill: float, dtype: ir.DataType) -> Scores:
        """With the bias added and `keep` applied. Without scores, the one bias that does both."""
        bias, keep = (
            self.whole(In.BIAS, self.typed(In.BIAS, dtype)),
            self.whole(In.KEEP, self.optional(In.KEEP)),
        )
        result = self.selected(keep, scores, fill, dtype) if self.settings.keep_first else scores
        if bias is not None:
            result = bias if result is None else self.patch.op("Add", result, bias)
        return result if self.settings.keep_first else self.selected(keep, result, fill, dtype)

    def selected(self, keep: ir.Value | None, scores: Scores, fill: float, dtype: ir.DataType) -> Scores:
        if keep is None:
            return scores
        patch = self.patch
        return patch.op("Where", keep, scores or patch.scalar(0, dtype), patch.scalar(fill, dtype))

    def in_sight(self) -> ir.Value | None:
        """[batch or 1, 1, tokens or 1, keys]: what the lengths and `causal` let a query see. None for all."""
        patch, settings, shared = self.patch, self.settings, self.is_shared
        packed = self.optional(In.TOKENS)
        if not settings.causal and not shared:
            return packed and patch.unsqueeze(packed, [1, 2])
        keys, past = patch.count(self.total()), patch.reshape(self.past(), [-1, 1, 1, 1])
        tests = [patch.op("Less", keys, patch.op("Add", past, self.tokens(In.KEY)))] if shared else []
        tests += [patch.unsqueeze(packed, [1, 2])] if packed else []
        if settings.causal:
            if shared:
                # Without new keys, the queries are the last positions.
                back = patch.op("Where", patch.op("Less", past, self.tokens()), past, self.tokens())
                none = patch.op("Equal", self.tokens(In.KEY), patch.ints([0]))
                past = patch.op("Where", none, patch.op("Sub", past, back), past)
            own = patch.op("Add", past, patch.unsqueeze(patch.count(self.tokens()), [1]))
            tests.append(patch.op("Not", patch.op("Greater", keys, own)))
            if settings.window:
                before = patch.op("Sub", own, patch.scalar(settings.window, ir.DataType.INT64))
                tests.append(patch.op("Greater", keys, before))
        return reduce(lambda a, b: patch.op("And", a, b), tests)
