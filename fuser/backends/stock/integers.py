"""Gives the 8-bit products that were rounded for it to onnxruntime's integer kernel."""

import onnx_ir as ir

from fuser.contracts.outcomes import PassResult
from fuser.contracts.passes import Pass
from fuser.graph.editing import Editor, remove_dead
from fuser.operators.lowbit import matmul_nbits
from fuser.operators.row_products import as_columns, multiply_rows, round_rows
from fuser.registry import infer_shapes, read
from fuser.targets import Profile
from matchers.graph.ops import operands
from matchers.graph.scopes import all_nodes
from matchers.weights.row_products import OPERATOR, mixed_rank

_MOVE = f"as {OPERATOR}, with one scale for each column, and one for each row of mixed activations"


def has_integer_product(profile: Profile) -> bool:
    support = profile.operator(OPERATOR, "float32")
    return support is not None and support.cost < 1


def takes_integers(profile: Profile, node: ir.Node) -> bool:
    """Activations that are not mixed would lose too much with one scale for a whole row."""
    is_mixed = matmul_nbits.OPERATOR.describes(node) and mixed_rank(operands(node)[0]) is not None
    return is_mixed and has_integer_product(profile)


class MultiplyIntegers(Pass):
    def run(self, model: ir.Model) -> PassResult:
        nodes = [node for node in all_nodes(model) if takes_integers(self.job.profile, node)]
        if not nodes:
            return PassResult()
        editor, types, replaced = Editor(model), infer_shapes(model).types, {}
        rows: dict[tuple[ir.Graph | None, ir.Value], tuple[ir.Value, ir.Value]] = {}
        for packed in [packed for node in nodes for packed in read(node, types) or ()]:
            if (columns := as_columns(packed)) is None:
                continue
            node, patch = packed.node, editor.at(packed.node)
            if (key := (node.graph, packed.input)) not in rows:
                rows[key] = round_rows(patch, packed.input, mixed_rank(packed.input) or 0)
            replaced[node], y = multiply_rows(patch, self.job.spool, rows[key], columns)
            patch.inherit(replaced[node])
            patch.replace(packed.output, y if packed.bias is None else patch.op("Add", y, packed.bias))
        remove_dead(replaced)
        return PassResult(bool(replaced), replaced_by=replaced, merged=dict.fromkeys(replaced, _MOVE))
