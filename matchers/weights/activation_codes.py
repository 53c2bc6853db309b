"""Activations that a model rounds to integers, and what remains of that once they stay floats.

x -> QuantizeLinear or DynamicQuantizeLinear -> nodes that only move the codes -> DequantizeLinear

Quantizers drop a Relu or a Clip before a QuantizeLinear, whose range then does its work. So a range that
starts at zero, or whose width is a round number, is kept as a clip, unless no value can lie outside it.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from matchers.graph.constants import sole_number
from matchers.graph.dag import Dag
from matchers.graph.ops import CASTS, GATHERS, MEASURES, REARRANGES, REPEATS, SLICES, op_of, operand, operands
from matchers.lazy.cone import constant_array
from matchers.lazy.elementwise import FLOAT, FLOAT_TYPES, integer_range

Range = tuple[float, float]

BYTES = (ir.DataType.INT8, ir.DataType.UINT8)
QUANTIZE = frozenset({"QuantizeLinear", "com.microsoft.QuantizeLinear"})
DEQUANTIZE = frozenset({"DequantizeLinear", "com.microsoft.DequantizeLinear"})
DYNAMIC = "DynamicQuantizeLinear"
CARRIERS = REARRANGES | REPEATS | SLICES | GATHERS | {"MaxPool"}
"""They do to codes what they would do to the floats."""

_ANY = (-math.inf, math.inf)
_RANGES = {
    **dict.fromkeys(("Softmax", "Sigmoid", "HardSigmoid"), (0.0, 1.0)),
    **dict.fromkeys(("Tanh", "Erf", "Sin", "Cos"), (-1.0, 1.0)),
    **dict.fromkeys(("Relu", "Sqrt", "Exp", "Abs", "Softplus"), (0.0, math.inf)),
}
_KEEP_RANGE = CARRIERS | DEQUANTIZE | {"Dropout", "ReduceMean", "GlobalAveragePool"}
# A longer way is no quantizer's, and following it would take time in the square of its length.
_MOST_CARRIERS = 16


@dataclass(frozen=True)
class Rounding:
    """Where codes come from."""

    quantizer: ir.Node
    carried: tuple[ir.Value, ...]
    """What each node on the way gives."""

    @property
    def is_dynamic(self) -> bool:
        return op_of(self.quantizer) == DYNAMIC

    @property
    def grid(self) -> tuple[ir.Value | None, ir.Value | None]:
        """The scale and the zero point."""
        _, scale, zero = (*(self.quantizer.outputs if self.is_dynamic else self.quantizer.inputs), None)[:3]
        return scale, zero

    def has_grid(self, dag: Dag, scale: ir.Value | None, zero: ir.Value | None) -> bool:
        if self.is_dynamic:
            return (scale, zero) == self.grid
        own = numbers(dag, *self.grid)
        return own is not None and own == numbers(dag, scale, zero)


def number(dag: Dag, value: ir.Value | None) -> float | None:
    return None if value is None else sole_number(constant_array(dag, value, 1))


def numbers(dag: Dag, scale: ir.Value | None, zero: ir.Value | None) -> tuple[float, float] | None:
    """Of a constant grid for a whole tensor of float32."""
    step, origin = number(dag, scale), 0.0 if zero is None else number(dag, zero)
    if scale is None or dag.dtype(scale) != FLOAT or step is None or origin is None:
        return None
    return (step, origin) if 0 < step < math.inf else None


def rounding_of(dag: Dag, codes: ir.Value) -> Rounding | None:
    """None unless they are float32 activations, rounded to integers of 8 or 16 bits on one grid."""
    carried: list[ir.Value] = []
    while (node := codes.producer()) is not None and len(carried) < _MOST_CARRIERS:
        if op_of(node) not in CARRIERS or dag.dtype(codes) != dag.dtype(operands(node)[0]):
            break
        carried.insert(0, codes)
        codes = operands(node)[0]
    if node is None or op_of(node) not in (*QUANTIZE, DYNAMIC) or codes is not node.outputs[0]:
        return None
    x, found = operands(node)[0], Rounding(node, tuple(carried))
    if dag.is_stored(x) or dag.dtype(x) not in (FLOAT, None):
        return None
    is_wide = _code_type(dag, node) in (*BYTES, ir.DataType.INT16, ir.DataType.UINT16)
    return found if found.is_dynamic or (is_wide and numbers(dag, *found.grid)) else None


def _code_type(dag: Dag, quantizer: ir.Node) -> ir.DataType | None:
    if (zero := operand(quantizer, 2)) is not None:
        return dag.dtype(zero)
    return ir.DataType(quantizer.attributes.get_int("output_dtype", 0) or ir.DataType.UINT8)


def clips(dag: Dag) -> dict[ir.Node, Range]:
    """The QuantizeLinear nodes whose range may stand for an activation function, with that range."""
    ranges: dict[ir.Value, Range] = {}
    found: dict[ir.Node, Range] = {}
    of_sizes: set[ir.Value] = set()  # such as an attention's scale

    def of(value: ir.Value) -> Range:
        return ranges.get(value, _ANY) if (fixed := number(dag, value)) is None else (fixed, fixed)

    for node in dag.ordered(dag.graph):
        if not node.outputs or not operands(node) or dag.is_stored(node.outputs[0]):
            continue
        op, (x, *others) = op_of(node), operands(node)
        known = _RANGES.get(op, _ANY)
        if op in MEASURES or all(each in of_sizes or dag.is_stored(each) for each in (x, *others)):
            of_sizes.update(node.outputs)
        elif op in QUANTIZE and rounding_of(dag, node.outputs[0]):
            if clip := _clip(dag, node, known := of(x)):
                known = found[node] = clip
        elif op in _KEEP_RANGE and (op not in DEQUANTIZE or pair_of(dag, node)):
            known = ranges.get(x, _ANY)
        elif op in CASTS and dag.dtype(node.outputs[0]) in FLOAT_TYPES:
            known = of(x)
        elif op == "Where":
            known = min(of(each)[0] for each in others), max(of(each)[1] for each in others)
        elif op == "Add":
            known = of(x)[0] + of(others[0])[0], of(x)[1] + of(others[0])[1]
        elif op == "Pow" and math.isclose(number(dag, others[0]) or 0, 2, rel_tol=1e-6):
            known = 0.0, math.inf
        elif op in ("Mul", "Div", "Reciprocal"):
            is_square = op == "Mul" and _source(dag, x) is _source(dag, others[0])
            known = (0.0, math.inf) if is_square or all(of(each)[0] >= 0 for each in (x, *others)) else _ANY
        ranges.update(dict.fromkeys(node.outputs, known))
    return found


def _clip(dag: Dag, quantizer: ir.Node, known: Range) -> Range | None:
    grid, dtype = numbers(dag, operand(quantizer, 1), operand(quantizer, 2)), _code_type(dag, quantizer)
    assert grid is not None and dtype is not None
    step, zero = grid
    low, high = (step * (code - zero) for code in integer_range(dtype))
    cuts_low, cuts_high = not known[0] >= low - step, not known[1] <= high + step
    is_round = math.isclose(high - low, float(f"{high - low:.3g}"), rel_tol=4 * np.finfo(np.float32).eps)
    is_round &= step != 1  # That is what quantizers give a tensor in which they saw only zeros.
    return (low, high) if (low == 0 and cuts_low) or (is_round and (cuts_low or cuts_high)) else None


def pair_of(dag: Dag, node: ir.Node) -> Rounding | None:
    """For a DequantizeLinear that gives back what was rounded."""
    if op_of(node) not in DEQUANTIZE or node.attributes.get_int("output_dtype", 0) not in (0, FLOAT):
        return None
    found = rounding_of(dag, operands(node)[0])
    return found if found and found.has_grid(dag, operand(node, 1), operand(node, 2)) else None


def _source(dag: Dag, value: ir.Value) -> ir.Value:
    """Each reader of some codes may have a DequantizeLinear of its own."""
    node = value.producer()
    return operands(node)[0] if node is not None and pair_of(dag, node) else value
