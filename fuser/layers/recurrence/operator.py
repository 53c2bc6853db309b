"""ai.fuser Recurrence(query, key, value, past?, ...) -> Y, present

For each token and head, `S = decay * S + k (x) u` and `y = q . S`. Its standard form is a Scan.
"""

from collections.abc import Iterable, Mapping
from functools import reduce

import onnx_ir as ir

from fuser.formats import DOMAIN
from fuser.graph.editing import Patch
from fuser.layers.recurrence.parts import RecurrenceLayer, repeated
from fuser.layers.recurrence.signature import STARTS, VERSION, In, Settings
from fuser.operators.layer import FLOAT, Layer, Results
from fuser.operators.operator import LayerOperator
from matchers.interface.ports import Ports
from matchers.shapes.call import Call
from matchers.shapes.facts import Fact
from matchers.shapes.sizes import Dim


def emit(patch: Patch, inputs: Mapping[In, ir.Value | None], settings: Settings) -> ir.Node:
    listed = [inputs.get(index) for index in In]
    return patch.node(
        OPERATOR.name, listed, {"version": VERSION} | settings.attributes(), domain=DOMAIN, outputs=2
    )


def infer(call: Call) -> list[Fact]:
    names = "heads", "key_heads", "key_size", "value_size", "values_first"
    settings = Settings(**{name: call.attrs[name] for name in names if name in call.attrs})

    def met(indices: Iterable[In], axis: int) -> Dim:
        given = (call.input(index).dims for index in indices if call.has(index))
        own = [dims[axis] if dims else None for dims in given]
        return call.broadcast(*zip(own))[0] if call.attrs.get("broadcast") else reduce(call.same, own)

    batch, tokens = met((*STARTS, In.PAST, In.MASK), 0), met(STARTS, 1)
    dtype = call.input(In.QUERY).dtype
    present = Fact(call.input(In.PAST).dtype if call.has(In.PAST) else dtype, (batch, *settings.state))
    return [Fact(dtype, (batch, tokens, settings.width(In.VALUE))), present]


def expand(node: Layer) -> Results:
    layer = RecurrenceLayer.of(node)
    patch, settings = layer.patch, layer.settings
    query, key = (
        repeated(patch, layer.unit(x), settings.key_heads, settings.heads) for x in (In.QUERY, In.KEY)
    )
    parts = {
        In.QUERY: query,
        In.KEY: layer.masked(key),
        In.VALUE: layer.masked(layer.value),
        In.DECAY: layer.log_decay(),
        In.BETA: layer.rate(),
    }
    # onnxruntime's Scan takes no empty sequence, so one gets a token of zeros, which changes no state.
    zero, one = patch.ints([0]), patch.ints([1])
    is_empty = patch.op("Div", one, patch.op("Add", layer.tokens, one))
    pads = patch.op("Concat", is_empty, patch.ints([0] * 7), axis=0)
    scanned = {
        index: patch.op("Pad", patch.op("Transpose", x, perm=[1, 0, 2, 3]), pads)
        for index, x in parts.items()
        if x is not None
    }
    attributes = {"body": _body(patch, list(scanned), settings), "num_scan_inputs": len(scanned)}
    state, y = patch.node(
        "Scan", [layer.turned(layer.past()), *scanned.values()], attributes, outputs=2
    ).outputs
    y = patch.op("Slice", y, zero, layer.tokens, zero)
    y = patch.reshape(patch.op("Transpose", y, perm=[1, 0, 2, 3]), [0, 0, settings.width(In.VALUE)])
    return [layer.result(layer.times(y, settings.scale)), layer.present(layer.turned(state))]


def _body(outer: Patch, scanned: list[In], settings: Settings) -> ir.Graph:
    """One token. The state is [batch, heads, key_size, value_size], and the others [batch, heads, size]."""

    def declared(value: ir.Value, rank: int) -> ir.Value:
        value.dtype, value.shape = FLOAT, ir.Shape([None] * rank)
        return value

    def given(index: In, rank: int) -> ir.Value:
        return declared(ir.Value(name=outer.editor.fresh(f"{outer.stem}/{index.name.lower()}")), rank)

    state, token = given(In.PAST, 4), {index: given(index, 3) for index in scanned}
    anchor = ir.Node("", "Identity", [], name=outer.stem)
    graph = ir.Graph([state, *token.values()], [], nodes=[anchor], name="token")
    patch = Patch(outer.editor, anchor)

    def row(index: In) -> ir.Value:
        return patch.unsqueeze(token[index], [2])

    def column(index: In) -> ir.Value:
        return patch.unsqueeze(token[index], [3])

    if In.DECAY in token:
        state = patch.op("Mul", state, patch.op("Exp", column(In.DECAY)))
    update = row(In.VALUE)
    if settings.delta:
        update = patch.op("Sub", update, patch.op("MatMul", row(In.KEY), state))
    if In.BETA in token:
        update = patch.op("Mul", update, row(In.BETA))
    state = patch.op("Add", state, patch.op("Mul", column(In.KEY), update))
    y = patch.with_axes("Squeeze", patch.op("MatMul", row(In.QUERY), state), [2])
    graph.outputs.extend([declared(state, 4), declared(y, 3)])
    graph.remove(anchor)
    return graph


_PORTS = Ports(masks=(In.MASK,), recurrences={In.PAST: 1})
OPERATOR = LayerOperator(DOMAIN, "Recurrence", infer, expand, ports=_PORTS)
