"""Writes small float models as expressions, in any opset from 11 on, in a branch or a function too."""

from dataclasses import dataclass

import numpy as np
from onnx import helper

from fuser.probing.model_builder import onnx_type
from tests.graphs import Graph

END = 2**63 - 1
FIXED = {"batch": 2, "tokens": 5, "past": 3, "total": 8, "frames": 7}
SETTINGS = {
    "dtype": ["float32", "float16"],
    "opset": [17, 11, 12, 13, 14, 18, 20, 21, 23],
    "sizes": ["open", "fixed"],
    "place": ["main", "branch", "function"],
    "weights": ["float", "int4"],
}


@dataclass(frozen=True)
class Value:
    """`x.Sqrt()` writes a node. A number or an array among its operands becomes a constant of x's type."""

    g: "Expressions"
    name: str
    dtype: str
    __array_ufunc__ = None

    def __getattr__(self, op):
        if not op[0].isupper():
            raise AttributeError(op)
        return lambda *others, **attrs: self.g.op(op, self, *others, **attrs)

    def __add__(self, other):
        return self.Add(other)

    def __radd__(self, other):
        return self.g.op("Add", other, self)

    def __sub__(self, other):
        return self.Sub(other)

    def __rsub__(self, other):
        return self.g.op("Sub", other, self)

    def __mul__(self, other):
        return self.Mul(other)

    def __rmul__(self, other):
        return self.g.op("Mul", other, self)

    def __truediv__(self, other):
        return self.Div(other)

    def __rtruediv__(self, other):
        return self.g.op("Div", other, self)

    def __matmul__(self, other):
        return self.MatMul(other)

    def __neg__(self):
        return self.Neg()

    def to(self, dtype):
        return self if dtype == self.dtype else self.Cast(to=onnx_type(dtype), dtype=dtype)

    def size(self, axis):
        return self.Shape(dtype="int64").Gather([axis])

    def reshape(self, *dims):
        return self.Reshape(self.g.shape(*dims))

    def expand(self, *dims):
        return self.Expand(self.g.shape(*dims))

    def permute(self, *perm):
        return self.Transpose(perm=perm)

    def cut(self, axis, start, end=END, step=1):
        return self.Slice(*map(self.g.shape, (start, end, axis, step)))

    def take(self, axis, indices):
        return self.Gather(self.g.constant(indices, "int64"), axis=axis)

    def join(self, axis, *others):
        return self.Concat(*others, axis=axis)

    def split(self, axis, *parts):
        return self._listing("Split", "split", parts, 13, axis=axis, outputs=len(parts))

    def unsqueeze(self, *axes):
        return self._listing("Unsqueeze", "axes", axes, 13)

    def squeeze(self, *axes):
        return self._listing("Squeeze", "axes", axes, 13)

    def reduce(self, kind, *axes, keep=1):
        since = 13 if kind == "Sum" else 18
        return self._listing(f"Reduce{kind}", "axes", axes or [-1], since, keepdims=keep)

    def where(self, a, b):
        return self.g.op("Where", self, a, b, dtype=next(x.dtype for x in (a, b) if isinstance(x, Value)))

    def test(self, op, *others):
        """A comparison."""
        return self.g.op(op, self, *(self.g.constant(x, self.dtype) for x in others), dtype="bool")

    def _listing(self, op, name, items, since, **attrs):
        if self.g.opset < since:
            return self.g.op(op, self, **{name: list(items)}, **attrs)
        return self.g.op(op, self, self.g.shape(*items), **attrs)


class Expressions:
    """Writes into a Graph, with each value's type in hand."""

    def __init__(self, dtype="float32", opset=17, sizes="open", place="main", weights="float"):
        self.dtype, self.opset, self.place, self.weights = dtype, opset, place, weights
        self.fixed = FIXED if sizes == "fixed" else {}
        self._graph = Graph(opset)
        self._random = self._graph.rng

    def input(self, name, *dims, dtype=None):
        dims, dtype = [self.fixed.get(size, size) for size in dims], dtype or self.dtype
        return Value(self, self._graph.declare(dtype, dims, name), dtype)

    def output(self, *values):
        for value in values:
            self._graph.output(value.name, value.dtype)

    def constant(self, data, dtype=None):
        if isinstance(data, Value):
            return data
        dtype = dtype or self.dtype
        with np.errstate(over="ignore"):
            return Value(self, self._graph.constant(np.asarray(data).astype(dtype)), dtype)

    def noise(self, *dims):
        return self._random.standard_normal(dims)

    def linear(self, x, rows, columns):
        if self.weights == "float":
            return x @ (self.noise(rows, columns) / rows**0.5)
        codes = self.constant(self._random.integers(-8, 8, (rows, columns)), "int8")
        return x @ (codes.to(self.dtype) * (self._random.uniform(0.1, 0.3, columns) / rows**0.5))

    def shape(self, *dims):
        if not any(isinstance(size, Value) for size in dims):
            return self.constant(dims, "int64")
        parts = [size if isinstance(size, Value) else self.shape(size) for size in dims]
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=0)

    def count(self, start, end):
        """The numbers from one size up to another."""
        return self.op("Range", self.shape(start).squeeze(0), end.squeeze(0), 1)

    def op(self, op, *inputs, dtype=None, **attrs):
        dtype = dtype or next(x.dtype for x in inputs if isinstance(x, Value))
        self._graph.node(op, *(x if x is None else self.constant(x, dtype).name for x in inputs), **attrs)
        results = [Value(self, name, dtype) for name in self._graph.nodes[-1].output]
        return results if op == "Split" or len(results) > 1 else results[0]

    def body(self, dtype):
        """For a Scan. Its constants lie in this graph."""
        body = Expressions(dtype, self.opset)
        body._graph = self._graph.body()
        body._graph.constants = self._graph.constants
        return body

    def graph(self):
        return helper.make_graph(self._graph.nodes, "body", self._graph.inputs, self._graph.outputs)

    def model(self):
        inner, outer = self._graph, Graph(self.opset)
        if self.place == "main":
            return inner.model()
        outer.inputs = list(inner.inputs)
        outer.outputs = [helper.make_value_info(f"output{i}", x.type) for i, x in enumerate(inner.outputs)]
        names = [x.name for x in outer.outputs]
        if self.place == "branch":
            body, outer.constants = helper.make_graph(inner.nodes, "body", [], inner.outputs), inner.constants
            outer.If(outer.declare(bool, [], "flag"), outputs=names, then_branch=body, else_branch=body)
        else:
            layer = outer.function("Layer", inner, *(x.name for x in inner.outputs))
            layer(*(x.name for x in inner.inputs), outputs=names)
        return outer.model()
