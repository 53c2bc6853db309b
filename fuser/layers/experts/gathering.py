"""Collects the matrices of a matched block, wherever each expert has them. Only the biases are read."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

import numpy as np
import onnx_ir as ir

from fuser.layers.experts.matrices import Matrices
from fuser.layers.experts.operator import Mlps
from fuser.layers.kind import Drafting
from fuser.operators.checks import NodeValidator
from fuser.operators.layer import Unreadable
from fuser.operators.lowbit.packed import Packed
from fuser.operators.operator import WeightOperator
from matchers.layers.experts.match import Experts
from matchers.layers.experts.mlps import Linear, as_slice
from matchers.layers.experts.routers import LowBit
from matchers.layers.experts.terms import Stored
from matchers.lazy.cone import Cone
from matchers.lazy.elementwise import FLOAT_TYPES
from matchers.lazy.evaluate import Evaluator
from matchers.lazy.expr import Array, Expr, Reshape, Window


class Gatherer:
    def __init__(self, drafting: Drafting) -> None:
        self._dag, self._operator_of = drafting.analysis.dag, drafting.operator_of
        self._nodes: dict[ir.Node, LowBit | None] = {}
        self._packed: dict[ir.Value, Packed] = {}
        self._cones: dict[ir.Value, Cone] = {}
        self._last: Cone | None = None

    def low_bit(self, node: ir.Node) -> LowBit | None:
        """None unless the node is a product with low-bit matrices."""
        if node not in self._nodes and isinstance(operator := self._operator_of(node), WeightOperator):
            first, *_ = weights = operator.read(NodeValidator(node, self._dag.types))
            self._packed.update(zip(node.outputs, weights, strict=True))
            count, picks = (first.stack.count, node.inputs[2]) if first.stack else (1, None)
            found = LowBit(
                first.k, tuple(x.n // count for x in weights), first.bias is not None, count, picks
            )
            self._nodes[node] = found if first.form.op == "matmul" else None
        return self._nodes.get(node)

    def mlps(self, found: Experts) -> Mlps:
        gates, ups, downs, gatings = zip(*found.mlps, strict=True)
        up = self._stack(ups) if ups[0] else None
        return Mlps(self._stack(gates), up, self._stack(downs), gatings[0], found.weighting.is_first)

    def _stack(self, linears: Sequence[Linear]) -> Matrices:
        parts = []
        for (source, columns), run in groupby(linears, lambda each: (each.matrix.source, each.columns)):
            own = list(run)
            part = self._codes(source, own) if source in self._packed else self._floats(source, own)
            parts.append(part if columns == range(part.n) else part.columns(as_slice(columns)))
        stack = Matrices.joined(parts)
        if not any(each.biases for each in linears):
            return stack
        biases = np.zeros((stack.count, stack.n), np.float32)
        for row, each in zip(biases, linears, strict=True):
            for bias, columns in each.biases:
                row += self._reader(bias)()[as_slice(columns)]
        return stack.with_bias(biases)

    def _codes(self, output: ir.Value, linears: Sequence[Linear]) -> Matrices:
        matrices = Matrices.of_packed(self._packed[output])
        if [each.matrix.index for each in linears] != list(range(matrices.count)):
            raise Unreadable("its experts do not take the low-bit matrices once each, in their order")
        return matrices

    def _floats(self, value: ir.Value, linears: Sequence[Linear]) -> Matrices:
        largest = max(self._cone(value).leaves.values(), key=lambda leaf: leaf.size)
        if largest.dtype not in FLOAT_TYPES:
            raise Unreadable("its experts' weights are codes that were not fused", "unsupported-type")

        def matrix(read: Callable[[], Array], inputs_first: bool) -> Array:
            return read().T if inputs_first else read()

        def one(linear: Linear) -> Matrices:
            load = partial(matrix, self._reader(linear.matrix), linear.inputs_first)
            n, k = linear.matrix.shape[:: -1 if linear.inputs_first else 1]
            return Matrices.of_floats(load, 1, n, k)

        return Matrices.joined([one(each) for each in linears])

    def _cone(self, value: ir.Value) -> Cone:
        if value not in self._cones:
            cone = self._cones[value] = Cone(self._dag, value)
            if self._last is not None:
                cone.continue_from(self._last)
            cone.lower()
            self._last = cone
        return self._cones[value]

    def _reader(self, stored: Stored) -> Callable[[], Array]:
        """It holds no part of the graph."""
        return partial(_read, self._cone(stored.source).lower(), stored.index, stored.shape)


def _read(expr: Expr, index: int, shape: tuple[int, ...]) -> Array:
    if expr.shape == shape:
        return Evaluator().whole(expr)
    stacked = (expr.size // int(np.prod(shape)), *shape)
    stack = expr if expr.shape == stacked else Reshape(expr, stacked)
    return np.asarray(Evaluator().window(stack, Window(0, index, index + 1))[0])
