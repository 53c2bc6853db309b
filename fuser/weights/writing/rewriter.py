"""Puts a fused weight in its consumer's place."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from fuser.contracts.weights import Packing
from fuser.graph.arranging import leading_shape
from fuser.graph.editing import Editor, Patch
from fuser.operators.lowbit.packed import Packed
from fuser.weights.planning import Plan
from fuser.weights.writing.product import arrange, look_up, multiply
from fuser.weights.writing.wired import multiply_again, multiply_inputs
from matchers.graph.dag import Dag
from matchers.weights.consumers.use import Link, Term
from matchers.weights.inputs import FedWeight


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
        x = _follow(patch, self._current(use.input), use.before)
        # The consumer's own factors apply before its result is rounded.
        dtype = plan.form.dtype if epilogue.scales_later else plan.dtype
        y = patch.retype(self._core(patch, x, plan), plan.form.dtype, dtype)
        y = _follow(patch, y, use.after)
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
            return look_up(patch, x, weight)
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
                self._arranged[key] = arrange(patch, typed, rank, weight, by_elements)
            if (stack := plan.use.stack) is not None:
                if isinstance(stack.picks, ir.Value):
                    stack = replace(stack, picks=_follow(patch, self._current(stack.picks), stack.links))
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


def _follow(patch: Patch, value: ir.Value, links: Sequence[Link]) -> ir.Value:
    for link in links:
        operands = [patch.constant("operand", operand) for operand in link.operands]
        value = patch.node(link.op, [value, *operands], link.attributes).outputs[0]
    return value
