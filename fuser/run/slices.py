"""Runs a model a few nodes at a time, so that memory follows its largest weights and not their sum.

A slice begins with products that do not depend on each other, and goes on up to the inputs of the next ones.
Every node runs as late as it can, which keeps few values alive between two slices.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import networkx as nx
import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import NameFixPass

from fuser.formats import DOMAIN
from fuser.graph.editing import Editor, unlist_initializers
from fuser.graph.inlining import inline, take_branch
from fuser.kernels.native import usable_cores
from fuser.registry import is_packed
from fuser.run.engine import Engine, EngineError, SessionSettings
from fuser.storage.tensors import SMALL_BYTES
from fuser.unfusing import expand_layers
from matchers.graph.constants import stored_tensor
from matchers.graph.ops import MAYBE_RANDOM, op_of, operands
from matchers.graph.scopes import all_nodes, bodies, read_by

T = TypeVar("T")
R = TypeVar("R")
Values = Mapping[str, Any]
"""Arrays by name."""
Step = Callable[[Values, Values], Values]
"""From the values that are alive before a slice, and its fed weights, to those that are alive after it."""
Stops = Mapping[ir.Value, Sequence[ir.Value]]
"""Weights that the caller feeds, each with the values that it wants to see before it does."""

_LARGE_BYTES = 4 << 20
_MOST_WORKERS = 4
_MOST_GATHERED_BYTES = 1 << 30
# The first in which an initializer need not be an input.
_LEAST_IR_VERSION = 4


def outputs_in_slices(
    model: ir.Model, feeds: Sequence[Values], names: Sequence[str]
) -> list[list[NDArray[Any]]]:
    """For each feed, the outputs of these names. Raises EngineError."""
    copy = model.clone()
    inline(copy, set(copy.functions))
    return _outputs(sliced(copy, feeds, names), feeds, names)


def _outputs(slices: Sequence["Slice"], feeds: Sequence[Values], names: Sequence[str]) -> list[list[Any]]:
    lives = list(feeds)
    for each in slices:
        move_on(lives, each.load(lives[0], len(lives)), {})
    return [[live[name] for name in names] for live in lives]


def move_on(lives: list[Values], run: Step, weights: Values) -> None:
    """Puts each one's successor in its place."""

    def step(place: int) -> None:
        lives[place] = run(lives[place], weights)

    side_by_side(step, range(len(lives)))


def side_by_side(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Whole runs on threads of their own waste less time than threads that share each small node."""
    with ThreadPoolExecutor(_workers()) as pool:
        try:
            return list(pool.map(work, items))
        finally:
            pool.shutdown(cancel_futures=True)


def _workers() -> int:
    return min(usable_cores(), _MOST_WORKERS)


def sliced(
    model: ir.Model, feeds: Sequence[Values], names: Sequence[str], stops: Stops | None = None
) -> list["Slice"]:
    """Changes the model, which has no functions. An If around weights gives way to the feeds' branch."""
    stops = stops or {}
    unlist_initializers(model)
    expand_layers(model, foreign=False)
    while _take_a_branch(model, feeds, stops):
        pass
    NameFixPass()(model)
    return _cut(model, [x for x in model.graph.outputs if x.name in names], stops)


def _is_large(value: ir.Value) -> bool:
    tensor = stored_tensor(value)
    return tensor is not None and tensor.dtype.is_floating_point() and tensor.nbytes >= _LARGE_BYTES


def _take_a_branch(model: ir.Model, feeds: Sequence[Values], stops: Stops) -> bool:
    def has_weights(nodes: Iterable[ir.Node]) -> bool:
        return any(x in stops or _is_large(x) for node in nodes for x in operands(node))

    for node in (node for node in model.graph if op_of(node) == "If"):
        if not has_weights(inner for body in bodies(node) for inner in body.all_nodes()):
            continue
        condition = operands(node)[0]
        if any(x in stops or _is_large(x) for each in _cone([condition]) for x in read_by(each)):
            continue
        found = _outputs(_cut(model, [condition], {}), feeds, [condition.name or ""])
        if len(choices := {bool(np.all(value)) for (value,) in found}) == 1:
            branches = [node.attributes[name].as_graph() for name in ("then_branch", "else_branch")]
            take_branch(Editor(model), node, *branches[:: 1 if choices.pop() else -1])
            return True
    return False


def _cone(values: Iterable[ir.Value], within: Set[ir.Node] | None = None) -> set[ir.Node]:
    found, pending = set[ir.Node](), list(values)
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in found and (within is None or node in within):
            found.add(node)
            pending += read_by(node)
    return found


def _cut(model: ir.Model, outputs: Sequence[ir.Value], stops: Stops) -> list["Slice"]:
    graph, places = model.graph, {node: place for place, node in enumerate(model.graph)}
    seen = {weight: [x for x in taps if x.graph is graph] for weight, taps in stops.items()}
    needed = _cone([*outputs, *(x for taps in seen.values() for x in taps)])
    reads = {node: list(dict.fromkeys(read_by(node))) for node in graph if node in needed}

    # What is computed from stored tensors alone is in no order: each slice repeats its part of that.
    varying, heavy, fixed = {*graph.inputs, *stops}, set[ir.Value](), set[ir.Node]()
    order: nx.DiGraph[ir.Node] = nx.DiGraph()
    starts = set[ir.Node]()
    for node, values in reads.items():
        has_weight = any(x in stops or x in heavy or _is_large(x) for x in values)
        is_output = not set(node.outputs).isdisjoint(outputs)
        if varying.isdisjoint(values) and node.op_type not in MAYBE_RANDOM and not is_output:
            fixed.add(node)
            heavy.update(node.outputs if has_weight else ())
            continue
        varying.update(node.outputs)
        starts.update([node] * has_weight)
        order.add_node(node)
    for node in list(order):
        before = (*reads[node], *(x for weight in reads[node] for x in seen.get(weight, ())))
        order.add_edges_from((maker, node) for x in before if (maker := x.producer()) and maker in order)

    # A node's height is the greatest number of starts on a way from it to the end.
    heights: dict[ir.Node, int] = {}
    levels: defaultdict[int, list[ir.Node]] = defaultdict(list)
    for node in reversed(list(nx.topological_sort(order))):
        heights[node] = max((heights[x] + (x in starts) for x in order.successors(node)), default=0)
        levels[heights[node]].append(node)

    slices, wanted = [], {*outputs}
    for height in sorted(levels):
        own = levels[height]
        nodes = sorted(
            {*own, *_cone((x for node in own for x in reads[node]), fixed)}, key=places.__getitem__
        )
        made = {y for node in nodes for y in node.outputs}
        read = dict.fromkeys(x for node in nodes for x in reads[node] if x not in made)
        gives = [y for node in nodes if node not in fixed for y in node.outputs if y in wanted]
        weights = [x for x in read if x in stops]
        slices.append(Slice(model, nodes, list(read), weights, gives, {x.name or "" for x in wanted}))
        wanted = wanted.difference(gives).union(
            (x for x in read if x in varying and x not in stops), (x for each in weights for x in seen[each])
        )
    return slices[::-1]


@dataclass(frozen=True)
class Slice:
    model: ir.Model
    nodes: Sequence[ir.Node]
    reads: Sequence[ir.Value]
    weights: Sequence[ir.Value]
    """The stops among what it reads."""
    gives: Sequence[ir.Value]
    keeps: Set[str]
    """The names of the values that are alive after it."""

    def load(self, example: Values, runs: int) -> Step:
        """For about so many `runs`, side by side."""
        graph, stored = onnx.GraphProto(name="slice"), {}
        given = {x.name: stored_tensor(x) for x in self.reads if x.name not in example}
        given |= {x.outputs[0].name: stored_tensor(x.outputs[0]) for x in self.nodes if _is_stored(x)}
        # Low-bit operators need constants. Other large tensors are fed, which copies nothing.
        packed = {x.name for node in self.nodes if _needs_constants(node) for x in read_by(node)}
        for name, tensor in ((name or "", x) for name, x in given.items() if x is not None):
            if tensor.dtype.is_floating_point() and tensor.nbytes >= SMALL_BYTES and name not in packed:
                stored[name] = tensor.numpy()
            else:
                graph.initializer.append(ir.serde.serialize_tensor(tensor))
                graph.initializer[-1].name = name
        graph.node.extend(ir.serde.serialize_node(node) for node in self.nodes if not _is_stored(node))
        live = {name: example[name] for x in self.reads if (name := x.name or "") in example}
        shapes = {x.name: x.shape for x in self.reads if x.is_graph_input()}
        shapes |= {name: ir.Shape(array.shape) for name, array in stored.items()}
        graph.input.extend(_declared(name, x, shapes.get(name)) for name, x in (stored | live).items())
        graph.input.extend(map(ir.serde.serialize_value, self.weights))
        graph.output.extend(onnx.ValueInfoProto(name=y.name) for y in self.gives)
        imports = [onnx.helper.make_opsetid(*each) for each in self.model.opset_imports.items()]
        version = max(self.model.ir_version, _LEAST_IR_VERSION)
        proto = onnx.ModelProto(graph=graph, opset_import=imports, ir_version=version)
        tiled = any(node.domain == DOMAIN for node in all_nodes(self.model))
        threads = usable_cores() - min(_workers(), runs) + 1
        engine = Engine(
            proto.SerializeToString(), SessionSettings(optimize=False, tiled=tiled, threads=threads)
        )

        def run(live: Values, weights: Values) -> Values:
            feed = {**live, **stored, **weights}
            self._check_gathers(feed)
            found = {**live, **(engine.run(feed) if self.gives else {})}
            return {name: value for name, value in found.items() if name in self.keeps}

        return run

    def _check_gathers(self, feed: Values) -> None:
        """Some exports copy an expert's matrix for each token that picks it."""
        for node in (node for node in self.nodes if op_of(node) in ("Gather", "GatherND")):
            data, indices = (feed.get(x.name or "") for x in operands(node))
            if data is None or indices is None or data.ndim < 3:
                continue
            if indices.size * data[:1].nbytes > _MOST_GATHERED_BYTES and not node.attributes.get_int("axis"):
                raise EngineError("the float model would copy gigabytes of matrices for one prompt")


def _is_stored(node: ir.Node) -> bool:
    return op_of(node) == "Constant" and stored_tensor(node.outputs[0]) is not None


def _needs_constants(node: ir.Node) -> bool:
    nodes = (node, *(x for body in bodies(node) for x in body.all_nodes()))
    return any(is_packed(x) or x.op_type == "QMoE" for x in nodes)


def _declared(name: str, value: Any, shape: ir.Shape | None) -> onnx.ValueInfoProto:
    """A fixed size stays, as ONNX infers a width of 0 for an Attention whose values have no known size."""
    if isinstance(value, list):
        dtype = onnx.helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else onnx.TensorProto.FLOAT
        return onnx.helper.make_tensor_sequence_value_info(name, dtype, None)
    dtype = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
    sizes = [x if isinstance(x, int) else None for x in shape] if shape else [None] * value.ndim
    return onnx.helper.make_tensor_value_info(name, dtype, sizes)
