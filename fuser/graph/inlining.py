"""Inlines branches, and model-local functions, whose nodes have no types and may refer to attributes."""

from collections.abc import Callable, Collection

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from fuser.errors import FuserError
from fuser.graph.editing import Editor, remove_dead
from matchers.graph.ops import operands
from matchers.graph.scopes import all_nodes


def functions_holding(model: ir.Model, test: Callable[[ir.Node], bool]) -> set[ir.OperatorIdentifier]:
    """The functions that hold such a node, or call one that does."""
    chosen: set[ir.OperatorIdentifier] = set()
    while found := {
        key
        for key, function in model.functions.items()
        if key not in chosen
        and any(test(node) or node.op_identifier() in chosen for node in function.all_nodes())
    }:
        chosen |= found
    return chosen


def inline(model: ir.Model, chosen: Collection[ir.OperatorIdentifier]) -> None:
    if not chosen:
        return
    try:
        InlinePass(criteria=lambda function: function.identifier() in chosen)(model)
    except (ValueError, ir.passes.PassError, ir.passes.InvariantError) as error:
        cause = " ".join(str(error.__cause__ or error).split())
        raise FuserError(f"cannot inline the model's functions: {cause}") from None
    for key in chosen:
        model.functions.pop(key, None)
    used = {node.domain for node in all_nodes(model)} | {domain for domain, _, _ in model.functions}
    for domain in {domain for domain, _, _ in chosen} - used - {""}:
        model.opset_imports.pop(domain, None)


def take_branch(editor: Editor, node: ir.Node, taken: ir.Graph, other: ir.Graph) -> None:
    """Puts the nodes of one branch in the place of their If."""
    graph, patch = node.graph, editor.at(node)
    assert graph is not None
    results, nodes, stored = list(taken.outputs), list(taken), list(taken.initializers.values())
    taken.outputs.clear()
    taken.initializers.clear()
    taken.remove(nodes)
    for value in stored:
        graph.register_initializer(value)
    graph.insert_before(node, nodes)
    for old, result in zip(node.outputs, results, strict=True):
        patch.replace(old, patch.op("Identity", result))
    orphans = operands(node)
    for unread in other.all_nodes():
        orphans += operands(unread)
        for index in range(len(unread.inputs)):
            unread.replace_input_with(index, None)
    graph.remove(node, safe=True)
    remove_dead((), orphans)
