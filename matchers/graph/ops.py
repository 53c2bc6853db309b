"""The one table of facts about standard operators, and how a node is read and named.

A walk that passes some operators says which by joining these sets: `RESHAPES | CASTS | {"Neg"}`.
"""

import onnx_ir as ir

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
CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})
RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
"""Dropout is not among them, since it is random only while a model trains."""


def op_of(node: ir.Node | None) -> str:
    """A standard node's operator. Any other has its domain in front, and no node has none."""
    return "" if node is None else f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]
