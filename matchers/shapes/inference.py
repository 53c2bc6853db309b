"""The type and shape of every value, from the graph's inputs and tensors.

value_info is often stale, so it is read only for an operator that we do not know.

onnx's own pass stops at the first fused operator, needs the model serialized, and makes a dimension of
each element of a long vector. So the graph is walked here, and onnx is asked about one node at a time.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any

import onnx_ir as ir

from matchers.graph.dag import Types
from matchers.graph.scopes import all_graphs, bodies
from matchers.shapes import facts, sizes
from matchers.shapes.call import Call, Rules
from matchers.shapes.equations import Equation, solve
from matchers.shapes.facts import UNKNOWN, Fact
from matchers.shapes.nodes import attribute_key, constant, infer_node, is_known
from matchers.shapes.sizes import Dim, Size
from matchers.shapes.zeros import Zeros

Inputs = Sequence[Fact | None]
Attributes = Mapping[str, ir.Attr]

_CACHE, _NONZERO = "fuser.types", "fuser.nonzero"
_ORDINARY = "ordinary"
_MOST_RESULTS = 4
_SOLVING_ROUNDS = 3
"""Once some sizes are known to be equal, others come out simpler and give more equations."""
_MOST_WALKS = 3
"""A node may show that a size cannot be 0, which the nodes before it had to allow."""
_MOST_TURNS = 3
"""A loop's body is followed this often, for the shapes of its carried values to settle."""
_DEEPEST = 64
"""Calls nested deeper than this have unknown outputs."""
_MOST_NODES_IN_CALLS = 1_000_000
"""A few nested functions or loops can stand for more nodes than could ever be visited."""


@dataclass(frozen=True)
class Shapes:
    """For each value of the main graph and its bodies."""

    facts: Mapping[ir.Value, Fact]
    equations: Sequence[Equation]
    disputed: Sequence[ir.Node]
    """Nodes that a runtime may refuse or get wrong, if it knows as much as we do when it loads the model."""
    opaque: Sequence[ir.Value]
    """The outputs of unknown operators. Their facts are the declared ones."""
    scopes: Mapping[ir.Graph | None, int]
    """For each body, the scope of the equations that hold whenever it runs."""
    nonzero: frozenset[Dim] = frozenset()
    """The sizes of the inputs at whose 0 the model fails."""

    def fact(self, value: ir.Value | None) -> Fact:
        return UNKNOWN if value is None else self.facts.get(value, UNKNOWN)

    @cached_property
    def types(self) -> Types:
        """As a model would declare them: an open size has the name that the inputs give it, or none."""
        declared: dict[Any, ir.Shape | None] = {None: None}
        for fact in self.facts.values():
            if fact.dims not in declared:
                declared[fact.dims] = ir.Shape(map(sizes.spelled, fact.dims or ()), frozen=True)
        return {value: (fact.dtype, declared[fact.dims]) for value, fact in self.facts.items()}


def infer_shapes(model: ir.Model, rules: Rules, given: Mapping[Any, Size] | None = None) -> Shapes:
    """The model must be sorted. `rules` are for the operators that onnx does not know.

    Each open axis of an input is a symbol of its own, and so is each size that only a run can tell.
    `given` puts other sizes in the place of such symbols. The result holds for any inputs on which the
    model runs: two sizes are equal only if it fails when they differ, and any open size may be 0.
    It is kept until the model changes.
    """
    results, key = _results(model), tuple((given or {}).items())
    if key not in results:
        if len(results) > _MOST_RESULTS:
            results.popitem()
        results[key] = _inferred(model, rules, given or {}, ordinary=False)
    return results[key]


def ordinary_shapes(model: ir.Model, rules: Rules) -> Shapes:
    """As in ordinary use, where open sizes that meet are equal: all inputs have one batch, for example.

    This tells what the axes mean. It is no ground for folding, since one of two such sizes may be 1.
    """
    results = _results(model)
    if _ORDINARY not in results:
        solved: dict[Any, Size] = {}
        shapes = _inferred(model, rules, solved, ordinary=True)
        for _ in range(_SOLVING_ROUNDS):
            before, solved = solved, solve(shapes.equations, solved)
            if solved == before:
                break
            shapes = _inferred(model, rules, solved, ordinary=True)
        results[_ORDINARY] = shapes
    return results[_ORDINARY]


def _results(model: ir.Model) -> dict[Hashable, Shapes]:
    """What has been inferred since the model last changed."""
    state = _state(model)
    cached: tuple[list[Any], dict[Hashable, Shapes]] | None = model.meta.get(_CACHE)
    if cached is None or cached[0] != state:
        cached = model.meta[_CACHE] = state, {}
    return cached[1]


def _inferred(model: ir.Model, rules: Rules, given: Mapping[Any, Size], *, ordinary: bool) -> Shapes:
    # What the model once needed of its inputs still counts when the node that needed it is folded.
    zeros, nonzero = Zeros(), set() if ordinary or given else model.meta.setdefault(_NONZERO, set())
    for _ in range(_MOST_WALKS):
        shared = _Context(rules, given, zeros, ordinary=ordinary)
        walk = _Walk(model, model.opset_imports, {}, shared)
        inputs = {x: shared.declared(x) for x in model.graph.inputs}
        axes = {(x, i): size for x, fact in inputs.items() for i, size in enumerate(fact.dims or ())}
        for axis in nonzero & axes.keys():
            zeros.forbid(axes[axis])
        walk.graph(model.graph, list(inputs.values()))
        nonzero.update(axis for axis, x in axes.items() if sizes.symbols_of(x) and not zeros.cases(x))
        if not zeros.learned_late():
            break
    found = tuple(shared.equations), tuple(walk.disputed), tuple(walk.opaque), shared.scopes
    return Shapes(walk.known, *found, frozenset(axes[axis] for axis in nonzero & axes.keys()))


def forget_types(model: ir.Model) -> None:
    """Let go of the cached result, which keeps removed nodes and their tensors alive."""
    model.meta.pop(_CACHE, None)


def _state(model: ir.Model) -> list[Any]:
    """Everything that inference reads. Nodes, values, attributes and tensors compare by identity."""
    state: list[Any] = [model.ir_version, dict(model.opset_imports), list(model.functions.values())]
    for graph in all_graphs(model):
        state += [(value, facts.of_declaration(value)) for value in graph.inputs]
        state += [(value, value.const_value) for value in graph.initializers.values()]
        state += [(n.op_identifier(), n.inputs, n.outputs, *n.attributes.data.values()) for n in graph]
        state += [(y.dtype, y.shape and y.shape.dims) for n in graph if n.domain for y in n.outputs]
        state.extend(graph.outputs)
    return state


class _Context:
    """What all the walks of one inference share."""

    def __init__(self, rules: Rules, given: Mapping[Any, Size], zeros: Zeros, *, ordinary: bool) -> None:
        self.zeros = zeros
        self.scope = 0
        self.walks = count(1)
        self.scopes: dict[ir.Graph | None, int] = {}
        self.ordinary = ordinary
        self.rules = rules
        self.equations: dict[Equation, None] = {}
        self.given = given
        self._places: dict[ir.Value, int] = {}
        self._namesakes: dict[str, Dim] = {}
        self.results: dict[Hashable, tuple[Sequence[Fact], bool]] = {}
        """The outputs of a node, and whether it is disputed."""
        self.depth = 0
        self.nodes_in_calls = 0

    def named(self, value: ir.Value, fact: Fact, names: Sequence[str | None] = ()) -> Fact:
        """With a symbol for each size that is not known. Symbols are numbered by their value's place."""
        place = self._places.setdefault(value, len(self._places) + 1)
        if self.ordinary and fact.dims:
            fact = fact._replace(dims=tuple(self.given.get(dim, dim) for dim in fact.dims))
        if fact.dims is None or not any(dim is None for dim in fact.dims):
            return fact

        def new(axis: int) -> Dim:
            return sizes.substituted(sizes.symbol((place, axis), names[axis] if names else None), self.given)

        return fact._replace(dims=tuple(new(i) if dim is None else dim for i, dim in enumerate(fact.dims)))

    def declared(self, value: ir.Value) -> Fact:
        """Of an input of the model, which a runtime holds to its declaration."""
        names = facts.declared_names(value)
        fact = self.named(value, facts.of_declaration(value), names)
        for name, size in zip(names, fact.dims or (), strict=False):
            if name:
                self._namesakes.setdefault(name, size)
        return fact

    def opaque(self, value: ir.Value, inputs: Inputs) -> Fact:
        """Of an unknown operator's output, whose declared type and rank are believed.

        So are its sizes in ordinary use, but for numbers that date from before an axis was made dynamic.
        """
        fact = facts.of_declaration(value)
        if fact.dims is None:
            return fact
        if not self.ordinary:
            return fact._replace(dims=(None,) * len(fact.dims))
        names = facts.declared_names(value)
        dims = [self._namesakes.get(name or "", size) for name, size in zip(names, fact.dims, strict=True)]
        for given in inputs:
            stale = facts.open_axes(given or UNKNOWN)
            if len(stale) > len(facts.open_axes(fact)):
                dims = [None if i in stale and isinstance(x, int) else x for i, x in enumerate(dims)]
        return fact._replace(dims=tuple(dims))


class _Walk:
    """One pass over the main graph, or over one call of a function."""

    def __init__(
        self, model: ir.Model, opsets: Mapping[str, int], bound: Attributes, shared: _Context
    ) -> None:
        self._model = model
        self._opsets = opsets
        self._bound = bound
        self._shared = shared
        self._in_call = opsets is not model.opset_imports
        self.known: dict[ir.Value, Fact] = {}
        self.disputed: dict[ir.Node, None] = {}
        self.opaque: dict[ir.Value, None] = {}

    def graph(self, graph: ir.Graph, inputs: Inputs) -> list[Fact]:
        known = self.known
        for value, fact in zip(graph.inputs, inputs, strict=False):
            if fact is not None:
                known[value] = self._named(value, fact)
        for value in graph.initializers.values():
            # From IR 4 on, a caller may override an initializer that is also an input.
            overridable = value.is_graph_input() and self._model.ir_version >= 4
            if value.const_value is not None and not overridable:
                known[value] = facts.of_tensor(value.const_value)
        self._shared.depth += 1
        for node in graph:
            outputs = self._node(node, [None if v is None else known.get(v) for v in node.inputs])
            for index, value in enumerate(node.outputs):
                known[value] = self._named(value, outputs[index] if index < len(outputs) else UNKNOWN)
        self._shared.depth -= 1
        return [known.get(value, UNKNOWN) for value in graph.outputs]

    def _body(self, body: ir.Graph, inputs: Inputs) -> list[Fact]:
        shared, outer = self._shared, self._shared.scope
        shared.scope = shared.scopes[body] = next(shared.walks)
        outputs = self.graph(body, inputs)
        shared.scope = outer
        return outputs

    def _named(self, value: ir.Value, fact: Fact) -> Fact:
        # The outputs of a call are remembered for all equal calls, so no symbol arises inside one.
        return fact if self._in_call else self._shared.named(value, fact)

    def _node(self, node: ir.Node, inputs: Inputs) -> Sequence[Fact]:
        resolved = {
            name: self._bound.get(attr.ref_attr_name or "") if attr.is_ref() else attr
            for name, attr in node.attributes.data.items()
        }
        attrs = {
            name: attr if attr.name == name else ir.Attr(name, attr.type, attr.value)
            for name, attr in resolved.items()
            if attr is not None and attr.value is not None
        }
        if (node.domain, node.op_type) == ("", "Constant"):
            return [constant(attrs)]
        shared, version = self._shared, self._opsets.get(node.domain, 0)
        function = self._model.functions.get(node.op_identifier())
        found: Sequence[Fact] = []
        if has_bodies := bool(attrs) and next(bodies(node), None) is not None:
            found = self._control_flow(node, attrs, [fact or UNKNOWN for fact in inputs])
        if node.domain and function is None and not is_known(node, version, shared.rules):
            self.opaque.update(dict.fromkeys(node.outputs))
            return [shared.opaque(value, inputs) for value in node.outputs]
        if has_bodies:
            return found
        used = tuple(value.name != "" for value in node.outputs)
        described = tuple(map(attribute_key, attrs.values()))
        key = node.op_identifier(), version, described, tuple(inputs), used, shared.scope
        if key not in shared.results:
            values = {name: attr.value for name, attr in attrs.items()}
            context = shared.equations, shared.zeros, shared.ordinary, shared.scope
            call = Call(node.op_type, values, inputs, len(node.outputs), *context)
            # A runtime that has a kernel for a function's name runs that, and not the body.
            if function is None or (node.domain, node.op_type) in shared.rules:
                found = infer_node(node, attrs, call, version, shared.rules)
            shared.results[key] = (
                self._call(function, attrs, inputs)
                if function is not None and not found
                else (found, call.is_disputed)
            )
        found, disputed = shared.results[key]
        if disputed:
            self.disputed[node] = None
        return found

    def _call(self, function: ir.Function, attrs: Attributes, inputs: Inputs) -> tuple[Sequence[Fact], bool]:
        if not self._affords(function.graph):
            return [], False
        opsets = {**self._model.opset_imports, **function.opset_imports}
        walk = _Walk(self._model, opsets, {**function.attributes, **attrs}, self._shared)
        return walk.graph(function.graph, inputs), bool(walk.disputed)

    def _affords(self, graph: ir.Graph) -> bool:
        self._shared.nodes_in_calls += len(graph)
        return self._shared.depth <= _DEEPEST and self._shared.nodes_in_calls <= _MOST_NODES_IN_CALLS

    def _control_flow(self, node: ir.Node, attrs: Attributes, inputs: list[Fact]) -> Sequence[Fact]:
        graphs = list(bodies(node))
        op = "" if node.domain else node.op_type
        if op == "Loop" and len(graphs) == 1:
            return self._loop(graphs[0], node, inputs)
        if op == "Scan" and len(graphs) == 1 and self._opsets.get("", 0) >= 9 and "num_scan_inputs" in attrs:
            return self._scan(graphs[0], attrs, inputs)
        results = [self._body(body, [self._shared.opaque(x, ()) for x in body.inputs]) for body in graphs]
        if op != "If" or len(results) != 2:
            return []
        if inputs and inputs[0].is_constant and inputs[0].items:
            taken = attrs["then_branch" if inputs[0].items[0] else "else_branch"].as_graph()
            return results[graphs.index(taken)]
        return list(map(facts.either, *results))

    def _turns(
        self, body: ir.Graph, before: list[Fact], initial: list[Fact], after: list[Fact]
    ) -> tuple[list[Fact], list[Fact]]:
        """What holds for the carried values on every turn, and the body's outputs after them.

        A carried value may change its shape on each turn, whatever the body declares.
        """
        first = len(before) // 2  # A Loop's body takes a count and a condition, and gives a condition.
        types = map(facts.of_declaration, body.inputs[len(before) :])
        carried = [
            fact._replace(items=None) if fact.dtype or fact.container else declared._replace(dims=None)
            for fact, declared in zip(initial, types, strict=False)
        ]
        for turn in count(1):
            if last := turn == _MOST_TURNS or not self._affords(body):
                carried = [facts.either(fact, UNKNOWN) for fact in carried]
            outputs = self._body(body, [*before, *carried, *after])[first:]
            widened = list(map(facts.either, carried, outputs))
            if last or widened == carried:
                break
            carried = widened
        return carried, outputs[len(carried) :]

    def _loop(self, body: ir.Graph, node: ir.Node, inputs: list[Fact]) -> list[Fact]:
        finals, steps = self._turns(body, list(map(facts.of_declaration, body.inputs[:2])), inputs[2:], [])
        limits = [fact for value, fact in zip(node.inputs[:2], inputs, strict=False) if value is not None]
        runs = all(x.items and isinstance(x.items[0], int) and x.items[0] > 0 for x in limits)
        outputs = zip(steps, body.outputs[1 + len(finals) :], strict=False)
        return [*finals, *(facts.stacked(self._step(*pair, runs=runs), 0, None) for pair in outputs)]

    def _scan(self, body: ir.Graph, attrs: Attributes, inputs: list[Fact]) -> list[Fact]:
        states = max(0, len(inputs) - attrs["num_scan_inputs"].as_int())
        in_axes, out_axes = (
            dict(enumerate(attrs[name].as_ints() if name in attrs else ()))
            for name in ("scan_input_axes", "scan_output_axes")
        )
        slices = [facts.sliced(fact, in_axes.get(index, 0)) for index, fact in enumerate(inputs[states:])]
        finals, steps = self._turns(body, [], inputs[:states], [fact for fact, _ in slices])
        length = slices[0][1] if slices else None
        runs = not self._shared.zeros.cases(length)
        outputs = enumerate(zip(steps, body.outputs[states:], strict=False))
        stacks = (facts.stacked(self._step(*x, runs=runs), out_axes.get(i, 0), length) for i, x in outputs)
        return [*finals, *stacks]

    def _step(self, fact: Fact, output: ir.Value, *, runs: bool) -> Fact:
        """What each turn adds to a stack. After no turn at all, a runtime has only the declared sizes."""
        return fact if runs or self._shared.ordinary else facts.either(fact, facts.of_declaration(output))
