"""The pass that makes our node of a MoE or a QMoE, and fits the stacks of all three to the target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from fuser.contracts.outcomes import LayerOutcome, PassResult, WeightOutcome
from fuser.contracts.passes import Pass
from fuser.formats import DOMAIN, INT8_LEVEL
from fuser.graph.editing import DraftEditor, drop_unused_imports
from fuser.layers.experts import operator as experts
from fuser.layers.experts.matrices import Matrices
from fuser.layers.experts.operator import Input
from fuser.layers.experts.stock import moe, reading
from fuser.layers.experts.stock.kind import StockExperts
from fuser.layers.kind import nothing_faster, require_opset
from fuser.operators.checks import type_name
from fuser.operators.layer import Layer, Results, replace_layers
from fuser.operators.operator import LayerOperator
from fuser.passes.experts.check import routing_agrees
from fuser.passes.experts.fitting import Held, StackFitter
from fuser.passes.layers.conversion_check import Verdicts
from fuser.passes.layers.converting import DIFFERS, outcome_of
from fuser.quantize.quantizing import node_keys
from fuser.registry import OPERATORS, dag_of, kind_of, layer_nodes, ordinary_shapes
from fuser.targets.versions import installed_release, is_newer
from fuser.unfusing import expanded
from fuser.weights.planning import Decision
from fuser.weights.reporting import node_step, weight_reports
from matchers.graph.refusals import Refusal

_ALWAYS_NORMALIZES = (
    "a QMoE has normalize_routing_weights=0, which onnxruntime ignores on a CPU; "
    "the fused node normalizes too, so that the results stay the same"
)


@dataclass(frozen=True)
class _Block:
    """What becomes of one node."""

    layer: Layer
    outcome: LayerOutcome
    decisions: Sequence[Decision] = ()
    ours: ir.Node | None = None
    results: Results | None = None
    """None if the node stays."""


class OpenExperts(Pass):
    """It comes before the weights' pass, which takes those of a block that has to be written out."""

    def run(self, model: ir.Model) -> PassResult:
        nodes = {node: each for node, each in layer_nodes(model).items() if each.weights}
        # A node of ours has to run on the target, whatever is skipped.
        nodes = {
            x: each
            for x, each in nodes.items()
            if x.domain == DOMAIN or kind_of(each).name not in self.job.skip
        }
        if not nodes:
            return PassResult()
        editor, shapes, verdicts = DraftEditor(model), ordinary_shapes(model), Verdicts()
        fitter = StackFitter(self.job, dag_of(model), node_keys(model) if self.job.check else None)
        blocks = [
            self._block(Layer(x, editor.at(x), shapes), each, fitter, verdicts) for x, each in nodes.items()
        ]
        result = self._result(blocks, fitter)
        written = [(replace(x.layer, patch=x.layer.patch.accept()), x.results) for x in blocks if x.results]  # type: ignore[attr-defined]
        editor.finish()
        replace_layers(editor, written, OPERATORS)
        drop_unused_imports(model, [DOMAIN])
        return result

    def _block(
        self, layer: Layer, operator: LayerOperator, fitter: StackFitter, verdicts: Verdicts
    ) -> _Block:
        node, kind = layer.node, kind_of(operator)
        assert isinstance(kind, StockExperts)
        is_ours, checked = operator is kind.operator, None
        try:
            held = _held(layer, operator)
            if not self._gains(layer, operator, held):
                if is_ours:
                    return _Block(
                        layer,
                        outcome_of(self.earlier, kind, node),
                        list(filter(None, map(fitter.kept, held))),
                    )
                self._set_level(layer, held)
                raise nothing_faster(self.job.profile)
            require_opset(layer.patch.opset)
            if not is_ours and (checked := routing_agrees(layer, verdicts)) is False:
                raise DIFFERS.detached()
            matrices, decisions = zip(*map(fitter.fit, held), strict=True)
            ours = _emit(layer, {each.places[0]: new for each, new in zip(held, matrices, strict=True)})
            if not kind.has_form(self.job, ours, layer.shapes, layer.dtype, layer.patch.opset):
                raise nothing_faster(self.job.profile)
        except Refusal as refusal:
            if is_ours and not self.job.backend.layers.has_kernel(operator):
                layer = replace(layer, patch=layer.patch.editor.at(node))
                return _Block(layer, outcome_of(self.earlier, kind, node), results=expanded(layer, operator))
            return _Block(layer, outcome_of(self.earlier, kind, node, refusal))
        outcome = outcome_of(self.earlier, kind, node, checked=checked)
        return _Block(layer, outcome, list(filter(None, decisions)), ours, ours.outputs)

    def _gains(self, layer: Layer, operator: LayerOperator, held: Sequence[Held]) -> bool:
        """Whether the node is better replaced."""
        job, ours, backend = self.job, experts.OPERATOR, self.job.backend.layers
        codings = [each.matrices.coding for each in held if each.matrices.coding]
        is_other_accuracy = job.accuracy is not None and any(x.accuracy != job.accuracy for x in codings)
        if any(each.is_rounded_by(job) for each in held):
            return True
        if operator is ours:
            return is_other_accuracy or not backend.has_kernel(ours)
        if backend.gains_by_opening(operator, ours, type_name(layer.dtype)):
            return True
        if job.profile.runtime != "onnxruntime":
            return False
        if not reading.has_usual_kernel(layer):
            return True
        if not codings or not (is_other_accuracy or job.profile.release):
            return False
        lacks_level = is_newer(moe.LEVEL_SINCE, job.profile.release or installed_release())
        return lacks_level or (is_other_accuracy and not _has_levels(layer, held))

    def _set_level(self, layer: Layer, held: Sequence[Held]) -> None:
        """Gives a QMoE that stays the accuracy that was asked for."""
        job, coding = self.job, held[0].matrices.coding
        if coding and job.accuracy not in (None, coding.accuracy) and job.profile.runtime == "onnxruntime":
            level = INT8_LEVEL if job.accuracy == "int8" else 0
            layer.node.attributes["accuracy_level"] = ir.AttrInt64("accuracy_level", level)

    def _result(self, blocks: Sequence[_Block], fitter: StackFitter) -> PassResult:
        decisions = [(block, each) for block in blocks for each in block.decisions]
        weights, notes = [], []
        for (block, decision), report in zip(
            decisions, weight_reports([each for _, each in decisions], self.job), strict=True
        ):
            plan, node = decision.plan, block.ours or decision.node
            assert plan is not None
            gives = node_step(decision.node, fitter.dag) if block.ours else None
            status = "rewritten" if block.ours and not report.from_float else report.status
            weights.append(
                WeightOutcome(replace(report, status=status), [node], gives, form=plan.form, cost=plan.cost)
            )
        for layer in (block.layer for block in blocks if block.ours):
            notes += [_ALWAYS_NORMALIZES] * reading.ignores_its_setting(layer)
        staying = [block.layer.node for block in blocks if block.results is None]
        return PassResult(
            changed=len(staying) < len(blocks),
            notes=list(dict.fromkeys(notes)),
            weights=weights,
            layers={block.layer.node: block.outcome for block in blocks},
            replaced_by={block.layer.node: block.ours for block in blocks if block.ours},
            quantized=[each.reference for _, each in decisions if each.reference],
            floats=list(kind_of(experts.OPERATOR).float_weights(staying)),
        )


def _has_levels(layer: Layer, held: Sequence[Held]) -> bool:
    """Whether a QMoE's `accuracy_level` makes a difference."""
    widths = {each.matrices.coding.bits for each in held if each.matrices.coding}
    return bool(layer.setting("block_size", 0)) and widths == {moe.FAST_BITS}


def _held(layer: Layer, operator: LayerOperator) -> list[Held]:
    if operator is experts.OPERATOR:
        stacks = dict(zip((Input.GATE, Input.UP, Input.DOWN), experts.read(layer.node)[:3], strict=True))
        found: Mapping[int, Matrices] = {place: each for place, each in stacks.items() if each}
    else:
        found = reading.stacks(layer)
    return [Held(layer, (place, *operator.weights[place]), each) for place, each in found.items()]


def _emit(layer: Layer, held: Mapping[int, Matrices]) -> ir.Node:
    if layer.node.domain != DOMAIN:
        return reading.emit(layer, held)
    mlps = experts.read(layer.node)._replace(
        gate=held[Input.GATE], up=held.get(Input.UP), down=held[Input.DOWN]
    )
    x, ids, weights = map(layer.input, range(Input.GATE))
    return experts.emit(layer.patch, x, ids, weights, mlps, layer.dtype)
