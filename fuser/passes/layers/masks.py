"""Gives our attentions their masks as tables of a few rows, so that no tensor holds queries x keys."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial

import onnx_ir as ir

from fuser.contracts.outcomes import PassResult
from fuser.contracts.passes import Pass
from fuser.graph.arranging import Unavailable
from fuser.graph.editing import DraftEditor, Editor, Patch, remove_dead, set_inputs
from fuser.layers.attention import operator as attention
from fuser.layers.attention.signature import AttentionLayer, In, Settings
from fuser.layers.attention.tables import MOST_TESTS, TableWriter
from fuser.operators.layer import FLOAT, Layer
from fuser.registry import analyse, ordinary_shapes
from matchers.graph.ops import op_of, operand, operands
from matchers.graph.refusals import Refusal
from matchers.graph.scopes import all_nodes
from matchers.layers.analysis import Analysis
from matchers.masks.tables import (
    BATCH,
    BOOL,
    HEADS,
    INT64,
    KEYS,
    QUERIES,
    Step,
    TableReader,
    Term,
    lengths_in,
)
from matchers.shapes import sizes
from matchers.shapes.sizes import Dim

_OPSET = 11
"""From which there is Range."""
_Inputs = dict[In, ir.Value]


class OpenMasks(Pass):
    """Spells the tables of an earlier run out, for a target whose attentions take none."""

    def run(self, model: ir.Model) -> PassResult:
        nodes = [x for x in all_nodes(model) if attention.OPERATOR.describes(x) and operand(x, In.BOUNDS)]
        if not nodes or attention.is_kept(self.job):
            return PassResult()
        editor, shapes = Editor(model), ordinary_shapes(model)
        for node in nodes:
            layer = AttentionLayer.of(Layer(node, editor.at(node), shapes))
            masks = {index: layer.whole(index, mask) for index, mask in _masks_of(node).items()}
            set_inputs(node, masks | {In.MARKS: None, In.BOUNDS: None})
            node.attributes.pop("crop", None)
        return PassResult(True)


class TabulateMasks(Pass):
    group = "attention"

    def run(self, model: ir.Model) -> PassResult:
        nodes = [
            node
            for node in all_nodes(model)
            if attention.OPERATOR.describes(node) and _masks_of(node) and not operand(node, In.BOUNDS)
        ]
        if not nodes or not attention.is_kept(self.job) or model.opset_imports.get("", 0) < _OPSET:
            return PassResult()
        has_counted = _count_keys(model)
        analysis, editor = analyse(model), DraftEditor(model)
        written: dict[object, _Inputs] = {}
        plans, left = [], list[str]()
        for node in nodes:
            if not any(_is_square(analysis, mask) for mask in _masks_of(node).values()):
                continue
            reader, patch = TableReader(analysis, node, _keys(analysis, node)), editor.at(node)
            try:
                terms = {index: reader.read(mask) for index, mask in _masks_of(node).items()}
                writer = TableWriter(analysis, patch, list(terms.values()))
                key = node.graph, len(terms) > 1 and (reader.keys or node), *terms.items()
                cropped = partial(_cropped, analysis, patch, reader)
                inputs = tables = written.get(key) or writer.tables(terms, cropped)
                if Settings.of(node).broadcast:
                    inputs = _broadcast(analysis, writer, node, terms, inputs)
            except (Refusal, Unavailable) as why:
                left.append(why.message if isinstance(why, Refusal) else "its sizes cannot be read")
                editor.discard()
            else:
                plans.append((node, inputs, reader.crops))
                written[key] = tables
                patch.accept()
        old = [mask for node, *_ in plans for mask in _masks_of(node).values()]
        for node, inputs, crops in plans:
            set_inputs(node, inputs)
            if crops:
                node.attributes["crop"] = ir.AttrInt64("crop", 1)
        editor.finish()
        remove_dead((), old)
        notes = [f"an attention's mask stays a tensor of queries x keys, as {why}" for why in left[:1]]
        return PassResult(bool(plans) or has_counted, notes)


def _masks_of(node: ir.Node) -> _Inputs:
    return {index: mask for index in (In.BIAS, In.KEEP) if (mask := operand(node, index))}


def _cropped(analysis: Analysis, patch: Patch, reader: TableReader, marks: ir.Value) -> ir.Value:
    layer = AttentionLayer.of(Layer(reader.attention, patch, analysis.ordinary))
    if not (reader.crops or layer.settings.crop):
        return marks
    return patch.op("Slice", marks, patch.ints([0]), layer.total(), patch.ints([KEYS]))


def _is_square(analysis: Analysis, mask: ir.Value) -> bool:
    """Whether it has the axis of the queries, and a table would be smaller."""
    dims = analysis.exact.fact(mask).dims or ()
    return len(dims) in (3, 4) and _is_long(dims[-2]) and not analysis.dag.is_constant(mask)


def _is_long(size: Dim) -> bool:
    return not isinstance(size, int) or size > 1 << MOST_TESTS


def _count_keys(model: ir.Model) -> bool:
    """Exports reduce a mask over its keys, to find the queries that see none. That is done on a table too."""
    analysis, editor, counted = analyse(model), DraftEditor(model), []
    for node in all_nodes(model):
        cast = (
            operands(node)[0].producer() if op_of(node) in ("ReduceSum", "ReduceMax", "ReduceMin") else None
        )
        if cast is None or op_of(cast) != "Cast" or analysis.dtype(truth := operands(cast)[0]) != BOOL:
            continue
        if _is_square(analysis, truth) and analysis.reduced_axes(node) == [-1]:
            with suppress(Refusal, Unavailable):
                result = _reduced(analysis, patch := editor.at(node), node, truth)
                counted.append((patch.accept(), node, result))
            editor.discard()
    for patch_written, node, result in counted:
        patch_written.replace(node.outputs[0], result)
    editor.finish()
    remove_dead(node for _, node, _ in counted)
    return bool(counted)


def _reduced(analysis: Analysis, patch: Patch, node: ir.Node, truth: ir.Value) -> ir.Value:
    *lead, keys = dims = list(map(sizes.usual, analysis.exact.fact(truth).dims or ()))
    dtype, op = analysis.dtype(node.outputs[0]), op_of(node)
    if not _is_long(keys) or dtype not in (INT64, ir.DataType.INT32, FLOAT):
        raise Unavailable
    term = TableReader(analysis, node, keys).read_counted(truth)
    writer = TableWriter(analysis, patch, [term])
    result = writer.count(Step("Not", (term,)) if op == "ReduceMin" else term, keys)
    if op != "ReduceSum":
        result = patch.op("Equal" if op == "ReduceMin" else "Greater", result, patch.ints([0]))
    result = patch.cast(result, dtype or INT64)
    result = patch.with_axes("Squeeze", result, [1]) if len(dims) == 3 else result
    for after, (size, axis) in enumerate(
        zip(lead[::-1], (QUERIES, HEADS, BATCH) if len(lead) == 3 else (QUERIES, BATCH), strict=True), 1
    ):
        result = writer.repeated(
            result, (x for x in sizes.members(size) if x not in lengths_in(term, axis)), after
        )
    return (
        result if node.attributes.get_int("keepdims", 1) else patch.with_axes("Squeeze", result, [len(lead)])
    )


def _keys(analysis: Analysis, node: ir.Node) -> Dim:
    fact = analysis.exact.fact
    if (total := operand(node, In.TOTAL_LENGTH)) is not None:
        (length,) = fact(total).items or [None]
        return None if isinstance(length, float) else sizes.usual(length)
    if (tokens := operand(node, In.TOKENS)) is not None:
        return sizes.usual((fact(tokens).dims or [None])[-1])
    if len(node.outputs) == 1:
        return sizes.usual((fact(node.inputs[In.VALUE]).dims or [None] * 2)[-2])
    return sizes.usual((fact(node.outputs[1]).dims or [None] * 4)[2 - Settings.of(node).tokens_first])


def _broadcast(
    analysis: Analysis, writer: TableWriter, node: ir.Node, terms: Mapping[In, Term], tables: _Inputs
) -> _Inputs:
    """The inputs for a node whose masks may give it a batch or tokens that its queries and tables lack."""

    def members(value: ir.Value | None, axis: int) -> list[Dim]:
        dims = analysis.exact.fact(value).dims
        return [1] if value is None else sizes.members(sizes.usual(dims[axis])) if dims else [None]

    query, inputs = operands(node)[In.QUERY], dict(tables)
    own = query, operand(node, In.QUERY_COS) or operand(node, In.COS), None
    batches, tokens = ({size for x in own for size in members(x, axis)} - {None} for axis in (0, -2))
    kept = [{size for term in terms.values() for size in lengths_in(term, axis)} for axis in (BATCH, QUERIES)]
    for index, mask in _masks_of(node).items():
        inputs[index] = writer.repeated(
            inputs[index], (x for x in members(mask, 0) if x not in batches | kept[0]), 3
        )
        # A mask is no longer than the keys, which may be as many as the queries.
        short = members(mask, -1) if tokens.issuperset(sizes.members(_keys(analysis, node))) else []
        inputs[In.QUERY] = query = writer.repeated(
            query, (x for x in members(mask, -2) if x not in (*tokens, *kept[1], *short)), 1
        )
    return inputs
