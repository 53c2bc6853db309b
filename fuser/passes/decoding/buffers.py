"""The edits that make a growing cache a buffer, whose length is only a capacity."""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from fuser.graph.editing import Editor, Patch, remove_dead, set_inputs
from fuser.layers.attention import operator as attention
from fuser.layers.attention.signature import In, Settings
from fuser.passes.decoding.caches import Route, writers_of
from fuser.passes.decoding.lengths import Lengths
from matchers.graph.ops import op_of, operand
from matchers.graph.regions import reads_only_shape

_PASTS = {In.KEY: In.PAST_KEY, In.VALUE: In.PAST_VALUE}


def measures_of(route: Route) -> list[ir.Node]:
    return [node for value in route.values for node in value.consumers() if reads_only_shape(node)]


def answer(editor: Editor, route: Route, reader: ir.Node, lengths: Lengths) -> None:
    """The Shape of a cache, with the length that is in use in the place of its capacity."""
    patch, cache = editor.at(reader), reader.inputs[0]
    assert cache is not None
    axes = range(4)[reader.attributes.get_int("start", 0) : reader.attributes.get_int("end")]
    if route.axis in axes:
        length = lengths.past if cache is route.past else lengths.total
        sizes = [length if each == route.axis else patch.size(cache, each) for each in axes]
        patch.replace(reader.outputs[0], patch.op("Concat", *sizes, axis=0))
        remove_dead([reader])


def borrowers_of(routes: Sequence[Route]) -> list[ir.Node]:
    """The attentions whose keys and values are the presents of another, as they are."""
    pairs = {tuple(node.outputs[1:]) for node in writers_of(routes)}
    readers = (node for route in routes for value in route.written for node in value.consumers())
    return [
        node
        for node in dict.fromkeys(readers)
        if attention.OPERATOR.describes(node) and tuple(node.inputs[index] for index in _PASTS) in pairs
        if not any(operand(node, index) for index in (In.PAST_KEY, In.COS)) and not Settings.of(node).causal
    ]


def lend(patch: Patch, node: ir.Node, total: ir.Value) -> None:
    """The buffers become the past of an attention that adds no keys to them."""
    inputs: dict[In, ir.Value | None] = dict.fromkeys((In.PAST_LENGTHS, In.TOTAL_LENGTH), total)
    for new, past in _PASTS.items():
        inputs[past] = buffer = node.inputs[new]
        inputs[new] = buffer and patch.slice(buffer, 2, 0, 0)
    set_inputs(node, inputs)


def cut_for_readers(editor: Editor, route: Route, total: ir.Value, but: Sequence[ir.Node]) -> None:
    """They get a copy of the part that is in use."""
    parts: dict[ir.Value, ir.Value] = {}
    for value, node, index in _readers(route):
        if node not in but:
            if value not in parts:
                patch = _after(editor, value)
                parts[value] = patch.op("Slice", value, patch.ints([0]), total, patch.ints([route.axis]))
            node.replace_input_with(index, parts[value])


def start_in_the_buffer(editor: Editor, route: Route, lengths: Lengths) -> None:
    """A present of the prompt alone is padded to the capacity, and so is written into the bound buffer."""
    for value in route.started:
        patch = _after(editor, value)
        spare, none = patch.op("Sub", patch.size(route.past, route.axis), patch.size(value, route.axis)), [0]
        is_full = patch.op("Less", spare, patch.ints(none))
        is_full = patch.op("Or", is_full, lengths.is_untold) if lengths.is_untold else is_full
        spare = patch.op("Where", is_full, patch.ints(none), spare)
        pads = patch.op("Mul", spare, patch.ints([int(place == 4 + route.axis) for place in range(8)]))
        _return_instead(route, value, patch.op("Pad", value, pads))


def write_outputs_directly(editor: Editor, route: Route) -> None:
    """A node between a writer and its output would copy the whole buffer."""
    for copy in reversed(route.copies):
        if (node := copy.producer()) is not None and op_of(node) != "If" and node.graph is not None:
            source = node.inputs[0]
            if source is not None and source.graph is node.graph and not source.is_graph_output():
                editor.at(node).replace(copy, source)
                remove_dead([node])


def convert(editor: Editor, route: Route, dtype: ir.DataType) -> None:
    """Gives the cache another type. All but the attentions that have it as their past get the old one."""
    if (old := route.past.dtype) in (None, dtype):
        return
    for value, node, index in _readers(route):
        uses = [(node, index)]
        if op_of(node) == "Slice" and not node.outputs[0].is_graph_output():
            value, uses = node.outputs[0], list(node.outputs[0].uses())
            value.dtype = dtype
        as_before = _after(editor, value).cast(value, old)
        for reader, slot in uses:
            reader.replace_input_with(slot, as_before)
    for value in route.values:
        value.type = ir.TensorType(dtype)
        if (copier := value.producer()) is not None and op_of(copier) == "Cast":
            copier.attributes["to"] = ir.AttrInt64("to", dtype)
    for value in route.started:
        _return_instead(route, value, _after(editor, value).cast(value, dtype))


def _readers(route: Route) -> list[tuple[ir.Value, ir.Node, int]]:
    """The nodes that compute with all of a present."""

    def of(value: ir.Value) -> Iterator[tuple[ir.Value, ir.Node, int]]:
        for node, index in value.uses():
            is_past = attention.OPERATOR.describes(node) and index in _PASTS.values()
            if not (is_past or reads_only_shape(node) or node.outputs[0] in route.copies):
                yield value, node, index

    return [use for value in (*route.written, *route.copies) for use in of(value)]


class _After(Patch):
    def add(self, node: ir.Node) -> None:
        (self.nodes or [self.anchor])[-1].append(node)
        self.nodes.append(node)


def _after(editor: Editor, value: ir.Value) -> Patch:
    node = value.producer()
    assert node is not None
    return _After(editor, node)


def _return_instead(route: Route, old: ir.Value, new: ir.Value) -> None:
    """From the branch. Its other nodes go on reading the old value."""
    assert old.graph is not None
    for node, index in old.uses():
        if node.outputs[0] in route.copies:
            node.replace_input_with(index, new)
    new.dtype = route.past.dtype or ir.DataType.FLOAT
    if old.is_graph_output():
        old.graph.outputs[old.graph.outputs.index(old)] = new
