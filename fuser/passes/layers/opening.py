"""The `open` pass: layer nodes that are fused already become ours, where the other passes can do better."""

from dataclasses import replace

import onnx_ir as ir

from fuser.formats import DOMAIN
from fuser.graph.editing import Editor, drop_unused_imports
from fuser.layers.attention.stock import projecting_attention, standard_attention
from fuser.layers.attention.stock.fallback import take_fallbacks
from fuser.layers.expanding import rewrite
from fuser.layers.traits import traits_of
from fuser.operators.checks import type_name
from fuser.operators.layer import Layer, Unreadable
from fuser.operators.operator import LayerOperator, Results
from fuser.passes.base import Pass
from fuser.passes.findings import LayerOutcome
from fuser.passes.layers.base import OLDEST_OPSET
from fuser.passes.layers.node_checking import ConversionCheck
from fuser.registry import OPERATORS, is_layer, operator_of, ordinary_shapes
from fuser.results.report import LayerReport, Reason
from fuser.targets import STANDARD_ATTENTION, LayerForm
from matchers.graph.constants import constant_tensor
from matchers.graph.naming import name_of
from matchers.graph.scopes import all_nodes
from matchers.layers.analysis import op_of

_ADVICE = "Nothing: it runs as it did. Please report the model, and your release of onnxruntime."


class OpenLayers(Pass):
    name = "open"

    def run(self, model: ir.Model) -> bool:
        reopens = self.job.profile.tiled and "attention" not in self.job.skip
        changed = reopens and take_fallbacks(model)
        nodes, findings = [node for node in all_nodes(model) if is_layer(node)], self.job.findings
        if not nodes:
            return changed
        editor, shapes, checker = Editor(model), ordinary_shapes(model), ConversionCheck()
        layers = {node: Layer(node, editor.at(node), shapes) for node in nodes}
        written: list[tuple[Layer, Results | None]] = []
        for node, layer in layers.items():
            operator = operator_of(node)
            assert isinstance(operator, LayerOperator)
            if operator.kind in self.job.skip:
                continue
            was = findings.parts.get(node, node.op_type)
            report = LayerReport(operator.kind, name_of(node), "kept", f"already {was}")
            results = None
            if node.domain != DOMAIN and layer.patch.opset >= OLDEST_OPSET:
                results, report = self._checked(layer, operator, checker, report)
                written.append((layer, results))
            findings.opened(node, node if results is None else _ours_in(layer), operator.kind)
            findings.layers[node] = LayerOutcome(report, was)
        changed |= rewrite(editor, written)
        drop_unused_imports(model, [DOMAIN])
        return changed

    def _checked(
        self, layer: Layer, operator: LayerOperator, checker: ConversionCheck, report: LayerReport
    ) -> tuple[Results | None, LayerReport]:
        try:
            results = self._opened(layer, operator)
        except Unreadable as error:
            reason = Reason("other-operator", report.node, str(error), "Nothing: it runs as it did.")
            return None, replace(report, reason=reason)
        if results is None or (agrees := checker.agrees(layer, operator)) is None:
            return results, report
        if agrees:
            return results, replace(report, proof="sampled")
        message = "its conversion gave other results on seeded inputs"
        return None, replace(report, reason=Reason("check-failed", report.node, message, _ADVICE))

    def _opened(self, layer: Layer, operator: LayerOperator) -> Results | None:
        """None if the node stays."""
        if self._gains(layer, operator):
            return operator.expand(layer)
        profile, notes = self.job.profile, self.job.findings.notes
        if (support := profile.operators.get(operator.name)) is None or not support.wrong:
            return None
        results = operator.expand(layer)
        traits = traits_of(_ours_in(layer), layer.shapes, layer.dims(0)[-2:][0])
        form = LayerForm(operator.name, type_name(layer.dtype), traits)
        if (fault := next((fault for fault in support.wrong if fault.holds(form)), None)) is None:
            return None
        # Standard operators cannot write a cache in place, which is what such a model's caller counts on.
        stays = "shared_cache" in traits
        fate = "stays for its cache" if stays else f"was taken apart (--skip {operator.kind} keeps it)"
        note = f"the model's {operator.name} {fate}; on {profile.name} it may give wrong results: {fault.why}"
        notes += [note] * (note not in notes)
        return None if stays else results

    def _gains(self, layer: Layer, operator: LayerOperator) -> bool:
        profile, dtype = self.job.profile, type_name(layer.dtype)
        if operator is projecting_attention.OPERATOR:
            # Taken apart, it gains two copies of its cache, and on a stock target a causal one gains a mask.
            # Only low-bit weights repay those.
            loses = layer.optional(4) is not None or (
                layer.setting("unidirectional", 0) and not profile.tiled
            )
            if loses and not self.job.quantize and constant_tensor(layer.input(1)) is not None:
                return False
        if profile.tiled:
            return any(profile.operator(name, dtype) for name in _ours(operator))
        if self.job.shared_cache and operator is standard_attention.OPERATOR and layer.optional(4):
            return True  # Only an opened node can share its cache.
        if (support := profile.operator(operator.name, dtype)) is not None and support.cost > 1:
            return True
        if profile.operator(STANDARD_ATTENTION, dtype) is None:
            return False
        if operator is projecting_attention.OPERATOR:
            return True
        return operator is standard_attention.OPERATOR and _repeats_keys(layer)


def _ours_in(layer: Layer) -> ir.Node:
    return next(new for new in layer.patch.nodes if new.domain == DOMAIN)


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
