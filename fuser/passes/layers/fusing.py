"""The pass that fuses one kind of layer. It drafts and checks every replacement, and only then makes them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir

from fuser.contracts.outcomes import LayerOutcome, PassResult
from fuser.contracts.passes import Job, Pass, PassFactory
from fuser.graph.arranging import SizeWriter, Unavailable, broadcast_length
from fuser.graph.editing import DraftEditor, Patch, remove_dead
from fuser.layers.kind import FALLBACK, Draft, Drafting, LayerKind, Stage, nothing_faster
from fuser.passes.layers.reasons import reason_for
from fuser.passes.layers.region_check import RegionCheck
from fuser.registry import KINDS, analyse, operator_of
from fuser.results.report import LayerReport, Status
from matchers.graph.ops import name_of
from matchers.graph.refusals import Refusal
from matchers.graph.regions import reads_only_shape
from matchers.graph.scopes import all_nodes
from matchers.layers.open_sizes import OpenSizes


@dataclass(frozen=True)
class _Plan:
    """What becomes of each layer, by its anchor."""

    drafts: Sequence[tuple[ir.Node, Draft]]
    refused: Sequence[tuple[ir.Node, LayerReport]]


class FuseLayers(Pass):
    def __init__(self, kind: LayerKind, job: Job, earlier: PassResult) -> None:
        super().__init__(job, earlier)
        self.kind, self.group = kind, kind.name

    def run(self, model: ir.Model) -> PassResult:
        nodes = all_nodes(model)
        if not self.kind.may_be_in(model, nodes):
            return PassResult()
        analysis = analyse(model)
        drafting = Drafting(self.job, analysis, OpenSizes(analysis), DraftEditor(model), operator_of, ())
        nodes = [node for node in nodes if node.outputs and node.graph and node.graph.name != FALLBACK]
        # Nothing is replaced until all is matched, since the analysis describes the model as it was.
        plan = self._plan(drafting, [node for node in nodes if self.kind.is_anchor(analysis, node)])
        result = self._result(plan)
        _apply(self.kind, drafting, plan)
        return result

    def _plan(self, drafting: Drafting, anchors: Sequence[ir.Node]) -> _Plan:
        covered, claimed, drafts = set[ir.Node](), set[ir.Value](), []
        refused: dict[ir.Node, LayerReport] = {}
        drafting = replace(drafting, claimed=claimed)
        check = RegionCheck(drafting.analysis, drafting.open_sizes)
        for anchor in (anchor for anchor in anchors if anchor not in covered):
            draft = checked = None
            try:
                if (draft := self.kind.draft(drafting, anchor)) and claimed.isdisjoint(draft.region.outputs):
                    covered.update(draft.region.nodes)
                    checked = self._checked(drafting, check, anchor, draft)
            except Refusal as refusal:
                refused[anchor] = self._report_of(anchor, refusal, draft.description if draft else "")
            drafting.editor.discard(but=checked.patch if checked else None)
            if checked is not None:
                drafts.append((anchor, checked))
                claimed.update(checked.region.outputs)
                for node in checked.region.nodes:
                    refused.pop(node, None)
        return _Plan(tuple(drafts), tuple(refused.items()))

    def _checked(self, drafting: Drafting, check: RegionCheck, anchor: ir.Node, draft: Draft) -> Draft:
        """The draft, or a smaller region's if only that holds at all sizes. Raises the first refusal."""
        if not draft.is_faster:
            raise draft.why_not or nothing_faster(self.job.profile)
        if draft.is_checked:
            return draft
        try:
            check.require(draft, anchor)
        except Refusal as refusal:
            cautious = replace(drafting, analysis=replace(drafting.analysis, cautious=True))
            with suppress(Refusal):
                smaller = self.kind.draft(cautious, anchor) if refusal.code == "unknown-shape" else None
                if smaller is not None and smaller.is_faster:
                    check.require(smaller, anchor)
                    return smaller
            raise
        return draft

    def _report_of(self, anchor: ir.Node, refusal: Refusal, description: str) -> LayerReport:
        reason = reason_for(refusal, anchor)
        status: Status = "kept" if refusal.code in ("target", "one-node") else "left"
        return LayerReport(self.kind.name, name_of(anchor), status, description, reason=reason)

    def _result(self, plan: _Plan) -> PassResult:
        """A layer that was one node in the input keeps the entry that it has, however far it grows now."""
        earlier, name = self.earlier, self.kind.name
        listed = {
            earlier.replaced_by.get(x, x) for x, each in earlier.layers.items() if each.report.kind == name
        }
        reports = {anchor: report for anchor, report in plan.refused if anchor not in earlier.layers}
        for anchor, draft in plan.drafts:
            if listed.isdisjoint(nodes := draft.region.nodes):
                reports[draft.node] = LayerReport(
                    name, name_of(anchor), "fused", draft.description, len(nodes), proof="sampled"
                )
        return PassResult(
            bool(plan.drafts),
            layers={node: LayerOutcome(report) for node, report in reports.items()},
            replaced_by={node: draft.node for _, draft in plan.drafts for node in draft.region.nodes},
        )


def passes_of(stage: Stage) -> list[PassFactory]:
    return [partial(FuseLayers, kind) for kind in KINDS if kind.stage == stage]


def _apply(kind: LayerKind, drafting: Drafting, plan: _Plan) -> None:
    editor, drafts = drafting.editor, [draft for _, draft in plan.drafts]
    written = [node for draft in drafts for node in draft.patch.accept().nodes]
    stale = [node for draft in drafts for node in answer_shapes(drafting, draft)]
    editor.finish()
    for anchor, draft in plan.drafts:
        patch = Patch(editor, draft.patch.anchor if kind.anchor_stays else anchor)
        patch.inherit(draft.node)
        for old, new in zip(draft.region.outputs, draft.results, strict=True):
            patch.replace(old, new)
    remove_dead(
        [*written, *stale, *(node for draft in drafts for node in draft.region.nodes)], editor.constants()
    )
    # A reader of a further output, such as a cache, may have come before the fused node.
    for graph in {x.node.graph: None for x in drafts if any(y.uses() for y in x.results[1:])}:
        assert graph is not None
        graph.sort()


def answer_shapes(drafting: Drafting, draft: Draft) -> Iterator[ir.Node]:
    """A Shape of a value inside the region would keep that alive, so it is answered from the region's inputs.

    Gives the nodes that may be dead afterwards.
    """
    analysis = drafting.analysis
    for value in draft.region.values:
        for reader in [x for x in value.consumers() if reads_only_shape(x) and x in analysis.dag.graph]:
            dims, patch = analysis.dims(value), drafting.editor.at(reader)
            if value is draft.region.outputs[0] or dims is None or reader.outputs[0].is_graph_output():
                continue
            # An input that is an earlier answer is unknown to the analysis.
            inputs = (x for x in (*draft.sources, *draft.region.inputs) if x in analysis.exact.facts)
            earlier = [x for x in inputs if analysis.position(x) < analysis.dag.position(reader)]
            sizes = SizeWriter(patch, [(x, analysis.dims(x) or ()) for x in earlier if x in draft.sources])
            span = slice(reader.attributes.get_int("start", 0), reader.attributes.get_int("end"))
            answer = []
            for axis in range(len(dims))[span]:
                deciding = drafting.open_sizes.deciding(value, axis, earlier, draft.region)
                lengths = [patch.size(*each) for each in deciding]
                answer.append(broadcast_length(patch, lengths) if lengths else dims[axis])
            try:
                reader.outputs[0].replace_all_uses_with(sizes.shape(answer))
            except Unavailable:
                continue
            yield from (reader, *patch.accept().nodes)
