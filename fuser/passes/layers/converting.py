"""The two passes that convert between our layer operators and a runtime's.

Nodes that are fused already are opened into ours, where the other passes can do better. In the end, ours are
lowered to the fastest operators that the target has, or to standard ones.
"""

from dataclasses import replace

import onnx_ir as ir

from fuser.contracts.outcomes import FloatWeight, LayerOutcome, PassResult
from fuser.contracts.passes import Pass
from fuser.formats import DOMAIN
from fuser.graph.editing import DraftEditor, Editor, drop_unused_imports
from fuser.layers.kind import LayerKind, require_opset
from fuser.operators.checks import type_name
from fuser.operators.layer import Layer, Results, Unreadable, replace_layers
from fuser.operators.operator import LayerOperator
from fuser.passes.layers.conversion_check import Verdicts, conversion_agrees
from fuser.passes.layers.reasons import reason_for
from fuser.registry import KINDS, OPERATORS, kind_of, layer_nodes, ordinary_shapes, unread_layers
from fuser.results.report import Caution, LayerReport
from fuser.targets import LayerForm
from fuser.unfusing import expanded
from matchers.graph.ops import name_of, operand
from matchers.graph.refusals import Refusal

_UNREAD = Refusal("unread-operator", None, "its operator is not among those that can be converted")
DIFFERS = Refusal("check-failed", None, "on seeded inputs, this onnxruntime differs from its conversion")


class OpenLayers(Pass):
    def run(self, model: ir.Model) -> PassResult:
        job = self.job
        unwrapped = [kind for kind in KINDS if kind.name not in job.skip and kind.unwrap(job, model)]
        unread = {node: kind for node, kind in unread_layers(model).items() if kind.name not in job.skip}
        outcomes = {node: outcome_of(self.earlier, kind, node, _UNREAD) for node, kind in unread.items()}
        if not (nodes := layer_nodes(model)):
            return PassResult(bool(unwrapped), layers=outcomes)
        editor, shapes, verdicts = DraftEditor(model), ordinary_shapes(model), Verdicts()
        written, notes = [], list[str]()
        for node, operator in nodes.items():
            # Those with weights have a pass of their own.
            if (kind := kind_of(operator)).name in job.skip or operator.weights:
                continue
            if node.domain == DOMAIN:
                outcomes[node] = outcome_of(self.earlier, kind, node)
                continue
            layer = Layer(node, patch := editor.at(node), shapes)
            try:
                results = self._opened(layer, operator, notes)
            except Refusal as refusal:
                outcomes[node] = outcome_of(self.earlier, kind, node, refusal)
                continue
            if (agrees := conversion_agrees(layer, operator, verdicts)) is not False:
                written.append((replace(layer, patch=patch.accept()), results))
            outcomes[node] = outcome_of(
                self.earlier, kind, node, DIFFERS if agrees is False else None, checked=agrees
            )
        editor.finish()
        replaced_by = {layer.node: _ours_in(layer) for layer, _ in written}
        changed = replace_layers(editor, written, OPERATORS) or bool(unwrapped)
        drop_unused_imports(model, [DOMAIN])
        return PassResult(changed, notes=list(dict.fromkeys(notes)), layers=outcomes, replaced_by=replaced_by)

    def _opened(self, layer: Layer, operator: LayerOperator, notes: list[str]) -> Results:
        """Raises a Refusal if the node stays. Adds a note if the target may miscompute the node."""
        require_opset(layer.patch.opset)
        kind, profile = kind_of(operator), self.job.profile
        # Only our own nodes can be told to keep a batch's padding out of a state.
        needs_mask = self.job.genai and (operator.ports.tails or operator.ports.recurrences)
        # And only for ours is it proved that they hide the padding.
        is_followed = self.job.skip_padding and (operator.ports.masks or operator.ports.indices)
        if needs_mask or is_followed or (reason := kind.reason_to_keep(self.job, layer, operator)) is None:
            return operator.expand(layer)
        if (support := profile.operators.get(operator.name)) is None or not support.wrong:
            raise reason
        try:
            results, ours = operator.expand(layer), _ours_in(layer)
        except Unreadable:
            raise reason from None
        traits = kind.traits(ours, layer.shapes, layer.dims(0)[-2:][0])
        form = LayerForm(operator.name, type_name(layer.dtype), traits)
        if (fault := next((fault for fault in support.wrong if fault.holds(form)), None)) is None:
            raise reason
        # Standard operators cannot write a cache in place, which is what such a model's caller counts on.
        stays = (start := kind.operator.ports.start) is not None and operand(ours, start) is not None
        fate = "stays for its cache" if stays else f"was taken apart (--skip {kind.name} keeps it)"
        warning = f"on {profile.name} it may give wrong results"
        notes.append(Caution(f"the model's {operator.name} {fate}; {warning}: {fault.why}"))
        if stays:
            raise Refusal("wrong-on-target", None, f"it {fate}, though {warning}")
        return results


def outcome_of(
    earlier: PassResult,
    kind: LayerKind,
    node: ir.Node,
    refusal: Refusal | None = None,
    *,
    checked: bool | None = None,
) -> LayerOutcome:
    """Of a layer that is one node in the input."""
    was = earlier.separated_from.get(node, node.op_type)
    reason = None if refusal is None else reason_for(refusal, node)
    report = LayerReport(kind.name, name_of(node), "kept", f"already {was}", reason=reason)
    return LayerOutcome(replace(report, proof="sampled") if checked else report, was)


def _ours_in(layer: Layer) -> ir.Node:
    return next(new for new in layer.patch.nodes if new.domain == DOMAIN)


class LowerLayers(Pass):
    def run(self, model: ir.Model) -> PassResult:
        nodes = {node: operator for node, operator in layer_nodes(model).items() if node.domain == DOMAIN}
        if not nodes:
            return PassResult()
        editor, shapes = Editor(model), ordinary_shapes(model)
        written, replaced_by, versions, floats = [], {}, [], list[FloatWeight]()
        for node, ours in nodes.items():
            layer = Layer(node, editor.at(node), shapes)
            dtype = layer.fact(0).dtype or ir.DataType.FLOAT
            operator, results = self._lowered(layer, ours, dtype)
            written.append((layer, results))
            floats += kind_of(ours).float_weights([node] if results is None else layer.patch.nodes)
            if operator is None:
                continue
            if results is not None:
                replaced_by[node] = next(filter(operator.describes, reversed(layer.patch.nodes)))
            if (support := self.job.profile.operator(operator.name, type_name(dtype))) and support.version:
                versions.append(support.version)
        changed = replace_layers(editor, written, OPERATORS)
        drop_unused_imports(model, [DOMAIN])
        return PassResult(changed, replaced_by=replaced_by, versions=versions, floats=floats)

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
        return None, kind.write_standard(self.job, layer) or expanded(layer, ours)
