"""Puts a fused weight in its consumer's place."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from fuser.graph.editing import Editor, Patch
from fuser.graph.last_axis import leading_shape
from fuser.registry import Packed
from fuser.weights.costs import is_timed
from fuser.weights.decision import Context, Plan
from fuser.weights.fitting.packing import Packing
from fuser.weights.writing.embedding import look_up
from fuser.weights.writing.inputs import multiply_inputs
from fuser.weights.writing.product import arrange, multiply, multiply_again
from fuser.weights.writing.stack import multiply_each, multiply_routed, multiply_tiled, taken_apart
from matchers.weights.consumers.use import Link, Stack, Term
from matchers.weights.inputs import FedWeight


class Rewriter:
    """Takes plans in running order."""

    def __init__(self, editor: Editor, context: Context) -> None:
        self._editor = editor
        self._context = context
        self._matrices: dict[tuple[object, int], list[Packing]] = {}
        self._successors: dict[ir.Value, ir.Value] = {}
        self._arranged: dict[tuple[object, ...], ir.Value] = {}
        self.replaced: list[ir.Node] = []
        """The nodes whose outputs were taken over."""

    def apply(self, node: ir.Node, plan: Plan) -> list[ir.Node]:
        patch, use, epilogue = self._editor.at(node), plan.use, plan.epilogue
        x = _follow(patch, self._current(use.input), use.before)
        # The consumer's own factors apply before its result is rounded.
        dtype = plan.form.dtype if epilogue.scales_later else plan.dtype
        y = patch.convert(self._core(patch, x, plan), plan.form.dtype, dtype)
        y = _follow(patch, y, use.after)
        if use.batch is not None:
            y = patch.op("Expand", y, leading_shape(patch, self._current(use.batch), 2, [1, 1]))
        for term in epilogue.terms:
            y = self._term(patch, y, term, plan.dtype, dtype)
        y = patch.convert(y, dtype, plan.dtype)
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
            return multiply_again(patch, x, weight, form, plan.profile, plan.level)
        if isinstance(weight, Packing) and form.op == "gather":
            return look_up(patch, x, weight)
        column = plan.epilogue.bias
        bias = None if column is None else patch.constant("bias", column.astype(form.dtype))
        inside = bias if form.bias else None
        if isinstance(weight, FedWeight):
            x = patch.convert(x, plan.dtype, form.dtype)
            y = multiply_inputs(patch, x, weight, form, plan.profile, inside)
        else:
            # Projections of one activation mostly sort it alike, and then share that work.
            key = (patch.anchor.graph, x, form.dtype, weight.arrangement)
            if key not in self._arranged:
                typed = patch.convert(x, plan.dtype, form.dtype)
                # At fixed sizes, onnxruntime would keep an index for each activation in memory.
                shape = self._context.dag.shape(plan.use.input)
                by_elements = is_timed(plan.profile) and not (shape is not None and shape.is_static())
                self._arranged[key] = arrange(patch, typed, rank, weight, by_elements)
            if plan.use.stack is not None:
                return self._stacked(patch, self._arranged[key], plan, weight, plan.use.stack)
            y = multiply(patch, self._arranged[key], rank, weight, inside, plan.level)
        return y if bias is inside else patch.op("Add", y, bias)

    def _stacked(self, patch: Patch, x: ir.Value, plan: Plan, packing: Packing, stack: Stack) -> ir.Value:
        use, count, picks = plan.use, stack.count, stack.picks
        if isinstance(picks, ir.Value):
            picks = _follow(patch, self._current(picks), stack.links)
        if packing.layout is not None:
            return multiply_tiled(patch, x, use.rank, packing, count, picks)
        # Readers that share a packing share its matrices.
        if (key := (id(packing.b), count)) not in self._matrices:
            self._matrices[key] = taken_apart(packing, count, self._context.spool)

        def product(rows: ir.Value, index: int) -> ir.Value:
            matrix = replace(self._matrices[key][index], form=packing.form)
            return multiply(patch, rows, 2 if isinstance(picks, ir.Value) else None, matrix, None, plan.level)

        if isinstance(picks, ir.Value):
            return multiply_routed(
                patch, x, picks, count, (len(packing.columns), packing.n // count), product
            )
        return multiply_each(patch, x, stack.met, picks, product)

    def _term(self, patch: Patch, y: ir.Value, term: Term, operand_type: str, dtype: str) -> ir.Value:
        def scaled(value: ir.Value, source: str) -> ir.Value:
            if term.factor != 1:
                factor = patch.constant("factor", np.array(term.factor, np.float32))
                value, source = patch.op("Mul", patch.convert(value, source, "float32"), factor), "float32"
            return patch.convert(value, source, dtype)

        if term.operand is None:
            return scaled(y, dtype)
        operand = self._current(term.operand)
        operand = patch.reshape(operand, term.shape) if term.shape else operand
        return patch.op("Add", y, scaled(operand, operand_type))


def _follow(patch: Patch, value: ir.Value, links: Sequence[Link]) -> ir.Value:
    for link in links:
        operands = [patch.constant("operand", operand) for operand in link.operands]
        value = patch.node(link.op, [value, *operands], link.attributes).outputs[0]
    return value
