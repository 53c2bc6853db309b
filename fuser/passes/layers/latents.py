"""Lets an attention read a latent cache as it is, without the product that expands the past at every step.

The nodes from that product to the keys and values are checked against the plain way to write them. The
attention's masks and queries stay as they are.
"""

from dataclasses import replace

import onnx_ir as ir

from fuser.contracts.outcomes import PassResult
from fuser.contracts.passes import Pass
from fuser.graph.editing import DraftEditor, Patch, remove_dead
from fuser.layers.attention import latent as forms
from fuser.layers.attention import operator as attention
from fuser.layers.attention.signature import In, Settings
from fuser.layers.attention.stock import fallback
from fuser.layers.attention.stock.latent import write_choice
from fuser.layers.kind import FALLBACK, Draft, Drafting, nothing_faster
from fuser.operators.lowbit import tiled
from fuser.passes.layers.fusing import answer_shapes
from fuser.passes.layers.reasons import reason_for
from fuser.passes.layers.region_check import RegionCheck
from fuser.registry import analyse, is_product, operator_of
from fuser.unfusing import expand_layers
from matchers.graph.ops import describe, op_of, operand, operands
from matchers.graph.refusals import Refusal
from matchers.graph.regions import Region
from matchers.graph.scopes import all_nodes
from matchers.layers.analysis import Analysis
from matchers.layers.attention.latent import Latent, match_latent
from matchers.layers.open_sizes import OpenSizes

_MERGED = "applied inside its latent attention"


class OpenLatents(Pass):
    """Writes out the latent attentions of a model that was fused before, if their matrices are to change.

    One with a shared cache stays as long as it can, since standard operators cannot write that in place.
    """

    def run(self, model: ir.Model) -> PassResult:
        job, is_kept = self.job, attention.is_kept(self.job)
        nodes = {x for x in all_nodes(model) if attention.OPERATOR.describes(x) and operand(x, In.EXPANSION)}

        def stays(node: ir.Node) -> bool:
            accuracy = node.attributes.get_string("accuracy")
            changes = job.quantizes if accuracy is None else job.accuracy not in (None, accuracy)
            return is_kept and (
                not changes or "attention" in job.skip or bool(operand(node, In.PAST_LENGTHS))
            )

        if opened := {node for node in nodes if not stays(node)}:
            expand_layers(model, foreign=False, only=opened)
        return PassResult(bool(opened))


class TakeLatents(Pass):
    group = "attention"

    def run(self, model: ir.Model) -> PassResult:
        nodes = list(filter(_may_expand, all_nodes(model)))
        if not nodes:
            return PassResult()
        analysis, editor = analyse(model), DraftEditor(model)
        drafting = Drafting(self.job, analysis, OpenSizes(analysis), editor, operator_of, ())
        check, plans, refusals = RegionCheck(analysis, drafting.open_sizes), {}, {}
        for node in nodes:
            try:
                if (found := self._checked(drafting, check, node)) is not None:
                    plans[node] = found
            except Refusal as refusal:
                why = f"it expands its whole cache at every step, as {refusal.message}"
                refusals[node] = Refusal(refusal.code, refusal.at, why)
            editor.discard()
        stale = [
            x for node, found in plans.items() for x in answer_shapes(drafting, _whole(drafting, node, found))
        ]
        editor.finish()
        replaced_by, is_kept = {}, attention.is_kept(self.job)
        for node, found in plans.items():
            patch = Patch(editor, node)
            if is_kept:
                replaced_by[node] = replaced_by[found.product] = _take(analysis, patch, node, found)
            else:
                replaced_by |= write_choice(analysis, patch, node, found)
        remove_dead(
            [*stale, *(x for found in plans.values() for x in found.joins), *plans], editor.constants()
        )
        for graph in {node.graph: None for node in replaced_by.values() if node.graph and is_kept}:
            graph.sort()
        layers = {}
        for first, outcome in self.earlier.layers.items():
            node, report = self.earlier.follow(first)[0], outcome.report
            if node in plans and outcome.was is None:
                report = replace(report, description=f"{report.description}, latent cache")
            elif node in refusals:
                report = replace(report, reason=reason_for(refusals[node], first))
            layers[first] = replace(outcome, report=report)
        merged = {found.product: _MERGED for found in plans.values() if is_kept}
        return PassResult(bool(plans), layers=layers, replaced_by=replaced_by, merged=merged)

    def _checked(self, drafting: Drafting, check: RegionCheck, node: ir.Node) -> Latent | None:
        analysis, heads = drafting.analysis, Settings.of(node).heads
        key, value = operands(node)[In.KEY : In.VALUE + 1]

        def multiplies(each: ir.Node) -> bool:
            matrix = operand(each, 1) if op_of(each) == "MatMul" else None
            is_matrix = matrix and analysis.dag.is_constant(matrix) and len(analysis.dims(matrix) or ()) == 2
            return each.graph is node.graph and (bool(is_matrix) or is_product(each))

        if (found := match_latent(analysis, node, key, value, heads, multiplies)) is None:
            return None
        product = found.product
        if attention.is_kept(self.job):
            is_tiled = (
                tiled.MATMUL.describes(product) and len(product.outputs) == 1 and not operand(product, 2)
            )
            if op_of(product) != "MatMul" and not is_tiled:
                raise Refusal("other-operator", product, f"its kernel cannot take over {describe(product)}")
        elif fallback.is_on_a_device(self.job.profile) or operand(product, 5):
            raise nothing_faster(self.job.profile)
        patch = drafting.editor.at(node)
        made, shared = (forms.by_token(analysis, patch, x) for x in (product.outputs[0], found.shared))
        parts = forms.expanded(patch, made, shared, heads, found.key_size, found.value_size)
        results = [
            forms.laid_out_as(analysis, patch, *pair) for pair in zip(parts, (key, value), strict=True)
        ]
        try:
            check.require(Draft(found.region, patch, node, results, (), "", True), node)
        except Refusal as refusal:
            misplaced = Refusal(
                "other-function", product, "its keys and values are put together in another order"
            )
            raise (misplaced if refusal.code == "check-failed" else refusal) from None
        return found


def _may_expand(node: ir.Node) -> bool:
    if not attention.OPERATOR.describes(node) or node.graph is None or node.graph.name == FALLBACK:
        return False
    others = (operand(node, index) for index in (In.PAST_KEY, In.COS, In.BEAMS, In.EXPANSION))
    return Settings.of(node).group == 1 and not any(others)


def _whole(drafting: Drafting, node: ir.Node, found: Latent) -> Draft:
    """All that goes, with the values from whose shapes those inside can be told."""
    joins = found.joins if attention.is_kept(drafting.job) else ()
    sources = [x for join in joins for x in operands(join)] or [found.latents, found.shared]
    nodes = drafting.analysis.dag.ordered([*joins, *found.between, node])
    return Draft(Region(nodes, node.outputs), drafting.editor.at(node), node, (), sources, "", True)


def _take(analysis: Analysis, patch: Patch, node: ir.Node, found: Latent) -> ir.Node:
    inputs: dict[In, ir.Value | None] = {index: operand(node, index) for index in In}
    settings, product = replace(Settings.of(node), kv_heads=1), found.product
    fresh = [found.shared, found.latents]
    if found.joins:
        inputs[In.PAST_KEY], inputs[In.PAST_VALUE] = (join.inputs[0] for join in found.joins)
        fresh = [operands(join)[1] for join in found.joins]
        settings = replace(settings, tokens_first=int(found.joins[0].attributes["axis"].as_int() % 4 == 1))
    for index, value in zip((In.KEY, In.VALUE), fresh, strict=True):
        is_ready = (analysis.dims(value) or ())[1] == 1 and not settings.tokens_first
        inputs[index] = value if is_ready else forms.by_token(analysis, patch, value)
    matrix, is_float = operands(product)[1], op_of(product) == "MatMul"
    inputs[In.EXPANSION] = patch.op("Transpose", matrix, perm=[1, 0]) if is_float else matrix
    new = attention.emit(patch, inputs, settings)
    new.attributes.update({} if is_float else product.attributes)
    patch.inherit(new)
    for old, result in zip((node, *found.joins), new.outputs, strict=True):
        patch.replace(old.outputs[0], result)
    return new
