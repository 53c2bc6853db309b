"""Reads the core of an attention that is spelled out in standard operators.

scores.py goes from the softmax back to the first product. The way on to the second is followed here: guards,
masks, factors, and the cut that drops a sink.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf

import numpy as np
import onnx_ir as ir

from matchers.graph.ops import NUMPY, op_of, operands
from matchers.graph.refusals import Refusal
from matchers.graph.regions import Region, reads_only_shape
from matchers.layers.analysis import Analysis, escaped
from matchers.layers.attention.core import (
    VANISHING,
    Bias,
    Core,
    Factor,
    Masking,
    Select,
    Underflow,
    folded,
    is_more_scores,
)
from matchers.layers.attention.products import PRODUCTS, Product
from matchers.layers.attention.scores import ScorePath, factor_of, path_to_product, selection
from matchers.layers.attention.softmax import FARTHEST, Softmax
from matchers.layers.named_axes import (
    Axis,
    NamedTensor,
    View,
    Walk,
    broadcast,
    flat,
    length,
    new_axis,
    same_view,
    step_forward,
)
from matchers.lazy.expr import Array
from matchers.shapes.moves import slice_bounds

_TESTS = frozenset({"Where", "Greater", "Less", "Equal", "IsNaN", "IsInf", "Not", "And"})
# No comparison with a number between 0 and 1 is followed, so these stand for all probabilities.
_SAMPLES = np.array([np.nan, 0, 0.25, 0.5, 1])


@dataclass(frozen=True)
class _ProbabilityPath(Walk):
    """From the softmax on to some value."""

    uncut: bool = False
    """The sink's probability is still among the others."""
    guard: bool = False
    factor: float = 1.0
    zeroed: Select | None = None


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

    after, node = _path_to_values(analysis, softmax, NamedTensor(softmax.probabilities, view), path)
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


def _path_to_values(
    analysis: Analysis, softmax: Softmax, start: NamedTensor, path: ScorePath
) -> tuple[_ProbabilityPath, ir.Node]:
    """With the second product. `path` is what lies before the softmax."""
    assert softmax.axis is not None
    after, anchor = _ProbabilityPath(start, uncut=path.sinks is not None), softmax.nodes[0]
    for _ in range(FARTHEST):
        value = after.tensor.value
        readers = [x for x in value.consumers() if not reads_only_shape(x) and x not in softmax.nodes]
        if value.is_graph_output() or not readers or any(node.graph is not anchor.graph for node in readers):
            raise escaped(value)
        if after.factor == 1 and (guard := _guard_after(analysis, value)):
            after = replace(after, nodes=(*after.nodes, *guard.nodes[:-1]))
            after = after.then(guard.nodes[-1], guard.nodes[-1].outputs[0], guard=True)
            continue
        node = next((reader for reader in readers if op_of(reader) in PRODUCTS), readers[0])
        if op_of(node) in PRODUCTS and not after.uncut:
            return after, node
        after = _step(analysis, after, node, start.view[softmax.axis], path)
    raise Refusal("other-operator", anchor, "its probabilities reach no product")


def _step(
    analysis: Analysis, after: _ProbabilityPath, node: ir.Node, wide: Axis, path: ScorePath
) -> _ProbabilityPath:
    tensor = after.tensor
    if following := step_forward(analysis, tensor, node):
        return after.then(node, *following)
    if (scaled := factor_of(analysis, node)) and scaled[0] is tensor.value:
        return after.then(node, node.outputs[0], factor=after.factor * scaled[1])
    if after.uncut and (following := _without_sinks(analysis, tensor, node, wide, path)):
        return after.then(node, *following, uncut=False)
    found = None if after.zeroed or path.sinks else selection(analysis, node, tensor.view, path.keys)
    if found and found[0] is tensor.value and found[1].fill == 0:
        return after.then(node, node.outputs[0], zeroed=found[1])
    message = f"a fused attention has no place for this {node.op_type} of its probabilities"
    raise Refusal("other-operator", node, message)


def _without_sinks(
    analysis: Analysis, tensor: NamedTensor, node: ir.Node, wide: Axis, path: ScorePath
) -> NamedTensor | None:
    """After the Slice that drops the sink's probability."""
    if (cut := analysis.cut(node)) is None or flat(tensor.view[cut[0]]) != flat(wide):
        return None
    view, result = list(tensor.view), node.outputs[0]
    view[cut[0]] = path.keys
    fits = slice_bounds(cut[1], 0, length(wide))[0] == int(path.sinks_first)
    return NamedTensor(result, view) if fits and analysis.dims(result) == tuple(map(length, view)) else None


def _guard_after(analysis: Analysis, probabilities: ir.Value) -> Region | None:
    """The nodes that set the NaN of a row that sees no key to 0, as `Where(IsNaN(p), 0, p)` does."""
    known = analysis.sweep(probabilities.graph, probabilities, _SAMPLES, partial(_test, analysis))
    for value in reversed(known):
        is_zeroed = np.array_equal(known[value], np.nan_to_num(_SAMPLES))
        if is_zeroed and analysis.dims(value) == analysis.dims(probabilities):
            return analysis.region(known, probabilities, value)
    return None


def _test(analysis: Analysis, node: ir.Node, known: Mapping[ir.Value, Array]) -> list[Array] | None:
    op, inputs = op_of(node), operands(node)
    keeps_type = op == "Cast" and analysis.dtype(node.outputs[0]) == analysis.dtype(inputs[0])
    if keeps_type or (op in ("Identity", "Cast") and analysis.is_copy(node)):
        return [known[inputs[0]]]
    if op not in _TESTS:
        return None
    numbers = {value: analysis.scalar(value) for value in inputs if value not in known}
    if any(number is None or 0 < number < 1 for number in numbers.values()):
        return None
    result = NUMPY[op](*(known.get(value, numbers.get(value)) for value in inputs))
    return None if op == "IsInf" and result.any() else [result]  # Its attributes are not looked at.
