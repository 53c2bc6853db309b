"""Blocks of experts as a kind of layer."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from fuser.graph.arranging import reshaped
from fuser.graph.editing import Patch
from fuser.layers.activation import operator as activation
from fuser.layers.experts import operator as experts
from fuser.layers.experts.gathering import Gatherer
from fuser.layers.experts.stock.kind import StockExperts
from fuser.layers.kind import Draft, Drafting
from matchers.graph.ops import CHOOSERS, op_of, operands
from matchers.layers.activation.curves import Curve
from matchers.layers.analysis import Analysis
from matchers.layers.experts.match import Experts, match_experts
from matchers.layers.experts.routers import PRODUCTS, FusedNodes, is_list_of_ids, router_at


class ExpertsKind(StockExperts):
    name, noun = "experts", "expert block"
    stage = "parts"
    anchor_stays = True
    needs = signs = CHOOSERS

    def may_be_in(self, model: ir.Model, nodes: Sequence[ir.Node]) -> bool:
        return super().may_be_in(model, nodes) or any(map(is_list_of_ids, model.graph.inputs))

    def is_anchor(self, analysis: Analysis, node: ir.Node) -> bool:
        return router_at(analysis, node) is not None

    def _holds(self, node: ir.Node) -> bool:
        return any(each.describes(node) for each in (self.operator, *self.stock))

    def draft(self, drafting: Drafting, anchor: ir.Node) -> Draft | None:
        analysis, gatherer = drafting.analysis, Gatherer(drafting)
        router, fused = router_at(analysis, anchor), FusedNodes(gatherer.low_bit, _activation, self._holds)
        if router is None or (found := match_experts(analysis, drafting.open_sizes, router, fused)) is None:
            return None
        region, patch, dtype = found.region, drafting.patch(found.region), found.dtype
        mlps, result_type = gatherer.mlps(found), analysis.dtype(region.outputs[0]) or dtype
        x = patch.retype(found.x, analysis.dtype(found.x), dtype)
        node = experts.emit(patch, x, *_routing(analysis, patch, found), mlps, dtype)
        y = patch.retype(node.outputs[0], dtype, result_type)
        if (addend := found.addend) is not None:
            is_alike = analysis.dims(addend) == analysis.dims(region.outputs[0])
            start = addend if is_alike else reshaped(patch, addend, [patch.op("Shape", y)])
            y = patch.op("Add", patch.retype(start, analysis.dtype(addend), result_type), y)
        description = f"{router.chosen} of {len(found.mlps)} {'gated ' * bool(mlps.up)}experts"
        if _is_grouped(analysis, gatherer, found):
            traits = self.traits(node, analysis.ordinary)
            is_faster = bool(
                self.operators_for(drafting.job.backend.layers, node, dtype, patch.opset, traits)
            )
        else:
            is_faster = self.has_form(drafting.job, node, analysis.ordinary, dtype, patch.opset)
        return Draft(region, patch, node, [y], [found.x, router.ids], description, is_faster, is_checked=True)


def _is_grouped(analysis: Analysis, gatherer: Gatherer, found: Experts) -> bool:
    """Whether it is split into two products for each expert, which standard operators do not improve on."""
    nodes = found.region.nodes
    splits = (
        x for x in nodes if op_of(x) == "Split" and not all(map(analysis.dag.is_stored, operands(x)[1:]))
    )
    products = sum(op_of(x) in PRODUCTS or gatherer.low_bit(x) is not None for x in nodes)
    return any(True for _ in splits) and products < 3 * len(found.mlps)


def _activation(node: ir.Node) -> tuple[Curve, int] | None:
    if activation.OPERATOR.describes(node):
        return activation.read(node), node.attributes.get_int("halves", 0)
    curve = activation.stock_curve(node) if len(operands(node)) == 1 else None
    return None if curve is None else (curve, 0)


def _routing(analysis: Analysis, patch: Patch, found: Experts) -> tuple[ir.Value, ir.Value]:
    """The ids and the weights, as our operator takes them."""
    router, dtype, (source, steps, is_dense, _) = found.router, found.dtype, found.weighting

    def listed(value: ir.Value, length: int, *, always: bool = False) -> ir.Value:
        dims = analysis.dims(value) or ()
        is_ready = len(dims) > 1 and dims[-1] == length and not (always and len(dims) > 2)
        return value if is_ready else patch.reshape(value, [-1, length])

    count, own = len(found.mlps), analysis.dtype(source) or dtype
    is_plain = all(place == (x % count if -count <= x < count else -1) for x, place in found.places.items())
    ids = listed(router.ids, router.chosen, always=is_dense or not is_plain)
    weights = listed(source, router.experts if is_dense else router.chosen, always=is_dense or not is_plain)
    if is_dense:
        picks = (
            ids
            if router.is_bounded
            else patch.op("Mod", ids, _number(analysis, patch, found, router.experts))
        )
        weights = patch.op("GatherElements", weights, picks, axis=1)
    if own not in (dtype, ir.DataType.FLOAT):
        weights, own = patch.cast(weights, ir.DataType.FLOAT), ir.DataType.FLOAT
    for op, given in steps:
        weights = patch.op(op, *(weights if x is None else patch.scalar(x, own) for x in given))
    if is_plain:
        return ids, weights
    least, most = min(found.places), max(found.places)
    if not router.is_bounded:
        ids = patch.op("Clip", ids, *(_number(analysis, patch, found, x) for x in (least, most)))
    # A negative id counts from the table's end.
    table = [found.places.get(x) for x in (*range(most + 1), *range(least, 0))]
    if None in table:
        is_used = _looked_up(patch, (place is not None for place in table), ids)
        weights = patch.op("Where", is_used, weights, patch.scalar(0, own))
    return _looked_up(patch, (place or 0 for place in table), ids), weights


def _number(analysis: Analysis, patch: Patch, found: Experts, number: int) -> ir.Value:
    return patch.scalar(number, analysis.dtype(found.router.ids) or ir.DataType.INT64)


def _looked_up(patch: Patch, table: Iterable[int], ids: ir.Value) -> ir.Value:
    return patch.op("Gather", patch.constant("experts", np.array(list(table))), ids)
