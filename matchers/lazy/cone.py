"""The cone of a value (the nodes that compute it) as lazy tensors."""

from collections.abc import Callable
from functools import partial

import onnx_ir as ir

from matchers.graph.constants import stored_tensor
from matchers.graph.dag import Dag
from matchers.graph.refusals import Refusal
from matchers.graph.scopes import bodies
from matchers.lazy import einsum, elementwise, fallback, indexing, layout, quantize, sequences
from matchers.lazy.evaluate import BAD_OPERANDS, Evaluator
from matchers.lazy.expr import Array, Expr, Stored

# No tensor in a cone may have more elements than the larger of these two allows. The second leaves room
# for 1-bit codes broadcast over a batch of 32.
FREE_ELEMENTS = 1 << 24
ELEMENTS_PER_STORED_BYTE = 256
# A graph input costs nothing to declare, but its samples are allocated.
INPUT_ELEMENTS = 1 << 30

_QUANTIZERS = {"DequantizeLinear": quantize.dequantize, "QuantizeLinear": quantize.quantize}
# Each gives None for the cases that it leaves to the fallback.
_PARTIAL = {**indexing.LOWERINGS, "Einsum": einsum.lower}


class Cone:
    """`sample` gives stand-in contents for a graph input."""

    def __init__(self, dag: Dag, value: ir.Value, sample: Callable[[ir.Value], Array] | None = None) -> None:
        self.dag = dag
        self.value = value
        self.nodes = dag.cone(value)
        self.evaluator = Evaluator()
        self.exprs: dict[ir.Value, Expr] = {}
        self._sequences: dict[ir.Value, list[Expr]] = {}
        self.leaves = {leaf: expr for leaf in dag.leaves(value) if (expr := _leaf(leaf, sample)) is not None}
        self.stored_bytes = sum(-(-leaf.size * _bits(leaf.dtype) // 8) for leaf in self.leaves.values())

    def lower(self) -> Expr:
        """The value as a lazy tensor. Only shapes and indices are computed on the way."""
        if self.value in self.exprs:
            return self.exprs[self.value]
        self.exprs.update(self.leaves)
        for leaf, stored in self.leaves.items():
            if stored.fed and stored.size > INPUT_ELEMENTS:
                raise Refusal(
                    "too-large", leaf, f"a graph input of {stored.size:,} elements is too large to sample"
                )
        limit = max(FREE_ELEMENTS, ELEMENTS_PER_STORED_BYTE * self.stored_bytes)
        for node in self.nodes:
            if node.outputs[0] in self.leaves:
                continue
            try:
                lowered = self._lower(node)
                is_sequence = node.op_type in sequences.WRITERS
                results = {} if is_sequence else dict(zip(node.outputs, lowered, strict=True))
            except BAD_OPERANDS as error:
                raise Refusal(
                    "cannot-evaluate", node, f"{node.op_type} cannot be computed: {error}"
                ) from error
            for expr in lowered:
                if expr.size > limit:
                    message = (
                        f"{node.op_type} expands {self.stored_bytes:,} stored bytes to {expr.size:,} elements"
                    )
                    raise Refusal("too-large", node, f"{message}, past the limit of {limit:,}")
                _attribute(expr, node)
            self.exprs.update(results)
            if is_sequence:
                self._sequences[node.outputs[0]] = lowered
        if self.value not in self.exprs:
            raise Refusal("cannot-evaluate", self.value, "it is not a dense tensor")
        return self.exprs[self.value]

    def _lower(self, node: ir.Node) -> list[Expr]:
        operands = [None if value is None else self.exprs.get(value) for value in node.inputs]
        items = self._sequences.get(node.inputs[0]) if node.inputs and node.inputs[0] is not None else None
        tensors = list(self.dag.operands(node))[items is not None :]
        if any(value not in self.exprs for value in tensors):
            raise ValueError("it reads something that is not a dense tensor")
        call = layout.Call(node, operands, partial(self._now, node))
        if node.op_type in _QUANTIZERS and node.domain in ("", "com.microsoft"):
            return [_QUANTIZERS[node.op_type](call)]
        if node.domain:
            raise ValueError(f"it is not a standard operator, but one of {node.domain}")
        if next(bodies(node), None) is not None:
            raise ValueError("control flow in a constant is never run, as it may not end")
        if items is not None or node.op_type in sequences.WRITERS:
            return sequences.lower(call, items or [])
        if node.op_type in _PARTIAL and (result := _PARTIAL[node.op_type](call)) is not None:
            return [result]
        if node.op_type == "CastLike" and (like := node.inputs[1]) is not None:
            return [elementwise.cast(call.data, self.dag.dtype(like) or self.exprs[like].dtype)]
        if (moved := layout.lower(call)) is not None:
            return moved
        mapped = elementwise.lower(node, operands)
        return [mapped] if mapped is not None else fallback.lower(call, self.dag.opset)

    def _now(self, node: ir.Node, expr: Expr) -> Array:
        if expr.fed:
            raise Refusal(
                "input-layout", node, f"{node.op_type} takes its shape or indices from a graph input"
            )
        return self.evaluator.whole(expr)


def _bits(dtype: ir.DataType) -> int:
    return 8 if dtype.is_string() else dtype.bitwidth


def _leaf(value: ir.Value, sample: Callable[[ir.Value], Array] | None) -> Stored | None:
    if (tensor := stored_tensor(value)) is not None:
        return Stored(tensor.numpy, tensor.shape.numpy(), tensor.dtype, value)
    if sample is None or not value.is_graph_input() or value.shape is None or value.dtype is None:
        return None
    leaf = Stored(partial(sample, value), value.shape.numpy(), value.dtype, value)
    leaf.fed = frozenset({value})
    return leaf


def _attribute(result: Expr, node: ir.Node) -> None:
    """Mark the primitives that a node was lowered to as that node's."""
    pending = [result]
    while pending:
        expr = pending.pop()
        if expr.node is None and expr.inputs:
            expr.node = node
            pending.extend(expr.inputs)


def constant_array(dag: Dag, value: ir.Value, most: int) -> Array | None:
    """A constant of at most `most` elements, however it is spelled. None for anything else."""
    if not dag.is_constant(value):
        return None
    cone = Cone(dag, value)
    try:
        expr = cone.lower()
        return cone.evaluator.whole(expr) if expr.size <= most else None
    except Refusal:
        return None
