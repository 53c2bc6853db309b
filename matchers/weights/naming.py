"""Which matrices a user means by globs over the names of tensors and of nodes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import translate

import onnx_ir as ir

from matchers.graph.constants import stored_tensor, tensor_in
from matchers.graph.ops import name_of, operands
from matchers.graph.scopes import all_graphs, bodies, read_by

# torch.export numbers its nodes and many of its matrices, and lists the modules around each node here.
_SCOPES = "pkg.torch.onnx.name_scopes"
# A smaller tensor is a bias, or a constant that many chains share.
_SMALLEST = 256

Item = ir.Node | ir.Value


def names_of(item: Item) -> list[str]:
    scopes = item.metadata_props.get(_SCOPES, "") if isinstance(item, ir.Node) else ""
    return [name for name in (name_of(item), *re.findall(r"'([^']*)'", scopes)) if name]


def items_of(model: ir.Model) -> Iterator[Item]:
    """Its nodes and stored tensors, those of its branches and functions included."""
    for graph in all_graphs(model, functions=True):
        yield from graph.initializers.values()
        for node in graph:
            yield node
            yield from node.outputs if node.op_type == "Constant" else ()


def glob(pattern: str) -> re.Pattern[str]:
    """A bracket may be part of a name, as in `layers[0]`, or a choice of characters. Both readings count."""
    return re.compile(f"{translate(pattern)}|{translate(pattern.replace('[', '[[]'))}")


class NamedMatrices:
    """It is made before the model changes, as passes drop names, and then knows a matrix by its tensor."""

    def __init__(self, patterns: Sequence[str] = (), model: ir.Model | None = None) -> None:
        self._globs = {pattern: glob(pattern) for pattern in patterns}
        self._tensors: dict[int, tuple[ir.TensorProtocol, str]] = {}
        self.idle: list[str] = []
        """The patterns that match names of the model, but lead to no float matrix."""
        if model is None or not patterns:
            return
        sources, names = _Sources(model), {item: names_of(item) for item in items_of(model)}
        for pattern, matcher in self._globs.items():
            items = [item for item, own in names.items() if any(map(matcher.match, own))]
            tensors = [x for x in sources.of(items) if x.dtype.is_floating_point() and x.size >= _SMALLEST]
            self._tensors = {id(tensor): (tensor, pattern) for tensor in tensors} | self._tensors
            self.idle += [pattern] * bool(items and all(len(tensor.shape) < 2 for tensor in tensors))

    def pattern_for(self, reader: ir.Node, weight: Iterable[Item]) -> str | None:
        """`weight` is the nodes and the stored values that a matrix comes from, as they are named now."""
        if not self._globs:
            return None
        items = [reader, *weight]
        tensors = (id(stored_tensor(item)) for item in items if isinstance(item, ir.Value))
        names = [name for item in items for name in names_of(item)]
        known = (self._tensors[key][1] for key in tensors if key in self._tensors)
        named = (pattern for pattern, matcher in self._globs.items() if any(map(matcher.match, names)))
        return next(known, None) or next(named, None)


class _Sources:
    """The stored tensors from which a node's constant inputs are computed."""

    def __init__(self, model: ir.Model) -> None:
        self._functions = functions = model.functions
        self._arguments: defaultdict[ir.Value, list[ir.Value]] = defaultdict(list)
        graphs = all_graphs(model, functions=True)
        self._stored = {value for graph in graphs for value in graph.initializers.values()}
        self._stored.update(value for function in functions.values() for value in function.inputs)
        for node in (node for graph in graphs for node in graph):
            if (function := functions.get(node.op_identifier())) is not None:
                for parameter, argument in zip(function.inputs, node.inputs, strict=False):
                    self._arguments[parameter] += filter(None, [argument])
            # Any parameter may be an activation, so only what a node makes of one alone counts as stored.
            floats = [x for x in operands(node) if stored_tensor(x) is None]
            if self._stored.issuperset(operands(node)) and (len(floats) < 2 or node.graph is model.graph):
                self._stored.update(node.outputs)

    def of(self, items: Sequence[Item]) -> Iterator[ir.TensorProtocol]:
        """A branch or a call stands for all the nodes in it."""
        nodes = [item for item in items if isinstance(item, ir.Node)]
        pending = [item for item in items if isinstance(item, ir.Value)]
        pending += (value for node in nodes for value in read_by(node))
        entered: set[ir.Graph] = set()
        for node in nodes:
            tensors = (tensor_in(attr) for attr in node.attributes.values() if not attr.is_ref())
            yield from (tensor for tensor in tensors if tensor is not None)
            function = self._functions.get(node.op_identifier())
            for graph in {*bodies(node), *([] if function is None else [function.graph])} - entered:
                entered.add(graph)
                pending += graph.initializers.values()
                nodes += graph
        seen: set[ir.Value] = set()
        while pending:
            if (value := pending.pop()) in self._stored and value not in seen:
                seen.add(value)
                if (tensor := stored_tensor(value)) is not None:
                    yield tensor
                producer = value.producer()
                pending += self._arguments.get(value, ()) if producer is None else operands(producer)
