"""A depthwise convolution along the tokens, with all around it that one pass over them can do.

Transpose -> Split -> Mul -> Concat(past, .) -> Conv -> Slice -> activation -> Mul -> Transpose

For one token, the Conv may be a Mul and a ReduceSum.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir

from matchers.graph.ops import op_of, operand, operands
from matchers.graph.refusals import Refusal
from matchers.graph.regions import Region, reads_only_shape
from matchers.layers.activation.curves import Curve
from matchers.layers.activation.match import Named, is_curved, match_activation
from matchers.layers.analysis import Analysis
from matchers.layers.convolution.axes import ROWS, STATES, Placed, Walker
from matchers.layers.convolution.window import Window, windows
from matchers.shapes import sizes
from matchers.shapes.sizes import Dim

# A GELU comes to its Erf or Tanh within so many nodes.
_FARTHEST_CURVE = 6
_FARTHEST_TAP = 1024


class Filter(NamedTuple):
    """What a convolution does beside its taps. The first three count channels of its input."""

    start: int = 0
    before: int | None = None
    """Where the factor of the input starts."""
    after: int | None = None
    """Where that of the result does."""
    curve: Curve | None = None
    dilation: int = 1
    ahead: int = 0
    """How far the last tap lies after its token."""
    state_in_rows: bool = False
    kept: int | None = None
    """How long the present is at most. Otherwise it is as long as the past."""
    first: int | None = None
    """The place of the first result's last tap, from the start of the past, if not that of its token."""


@dataclass(frozen=True)
class Convolution:
    x: Placed
    y: Placed
    weight: Placed
    """Its taps are the axis t."""
    bias: ir.Value | None
    filter: Filter
    past: ir.Value | None = None
    present: ir.Value | None = None
    nodes: tuple[ir.Node, ...] = ()
    """Beside those of x and y."""
    end: Dim = 0
    """How far the last tap of y's last result lies after the last token."""

    def region(self, analysis: Analysis) -> Region:
        outputs = [self.y.value, *filter(None, [self.present])]
        return Region.of(analysis.dag, {*self.nodes, *self.x.nodes, *self.y.nodes}, outputs)


def is_anchor(analysis: Analysis, node: ir.Node) -> bool:
    if op_of(node) != "Conv":
        return _summed(analysis, node) is not None
    dims, groups = analysis.dims(operands(node)[1]) or (), node.attributes.get_int("group", 1)
    return groups > 1 and dims[:2] == (groups, 1) and _token_axis(analysis, node) is not None


def _token_axis(analysis: Analysis, conv: ir.Node) -> int | None:
    """Among a Conv's spatial axes. An image may have one row, or one column."""
    x, weight = ((analysis.dims(value) or ())[2:] for value in operands(conv)[:2])
    if len(weight) != 2:
        return 0 if len(weight) == 1 else None
    result = (analysis.dims(conv.outputs[0]) or ())[2:]
    flat = [
        axis for axis in (0, 1) if x[axis : axis + 1] == result[axis : axis + 1] == (weight[axis],) == (1,)
    ]
    pads = conv.attributes.get_ints("pads", (0,) * 4)
    return 1 - flat[0] if flat and not any(pads[flat[0] :: 2]) else None


def _summed(analysis: Analysis, node: ir.Node) -> tuple[Placed, Placed] | None:
    """The window and the weight of a sum over the taps."""
    product = operands(node)[0].producer() if op_of(node) == "ReduceSum" else None
    if (
        product is None
        or op_of(product) != "Mul"
        or (axes := analysis.reduced_axes(node)) not in ([-1], [-2])
    ):
        return None
    window, weight = sorted(operands(product), key=analysis.dag.is_constant)
    dims, own, layout = analysis.dims(window) or (), analysis.dims(weight) or (), STATES[axes == [-2]]
    if not analysis.dag.is_constant(weight) or len(dims) != 3 or own not in (dims[1:], (1, *dims[1:])):
        return None
    if 1 in dims[1:] or product.graph is not node.graph:
        return None
    return Placed(window, layout, (product, node)), Placed(weight, layout[-len(own) :])


def _taps(walker: Walker, anchor: ir.Node) -> tuple[Iterator[Window], Convolution]:
    """The readings of what the taps slide over, and the anchor as if that were the tokens."""
    analysis, attributes, result = walker.analysis, anchor.attributes, anchor.outputs[0]
    if (summed := _summed(analysis, anchor)) is not None:
        window, weight = summed
        y = Placed(result, window.axes if attributes.get_int("keepdims", 1) else "bc")
        stateful = (each for each in windows(walker, window) if each.past is not None)
        return stateful, Convolution(window, y, weight, None, Filter())
    axis, rank = _token_axis(analysis, anchor) or 0, len(analysis.dims(operands(anchor)[1]) or ()) - 2
    spatial = "".join("t" if place == axis else "1" for place in range(rank))
    x = Placed(operands(anchor)[0], f"bc{spatial}", (anchor,))
    weight = Placed(operands(anchor)[1], f"c1{spatial}")
    analysis.known_dims(x.value, anchor)
    if attributes.get_ints("strides", [1, 1])[axis] != 1:
        raise Refusal("other-function", anchor, "it has a stride")
    if not isinstance(taps := walker.length(weight), int):
        raise Refusal("unknown-shape", anchor, "the number of its taps is not fixed")
    if op_of(x.value.producer()) == "DequantizeLinear":
        raise Refusal(
            "unsupported-type", anchor, "its input is quantized, so a runtime may run it in integers"
        )
    dilation = attributes.get_ints("dilations", [1, 1])[axis]
    reach = (taps - 1) * dilation
    if reach > _FARTHEST_TAP:
        raise Refusal("other-function", anchor, f"its taps reach over more than {_FARTHEST_TAP} tokens")
    halves = reach // 2, reach - reach // 2
    same = {"SAME_UPPER": halves, "SAME_LOWER": halves[::-1]}
    pads = attributes.get_ints("pads", (0, 0) * rank)[axis::rank]
    left, right = same.get(attributes.get_string("auto_pad", ""), pads)
    found = Convolution(x, Placed(result, x.axes), weight, operand(anchor, 2), Filter(dilation=dilation))
    return windows(walker, x, left, right), found


@dataclass(frozen=True)
class Matcher:
    walker: Walker
    named: Named
    reads_parts: bool
    """Whether to read some channels of a wider tensor even where that spares no Transpose."""

    def match(self, anchor: ir.Node) -> Convolution | None:
        """None for a sum that has no state, which is any other weighted sum."""
        readings, core = _taps(self.walker, anchor)
        for window in readings:
            past, present = window.past, window.present
            found = replace(
                core,
                x=window.new,
                filter=core.filter._replace(state_in_rows=bool(past and past.axes == ROWS), kept=window.kept),
                end=window.ahead,
                past=past.value if past else None,
                present=present.value if present else None,
                nodes=tuple(node for each in (window.new, past, present) if each for node in each.nodes),
            )
            if (grown := self.grown(found)) is not None:
                return grown
        if op_of(anchor) == "Conv":
            raise Refusal("other-function", anchor, "it does not give one result for each new token")
        return None

    def grown(self, found: Convolution) -> Convolution | None:
        """With the nodes before and after. None if the result is never cut to the length of the input."""
        walker, best = self.walker, None
        reached: Convolution | None = self._with_input(found)
        while reached is not None:
            if (done := self._aligned(reached, found.end)) is not None:
                does_more = best is None or best.bias is not done.bias or best.filter != done.filter
                best = done if does_more or walker.is_laid(done.y, ROWS) else best
            reached = self._onward(reached)
        return best

    def _aligned(self, found: Convolution, zeros: Dim) -> Convolution | None:
        """With the place of its results, if it has one for each token. So many zeros follow the tokens."""
        walker, own, end = self.walker, found.filter, found.end
        reach = (walker.length(found.weight) - 1) * own.dilation
        if walker.length(found.y) != walker.length(found.x):
            return None
        if isinstance(end, int):
            return replace(found, filter=own._replace(ahead=end)) if 0 <= end <= reach else None
        # An exporter may leave the length of the past open, and yet cut the results by its number.
        if found.past is None:
            return None
        first = sizes.add(end, walker.length(Placed(found.past, STATES[own.state_in_rows])))
        is_fixed = isinstance(first, int) and first >= 0 and zeros == reach
        return replace(found, filter=own._replace(first=first)) if is_fixed else None

    def _with_input(self, found: Convolution) -> Convolution:
        walker, own = self.walker, found.filter
        if own.before is not None or own.after is not None:
            return found
        product = walker.back(found.x)
        node, whole = (
            walker.producer(product.value),
            walker.length(found.x, "c") == walker.length(found.y, "c"),
        )
        factors = (
            [product.then(node, value) for value in operands(node)] if node and op_of(node) == "Mul" else []
        )
        dims = walker.analysis.dims
        if whole and factors and all(dims(x.value) == dims(product.value) for x in factors):
            gates = {(each.value, each.axes): each for each in walker.origins(factors[0])}
            shared = [each for each in walker.origins(factors[1]) if (each.value, each.axes) in gates]
            if shared:
                gate = gates[(x := self._chosen(shared)).value, x.axes]
                own = own._replace(start=x.start, before=gate.start)
                return replace(found, x=x, filter=own, nodes=(*found.nodes, *gate.nodes))
        x = self._chosen(list(walker.origins(found.x)))
        return replace(found, x=x, filter=own._replace(start=own.start + x.start))

    def _chosen(self, origins: list[Placed]) -> Placed:
        rows = [each for each in origins if self.walker.is_laid(each, ROWS)]
        return rows[-self.reads_parts] if rows else origins[0]

    def _onward(self, found: Convolution) -> Convolution | None:
        """One step after the result, if nothing else needs that."""
        walker, y, own = self.walker, found.y, found.filter
        readers = [node for node in y.value.consumers() if node in walker.analysis.dag.graph]
        readers = [node for node in readers if not reads_only_shape(node)]
        if y.value.is_graph_output() or not readers or any(x.graph is not walker.graph for x in readers):
            return None
        if own.curve is None and own.after is None and (activated := self._activated(found, readers)):
            return activated
        if len(readers) > 1 or not (node := readers[0]).outputs:
            return None
        if (moved := walker.moved(y, node)) is not None:
            return replace(found, y=moved)
        later, dims = replace(found, y=y.then(node, node.outputs[0])), walker.analysis.dims
        if (dropped := walker.cut_off(node, y.axes)) is not None:
            return replace(later, end=sizes.subtract(found.end, dropped))
        if op_of(node) == "Gather" and (last := self._picked(found, node)) is not None:
            return last
        others = [value for value in operands(node) if value is not y.value]
        if len(others) != 1 or own.after is not None or dims(node.outputs[0]) != dims(y.value):
            return None
        other = Placed(others[0], y.axes[len(y.axes) - len(dims(others[0]) or ()) :])
        if op_of(node) == "Add" and found.bias is None and own.curve is None:
            is_bias = walker.long_axes(other) == {"c": walker.length(y, "c")}
            return replace(later, bias=other.value) if is_bias else None
        if op_of(node) == "Mul" and dims(other.value) == dims(y.value):
            for gate in walker.origins(other):
                if gate.value is found.x.value and walker.long_axes(gate) == walker.long_axes(found.x):
                    nodes = (*found.nodes, *gate.nodes)
                    return replace(later, filter=own._replace(after=gate.start), nodes=nodes)
        return None

    def _picked(self, found: Convolution, node: ir.Node) -> Convolution | None:
        """After a Gather of the last token."""
        y, analysis = found.y, self.walker.analysis
        if y.axes[node.attributes.get_int("axis", 0)] != "t" or analysis.dims(operands(node)[1]) != ():
            return None
        if analysis.scalar(node.inputs[1]) not in (-1, self.walker.length(y) - 1):
            return None
        return replace(found, y=replace(y.then(node, node.outputs[0]), axes=y.axes.replace("t", "")))

    def _activated(self, found: Convolution, readers: list[ir.Node]) -> Convolution | None:
        analysis, y, fringe = self.walker.analysis, found.y, readers
        for _ in range(_FARTHEST_CURVE):
            for anchor in (node for node in fringe if is_curved(self.named, node)):
                with suppress(Refusal):
                    match = match_activation(analysis, anchor, self.named)
                    if match is None or match.x is not y.value or match.halves:
                        return None
                    nodes, result = list(match.region.nodes), match.region.outputs[0]
                    if match.up is not None:  # The next step takes the factor, if it can.
                        if match.up not in nodes[-1].inputs or op_of(nodes[-1]) != "Mul":
                            return None
                        result = next(x for x in operands(nodes.pop()) if x is not match.up)
                    if set(readers).issubset(nodes):
                        y = replace(y, value=result, nodes=(*y.nodes, *nodes))
                        return replace(found, y=y, filter=found.filter._replace(curve=match.curve))
                return None
            fringe = list(
                {x: None for node in fringe for out in node.outputs for x in self.walker.readers(out)}
            )
        return None
