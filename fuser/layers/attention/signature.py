"""The inputs and attributes of TiledAttention by name, and the sizes and masks that follow from them."""

from dataclasses import dataclass, fields
from enum import IntEnum
from functools import reduce
from math import inf

import onnx_ir as ir

from fuser.graph.arranging import reshaped
from fuser.graph.editing import Patch
from fuser.layers.rotary.operator import Pairing
from fuser.operators.layer import Layer, Unreadable, setting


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
    strict_keep: int = 0
    """A score that `keep` hides may be Inf or NaN, so a mask that is added cannot stand in for it."""
    bidirectional: int = 0
    """It is to become a GroupQueryAttention with `causal=0`, so no stored model has this."""

    @classmethod
    def of(cls, node: ir.Node) -> "Settings":
        found = cls(
            **{each.name: setting(node, each.name, getattr(cls, each.name, None)) for each in fields(cls)}
        )
        if (
            not all(isinstance(count, int) and count > 0 for count in (found.heads, found.kv_heads))
            or found.heads % found.kv_heads
        ):
            raise Unreadable("its heads are no multiple of its key heads")
        return found

    def attributes(self) -> dict[str, float]:
        named = ((each.name, getattr(self, each.name)) for each in fields(self))
        return {name: value for name, value in named if value != getattr(Settings, name, None)}

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def pairing(self) -> Pairing:
        return Pairing(self.rotary_width, bool(self.interleaved))


def head_size(layer: Layer, index: int, heads: int) -> int:
    return layer.size(index) // (heads if len(layer.dims(index)) == 3 else 1)


def token_axis(layer: Layer, index: int) -> int:
    return len(layer.dims(index)) - 2


def heads_apart(patch: Patch, value: ir.Value, heads: int, size: int | ir.Value = -1) -> ir.Value:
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


class Lengths:
    """Each is written only when it is asked for."""

    def __init__(self, layer: Layer, settings: Settings) -> None:
        self._layer, self._patch, self._settings = layer, layer.patch, settings

    def tokens(self) -> ir.Value:
        return self._patch.size(self._layer.input(In.QUERY), token_axis(self._layer, In.QUERY))

    def new(self) -> ir.Value:
        return self._patch.size(self._layer.input(In.KEY), token_axis(self._layer, In.KEY))

    def past(self) -> ir.Value:
        """One length, or one for each of the batch."""
        if (lengths := self._layer.optional(In.PAST_LENGTHS)) is not None:
            return lengths
        past = self._layer.optional(In.PAST_KEY)
        return (
            self._patch.ints([0]) if past is None else self._patch.size(past, 2 - self._settings.tokens_first)
        )

    def total(self) -> ir.Value:
        if (total := self._layer.optional(In.TOTAL_LENGTH)) is not None:
            return self._patch.reshape(total, [1])
        return (
            self.new()
            if self._layer.optional(In.PAST_KEY) is None
            else self._patch.op("Add", self.past(), self.new())
        )


def tables_for(layer: Layer, settings: Settings, index: In, dtype: ir.DataType) -> list[ir.Value]:
    """cos and sin, for the queries or the keys. A shared cache may get no new keys beside its queries."""
    patch, tables = layer.patch, [layer.typed(x, dtype) or layer.input(x) for x in (In.COS, In.SIN)]
    if index is In.QUERY or layer.optional(In.PAST_LENGTHS) is None or settings.broadcast:
        return tables
    new = Lengths(layer, settings).new()
    return [patch.op("Slice", table, patch.ints([0]), new, patch.ints([1])) for table in tables]


def cropped(layer: Layer, settings: Settings, mask: ir.Value | None) -> ir.Value | None:
    if mask is None or not settings.crop:
        return mask
    patch = layer.patch
    return patch.op("Slice", mask, patch.ints([0]), Lengths(layer, settings).total(), patch.ints([3]))


def in_sight(layer: Layer, settings: Settings) -> ir.Value | None:
    """[batch or 1, 1, tokens or 1, keys]: the keys that the lengths and `causal` let a query see.

    None for all.
    """
    patch, lengths = layer.patch, Lengths(layer, settings)
    shared = layer.optional(In.PAST_LENGTHS) is not None
    if not settings.causal and not shared:
        return None
    keys, past = patch.count(lengths.total()), patch.reshape(lengths.past(), [-1, 1, 1, 1])
    tests = [patch.op("Less", keys, patch.op("Add", past, lengths.new()))] if shared else []
    if settings.causal:
        if shared:
            # Without new keys, the queries are the last positions.
            back = patch.op("Where", patch.op("Less", past, lengths.tokens()), past, lengths.tokens())
            none = patch.op("Equal", lengths.new(), patch.ints([0]))
            past = patch.op("Where", none, patch.op("Sub", past, back), past)
        own = patch.op("Add", past, patch.unsqueeze(patch.count(lengths.tokens()), [1]))
        tests.append(patch.op("Not", patch.op("Greater", keys, own)))
        if settings.window:
            tests.append(
                patch.op(
                    "Greater", keys, patch.op("Sub", own, patch.scalar(settings.window, ir.DataType.INT64))
                )
            )
    return reduce(lambda a, b: patch.op("And", a, b), tests)
