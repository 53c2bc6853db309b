"""From a softmax back to the first product: the scale, the cap, the masks and the sinks, in any order."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import isfinite, isnan

import onnx_ir as ir

from matchers.graph.ops import op_of, operands
from matchers.graph.refusals import Refusal
from matchers.layers.analysis import Analysis
from matchers.layers.attention.core import (
    Bias,
    Factor,
    Floor,
    Select,
    SideInput,
    Step,
    Tanh,
    is_switch,
    side_input,
)
from matchers.layers.attention.products import PRODUCTS, Product
from matchers.layers.attention.softmax import FARTHEST, Statistic, statistic_of
from matchers.layers.named_axes import Axis, View, Walk, flat, new_axis, step_back

ABSORBING = -1e30
"""A score that is added to a number this low is lost in its rounding."""


@dataclass(frozen=True)
class ScorePath(Walk):
    """From the softmax back to some value."""

    keys: Axis = ()
    steps: tuple[Step, ...] = ()
    """In running order."""
    sinks: SideInput | None = None
    sinks_first: bool = False
    shifted: bool = False
    """The largest score of each row has been subtracted."""

    def back(self, node: ir.Node, value: ir.Value, *steps: Step) -> "ScorePath":
        return self.then(node, value, steps=(*steps, *self.steps))


def path_to_product(analysis: Analysis, start: ScorePath, anchor: ir.Node) -> tuple[ScorePath, Product]:
    """At an Add either operand may be the scores, so both are tried."""
    pending, refusal, reach = [start], None, -1
    for _ in range(4 * FARTHEST):
        if not pending:
            break
        path = pending.pop()
        node = path.tensor.value.producer()
        try:
            if node is None or node.graph is not anchor.graph or len(path.nodes) > FARTHEST:
                continue
            if op_of(node) in PRODUCTS and not all(map(analysis.dag.is_stored, operands(node))):
                return path, Product.of(analysis, node)
            pending += reversed(list(_paths_back(analysis, path, node)))
        except Refusal as found:
            # The path that leads on to a product is the one that the reader wants to hear of.
            sources = analysis.ancestors(path.tensor.value, lambda x: op_of(x) not in PRODUCTS, FARTHEST // 2)
            rank = len(path.nodes) + FARTHEST * any(op_of(x.producer()) in PRODUCTS for x in sources)
            if rank > reach:
                refusal, reach = found, rank
    raise refusal or Refusal("other-operator", anchor, "its scores are computed in another graph")


def factor_of(analysis: Analysis, node: ir.Node) -> tuple[ir.Value, float] | None:
    """The operand and the factor of a node that multiplies by a constant."""
    op, inputs = op_of(node), operands(node)
    if op == "Neg":
        return inputs[0], -1.0
    for data, other in (inputs, inputs[::-1])[: 1 + (op == "Mul")] if op in ("Mul", "Div") else ():
        number = analysis.scalar(other)
        if number and isfinite(number) and analysis.dims(data) == analysis.dims(node.outputs[0]):
            return data, number if op == "Mul" else 1 / number
    return None


def _paths_back(analysis: Analysis, path: ScorePath, node: ir.Node) -> Iterator[ScorePath]:
    op, inputs, view = op_of(node), operands(node), path.tensor.view

    def same(value: ir.Value) -> bool:
        return analysis.dims(value) == analysis.dims(path.tensor.value)

    def side(value: ir.Value) -> SideInput:
        return side_input(analysis, value, view, node, path.keys)

    if (moved := step_back(analysis, path.tensor)) and set(moved.atoms) == set(path.tensor.atoms):
        yield path.then(node, *moved)
    elif scaled := factor_of(analysis, node):
        yield path.back(node, *scaled)
    elif op == "Tanh":
        yield path.back(node, inputs[0], Tanh())
    elif op == "Sub" and (peak := _subtracted_peak(analysis, path, *inputs)):
        yield replace(path, nodes=(*path.nodes, *peak.nodes), shifted=True).back(node, inputs[0])
    elif op in ("Add", "Sub", "Sum"):
        if not any(same(value) and analysis.is_activation(value) for value in inputs):
            raise Refusal("unknown-shape", node, f"the {op} may broadcast the scores to another shape")
        sign = -1.0 if op == "Sub" else 1.0
        for index, value in enumerate(inputs):
            if same(value) and analysis.is_activation(value):
                added = [Bias(side(x), 1.0 if index else sign) for x in inputs[:index] + inputs[index + 1 :]]
                yield path.back(node, value, *([sign] if index else []), *added)
    elif op == "Mul" and (switch := next((x for x in inputs if is_switch(analysis, x)), None)):
        if same(scores := inputs[switch is inputs[0]]):
            yield path.back(node, scores, Select(side(switch), True, 0.0))
    elif op in ("Mul", "Div"):
        data, other = inputs if op == "Div" or same(inputs[0]) else inputs[::-1]
        if not same(data) or not set(side(other).tensor.atoms).isdisjoint(flat(path.keys)):
            raise Refusal("other-operator", node, f"the {op} of its scores has another factor for each key")
        yield path.back(node, data, Factor(side(other), op))
    elif op == "Where":
        if (found := selection(analysis, node, view, path.keys)) is None:
            message = "the Where broadcasts the scores, or chooses between them and no constant"
            raise Refusal("other-operator", node, message)
        yield path.back(node, *found)
    elif (bound := analysis.lower_bound(node)) and bound[1] < ABSORBING and same(bound[0]):
        yield path.back(node, bound[0], Floor(bound[1]))  # It keeps masked scores from overflowing.
    elif op == "Concat" and len(inputs) == 2 and not path.steps and path.sinks is None:
        yield _before_sinks(analysis, path, node)
    else:
        raise Refusal(
            "other-operator", node, f"a fused attention has no place for this {node.op_type} of its scores"
        )


def selection(analysis: Analysis, node: ir.Node, view: View, keys: Axis) -> tuple[ir.Value, Select] | None:
    """The operand of a Where that puts one number in some of its places."""
    inputs = operands(node)
    for index in (1, 2) if op_of(node) == "Where" else ():
        fill, spreading = _fill(analysis, inputs[3 - index])
        is_whole = analysis.dims(inputs[index]) == analysis.dims(node.outputs[0])
        if fill is not None and not isnan(fill) and is_whole:
            side = side_input(analysis, inputs[0], view, node, keys)
            return inputs[index], Select(replace(side, nodes=(*side.nodes, *spreading)), index == 1, fill)
    return None


def _subtracted_peak(analysis: Analysis, path: ScorePath, *inputs: ir.Value) -> Statistic | None:
    """The row's largest score, if it is subtracted just before the softmax, which changes nothing."""
    peak = statistic_of(analysis, inputs[0], inputs[1], "ReduceMax")
    plain = all(isinstance(step, float) and step > 0 for step in path.steps)
    along_keys = peak and peak.axis is not None and flat(path.tensor.view[peak.axis]) == flat(path.keys)
    return peak if plain and along_keys else None


def _fill(analysis: Analysis, value: ir.Value) -> tuple[float | None, tuple[ir.Node, ...]]:
    """The one number in a tensor, and the nodes that spread it to the shape of the scores."""
    node = value.producer()
    if node is not None and op_of(node) == "ConstantOfShape":
        tensor = node.attributes.get_tensor("value")
        return 0.0 if tensor is None else float(tensor.numpy().flat[0]), (node,)
    if node is not None and op_of(node) == "Expand":
        fill, nodes = _fill(analysis, operands(node)[0])
        return fill, (*nodes, node)
    return analysis.scalar(value), ()


def _before_sinks(analysis: Analysis, path: ScorePath, node: ir.Node) -> ScorePath:
    """One more logit for each head, joined to the scores along the keys."""
    view, axis = list(path.tensor.view), node.attributes["axis"].as_int()
    lengths = [analysis.known_dims(value, node)[axis] for value in operands(node)]
    if flat(view[axis]) != flat(path.keys) or 1 not in lengths:
        raise Refusal(
            "other-operator", node, "the Concat joins the scores to more than one logit for each head"
        )
    first = lengths[1] != 1
    view[axis] = ()
    sinks = side_input(analysis, operands(node)[1 - first], view, node)
    view[axis] = keys = new_axis(lengths[first])
    return path.then(node, operands(node)[first], view, keys=keys, sinks=sinks, sinks_first=first)
