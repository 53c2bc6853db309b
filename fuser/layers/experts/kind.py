"""Blocks of experts as a kind of layer."""

from collections.abc import Iterable, Sequence
from functools import cache, partial

import numpy as np
import onnx_ir as ir

from fuser.graph.editing import Patch
from fuser.layers.activation import operator as activation
from fuser.layers.experts import operator as experts
from fuser.layers.experts.gathering import Gatherer
from fuser.layers.experts.stock.kind import StockExperts
from fuser.layers.kind import Draft, Drafting
from fuser.operators.checks import NodeValidator
from fuser.operators.lowbit.packed import Packed
from fuser.operators.operator import WeightOperator
from matchers.layers.activation.curves import Curve
from matchers.layers.analysis import Analysis
from matchers.layers.experts.match import Experts, match_experts
from matchers.layers.experts.routers import CHOOSERS, LowBit, is_list_of_ids, router_at
from matchers.layers.experts.trace import FusedNodes


class ExpertsKind(StockExperts):
    name, noun = "experts", "block of experts"
    stage = "parts"
    needs = signs = CHOOSERS

    def may_be_in(self, model: ir.Model, nodes: Sequence[ir.Node]) -> bool:
        return super().may_be_in(model, nodes) or any(map(is_list_of_ids, model.graph.inputs))

    def is_anchor(self, analysis: Analysis, node: ir.Node) -> bool:
        return router_at(analysis, node) is not None

    def draft(self, drafting: Drafting, anchor: ir.Node) -> Draft | None:
        analysis, packed = drafting.analysis, cache(partial(_packed, drafting))
        router, fused = router_at(analysis, anchor), FusedNodes(lambda x: _low_bit(packed(x)), _activation)
        if router is None or (found := match_experts(analysis, drafting.open_sizes, router, fused)) is None:
            return None
        region, patch = found.region, drafting.patch(found.region)
        dtype = analysis.dtype(region.outputs[0])
        assert dtype is not None
        mlps = Gatherer(analysis.dag, packed).mlps(found)
        x = patch.retype(found.x, analysis.dtype(found.x), dtype)
        node = experts.emit(patch, x, *_routing(analysis, patch, found, dtype), mlps, dtype)
        y = node.outputs[0]
        if found.addend is not None:
            y = patch.op("Add", patch.op("Reshape", found.addend, patch.op("Shape", y)), y)
        description = f"{router.chosen} of {len(found.mlps)} {'gated ' * bool(mlps.up)}experts"
        is_faster = self.has_form(drafting.job, node, analysis.ordinary, dtype, patch.opset)
        return Draft(region, patch, node, [y], [found.x, router.ids], description, is_faster, is_checked=True)


def _packed(drafting: Drafting, node: ir.Node) -> Packed | None:
    operator = drafting.operator_of(node)
    if not isinstance(operator, WeightOperator) or len(node.outputs) != 1:
        return None
    (packed,) = operator.read(NodeValidator(node, drafting.analysis.dag.types))
    return packed if packed.form.op == "matmul" else None


def _low_bit(packed: Packed | None) -> LowBit | None:
    if packed is None:
        return None
    count, picks = (packed.stack.count, packed.node.inputs[2]) if packed.stack else (1, None)
    return LowBit(packed.k, packed.n // count, packed.bias is not None, count, picks)


def _activation(node: ir.Node) -> tuple[Curve, int] | None:
    if not activation.OPERATOR.describes(node):
        return None
    return activation.read(node), node.attributes.get_int("halves", 0) or 0


def _routing(
    analysis: Analysis, patch: Patch, found: Experts, dtype: ir.DataType
) -> tuple[ir.Value, ir.Value]:
    """The ids and the weights, as our operator takes them."""
    router, (source, steps, is_dense, _) = found.router, found.weighting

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
