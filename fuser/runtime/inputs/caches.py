"""Finds the inputs that are a decoder's cache: those that the graph lengthens and returns."""

import re
from dataclasses import dataclass

import onnx_ir as ir

from fuser.runtime.inputs.attention import slots
from fuser.runtime.inputs.flow import CARRIERS, PICKERS, Flow


@dataclass(frozen=True)
class Cache:
    present: str  # the output to feed back at the next step
    axis: int  # along which it grows
    writer: ir.Node


def find_cache(value: ir.Value, flow: Flow) -> Cache | None:
    rank = len(value.shape or ())
    if rank < 3:
        return None
    for node, slot in flow.readers(value, CARRIERS | PICKERS):
        index = slots(node).pasts.get(slot)
        if index is not None and index < len(node.outputs):
            grown, axis = node.outputs[index], 1 if node.attributes.get_int("tokens_first") else rank - 2
        elif node.op_type == "Concat" and slot == 0 and _is_computed(node.inputs[-1], flow):
            grown, axis = node.outputs[0], _open_axis(value, node, flow)
        else:
            continue
        if axis >= 0 and (present := flow.output_of(grown)) is not None:
            return Cache(present.name or "", axis, node)
    return None


def present_by_name(past: str, graph: ir.Graph) -> str | None:
    """Pairs `past_key_values.0.key` with `present.0.key`, and `input.x` with `output.x`."""

    def slot(name: str) -> str:
        return re.sub("^(in|out)put|(past|present)(_key_values?)?", "cache", name)

    return next((each.name for each in graph.outputs if slot(each.name or "") == slot(past)), None)


def _is_computed(value: ir.Value | None, flow: Flow) -> bool:
    return value in flow.live and value is not None and value.producer() is not None


def _open_axis(value: ir.Value, concat: ir.Node, flow: Flow) -> int:
    """The axis of the input that the Concat lengthens, or -1 where that length is fixed."""
    fact, axis = flow.subject.shapes.fact, concat.attributes.get_int("axis", 0)
    own, dims = fact(value).dims or (), fact(concat.inputs[0]).dims
    if dims is None:
        dims = own
    if not -len(dims) <= axis < len(dims) or isinstance(dims[axis], int):
        return -1
    if dims[axis] is not None and own.count(dims[axis]) == 1:
        return own.index(dims[axis])
    # The length is cut or otherwise changed on the way. Counted from the end, the axis stays the same.
    return max(axis % len(dims) + len(own) - len(dims), -1)
