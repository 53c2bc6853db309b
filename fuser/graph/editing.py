"""Adds nodes and constants to a model under fresh names, in forms that its opset allows."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from matchers.graph.scopes import all_graphs, all_nodes, bodies

# Integer constants up to this size (shapes, axes) are stored once, however often they are asked for.
_SHARED_ELEMENTS = 16


def data_type(name: str) -> ir.DataType:
    return ir.DataType.BFLOAT16 if name == "bfloat16" else ir.DataType.from_numpy(np.dtype(name))


@contextmanager
def constant_initializers(model: ir.Model) -> Iterator[None]:
    """Before IR 4 every initializer is listed as an input, and is a constant all the same.

    Inside this block none is listed, so that they can come and go as in any later model.
    """
    if model.ir_version >= 4:
        yield
        return
    graph, order = model.graph, {value: place for place, value in enumerate(model.graph.inputs)}
    unlist_initializers(model)
    yield
    for value in graph.initializers.values():
        assert value.const_value is not None
        value.dtype, value.shape = value.const_value.dtype, ir.Shape(value.const_value.shape.numpy())
    listed = sorted([*graph.inputs, *graph.initializers.values()], key=lambda v: order.get(v, len(order)))
    graph.inputs.clear()
    graph.inputs.extend(listed)


def unlist_initializers(model: ir.Model, but: str | None = None) -> int:
    """Take the initializers out of the graph's inputs, and say how many there were."""
    inputs = model.graph.inputs
    real = [value for value in inputs if not value.is_initializer() or value.name == but]
    count = len(inputs) - len(real)
    inputs.clear()
    inputs.extend(real)
    return count


class Editor:
    """The names in use in one model."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self._store = model.graph
        self._taken: set[str | None] = set()
        self._suffixes: defaultdict[str, int] = defaultdict(int)
        self.node_names: Counter[str | None] = Counter()
        self._constants: dict[object, ir.Value] = {}
        for graph in all_graphs(model):
            self._taken.update(value.name for value in graph.inputs)
            self._taken.update(graph.initializers)
            for node in graph:
                self.node_names[node.name] += 1
                self._taken.add(node.name)
                self._taken.update(value.name for value in node.outputs)

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._suffixes[stem] += 1
            name = f"{stem}_{self._suffixes[stem]}"
        self._taken.add(name)
        return name

    def constant(self, stem: str, data: NDArray[Any] | ir.TensorProtocol) -> ir.Value:
        """Store a tensor in the main graph, where every subgraph can read it. One tensor is stored once."""
        tensor = ir.Tensor(data) if isinstance(data, np.ndarray) else data
        key: object = id(tensor)  # The value keeps the tensor, and so its id, alive.
        if tensor.size <= _SHARED_ELEMENTS and tensor.dtype == ir.DataType.INT64:
            key = (tensor.shape.numpy(), tensor.tobytes())
        if (value := self._constants.get(key)) is None or not value.is_initializer():
            tensor.name = self.fresh(stem)
            value = self._constants[key] = ir.Value(name=tensor.name, const_value=tensor)
            self._store.register_initializer(value)
        return value

    def constants(self) -> list[ir.Value]:
        """All that were stored through this editor, of which some may have ended up unread."""
        return list(self._constants.values())

    def at(self, node: ir.Node) -> "Patch":
        return Patch(self, node)


class Patch:
    """New nodes that go in just before an old one."""

    def __init__(self, editor: Editor, anchor: ir.Node) -> None:
        self.editor = editor
        self.anchor = anchor
        self.stem = anchor.name or anchor.outputs[0].name or anchor.op_type
        self.opset = editor.model.opset_imports.get("", 1)
        self.nodes: list[ir.Node] = []

    def node(
        self,
        op: str,
        inputs: Sequence[ir.Value | None],
        attrs: Mapping[str, Any],
        *,
        domain: str = "",
        outputs: int = 1,
    ) -> ir.Node:
        name = self.editor.fresh(f"{self.stem}/{op}")
        inputs = list(inputs)
        while inputs and inputs[-1] is None:
            inputs.pop()
        values = [ir.Value(name=self.editor.fresh(f"{name}_output")) for _ in range(outputs)]
        node = ir.node(op, inputs, attrs, domain=domain, outputs=values, name=name)
        self.add(node)
        return node

    def add(self, node: ir.Node) -> None:
        self.anchor.prepend(node)
        self.nodes.append(node)
        if node.domain:
            self.editor.model.opset_imports.setdefault(node.domain, 1)

    def op(self, op: str, *inputs: ir.Value | None, domain: str = "", **attrs: Any) -> ir.Value:
        return self.node(op, inputs, attrs, domain=domain).outputs[0]

    def constant(self, role: str, data: NDArray[Any] | ir.TensorProtocol) -> ir.Value:
        return self.editor.constant(f"{self.stem}/{role}", data)

    def ints(self, values: Sequence[int]) -> ir.Value:
        return self.constant("ints", np.array(values, np.int64))

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return self.op("Cast", value, to=int(dtype))

    def retype(self, value: ir.Value, source: ir.DataType | str | None, to: ir.DataType | str) -> ir.Value:
        """A Cast, if the types differ. Either both are given by name, or neither."""
        return value if source == to else self.cast(value, data_type(to) if isinstance(to, str) else to)

    def reshape(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        return self.op("Reshape", value, self.ints(shape))

    def slice(self, value: ir.Value, axis: int, start: int, end: int) -> ir.Value:
        return self.op("Slice", value, self.ints([start]), self.ints([end]), self.ints([axis]))

    def scalar(self, number: float, dtype: ir.DataType = ir.DataType.FLOAT) -> ir.Value:
        with np.errstate(over="ignore"):
            return self.constant("number", np.array(number, dtype.numpy()))

    def size(self, value: ir.Value, axis: int) -> ir.Value:
        """The length of one axis, as a tensor of one element."""
        if self.opset >= 15 and axis >= 0:
            return self.op("Shape", value, start=axis, end=axis + 1)
        return self.op("Gather", self.op("Shape", value), self.ints([axis]))

    def count(self, limit: ir.Value) -> ir.Value:
        """0, 1, ... up to a size."""
        zero, one = (self.scalar(number, ir.DataType.INT64) for number in (0, 1))
        return self.op("Range", zero, self.op("Gather", limit, zero), one)

    def with_axes(self, op: str, value: ir.Value, axes: Sequence[int], **attrs: Any) -> ir.Value:
        """An operator whose axes were an attribute in older opsets."""
        if self.opset < (13 if op in ("Squeeze", "Unsqueeze", "ReduceSum") else 18):
            return self.op(op, value, axes=list(axes), **attrs)
        return self.op(op, value, self.ints(axes), **attrs)

    def unsqueeze(self, value: ir.Value, axes: Sequence[int]) -> ir.Value:
        return self.with_axes("Unsqueeze", value, axes)

    def split(self, value: ir.Value, widths: Sequence[int], axis: int = -1) -> Sequence[ir.Value]:
        if self.opset < 13:
            return self.node(
                "Split", [value], {"axis": axis, "split": list(widths)}, outputs=len(widths)
            ).outputs
        return self.node("Split", [value, self.ints(widths)], {"axis": axis}, outputs=len(widths)).outputs

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Let `new`, made by this patch, take over the name and the readers of `old`."""
        self.rename(old, new)
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def rename(self, old: ir.Value, new: ir.Value) -> None:
        """Give `new` the name and the declarations of `old`."""
        new.name, old.name = old.name, self.editor.fresh(f"{old.name}/replaced")
        new.type, new.shape, new.doc_string = old.type or new.type, old.shape, old.doc_string
        new.metadata_props.update(old.metadata_props)
        new.meta.update(old.meta)  # onnx-ir keeps quantization annotations here.

    def inherit(self, node: ir.Node) -> None:
        """Give `node` the anchor's metadata, and its name if no other node shares that."""
        editor, old = self.editor, self.anchor
        is_unique = old.name and editor.node_names.pop(old.name, 0) == 1
        node.name = old.name if is_unique else editor.fresh(f"{old.outputs[0].name}/fused")
        node.doc_string = self.anchor.doc_string
        node.metadata_props.update(self.anchor.metadata_props)


def set_inputs(node: ir.Node, inputs: Mapping[Any, ir.Value | None]) -> None:
    """By their places. The node gains the places that it lacks."""
    node.resize_inputs(max(len(node.inputs), max(inputs) + 1))
    for index, value in inputs.items():
        node.replace_input_with(index, value)


def remove_dead(replaced: Iterable[ir.Node], orphans: Iterable[ir.Value] = ()) -> None:
    """Remove the replaced nodes and the orphans, if nothing reads them, and all that only they needed."""
    pending: list[ir.Node | ir.Value] = [*replaced, *orphans]
    while pending:
        item = pending.pop()
        if isinstance(item, ir.Node):
            unread = not any(out.uses() or out.is_graph_output() for out in item.outputs)
            if item.graph is not None and unread and item.op_type not in ("If", "Loop"):
                inner = [node for body in bodies(item) for node in body.all_nodes()]
                pending += [value for node in (item, *inner) for value in node.inputs if value is not None]
                for node in inner:
                    node.resize_inputs(0)
                item.graph.remove(item, safe=True)
        elif (producer := item.producer()) is not None:
            pending.append(producer)
        elif item.is_initializer() and not (item.uses() or item.is_graph_input() or item.is_graph_output()):
            assert item.graph is not None and item.name is not None
            del item.graph.initializers[item.name]


def tidy(model: ir.Model, operators: Container[tuple[str, str]]) -> None:
    """The last edit of every run. The function that spelled out one of `operators` goes with its last call.

    No node ends in an empty input afterwards, as onnxruntime's optimizer can crash on one. Models come with
    them, and inlining makes one of each argument that a call leaves out.
    """
    nodes = [node for graph in all_graphs(model, functions=True) for node in graph]
    for key in model.functions.keys() - {node.op_identifier() for node in nodes}:
        if key[:2] in operators:
            del model.functions[key]
    for node in nodes:
        # A Loop has to list its count and its condition, even where it carries nothing.
        least = 2 if (node.domain, node.op_type) == ("", "Loop") else 0
        while len(node.inputs) > least and node.inputs[-1] is None:
            node.resize_inputs(len(node.inputs) - 1)


def drop_unused_imports(model: ir.Model, domains: Iterable[str]) -> None:
    inner = [node for function in model.functions.values() for node in function.all_nodes()]
    for domain in set(domains) - {node.domain for node in (*all_nodes(model), *inner)}:
        model.opset_imports.pop(domain, None)
        for function in model.functions.values():
            function.opset_imports.pop(domain, None)


class DraftPatch(Patch):
    """New nodes that read the model's values, but lie in no graph."""

    def add(self, node: ir.Node) -> None:
        self.nodes.append(node)

    def accept(self) -> Patch:
        """Puts the nodes into the graph. The patch that it gives goes on writing there."""
        patch = Patch(self.editor, self.anchor)
        for node in self.nodes:
            patch.add(node)
        return patch


class DraftEditor(Editor):
    """Its edits stay outside the model until they are accepted, under names that are free there."""

    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        self._store = ir.Graph([], [], nodes=[])
        self._patches: list[DraftPatch] = []

    def at(self, node: ir.Node) -> DraftPatch:
        self._patches.append(DraftPatch(self, node))
        return self._patches[-1]

    def discard(self, *, but: DraftPatch | None = None) -> None:
        """Gives up the patches since the last call that were not accepted, so that they read no value."""
        for node in (node for patch in self._patches if patch is not but for node in patch.nodes):
            for index in range(len(node.inputs)) if node.graph is None else ():
                node.replace_input_with(index, None)
        self._patches.clear()

    def finish(self) -> None:
        """Discards what is left, and moves the constants that the accepted patches read into the model."""
        self.discard()
        stored = list(self._store.initializers.values())
        self._store.initializers.clear()
        self._store = self.model.graph
        for value in stored:
            if value.uses():
                self._store.register_initializer(value)


def follow_output(
    editor: Editor, output: ir.Value, op: str, *others: ir.Value, **attributes: Any
) -> ir.Value:
    """Gives the model an operator's result in the place of one of its outputs."""
    graph = editor.model.graph
    patch = editor.at(graph[-1])
    result = patch.op(op, output, *others, **attributes)
    graph.extend(patch.nodes)
    patch.rename(output, result)
    graph.outputs[list(graph.outputs).index(output)] = result
    return result
