"""An activation is a function of one float, so it is identified by evaluating it over the whole range.

x -> Sigmoid -> Mul(x, .) -> Mul(up)      becomes      Activation(x, up)
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from matchers.graph.ops import CASTS, SLICES, op_of, operands
from matchers.graph.refusals import Refusal
from matchers.graph.regions import Region
from matchers.layers.activation.curves import OPERATORS, PROBES, Curve, grid, identify
from matchers.layers.analysis import FLOATS, Analysis, escaped
from matchers.lazy.expr import Array
from matchers.shapes.moves import slice_bounds

Named = Callable[[ir.Node], Curve | None]
"""The activation that one fused node computes from its only input."""

CURVED = frozenset({"Sigmoid", "Tanh", "Erf", "Exp", "Relu", "Max", "Clip", "Where"})
# The search stops at these, so that a long chain of elementwise steps is not walked again for each of them.
# A sigmoid that clips its argument and chooses between two exponentials nests three curves, and a GELU that
# spells erf as a polynomial has about 25 nodes.
_MOST_NESTED, _MOST_STEPS = 3, 40


@dataclass(frozen=True, eq=False)
class Activation:
    region: Region
    curve: Curve
    x: ir.Value
    up: ir.Value | None = None
    halves: int = 0
    """1 if the last axis of x holds the gate and then `up`, and 2 for the other order."""


@dataclass(frozen=True)
class _Sampled:
    """A function of x on the grid, times the gate's other factor if it has met that."""

    points: Array
    up: ir.Value | None = None
    nodes: frozenset[ir.Node] = frozenset()
    """Those that compute it from x."""
    nested: int = 0
    """The most curved operators on any path from x."""


_Step = Callable[[ir.Node, Mapping[ir.Value, _Sampled]], list[_Sampled] | None]


def is_curved(named: Named, node: ir.Node) -> bool:
    return op_of(node) in CURVED or named(node) is not None


def match_activation(analysis: Analysis, anchor: ir.Node, named: Named) -> Activation | None:
    """None if the anchor is something else, such as a lone Sigmoid, or the Exp of a softmax."""
    refusal = None
    through = partial(_is_pointwise, analysis, named)
    for x in analysis.ancestors(anchor.outputs[0], through, 8):
        if x is anchor.outputs[0] or (dtype := analysis.dtype(x)) not in FLOATS or analysis.dims(x) is None:
            continue
        assert dtype is not None
        step = partial(_step, analysis, named, x)
        with np.errstate(all="ignore"):
            probed = analysis.sweep(anchor.graph, x, _Sampled(PROBES), step)
            for y in reversed(probed):
                # A constant of one element can still add axes.
                is_alike = analysis.dtype(y) == dtype and analysis.dims(y) == analysis.dims(x)
                if anchor not in probed[y].nodes or not is_alike:
                    continue
                few = probed[y].points.astype(np.float64)
                if identify(PROBES, few, dtype) is None and (refusal or not _unnamed(anchor, PROBES, few)):
                    continue
                region = Region(analysis.dag.ordered(probed[y].nodes), [y])
                points, values = _on_the_grid(analysis, region, x, dtype, step)
                if (curve := identify(points, values, dtype)) is None:
                    refusal = refusal or _unnamed(anchor, points, values)
                elif (value := region.escape()) is not None:
                    refusal = escaped(value)
                else:
                    return _with_halves(analysis, Activation(region, curve, x, probed[y].up))
    if refusal is not None:
        raise refusal
    return None


def _on_the_grid(
    analysis: Analysis, region: Region, x: ir.Value, dtype: ir.DataType, step: _Step
) -> tuple[Array, Array]:
    """Points over the whole range of x, and the region's result at each."""
    points = grid(
        dtype, [number for value in region.inputs if (number := analysis.scalar(value)) is not None]
    )
    known = {x: _Sampled(points)}
    for node in region.nodes:
        known.update(zip(node.outputs, step(node, known) or (), strict=False))
    return points, known[region.outputs[0]].points.astype(np.float64)


def _unnamed(anchor: ir.Node, x: Array, y: Array) -> Refusal | None:
    """Only what rises like x and dies away below 0 is worth a line in the report."""
    large = (np.abs(x) > 11) & (np.abs(x) < 13)
    is_like_relu = np.allclose(y[large], np.maximum(x[large], 0), rtol=0, atol=0.5)
    if is_like_relu and op_of(anchor) not in ("Clip", "Max", "Where"):
        return Refusal("other-function", anchor, "it is none of SiLU, GELU, ReLU and squared ReLU")
    return None


def _is_pointwise(analysis: Analysis, named: Named, node: ir.Node) -> bool:
    op = op_of(node)
    if op in CASTS | {"Dropout"}:
        return analysis.is_copy(node) or (op == "Cast" and _is_switch(analysis, node))
    return named(node) is not None or (op in OPERATORS and not node.attributes)


def _is_switch(analysis: Analysis, cast: ir.Node) -> bool:
    return analysis.dtype(operands(cast)[0]) == ir.DataType.BOOL and analysis.dtype(cast.outputs[0]) in FLOATS


def _step(
    analysis: Analysis, named: Named, x: ir.Value, node: ir.Node, known: Mapping[ir.Value, _Sampled]
) -> list[_Sampled] | None:
    read = [known[value] for value in operands(node) if value in known]
    nodes = frozenset([node]).union(*(each.nodes for each in read))
    nested = is_curved(named, node) + max(each.nested for each in read)
    if nested > _MOST_NESTED or len(nodes) > _MOST_STEPS or not _is_pointwise(analysis, named, node):
        return None
    op, arguments, ups = op_of(node), [], []
    for value in node.inputs[:1] if analysis.is_copy(node) else node.inputs:
        argument: Any = None
        if value is not None and value in known:
            argument = known[value].points
            ups += [up] if (up := known[value].up) else []
        elif value is not None and (argument := analysis.scalar(value)) is None:
            if op != "Mul" or not analysis.always_alike(value, x):
                return None
            argument = 1.0
            ups.append(value)
        arguments.append(argument)
    # The gate's other factor may only be multiplied on, and only once.
    keeps_factor = op == "Mul" or (op == "Div" and not getattr(known.get(operands(node)[1]), "up", None))
    if len(ups) > 1 or (ups and not keeps_factor):
        return None
    points = np.asarray((named(node) or OPERATORS[op])(*arguments))
    points = points.astype(np.float64) if op in CASTS else points
    return [_Sampled(points, ups[0] if ups else None, nodes, nested)]


def _with_halves(analysis: Analysis, found: Activation) -> Activation:
    """Where the gate and its factor are the halves of one tensor, the node reads that tensor itself."""
    if found.up is None:
        return found
    gate, up = _half(analysis, found.x), _half(analysis, found.up)
    if gate is None or up is None or gate[0] is not up[0] or gate[1] == up[1]:
        return found
    cuts = [node for value in (found.x, found.up) if (node := value.producer()) is not None]
    region = Region.of(analysis.dag, [*cuts, *found.region.nodes], found.region.outputs)
    if region.escape() is not None or any(cut.graph is not region.nodes[-1].graph for cut in cuts):
        return found
    return Activation(region, found.curve, gate[0], None, 1 + gate[1])


def _half(analysis: Analysis, value: ir.Value) -> tuple[ir.Value, int] | None:
    """The tensor whose last axis this is the first (0) or the second (1) half of."""
    node = value.producer()
    if node is None or op_of(node) not in SLICES:
        return None
    whole = operands(node)[0]
    dims, own = analysis.exact.fact(whole).dims, analysis.exact.fact(value).dims
    if not dims or not own or not isinstance(own[-1], int) or dims != (*own[:-1], 2 * own[-1]):
        return None
    if op_of(node) == "Split":
        return (whole, node.outputs.index(value)) if len(node.outputs) == 2 else None
    start = slice_bounds(cut[1], 0, dims[-1])[0] if (cut := analysis.cut(node)) else None
    return (whole, int(start != 0)) if start in (0, own[-1]) else None
