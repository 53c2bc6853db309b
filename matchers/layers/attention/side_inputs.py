"""What meets the scores from the side: masks, biases, sinks and tables. Their values are never looked at."""

from dataclasses import dataclass, replace

import onnx_ir as ir

from matchers.graph.ops import CASTS, REARRANGES, op_of, operand, operands
from matchers.graph.refusals import Refusal
from matchers.layers.analysis import Analysis
from matchers.layers.attention.products import PRODUCTS
from matchers.layers.named_axes import Axis, NamedTensor, View, broadcast, flat, length, step_back
from matchers.shapes import sizes

_DEEPEST = 12
_LARGEST_TERM = 100
_LARGEST_MASK = 1 << 24
_PICKING = REARRANGES | {"Slice", "Gather", "Expand", "Trilu", "Cast"}


@dataclass(frozen=True)
class SideInput:
    tensor: NamedTensor
    nodes: tuple[ir.Node, ...] = ()
    """From there to where it is used. Other layers may share them."""
    loose: bool = False
    """It leaves a size open where the scores have a fixed one, so only a run tells whether it is broadcast.
    """
    uncut: ir.Value | None = None
    """A tensor with more keys on its last axis, of which the value is the start."""


def side_input(analysis: Analysis, value: ir.Value, view: View, at: ir.Node, keys: Axis = ()) -> SideInput:
    """An operand of the elementwise node `at`, traced back to before it was expanded or reshaped."""
    dims = analysis.known_dims(value, at)
    met = [length(axis) for axis in view[max(len(view) - len(dims), 0) :]]
    fitted = [
        size if isinstance(own, int) or own == size else None for own, size in zip(dims, met, strict=False)
    ]
    found = broadcast(
        view, [size if known is None else own for own, size, known in zip(dims, met, fitted, strict=False)]
    )
    if found is None or len(dims) > len(view):
        raise Refusal("other-operator", at, f"{value.name!r} broadcasts the scores to another shape")
    tensor = NamedTensor(value, found)
    if None in fitted:
        return SideInput(tensor, loose=True)
    best, nodes = SideInput(tensor), list[ir.Node]()
    for _ in range(_DEEPEST):
        node = tensor.value.producer()
        if (
            node is None
            or op_of(node) in CASTS
            or analysis.is_barrier(node)
            or (earlier := step_back(analysis, tensor)) is None
        ):
            break
        tensor = earlier
        nodes.append(node)
        # An axis that holds two open sizes could not be taken apart again.
        if all(sum(not isinstance(atom.size, int) for atom in flat(axis)) < 2 for axis in tensor.view):
            best = SideInput(tensor, tuple(nodes))
    return replace(best, uncut=_uncut(analysis, best.tensor, keys))


def is_switch(analysis: Analysis, value: ir.Value) -> bool:
    """Whether it holds nothing but 0 and 1 for all inputs, so that a product with it is a selection."""
    for _ in range(_DEEPEST):
        if analysis.dtype(value) == ir.DataType.BOOL:
            return True
        if (array := analysis.constant(value, _LARGEST_MASK)) is not None:
            return bool(((array == 0) | (array == 1)).all())
        if (node := value.producer()) is None or op_of(node) not in _PICKING:
            break
        value = operands(node)[0]
    return False


def is_more_scores(analysis: Analysis, value: ir.Value, depth: int = _DEEPEST) -> bool:
    """Whether it is picked and summed from products, as relative positions are, and so holds no mask."""
    node = value.producer()
    if (number := analysis.scalar(value)) is not None:
        return abs(number) < _LARGEST_TERM
    if node is None or not depth:
        return False
    op, inputs = op_of(node), operands(node)
    if op == "ConstantOfShape":
        return (tensor := node.attributes.get_tensor("value")) is None or not tensor.numpy().any()
    if op in ("Add", "Concat", "Mul", "Div"):
        return all(is_more_scores(analysis, x, depth - 1) for x in dict.fromkeys(inputs))
    if op in _PICKING or op == "GatherElements":
        return is_more_scores(analysis, inputs[0], depth - 1)
    return op in PRODUCTS


def _uncut(analysis: Analysis, tensor: NamedTensor, keys: Axis) -> ir.Value | None:
    """`mask[..., :keys]`, as each layer of an export cuts one mask to the length of its own cache."""
    node, rank = tensor.value.producer(), len(tensor.view)
    if node is None or op_of(node) != "Slice" or not keys or not rank or flat(tensor.view[-1]) != flat(keys):
        return None
    if (
        analysis.ints(node, 1) != [0]
        or analysis.ints(node, 3) not in ([-1], [rank - 1])
        or analysis.ints(node, 4) not in ([], [1])
    ):
        return None
    ends = analysis.ordinary.fact(operand(node, 2)).items
    return (
        operands(node)[0] if ends == (length(keys),) and not isinstance(sizes.plain(ends[0]), int) else None
    )
