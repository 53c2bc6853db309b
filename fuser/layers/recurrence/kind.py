"""Recurrences as a kind of layer."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from fuser.contracts.passes import Job
from fuser.graph.arranging import Unavailable
from fuser.layers.kind import Draft, Drafting, LayerKind, nothing_faster
from fuser.layers.recurrence import operator as recurrence
from fuser.layers.recurrence import samples, stock
from fuser.layers.recurrence.draft import draft_recurrence
from fuser.operators.checks import type_name
from fuser.operators.layer import Layer
from fuser.operators.operator import LayerOperator
from matchers.graph.refusals import Refusal
from matchers.layers.analysis import Analysis
from matchers.layers.recurrence.match import is_chunked, is_update
from matchers.shapes.inference import Shapes
from matchers.shapes.sizes import Dim

_CHUNKED = "it is unrolled into products over chunks of tokens; only a step, a Scan or a fused node is read"


class RecurrenceKind(LayerKind):
    name = noun = "recurrence"
    stage = "stateful"
    operator = recurrence.OPERATOR
    stock = stock.STOCK
    signs = frozenset({"Exp", "Softplus", "Scan"})
    needs = signs | {operator.name}
    probe = samples.PROBE

    def may_be_in(self, model: ir.Model, nodes: Sequence[ir.Node]) -> bool:
        """One whose decay is constant shows only by its state, which has one shape going in and out."""
        pasts, presents = (
            {tuple(map(str, x.shape)) for x in ends if x.shape and len(x.shape) == 4}  # A 2 may be named "2".
            for ends in (model.graph.inputs, model.graph.outputs)
        )
        return super().may_be_in(model, nodes) or not pasts.isdisjoint(presents)

    def is_anchor(self, analysis: Analysis, node: ir.Node) -> bool:
        return self.operator.describes(node) or is_update(analysis, node) or is_chunked(analysis, node)

    def draft(self, drafting: Drafting, anchor: ir.Node) -> Draft | None:
        if is_chunked(drafting.analysis, anchor):
            raise Refusal("chunked", anchor, _CHUNKED)
        try:
            if (draft := draft_recurrence(drafting, anchor)) is None:
                return None
        except Unavailable:
            raise Refusal("unknown-shape", anchor, "its sizes cannot be read from its inputs") from None
        return replace(draft, is_faster=bool(self.offered(drafting, draft.region, draft.node)))

    def traits(self, node: ir.Node, shapes: Shapes, tokens: Dim = None) -> frozenset[str]:
        return samples.traits(node)

    def reason_to_keep(self, job: Job, layer: Layer, operator: LayerOperator) -> Refusal | None:
        """Without an operator to write it in, it would end as a Scan."""
        written = (self.operator, *(each for each in self.stock if each.emit))
        if not any(job.profile.operator(each.name, type_name(layer.dtype)) for each in written):
            return nothing_faster(job.profile)
        return super().reason_to_keep(job, layer, operator)
