"""TiledAttention's masks in standard operators."""

from functools import reduce

import onnx_ir as ir

from fuser.layers.attention.signature import In, Settings, token_axis
from fuser.operators.layer import Layer

INT64 = ir.DataType.INT64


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
                patch.op("Greater", keys, patch.op("Sub", own, patch.scalar(settings.window, INT64)))
            )
    return reduce(lambda a, b: patch.op("And", a, b), tests)
