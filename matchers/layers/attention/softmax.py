"""A normalized exponential: a Softmax, or the same spelled out with Exp and a sum."""

from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

import onnx_ir as ir

from matchers.graph.ops import op_of, operands
from matchers.layers.analysis import Analysis
from matchers.layers.attention.products import PRODUCTS
from matchers.layers.named_axes import NamedTensor, broadcast, flat, new_axis, step_back

# Masks, scales, caps and reshapes between the first product and the softmax.
FARTHEST = 24
_FARTHEST_STATISTIC = 8
# Scores that are pieced together from bands, as Longformer's are, cannot be fused but are reported.
_FARTHEST_LISTED = 64


@dataclass(frozen=True)
class Softmax:
    nodes: tuple[ir.Node, ...]
    """The first is the one that a report names."""
    logits: ir.Value
    probabilities: ir.Value
    axis: int | None
    """From the end. None if it is not one axis."""
    bare: bool = False
    """It takes the exponential of the logits as they are."""
    logarithmic: bool = False
    """It subtracts the logarithm of the sum, which a very low score absorbs."""
    divided: ir.Node | None = None
    """The Div, if that comes after the second product. The probabilities are then the bare exponentials."""


def softmax_ending_at(analysis: Analysis, node: ir.Node) -> Softmax | None:
    op, inputs = op_of(node), operands(node)
    if op == "Softmax":
        return Softmax((node,), inputs[0], node.outputs[0], _axis(analysis, node))
    if op == "Exp" and (inner := inputs[0].producer()) is not None:
        logits = operands(inner)
        if op_of(inner) == "LogSoftmax":
            return Softmax((inner, node), logits[0], node.outputs[0], _axis(analysis, inner))
        if op_of(inner) == "Sub" and (
            total := statistic_of(analysis, logits[0], logits[1], "ReduceLogSumExp")
        ):
            return Softmax(
                (node, inner, *total.nodes), logits[0], node.outputs[0], total.axis, logarithmic=True
            )
    if op not in ("Div", "Mul"):
        return None
    for above, below in (inputs, inputs[::-1])[: 1 + (op == "Mul")]:
        inverse = below.producer() if op == "Mul" else None
        if op == "Mul":
            if inverse is None or not _inverts(analysis, inverse):
                continue
            below = operands(inverse)[-1 if op_of(inverse) == "Div" else 0]
        product = above.producer() if op == "Div" and op_of(above.producer()) in PRODUCTS else None
        for value in operands(product) if product else [above]:
            exp = value.producer()
            if exp and op_of(exp) == "Exp" and (total := statistic_of(analysis, value, below, "ReduceSum")):
                nodes = (exp, *total.nodes, node, *([inverse] if inverse else []))
                softmax = Softmax(nodes, operands(exp)[0], node.outputs[0], total.axis, bare=True)
                return replace(softmax, probabilities=value, divided=node) if product else softmax
    return None


def _inverts(analysis: Analysis, node: ir.Node) -> bool:
    op = op_of(node)
    if op in ("Div", "Pow"):
        return analysis.scalar(node.inputs[op == "Pow"]) == (1 if op == "Div" else -1)
    return op == "Reciprocal"


def _axis(analysis: Analysis, node: ir.Node) -> int | None:
    # Before opset 13 it runs over all the axes from `axis` on.
    old, rank = analysis.dag.opset < 13, len(analysis.dims(operands(node)[0]) or ())
    axis = node.attributes.get_int("axis", 1 if old else -1)
    axis = axis - rank if axis >= 0 else axis
    return axis if -rank <= axis < 0 and (axis == -1 or not old) else None


def follows_a_product(analysis: Analysis, softmax: Softmax) -> bool:
    """Whether it comes from a product of two activations, unlike a classifier's or a router's."""

    def passes(node: ir.Node) -> bool:
        return not node.domain and op_of(node) not in PRODUCTS | {"Gemm", "Conv", "Softmax"}

    sources = (value.producer() for value in analysis.ancestors(softmax.logits, passes, _FARTHEST_LISTED))
    return any(
        node is not None and op_of(node) in PRODUCTS and not analysis.dag.is_stored(operands(node)[-1])
        for node in sources
    )


class Statistic(NamedTuple):
    """A row's sum or maximum, however it is brought back to the shape of the rows."""

    nodes: tuple[ir.Node, ...]
    """The last is the reduction."""
    axis: int | None
    """From the end. None if it is not one axis."""


def statistic_of(analysis: Analysis, whole: ir.Value, reduced: ir.Value, op: str) -> Statistic | None:
    """If `reduced` is that reduction of `whole`, and gives each row its own when the two are broadcast."""
    view = [new_axis(size) for size in analysis.dims(whole) or ()]
    own, nodes = broadcast(view, analysis.dims(reduced)), list[ir.Node]()
    tensor = NamedTensor(reduced, own or ())
    while len(nodes) < _FARTHEST_STATISTIC and (node := tensor.value.producer()) is not None:
        nodes.append(node)
        if op_of(node) == op and node.inputs[0] is whole:
            found = analysis.reduced_axes(node) or ()
            kept = [() if place - len(view) in found else axis for place, axis in enumerate(view)]
            direct = len(nodes) == 1 and node.attributes.get_int("keepdims", 1) != 0
            if direct or (own is not None and tensor.atoms == flat(*kept)):
                return Statistic(tuple(nodes), found[0] if len(found) == 1 else None)
            return None
        if own is None or not (earlier := step_back(analysis, tensor) or _unbounded(analysis, tensor, node)):
            return None
        tensor = earlier
    return None


def _unbounded(analysis: Analysis, tensor: NamedTensor, node: ir.Node) -> NamedTensor | None:
    """The operand of `Max(., -inf)`, which is how JAX gives a maximum its initial value."""
    bound = analysis.lower_bound(node) if op_of(node) == "Max" else None
    fits = bound and bound[1] == -inf and analysis.dims(bound[0]) == analysis.dims(tensor.value)
    return NamedTensor(bound[0], tensor.view) if bound and fits else None
