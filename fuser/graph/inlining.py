"""Inlines model-local functions. Inside one, a node has no types, and its attributes may be references."""

from collections.abc import Callable, Collection

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from fuser.errors import FuserError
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
