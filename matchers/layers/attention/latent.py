"""An attention whose keys and values are made anew, at every step, from a cache of short vectors.

    latents -> constant product -> for each head: the start of its key, and its value
    shared keys -> repeated     -> for each head: the end of its key

Only sizes are read here. Whether the nodes between put each number in that place is the caller's to check.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from matchers.graph.ops import COPIES, GATHERS, MOVES, SAME_ORDER, SCATTERS, op_of, operands
from matchers.graph.refusals import Refusal
from matchers.graph.regions import MOST_NODES, Region, reads_only_shape
from matchers.layers.analysis import Analysis, Dims, behind, escaped
from matchers.shapes import sizes

IsProduct = Callable[[ir.Node], bool]
"""Whether a node multiplies its first input by a constant matrix."""

_PLACES = MOVES | COPIES | GATHERS | SCATTERS | {"ConstantOfShape", "Pad"}
_NEAR = 8
"""The most nodes between a cache and its product."""


@dataclass(frozen=True)
class Latent:
    region: Region
    """From the product's result and the shared keys to the attention's keys and values."""
    product: ir.Node
    latents: ir.Value
    shared: ir.Value
    """Like `latents` and the product's result, it is [batch, keys, size], with axes of 1 anywhere between."""
    key_size: int
    """The features of a head's key that the product makes."""
    value_size: int
    between: Sequence[ir.Node]
    """All the nodes from the latents and the shared keys to the attention."""
    joins: Sequence[ir.Node]
    """The Concats that add the new shared keys and latents to their pasts, if an attention can do both."""


def match_latent(
    analysis: Analysis, node: ir.Node, key: ir.Value, value: ir.Value, heads: int, is_product: IsProduct
) -> Latent | None:
    """None if these keys and values of `node` come from no such cache. Raises a Refusal to leave it."""
    if (dims := analysis.dims(value)) is None:
        return None
    trace = _Trace(analysis, node, (dims[0], dims[-2]))
    made, *others = trace.sources(value) or [value]
    product = made.producer()
    if others or product is None or not is_product(product) or not _is_cached(analysis, operands(product)[0]):
        return None
    whole, of_keys, of_values = (trace.width(x) or 0 for x in (made, key, value))
    key_size, value_size = (whole - of_values) // heads, of_values // heads
    shared_size = of_keys // heads - key_size
    shared = [x for x in trace.sources(key, made, shared_size) if x is not made]
    if whole % heads or min(key_size, shared_size) < 1 or list(map(trace.width, shared)) != [shared_size]:
        message = "its keys are not a part of its values' product followed by features that all heads share"
        raise Refusal("other-function", product, message)
    latents, between = operands(product)[0], [product]
    while (earlier := behind(latents, SAME_ORDER, 1)) is not latents and trace.is_plain(earlier):
        latents, between = earlier, [*between, *filter(None, [latents.producer()])]
    if not all(map(trace.is_plain, (latents, made, *shared))):
        raise Refusal("other-axis", product, "its cache is not laid out by sequence, token and feature")
    if len({*map(analysis.dtype, (latents, made, *shared, key, node.outputs[0]))}) > 1:
        raise Refusal("unsupported-type", product, "its cache has another type than it computes in")
    region = Region.of(analysis.dag, trace.nodes, [key, value])
    filled = {made, *shared}
    for each in region.nodes:
        filled.update(each.outputs if not filled.isdisjoint(each.inputs) else ())
    blank = [each for each in region.nodes if each.outputs[0] not in filled]  # Layers may share their zeros.
    if (read := Region([product, *region.nodes, node], node.outputs).escape(blank)) is not None:
        raise escaped(read)
    joins = [x for present in (*shared, latents) if (x := present.producer()) is not None]
    between += region.nodes
    joins = joins if _can_join(analysis, node, joins, between) else []
    return Latent(region, product, latents, shared[0], key_size, value_size, between, joins)


class _Trace:
    """Goes back through the nodes that only place numbers, while each tensor has a row for each key."""

    def __init__(self, analysis: Analysis, reader: ir.Node, rows: Dims) -> None:
        self._analysis, self._graph, self._rows = analysis, reader.graph, rows
        self.nodes = set[ir.Node]()

    def width(self, value: ir.Value) -> int | None:
        dims = self._analysis.dims(value)
        width = None if dims is None else sizes.ratio(sizes.product(dims), sizes.product(self._rows))
        return width if isinstance(width, int) else None

    def is_plain(self, value: ir.Value) -> bool:
        dims = self._analysis.dims(value) or ()
        batch, keys = self._rows
        return dims[:-1] in ((batch, keys), (batch, 1, keys), (batch, keys, 1))

    def sources(self, value: ir.Value, made: ir.Value | None = None, least: int = 0) -> list[ir.Value]:
        """A tensor that is `least` wide is not followed into a wider one, unless that is `made`'s."""
        found, pending, seen = [], [value], {value}
        while pending:
            inputs = self._inputs(last := pending.pop())
            is_cut = self.width(last) == least and any(self.width(x) != least for x in inputs or ())
            if inputs is None or (is_cut and made not in self._analysis.ancestors(last, _places, _NEAR)):
                found.append(last)
            elif (node := last.producer()) is not None:
                self.nodes.add(node)
                pending += [x for x in dict.fromkeys(inputs) if x not in seen]
                seen.update(inputs)
        return found

    def _inputs(self, value: ir.Value) -> list[ir.Value] | None:
        analysis, node = self._analysis, value.producer()
        if node is None or node.graph is not self._graph or not _places(node) or len(self.nodes) > MOST_NODES:
            return None
        inputs = list(filter(analysis.is_activation, operands(node)))
        # Indices that a run computes could do anything.
        known = all(
            analysis.dag.is_constant(x) or analysis.ordinary.fact(x).items is not None
            for x in operands(node)
            if x not in inputs
        )
        return inputs if known and all(map(self.width, inputs)) else None


def _places(node: ir.Node) -> bool:
    return op_of(node) in _PLACES


def _is_cached(analysis: Analysis, value: ir.Value) -> bool:
    """Whether each of its rows comes from a row of a past that new ones are added to."""

    def is_by_rows(node: ir.Node) -> bool:
        return sum(map(analysis.is_activation, set(operands(node)))) == 1

    def is_past(given: ir.Value) -> bool:
        """An input that is computed with as it comes holds new tokens."""
        return given.is_graph_input() and all(_places(x) or reads_only_shape(x) for x in given.consumers())

    writers = (x.producer() for x in analysis.ancestors(value, is_by_rows, _NEAR))
    return any(
        is_past(behind(operands(node)[0], MOVES - {"Concat"} | COPIES, _NEAR)) and not is_by_rows(node)
        for node in writers
        if node is not None and op_of(node) in SCATTERS | {"Concat"}
    )


def _can_join(
    analysis: Analysis, node: ir.Node, joins: Sequence[ir.Node], between: Sequence[ir.Node]
) -> bool:
    if [(op_of(x), len(x.inputs), x.graph) for x in joins] != [("Concat", 2, node.graph)] * 2:
        return False
    axes = {x.attributes["axis"].as_int() % 4 for x in joins}
    keys, latents = (analysis.dims(operands(x)[1]) or () for x in joins)
    whole = Region.of(
        analysis.dag, [*joins, *between, node], [node.outputs[0], *(x.outputs[0] for x in joins)]
    )
    is_alike = len(keys) == 4 and keys[:3] == latents[:3] and axes in ({1}, {2})
    return is_alike and keys[3 - min(axes)] == 1 and not whole.makes_cycle(analysis.dag)
