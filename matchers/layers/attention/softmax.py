"""A normalized exponential: a Softmax, or the same spelled out with Exp and a sum."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from matchers.layers.attention.products import PRODUCTS
from matchers.layers.scene import Scene, op_of, operands

# Masks, scales, caps and reshapes between the first product and the softmax.
FARTHEST = 24


@dataclass(frozen=True)
class Softmax:
    nodes: tuple[ir.Node, ...]
    """The first is the one that a report names."""
    logits: ir.Value
    probabilities: ir.Value
    axis: int | None
    """From the end. None if it is not one axis."""


def softmax_ending_at(scene: Scene, node: ir.Node) -> Softmax | None:
    op, inputs = op_of(node), operands(node)
    if op == "Softmax":
        return Softmax((node,), inputs[0], node.outputs[0], _axis(scene, node))
    if op == "Exp" and (inner := inputs[0].producer()) is not None:
        if op_of(inner) == "LogSoftmax":
            return Softmax((inner, node), operands(inner)[0], node.outputs[0], _axis(scene, inner))
        if op_of(inner) == "Sub" and (total := reduction_of(operands(inner), "ReduceLogSumExp")):
            return Softmax(
                (node, inner, total), operands(inner)[0], node.outputs[0], reduced_axis(scene, total)
            )
    if op not in ("Div", "Mul"):
        return None
    for above, below in (inputs, inputs[::-1])[: 1 + (op == "Mul")]:
        exp, inverse = above.producer(), below.producer() if op == "Mul" else None
        if op == "Mul" and inverse is not None and _inverts(scene, inverse):
            below = operands(inverse)[-1 if op_of(inverse) == "Div" else 0]
        elif op == "Mul":
            continue
        if exp is not None and op_of(exp) == "Exp" and (total := reduction_of([above, below], "ReduceSum")):
            nodes = (exp, total, node, *([inverse] if inverse else []))
            return Softmax(nodes, operands(exp)[0], node.outputs[0], reduced_axis(scene, total))
    return None


def reduction_of(pair: Sequence[ir.Value], op: str) -> ir.Node | None:
    """The node that gives the second value from the first, with the axis kept."""
    whole, reduced = pair
    node = reduced.producer()
    fits = (
        node is not None
        and op_of(node) == op
        and node.inputs[0] is whole
        and node.attributes.get_int("keepdims", 1) != 0
    )
    return node if fits else None


def reduced_axis(scene: Scene, node: ir.Node) -> int | None:
    found = scene.reduced_axes(node)
    return found[0] if found and len(found) == 1 else None


def _inverts(scene: Scene, node: ir.Node) -> bool:
    op = op_of(node)
    if op in ("Div", "Pow"):
        return scene.scalar(node.inputs[op == "Pow"]) == (1 if op == "Div" else -1)
    return op == "Reciprocal"


def _axis(scene: Scene, node: ir.Node) -> int | None:
    # Before opset 13 it runs over all the axes from `axis` on.
    old, rank = scene.dag.opset < 13, len(scene.dims(operands(node)[0]) or ())
    axis = node.attributes.get_int("axis", 1 if old else -1)
    axis = axis - rank if axis >= 0 else axis
    return axis if -rank <= axis < 0 and (axis == -1 or not old) else None


def follows_a_product(scene: Scene, softmax: Softmax) -> bool:
    """Whether it comes from a product of two activations.

    A classifier's or a router's comes from a weight.
    """

    def passes(node: ir.Node) -> bool:
        return not node.domain and op_of(node) not in PRODUCTS | {"Gemm", "Conv", "Softmax"}

    sources = (value.producer() for value in scene.ancestors(softmax.logits, passes, FARTHEST // 2))
    return any(
        node is not None and op_of(node) in PRODUCTS and not scene.dag.is_stored(operands(node)[-1])
        for node in sources
    )
