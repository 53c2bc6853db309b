"""Replaces layer nodes by their expansions."""

from collections.abc import Sequence

import onnx_ir as ir

from fuser.errors import FuserError
from fuser.formats import DOMAIN
from fuser.graph.editing import Editor, remove_dead
from fuser.operators.layer import Layer, Unreadable
from fuser.operators.operator import CompositeOperator, LayerOperator, Results
from fuser.registry import infer_shapes, operator_of, ordinary_shapes
from matchers.graph.naming import describe
from matchers.graph.scopes import all_nodes


def expand_layers(model: ir.Model, *, foreign: bool) -> int:
    """Writes our layer nodes in standard operators, and with `foreign` onnxruntime's too. Gives their number.

    One of onnxruntime's that uses what is not covered stays. One of ours that does is an error.
    """
    count = sum(node.domain == DOMAIN for node in _layer_nodes(model))
    for ours in (False, True)[not foreign :]:
        nodes = {
            node: operator
            for node, operator in _layer_nodes(model).items()
            if (node.domain == DOMAIN) == ours
        }
        if not nodes:
            continue
        editor, shapes = Editor(model), ordinary_shapes(model)
        written: list[tuple[Layer, Results | None]] = []
        for node, operator in nodes.items():
            layer = Layer(node, editor.at(node), shapes)
            try:
                written.append((layer, operator.expand(layer)))
                count += not ours
            except Unreadable as error:
                if ours:
                    raise cannot_expand(node, error) from None
                written.append((layer, None))
        rewrite(editor, written)
    return count


def separate_composites(model: ir.Model) -> dict[ir.Node, str]:
    """Gives each new node, with the operator that it was a part of."""
    found = {
        node: operator
        for node in all_nodes(model)
        if isinstance(operator := operator_of(node), CompositeOperator)
    }
    if not found:
        return {}
    editor, shapes, parts = Editor(model), infer_shapes(model), {}
    for node, operator in found.items():
        layer = Layer(node, editor.at(node), shapes)
        try:
            results = operator.separate(layer)
        except Unreadable as error:
            raise FuserError(f"{describe(node)}: {error}") from None
        for old, new in zip(node.outputs, filter(None, results), strict=True):
            layer.patch.replace(old, new)
        parts.update(dict.fromkeys(layer.patch.nodes, node.op_type))
    remove_dead(found)
    return parts


def _layer_nodes(model: ir.Model) -> dict[ir.Node, LayerOperator]:
    """Those that are not standard ONNX."""
    found = ((node, operator_of(node)) for node in all_nodes(model))
    return {
        node: operator
        for node, operator in found
        if isinstance(operator, LayerOperator) and not operator.is_standard(model.opset_imports.get("", 0))
    }


def cannot_expand(node: ir.Node, error: Unreadable) -> FuserError:
    return FuserError(f"cannot write {describe(node)} in standard operators: {error}")


def rewrite(editor: Editor, written: Sequence[tuple[Layer, Results | None]]) -> bool:
    """Puts each layer's results in the place of its node.

    Without results, what was written for it goes again.
    """
    for layer, results in written:
        fused = [node for node in layer.patch.nodes if operator_of(node) is not None]
        if results is not None and fused:
            layer.patch.inherit(fused[-1])
        for index, (old, new) in enumerate(zip(layer.node.outputs, results or (), strict=False)):
            if new is not None and layer.is_read(index):
                layer.patch.replace(
                    old, new if new.producer() in layer.patch.nodes else layer.patch.op("Identity", new)
                )
    replaced = [layer.node for layer, results in written if results is not None]
    remove_dead(
        [*replaced, *(node for layer, _ in written for node in layer.patch.nodes)], editor.constants()
    )
    return bool(replaced)
