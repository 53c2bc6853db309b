"""Where the values of an input go in a graph."""

from collections.abc import Collection, Iterator

import onnx_ir as ir

from fuser.run.measured import MeasuredModel
from matchers.graph.constants import stored_tensor
from matchers.graph.scopes import all_nodes, bodies

# Operators that hand on the values of their first input.
CARRIERS = frozenset(
    {"Cast", "CastLike", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Tile"}
    | {"Transpose", "Unsqueeze"}
)
# These hand on a part of them.
PICKERS = frozenset({"Gather", "GatherElements", "GatherND", "Split"})
_MEASURERS = frozenset({"Shape", "Size"})

Use = tuple[ir.Node, int]


class Flow:
    def __init__(self, measured: MeasuredModel) -> None:
        self.measured = measured
        self._outputs = set(measured.model.graph.outputs)
        self._outer = {
            inner: outer
            for node in all_nodes(measured.model)
            if node.op_type == "If"
            for branch in bodies(node)
            for inner, outer in zip(branch.outputs, node.outputs, strict=False)
        }
        fed = [value for value in measured.model.graph.inputs if not value.is_initializer()]
        self.live = self.reach(fed)
        """The values that depend on the contents of an input, and not only on its shape."""

    def aliases(self, value: ir.Value) -> Iterator[ir.Value]:
        """The value, and the outputs of the If nodes that return it."""
        yield value
        if value in self._outer:
            yield from self.aliases(self._outer[value])

    def uses(self, value: ir.Value) -> Iterator[Use]:
        for alias in self.aliases(value):
            yield from (use for use in alias.uses() if use.node.op_type not in _MEASURERS)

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

    def output_of(self, value: ir.Value) -> ir.Value | None:
        """The model's output that holds these values."""
        copies = self.copies(value, CARRIERS | {"Concat"})
        return next(
            (alias for each in copies for alias in self.aliases(each) if alias in self._outputs), None
        )

    def reach(self, sources: list[ir.Value]) -> set[ir.Value]:
        """All that is computed from the contents of these values."""
        found, pending = set(sources), list(sources)
        while pending:
            value = pending.pop()
            after = [*self.aliases(value), *(each for node, _ in self.uses(value) for each in node.outputs)]
            pending += [each for each in after if each not in found]
            found.update(after)
        return found

    def size(self, value: ir.Value | None, axis: int) -> int | None:
        shape = self.measured.shapes.fact(value).dims or (value.shape if value else None)
        if shape is None or not -len(shape) <= axis < len(shape):
            return None
        return size if isinstance(size := shape[axis], int) and size >= 0 else None


def _hands_on(node: ir.Node, slot: int, through: Collection[str]) -> bool:
    if node.op_type == "Where":
        return "Where" in through and slot > 0
    return node.op_type in through and (slot == 0 or node.op_type == "Concat")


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
