"""The `open` pass: layer nodes that are fused already become ours, where the other passes can do better."""

import onnx_ir as ir

from fuser.formats import DOMAIN
from fuser.graph.editing import Editor
from fuser.operators import OPERATORS, is_layer, operator_of, ordinary_shapes
from fuser.operators.checks import type_name
from fuser.operators.layers.expanding import rewrite
from fuser.operators.layers.layer import Layer, Unreadable
from fuser.operators.layers.stock import projecting_attention, standard_attention
from fuser.operators.operator import LayerOperator, Results
from fuser.passes.base import Pass
from fuser.passes.findings import LayerOutcome
from fuser.passes.layers.base import OLDEST_OPSET
from fuser.passes.layers.choosing import STANDARD_ATTENTION
from fuser.results.report import LayerReport, Reason
from matchers.graph.naming import name_of
from matchers.graph.scopes import all_nodes
from matchers.layers.scene import op_of


class OpenLayers(Pass):
    name = "open"

    def run(self, model: ir.Model) -> bool:
        nodes, findings = [node for node in all_nodes(model) if is_layer(node)], self.job.findings
        if not nodes:
            return False
        editor, shapes = Editor(model), ordinary_shapes(model)
        layers = {node: Layer(node, editor.at(node), shapes) for node in nodes}
        written: list[tuple[Layer, Results | None]] = []
        for node, layer in layers.items():
            operator = operator_of(node)
            assert isinstance(operator, LayerOperator)
            if operator.kind in self.job.skip:
                continue
            was = findings.parts.get(node, node.op_type)
            report = LayerReport(operator.kind, name_of(node), "kept", f"already {was}")
            ours = node
            try:
                if (
                    node.domain != DOMAIN
                    and layer.patch.opset >= OLDEST_OPSET
                    and self._gains(layer, operator)
                ):
                    written.append((layer, operator.expand(layer)))
                    ours = next(new for new in layer.patch.nodes if new.domain == DOMAIN)
            except Unreadable as error:
                written.append((layer, None))
                reason = Reason("other-operator", report.node, str(error), "Nothing: it runs as it did.")
                report = LayerReport(report.kind, report.node, "kept", report.description, reason=reason)
            findings.opened(node, ours, operator.kind)
            findings.layers[node] = LayerOutcome(report, was)
        return rewrite(editor, written)

    def _gains(self, layer: Layer, operator: LayerOperator) -> bool:
        profile, dtype = self.job.profile, type_name(layer.dtype)
        if profile.tiled:
            return any(profile.operator(name, dtype) for name in _ours(operator))
        if (support := profile.operator(operator.name, dtype)) is not None and support.cost > 1:
            return True
        if profile.operator(STANDARD_ATTENTION, dtype) is None:
            return False
        return operator is projecting_attention.OPERATOR or (
            operator is standard_attention.OPERATOR and _repeats_keys(layer)
        )


def _ours(operator: LayerOperator) -> list[str]:
    return [
        each.name
        for each in OPERATORS.values()
        if isinstance(each, LayerOperator) and (each.domain, each.kind) == (DOMAIN, operator.kind)
    ]


def _repeats_keys(layer: Layer) -> bool:
    """Whether an Expand or a Tile comes just before the keys."""
    reshape = layer.input(1).producer()
    before = reshape.inputs[0] if reshape is not None and op_of(reshape) == "Reshape" else None
    return before is not None and op_of(before.producer()) in ("Expand", "Tile")
