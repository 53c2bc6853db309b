"""Finds the states of a decoder: the inputs that get one of its outputs at the next step."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto

import onnx_ir as ir

from matchers.graph.ops import SCATTERS
from matchers.interface.flow import CARRIERS, PICKERS, Flow, multiplies
from matchers.interface.ports import CacheLayout

Dims = tuple[int | str | None, ...]
"""As an input declares them."""

_MOST_UPDATING_VALUES = 4096
"""Between a recurrent state and its output, so that the time is linear in the states."""


class StateKind(Enum):
    """By what lies between the past and the present."""

    GROWING = auto()  # a Concat on the token axis
    STATIC = auto()  # a write into a buffer, whose size says nothing of the past's
    CROSS = auto()  # nothing: these are the keys and values of an encoder's output
    TAIL = auto()  # a Concat, and then its last few positions
    RECURRENT = auto()  # an update of the whole


@dataclass(frozen=True)
class State:
    kind: StateKind
    past: ir.Value
    present: ir.Value | None
    """None if the model does not return it."""
    axis: int | None = None
    """Of the tokens. A tail and a recurrent state are as large after any number of them."""
    writer: ir.Node | None = None
    """The node that adds the new tokens, where one node does."""
    window: int = 0
    """The keys that a buffer must have room for, if it drops the older ones."""
    is_in_place: bool = False
    """Only its writer touches it, and that is told a cache's length, so one buffer can serve as both."""
    is_scattered: bool = False
    """Its writer is told where each token goes. Attention reads the whole buffer, so a mask covers it."""

    @property
    def is_cache(self) -> bool:
        """Whether it holds something for each of the decoder's own tokens."""
        return self.kind in (StateKind.GROWING, StateKind.STATIC)


def written_state(value: ir.Value, dims: Dims, flow: Flow) -> State | None:
    """A state that one node is seen to continue."""
    rank = len(dims)
    for node, slot in flow.readers(value, CARRIERS | PICKERS) if rank >= 3 else ():
        ports, layout = flow.ports(node), CacheLayout()
        kind, axis = StateKind.GROWING, None
        if (index := ports.tails.get(slot, ports.recurrences.get(slot))) is not None:
            kind = StateKind.TAIL if slot in ports.tails else StateKind.RECURRENT
        elif (index := ports.pasts.get(slot)) is not None:
            layout = ports.layout(node, flow.size)
            axis = layout.token_axis % rank
            if layout.is_scattered or (layout.is_told_length and (layout.window or not _is_open(dims[axis]))):
                kind = StateKind.STATIC
        elif node.op_type in SCATTERS and slot == 0 and rank > 3 and _is_computed(node.inputs[2], flow):
            kind, layout = StateKind.STATIC, CacheLayout(is_scattered=True)
            index, axis = 0, _usual_token_axis(dims)
        elif node.op_type == "Concat" and slot == 0 and _is_computed(node.inputs[-1], flow):
            index, axis = 0, _joined_axis(value, node, flow)
            if axis is None or not _is_open(dims[axis]) or _is_convolved(value, flow):
                continue
        else:
            continue
        if index < len(node.outputs) and (present := flow.output_of(written := node.outputs[index])):
            is_alone = list(value.consumers()) == [node] and present is written and not written.uses()
            how = layout.window, is_alone and (layout.is_told_length or axis is None), layout.is_scattered
            return State(kind, value, present, axis, node, *how)
    return None


def carried_state(
    value: ir.Value, dims: Dims, flow: Flow, written: Collection[State], *, takes_tokens: bool
) -> State | None:
    """A state that takes several nodes to continue, or whose length is fixed.

    Many a model returns something of an input's shape. So that counts only in one that takes tokens or has
    `written` states, or where the input's name says so too.
    """
    name = (value.name or "").lower()
    is_named = bool(re.search("past|cache", name))
    if is_named and re.search("encoder|cross", name):
        return cross_state(value, dims, flow)
    present = _present_by_name(value, flow) if is_named else None
    # Without tokens, an input of three axes may be the new tokens themselves, as vectors.
    is_likely = is_named or takes_tokens or (written and (len(dims) > 3 or _is_convolved(value, flow)))
    if present is None and is_likely and flow.output_of(value, CARRIERS) is None:
        is_joined = _is_convolved(value, flow) or (len(dims) > 3 and not any(map(_is_open, dims[1:])))
        present = flow.output_of(value) if is_joined else None
        present = present or _updated(value, dims, flow, {state.present for state in written})
    if present is None and not is_named:
        return None
    axis = _usual_token_axis(dims)
    # Beside a cache that can hold any past, one of a fixed length holds only its last few tokens.
    can_grow = _is_open(dims[axis]) or not any(state.is_cache for state in written)
    if _holds_tokens(value, dims, flow):
        kind = StateKind.GROWING if can_grow else StateKind.TAIL
    else:
        is_cut = _is_convolved(value, flow) or (present is not None and present is flow.output_of(value))
        is_lengthened = len(dims) == 3 and any(x.op_type == "Concat" for x, _ in flow.readers(value))
        kind = StateKind.TAIL if is_cut or is_lengthened else StateKind.RECURRENT
    return State(kind, value, present, axis if kind is StateKind.GROWING else None)


def cross_state(value: ir.Value, dims: Dims, flow: Flow) -> State:
    present = _present_by_name(value, flow) or flow.output_of(value, {"Identity"})
    return State(StateKind.CROSS, value, present, _usual_token_axis(dims))


def _updated(value: ir.Value, dims: Dims, flow: Flow, taken: Collection[ir.Value | None]) -> ir.Value | None:
    """The nearest output of the same fixed shape, with no weight on the way there."""
    if any(map(_is_open, dims[1:])):
        return None
    found, seen = [value], {value}
    for each in found:
        for output in flow.outputs.intersection(flow.aliases(each)).difference(taken):
            sizes = (flow.size(output, axis) for axis in range(1, flow.rank(output)))
            if output.dtype == value.dtype and list(map(str, sizes)) == list(map(str, dims[1:])):
                return output
        for node, _ in flow.uses(each) if len(found) < _MOST_UPDATING_VALUES else ():
            if not multiplies(node) or all(map(flow.is_live, node.inputs)):
                found += [output for output in node.outputs if output not in seen]
                seen.update(node.outputs)
    return None


def _is_open(dim: int | str | None) -> bool:
    """Exporters write some fixed sizes as names."""
    return not str(dim).isdecimal()


def _usual_token_axis(dims: Dims) -> int:
    """[batch, heads, length, width] as a rule, but transposed keys occur too."""
    last = len(dims) - 1
    free = [axis for axis in (last - 1, last, last - 2) if _is_open(dims[axis])]
    return next((axis for axis in free if axis > (len(dims) == 5)), last - 1)


def _is_convolved(value: ir.Value, flow: Flow) -> bool:
    return any("Conv" in node.op_type for node, _ in flow.readers(value, CARRIERS | {"Concat"}))


def _holds_tokens(value: ir.Value, dims: Dims, flow: Flow) -> bool:
    if _is_convolved(value, flow):
        return False
    axis = _usual_token_axis(dims)
    return _is_open(dims[axis]) or any(
        slot in flow.ports(node).pasts
        or (node.op_type == "Concat" and node.attributes.get_int("axis", 0) % len(dims) == axis)
        for node, slot in flow.readers(value, CARRIERS - {"Transpose", "Unsqueeze"})
    )


def _present_by_name(past: ir.Value, flow: Flow) -> ir.Value | None:
    """Pairs `past_key_values.0.key` with `present.0.key`, and `input.x` with `output.x`."""

    def slot(value: ir.Value) -> str:
        return re.sub("^(in|out)put|(past|present)(_key_values?)?", "cache", value.name or "")

    return next((each for each in flow.graph.outputs if slot(each) == slot(past)), None)


def _is_computed(value: ir.Value | None, flow: Flow) -> bool:
    return flow.is_live(value) and value is not None and value.producer() is not None


def _joined_axis(value: ir.Value, concat: ir.Node, flow: Flow) -> int | None:
    """The axis of the input that the Concat lengthens, unless that length is fixed."""
    fact, axis = flow.shapes.fact, concat.attributes.get_int("axis", 0)
    own, dims = fact(value).dims or (), fact(concat.inputs[0]).dims
    if dims is None:
        dims = own
    if not -len(dims) <= axis < len(dims) or isinstance(dims[axis], int):
        return None
    if dims[axis] is not None and own.count(dims[axis]) == 1:
        return own.index(dims[axis])
    # The length is cut or otherwise changed on the way. Counted from the end, the axis stays the same.
    axis = axis % len(dims) + len(own) - len(dims)
    return axis if axis >= 0 else None
