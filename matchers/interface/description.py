"""The one description of a model's interface. It holds for an original, and between any two passes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from matchers.graph.ops import operand, operands
from matchers.graph.scopes import bodies
from matchers.interface.flow import CARRIERS, PICKERS, Flow, convolves, is_float, multiplies, scalar
from matchers.interface.inputs import Input, InputKind, classify
from matchers.interface.ports import PortTable
from matchers.interface.states import State, StateKind, carried_state, cross_state
from matchers.shapes.inference import Shapes

_MOST_STEPS_TO_THE_HEAD = 32
_MOST_SEGMENTS = 4
"""A table with no more rows than this tells sentences or modalities apart, and holds no positions."""


@dataclass(frozen=True)
class Interface:
    inputs: Sequence[Input]
    """In the model's order."""
    logits: ir.Value | None
    """The output with a score for each word."""
    flow: Flow

    def of_kind(self, *kinds: InputKind) -> list[Input]:
        return [each for each in self.inputs if each.kind in kinds]

    @property
    def states(self) -> list[State]:
        return [each.state for each in self.inputs if each.state]

    @property
    def mixing_states(self) -> list[State]:
        """Those of convolutions and recurrences, in which no mask can hide a token later."""
        return [x for x in self.states if x.kind in (StateKind.TAIL, StateKind.RECURRENT)]

    @property
    def repeated_positions(self) -> Input | None:
        """[axes, batch, tokens], in a decoder that takes only text. The axes differ only in an image."""
        if self.of_kind(InputKind.EMBEDDED, InputKind.ENCODED) or not self.of_kind(InputKind.TOKENS):
            return None
        if any(not each.optional and each.rank for each in self.of_kind(InputKind.OTHER)):
            return None
        found = (x for x in self.of_kind(InputKind.POSITIONS) if x.rank == 3 and not x.optional)
        return next((x for x in found if str((x.dims or ())[0]) in ("3", "4")), None)

    @property
    def presents(self) -> dict[str, str]:
        """By name, each input that gets an output at the next step, and that output."""
        return {x.past.name or "": x.present.name or "" for x in self.states if x.present is not None}

    @property
    def is_decoder(self) -> bool:
        return any(state.kind is not StateKind.CROSS for state in self.states)

    @property
    def mask(self) -> Input | None:
        """The one over the model's own tokens. Of several, the likeliest."""
        masks = [each for each in self.of_kind(InputKind.MASK) if each.per_step and each.rank > 1]
        return max(masks, key=lambda x: ("mask" in x.name, x.masking.attends, x.rank == 2), default=None)

    @property
    def counters(self) -> list[Input]:
        """Required integers on which no float output depends. transformers passes some along with a cache."""
        results = list(filter(is_float, self.flow.graph.outputs))
        lone = (
            x for x in self.inputs if x.dims == () and x.dtype and x.dtype.is_integer() and not x.optional
        )
        return [each for each in lone if not any(self.flow.depends(x, each.value) for x in results)]

    @property
    def scores(self) -> set[str]:
        """The names of the logits, and of any further outputs that are called so."""
        named = (x for x in self.flow.graph.outputs if x is self.logits or "logits" in (x.name or ""))
        return {value.name or "" for value in named}


def describe_interface(model: ir.Model, shapes: Shapes, ports: PortTable) -> Interface:
    """`ports` has the fused operators. The model must be sorted, with its functions inlined."""
    flow = Flow(model, shapes, ports)
    found = Interface([classify(value, flow) for value in model.graph.inputs], None, flow)
    # Each step needs what the earlier ones found about the other inputs.
    found = replace(found, inputs=[*_with_carried_states(found)])
    found = replace(found, logits=_logits(found))
    found = replace(found, inputs=[*_with_vocabulary(found)])
    if found.is_decoder:
        found = replace(found, inputs=[*_in_a_decoder(found)])
        found = replace(found, inputs=[*_with_extents_of_masks(found)])
    return found


def _with_carried_states(found: Interface) -> Iterator[Input]:
    written, takes_tokens = found.states, bool(found.of_kind(InputKind.TOKENS))
    for each in found.inputs:
        state = None
        is_int8_cache = each.dtype == ir.DataType.INT8 and each.rank == 4
        if each.kind is InputKind.OTHER and each.rank >= 3 and (is_float(each.value) or is_int8_cache):
            state = carried_state(each.value, each.dims or (), found.flow, written, takes_tokens=takes_tokens)
        yield replace(each, kind=InputKind.STATE, state=state) if state else each


def _logits(found: Interface) -> ir.Value | None:
    """[batch, tokens, words] from a product, in a decoder or for as many words as the tokens may be."""
    flow, presents = found.flow, {state.present for state in found.states}
    if named := [value for value in flow.graph.outputs if value.name == "logits"]:
        return named[0]
    words, is_decoder = {each.rows for each in found.of_kind(InputKind.TOKENS)} - {None}, found.is_decoder
    outputs = [x for x in flow.graph.outputs if x not in presents and is_float(x) and flow.rank(x) == 3]
    outputs.sort(key=lambda value: (flow.size(value, -1) not in words, "logits" not in (value.name or "")))
    likely = (value for value in outputs if is_decoder or flow.size(value, -1) in words)
    return next((value for value in likely if _ends_in_a_product(value, flow)), None)


def _ends_in_a_product(value: ir.Value, flow: Flow) -> bool:
    """With at most a bias, a scale or a soft cap after it. A hidden state ends in a norm or in a sum."""
    for _ in range(_MOST_STEPS_TO_THE_HEAD):
        node = value.producer()
        if node is None or "Norm" in node.op_type:
            return False
        live = [each for each in operands(node) if flow.is_live(each)]
        if multiplies(node):
            return len(live) == 1
        if node.op_type == "If":
            value = next(bodies(node)).outputs[node.outputs.index(value)]
        elif len(live) == 1 or (live and node.op_type in CARRIERS | PICKERS):
            value = live[0]
        else:
            return False
    return False


def _with_vocabulary(found: Interface) -> Iterator[Input]:
    """Where the table's size is hidden, the logits tell it. A model without a mask may look for padding."""
    flow, has_mask = found.flow, bool(found.of_kind(InputKind.MASK))
    words = flow.size(found.logits, -1) if found.logits and flow.rank(found.logits) == 3 else None
    for each in found.inputs:
        is_tokens, rows = each.kind is InputKind.TOKENS, each.rows or words
        readers = flow.readers(each.value) if is_tokens and not has_mask else ()
        compared = (scalar(node.inputs[1 - slot]) for node, slot in readers if node.op_type == "Equal")
        pads = (int(token) for token in compared if token is not None and 0 <= token < (rows or 0))
        yield replace(each, rows=rows, pad=next(pads, None)) if is_tokens else each


def _in_a_decoder(found: Interface) -> Iterator[Input]:
    """The kinds that only an input's relation to the states shows."""
    flow, states = found.flow, [state for state in found.states if state.kind is not StateKind.CROSS]
    pasts, ranks = {state.past for state in states}, {flow.rank(state.past) for state in states}
    writers = [state.writer for state in states if state.writer and state.is_cache]
    places = [operand(writer, slot) for writer in writers for slot in flow.ports(writer).of_the_past]
    positions = _learned_positions(found)

    def kind_of(each: Input) -> InputKind:
        if each.kind is InputKind.SWITCH:
            conditions = (node for node, _ in flow.readers(each.value) if node.op_type == "If")
            inner = (node for outer in conditions for body in bodies(outer) for node in body.all_nodes())
            chooses = "cache" in each.name or any(not pasts.isdisjoint(node.inputs) for node in inner)
            return InputKind.BRANCH if chooses else each.kind
        if each is positions:
            return InputKind.POSITIONS
        if each.kind is not InputKind.OTHER or each.dtype is None:
            return each.kind
        if each.dims in ((), (1,)) and each.dtype.is_integer():
            return InputKind.PAST if any(flow.depends(x, each.value) for x in places) else each.kind
        if each.rank < 3 or not is_float(each.value) or each.optional:
            return each.kind
        if each.rank > 3:
            convolved = any(convolves(node) for node, _ in flow.readers(each.value))
            return InputKind.STATE if each.rank in ranks and not convolved else each.kind
        # Every layer's keys come from the new tokens. The first layer's do not come from the encoder.
        feeds_all = all(flow.depends(writer.outputs[0], each.value) for writer in writers)
        return InputKind.EMBEDDED if feeds_all and not each.name.startswith("encoder") else InputKind.ENCODED

    for each in found.inputs:
        is_cross = (kind := kind_of(each)) is InputKind.STATE and each.state is None
        state = cross_state(each.value, each.dims or (), flow) if is_cross else each.state
        yield replace(each, kind=kind, state=state)


def _learned_positions(found: Interface) -> Input | None:
    """Of two inputs that pick rows of tables, the one whose table is not the vocabulary."""
    tables = [x for x in found.of_kind(InputKind.TOKENS) if (x.rows or 0) > _MOST_SEGMENTS]
    words = found.flow.size(found.logits, -1)
    others = [x for x in tables if x.rows != words and not x.name.endswith(("input_ids", "type_ids"))]
    if len(tables) != 2 or found.of_kind(InputKind.POSITIONS):
        return None
    return min(others, key=lambda each: each.rows or 0, default=None)


def _with_extents_of_masks(found: Interface) -> Iterator[Input]:
    """Where this misses an encoder's mask, the graph's equations still give it the encoder's length."""
    encoded = [each for each in found.inputs if each.kind is InputKind.ENCODED or each.is_cross]
    lengths = {each.dims[-2] for each in encoded if each.dims} - {None}
    is_scattered = any(state.is_scattered for state in found.states)
    for each in found.inputs:
        is_as_long = not lengths.isdisjoint((each.dims or ())[-1:])
        is_encoders = bool(encoded) and (is_as_long or each.name.startswith("encoder"))
        mask = replace(each, masks_encoder=is_encoders, masks_buffer=is_scattered and not is_encoders)
        yield mask if each.kind is InputKind.MASK else each
