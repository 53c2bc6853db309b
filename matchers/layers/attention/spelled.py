"""Reads the core of an attention that is spelled out in standard operators."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf

import onnx_ir as ir

from matchers.graph.ops import operands
from matchers.graph.refusals import Refusal
from matchers.graph.regions import Region
from matchers.layers.analysis import Analysis, escaped
from matchers.layers.attention.core import VANISHING, Bias, Core, Factor, Masking, Select, Underflow, folded
from matchers.layers.attention.probabilities import path_to_values
from matchers.layers.attention.products import Product
from matchers.layers.attention.scores import ScorePath, path_to_product
from matchers.layers.attention.side_inputs import is_more_scores
from matchers.layers.attention.softmax import Softmax
from matchers.layers.named_axes import NamedTensor, View, broadcast, flat, new_axis, same_view


def spelled_core(analysis: Analysis, softmax: Softmax) -> Core:
    anchor = softmax.nodes[0]
    view = [new_axis(size) for size in analysis.known_dims(softmax.logits, anchor)]
    if softmax.axis is None:
        raise Refusal("other-axis", anchor, "the softmax runs over several axes")
    path, first = path_to_product(
        analysis, ScorePath(NamedTensor(softmax.logits, view), keys=view[softmax.axis]), anchor
    )
    scale, factors, softcap, maskings = folded((first.factor, *path.steps), anchor)
    query, key, features = first.from_output(path.tensor.view)
    keys = set(flat(path.keys))
    if not keys.isdisjoint(query.atoms) or (not keys and query.view[-2] == () != key.view[-1]):
        query, key = key, query
    if not keys.isdisjoint(query.atoms) or not keys <= set(key.atoms):
        raise Refusal("other-axis", anchor, "the softmax does not run over the keys")
    overflows = softmax.bare and not path.shifted
    if overflows and maskings:
        maskings.append(Underflow())
    if softmax.logarithmic and not all(isinstance(x, Select) and x.fill == -inf for x in maskings):
        raise Refusal(
            "other-function", anchor, "under a finite mask, a row that sees no key does not sum to 1"
        )

    after, node = path_to_values(analysis, softmax, NamedTensor(softmax.probabilities, view), path)
    nodes, second = [*softmax.nodes, *path.nodes, first.node, *after.nodes, node], Product.of(analysis, node)
    value, result, summed = second.from_operand(operands(node).index(after.tensor.value), after.tensor.view)
    if set(flat(summed)) != set(flat(path.keys)):
        raise Refusal(
            "other-axis", anchor, "the softmax runs over another axis than the second product sums over"
        )
    if softmax.divided is not None:
        result = _divided(analysis, softmax, view, result)
    if after.zeroed is not None:
        maskings = _with_zeros(analysis, maskings, after.zeroed, node)
    if (read := Region.of(analysis.dag, nodes, [result.value]).escape()) is not None:
        raise escaped(read)
    sides = [step.side.tensor for step in (*maskings, *factors) if isinstance(step, Bias | Select | Factor)]
    for tensor in (value, *sides):
        if tensor.value.producer() in nodes:
            raise escaped(tensor.value)
    core = Core(nodes, query, key, value, result, path.keys, features, scale, softcap, maskings, path.sinks)
    guard = after.guard or after.zeroed is not None
    return replace(core, guard=guard, gain=after.factor * second.factor, overflows=overflows, factors=factors)


def _divided(analysis: Analysis, softmax: Softmax, view: View, mixed: NamedTensor) -> NamedTensor:
    """The result where the sum of the exponentials divides the second product, each row by its own."""
    assert softmax.divided is not None and softmax.axis is not None
    if softmax.divided.inputs[0] is not mixed.value:
        raise escaped(softmax.probabilities)
    sums, result = list(view), softmax.divided.outputs[0]
    sums[softmax.axis] = ()
    met = broadcast(mixed.view, analysis.dims(operands(softmax.divided)[1]))
    if met is None or flat(*met) != flat(*sums) or analysis.dims(result) != analysis.dims(mixed.value):
        raise Refusal("other-axis", softmax.divided, "the sums divide other rows than they were taken of")
    return NamedTensor(result, mixed.view)


def _with_zeros(
    analysis: Analysis, maskings: Sequence[Masking], zeroed: Select, at: ir.Node
) -> list[Masking]:
    """A mask that hides the scores may zero the probabilities as well.

    That changes only the rows that see no key, so it is an infinite fill and a guard.
    """
    last = maskings[-1] if maskings else None
    # Another mask could bring the scores that this one shows down to its fill.
    biases = [x for x in maskings if isinstance(x, Bias) and is_more_scores(analysis, x.side.tensor.value)]
    if (
        not isinstance(last, Select)
        or last.fill > VANISHING
        or (last.keeps, last.side.tensor.value) != (zeroed.keeps, zeroed.side.tensor.value)
        or not same_view(last.side.tensor.view, zeroed.side.tensor.view)
        or len(biases) < len(maskings) - 1
    ):
        raise Refusal("other-operator", at, "some probabilities are set to 0 whose scores were not hidden")
    side = replace(last.side, nodes=(*last.side.nodes, *zeroed.side.nodes))
    return [*(replace(bias, hides=False) for bias in biases), Select(side, last.keeps, -inf)]
