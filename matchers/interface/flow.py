"""Where the values of an input go in a graph."""

from collections.abc import Collection, Iterator

import onnx_ir as ir

from matchers.graph.constants import stored_tensor
from matchers.graph.ops import CASTS, GATHERS, MEASURES, REARRANGES, REPEATS
from matchers.graph.scopes import bodies
from matchers.interface.ports import STANDARD, Ports, PortTable
from matchers.shapes.inference import Shapes

CARRIERS = REARRANGES | CASTS | REPEATS | {"Slice"}
"""Operators that hand on the values of their first input."""
PICKERS = GATHERS | {"Split"}
"""These hand on a part of them."""
_NO_PORTS = Ports()

Use = tuple[ir.Node, int]


class Flow:
    """Walks a sorted model once. It sees into the branches of an If, and out of them."""

    def __init__(self, model: ir.Model, shapes: Shapes, ports: PortTable) -> None:
        self.graph, self.shapes, self._ports = model.graph, shapes, {**STANDARD, **ports}
        self.outputs = set(model.graph.outputs)
        self._outer: dict[ir.Value, ir.Value] = {}
        # For each value, a bit for each input on whose contents, and not only on whose shape, it depends.
        self._sources: dict[ir.Value | None, int] = {
            x: 1 << index for index, x in enumerate(self.graph.inputs)
        }
        self._required = sum(self._sources[x] for x in self.graph.inputs if not x.is_initializer())
        self._trace(model.graph)

    def _trace(self, graph: ir.Graph) -> None:
        sources = self._sources
        for node in graph:
            bits = 0
            for value in () if node.op_type in MEASURES else node.inputs:
                bits |= sources.get(value, 0)
            if bits:
                sources.update(dict.fromkeys(node.outputs, bits))
            for body in bodies(node):
                self._trace(body)
                for inner, outer in zip(body.outputs, node.outputs, strict=False):
                    if node.op_type == "If":
                        self._outer[inner] = outer
                        sources[outer] = sources.get(outer, 0) | sources.get(inner, 0)

    def is_live(self, value: ir.Value | None) -> bool:
        """Whether it depends on the contents of an input that has no default."""
        return bool(self._sources.get(value, 0) & self._required)

    def depends(self, value: ir.Value | None, on: ir.Value) -> bool:
        """Whether it depends on the contents of that input."""
        return bool(self._sources.get(value, 0) & self._sources.get(on, 0))

    def ports(self, node: ir.Node) -> Ports:
        return self._ports.get((node.domain, node.op_type), _NO_PORTS)

    def aliases(self, value: ir.Value) -> Iterator[ir.Value]:
        """The value, and the outputs of the If nodes that return it."""
        yield value
        if value in self._outer:
            yield from self.aliases(self._outer[value])

    def uses(self, value: ir.Value) -> Iterator[Use]:
        for alias in self.aliases(value):
            yield from (use for use in alias.uses() if use.node.op_type not in MEASURES)

    def copies(self, value: ir.Value, through: Collection[str] = CARRIERS) -> list[ir.Value]:
        """The value, and those that the operators `through` make of it, nearest first."""
        found, seen = [value], {value}
        for each in found:
            for node, slot in self.uses(each):
                if _hands_on(node, slot, through):
                    found += [output for output in node.outputs if output not in seen]
                    seen.update(node.outputs)
        return found

    def readers(self, value: ir.Value, through: Collection[str] = CARRIERS) -> list[Use]:
        """The nodes, in any graph, that do more with these values than hand them on."""
        uses = (use for each in self.copies(value, through) for use in self.uses(each))
        return [(node, slot) for node, slot in uses if not _hands_on(node, slot, through)]

    def output_of(self, value: ir.Value, through: Collection[str] = CARRIERS | {"Concat"}) -> ir.Value | None:
        """The model's output that holds these values."""
        aliases = (alias for each in self.copies(value, through) for alias in self.aliases(each))
        return next((alias for alias in aliases if alias in self.outputs), None)

    def rank(self, value: ir.Value) -> int:
        return len(self.shapes.fact(value).dims or value.shape or ())

    def size(self, value: ir.Value | None, axis: int) -> int | None:
        """As inferred, or else as declared."""
        for shape in (self.shapes.fact(value).dims, value and value.shape):
            if shape and -len(shape) <= axis < len(shape) and isinstance(size := shape[axis], int):
                return size if size >= 0 else None
        return None


def _hands_on(node: ir.Node, slot: int, through: Collection[str]) -> bool:
    if node.op_type == "Where":
        return "Where" in through and slot > 0
    return node.op_type in through and (slot == 0 or node.op_type == "Concat")


def multiplies(node: ir.Node) -> bool:
    """In any domain, and with any form of weight."""
    return any(word in node.op_type for word in ("MatMul", "Gemm", "Conv"))


def convolves(node: ir.Node) -> bool:
    return node.op_type in ("Conv", "TiledConv")


def is_float(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()


def scalar(value: ir.Value | None) -> float | None:
    """The one number that fills a constant, whatever shape it is spread to."""
    while value is not None and (node := value.producer()) is not None and node.op_type != "Constant":
        if node.op_type == "ConstantOfShape":
            filler = node.attributes.get_tensor("value")
            return 0.0 if filler is None else float(filler.numpy().item())
        if node.op_type not in CARRIERS:
            return None
        value = node.inputs[0]
    tensor = None if value is None else stored_tensor(value)
    if tensor is None or tensor.size != 1 or tensor.dtype.is_string():
        return None
    return float(tensor.numpy().item())
