"""The `lower` pass: each of our layer nodes becomes the fastest form that the target has of it."""

import onnx_ir as ir

from fuser.errors import FuserError
from fuser.formats import DOMAIN
from fuser.graph.editing import Editor, drop_unused_imports
from fuser.layers.attention.stock import fallback
from fuser.layers.expanding import cannot_expand, rewrite
from fuser.layers.traits import traits_of
from fuser.operators.checks import type_name
from fuser.operators.layer import Layer, Unreadable
from fuser.operators.operator import LayerOperator, Results
from fuser.passes.base import Pass
from fuser.passes.layers.choosing import operators_for
from fuser.registry import is_layer, operator_of, ordinary_shapes
from matchers.graph.scopes import all_nodes


class LowerLayers(Pass):
    name = "lower"

    def run(self, model: ir.Model) -> bool:
        nodes = [node for node in all_nodes(model) if node.domain == DOMAIN and is_layer(node)]
        if not nodes:
            return False
        editor, shapes = Editor(model), ordinary_shapes(model)
        layers = [Layer(node, editor.at(node), shapes) for node in nodes]
        changed = rewrite(editor, [(layer, self._lowered(layer)) for layer in layers])
        drop_unused_imports(model, [DOMAIN])
        return changed

    def _lowered(self, layer: Layer) -> Results | None:
        """None if the node stays."""
        node, profile, findings = layer.node, self.job.profile, self.job.findings
        own, dtype = operator_of(node), layer.fact(0).dtype or ir.DataType.FLOAT
        assert isinstance(own, LayerOperator)
        for operator in operators_for(node, dtype, profile, layer.patch.opset, traits_of(node, layer.shapes)):
            try:
                if operator.emit is not None and fallback.is_needed(node, profile):
                    results: Results | None = fallback.with_fallback(layer, operator.emit, profile)
                else:
                    results = None if operator.emit is None else operator.emit(layer)
            except Unreadable as error:
                if self.job.shared_cache and own.kind == "attention":
                    raise FuserError(f"--shared-cache cannot be applied: {error}") from None
                continue
            if results is not None:
                findings.heirs[node] = next(
                    new for new in reversed(layer.patch.nodes) if operator.describes(new)
                )
            if (support := profile.operator(operator.name, type_name(dtype))) and (
                version := support.version
            ):
                findings.versions.append(version)
            return results
        try:
            return own.expand(layer)
        except Unreadable as error:
            raise cannot_expand(node, error) from None
