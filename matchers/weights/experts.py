"""Which nodes likely belong to experts, as a hint for storing their weights. Nothing is proved here."""

import onnx_ir as ir

from matchers.graph.dag import Dag
from matchers.graph.ops import CHOOSERS, MEASURES, operands

_SUMS = frozenset({"Add", "Sum", "ScatterND"})
# What a router's scores pass through. A gate is also reached around its Sigmoid.
_ON_SCORES = CHOOSERS | MEASURES | {"Softmax", "Sigmoid"}
_PRODUCTS_IN_A_ROW, _DEEPEST = 2, 32


def _is_product(node: ir.Node) -> bool:
    return node.op_type in ("Gemm", "Einsum") or "MatMul" in node.op_type


def expert_nodes(dag: Dag) -> set[ir.Node]:
    """The last two products before each Mul that a router's choice reaches, and what it picks for them.

    So are the products of rows that it splits into groups.
    """
    chosen = set[ir.Node]()
    front = {node for node in dag.graph if node.op_type in CHOOSERS}
    for _ in range(_DEEPEST):
        readers = {each for node in front for value in node.outputs for each in value.consumers()} - chosen
        chosen |= readers
        front = {node for node in readers if not _ends_the_choice(dag, node)}
    found = {(node, 0) for node in chosen if node.op_type == "Mul"}
    steps = set(found)
    for _ in range(_DEEPEST):
        makers = (
            (maker, passed + _is_product(maker))
            for node, passed in steps
            if passed < _PRODUCTS_IN_A_ROW
            for value in operands(node)
            if (maker := value.producer()) is not None and maker.op_type not in _ON_SCORES
        )
        steps = set(makers) - found
        found |= steps
    groups = (rows for node in chosen if node.op_type == "Split" for rows in node.outputs)
    grouped = {node for rows in groups for node in rows.consumers() if _is_product(node)}
    return grouped | {node for node, _ in found if _is_product(node) or node in chosen}


def _ends_the_choice(dag: Dag, node: ir.Node) -> bool:
    dtype = dag.dtype(node.outputs[0]) if node.outputs else None
    is_sum = node.op_type in _SUMS and (dtype is None or dtype.is_floating_point())
    return is_sum or _is_product(node) or node.op_type in MEASURES
