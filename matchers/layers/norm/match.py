"""RMS norm and layer norm: a reduction over the last axis that comes back to scale its own input.

    x -> Pow -> ReduceMean -> Add -> Sqrt -> Div(x, .) -> Mul(gain)      becomes      Norm(x, gain)

The nodes after `x` are followed in the algebra of moments.py, so their order and spelling do not matter.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from matchers.graph.ops import COPIES, RESHAPES, op_of, operand, operands
from matchers.graph.refusals import Refusal
from matchers.graph.regions import Region
from matchers.graph.schemas import parse_einsum
from matchers.layers.analysis import Analysis, Dims, escaped
from matchers.layers.norm.moments import ONE, Divisor, Moments, NotANorm, Powers
from matchers.lazy.expr import Array

REDUCTIONS = frozenset(
    {"ReduceMean", "ReduceSum", "ReduceL2", "ReduceSumSquare", "GlobalAveragePool", "Einsum"}
)
_BEFORE_THE_REDUCTION = COPIES | {"Pow", "Abs", "Mul", "Sub", "Add"}
_AFTER_THE_REDUCTION = _BEFORE_THE_REDUCTION | RESHAPES | {"Div", "Max", "Clip", "Relu", "Sqrt"}


@dataclass(frozen=True, eq=False)
class Norm:
    region: Region
    x: ir.Value
    divisor: Divisor
    gain: Array | None
    """float32, like the bias. None where there is none."""
    bias: Array | None


def is_anchor(analysis: Analysis, node: ir.Node) -> bool:
    """A reduction of activations whose square root is taken."""
    if op_of(node) not in REDUCTIONS or not analysis.is_activation(operands(node)[0]):
        return False
    if op_of(node) in ("GlobalAveragePool", "Einsum") and not _reduces_rows(analysis, node):
        return False

    def is_root(each: ir.Node) -> bool:
        halves = op_of(each) == "Pow" and analysis.scalar(each.inputs[1]) in (0.5, -0.5)
        return halves or op_of(each) in ("Sqrt", "ReduceL2")

    def is_as_small(reader: ir.Node) -> bool:
        shapes = [analysis.dims(each.outputs[0]) for each in (node, reader)]
        return len({tuple(x for x in dims if x != 1) for dims in shapes if dims is not None}) < 2

    fringe = [node]
    for _ in range(10):
        if any(map(is_root, fringe)):
            return True
        readers = (reader for each in fringe for reader in each.outputs[0].consumers())
        fringe = [x for x in readers if op_of(x) in _AFTER_THE_REDUCTION and is_as_small(x)]
    return False


def _reduces_rows(analysis: Analysis, node: ir.Node) -> bool:
    """Whether it runs over the last axis alone. tf2onnx writes such a mean of three axes as a pooling."""
    shapes = [analysis.dims(value) or () for value in operands(node)]
    if op_of(node) == "GlobalAveragePool":
        return len(shapes[0]) == 3
    if op_of(node) != "Einsum":
        return analysis.reduced_axes(node) == [-1]
    equation = node.attributes.get_string("equation", "")
    if len(shapes) != 2 or equation.count(",") != 1 or shapes[0] != shapes[1]:
        return False
    (left, right), output = parse_einsum(equation, [len(dims) for dims in shapes])
    return left == right and len(set(left)) == len(left) and output == left[:-1]


def match_norm(analysis: Analysis, anchor: ir.Node) -> Norm:
    dims = analysis.known_dims(operands(anchor)[0], anchor)
    if not _reduces_rows(analysis, anchor):
        raise Refusal("other-axis", anchor, "it does not reduce over the last axis alone")
    if not isinstance(dims[-1], int):
        raise Refusal("unknown-shape", anchor, "the length of the last axis is not fixed")
    refusal = None
    for x in analysis.ancestors(operands(anchor)[0], lambda node: op_of(node) in _BEFORE_THE_REDUCTION, 5):
        if analysis.dims(x) != dims:
            continue
        known = analysis.sweep(anchor.graph, x, Moments.of(1, Powers(x=1)), partial(_step, analysis, dims))
        for y in reversed(known):
            alike = analysis.dims(y) == dims and analysis.dtype(y) == analysis.dtype(x)
            parts = _as_norm(known[y], dims[-1]) if alike else None
            if parts and anchor in (region := analysis.region(known, x, y)).nodes:
                if (value := region.escape()) is None:
                    return Norm(region, x, *parts)
                refusal = escaped(value)
        if anchor.outputs[0] in known and (refusal is None or refusal.code != "read-outside"):
            last = next(reversed(known))
            reader = next(iter(last.consumers()), anchor)
            refusal = Refusal(
                "other-function", reader, f"up to {reader.op_type} it is neither an RMS norm nor a layer norm"
            )
    raise refusal or Refusal("other-function", anchor, "what it reduces is not the square of one tensor")


def _as_norm(value: Moments, width: int) -> tuple[Divisor, Array | None, Array | None] | None:
    scaled, centring = Powers(x=1, divisor=-1), Powers(mean=1, divisor=-1)
    if value.divisor is None or scaled not in value.terms or value.terms.keys() - {scaled, centring, ONE}:
        return None
    gain = value.terms[scaled]
    if not np.allclose(value.terms.get(centring, 0), -gain * value.divisor.centred, rtol=1e-6, atol=0):
        return None
    with np.errstate(over="ignore"):
        gain, bias = (np.broadcast_to(value.terms.get(x, 0), width).astype(np.float32) for x in (scaled, ONE))
    if not (np.isfinite(gain).all() and np.isfinite(bias).all()):
        return None
    return value.divisor, None if (gain == 1).all() else gain, bias if bias.any() else None


def _step(
    analysis: Analysis, dims: Dims, node: ir.Node, known: Mapping[ir.Value, Moments]
) -> list[Moments] | None:
    # A statistic that has lost its axis may only meet other such values, or it would broadcast sideways.
    result = analysis.dims(node.outputs[0]) if node.outputs else None
    ranks = {len(analysis.dims(value) or ()) for value in operands(node) if value in known}
    if result not in (dims, (*dims[:-1], 1), dims[:-1]) or len(ranks) > 1:
        return None
    try:
        with np.errstate(all="ignore"):
            return [_apply(analysis, dims, node, known)]
    except NotANorm:
        return None


def _apply(analysis: Analysis, dims: Dims, node: ir.Node, known: Mapping[ir.Value, Moments]) -> Moments:
    def read(index: int) -> Moments:
        value = operand(node, index)
        if value is not None and value in known:
            return known[value]
        array = analysis.constant(value, int(dims[-1]))
        if array is None or array.size != (array.shape or (1,))[-1] or (array.size > 1 and lost_axis):
            raise NotANorm
        return Moments.of(array.astype(np.float64).ravel())

    def is_square(each: ir.Node) -> bool:
        by_itself = op_of(each) == "Mul" and len(set(each.inputs)) == 1
        return by_itself or (op_of(each) == "Pow" and analysis.scalar(each.inputs[1]) == 2)

    op, first = op_of(node), analysis.dims(operands(node)[0])
    lost_axis = any(len(analysis.dims(value) or ()) < len(dims) for value in operands(node) if value in known)
    if analysis.is_copy(node) or (op in RESHAPES and first != dims) or (op == "Expand" and not lost_axis):
        return read(0)
    if op in REDUCTIONS and first == dims and _reduces_rows(analysis, node):
        squares = op in ("ReduceL2", "ReduceSumSquare", "Einsum")
        mean = (read(0) * read(op == "Einsum") if squares else read(0)).mean()
        total = mean if op in ("ReduceMean", "GlobalAveragePool") else mean * Moments.of(dims[-1])
        return total.root() if op == "ReduceL2" else total
    if op in ("Add", "Sub"):
        return read(0) + (read(1) if op == "Add" else -read(1))
    if op in ("Mul", "Div"):
        return read(0) * (read(1) if op == "Mul" else read(1).inverse())
    if op == "Abs" and all(map(is_square, node.outputs[0].consumers())):
        return read(0)  # Only its square is used, and that is the same.
    if op == "Neg":
        return -read(0)
    if (bound := analysis.lower_bound(node)) is not None:
        return read(node.inputs.index(bound[0])).at_least(bound[1])
    if op == "Relu":
        return read(0).at_least(0)
    power = analysis.scalar(node.inputs[1]) if op == "Pow" else {"Sqrt": 0.5, "Reciprocal": -1}.get(op)
    if power not in (2, 0.5, -0.5, -1):
        raise NotANorm
    base = read(0) * read(0) if power == 2 else read(0) if power == -1 else read(0).root()
    return base.inverse() if power < 0 else base
