"""Gives our attentions their masks as tables of a few rows, so that no tensor holds queries x keys."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from fuser.contracts.outcomes import PassResult
from fuser.contracts.passes import Pass
from fuser.graph.arranging import SizeWriter, Unavailable
from fuser.graph.editing import DraftEditor, Editor, Patch, remove_dead, set_inputs
from fuser.layers.attention import operator as attention
from fuser.layers.attention.signature import AttentionLayer, In, Settings
from fuser.operators.layer import Layer
from fuser.registry import analyse, ordinary_shapes
from matchers.graph.ops import operand, operands
from matchers.graph.refusals import Refusal
from matchers.graph.scopes import all_nodes
from matchers.layers.analysis import Analysis
from matchers.masks.tables import Count, Number, Side, Sum, TableReader, Term, Test, tests_in
from matchers.shapes import sizes
from matchers.shapes.sizes import Dim

INT64 = ir.DataType.INT64
_MOST_TESTS = 5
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
        analysis, editor = analyse(model), DraftEditor(model)
        written: dict[object, _Inputs] = {}
        plans, left = [], list[str]()
        for node in nodes:
            if not any(_is_square(analysis, mask) for mask in _masks_of(node).values()):
                continue
            reader, patch = TableReader(analysis, node, _keys(analysis, node)), editor.at(node)
            try:
                terms = {index: reader.read(mask) for index, mask in _masks_of(node).items()}
                writer = _Writer(analysis, patch, list(terms.values()))
                key = node.graph, *terms.items()
                inputs = tables = written.get(key) or writer.tables(terms)
                if Settings.of(node).broadcast:
                    inputs = _broadcast(analysis, writer.sizes, node, inputs)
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
        return PassResult(bool(plans), notes)


def _masks_of(node: ir.Node) -> _Inputs:
    return {index: mask for index in (In.BIAS, In.KEEP) if (mask := operand(node, index))}


def _is_square(analysis: Analysis, mask: ir.Value) -> bool:
    """Whether it has the axis of the queries, and a table would be smaller."""
    dims = analysis.exact.fact(mask).dims or ()
    is_small = len(dims) != 4 or (isinstance(dims[2], int) and dims[2] <= 1 << _MOST_TESTS)
    return not is_small and not analysis.dag.is_constant(mask)


def _keys(analysis: Analysis, node: ir.Node) -> Dim:
    fact = analysis.exact.fact
    if (total := operand(node, In.TOTAL_LENGTH)) is not None:
        (length,) = fact(total).items or [None]
        return None if isinstance(length, float) else sizes.usual(length)
    if len(node.outputs) == 1:
        return sizes.usual((fact(node.inputs[In.VALUE]).dims or [None] * 2)[-2])
    return sizes.usual((fact(node.outputs[2]).dims or [None] * 4)[2 - Settings.of(node).tokens_first])


def _broadcast(analysis: Analysis, writer: SizeWriter, node: ir.Node, tables: _Inputs) -> _Inputs:
    """The inputs for a node whose masks may give it a batch or tokens that its queries and tables lack."""

    def members(value: ir.Value | None, axis: int) -> list[Dim]:
        dims = analysis.exact.fact(value).dims
        return [1] if value is None else sizes.members(sizes.usual(dims[axis])) if dims else [None]

    def expanded(value: ir.Value, size: Dim, after: int) -> ir.Value:
        if size is None:
            raise Unavailable
        return writer.patch.op("Expand", value, writer.shape([size, *[1] * after]))

    query, inputs = operands(node)[In.QUERY], dict(tables)
    own = query, operand(node, In.QUERY_COS) or operand(node, In.COS), None
    batches, tokens = ({size for x in own for size in members(x, axis)} - {None} for axis in (0, -2))
    for index, mask in _masks_of(node).items():
        for size in (size for size in members(mask, 0) if size not in batches):
            inputs[index] = expanded(inputs[index], size, 3)
        # A mask is no longer than the keys, which may be as many as the queries.
        short = members(mask, -1) if tokens.issuperset(sizes.members(_keys(analysis, node))) else []
        for size in (size for size in members(mask, -2) if size not in (*tokens, *short)):
            inputs[In.QUERY] = query = expanded(query, size, 1)
    return inputs


class _Writer:
    """All that it writes has four axes. The rows of a table lie on that of the queries."""

    def __init__(self, analysis: Analysis, patch: Patch, terms: Sequence[Term]) -> None:
        self._analysis, self._patch, self._written = analysis, patch, dict[Term, ir.Value]()
        self._tests = list(dict.fromkeys(test for term in terms for test in tests_in(term)))
        if len(self._tests) > _MOST_TESTS:
            raise Refusal("other-function", patch.anchor, "it compares queries and keys in too many ways")
        inputs = analysis.dag.model.graph.inputs
        self.sizes = SizeWriter(patch, [(x, analysis.exact.fact(x).dims or ()) for x in inputs])

    def term(self, term: Term) -> ir.Value:
        if term not in self._written:
            self._written[term] = self._new(term)
        return self._written[term]

    def tables(self, terms: Mapping[In, Term]) -> _Inputs:
        """With the marks and the bounds, which have those of each test along the second axis."""
        tables = {index: self.term(term) for index, term in terms.items()}
        if not self._tests:
            return tables
        bounds = self._stacked([test.bounds for test in self._tests])
        offsets = self._along(1, [test.offset for test in self._tests], INT64)
        marks = self._stacked([test.marks for test in self._tests])
        return tables | {In.MARKS: marks, In.BOUNDS: self._patch.op("Add", bounds, offsets)}

    def _along(self, axis: int, numbers: Sequence[float], dtype: ir.DataType) -> ir.Value:
        shape = [-1 if place == axis else 1 for place in range(4)]
        return self._patch.constant("mask", np.array(numbers, dtype.numpy()).reshape(shape))

    def _new(self, term: Term) -> ir.Value:
        if isinstance(term, Side):
            return self._side(term)
        if isinstance(term, Number):
            return self._along(0, [term.value], term.dtype)
        if isinstance(term, Test):
            bit, rows = self._tests.index(term), range(1 << len(self._tests))
            return self._along(2, [row >> bit & 1 for row in rows], ir.DataType.BOOL)
        inputs = [x and self.term(x) for x in term.operands]
        if term.op == "Clip":
            inputs[1:] = [x and self._patch.reshape(x, []) for x in inputs[1:]]
        return self._patch.op(term.op, *inputs, **dict(term.attributes))

    def _side(self, side: Side) -> ir.Value:
        patch, source, axes = self._patch, side.source, side.axes
        value = patch.count(self.sizes.size(source.size)) if isinstance(source, Count) else source
        if any(axis not in (None, place) for place, axis in enumerate(axes, 4 - len(axes))) or len(axes) > 4:
            if ones := [place for place, axis in enumerate(axes) if axis is None]:
                value = patch.with_axes("Squeeze", value, ones)
            value = patch.unsqueeze(value, [axis for axis in range(4) if axis not in axes])
        elif len(axes) < 4:
            value = patch.unsqueeze(value, range(4 - len(axes)))
        for cut in side.cuts:
            axis = patch.retype(patch.ints([cut.axis]), INT64, self._analysis.dtype(cut.end) or INT64)
            value = patch.op("Slice", value, cut.start, cut.end, axis)
        return value

    def _sum(self, form: Sum) -> ir.Value:
        total = None
        for factor, side in sorted(form, key=lambda each: -each[0]):
            dtype = INT64 if isinstance(side.source, Count) else self._analysis.dtype(side.source)
            value = self._patch.retype(self.term(side), dtype, INT64)
            if total is None and factor > 0:
                total = value
            else:
                total = self._patch.op("Add" if factor > 0 else "Sub", total or self._sum(()), value)
        return total or self.term(Number(0, INT64))

    def _stacked(self, forms: Sequence[Sum]) -> ir.Value:
        first, *others = dict.fromkeys(forms)
        value = self._sum(first)
        for form in others:
            is_own = self._along(1, [each == form for each in forms], ir.DataType.BOOL)
            value = self._patch.op("Where", is_own, self._sum(form), value)
        return value
