"""The edits that make a growing cache a buffer, whose length is only a capacity."""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from fuser.graph.editing import Editor, Patch, remove_dead, set_inputs
from fuser.kernels.byte_rows import SIZE_STEP
from fuser.layers.attention import byte_rows
from fuser.layers.attention import operator as attention
from fuser.layers.attention.signature import In, Settings
from fuser.passes.decoding.caches import Route, writers_of
from fuser.passes.decoding.lengths import Lengths
from matchers.graph.ops import describe, op_of, operand
from matchers.graph.regions import reads_only_shape
from matchers.interface.flow import scalar

_PASTS = {In.KEY: In.PAST_KEY, In.VALUE: In.PAST_VALUE}


def measures_of(route: Route) -> list[ir.Node]:
    return [node for value in route.values for node in value.consumers() if reads_only_shape(node)]


def answer(editor: Editor, route: Route, reader: ir.Node, lengths: Lengths) -> None:
    """The Shape of a cache, with the length that is in use in the place of its capacity."""
    patch, cache = editor.at(reader), reader.inputs[0]
    assert cache is not None
    if route.axis in (axes := _axes(reader)):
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


def head_size_of(route: Route) -> int:
    """0 if it is open."""
    writer, slot = route.writers[0], In(route.written[0].index() or 0)
    new, heads = operand(writer, slot), Settings.of(writer).kv_heads
    width = route.flow.size(new, -1) or 0
    return width // heads if new and route.flow.rank(new) == 3 else width


def why_not_int8(route: Route) -> str | None:
    name, size = route.past.name, head_size_of(route)
    if any(operand(node, In.EXPANSION) for node in route.writers):
        return f"{name!r} belongs to a latent attention"
    if route.flow.rank(route.past) != 4 or not size or size % SIZE_STEP:
        return f"{name!r} does not end in an axis of one head's features, a fixed multiple of {SIZE_STEP}"
    counters = (node for node in measures_of(route) if op_of(node) != "Shape")
    return next((f"{describe(node)} reads the size of {name!r}" for node in counters), None)


def convert(editor: Editor, route: Route, dtype: ir.DataType, size: int) -> None:
    """Gives the cache another type. All but the attentions that have it as their past get the old one.

    `size` is that of a head.
    """
    if (old := route.past.dtype) is None or old == dtype:
        return
    growth = byte_rows.extra_places(dtype) - byte_rows.extra_places(old)
    changed = route.values
    for value, node, index in _readers(route):
        uses = [(node, index)]
        keeps_rows = not growth or scalar(operand(node, 3)) == route.axis
        if op_of(node) == "Slice" and keeps_rows and not node.outputs[0].is_graph_output():
            value, uses = node.outputs[0], list(node.outputs[0].uses())
            changed.append(value)
        as_before = byte_rows.retyped(_after(editor, value), value, dtype, old, size)
        for reader, slot in uses:
            reader.replace_input_with(slot, as_before)
    for reader in measures_of(route) if growth else ():
        _keep_head_size(editor, reader, growth)
    for value in changed:
        value.type = ir.TensorType(dtype)
        if growth and value.shape is not None:
            value.shape = ir.Shape([*value.shape[:-1], size + byte_rows.extra_places(dtype)])
        if (copier := value.producer()) is not None and op_of(copier) == "Cast":
            copier.attributes["to"] = ir.AttrInt64("to", dtype)
    for value in route.started:
        _return_instead(route, value, byte_rows.retyped(_after(editor, value), value, old, dtype, size))


def _keep_head_size(editor: Editor, reader: ir.Node, growth: int) -> None:
    """The Shape of a cache gives what it gave before the scales were a part of the rows."""
    if 3 in (axes := _axes(reader)):
        shape = reader.outputs[0]
        patch, uses = _after(editor, shape), shape.uses()
        as_before = patch.op("Sub", shape, patch.ints([growth * (axis == 3) for axis in axes]))
        for node, index in uses:
            node.replace_input_with(index, as_before)


def _axes(reader: ir.Node) -> range:
    return range(4)[reader.attributes.get_int("start", 0) : reader.attributes.get_int("end")]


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
