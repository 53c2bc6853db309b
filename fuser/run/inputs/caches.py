"""Finds the inputs that are a decoder's cache: those that the graph adds keys to, and returns."""

import re
from dataclasses import dataclass

import onnx_ir as ir

from fuser.run.inputs.attention import slots
from fuser.run.inputs.flow import CARRIERS, PICKERS, Flow

_SCATTERS = frozenset({"ScatterElements", "ScatterND", "TensorScatter"})

Dims = tuple[int | str | None, ...]


@dataclass(frozen=True)
class Cache:
    present: str  # the output to feed back at the next step
    axis: int  # of the tokens
    writer: ir.Node
    grows: bool = True  # if not, it is a buffer, whose size says nothing of the past's

    @property
    def is_scattered(self) -> bool:
        """Attention then reads the whole buffer, so a mask covers all of it."""
        return self.writer.op_type in _SCATTERS

    @property
    def window(self) -> int:
        """The keys that a buffer must have room for, if it drops the older ones."""
        attributes = self.writer.attributes
        return attributes.get_int("sliding_window_cache", 0) and attributes.get_int("local_window_size", 0)


def find_cache(value: ir.Value, dims: Dims, flow: Flow) -> Cache | None:
    rank = len(dims)
    if rank < 3:
        return None
    for node, slot in flow.readers(value, CARRIERS | PICKERS):
        index, grows = slots(node).pasts.get(slot), node.op_type not in _SCATTERS
        if index is not None and index < len(node.outputs):
            grown, axis = node.outputs[index], 1 if node.attributes.get_int("tokens_first") else rank - 2
            if node.op_type == "GroupQueryAttention":  # it is told the past's length
                grows = is_open(dims[axis]) and not node.attributes.get_int("sliding_window_cache")
        elif node.op_type in _SCATTERS and slot == 0 and rank > 3 and _is_computed(node.inputs[2], flow):
            grown, axis = node.outputs[0], usual_length_axis(dims)
        elif node.op_type == "Concat" and slot == 0 and _is_computed(node.inputs[-1], flow):
            grown, axis = node.outputs[0], _open_axis(value, node, flow)
            if not is_open(dims[axis]) or is_tail(value, flow):
                continue
        else:
            continue
        if axis >= 0 and (present := flow.output_of(grown)) is not None:
            return Cache(present.name or "", axis, node, grows)
    return None


def is_open(dim: int | str | None) -> bool:
    """Exporters write some fixed sizes as names."""
    return not str(dim).isdecimal()


def usual_length_axis(dims: Dims) -> int:
    """[batch, heads, length, width] as a rule, but transposed keys occur too."""
    last = len(dims) - 1
    free = [axis for axis in (last - 1, last, last - 2) if is_open(dims[axis])]
    return next((axis for axis in free if axis > (len(dims) == 5)), last - 1)


def is_tail(value: ir.Value, flow: Flow) -> bool:
    """Whether it holds the last few positions that a convolution needs again."""
    return any("Conv" in node.op_type for node, _ in flow.readers(value, CARRIERS | {"Concat"}))


def holds_tokens(value: ir.Value, dims: Dims, flow: Flow) -> bool:
    """For what only its name shows to be carried from step to step: whether it has an axis of tokens."""
    if is_tail(value, flow):
        return False
    axis = usual_length_axis(dims)
    return is_open(dims[axis]) or any(
        slot in slots(node).pasts
        or (node.op_type == "Concat" and node.attributes.get_int("axis", 0) % len(dims) == axis)
        for node, slot in flow.readers(value, CARRIERS - {"Transpose", "Unsqueeze"})
    )


def present_by_name(past: str, graph: ir.Graph) -> str | None:
    """Pairs `past_key_values.0.key` with `present.0.key`, and `input.x` with `output.x`."""

    def slot(name: str) -> str:
        return re.sub("^(in|out)put|(past|present)(_key_values?)?", "cache", name)

    return next((each.name for each in graph.outputs if slot(each.name or "") == slot(past)), None)


def _is_computed(value: ir.Value | None, flow: Flow) -> bool:
    return value in flow.live and value is not None and value.producer() is not None


def _open_axis(value: ir.Value, concat: ir.Node, flow: Flow) -> int:
    """The axis of the input that the Concat lengthens, or -1 where that length is fixed."""
    fact, axis = flow.measured.shapes.fact, concat.attributes.get_int("axis", 0)
    own, dims = fact(value).dims or (), fact(concat.inputs[0]).dims
    if dims is None:
        dims = own
    if not -len(dims) <= axis < len(dims) or isinstance(dims[axis], int):
        return -1
    if dims[axis] is not None and own.count(dims[axis]) == 1:
        return own.index(dims[axis])
    # The length is cut or otherwise changed on the way. Counted from the end, the axis stays the same.
    return max(axis % len(dims) + len(own) - len(dims), -1)
