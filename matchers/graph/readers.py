"""Which nodes read a stored tensor in the end: past the nodes that only prepare it, and inside functions."""

from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from matchers.graph.ops import CASTS, MEASURES, REARRANGES
from matchers.graph.scopes import bodies

Readers = Mapping[tuple[str, str, int], ir.Node]
"""By domain, operator and input, one node that reads the tensor so."""

# These hand their first input on, even where a caller gives it or a run computes its shape.
_CARRIERS = REARRANGES | CASTS | {"Expand"}


class FinalReaders:
    """Each value is walked once, however many tensors lead to it."""

    def __init__(self, model: ir.Model, graphs: Sequence[ir.Graph]) -> None:
        """`graphs` are sorted, and each comes after the one that holds it."""
        self._functions = model.functions
        self._found: dict[ir.Value, Readers] = {}
        self._preparing: set[ir.Node] = set()
        for node in (node for graph in graphs for node in graph):
            if all(map(self._is_stored, filter(None, node.inputs))) and not any(True for _ in bodies(node)):
                self._preparing.add(node)

    def of(self, value: ir.Value) -> Readers:
        pending, entered = [value], set()
        while pending:
            top = pending[-1]
            if top not in entered and top not in self._found:
                entered.add(top)
                pending += (
                    later for use in top.uses() for later in self._onward(*use) if later not in entered
                )
            elif pending.pop() not in self._found:
                self._found[top] = self._gather(top)
        return self._found[value]

    def _is_stored(self, value: ir.Value) -> bool:
        return value.is_initializer() or value.producer() in self._preparing

    def _gather(self, value: ir.Value) -> Readers:
        found: dict[tuple[str, str, int], ir.Node] = {}
        for node, index in value.uses():
            onward = list(self._onward(node, index))
            if not onward and node.op_type not in MEASURES | {"CastLike"}:
                found.setdefault((node.domain, node.op_type, index), node)
            for later in onward:
                found = {**self._found.get(later, {}), **found}
        return found

    def _onward(self, node: ir.Node, index: int) -> Iterator[ir.Value]:
        """The values under which that input goes on. There are none where the node is a reader."""
        if (function := self._functions.get(node.op_identifier())) is not None:
            yield from function.inputs[index : index + 1]
        elif node.domain or node.op_type in MEASURES or (node.op_type == "CastLike" and index):
            return
        elif node.op_type in ("Loop", "Scan"):
            yield from (value for body in bodies(node) for value in body.inputs[index : index + 1])
        elif node in self._preparing or (node.op_type in _CARRIERS and not index):
            yield from node.outputs
