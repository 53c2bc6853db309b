"""What a Recurrence does before and after it steps through the tokens, in standard operators.

Its expansion and its stock forms differ only in what lies between. All of it is in float32.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, reduce
from math import inf

import onnx_ir as ir

from fuser.graph.arranging import broadcast_length
from fuser.graph.editing import Patch
from fuser.layers.recurrence.signature import STARTS, In, Settings
from fuser.operators.layer import FLOAT, Layer


def repeated(patch: Patch, x: ir.Value, have: int, heads: int) -> ir.Value:
    """[batch, tokens, have, size], with each head as often as it takes."""
    picks = [head * have // heads for head in range(heads)]
    return x if have == heads else patch.op("Gather", x, patch.ints(picks), axis=2)


@dataclass(frozen=True)
class RecurrenceLayer(Layer):
    """Its parts are written when they are asked for, as [batch, tokens, heads, size or 1]."""

    settings: Settings

    @classmethod
    def of(cls, layer: Layer) -> "RecurrenceLayer":
        return cls(layer.node, layer.patch, layer.shapes, Settings.of(layer.node))

    def columns(self, index: In) -> ir.Value:
        """[batch, tokens, width]"""
        x, start, width = self.wide(index), self.settings.start(index), self.settings.width(index)
        is_whole = not start and (self.fact(index).dims or [None])[-1] == width
        x = x if is_whole else self.patch.slice(x, 2, start, start + width)
        return self._spread(x, self.batch, self.tokens, sizes=(1,)) if self.settings.broadcast else x

    def apart(self, index: In) -> ir.Value:
        return self.patch.reshape(self.columns(index), [0, 0, *self.settings.by_heads(index)])

    def row(self, index: In) -> ir.Value | None:
        """[heads, size or 1]"""
        row = self.optional(index)
        return row and self.patch.reshape(row, [self.settings.heads, -1])

    def product(self, *factors: ir.Value | float | None) -> ir.Value | None:
        patch = self.patch
        given = [
            x if isinstance(x, ir.Value) else patch.scalar(x) for x in factors if x is not None and x != 1
        ]
        return reduce(lambda a, b: patch.op("Mul", a, b), given) if given else None

    def times(self, x: ir.Value, *factors: ir.Value | float | None) -> ir.Value:
        return self.product(x, *factors) or x

    def _spread(self, x: ir.Value, *leading: ir.Value, sizes: tuple[int, ...]) -> ir.Value:
        return self.patch.op("Expand", x, self.patch.op("Concat", *leading, self.patch.ints(sizes), axis=0))

    def ones(self) -> ir.Value:
        return self._spread(self.patch.scalar(1), self.batch, self.tokens, sizes=(self.settings.heads, 1))

    def _length(self, indices: Iterable[In], axis: int) -> ir.Value:
        given = dict.fromkeys(
            filter(None, map(self.optional, indices if self.settings.broadcast else [In.QUERY]))
        )
        return broadcast_length(self.patch, [self.patch.size(x, axis) for x in given])

    @cached_property
    def batch(self) -> ir.Value:
        return self._length((*STARTS, In.PAST, In.MASK), 0)

    @cached_property
    def tokens(self) -> ir.Value:
        return self._length(STARTS, 1)

    @cached_property
    def _kept(self) -> ir.Value:
        patch, mask = self.patch, self.input(In.MASK)
        total = patch.size(mask, 1)
        mask = patch.op("Slice", mask, patch.op("Sub", total, self.tokens), total, patch.ints([1]))
        return patch.unsqueeze(patch.cast(mask, ir.DataType.BOOL), [2, 3])

    def masked(self, x: ir.Value) -> ir.Value:
        """Zeros for a padded token, whose own values may be anything."""
        has_mask = self.optional(In.MASK) is not None
        return self.patch.op("Where", self._kept, x, self.patch.scalar(0)) if has_mask else x

    def unit(self, index: In) -> ir.Value:
        """The queries or the keys, of length 1 if they are to be."""
        patch, settings, x = self.patch, self.settings, self.apart(index)
        if not (settings.unit_query if index is In.QUERY else settings.unit_key):
            return x
        if not settings.unit_epsilon and not settings.unit_floor:
            return patch.op("LpNormalization", x, axis=-1)
        squares = patch.with_axes("ReduceSumSquare", x, [3])
        length = patch.op("Sqrt", patch.op("Add", squares, patch.scalar(settings.unit_epsilon)))
        if settings.unit_floor:
            length = patch.op("Max", length, patch.scalar(settings.unit_floor))
        return patch.op("Div", x, length)

    @cached_property
    def value(self) -> ir.Value:
        return self.apart(In.VALUE)

    @cached_property
    def _step(self) -> ir.Value | None:
        if self.optional(In.DECAY) is None:
            return None
        patch, settings, step = self.patch, self.settings, self.apart(In.DECAY)
        if bias := self.row(In.DECAY_BIAS):
            step = patch.op("Add", step, bias)
        if settings.softplus:
            step = patch.op("Softplus", step)
        for op, limit in (("Max", settings.step_min), ("Min", settings.step_max)):
            step = step if abs(limit) == inf else patch.op(op, step, patch.scalar(limit))
        return step

    def log_decay(self) -> ir.Value | None:
        if self._step is None and self.optional(In.DECAY_SCALE) is None:
            return None
        return self.masked(self.times(self._step or self.ones(), self.row(In.DECAY_SCALE)))

    def rate(self) -> ir.Value | None:
        """What multiplies the update."""
        settings, beta = self.settings, self.optional(In.BETA) and self.apart(In.BETA)
        if beta is not None and settings.beta_sigmoid:
            beta = self.patch.op("Sigmoid", beta)
        rate = self.product(beta, self._step if settings.stepped else None)
        if settings.beta_scale != 1:
            rate = self.times(rate or self.ones(), settings.beta_scale)
        return rate and self.masked(rate)

    def past(self) -> ir.Value:
        if (past := self.typed(In.PAST)) is not None and not self.settings.broadcast:
            return past
        return self._spread(past or self.patch.scalar(0), self.batch, sizes=self.settings.state)

    def turned(self, state: ir.Value) -> ir.Value:
        """Between the node's own layout of a state and [batch, heads, key_size, value_size]."""
        return self.patch.op("Transpose", state, perm=[0, 1, 3, 2]) if self.settings.values_first else state

    def present(self, state: ir.Value) -> ir.Value:
        return self.patch.retype(state, FLOAT, self.fact(In.PAST).dtype or self.dtype)

    def with_skip(self, y: ir.Value) -> ir.Value:
        skip = self.optional(In.SKIP)
        return y if skip is None else self.patch.op("Add", y, self.times(self.columns(In.VALUE), skip))

    def gate(self) -> ir.Value | None:
        if self.optional(In.GATE) is None:
            return None
        gate = self.columns(In.GATE)
        return self.times(self.patch.op("Sigmoid", gate), None if self.settings.gate_sigmoid else gate)

    def normalized(self, y: ir.Value) -> ir.Value:
        """Of [batch, tokens, runs, norm_size]."""
        patch = self.patch
        mean = patch.with_axes("ReduceMean", patch.op("Mul", y, y), [3])
        return patch.op(
            "Div", y, patch.op("Sqrt", patch.op("Add", mean, patch.scalar(self.settings.epsilon)))
        )

    def gated_norm(self, y: ir.Value) -> ir.Value:
        """Of [batch, tokens, heads * value_size]."""
        patch, settings, gate, width = self.patch, self.settings, self.gate(), self.settings.width(In.VALUE)
        y = self.times(y, gate) if settings.gate_first else y
        if size := settings.norm_size:
            y = patch.reshape(self.normalized(patch.reshape(y, [0, 0, width // size, size])), [0, 0, width])
        return self.times(y, self.optional(In.GAIN), None if settings.gate_first else gate)

    def result(self, y: ir.Value) -> ir.Value:
        """The first output, from the [batch, tokens, heads * value_size] that the queries read."""
        patch, y = self.patch, self.gated_norm(self.with_skip(y))
        if self.optional(In.MASK) is not None:
            y = patch.with_axes("Squeeze", self.masked(patch.unsqueeze(y, [2])), [2])
        return self.narrow(y)
