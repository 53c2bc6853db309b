"""Embeddings that are dequantized after their Gather.

    Gather(codes, ids) -> Cast -> Sub -> Mul(Gather(scales, ids))    is    Gather(the dequantized table, ids)

as long as every step treats each row alone. The table is then the same steps, run on all rows.
"""

from dataclasses import dataclass, field
from math import prod

import onnx_ir as ir

from matchers.graph.dag import Dag
from matchers.lazy.cone import Cone
from matchers.lazy.elementwise import FLOAT_TYPES
from matchers.lazy.expr import Expr, Reshape, Shape

_RESHAPES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"})
_SCALING = frozenset({"Mul", "Div", "DequantizeLinear"})
_ELEMENTWISE = _SCALING | frozenset(
    {
        "Cast",
        "Add",
        "Sub",
        "Neg",
        "Mod",
        "Floor",
        "BitShift",
        "BitwiseAnd",
        "BitwiseOr",
        "BitwiseXor",
        "Where",
    }
    | {"Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
)
_MOST_NODES = 64


@dataclass(frozen=True)
class Row:
    """A value that holds one row for each index."""

    leading: int
    """How many of its axes count the rows: as many as the indices have, or one."""
    shape: Shape
    """Of one row."""
    scaled: bool = False


@dataclass(eq=False)
class GatheredRows:
    gather: ir.Node
    ids: ir.Value
    count: int
    """Of the tables' rows."""
    rows: dict[ir.Value, Row] = field(default_factory=dict)
    output: ir.Value | None = None


def dequantized_rows(dag: Dag, gather: ir.Node) -> GatheredRows | None:
    """What follows a Gather of codes, up to the float rows. None if it is not all done row by row."""
    table, ids = (*gather.inputs, None)[:2]
    shape = None if table is None else dag.shape(table)
    if ids is None or not dag.rank(ids) or not shape or not shape.is_static():
        return None
    found = GatheredRows(gather, ids, shape.numpy()[0])
    pending = [node for node in dag.ordered(ids.consumers()) if node.graph is gather.graph]
    from_codes: set[ir.Value] = set()
    while pending and len(found.rows) < _MOST_NODES:
        node = pending.pop(0)
        if len(node.outputs) != 1 or (row := _row(dag, node, found)) is None:
            continue
        output = node.outputs[0]
        found.rows[output] = row
        if node is gather or not from_codes.isdisjoint(node.inputs):
            from_codes.add(output)
            is_whole = len(row.shape) == 1 and _has_axes_of(dag, output, ids, row)
            if row.scaled and is_whole and dag.dtype(output) in FLOAT_TYPES:
                found.output = output
        pending = dag.ordered({*pending, *(x for x in output.consumers() if x.graph is gather.graph)})
    return found if found.output is not None else None


def _row(dag: Dag, node: ir.Node, found: GatheredRows) -> Row | None:
    shape, first = dag.shape(node.outputs[0]), node.inputs[0] if node.inputs else None
    if first is None or shape is None or (node.domain and node.op_type != "DequantizeLinear"):
        return None
    if node.op_type == "Gather" and node.inputs[1] is found.ids and dag.is_stored(first):
        table = dag.shape(first)
        if not table or not table.is_static() or node.attributes.get_int("axis", 0) % len(table):
            return None
        return Row(dag.rank(found.ids) or 0, table.numpy()[1:]) if table[0] == found.count else None
    if node.op_type in _RESHAPES:
        return _reshaped(shape, found.rows[first], dag.rank(found.ids) or 0) if first in found.rows else None
    rows = [(x, found.rows[x]) for x in node.inputs if x in found.rows and x is not None]
    others = [x for x in node.inputs if x is not None and x not in found.rows]
    if not rows or not all(dag.is_stored(x) for x in others):
        return None
    leading, scaled = rows[0][1].leading, [row.scaled for _, row in rows]
    # Once the rows are scaled, only their own offsets and a change of type still belong to the table.
    if any(scaled) and node.op_type != "Cast" and (all(scaled) or node.op_type not in ("Add", "Sub")):
        return None
    if any(row.leading != leading or not _alike(dag.shape(x), shape, leading) for x, row in rows):
        return None
    if not _keeps_rows_apart(dag, node, others, leading, len(shape)) or not _is_static(shape[leading:]):
        return None
    is_scaled = any(scaled) or (node.op_type in _SCALING and _scales_floats(dag, node))
    return Row(leading, tuple(int(str(dim)) for dim in shape[leading:]), is_scaled)


def _scales_floats(dag: Dag, node: ir.Node) -> bool:
    return dag.dtype(node.outputs[0]) in FLOAT_TYPES


def _keeps_rows_apart(dag: Dag, node: ir.Node, others: list[ir.Value], leading: int, rank: int) -> bool:
    shapes = [dag.shape(value) for value in others]
    if node.op_type == "Concat":
        return not others and node.attributes.get_int("axis", 0) % rank >= leading
    if node.op_type not in _ELEMENTWISE or None in shapes:
        return False
    sizes = [list(shape) for shape in shapes if shape is not None]
    if node.op_type == "DequantizeLinear" and (not others or any(set(size) - {1} for size in sizes)):
        along_rows = node.attributes.get_int("axis", 1) % rank < leading
        return not along_rows and all(len(size) <= 1 for size in sizes)
    return all(set(size[: max(0, len(size) - (rank - leading))]) <= {1} for size in sizes)


def _reshaped(shape: ir.Shape, row: Row, rank: int) -> Row | None:
    """The row is whatever last axes hold as many elements as before."""
    for leading in dict.fromkeys((rank, 1)):
        rest = shape[leading:]
        if leading <= len(shape) and _is_static(rest):
            sizes = tuple(int(str(dim)) for dim in rest)
            if prod(sizes) == prod(row.shape):
                return Row(leading, sizes, row.scaled)
    return None


def _is_static(dims: object) -> bool:
    return isinstance(dims, tuple | list) and all(isinstance(dim, int) for dim in dims)


def _alike(a: ir.Shape | None, b: ir.Shape, leading: int) -> bool:
    return a is not None and len(a) == len(b) and _same_sizes(a[:leading], b[:leading])


def _has_axes_of(dag: Dag, value: ir.Value, ids: ir.Value, row: Row) -> bool:
    shape, wanted = dag.shape(value), dag.shape(ids)
    return shape is not None and wanted is not None and _same_sizes(shape[: row.leading], wanted[:])


def _same_sizes(a: tuple[int | ir.SymbolicDim, ...], b: tuple[int | ir.SymbolicDim, ...]) -> bool:
    return a == b and all(isinstance(dim, int) or dim.value is not None for dim in a)


class TableCone(Cone):
    """The cone of the dequantized rows, computed for the whole table. It gives [rows, 1, ..., features]."""

    def __init__(self, dag: Dag, found: GatheredRows) -> None:
        assert found.output is not None
        self._found = found
        reshapes = [node for value in found.rows if (node := value.producer()) and node.op_type in _RESHAPES]
        # The sizes of the indices have no part in the table.
        sizes = [x for node in reshapes for x in node.inputs[1:] if x is not None and not dag.is_stored(x)]
        super().__init__(dag, found.output, given=dict.fromkeys([found.ids, *sizes]))

    def _lower(self, node: ir.Node) -> list[Expr]:
        row, data = self._found.rows.get(node.outputs[0]), node.inputs[0] if node.inputs else None
        if row is None or data is None or (node.op_type not in _RESHAPES and node.op_type != "Gather"):
            return super()._lower(node)
        moved = Reshape(self.exprs[data], (self._found.count, *[1] * (row.leading - 1), *row.shape))
        moved.node = node
        return [moved]
