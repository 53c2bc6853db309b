"""Reads the core of an attention that is spelled out in standard operators."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf

import onnx_ir as ir

from matchers.graph.regions import Region
from matchers.layers import axes
from matchers.layers.attention.core import VANISHING, Bias, Core, Factor, Masking, Select, Underflow
from matchers.layers.attention.probabilities import way_to_values
from matchers.layers.attention.products import Product
from matchers.layers.attention.scores import Way, way_to_product
from matchers.layers.attention.sides import is_more_scores
from matchers.layers.attention.softmax import Softmax
from matchers.layers.attention.steps import folded
from matchers.layers.axes import Placed, View
from matchers.layers.misses import Miss
from matchers.layers.scene import Scene, escaped, operands


def spelled_core(scene: Scene, softmax: Softmax) -> Core:
    anchor = softmax.nodes[0]
    view = [axes.new_axis(size) for size in scene.known_dims(softmax.logits, anchor)]
    if softmax.axis is None:
        raise Miss("other-axis", anchor, "the softmax runs over several axes")
    way, first = way_to_product(scene, Way(Placed(softmax.logits, view), view[softmax.axis]), anchor)
    scale, factors, softcap, maskings = folded((first.factor, *way.steps), anchor)
    query, key, features = first.from_output(way.placed.view)
    keys = set(axes.flat(way.keys))
    if not keys.isdisjoint(query.atoms) or (not keys and query.view[-2] == () != key.view[-1]):
        query, key = key, query
    if not keys.isdisjoint(query.atoms) or not keys <= set(key.atoms):
        raise Miss("other-axis", anchor, "the softmax does not run over the keys")
    overflows = softmax.bare and not way.shifted
    if overflows and maskings:
        maskings.append(Underflow())
    if softmax.logarithmic and not all(isinstance(x, Select) and x.fill == -inf for x in maskings):
        raise Miss("other-function", anchor, "under a finite mask, a row that sees no key does not sum to 1")

    mixing, node = way_to_values(scene, softmax, Placed(softmax.probabilities, view), way)
    nodes, second = [*softmax.nodes, *way.nodes, first.node, *mixing.nodes, node], Product.of(scene, node)
    value, result, summed = second.from_operand(operands(node).index(mixing.placed.value), mixing.placed.view)
    if set(axes.flat(summed)) != set(axes.flat(way.keys)):
        raise Miss(
            "other-axis", anchor, "the softmax runs over another axis than the second product sums over"
        )
    if softmax.divided is not None:
        result = _divided(scene, softmax, view, result)
    if mixing.zeroed is not None:
        maskings = _with_zeros(scene, maskings, mixing.zeroed, node)
    if (read := Region.of(scene.dag, nodes, [result.value]).escape()) is not None:
        raise escaped(read)
    sides = [step.side.placed for step in (*maskings, *factors) if isinstance(step, Bias | Select | Factor)]
    for placed in (value, *sides):
        if placed.value.producer() in nodes:
            raise escaped(placed.value)
    core = Core(nodes, query, key, value, result, way.keys, features, scale, softcap, maskings, way.sinks)
    guard = mixing.guard or mixing.zeroed is not None
    return replace(
        core, guard=guard, gain=mixing.factor * second.factor, overflows=overflows, factors=factors
    )


def _divided(scene: Scene, softmax: Softmax, view: View, mixed: Placed) -> Placed:
    """The result where the sum of the exponentials divides the second product, each row by its own."""
    assert softmax.divided is not None and softmax.axis is not None
    if softmax.divided.inputs[0] is not mixed.value:
        raise escaped(softmax.probabilities)
    sums, result = list(view), softmax.divided.outputs[0]
    sums[softmax.axis] = ()
    met = axes.broadcast(mixed.view, scene.dims(operands(softmax.divided)[1]))
    if met is None or axes.flat(*met) != axes.flat(*sums) or scene.dims(result) != scene.dims(mixed.value):
        raise Miss("other-axis", softmax.divided, "the sums divide other rows than they were taken of")
    return Placed(result, mixed.view)


def _with_zeros(scene: Scene, maskings: Sequence[Masking], zeroed: Select, at: ir.Node) -> list[Masking]:
    """A mask that hides the scores may zero the probabilities as well.

    That changes only the rows that see no key, so it is an infinite fill and a guard.
    """
    last = maskings[-1] if maskings else None
    # Another mask could bring the scores that this one shows down to its fill.
    biases = [x for x in maskings if isinstance(x, Bias) and is_more_scores(scene, x.side.placed.value)]
    if (
        not isinstance(last, Select)
        or last.fill > VANISHING
        or (last.keeps, last.side.placed.value) != (zeroed.keeps, zeroed.side.placed.value)
        or not axes.same_view(last.side.placed.view, zeroed.side.placed.view)
        or len(biases) < len(maskings) - 1
    ):
        raise Miss("other-operator", at, "some probabilities are set to 0 whose scores were not hidden")
    side = replace(last.side, nodes=(*last.side.nodes, *zeroed.side.nodes))
    return [*(replace(bias, hides=False) for bias in biases), Select(side, last.keeps, -inf)]
