"""Puts a fused weight in its consumer's place, with the few standard nodes around the low-bit one.

x -> [factor] -> [pad, gather] -> [twice, for planes] -> the low-bit node -> [+ group sums of x @ correction]
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from fuser.contracts.weights import Packing
from fuser.graph.arranging import leading_shape, pad_last, regroup, take_last
from fuser.graph.editing import Editor, Patch
from fuser.layers.windows import WINDOWS
from fuser.operators.lowbit.packed import Packed
from fuser.weights.planning import Plan
from fuser.weights.wired import multiply_again, multiply_inputs
from matchers.graph.dag import Dag
from matchers.weights.consumers.use import Link, Term, Use
from matchers.weights.inputs import FedWeight

# In a shorter row, GatherElements does not win back the time of the nodes that make its indices.
_MANY_COLUMNS = 256


class Rewriter:
    """Takes plans in running order."""

    def __init__(self, editor: Editor, dag: Dag) -> None:
        self._editor = editor
        self._dag = dag
        self._successors: dict[ir.Value, ir.Value] = {}
        self._arranged: dict[tuple[object, ...], ir.Value] = {}
        self.replaced: list[ir.Node] = []
        """The nodes whose outputs were taken over."""

    def apply(self, node: ir.Node, plan: Plan) -> list[ir.Node]:
        patch, use, epilogue = self._editor.at(node), plan.use, plan.epilogue
        # Products that take one input through the very same links share their nodes.
        key = (node.graph, use.input, *use.before, use.windows and node)
        if (x := self._arranged.get(key)) is None:
            x = self._arranged[key] = rows_for(patch, self._current(use.input), use)
        # The consumer's own factors apply before its result is rounded.
        dtype = plan.form.dtype if epilogue.scales_later else plan.dtype
        y = patch.retype(self._core(patch, x, plan), plan.form.dtype, dtype)
        y = follow_links(patch, y, use.after)
        if use.batch is not None:
            y = patch.op("Expand", y, leading_shape(patch, self._current(use.batch), 2, [1, 1]))
        for term in epilogue.terms:
            y = self._term(patch, y, term, plan.dtype, dtype)
        y = patch.retype(y, dtype, plan.dtype)
        patch.replace(epilogue.output, y)
        self._successors[epilogue.output] = y
        self.replaced.append(epilogue.output.producer() or node)
        return patch.nodes

    def _current(self, value: ir.Value) -> ir.Value:
        return self._successors.get(value, value)

    def _core(self, patch: Patch, x: ir.Value, plan: Plan) -> ir.Value:
        weight, form, rank = plan.weight, plan.form, plan.use.rank
        assert weight is not None
        if isinstance(weight, Packed):
            return multiply_again(patch, x, weight, form, plan.backend.profile, plan.level)
        if isinstance(weight, Packing) and form.op == "gather":
            return _look_up(patch, x, weight)
        column = plan.epilogue.bias
        bias = None if column is None else patch.constant("bias", column.astype(form.dtype))
        inside = bias if form.bias else None
        if isinstance(weight, FedWeight):
            x = patch.retype(x, plan.dtype, form.dtype)
            y = multiply_inputs(patch, x, weight, form, plan.backend.profile, inside)
        else:
            # Projections of one activation mostly sort it alike, and then share that work.
            key = (patch.anchor.graph, x, form.dtype, weight.arrangement)
            if key not in self._arranged:
                typed = patch.retype(x, plan.dtype, form.dtype)
                # At fixed sizes, onnxruntime would keep an index for each activation in memory.
                shape = self._dag.shape(plan.use.input)
                by_elements = plan.backend.weights.is_timed and not (shape is not None and shape.is_static())
                self._arranged[key] = _arrange(patch, typed, rank, weight, by_elements)
            if (stack := plan.use.stack) is not None:
                if isinstance(stack.picks, ir.Value):
                    stack = replace(stack, picks=follow_links(patch, self._current(stack.picks), stack.links))
                return weight.storage.multiply_stack(patch, self._arranged[key], rank, weight, stack)
            y = multiply(patch, self._arranged[key], rank, weight, inside)
        return y if bias is inside else patch.op("Add", y, bias)

    def _term(self, patch: Patch, y: ir.Value, term: Term, operand_type: str, dtype: str) -> ir.Value:
        def scaled(value: ir.Value, source: str) -> ir.Value:
            if term.factor != 1:
                factor = patch.constant("factor", np.array(term.factor, np.float32))
                value, source = patch.op("Mul", patch.retype(value, source, "float32"), factor), "float32"
            return patch.retype(value, source, dtype)

        if term.operand is None:
            return scaled(y, dtype)
        operand = self._current(term.operand)
        operand = patch.reshape(operand, term.shape) if term.shape else operand
        return patch.op("Add", y, scaled(operand, operand_type))


def rows_for(patch: Patch, x: ir.Value, use: Use) -> ir.Value:
    """A consumer's input as its product takes it: [..., K]."""
    x = follow_links(patch, x, use.before)
    if use.windows is None:
        return x
    return patch.node(WINDOWS.name, [x], use.windows._asdict(), domain=WINDOWS.domain).outputs[0]


def follow_links(patch: Patch, value: ir.Value, links: Sequence[Link]) -> ir.Value:
    for link in links:
        operands = [patch.constant("operand", operand) for operand in link.operands]
        value = patch.node(link.op, [value, *operands], link.attributes).outputs[0]
    return value


def result_of(patch: Patch, node: ir.Node) -> ir.Value:
    """The low-bit node takes the name of the one that it replaces."""
    patch.inherit(node)
    return node.outputs[0]


def _arrange(patch: Patch, x: ir.Value, rank: int | None, packing: Packing, by_elements: bool) -> ir.Value:
    """The activations times any factor, in the node's column order, with zeros against padding.

    `by_elements` allows GatherElements, which on a CPU sorts a row several times as fast as Gather.
    """
    columns, k = packing.columns, packing.k
    if packing.factor is not None:
        x = patch.op("Mul", x, patch.constant("channel_factors", packing.factor))
    if np.array_equal(columns[:k], np.arange(k)):
        return pad_last(patch, x, rank, len(columns) - k)
    padded = len(columns) > k
    x = pad_last(patch, x, rank, int(padded))
    if k < _MANY_COLUMNS or not by_elements:
        return take_last(patch, x, k + padded, columns)
    rows = leading_shape(patch, patch.op("Shape", x), 1, [1])
    indices = patch.op("Expand", patch.constant("columns", columns.astype(np.int32)), rows)
    return patch.op("GatherElements", x, indices, axis=-1)


def multiply(
    patch: Patch, x: ir.Value, rank: int | None, packing: Packing, bias: ir.Value | None
) -> ir.Value:
    """`x` is arranged, and of the form's type."""
    y = result_of(patch, packing.storage.multiply(patch, for_planes(patch, x, packing), packing, bias))
    if packing.correction is None:
        return y
    sums = group_sums(patch, x, rank, packing)
    extra = patch.op("MatMul", sums, patch.constant("correction", packing.correction))
    return patch.op("Add", y, patch.retype(extra, "float32", packing.form.dtype))


def for_planes(patch: Patch, x: ir.Value, packing: Packing) -> ir.Value:
    return patch.op("Concat", x, x, axis=-1) if packing.planes else x


def group_sums(patch: Patch, x: ir.Value, rank: int | None, packing: Packing) -> ir.Value:
    """What the correction multiplies. In float32, since a sum of float16 activations may overflow."""
    assert packing.correction is not None
    groups, width = packing.correction.shape.numpy()[0], len(packing.columns)
    size = min(packing.stride, width)
    x = pad_last(patch, patch.retype(x, packing.form.dtype, "float32"), rank, groups * size - width)
    grouped = regroup(patch, x, rank, 1, [groups, size])
    # onnxruntime 1.24 does not reduce an empty tensor along an axis that is counted from the end.
    if rank is None:
        sums = patch.op("MatMul", grouped, patch.constant("ones", np.ones((size, 1), np.float32)))
        return patch.with_axes("Squeeze", sums, [-1])
    return patch.with_axes("ReduceSum", grouped, [rank], keepdims=0)


def _look_up(patch: Patch, indices: ir.Value, packing: Packing) -> ir.Value:
    form, width = packing.form, len(packing.columns)
    node, length = packing.storage.look_up(patch, indices, packing)
    rows, dtype = result_of(patch, node), form.dtype
    if packing.planes or packing.correction is not None:
        rows, dtype = patch.retype(rows, dtype, "float32"), "float32"
    if packing.planes:
        high, low = patch.slice(rows, -1, 0, width), patch.slice(rows, -1, width, 2 * width)
        rows, length = patch.op("Add", high, low), width
    places = np.argsort(packing.columns, kind="stable")[: packing.k]
    rows = take_last(patch, rows, length, places)
    if packing.correction is not None:
        table = np.ascontiguousarray(packing.correction.numpy().T)
        per_group = patch.op("Gather", patch.constant("correction_rows", table), indices)
        extra = take_last(patch, per_group, table.shape[1], places // packing.stride)
        rows = patch.op("Add", rows, extra)
    if packing.factor is not None:
        rows = patch.op("Mul", rows, patch.constant("channel_factors", packing.factor))
    return patch.retype(rows, dtype, form.dtype)
