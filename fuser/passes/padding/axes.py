"""The axes that a node passes on: along those, each place of a result comes from that place of an operand."""

import re
from collections.abc import Collection, Iterable
from string import ascii_uppercase

import onnx_ir as ir

from fuser.layers.activation import operator as activation
from fuser.layers.experts import operator as experts
from fuser.layers.norm import operator as norm
from fuser.layers.rotary import operator as rotary
from fuser.operators.lowbit import matmul_bnb4
from fuser.operators.operator import LayerOperator
from fuser.registry import KINDS, is_product
from matchers.graph.ops import BROADCASTS, REDUCES, op_of, operand, operands
from matchers.layers.activation.curves import OPERATORS
from matchers.layers.analysis import Analysis

Axes = dict[int, dict[int, int]]
"""By the operand's place, and then by its axis, the axis of the results."""

_ELEMENTWISE = {
    *OPERATORS,
    *BROADCASTS,
    *("Gelu", "PRelu", "Not", "IsNaN", "IsInf", "Floor", "Ceil", "Round", "Sin", "Cos"),
}
_PRODUCTS = {"MatMul": 1, "MatMulInteger": 1, "QLinearMatMul": 3}
"""With the place of the second factor."""
_MICROSOFT_PRODUCTS = {"com.microsoft.MatMulIntegerToFloat", "com.microsoft.QGemm"}
_LAST_AXIS = (norm.OPERATOR, activation.OPERATOR, rotary.OPERATOR, experts.OPERATOR)
_ONE_AXIS = {"Concat": 0, "Split": 0, "TopK": -1, "ArgMax": 0, "ArgMin": 0, "LpNormalization": -1}
"""With the default of the attribute."""


def multiplies_rows(analysis: Analysis, node: ir.Node) -> bool:
    """Whether it multiplies its first input by a weight."""
    op = op_of(node)
    if op in _PRODUCTS or op == "Gemm":
        weight = node.inputs[_PRODUCTS.get(op, 1)]
        is_matrix = weight is not None and len(analysis.dims(weight) or ()) == 2
        return is_matrix and not node.attributes.get_int("transA", 0)
    return is_product(node) or matmul_bnb4.OPERATOR.describes(node) or op in _MICROSOFT_PRODUCTS


def ours_of(node: ir.Node) -> LayerOperator | None:
    """Our operator for the kind of layer that the node is."""
    kinds = (kind for kind in KINDS if any(x.describes(node) for x in (kind.operator, *kind.stock)))
    return next((kind.operator for kind in kinds), None)


def letters_of(analysis: Analysis, node: ir.Node) -> list[str]:
    """The axes of the operands of a MatMul or an Einsum, and then of its result. Empty for any other."""
    ranks = [len(analysis.dims(x) or ()) for x in operands(node)]
    if op_of(node) == "MatMul" and min(ranks) > 1:
        lead = ascii_uppercase[: max(ranks) - 2]
        return [(lead + "ik")[-ranks[0] :], (lead + "kj")[-ranks[1] :], lead + "ij"]
    equation = node.attributes.get_string("equation", "").replace(" ", "") if op_of(node) == "Einsum" else ""
    terms = re.split(",|->", equation)
    is_plain = "->" in equation and "." not in equation and all(len(set(x)) == len(x) for x in terms)
    return terms if is_plain else []


def passed_axes(analysis: Analysis, node: ir.Node) -> Axes:
    """Empty for an operator that is not known to pass on any."""
    op, rank = op_of(node), len(analysis.dims(node.outputs[0]) or ())
    ranks = {slot: len(analysis.dims(x) or ()) for slot, x in enumerate(node.inputs) if x is not None}

    def aligned(slots: Iterable[int], but: Collection[int] = ()) -> Axes:
        """From the end, as in broadcasting. `but` counts from there too."""
        return {
            slot: {own + back: rank + back for back in range(-own, 0) if back not in but}
            for slot in slots
            if (own := ranks.get(slot, 0)) <= rank
        }

    def without(axes: Iterable[int] | None, slots: Iterable[int] = (0,), new: int | None = None) -> Axes:
        """`new` axes take the place of each of those."""
        if axes is None or not ranks[0]:
            return {}
        gone, new = {axis % ranks[0] for axis in axes}, int(rank == ranks[0]) if new is None else new
        kept = [axis for axis in range(ranks[0]) if axis not in gone]
        return {slot: {x: x + (new - 1) * sum(y < x for y in gone) for x in kept} for slot in slots}

    number = node.attributes.get_int
    if op in _ELEMENTWISE:
        return aligned([0] if op == "CastLike" else ranks)
    if op == "Expand":
        return aligned([0])
    if op in ("QuantizeLinear", "DequantizeLinear"):
        return without([number("axis", 1)] if analysis.dims(operands(node)[1]) not in ((), (1,)) else [])
    if op == "Transpose":
        return {
            0: {axis: place for place, axis in enumerate(node.attributes.get_ints("perm", range(rank)[::-1]))}
        }
    if letters := letters_of(analysis, node):
        *terms, result = letters
        return {
            slot: {own.index(x): result.index(x) for x in own if x in result}
            for slot, own in enumerate(terms)
        }
    if multiplies_rows(analysis, node):
        return aligned([0], [-1]) | aligned([2] * (op == "Gemm"))
    if (ours := ours_of(node)) in _LAST_AXIS:
        if (ours in (rotary.OPERATOR, experts.OPERATOR) and not ours.describes(node)) or "Embed" in op:
            return {}
        slots = range(3) if ours is experts.OPERATOR else ranks
        return aligned(slots, range(number("axis", -1) % rank - rank, 0)) if rank else {}
    if op in ("Softmax", "LogSoftmax"):
        if analysis.dag.opset >= 13:
            return without([number("axis", -1)])
        return without(range(number("axis", 1) % rank, rank)) if rank else {}
    if op in REDUCES:
        return without(analysis.reduced_axes(node))
    if op in _ONE_AXIS:
        return without([number("axis", _ONE_AXIS[op])], ranks if op == "Concat" else [0])
    if op == "Slice" and 1 in ranks:
        count = (analysis.dims(operands(node)[1]) or (rank,))[0]
        return without(
            analysis.ints(node, 3) if operand(node, 3) else range(count if isinstance(count, int) else rank)
        )
    if op == "Gather":
        axis = number("axis", 0) % max(ranks[0], 1)
        return without([axis], new=ranks[1]) | {1: {own: axis + own for own in range(ranks[1])}}
    if op == "GatherElements":
        return without([number("axis", 0)]) | aligned([1])
    return {}
