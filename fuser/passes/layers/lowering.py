"""Writes our layer nodes in other operators: the fastest that the target has, or standard ones."""

import onnx_ir as ir

from fuser.contracts.outcomes import PassResult
from fuser.contracts.passes import Pass
from fuser.formats import DOMAIN
from fuser.graph.editing import Editor, drop_unused_imports
from fuser.operators.checks import type_name
from fuser.operators.layer import Layer, Results, Unreadable, replace_layers
from fuser.operators.operator import LayerOperator
from fuser.registry import OPERATORS, kind_of, layer_nodes, ordinary_shapes
from fuser.unfusing import expanded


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
        return None, expanded(layer, ours)
