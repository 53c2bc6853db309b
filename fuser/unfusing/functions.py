"""Inlines model-local functions. Inside one, a node has no types, and its attributes may be references."""

from collections.abc import Collection

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from fuser import operators
from fuser.errors import FuserError
from matchers.scopes import all_nodes


def inline_low_bit(model: ir.Model) -> None:
    """Inline the functions that hold a low-bit node, or call one that does."""
    chosen: set[ir.OperatorIdentifier] = set()
    while found := {
        key
        for key, function in model.functions.items()
        if key not in chosen
        and any(operators.is_packed(node) or node.op_identifier() in chosen for node in function.all_nodes())
    }:
        chosen |= found
    _inline(model, chosen)


def inline_all(model: ir.Model) -> None:
    _inline(model, set(model.functions))


def _inline(model: ir.Model, chosen: Collection[ir.OperatorIdentifier]) -> None:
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
