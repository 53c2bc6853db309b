"""The one table of facts about standard operators, and how a node is read and named.

A walk that passes some operators says which by joining these sets: `RESHAPES | CASTS | {"Neg"}`.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

# Layout: each element of the result is an element of the first input.
RESHAPES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze"})
SAME_ORDER = RESHAPES | {"Identity"}
"""Every element once, in the order that it had."""
REARRANGES = SAME_ORDER | {"Transpose"}
"""Every element once, in any order."""
REPEATS = frozenset({"Expand", "Tile"})
SLICES = frozenset({"Slice", "Split"})
GATHERS = frozenset({"Gather", "GatherElements", "GatherND"})
MOVES = REARRANGES | REPEATS | SLICES | {"Concat"}
"""Where an element goes follows from shapes alone. Concat takes elements from all its inputs."""
SCATTERS = frozenset({"ScatterElements", "ScatterND", "TensorScatter"})

# Elementwise: each element of the result is computed from those at the same place in the inputs.
CASTS = frozenset({"Cast", "CastLike"})
COPIES = CASTS | {"Identity"}
"""The same numbers in the same places, as far as the new type can hold them."""
ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div"})
ORDERINGS = frozenset({"Less", "LessOrEqual", "Greater", "GreaterOrEqual"})
COMPARISONS = ORDERINGS | {"Equal"}
LOGICAL = frozenset({"And", "Or", "Xor"})
BITWISE = frozenset({"BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitShift"})
BROADCASTS = (
    ARITHMETIC | COMPARISONS | LOGICAL | BITWISE | {"Pow", "Mod", "Min", "Max", "Sum", "Mean", "Where"}
)
"""The elementwise operators of several inputs, which broadcast against each other."""
UNPACKS = COPIES | ARITHMETIC | ORDERINGS | BITWISE | {"Neg", "Floor", "Mod", "Where"}
"""The elementwise operators that exporters take codes out of their words with."""

REDUCES = frozenset(
    f"Reduce{kind}"
    for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
)
MEASURES = frozenset({"Shape", "Size"})
"""These read their input's shape, and none of its elements."""
CHOOSERS = frozenset({"TopK", "ArgMax"})
"""These give the places of the largest elements, as a router does."""
CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})
RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
MAYBE_RANDOM = RANDOM | {"Dropout"}
"""An input tells a Dropout whether the model is training."""

NUMPY: dict[str, Callable[..., NDArray[Any]]] = {
    "Add": np.add,
    "Sum": lambda *args: reduce(np.add, args),
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Neg": np.negative,
    "Abs": np.abs,
    "Sign": np.sign,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.rint,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
    "Exp": np.exp,
    "Log": np.log,
    "Tanh": np.tanh,
    "Relu": lambda a: np.maximum(a, a.dtype.type(0)),
    "Min": lambda *args: reduce(np.minimum, args),
    "Max": lambda *args: reduce(np.maximum, args),
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "BitwiseNot": np.invert,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
    "Not": np.logical_not,
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "IsNaN": np.isnan,
    "IsInf": np.isinf,
    "Where": np.where,
}
"""What elementwise operators compute. Div and Pow are those of floats, and no attribute is heeded."""


def op_of(node: ir.Node | None) -> str:
    """A standard node's operator. Any other has its domain in front, and no node has none."""
    return "" if node is None else f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def describe(node: ir.Node) -> str:
    if node.name:
        return f"{node.op_type} node {node.name!r}"
    return f"{node.op_type} node of output {node.outputs[0].name!r}" if node.outputs else node.op_type


def name_of(item: ir.Node | ir.Value) -> str:
    if item.name or isinstance(item, ir.Value):
        return item.name or ""
    return next((value.name for value in item.outputs if value.name), item.op_type)
