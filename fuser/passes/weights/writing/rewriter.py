"""Puts a fused weight in its consumer's place."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fuser.graph.axes import leading_shape
from fuser.graph.editing import Editor, Patch
from fuser.passes.weights.fitting.packing import Packing
from fuser.passes.weights.writing.embedding import look_up
from fuser.passes.weights.writing.inputs import multiply_inputs
from fuser.passes.weights.writing.product import arrange, multiply
from fuser.targets import Form, Profile
from matchers.weights.consumers.use import Link, Term, Use
from matchers.weights.epilogue import Epilogue
from matchers.weights.inputs import FedWeight


@dataclass(frozen=True, eq=False)
class Fusion:
    """All that is needed to replace one output of one node. Deciding it changed nothing."""

    node: ir.Node
    use: Use
    epilogue: Epilogue
    dtype: str
    """The activations'."""
    form: Form
    weight: Packing | FedWeight
    level: int = 0


class Rewriter:
    """Takes fusions in running order."""

    def __init__(self, editor: Editor, profile: Profile) -> None:
        self._editor = editor
        self._profile = profile
        self._successors: dict[ir.Value, ir.Value] = {}
        self._arranged: dict[tuple[object, ...], ir.Value] = {}
        self.replaced: list[ir.Node] = []
        """The nodes whose outputs were taken over."""

    def apply(self, fusion: Fusion) -> list[ir.Node]:
        patch, use, epilogue = self._editor.at(fusion.node), fusion.use, fusion.epilogue
        x = _follow(patch, self._current(use.input), use.before)
        y = patch.convert(self._core(patch, x, fusion), fusion.form.dtype, fusion.dtype)
        y = _follow(patch, y, use.after)
        if use.batch is not None:
            y = patch.op("Expand", y, leading_shape(patch, self._current(use.batch), 2, [1, 1]))
        for term in epilogue.terms:
            y = self._term(patch, y, term, fusion.dtype)
        self.take_over(patch, epilogue.output, y)
        return patch.nodes

    def take_over(self, patch: Patch, old: ir.Value, new: ir.Value) -> None:
        patch.replace(old, new)
        self._successors[old] = new
        if (producer := old.producer()) is not None:
            self.replaced.append(producer)

    def _current(self, value: ir.Value) -> ir.Value:
        return self._successors.get(value, value)

    def _core(self, patch: Patch, x: ir.Value, fusion: Fusion) -> ir.Value:
        weight, form, rank = fusion.weight, fusion.form, fusion.use.rank
        if isinstance(weight, Packing) and form.op == "gather":
            return look_up(patch, x, weight)
        column = fusion.epilogue.bias
        bias = None if column is None else patch.constant("bias", column.astype(form.dtype))
        inside = bias if form.bias else None
        if isinstance(weight, FedWeight):
            x = patch.convert(x, fusion.dtype, form.dtype)
            y = multiply_inputs(patch, x, weight, form, self._profile, inside)
        else:
            # Projections of one activation mostly sort it alike, and then share that work.
            key = (fusion.node.graph, x, form.dtype, weight.columns.tobytes())
            if key not in self._arranged:
                self._arranged[key] = arrange(patch, patch.convert(x, fusion.dtype, form.dtype), rank, weight)
            y = multiply(patch, self._arranged[key], rank, weight, inside, fusion.level)
        return y if bias is inside else patch.op("Add", y, bias)

    def _term(self, patch: Patch, y: ir.Value, term: Term, dtype: str) -> ir.Value:
        def scaled(value: ir.Value) -> ir.Value:
            if term.factor == 1:
                return value
            factor = patch.constant("factor", np.array(term.factor, np.float32))
            return patch.convert(
                patch.op("Mul", patch.convert(value, dtype, "float32"), factor), "float32", dtype
            )

        if term.operand is None:
            return scaled(y)
        operand = self._current(term.operand)
        return patch.op("Add", y, scaled(patch.reshape(operand, term.shape) if term.shape else operand))


def _follow(patch: Patch, value: ir.Value, links: Sequence[Link]) -> ir.Value:
    for link in links:
        operands = [patch.constant("operand", operand) for operand in link.operands]
        value = patch.node(link.op, [value, *operands], link.attributes).outputs[0]
    return value
