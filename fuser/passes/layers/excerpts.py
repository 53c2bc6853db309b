"""A few nodes of a model as a model of their own, to be run on made-up inputs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from fuser.formats import DOMAIN
from fuser.layers.expanding import expand_layers
from fuser.operators.operator import MICROSOFT
from fuser.run.engine import Engine, SessionSettings
from matchers.layers.analysis import Analysis, operands
from matchers.lazy.expr import Array
from matchers.shapes import sizes
from matchers.shapes.sizes import Size

_LARGEST_CONSTANT = 1 << 16
_MOST_DOUBLINGS = 16
# Every onnxruntime that can be installed beside this package loads these.
_IR_VERSION, _NEWEST_OPSET = 10, 23


class Excerpt:
    """Its names say nothing of where the nodes were, so equal layers give equal bytes."""

    def __init__(self, analysis: Analysis, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> None:
        self.fed: dict[str, ir.Value] = {}
        """By its name here, each value that the nodes read and that is no small constant."""
        copies: dict[ir.Value, ir.Value] = {}
        stored, made = [], []
        for node in _needed(nodes, outputs):
            for value in (value for value in operands(node) if value not in copies):
                name = f"v{len(copies)}"
                copy = copies[value] = ir.Value(name=name)
                if (array := _constant(analysis, value)) is not None:
                    copy.const_value = ir.Tensor(np.array(array), name=name)
                    stored.append(copy)
                else:
                    copy.type = ir.TensorType(analysis.dtype(value) or ir.DataType.FLOAT)
                    copy.shape = ir.Shape(
                        [x if isinstance(x, int) else None for x in analysis.known_dims(value, node)]
                    )
                    self.fed[name] = value
            for value in node.outputs:
                copies[value] = ir.Value(name=f"v{len(copies)}")
            inputs, results = (
                [value and copies[value] for value in node.inputs],
                [copies[y] for y in node.outputs],
            )
            made.append(ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), outputs=results))
        graph = ir.Graph(
            [copies[value] for value in self.fed.values()],
            [copies[value] for value in outputs],
            nodes=made,
            initializers=stored,
            opset_imports={"": min(analysis.dag.opset, _NEWEST_OPSET), MICROSOFT: 1, DOMAIN: 1},
            name="excerpt",
        )
        self._model = ir.Model(graph, ir_version=_IR_VERSION)

    def serialized(self) -> bytes:
        return bytes(ir.to_proto(self._model).SerializeToString())

    def engine(self) -> Engine:
        """Our layer operators run in their standard form, so no native library is needed."""
        expand_layers(self._model, foreign=False)
        return Engine(self.serialized(), SessionSettings(optimize=False, threads=1))


def _needed(nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> list[ir.Node]:
    """onnxruntime would run the others too."""
    read, found = set(outputs), []
    for node in reversed(nodes):
        if not read.isdisjoint(node.outputs):
            read.update(operands(node))
            found.append(node)
    return found[::-1]


def _constant(analysis: Analysis, value: ir.Value) -> Array | None:
    if value.const_value is not None and value not in analysis.exact.facts:
        return value.const_value.numpy()  # It was stored for a replacement, after the analysis was made.
    return analysis.constant(value, _LARGEST_CONSTANT)


def numbers(dims: Sequence[Any], given: Mapping[Any, int]) -> list[int]:
    """The sizes, for given values of their symbols."""
    return [size if isinstance(size := sizes.substituted(dim, given), int) else 1 for dim in dims]


def roomy(given: Mapping[Any, int], dims: Iterable[Size]) -> dict[Any, int]:
    """The symbols' values, raised until no division gives 0 or 1. A stride leaves nothing of a few places."""
    given = dict(given)
    for part in sorted({part for size in set(dims) for part in sizes.quotients_in(size)}, key=str):
        for _ in range(_MOST_DOUBLINGS):
            if numbers([part], given)[0] > 1:
                break
            above, below = map(sizes.symbols_of, part.args)
            given |= {symbol: 2 * given[symbol] for symbol in (above - below) & given.keys()}
    return given
