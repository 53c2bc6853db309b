"""The core of an attention: from the operands of its first product to the result of its second.

Masks, biases, sinks and tables meet it from the side. Their values are never looked at.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from matchers.graph.ops import CASTS, REARRANGES, op_of, operand, operands
from matchers.graph.refusals import Refusal
from matchers.layers.analysis import Analysis
from matchers.layers.attention.products import PRODUCTS
from matchers.layers.named_axes import Axis, NamedTensor, View, broadcast, flat, is_tangled, length, step_back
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
    """It leaves a size open where the scores have a fixed one, so only a run tells if it is broadcast."""
    uncut: ir.Value | None = None
    """A tensor with more keys on its last axis, of which the value is the start."""


def side_input(analysis: Analysis, value: ir.Value, view: View, at: ir.Node, keys: Axis = ()) -> SideInput:
    """An operand of the elementwise node `at`, traced back to before it was expanded or reshaped."""
    dims = analysis.known_dims(value, at)
    met = [length(axis) for axis in view[max(len(view) - len(dims), 0) :]]
    fitted = tuple(own if isinstance(own, int) else size for own, size in zip(dims, met, strict=False))
    if len(dims) > len(view) or (found := broadcast(view, fitted)) is None:
        raise Refusal("other-operator", at, f"{value.name!r} broadcasts the scores to another shape")
    tensor = NamedTensor(value, found)
    if fitted != dims:
        return SideInput(tensor, loose=True)
    best, nodes = SideInput(tensor), list[ir.Node]()
    while len(nodes) < _DEEPEST and (node := tensor.value.producer()) is not None:
        if op_of(node) in CASTS or analysis.is_barrier(node) or not (earlier := step_back(analysis, tensor)):
            break
        tensor = earlier
        nodes.append(node)
        if not is_tangled(earlier.view):
            best = SideInput(earlier, tuple(nodes))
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
    node = tensor.value.producer()
    if node is None or analysis.cut(node) != (-1, 0) or not keys or flat(tensor.view[-1]) != flat(keys):
        return None
    ends = analysis.ordinary.fact(operand(node, 2)).items
    is_to_the_keys = ends == (length(keys),) and not isinstance(sizes.plain(ends[0]), int)
    return operands(node)[0] if is_to_the_keys else None


@dataclass(frozen=True)
class Factor:
    """A tensor that scales the scores alike for all keys, so that it can scale the queries instead."""

    side: SideInput
    op: str
    """Mul or Div."""


@dataclass(frozen=True)
class Bias:
    """`scores + side * factor`"""

    side: SideInput
    factor: float = 1.0
    hides: bool = True
    """It may be a mask, and so be infinite or as low as its type goes."""


@dataclass(frozen=True)
class Select:
    """`scores` where the side equals `keeps`, and elsewhere `fill`."""

    side: SideInput
    keeps: bool
    fill: float


@dataclass(frozen=True)
class Floor:
    """`max(scores, least)`, for a number so low that only a mask reaches it."""

    least: float


@dataclass(frozen=True)
class Underflow:
    """No maximum is subtracted before the exponential, so a finite mask acts as an infinite one."""


Masking = Bias | Select | Floor | Underflow
VANISHING = -1e3
"""The exponential of a score this low is 0, also once the largest of any usual scores is subtracted."""


@dataclass(frozen=True)
class Core:
    nodes: Sequence[ir.Node]
    """Nothing outside may read what these give, but for the result."""
    query: NamedTensor
    key: NamedTensor
    value: NamedTensor
    result: NamedTensor
    keys: Axis
    """What the softmax runs over."""
    features: Axis
    """What the first product sums over."""
    scale: float = 1.0
    softcap: float = 0.0
    """The scaled scores go through `softcap * tanh(. / softcap)`."""
    maskings: Sequence[Masking] = ()
    """In the order in which they apply, after the cap."""
    sinks: SideInput | None = None
    guard: bool = False
    """Probabilities that are NaN become 0."""
    gain: float = 1.0
    """The result is multiplied by it."""
    overflows: bool = False
    """The original subtracts no maximum, so it has a result only for small scores."""
    factors: Sequence[Factor] = ()


class Tanh:
    pass


Step = Masking | Factor | Tanh | float
"""A number is a constant factor."""


def folded(steps: Sequence[Step], at: ir.Node) -> tuple[float, list[Factor], float, list[Masking]]:
    """The steps before a softmax as a fused node has them: the scale, other factors, the cap and maskings."""
    scale, cap, factors = 1.0, None, []
    maskings: list[Masking] = []
    for step in steps:
        if isinstance(step, float):
            scale, cap = (scale * step, None) if cap is None else (scale, cap * step)
            maskings = [_scaled(masking, step, at) for masking in maskings]
        elif not isinstance(step, Tanh | Factor):
            maskings.append(step)
        elif maskings or cap is not None:
            done = "capped" if isinstance(step, Tanh) else "multiplied by a tensor"
            raise Refusal("other-operator", at, f"its scores are {done} after they are masked or capped")
        elif isinstance(step, Factor):
            factors.append(step)
        else:
            cap = 1.0
    return (scale, factors, 0.0, maskings) if cap is None else (scale * cap, factors, abs(cap), maskings)


def _scaled(masking: Masking, factor: float, at: ir.Node) -> Masking:
    if isinstance(masking, Bias):
        return replace(masking, factor=masking.factor * factor)
    if isinstance(masking, Select):
        return replace(masking, fill=masking.fill * factor)
    if factor != 1:
        raise Refusal("other-operator", at, "its scores are scaled after they are clipped")
    return masking
