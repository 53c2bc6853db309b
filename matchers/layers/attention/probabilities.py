"""From a softmax on to the second product: guards, masks, factors, and the cut that drops a sink."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_ir as ir

from matchers.graph.ops import NUMPY, op_of, operands
from matchers.graph.refusals import Refusal
from matchers.graph.regions import Region, reads_only_shape
from matchers.layers.analysis import Analysis, escaped
from matchers.layers.attention.core import Select
from matchers.layers.attention.products import PRODUCTS
from matchers.layers.attention.scores import ScorePath, factor_of, selection
from matchers.layers.attention.softmax import FARTHEST, Softmax
from matchers.layers.named_axes import Axis, NamedTensor, Walk, flat, length, step_forward
from matchers.lazy.expr import Array
from matchers.shapes.moves import slice_bounds

_TESTS = frozenset({"Where", "Greater", "Less", "Equal", "IsNaN", "IsInf", "Not", "And"})
# No comparison with a number between 0 and 1 is followed, so these stand for all probabilities.
_SAMPLES = np.array([np.nan, 0, 0.25, 0.5, 1])


@dataclass(frozen=True)
class ProbabilityPath(Walk):
    """From the softmax on to some value."""

    uncut: bool = False
    """The sink's probability is still among the others."""
    guard: bool = False
    factor: float = 1.0
    zeroed: Select | None = None


def path_to_values(
    analysis: Analysis, softmax: Softmax, start: NamedTensor, path: ScorePath
) -> tuple[ProbabilityPath, ir.Node]:
    """With the second product. `path` is what lies before the softmax."""
    assert softmax.axis is not None
    after, anchor = ProbabilityPath(start, uncut=path.sinks is not None), softmax.nodes[0]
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
    analysis: Analysis, after: ProbabilityPath, node: ir.Node, wide: Axis, path: ScorePath
) -> ProbabilityPath:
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
    if op_of(node) != "Slice" or analysis.ints(node, 4) not in ([], [1]):
        return None
    starts, cut = analysis.ints(node, 1), analysis.ints(node, 3)
    if not starts or not cut or len(cut) != 1 or flat(tensor.view[cut[0]]) != flat(wide):
        return None
    view = list(tensor.view)
    view[cut[0]] = path.keys
    fits = slice_bounds(starts[0], 0, length(wide))[0] == int(path.sinks_first)
    return (
        NamedTensor(node.outputs[0], view)
        if fits and analysis.dims(node.outputs[0]) == tuple(map(length, view))
        else None
    )


def _guard_after(analysis: Analysis, probabilities: ir.Value) -> Region | None:
    """The nodes that set the NaN of a row that sees no key to 0, as `Where(IsNaN(p), 0, p)` does."""
    known = analysis.sweep(probabilities.graph, probabilities, _SAMPLES, partial(_test, analysis))
    for value in reversed(known):
        if analysis.dims(value) == analysis.dims(probabilities) and np.array_equal(
            known[value], np.nan_to_num(_SAMPLES)
        ):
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
