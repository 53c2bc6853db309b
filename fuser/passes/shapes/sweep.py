"""A walk through the graph in which each node is folded, dropped, or merged with an equal one before it."""

from collections import ChainMap, Counter
from collections.abc import Hashable, Iterator

import onnx_ir as ir

from fuser.contracts.outcomes import PassResult
from fuser.contracts.passes import Pass
from fuser.graph.editing import Editor, remove_dead
from fuser.graph.inlining import take_branch
from fuser.passes.shapes.folding import fixed_target, folded, nonzero_places, small_array, unchanged
from fuser.registry import infer_shapes
from matchers.graph.constants import stored_tensor
from matchers.graph.ops import MAYBE_RANDOM, op_of, operands
from matchers.graph.scopes import all_graphs, all_nodes, bodies, upstream
from matchers.lazy.expr import Array
from matchers.shapes.facts import MOST_ITEMS
from matchers.shapes.inference import Shapes
from matchers.shapes.nodes import attribute_key

# A folded float can become a size, and so allow more. Exports need one round, and a second that finds
# nothing.
_MOST_ROUNDS = 6
# Runtimes match these in pairs around one operator, and expect each operator to have its own.
_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
# The nodes that this pass writes take their shapes as inputs, and other opsets broadcast by other rules.
_OLDEST_OPSET = 7


class FoldShapes(Pass):
    group = "shapes"

    def run(self, model: ir.Model) -> PassResult:
        rounds = 0
        while (
            model.opset_imports.get("", 0) >= _OLDEST_OPSET and rounds < _MOST_ROUNDS and _Sweep(model).run()
        ):
            rounds += 1
        return PassResult(rounds > 0)


class _Sweep:
    def __init__(self, model: ir.Model) -> None:
        self._model, self._editor, self._shapes = model, Editor(model), infer_shapes(model)
        self._kept = upstream(model, self._shapes.disputed)
        """Folding these would tell a runtime the sizes at which it refuses a node, or gets it wrong."""
        self._constants: dict[Hashable, ir.Value] = {}
        self._firsts: dict[ir.Value, ir.Value] = {}
        self._stored: dict[ir.Value, bool] = {}
        """For each value that is computed from stored tensors alone, whether one of them may be a weight."""
        self._replaced: list[ir.Node] = []
        self._orphans: list[ir.Value] = []

    def run(self) -> bool:
        if _drop_failing_branches(self._editor, self._shapes):
            return True
        for node, places in nonzero_places(self._model).items():
            if not node.outputs[0].is_graph_output() and node not in self._kept:
                self._replace(node, [self._constant(places)])
        self._visit(self._model.graph, ChainMap())
        remove_dead(self._replaced, self._orphans)
        return bool(self._replaced or self._orphans)

    def _visit(self, graph: ir.Graph, seen: ChainMap[Hashable, list[ir.Value]]) -> None:
        for node in list(graph):
            if inner := list(bodies(node)):
                for body in inner:
                    self._visit(body, seen.new_child())
            elif (
                not self._holds_a_weight(node)
                and node not in self._kept
                and not node.domain
                and node.op_type not in (*MAYBE_RANDOM, *_QUANTIZERS)
            ):
                self._simplify(node, seen)

    def _holds_a_weight(self, node: ir.Node) -> bool:
        """Whether the node may be part of a weight's chain, or read one. Those are for `FuseWeights`."""
        values = node.outputs if node.op_type == "Constant" else operands(node)
        for value in values:
            if value not in self._stored and (tensor := stored_tensor(value)) is not None:
                self._stored[value] = _may_be_a_weight(tensor)
        weighty = [value for value in values if self._stored.get(value)]
        if all(value in self._stored for value in values):
            self._stored.update(dict.fromkeys(node.outputs, bool(weighty) and node.op_type != "Shape"))
            return bool(weighty) and node.op_type != "Shape"
        return any(stored_tensor(value) is None for value in weighty)

    def _simplify(self, node: ir.Node, seen: ChainMap[Hashable, list[ir.Value]]) -> None:
        if not node.outputs or any(value.is_graph_output() for value in node.outputs):
            return self._share_inputs(node)
        if not any(value.uses() for value in node.outputs):
            return None
        if len(node.outputs) == 1:
            if (array := folded(node, self._shapes)) is not None:
                return self._replace(node, [self._constant(array)])
            if (same := unchanged(node, self._shapes)) is not None:
                return self._replace(node, [same])
        self._share_inputs(node)
        attributes = [attribute_key(node.attributes[name]) for name in sorted(node.attributes)]
        keys: list[Hashable] = [
            (node.op_type, node.inputs, tuple(attributes), tuple(bool(y.name) for y in node.outputs))
        ]
        fact = self._shapes.fact(node.outputs[0])
        if len(node.outputs) == 1 and fact.items is not None and all(item is not None for item in fact.items):
            keys.append(fact)
        earlier = next((seen[key] for key in keys if key in seen), None)
        if earlier is not None:
            self._replace(node, earlier)
        seen.update(dict.fromkeys(keys, earlier or list(node.outputs)))
        return None

    def _share_inputs(self, node: ir.Node) -> None:
        """Equal constants become one, so that the nodes that read them can be seen to be equal."""
        if (target := fixed_target(node, self._shapes)) is not None:
            node.attributes.pop("allowzero", None)
            self._rewire(node, 1, self._editor.at(node).ints(target))
        for index, value in enumerate(node.inputs):
            if (
                value is not None
                and value.graph is self._model.graph
                and value.is_initializer()
                and not self._stored.get(value)
                and (first := self._first_equal(value)) is not value
            ):
                self._rewire(node, index, first)

    def _first_equal(self, value: ir.Value) -> ir.Value:
        if value not in self._firsts:
            array = small_array(value)
            self._firsts[value] = (
                value if array is None else self._constants.setdefault(_contents(array), value)
            )
        return self._firsts[value]

    def _rewire(self, node: ir.Node, index: int, value: ir.Value) -> None:
        old = node.inputs[index]
        assert old is not None
        self._orphans.append(old)
        node.replace_input_with(index, value)

    def _constant(self, array: Array) -> ir.Value:
        key = _contents(array)
        if key not in self._constants:
            self._constants[key] = self._editor.constant("c", array)
        return self._constants[key]

    def _replace(self, node: ir.Node, values: list[ir.Value]) -> None:
        for old, new in zip(node.outputs, values, strict=True):
            old.replace_all_uses_with(new)
        self._replaced.append(node)


def _contents(array: Array) -> Hashable:
    return array.dtype.name, array.shape, array.tobytes()


def _may_be_a_weight(tensor: ir.TensorProtocol) -> bool:
    """Anything but a few numbers in a wide type."""
    if (
        tensor.dtype.is_string()
        or tensor.size > MOST_ITEMS
        or sum(size > 1 for size in tensor.shape.numpy()) > 1
    ):
        return True
    return tensor.size > 1 and tensor.dtype != ir.DataType.BOOL and tensor.dtype.bitwidth <= 8


def _drop_failing_branches(editor: Editor, shapes: Shapes) -> bool:
    """An If whose condition is known gives way to its taken branch, if the other holds a disputed node.

    torch writes `x.squeeze(axis)` as an If that squeezes only if the size is 1. A runtime that knows the size
    to be 4 refuses the whole model for the branch that is never taken.
    """
    disputed, names = set(shapes.disputed), Counter[str | None]()
    # Inner ones first, so that each is still in its place when its turn comes.
    for node in reversed(list(all_nodes(editor.model))) if disputed else ():
        if op_of(node) != "If" or not (condition := shapes.fact(node.inputs[0])).is_constant:
            continue
        taken, other = (node.attributes[name].as_graph() for name in ("then_branch", "else_branch"))
        if not condition.array().all():
            taken, other = other, taken
        if not disputed.isdisjoint(other.all_nodes()):
            names = names or Counter(x.name for graph in all_graphs(editor.model) for x in _named(graph))
            for each in (each for each in _named(taken) if each.name and names[each.name] > 1):
                each.name = editor.fresh(each.name or "")
            take_branch(editor, node, taken, other)
    return bool(names)


def _named(graph: ir.Graph) -> Iterator[ir.Node | ir.Value]:
    yield from (*graph.inputs, *graph.initializers.values())
    for node in graph:
        yield node
        yield from node.outputs
