"""The pass that makes our node of a MoE or a QMoE, and fits the stacks of all three to the target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from fuser.contracts.outcomes import PassResult, Spared, WeightOutcome
from fuser.contracts.passes import Pass
from fuser.formats import DOMAIN, INT8_LEVEL
from fuser.graph.editing import DraftEditor, drop_unused_imports
from fuser.layers.experts import operator as experts
from fuser.layers.experts.kind import ExpertsKind
from fuser.layers.experts.stock import moe, reading
from fuser.layers.kind import nothing_faster, require_opset
from fuser.operators.checks import type_name
from fuser.operators.layer import Layer, Results, replace_layers
from fuser.operators.operator import LayerOperator
from fuser.passes.experts.check import routing_agrees
from fuser.passes.experts.fitting import Fitted, Held, StackFitter
from fuser.passes.layers.conversion_check import Verdicts
from fuser.passes.layers.converting import DIFFERS, outcome_of
from fuser.quantize.reference import node_keys
from fuser.quantize.sparing import why_block_is_kept
from fuser.registry import OPERATORS, dag_of, layer_nodes, ordinary_shapes
from fuser.targets.versions import installed_release, is_newer
from fuser.unfusing import expanded
from fuser.weights.planning import Decision
from fuser.weights.reporting import node_step, weight_reports
from matchers.graph.constants import origin, stored_tensor
from matchers.graph.refusals import Refusal

_KIND = ExpertsKind()
_ALWAYS_NORMALIZES = (
    "a QMoE has normalize_routing_weights=0, which onnxruntime ignores on a CPU; "
    "the fused node normalizes too, so that the results stay the same"
)


@dataclass(frozen=True)
class _Block:
    """One node, and what becomes of it."""

    layer: Layer
    operator: LayerOperator
    held: Sequence[Held] = ()
    gains: bool = False
    refusal: Refusal | None = None
    checked: bool | None = None
    decisions: Sequence[Decision] = ()
    ours: ir.Node | None = None
    """The new node."""


class OpenExperts(Pass):
    """It comes before the weights' pass, which takes those of a block that has to be written out."""

    def run(self, model: ir.Model) -> PassResult:
        job, skips = self.job, _KIND.name in self.job.skip
        # A node of ours has to run on the target, whatever is skipped.
        nodes = {
            x: each
            for x, each in layer_nodes(model).items()
            if each.weights and (x.domain == DOMAIN or not skips)
        }
        if not nodes:
            return PassResult()
        editor, shapes, verdicts = DraftEditor(model), ordinary_shapes(model), Verdicts()
        patches = {node: editor.at(node) for node in nodes}
        blocks = [self._read(Layer(x, patches[x], shapes), each, verdicts) for x, each in nodes.items()]
        fitter = StackFitter(
            job, dag_of(model), self.earlier.choices, node_keys(model) if job.check else None
        )
        fitted = fitter.fit_all([held for block in blocks if block.gains for held in block.held])
        blocks = [self._drafted(x, fitted) if x.gains else self._kept(x, fitter) for x in blocks]
        result, written = self._result(blocks, fitter), list[tuple[Layer, Results | None]]()
        for block in blocks:
            layer = block.layer
            if block.ours:
                written.append((replace(layer, patch=patches[layer.node].accept()), block.ours.outputs))
            elif self._is_stranded(block):
                patch = editor.at(layer.node)
                results = expanded(replace(layer, patch=patch), block.operator)
                written.append((replace(layer, patch=patch.accept()), results))
        editor.finish()
        changed = replace_layers(editor, written, OPERATORS)
        drop_unused_imports(model, [DOMAIN])
        return replace(result, changed=changed)

    @property
    def _release(self) -> str:
        return self.job.profile.release or installed_release()

    def _read(self, layer: Layer, operator: LayerOperator, verdicts: Verdicts) -> _Block:
        try:
            held = _held(layer, operator)
            if not self._gains(layer, operator, held):
                return _Block(layer, operator, held)
            require_opset(layer.patch.opset)
            checked = None if operator is _KIND.operator else routing_agrees(layer, verdicts)
        except Refusal as refusal:
            return _Block(layer, operator, refusal=refusal.detached())
        if checked is False:
            return _Block(layer, operator, refusal=DIFFERS)
        return _Block(layer, operator, held, gains=True, checked=checked)

    def _drafted(self, block: _Block, fitted: Mapping[Held, Fitted | Refusal]) -> _Block:
        layer, stacks, decisions = block.layer, {}, []
        try:
            for held in block.held:
                if isinstance(found := fitted[held], Refusal):
                    raise found
                stacks[held.places[0]], decision = found
                decisions += [decision] if decision else []
            ours = reading.emit(layer, stacks, self._release)
            if not _KIND.has_form(self.job, ours, layer.shapes, layer.dtype, layer.patch.opset):
                raise nothing_faster(self.job.profile)
        except Refusal as refusal:
            return replace(block, refusal=refusal.detached(), checked=None)
        return replace(block, decisions=decisions, ours=ours)

    def _kept(self, block: _Block, fitter: StackFitter) -> _Block:
        """A QMoE gets the accuracy that was asked for."""
        if block.refusal is not None:
            return block
        job, coding = self.job, block.held[0].matrices.coding
        if block.operator is _KIND.operator:
            return replace(block, decisions=list(filter(None, map(fitter.kept, block.held))))
        if coding and job.accuracy not in (None, coding.accuracy) and job.profile.runtime == "onnxruntime":
            level = INT8_LEVEL if job.accuracy == "int8" else 0
            block.layer.node.attributes["accuracy_level"] = ir.AttrInt64("accuracy_level", level)
            message = f"only its accuracy_level had to change, to {level}"
            return replace(block, refusal=Refusal("target", None, message))
        return replace(block, refusal=nothing_faster(job.profile))

    def _is_stranded(self, block: _Block) -> bool:
        """Whether it is ours, and the target can only run every expert on every row."""
        has_kernel = self.job.backend.layers.has_kernel(block.operator)
        return block.operator is _KIND.operator and block.ours is None and not has_kernel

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
        if not reading.has_usual_kernel(layer) or reading.may_clear_its_input(layer.node, self._release):
            return True
        if not codings or not (is_other_accuracy or job.profile.release):
            return False
        lacks_level = is_newer(moe.LEVEL_SINCE, self._release)
        return lacks_level or (is_other_accuracy and not _has_levels(layer, held))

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
        outcomes = {
            x.layer.node: outcome_of(
                self.earlier,
                _KIND,
                x.layer.node,
                None if self._is_stranded(x) else x.refusal,
                checked=x.checked,
            )
            for x in blocks
        }
        return PassResult(
            notes=list(dict.fromkeys(notes)),
            weights=weights,
            layers=outcomes,
            replaced_by={block.layer.node: block.ours for block in blocks if block.ours},
            quantized=[each.reference for _, each in decisions if each.reference],
            spared=[
                Spared(list(filter(None, [stored_tensor(origin(x.layer.input(held.places[0])))])), reason)
                for x in blocks
                if (reason := why_block_is_kept(self.job, x.layer.node))
                for held in x.held
                if not held.matrices.coding
            ],
            floats=list(
                _KIND.float_weights(block.layer.node for block in blocks if block.held and not block.ours)
            ),
        )


def _has_levels(layer: Layer, held: Sequence[Held]) -> bool:
    """Whether a QMoE's `accuracy_level` makes a difference."""
    widths = {each.matrices.coding.bits for each in held if each.matrices.coding}
    return bool(layer.setting("block_size", 0)) and widths == {moe.FAST_BITS}


def _held(layer: Layer, operator: LayerOperator) -> list[Held]:
    stacks = reading.held_by(layer).items()
    return [Held(layer, layer.dtype, (place, *operator.weights[place]), each) for place, each in stacks]
