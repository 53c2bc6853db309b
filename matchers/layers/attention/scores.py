"""From a softmax back to the first product: the scale, the cap, the masks and the sinks, in any order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import isfinite, isnan

import onnx_ir as ir

from matchers.layers import axes
from matchers.layers.attention.core import Bias, Floor, Masking, Select
from matchers.layers.attention.products import PRODUCTS, Product
from matchers.layers.attention.sides import Side, side_of
from matchers.layers.attention.softmax import FARTHEST, reduced_axis, reduction_of
from matchers.layers.axes import Axis, Placed, View
from matchers.layers.misses import Miss
from matchers.layers.scene import Scene, op_of, operand, operands

ABSORBING = -1e30
"""A score that is added to a number this low is lost in its rounding."""


class Tanh:
    pass


Step = Masking | Tanh | float
"""A number is a factor."""


@dataclass(frozen=True)
class Way:
    """From the softmax back to some value."""

    placed: Placed
    keys: Axis
    nodes: tuple[ir.Node, ...] = ()
    steps: tuple[Step, ...] = ()
    """In running order."""
    sinks: Side | None = None
    sinks_first: bool = False

    def back(self, node: ir.Node, placed: Placed, *steps: Step) -> "Way":
        return replace(self, placed=placed, nodes=(*self.nodes, node), steps=(*steps, *self.steps))


def way_to_product(scene: Scene, start: Way, anchor: ir.Node) -> tuple[Way, Product]:
    """At an Add either operand may be the scores, so both are tried."""
    pending, miss, reach = [start], None, -1
    for _ in range(4 * FARTHEST):
        if not pending:
            break
        way = pending.pop()
        node = way.placed.value.producer()
        try:
            if node is None or node.graph is not anchor.graph or len(way.nodes) > FARTHEST:
                continue
            if op_of(node) in PRODUCTS and not all(map(scene.dag.is_stored, operands(node))):
                return way, Product.of(scene, node)
            pending += reversed(list(_ways_back(scene, way, node)))
        except Miss as found:
            # The way that leads on to a product is the one that the reader wants to hear of.
            rank = len(way.nodes) + FARTHEST * _leads_to_product(scene, way.placed.value)
            if rank > reach:
                miss, reach = found, rank
    raise miss or Miss("other-operator", anchor, "its scores are computed in another graph")


def _leads_to_product(scene: Scene, value: ir.Value) -> bool:
    sources = scene.ancestors(value, lambda node: op_of(node) not in PRODUCTS, FARTHEST // 2)
    return any(op_of(source.producer()) in PRODUCTS for source in sources)


def factor_of(scene: Scene, node: ir.Node) -> tuple[ir.Value, float] | None:
    """The operand and the factor of a node that multiplies by a constant."""
    op, inputs = op_of(node), operands(node)
    if op == "Neg":
        return inputs[0], -1.0
    for data, other in (inputs, inputs[::-1])[: 1 + (op == "Mul")] if op in ("Mul", "Div") else ():
        number = scene.scalar(other)
        if number and isfinite(number) and scene.dims(data) == scene.dims(node.outputs[0]):
            return data, number if op == "Mul" else 1 / number
    return None


def _ways_back(scene: Scene, way: Way, node: ir.Node) -> Iterator[Way]:
    op, inputs, view = op_of(node), operands(node), way.placed.view

    def same(value: ir.Value) -> Placed | None:
        return Placed(value, view) if scene.dims(value) == scene.dims(way.placed.value) else None

    def side(value: ir.Value) -> Side:
        return side_of(scene, value, view, node, way.keys)

    if (moved := axes.step_back(scene, way.placed)) and set(moved.atoms) == set(way.placed.atoms):
        yield way.back(node, moved)
    elif scaled := factor_of(scene, node):
        yield way.back(node, Placed(scaled[0], view), scaled[1])
    elif op == "Tanh":
        yield way.back(node, Placed(inputs[0], view), Tanh())
    elif op == "Sub" and (peak := reduction_of(inputs, "ReduceMax")) and _is_shift(scene, way, peak):
        yield replace(way, nodes=(*way.nodes, peak)).back(node, Placed(inputs[0], view))
    elif op in ("Add", "Sub", "Sum") and len(inputs) == 2:
        sign = -1.0 if op == "Sub" else 1.0
        for index in (0, 1):
            if (scores := same(inputs[index])) and scene.is_activation(scores.value):
                added = Bias(side(inputs[1 - index]), sign if index == 0 else 1.0)
                yield way.back(node, scores, *([sign] if index else []), added)
    elif op == "Where":
        if (found := selection(scene, node, view, way.keys)) is None:
            message = "the Where chooses between the scores and something that is no constant"
            raise Miss("other-operator", node, message)
        yield way.back(node, Placed(found[0], view), found[1])
    elif (
        op in ("Max", "Clip")
        and len(inputs) == 2
        and (least := scene.scalar(operand(node, 1)) or 0) < ABSORBING
    ):
        yield way.back(node, Placed(inputs[0], view), Floor(least))
    elif op == "Concat" and len(inputs) == 2 and not way.steps and way.sinks is None:
        yield _before_sinks(scene, way, node)
    else:
        raise Miss(
            "other-operator", node, f"a fused attention has no place for this {node.op_type} of its scores"
        )


def selection(scene: Scene, node: ir.Node, view: View, keys: Axis) -> tuple[ir.Value, Select] | None:
    """The operand of a Where that puts one number in some of its places."""
    inputs = operands(node)
    for index in (1, 2) if op_of(node) == "Where" else ():
        fill = _fill(scene, inputs[3 - index])
        if fill is not None and not isnan(fill) and scene.dims(inputs[index]) == scene.dims(node.outputs[0]):
            return inputs[index], Select(side_of(scene, inputs[0], view, node, keys), index == 1, fill)
    return None


def _is_shift(scene: Scene, way: Way, peak: ir.Node) -> bool:
    """Whether the row's largest score is subtracted just before the softmax, which changes nothing."""
    axis = reduced_axis(scene, peak)
    plain = all(isinstance(step, float) and step > 0 for step in way.steps)
    return plain and axis is not None and axes.flat(way.placed.view[axis]) == axes.flat(way.keys)


def _fill(scene: Scene, value: ir.Value) -> float | None:
    """The one number in a tensor, which may have been expanded to the shape of the scores."""
    node = value.producer()
    if node is not None and op_of(node) == "ConstantOfShape":
        tensor = node.attributes.get_tensor("value")
        return 0.0 if tensor is None else float(tensor.numpy().flat[0])
    if node is not None and op_of(node) == "Expand":
        return _fill(scene, operands(node)[0])
    return scene.scalar(value)


def _before_sinks(scene: Scene, way: Way, node: ir.Node) -> Way:
    """One more logit for each head, joined to the scores along the keys."""
    view, axis = list(way.placed.view), node.attributes["axis"].as_int()
    lengths = [scene.known_dims(value, node)[axis] for value in operands(node)]
    if axes.flat(view[axis]) != axes.flat(way.keys) or 1 not in lengths:
        raise Miss("other-operator", node, "the Concat joins the scores to more than one logit for each head")
    first = lengths[1] != 1
    view[axis] = ()
    sinks = side_of(scene, operands(node)[1 - first], view, node)
    view[axis] = keys = axes.new_axis(lengths[first])
    found = way.back(node, Placed(operands(node)[first], view))
    return replace(found, keys=keys, sinks=sinks, sinks_first=first)


def folded(steps: Sequence[Step], at: ir.Node) -> tuple[float, float, list[Masking]]:
    """The scale, the cap and the maskings, with each factor moved to where a fused node takes it."""
    scale, cap = 1.0, None
    maskings: list[Masking] = []
    for step in steps:
        if isinstance(step, float):
            scale, cap = (scale * step, None) if cap is None else (scale, cap * step)
            maskings = [_scaled(masking, step, at) for masking in maskings]
        elif not isinstance(step, Tanh):
            maskings.append(step)
        elif maskings or cap is not None:
            raise Miss("other-operator", at, "its scores are capped after they are masked")
        else:
            cap = 1.0
    return (scale, 0.0, maskings) if cap is None else (scale * cap, abs(cap), maskings)


def _scaled(masking: Masking, factor: float, at: ir.Node) -> Masking:
    if isinstance(masking, Bias):
        return replace(masking, factor=masking.factor * factor)
    if isinstance(masking, Select):
        return replace(masking, fill=masking.fill * factor)
    if factor != 1:
        raise Miss("other-operator", at, "its scores are scaled after they are clipped")
    return masking
