"""What an integer product computes in floats, and which parts of a model round activations to serve one.

Every spelling is `(a - its zero point) @ (b - its zero point)`, times some factors. Those are inputs of the
node, or else follow it as Cast -> Mul -> Mul. Among them is the scale of each operand that is rounded as the
model runs. The others are constant, and together they are the weight's scale.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import networkx as nx
import numpy as np
import onnx_ir as ir

from matchers.graph.dag import Dag, sole_reader
from matchers.graph.ops import CASTS, MEASURES, REARRANGES, op_of, operand, operands
from matchers.graph.scopes import all_nodes
from matchers.lazy.cone import constant_array
from matchers.lazy.elementwise import FLOAT
from matchers.lazy.expr import Array
from matchers.weights.activation_codes import (
    BYTES,
    CARRIERS,
    DEQUANTIZE,
    DYNAMIC,
    QUANTIZE,
    number,
    numbers,
    rounding_of,
)
from matchers.weights.row_products import match_row_product


class Spelling(NamedTuple):
    """An operator's float counterpart, and where its inputs are. -1 is for one that it does not have."""

    op: str
    codes: tuple[int, int] = (0, 1)
    scales: tuple[int, int] = (-1, -1)
    zeros: tuple[int, int] = (2, 3)
    bias: int = -1
    result: int = -1
    """The scale to which the result is rounded. Its zero point follows."""


SPELLINGS = {
    "MatMulInteger": Spelling("MatMul"),
    "ConvInteger": Spelling("Conv"),
    "QLinearMatMul": Spelling("MatMul", (0, 3), (1, 4), (2, 5), result=6),
    "com.microsoft.QGemm": Spelling("Gemm", (0, 3), (1, 4), (2, 5), bias=6, result=7),
    "com.microsoft.MatMulIntegerToFloat": Spelling("MatMul", scales=(2, 3), zeros=(4, 5), bias=6),
    "com.microsoft.DynamicQuantizeMatMul": Spelling("MatMul", scales=(-1, 2), zeros=(-1, 3), bias=4),
    "com.microsoft.QAttention": Spelling("Attention", scales=(3, 4), zeros=(6, 7), bias=2),
}
_CONVOLUTIONS = ("Conv", "ConvTranspose", "QLinearConv")
_MOST_FACTORS = 8
# No weight is fused in an older model.
_OLDEST_OPSET = 11


@dataclass(frozen=True)
class Operand:
    value: ir.Value
    scale: ir.Value | None = None
    """None for a weight, and for floats."""
    zero: ir.Value | None = None


@dataclass(frozen=True, eq=False)
class IntegerProduct:
    node: ir.Node
    spelling: Spelling
    operands: Sequence[Operand]
    weight: int | None
    """Which operand is constant, if one is."""
    scale: Array
    """It broadcasts against the weight, as `zero` does. Without a weight it is one factor of the result."""
    zero: Array
    bias: ir.Value | Array | None
    """One of integers is given as the floats that it stands for."""
    output: ir.Value


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    return None if index < 0 else operand(node, index)


def match_product(dag: Dag, node: ir.Node) -> IntegerProduct | None:
    if (spelling := SPELLINGS.get(op_of(node))) is None or match_row_product(node):
        return None
    codes = [value for index in spelling.codes if (value := operand(node, index)) is not None]
    scales, zeros = ([input_at(node, index) for index in at] for at in (spelling.scales, spelling.zeros))
    stored = [side for side, value in enumerate(codes) if dag.is_stored(value)]
    if len(codes) < 2 or len(stored) > 1 or (spelling.op in ("Conv", "Attention") and stored != [1]):
        return None
    weight = stored[0] if stored else None
    sides = [
        Operand(value) if side == weight or spelling.zeros[side] < 0 else _rounded(dag, value, *grid)
        for side, (value, *grid) in enumerate(zip(codes, scales, zeros, strict=True))
    ]
    channels = _Channels.of(dag, node, spelling, codes, weight)
    if channels is None or not all(sides) or (weight is not None and spelling.zeros[weight] < 0):
        return None
    found = list(filter(None, sides))
    factors = _Factors(dag, [each.scale for each in found if each.scale is not None], channels)
    output, bias = node.outputs[0], input_at(node, spelling.bias)
    if any(scales):
        if not all(factors.take(scale, flat=True) for scale in filter(None, scales)):
            return None
    elif (tail := _tail(dag, output, factors)) is None:
        return None
    else:
        output, bias = tail
    zero = (
        np.zeros(())
        if weight is None or (given := zeros[weight]) is None
        else channels.read(given, flat=True)
    )
    if factors.missing or zero is None or not np.isfinite(scale := factors.of_weight()).all():
        return None
    floats: ir.Value | Array | None = bias
    if bias is not None and dag.dtype(bias) == ir.DataType.INT32:
        if factors.is_dynamic or (floats := constant_array(dag, bias, channels.count)) is None:
            return None
        floats = (floats * channels.along_result(factors.product)).astype(np.float32)
    scale, zero = (channels.along_weight(each).astype(np.float32) for each in (scale, zero))
    return IntegerProduct(node, spelling, found, weight, scale, zero, floats, output)


def _rounded(dag: Dag, codes: ir.Value, scale: ir.Value | None, zero: ir.Value | None) -> Operand | None:
    """A node may list its scales in any order, so they count only for codes of unknown origin."""
    rounding = rounding_of(dag, codes)
    if rounding and rounding.has_grid(dag, rounding.grid[0], zero):
        return Operand(codes, rounding.grid[0], zero)
    return Operand(codes, scale, zero) if numbers(dag, scale, zero) else None


@dataclass(frozen=True)
class _Channels:
    """The weight's axis that is not summed over."""

    dag: Dag
    count: int = 1
    after_in_weight: int = 0
    after_in_result: int = 0
    """How many axes follow it."""
    rank: int = 1
    """The least that the result can have."""

    @staticmethod
    def of(
        dag: Dag, node: ir.Node, spelling: Spelling, codes: Sequence[ir.Value], side: int | None
    ) -> "_Channels | None":
        rank = dag.rank(node.outputs[0]) or int(side is not None)
        if side is None:
            return _Channels(dag, rank=rank)
        weight, shape = codes[side], dag.shape(codes[side])
        if (
            not dag.is_constant(weight)
            or dag.dtype(weight) not in BYTES
            or not shape
            or not shape.is_static()
        ):
            return None
        sizes = shape.numpy()
        if spelling.op == "Conv":
            found = _Channels(dag, sizes[0], len(sizes) - 1, len(sizes) - 2, len(sizes))
            return found if _is_a_product(node, sizes[2:]) else None
        if len(sizes) != 2 or not prod(sizes) or (not side and rank < 2):
            return None
        axis = side ^ bool(node.attributes.get_int("transB" if side else "transA", 0))
        return _Channels(dag, sizes[axis], 1 - axis, 1 - side, rank)

    def read(self, value: ir.Value, *, flat: bool) -> Array | None:
        """One number or one for each channel: in a `flat` list, or else as it would meet the result."""
        array = constant_array(self.dag, value, self.count)
        if array is None or array.ndim > max(self.rank, flat) or array.size not in (1, self.count):
            return None
        is_aligned = array.shape[::-1][self.after_in_result : self.after_in_result + 1] == (self.count,)
        fits = array.size == 1 or is_aligned or (flat and array.ndim == 1)
        return array.astype(np.float64).ravel() if fits else None

    def along_weight(self, values: Array) -> Array:
        return values.reshape((-1, *[1] * self.after_in_weight) if values.size > 1 else ())

    def along_result(self, values: Array) -> Array:
        return values.reshape((-1, *[1] * self.after_in_result) if values.size > 1 else ())


def _is_a_product(conv: ir.Node, kernel: Sequence[int]) -> bool:
    """Whether its windows are rows of its input: it has one dimension, or they do not overlap."""
    strides = conv.attributes.get_ints("strides", [1] * len(kernel))
    are_rows = len(kernel) == 1 or prod(kernel) == 1 or tuple(kernel) == tuple(strides)
    return are_rows and conv.attributes.get_int("group", 1) == 1


class _Factors:
    def __init__(self, dag: Dag, scales: Sequence[ir.Value], channels: _Channels) -> None:
        """`scales` are those of the activations."""
        self._dag, self._channels = dag, channels
        self._static = prod(number(dag, scale) or 1.0 for scale in scales)
        self.missing = [scale for scale in scales if not dag.is_constant(scale)]
        self.is_dynamic = bool(self.missing)
        self.product: Array = np.ones(1)
        """Of the constant ones."""

    def take(self, factor: ir.Value, *, flat: bool = False) -> bool:
        """Takes all that it is a product of, or nothing."""
        parts, missing, product = [factor], list(self.missing), self.product
        for part in parts:
            node = part.producer()
            if len(parts) > _MOST_FACTORS or self._dag.dtype(part) != FLOAT:
                return False
            if part in missing:
                missing.remove(part)
            elif (array := self._channels.read(part, flat=flat)) is not None:
                product = product * array
            elif node is not None and op_of(node) == "Mul":
                parts += operands(node)
            else:
                return False
        self.missing, self.product = missing, product
        return True

    def of_weight(self) -> Array:
        return self.product / self._static


def _tail(dag: Dag, sums: ir.Value, factors: _Factors) -> tuple[ir.Value, ir.Value | None] | None:
    """The last value, and the bias, of: sums -> [Add] -> Cast -> Muls."""

    def other(node: ir.Node, value: ir.Value) -> ir.Value:
        return operands(node)[node.inputs[0] is value]

    node, bias = sole_reader(sums), None
    if node is not None and op_of(node) == "Add":
        bias, node = other(node, sums), sole_reader(node.outputs[0])
        if not dag.is_constant(bias):
            return None
    if node is None or op_of(node) != "Cast" or dag.dtype(last := node.outputs[0]) != FLOAT:
        return None
    while (
        (node := sole_reader(last)) is not None and op_of(node) == "Mul" and factors.take(other(node, last))
    ):
        last = node.outputs[0]
    return last, bias


@dataclass(frozen=True)
class IntegerParts:
    """The parts of a model that are joined to a product of rounded activations and a quantized weight.

    They end at the codes that a statically quantized convolution reads and gives, as that stays in integers.
    """

    nodes: frozenset[ir.Node]
    products: Sequence[IntegerProduct]
    count: int
    """Of the products with a weight, in any spelling."""


def may_round(model: ir.Model) -> bool:
    """A quick look, without which there are no such parts."""
    return any(op_of(node) in (*SPELLINGS, *QUANTIZE, DYNAMIC) for node in all_nodes(model))


def integer_parts(dag: Dag) -> IntegerParts:
    nodes = dag.ordered(dag.graph)
    products = {node: found for node in nodes if (found := match_product(dag, node))}
    weighted = [
        node
        for node in nodes
        if (products[node].weight is not None if node in products else _is_between_pairs(dag, node))
    ]
    if not weighted or dag.opset < _OLDEST_OPSET:
        return IntegerParts(frozenset(), (), 0)
    kept = {value for node in nodes if node.op_type in _CONVOLUTIONS for value in _codes_around(node)}
    joined: nx.Graph[ir.Node] = nx.Graph()
    joined.add_nodes_from(nodes)
    for node in (node for node in nodes if node.op_type not in MEASURES):
        values = (x for x in operands(node) if x not in kept and not dag.is_stored(x))
        joined.add_edges_from((source, node) for x in values if (source := x.producer()) is not None)
    parts = (part for part in nx.connected_components(joined) if not part.isdisjoint(weighted))
    inside = frozenset(
        node for part in parts for node in part if kept.isdisjoint(node.outputs) or node in products
    )
    return IntegerParts(inside, [found for node, found in products.items() if node in inside], len(weighted))


def _is_between_pairs(dag: Dag, node: ir.Node) -> bool:
    """Whether it is a float product of two dequantized operands, of which one is constant."""
    if op_of(node) not in ("MatMul", "Gemm", "com.microsoft.FusedMatMul", "com.microsoft.Attention"):
        return False
    codes = [x for value in operands(node)[:2] if (x := _dequantized(value)) is not None]
    has_weight = any(dag.is_constant(x) and (dag.dtype(x) or FLOAT).is_integer() for x in codes)
    return has_weight and any(rounding_of(dag, x) for x in codes)


def _dequantized(value: ir.Value) -> ir.Value | None:
    for _ in range(_MOST_FACTORS):
        if (node := value.producer()) is None or op_of(node) not in REARRANGES | CASTS | DEQUANTIZE:
            break
        if (value := operands(node)[0]) and op_of(node) in DEQUANTIZE:
            return value
    return None


def _codes_around(conv: ir.Node) -> list[ir.Value]:
    x, y = operands(conv)[0], conv.outputs[0]
    if conv.op_type != "QLinearConv":
        if (codes := _dequantized(x)) is None:
            return []
        if (after := sole_reader(y)) is not None and after.op_type in ("Relu", "Clip"):
            y = after.outputs[0]
        found = [node.outputs[0] for node in y.consumers() if op_of(node) in QUANTIZE] + [codes]
    else:
        found = [y, x]
    while (node := found[-1].producer()) is not None and op_of(node) in CARRIERS:
        found.append(operands(node)[0])
    return found
