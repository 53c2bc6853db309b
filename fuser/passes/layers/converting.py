"""The two passes that convert between our layer operators and a runtime's.

Nodes that are fused already are opened into ours, where the other passes can do better. In the end, ours are
lowered to the fastest operators that the target has, or to standard ones.
"""

from dataclasses import replace

import onnx_ir as ir

from fuser.contracts.outcomes import LayerOutcome, PassResult
from fuser.contracts.passes import Pass
from fuser.formats import DOMAIN
from fuser.graph.editing import DraftEditor, Editor, drop_unused_imports
from fuser.layers.kind import OLDEST_OPSET
from fuser.operators.checks import type_name
from fuser.operators.layer import Layer, Results, Unreadable, replace_layers
from fuser.operators.operator import LayerOperator
from fuser.passes.layers.conversion_check import Verdicts, conversion_agrees
from fuser.registry import KINDS, OPERATORS, kind_of, layer_nodes, ordinary_shapes
from fuser.results.report import LayerReport, Reason
from fuser.targets import LayerForm
from fuser.unfusing import expanded
from matchers.graph.ops import name_of, operand

_DIFFERS = "its conversion gave other results on seeded inputs"
_ADVICE = "Nothing: it runs as it did. Please report the model, and your release of onnxruntime."


class OpenLayers(Pass):
    def run(self, model: ir.Model) -> PassResult:
        job = self.job
        unwrapped = [kind for kind in KINDS if kind.name not in job.skip and kind.unwrap(job, model)]
        if not (nodes := layer_nodes(model)):
            return PassResult(bool(unwrapped))
        editor, shapes, verdicts = DraftEditor(model), ordinary_shapes(model), Verdicts()
        written, outcomes, notes = [], {}, {}
        for node, operator in nodes.items():
            if (kind := kind_of(operator)).name in job.skip:
                continue
            was = self.earlier.separated_from.get(node, node.op_type)
            report = LayerReport(kind.name, name_of(node), "kept", f"already {was}")
            if node.domain != DOMAIN and (patch := editor.at(node)).opset >= OLDEST_OPSET:
                layer = Layer(node, patch, shapes)
                try:
                    results, notes[node] = self._opened(layer, operator)
                except Unreadable as error:
                    reason = Reason("other-operator", report.node, str(error), "Nothing: it runs as it did.")
                    results, report = None, replace(report, reason=reason)
                agrees = None if results is None else conversion_agrees(layer, operator, verdicts)
                if agrees is False:
                    report = replace(report, reason=Reason("check-failed", report.node, _DIFFERS, _ADVICE))
                elif results is not None:
                    report = replace(report, proof="sampled") if agrees else report
                    written.append((replace(layer, patch=patch.accept()), results))
            outcomes[node] = LayerOutcome(report, was)
        editor.finish()
        replaced_by = {layer.node: _ours_in(layer) for layer, _ in written}
        changed = replace_layers(editor, written, OPERATORS) or bool(unwrapped)
        drop_unused_imports(model, [DOMAIN])
        distinct = list(dict.fromkeys(filter(None, notes.values())))
        return PassResult(changed, notes=distinct, layers=outcomes, replaced_by=replaced_by)

    def _opened(self, layer: Layer, operator: LayerOperator) -> tuple[Results | None, str | None]:
        """The results, which are None if the node stays, and a note if the target may miscompute the node."""
        kind, profile = kind_of(operator), self.job.profile
        if kind.gains_by_opening(self.job, layer, operator):
            return operator.expand(layer), None
        if (support := profile.operators.get(operator.name)) is None or not support.wrong:
            return None, None
        results, ours = operator.expand(layer), _ours_in(layer)
        traits = kind.traits(ours, layer.shapes, layer.dims(0)[-2:][0])
        form = LayerForm(operator.name, type_name(layer.dtype), traits)
        if (fault := next((fault for fault in support.wrong if fault.holds(form)), None)) is None:
            return None, None
        # Standard operators cannot write a cache in place, which is what such a model's caller counts on.
        stays = (start := kind.operator.ports.start) is not None and operand(ours, start) is not None
        fate = "stays for its cache" if stays else f"was taken apart (--skip {kind.name} keeps it)"
        note = f"the model's {operator.name} {fate}; on {profile.name} it may give wrong results: {fault.why}"
        return None if stays else results, note


def _ours_in(layer: Layer) -> ir.Node:
    return next(new for new in layer.patch.nodes if new.domain == DOMAIN)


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
