"""Reads the core of an attention that is spelled out in standard operators."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf

import onnx_ir as ir

from matchers.graph.refusals import Refusal
from matchers.graph.regions import Region
from matchers.layers import named_axes as axes
from matchers.layers.analysis import Analysis, escaped, operands
from matchers.layers.attention.core import VANISHING, Bias, Core, Factor, Masking, Select, Underflow
from matchers.layers.attention.probabilities import way_to_values
from matchers.layers.attention.products import Product
from matchers.layers.attention.scores import ScorePath, way_to_product
from matchers.layers.attention.sides import is_more_scores
from matchers.layers.attention.softmax import Softmax
from matchers.layers.attention.steps import folded
from matchers.layers.named_axes import Placed, View


def spelled_core(analysis: Analysis, softmax: Softmax) -> Core:
    anchor = softmax.nodes[0]
    view = [axes.new_axis(size) for size in analysis.known_dims(softmax.logits, anchor)]
    if softmax.axis is None:
        raise Refusal("other-axis", anchor, "the softmax runs over several axes")
    way, first = way_to_product(analysis, ScorePath(Placed(softmax.logits, view), view[softmax.axis]), anchor)
    scale, factors, softcap, maskings = folded((first.factor, *way.steps), anchor)
    query, key, features = first.from_output(way.placed.view)
    keys = set(axes.flat(way.keys))
    if not keys.isdisjoint(query.atoms) or (not keys and query.view[-2] == () != key.view[-1]):
        query, key = key, query
    if not keys.isdisjoint(query.atoms) or not keys <= set(key.atoms):
        raise Refusal("other-axis", anchor, "the softmax does not run over the keys")
    overflows = softmax.bare and not way.shifted
    if overflows and maskings:
        maskings.append(Underflow())
    if softmax.logarithmic and not all(isinstance(x, Select) and x.fill == -inf for x in maskings):
        raise Refusal(
            "other-function", anchor, "under a finite mask, a row that sees no key does not sum to 1"
        )

    mixing, node = way_to_values(analysis, softmax, Placed(softmax.probabilities, view), way)
    nodes, second = [*softmax.nodes, *way.nodes, first.node, *mixing.nodes, node], Product.of(analysis, node)
    value, result, summed = second.from_operand(operands(node).index(mixing.placed.value), mixing.placed.view)
    if set(axes.flat(summed)) != set(axes.flat(way.keys)):
        raise Refusal(
            "other-axis", anchor, "the softmax runs over another axis than the second product sums over"
        )
    if softmax.divided is not None:
        result = _divided(analysis, softmax, view, result)
    if mixing.zeroed is not None:
        maskings = _with_zeros(analysis, maskings, mixing.zeroed, node)
    if (read := Region.of(analysis.dag, nodes, [result.value]).escape()) is not None:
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


def _divided(analysis: Analysis, softmax: Softmax, view: View, mixed: Placed) -> Placed:
    """The result where the sum of the exponentials divides the second product, each row by its own."""
    assert softmax.divided is not None and softmax.axis is not None
    if softmax.divided.inputs[0] is not mixed.value:
        raise escaped(softmax.probabilities)
    sums, result = list(view), softmax.divided.outputs[0]
    sums[softmax.axis] = ()
    met = axes.broadcast(mixed.view, analysis.dims(operands(softmax.divided)[1]))
    if (
        met is None
        or axes.flat(*met) != axes.flat(*sums)
        or analysis.dims(result) != analysis.dims(mixed.value)
    ):
        raise Refusal("other-axis", softmax.divided, "the sums divide other rows than they were taken of")
    return Placed(result, mixed.view)


def _with_zeros(
    analysis: Analysis, maskings: Sequence[Masking], zeroed: Select, at: ir.Node
) -> list[Masking]:
    """A mask that hides the scores may zero the probabilities as well.

    That changes only the rows that see no key, so it is an infinite fill and a guard.
    """
    last = maskings[-1] if maskings else None
    # Another mask could bring the scores that this one shows down to its fill.
    biases = [x for x in maskings if isinstance(x, Bias) and is_more_scores(analysis, x.side.placed.value)]
    if (
        not isinstance(last, Select)
        or last.fill > VANISHING
        or (last.keeps, last.side.placed.value) != (zeroed.keeps, zeroed.side.placed.value)
        or not axes.same_view(last.side.placed.view, zeroed.side.placed.view)
        or len(biases) < len(maskings) - 1
    ):
        raise Refusal("other-operator", at, "some probabilities are set to 0 whose scores were not hidden")
    side = replace(last.side, nodes=(*last.side.nodes, *zeroed.side.nodes))
    return [*(replace(bias, hides=False) for bias in biases), Select(side, last.keeps, -inf)]
