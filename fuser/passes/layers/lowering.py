"""Writes our layer nodes in other operators: the fastest that the target has, or standard ones."""

import onnx_ir as ir

from fuser.contracts.outcomes import PassResult
from fuser.contracts.passes import Pass
from fuser.errors import FuserError
from fuser.formats import DOMAIN
from fuser.graph.editing import Editor, drop_unused_imports, remove_dead
from fuser.operators.checks import type_name
from fuser.operators.layer import Layer, Results, Unreadable, replace_layers
from fuser.operators.operator import CompositeOperator, LayerOperator
from fuser.registry import OPERATORS, infer_shapes, kind_of, layer_nodes, operator_of, ordinary_shapes
from matchers.graph.ops import describe
from matchers.graph.scopes import all_nodes


class LowerLayers(Pass):
    def run(self, model: ir.Model) -> PassResult:
        nodes = {node: operator for node, operator in layer_nodes(model).items() if node.domain == DOMAIN}
        if not nodes:
            return PassResult()
        editor, shapes = Editor(model), ordinary_shapes(model)
        written, replaced_by, versions = [], {}, []
        for node, ours in nodes.items():
            layer = Layer(node, editor.at(node), shapes)
            dtype = layer.fact(0).dtype or ir.DataType.FLOAT
            operator, results = self._lowered(layer, ours, dtype)
            written.append((layer, results))
            if operator is None:
                continue
            if results is not None:
                replaced_by[node] = next(filter(operator.describes, reversed(layer.patch.nodes)))
            if (support := self.job.profile.operator(operator.name, type_name(dtype))) and support.version:
                versions.append(support.version)
        changed = replace_layers(editor, written, OPERATORS)
        drop_unused_imports(model, [DOMAIN])
        return PassResult(changed, replaced_by=replaced_by, versions=versions)

    def _lowered(
        self, layer: Layer, ours: LayerOperator, dtype: ir.DataType
    ) -> tuple[LayerOperator | None, Results | None]:
        """The operator (None for standard ones), and the results (None if the node stays)."""
        kind, backend = kind_of(ours), self.job.backend.layers
        traits = kind.traits(layer.node, layer.shapes)
        for operator in kind.operators_for(backend, layer.node, dtype, layer.patch.opset, traits):
            try:
                return operator, None if operator.emit is None else kind.write(self.job, layer, operator)
            except Unreadable:
                continue
        return None, _expanded(layer, ours)


def expand_layers(model: ir.Model, *, foreign: bool) -> int:
    """Writes our layer nodes in standard operators, and with `foreign` onnxruntime's too. Gives their number.

    One of onnxruntime's that uses what is not covered stays. One of ours that does is an error.
    """
    count, opset = sum(node.domain == DOMAIN for node in layer_nodes(model)), model.opset_imports.get("", 0)
    for ours in (False, True)[not foreign :]:
        nodes = {
            node: operator
            for node, operator in layer_nodes(model).items()
            if (node.domain == DOMAIN) == ours and not operator.is_standard(opset)
        }
        if not nodes:
            continue
        editor, shapes = Editor(model), ordinary_shapes(model)
        layers = [Layer(node, editor.at(node), shapes) for node in nodes]
        written = [(layer, _expanded(layer, nodes[layer.node])) for layer in layers]
        count += sum(results is not None for _, results in written if not ours)
        replace_layers(editor, written, OPERATORS)
    return count


def _expanded(layer: Layer, operator: LayerOperator) -> Results | None:
    try:
        return operator.expand(layer)
    except Unreadable as error:
        if operator.domain != DOMAIN:
            return None
        raise FuserError(f"cannot write {describe(layer.node)} in standard operators: {error}") from None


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
