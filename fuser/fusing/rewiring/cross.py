"""Finds what a decoder computes from the encoder's output alone, and moves it into the encoder."""

from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from fuser.graph.arranging import SizeWriter, Unavailable
from fuser.graph.editing import Editor, Patch
from fuser.operators.layer import Layer, replace_layers
from fuser.registry import OPERATORS, interface_of, kind_of, layer_nodes, ordinary_shapes
from fuser.unfusing import expanded
from matchers.graph.ops import CONTROL_FLOW, MEASURES, RANDOM, op_of, operands
from matchers.interface.flow import CARRIERS
from matchers.interface.inputs import InputKind
from matchers.shapes import sizes
from matchers.shapes.facts import Fact
from matchers.shapes.inference import Shapes

_SWAP = [0, 2, 1, 3]


def computed_from(model: ir.Model, encoded: Collection[ir.Value]) -> set[ir.Value]:
    """The values whose elements depend on no other input."""
    flow, found = interface_of(model).flow, set(encoded)
    for node in model.graph:
        live = [value for value in operands(node) if flow.is_live(value)]
        if live and found.issuperset(live) and op_of(node) not in MEASURES | CONTROL_FLOW | RANDOM:
            found.update(node.outputs)
    return found


def keys_and_values(model: ir.Model, encoded: Sequence[ir.Value]) -> list[ir.Value]:
    """Each [batch, heads, length, size], in the order in which they meet the decoder's own values.

    A fused cross-attention may split the heads itself, so it is spelled out, for the passes to fuse again.
    """
    while _spell_out(model, computed_from(model, encoded)):
        pass
    lasting, shapes, editor = computed_from(model, encoded), ordinary_shapes(model), Editor(model)
    meeting = (x for x in model.graph if op_of(x) not in MEASURES and lasting.isdisjoint(x.outputs))
    ends = dict.fromkeys(value for node in meeting for value in operands(node) if value in lasting)
    length = (shapes.fact(encoded[0]).dims or (None, None))[1]
    found = (_by_heads(editor, shapes, value, lasting, length) for value in ends)
    return list(dict.fromkeys(filter(None, found)))


def _spell_out(model: ir.Model, lasting: set[ir.Value]) -> bool:
    editor, shapes = Editor(model), ordinary_shapes(model)
    layers = [
        (Layer(node, editor.at(node), shapes), operator)
        for node, operator in layer_nodes(model).items()
        if kind_of(operator).name == "attention" and node.inputs[0] not in lasting
        if not lasting.isdisjoint(node.inputs)
    ]
    return replace_layers(editor, [(layer, expanded(layer, each)) for layer, each in layers], OPERATORS)


def _by_heads(
    editor: Editor, shapes: Shapes, value: ir.Value, lasting: set[ir.Value], length: sizes.Dim
) -> ir.Value | None:
    """The first of that layout on the way to `value`, before any repeat of heads or factor of the scores."""

    def has_length(dims: Sequence[sizes.Dim], axis: int) -> bool:
        is_long = dims[axis] == length or not any(isinstance(x, int) for x in (dims[axis], length))
        return is_long and isinstance(dims[3 - axis], int) and isinstance(dims[3], int)

    found: dict[int, ir.Value] = {}
    while (node := value.producer()) is not None:
        if len(dims := shapes.fact(value).dims or ()) == 4:
            found |= {axis: value for axis in (1, 2) if has_length(dims, axis)}
        data, *others = sorted(operands(node), key=lambda each: each not in lasting)
        is_factor = all(x not in lasting and shapes.fact(x).dims in ((), (1,)) for x in others)
        if op_of(node) not in CARRIERS and not (op_of(node) in ("Mul", "Div") and is_factor):
            break
        value = data
    if 2 in found or 1 not in found:
        return found.get(2)
    readers = list(found[1].uses())
    patch = editor.at(next(node for node in editor.model.graph if found[1] in node.inputs))
    by_heads = patch.op("Transpose", found[1], perm=_SWAP)
    again = patch.op("Transpose", by_heads, perm=_SWAP)
    for reader, slot in readers:
        reader.replace_input_with(slot, again)
    return by_heads


def take_as_inputs(model: ir.Model, encoded: Sequence[ir.Value], named: Mapping[str, ir.Value]) -> None:
    """Those values become inputs. What read a size of the encoder's output reads it from them."""
    lasting, shapes, editor = computed_from(model, encoded), ordinary_shapes(model), Editor(model)
    for name, old in named.items():
        new = _declared(ir.Value(name=name), shapes.fact(old), encoded[0])
        old.replace_all_uses_with(new)
        model.graph.inputs.append(new)
    batch, length, *_ = shapes.fact(encoded[0]).dims or (None, None)
    for node in [x for x in model.graph if op_of(x) == "Shape" and x.inputs[0] in lasting]:
        writer = SizeWriter(editor.at(node), [(new, (batch or 0, 0, length or 0))])
        if (written := _sizes(writer, shapes.fact(node.outputs[0]))) is not None:
            node.outputs[0].replace_all_uses_with(written)


def add_to_encoder(
    encoder: ir.Model, decoder: ir.Model, fed: Mapping[ir.Value, ir.Value], named: Mapping[str, ir.Value]
) -> None:
    """Gives the encoder those values of the decoder as outputs. `fed` has its own in the place of inputs.

    Raises Unavailable if they need another input of the decoder, other than for the size of its batch.
    """
    shapes, states = ordinary_shapes(decoder), next(iter(fed.values()))
    encoder.graph.append(end := ir.node("Identity", [states]))
    patch = Editor(encoder).at(end)
    tokens = interface_of(decoder).of_kind(InputKind.TOKENS, InputKind.EMBEDDED)
    sources = [(new, shapes.fact(old).dims or ()) for old, new in fed.items()]
    sources += [(states, (shapes.fact(each.value).dims or ())[:1]) for each in tokens]
    writer = SizeWriter(patch, [(value, [size or 0 for size in dims]) for value, dims in sources])
    copies, needed, pending = dict(fed), set[ir.Node](), list(named.values())
    while pending:
        if (value := pending.pop()) in copies or (node := value.producer()) in needed:
            continue
        if value.const_value is not None and not value.is_graph_input():
            copies[value] = patch.editor.constant(value.name or "", value.const_value)
        elif (written := _sizes(writer, shapes.fact(value))) is not None:
            copies[value] = written
        elif node is None or op_of(node) in CONTROL_FLOW:
            raise Unavailable
        else:
            needed.add(node)
            pending += operands(node)
    for node in (node for node in decoder.graph if node in needed):
        copies.update(zip(node.outputs, _copy(patch, node, copies, decoder).outputs, strict=True))
    for name, value in named.items():
        copies[value].name = name
        encoder.graph.outputs.append(_declared(copies[value], shapes.fact(value), states, value))
    encoder.graph.remove(end, safe=True)


def _copy(patch: Patch, node: ir.Node, copies: Mapping[ir.Value, ir.Value], decoder: ir.Model) -> ir.Node:
    encoder, version = patch.editor.model, decoder.opset_imports[node.domain]
    if encoder.opset_imports.setdefault(node.domain, version) != version:
        raise Unavailable
    if (key := node.op_identifier()) in decoder.functions:
        encoder.functions.setdefault(key, decoder.functions[key])
    patch.stem = node.name or node.op_type
    inputs = [value and copies[value] for value in node.inputs]
    return patch.node(node.op_type, inputs, node.attributes, domain=node.domain, outputs=len(node.outputs))


def _sizes(writer: SizeWriter, fact: Fact) -> ir.Value | None:
    """A size or a list of sizes, computed anew, if the writer's tensors tell them."""
    items = [None if isinstance(item, float) else sizes.usual(item) for item in fact.items or ()]
    if fact.dtype != ir.DataType.INT64 or not items or None in items or len(fact.dims or ()) > 1:
        return None
    try:
        written = writer.shape(item or 0 for item in items)
    except Unavailable:
        return None
    return written if fact.dims else writer.patch.reshape(written, [])


def _declared(value: ir.Value, fact: Fact, states: ir.Value, old: ir.Value | None = None) -> ir.Value:
    """As keys of the encoder's `states`, whose batch and length they have."""
    batch, length, *_ = states.shape or (None, None)
    stated = (old and old.shape) or (None,) * 4
    _, heads, _, size = (
        x if isinstance(x, int) else y for x, y in zip(fact.dims or stated, stated, strict=True)
    )
    value.type, value.shape = (
        ir.TensorType(fact.dtype or ir.DataType.FLOAT),
        ir.Shape([batch, heads, length, size]),
    )
    return value
