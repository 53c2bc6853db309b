"""Which nodes can run on the real tokens alone, and the proof that nothing else misses the padded ones.

Once a node is packed, its result is no longer the original's at padded positions. Each later value gets the
axes on which that is so. A node that mixes the places of such an axis is refused, unless a mask has made the
padded ones count for nothing.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import onnx_ir as ir

from fuser.layers.attention import operator as attention
from fuser.layers.attention.signature import In, Settings
from fuser.layers.norm import operator as norm
from fuser.passes.decoding.attentions import mask_of
from fuser.passes.padding.axes import Axes, letters_of, multiplies_rows, ours_of, passed_axes
from matchers.graph.ops import COPIES, MEASURES, MOVES, RESHAPES, describe, op_of, operand, operands
from matchers.graph.scopes import bodies
from matchers.layers.analysis import Analysis, Dims
from matchers.masks import bounds
from matchers.masks.bounds import Interval
from matchers.masks.padding import Padding
from matchers.masks.proofs import Mask, hides
from matchers.shapes import sizes
from matchers.shapes.sizes import Size

_MAY_OVERFLOW = {"Div", "Exp", "Log", "LogSoftmax", "Pow", "Reciprocal", "Softmax", "Sqrt"}
_MOST_HEADS = 32
_OF_DECODERS = (In.PAST_KEY, In.BEAMS, In.EXPANSION)


class Leak(Exception):
    """The message is a reason."""


class Spot(NamedTuple):
    """Where the batch or the tokens lie in a tensor: on which axis, and how many places of it each takes."""

    axis: int
    step: Size = 1


class Held(IntEnum):
    """What the padded positions hold."""

    ANYTHING = 0
    FINITE = 1
    LOW = 2
    """So little that a softmax or a maximum passes over it, in the original too."""
    ZERO = 3
    """As in the original."""


@dataclass(frozen=True)
class Spread:
    batch: Spot | None
    """None in a batch that is fixed at one."""
    tokens: Mapping[Spot, Held]

    @property
    def is_exact(self) -> bool:
        return all(held is Held.ZERO for held in self.tokens.values())

    @property
    def spots(self) -> list[Spot]:
        return [*filter(None, [self.batch]), *self.tokens]


class Reach:
    """Raises Leak. `packs_attention` says whether an attention can take packed tokens."""

    def __init__(self, analysis: Analysis, padding: Padding, *, packs_attention: bool) -> None:
        self.analysis, self.padding, self._packs_attention = analysis, padding, packs_attention
        self.spreads: dict[ir.Value, Spread] = {}
        self.packed: dict[ir.Node, Axes] = {}
        self.masks: dict[ir.Node, Mask] = {}
        """Of the attentions that hide the padding from their own tokens."""
        self.ends: set[int] = set()
        """The fixed positions that a pooler reads. They are computed even where they are padding."""
        self.ends_are_exact = True
        """Whether the original then computes them from no other padding."""
        self._follow_all(analysis.dag.model.graph)

    def dims(self, value: ir.Value | None) -> Dims:
        return (value and self.analysis.dims(value)) or ()

    def is_packed(self, value: ir.Value | None) -> bool:
        return value is not None and value.producer() in self.packed

    def packed_dims(self, value: ir.Value, spread: Spread, tokens: int = -1) -> list[int] | None:
        """With a batch of one, and so many tokens. -1 stays as it is, for a Reshape."""
        dims: list[sizes.Dim] = list(self.dims(value))
        for spot in spread.spots:
            dims[spot.axis] = sizes.ratio(dims[spot.axis], self._extent(spread, spot))
        fixed = [size for size in dims if isinstance(size, int) and size > 0]
        if len(fixed) < len(dims) or len(spread.tokens) != 1:
            return None
        fixed[spread.spots[-1].axis] = max(fixed[spread.spots[-1].axis] * tokens, -1)
        return fixed

    def is_whole(self, value: ir.Value, spread: Spread) -> bool:
        """Whether the batch and the tokens have their axes to themselves."""
        return all(self.dims(value)[x.axis] == self._extent(spread, x) for x in spread.spots)

    def _extent(self, spread: Spread, spot: Spot) -> Size:
        return self.padding.batch if spot == spread.batch else self.padding.tokens

    def _follow_all(self, graph: ir.Graph) -> None:
        for node in graph:
            condition = self.analysis.ordinary.fact(node.inputs[0]).items if op_of(node) == "If" else None
            if condition in ((0,), (1,)):  # as where it asks whether there are as many queries as keys
                branch = node.attributes["then_branch" if condition == (1,) else "else_branch"].as_graph()
                self._follow_all(branch)
                ends = zip(branch.outputs, node.outputs, strict=True)
                self.spreads |= {outer: self.spreads[inner] for inner, outer in ends if inner in self.spreads}
            elif op_of(node) not in MEASURES:
                self._follow(node)

    def _follow(self, node: ir.Node) -> None:
        given = {slot: self.spreads[x] for slot, x in enumerate(node.inputs) if x in self.spreads}
        inner = (x for body in bodies(node) for x in body.all_nodes() if op_of(x) not in MEASURES)
        if any(value in self.spreads for each in inner for value in each.inputs):
            raise Leak(f"the tokens go into {describe(node)}, whose body is not followed")
        is_start = self._is_start(node)
        if not given and not is_start:
            return
        try:
            axes, spread = self._through(node, given)
        except Leak:
            if all(each.is_exact for each in given.values()):
                return
            raise
        if is_start and not spread.tokens and {0, 1} <= axes.get(0, {}).keys():
            spread = Spread(None if self.padding.batch == 1 else Spot(0), {Spot(1): Held.FINITE})
        if (is_start or any(map(self.is_packed, node.inputs))) and self._can_pack(node, axes, spread):
            self.packed[node] = axes
            spread = replace(spread, tokens=dict.fromkeys(spread.tokens, Held.FINITE))
        elif all(each.is_exact for each in given.values()) and not spread.is_exact:
            return
        if spread.tokens:
            self.spreads.update(dict.fromkeys(node.outputs, spread))

    def _is_start(self, node: ir.Node) -> bool:
        """Whether it is worth gathering the real tokens for."""
        is_heavy = multiplies_rows(self.analysis, node) or ours_of(node) is norm.OPERATOR
        dims = self.dims(operand(node, 0)) if is_heavy else ()
        return len(dims) > 2 and dims[:2] == (self.padding.batch, self.padding.tokens)

    def _through(self, node: ir.Node, given: Mapping[int, Spread]) -> tuple[Axes, Spread]:
        op = op_of(node)
        if any(self.analysis.dims(x) is None for x in (*operands(node), node.outputs[0])):
            raise Leak(f"the shapes around {describe(node)} cannot be inferred")
        if op in RESHAPES and given.keys() == {0}:
            return {}, self._reshaped(node, given[0])
        if attention.OPERATOR.describes(node):
            axes, given = self._attended(node, given)
        else:
            axes = passed_axes(self.analysis, node)
        batches, tokens, mixed = set[Spot | None](), dict[Spot, dict[int, Held]](), []
        for slot, each in given.items():
            passed = axes.get(slot, {})
            for spot, held in each.tokens.items():
                if spot.axis in passed:
                    tokens.setdefault(Spot(passed[spot.axis], spot.step), {})[slot] = held
                elif held is not Held.ZERO:
                    mixed.append((slot, spot))
            batches.add(each.batch and Spot(passed.get(each.batch.axis, -1), each.batch.step))
        spread = Spread(next(iter(batches), None), {})
        if tokens and (len(batches) > 1 or (spread.batch and spread.batch.axis < 0)):
            raise Leak(f"{describe(node)} mixes the rows of the batch, with their padding")
        found = {spot: self._held(node, spread, spot, [*tokens], helds) for spot, helds in tokens.items()}
        for slot, spot in mixed:
            if op == "Softmax" and given[slot].tokens[spot] is Held.LOW:
                found[spot] = Held.ZERO
            elif not self._is_harmless(node, slot, given[slot], spot):
                raise Leak(_reason(node, is_known=slot in axes))
        return axes, replace(spread, tokens={spot: x for spot, x in found.items() if x is not None})

    def _reshaped(self, node: ir.Node, spread: Spread) -> Spread:
        before, after = self.dims(node.inputs[0]), self.dims(node.outputs[0])

        def moved(spot: Spot) -> Spot:
            stride = sizes.product([spot.step, *before[spot.axis + 1 :]])
            for axis, size in enumerate(after):
                step = sizes.ratio(stride, sizes.product(after[axis + 1 :]))
                if step and sizes.ratio(size, sizes.multiply(step, self._extent(spread, spot))):
                    return Spot(axis, step)
            raise Leak(f"{describe(node)} regroups the tokens, so that their padding cannot be followed")

        return Spread(spread.batch and moved(spread.batch), {moved(x): y for x, y in spread.tokens.items()})

    def _attended(self, node: ir.Node, given: Mapping[int, Spread]) -> tuple[Axes, dict[int, Spread]]:
        """Takes the tokens off the keys, the values and the masks' last axes, where they are hidden."""
        padding, mask, settings = self.padding, mask_of(self.analysis, node), Settings.of(node)
        ranks = {slot: len(self.dims(x)) for slot, x in enumerate(node.inputs) if x and slot != In.SINKS}
        keyed = {x: 3 if x in (In.BIAS, In.KEEP) else y - 2 for x, y in ranks.items() if x != In.QUERY}
        if any(operand(node, slot) for slot in _OF_DECODERS):
            raise Leak(f"{describe(node)} has a cache")
        is_low = In.BIAS in given and given[In.BIAS].tokens.get(Spot(3)) is Held.LOW
        if In.BIAS in given:  # It is computed from the tokens, as the scores are.
            mask = replace(mask, bias=None)
        if not self._is_self_attention(node):
            is_hidden = is_low or (not settings.causal and padding.is_hidden_from_others(mask))
        elif is_hidden := is_low or padding.is_hidden(mask):
            self.masks[node] = mask
            self.ends_are_exact &= not settings.causal and padding.is_hidden_from_padding(mask)
        rest = dict(given)
        for slot in given.keys() & keyed.keys():
            spread, spot = given[slot], Spot(keyed[slot])
            if spread.tokens.get(spot, Held.ZERO) is not Held.ZERO:
                is_alike = spread.batch in (None, Spot(0)) and self.is_whole(_input(node, slot), spread)
                if not is_alike or not spread.tokens[spot] or not is_hidden:
                    raise Leak(f"{describe(node)} is not proved to hide the padding from the real tokens")
            rest[slot] = replace(spread, tokens={x: y for x, y in spread.tokens.items() if x != spot})
        return {slot: {0: 0, rank - 2: 1} for slot, rank in ranks.items()}, rest

    def _is_self_attention(self, node: ir.Node) -> bool:
        lead, dims = (self.padding.batch, self.padding.tokens), self.dims(node.inputs[In.KEY])
        return self.dims(node.outputs[0])[:2] == (dims[0], dims[-2]) == lead

    def _at(
        self, value: ir.Value, rank: int, batch: Spot | None, spots: list[Spot], *, real: bool
    ) -> Interval:
        """Of a value that is the original's everywhere."""
        step = 1 if batch is None else batch.step
        if value in self.spreads or not isinstance(step, int) or step > _MOST_HEADS:
            return bounds.ANY
        dims = (1,) * rank + self.dims(value)
        extents = [(x.axis, self.padding.tokens) for x in spots]
        extents += [(batch.axis, sizes.multiply(self.padding.batch, step))] if batch else []
        if any(dims[axis - rank] not in (1, extent) for axis, extent in extents):
            return bounds.ANY
        return self.padding.at(value, rank, batch and (batch.axis, step), [x.axis for x in spots], real=real)

    def _held(
        self, node: ir.Node, spread: Spread, spot: Spot, spots: list[Spot], helds: Mapping[int, Held]
    ) -> Held | None:
        """What the result holds at a spot's padding, given what some operands hold. None if it is exact."""
        op, least, rank = op_of(node), min(helds.values()), len(self.dims(node.outputs[0]))
        if op in (MOVES | COPIES) - {"Concat"}:
            return least
        others = [x for slot, x in enumerate(node.inputs) if x and slot not in helds]

        def padded(value: ir.Value) -> Interval:
            return self._at(value, rank, spread.batch, [spot], real=False)

        def real(value: ir.Value) -> Interval:
            return self._at(value, rank, spread.batch, spots, real=True)

        if (
            op == "Mul"
            and least
            and (Held.ZERO in helds.values() or any(padded(x) == (0, 0) for x in others))
        ):
            return Held.ZERO
        if op == "Add" and least and others:
            if hides(padded(others[0]), real(others[0])):
                return Held.LOW
            if least is Held.LOW and not hides(Interval(*[real(others[0]).low] * 2), Interval(0, 0)):
                return Held.LOW
        if op == "Where":
            condition, yes, no = operands(node)
            for truth, slot, chosen in ((1, 1, yes), (0, 2, no)):
                if slot not in helds and padded(condition) == (truth, truth):
                    if (fill := padded(chosen)) == (0, 0):
                        return Held.ZERO
                    is_low = real(condition) == (1 - truth,) * 2 and hides(fill, Interval(0, 0))
                    return Held.LOW if is_low else None
        is_safe = op not in _MAY_OVERFLOW or (op == "Div" and 1 not in helds)
        return min(
            least, Held.FINITE if is_safe and not attention.OPERATOR.describes(node) else Held.ANYTHING
        )

    def _is_harmless(self, node: ir.Node, slot: int, spread: Spread, spot: Spot) -> bool:
        """Whether a node that mixes the tokens of an operand gives what it gave."""
        op, held, value = op_of(node), spread.tokens[spot], _input(node, slot)
        if op == "ReduceMax":
            return held is Held.LOW
        if held and len(letters := letters_of(self.analysis, node)) == 3:
            other, its = _input(node, 1 - slot), letters[1 - slot]
            spots = [Spot(its.find(letters[slot][x.axis]), x.step) for x in (spread.batch, spot) if x]
            if any(each.axis < 0 for each in spots):
                return False
            batch = spread.batch and spots[0]
            if (known := self.spreads.get(other)) is not None:
                return known.batch == batch and known.tokens.get(spots[-1]) is Held.ZERO
            return self._at(other, len(its), batch, spots[-1:], real=False) == (0, 0)
        if self.dims(value)[spot.axis] != self.padding.tokens or (place := self._place(node)) is None:
            return False
        self.ends.add(place)
        return True

    def _place(self, node: ir.Node) -> int | None:
        """The first position or the last, if the node takes that one."""
        if op_of(node) == "Gather" and (place := self.analysis.scalar(node.inputs[1])) in (0, -1):
            return int(place)
        if (cut := self.analysis.cut(node)) is None:
            return None
        return cut[1] if cut[1] == -1 or (cut[1] == 0 and self.analysis.ints(node, 2) == [1]) else None

    def _can_pack(self, node: ir.Node, axes: Axes, spread: Spread) -> bool:
        op = op_of(node)
        if node.graph is not self.analysis.dag.model.graph:
            return False
        if [*spread.tokens.values()] not in ([Held.FINITE], [Held.ANYTHING]) or op == "Expand":
            return False
        if any(self.packed_dims(y, spread) is None for y in node.outputs if y.uses() or y is node.outputs[0]):
            return False
        if attention.OPERATOR.describes(node):
            return self._packs_attention and node in self.masks and not Settings.of(node).window
        for slot, value in enumerate(() if op in RESHAPES else node.inputs):
            own = {out: self.dims(value)[axis] for axis, out in axes.get(slot, {}).items()}
            if self.is_packed(value):
                if spread.spots[-1].axis not in own:
                    return False
            elif any(own.get(x.axis, 1) != 1 for x in spread.spots) and not (
                spread.spots[-1].axis in own and self.is_whole(node.outputs[0], spread)
            ):
                return False
        return True


def _input(node: ir.Node, slot: int) -> ir.Value:
    value = node.inputs[slot]
    assert value is not None
    return value


def _reason(node: ir.Node, *, is_known: bool) -> str:
    if "DynamicQuantize" in node.op_type or node.op_type == "QAttention":
        return f"{describe(node)} takes its scale from the padding too; give --target fuser and an --accuracy"
    if is_known or "Conv" in node.op_type:
        return f"{describe(node)} mixes the padding into its result, as no mask is proved to leave it out"
    return f"{describe(node)} is not known to keep the padding apart from the real tokens"
