"""The way of each cache from its input to its output, and what keeps the two from being one buffer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from fuser.contracts.backend import CannotShare
from fuser.layers.attention import operator as attention
from fuser.layers.attention.signature import In
from fuser.layers.attention.stock import group_query_attention
from fuser.passes.decoding.attentions import lengths_of
from matchers.graph.ops import COPIES, SCATTERS, describe, op_of, operand
from matchers.graph.regions import reads_only_shape
from matchers.graph.scopes import bodies
from matchers.interface.flow import Flow
from matchers.interface.states import State, StateKind
from matchers.layers.analysis import behind


@dataclass(frozen=True)
class Route:
    past: ir.Value
    axis: int
    written: Sequence[ir.Value]
    """The present as a node gives it. Each branch of an If may have its own."""
    copies: Sequence[ir.Value]
    """The results of the nodes that hand those on: an If, an Identity, or a Cast that changes nothing."""
    flow: Flow

    @property
    def started(self) -> list[ir.Value]:
        """The present of each branch that reads no past, as a merged decoder has one for the prompt."""
        handed = _handed_on(self.copies[0], self.flow) if self.copies else ()
        return [value for value in handed if value not in self.values]

    @property
    def values(self) -> list[ir.Value]:
        """All that are the buffer."""
        return [self.past, *self.written, *self.copies]

    @property
    def writers(self) -> list[ir.Node]:
        return [node for value in self.written if (node := value.producer()) is not None]

    @property
    def grows(self) -> bool:
        return any(map(grows, self.writers))


def writers_of(routes: Sequence[Route]) -> list[ir.Node]:
    return list(dict.fromkeys(node for route in routes for node in route.writers))


def grows(node: ir.Node) -> bool:
    """Whether it is an attention of ours that takes the past's length from the cache's shape."""
    is_told = lengths_of(node) or operand(node, In.PLACES)
    return attention.OPERATOR.describes(node) and not is_told


def route_of(state: State, flow: Flow) -> Route:
    """Raises CannotShare."""
    past, present, name = state.past, state.present, state.past.name
    if present is None or state.axis is None:
        raise CannotShare(f"the model does not return the cache {name!r}")
    values = list(_handed_on(present, flow))
    copies = [value for value in values if op_of(value.producer()) == "If" or source_of(value, flow)]
    ends = [value for value in values if value not in copies]
    written = [value for value in ends if _continues(value, past, flow)]
    route = Route(past, state.axis, written, copies, flow)
    if not written or any(flow.depends(value, past) for value in route.started):
        raise CannotShare(_why_not_written(state, ends))
    for other in (x for x in past.consumers() if x not in route.writers and not reads_only_shape(x)):
        raise CannotShare(f"the cache {name!r} is also read by {describe(other)} before it is written")
    return route


def source_of(value: ir.Value, flow: Flow) -> ir.Value | None:
    """What it is an exact copy of. The folding leaves such a node where it gives an output."""
    if (node := value.producer()) is None or op_of(node) not in COPIES:
        return None
    source, dtype = node.inputs[0], flow.shapes.fact(value).dtype
    return (
        source if op_of(node) == "Identity" or (dtype and dtype == flow.shapes.fact(source).dtype) else None
    )


def _handed_on(value: ir.Value, flow: Flow) -> Iterator[ir.Value]:
    """The value, and each that becomes it unchanged."""
    yield value
    if (source := source_of(value, flow)) is not None:
        yield from _handed_on(source, flow)
    if (node := value.producer()) is not None and op_of(node) == "If":
        for body in bodies(node):
            yield from _handed_on(body.outputs[node.outputs.index(value)], flow)


def _continues(value: ir.Value, past: ir.Value, flow: Flow) -> bool:
    """Whether a node that can write in place makes the value of that past."""
    if (node := value.producer()) is None:
        return False
    if op_of(node) in SCATTERS:
        return node.inputs[0] is past
    is_able = attention.OPERATOR.describes(node) or group_query_attention.OPERATOR.describes(node)
    slots = (slot for slot, index in flow.ports(node).pasts.items() if index == value.index())
    return is_able and any(operand(node, slot) is past for slot in slots)


def _why_not_written(state: State, ends: Sequence[ir.Value]) -> str:
    name, writer = state.past.name, state.writer
    cuts = (behind(value, {"Cast", "Reshape", "Transpose"}).producer() for value in ends)
    if cut := next((node for node in cuts if op_of(node) == "Slice"), None):
        return (
            f"{describe(cut)} trims the cache {name!r} to a window, which moves every key at each step, and "
            "the model's masks count on that"
        )
    if writer is None:
        return f"no single node adds the new tokens to the cache {name!r}"
    if op_of(writer) == "Concat" or state.kind is StateKind.STATIC:
        return f"the cache {name!r} is written by {describe(writer)}, outside a fused attention"
    if any(value.producer() is writer for value in ends) and state.past in writer.inputs:
        return f"{describe(writer)} lengthens {name!r}, and cannot do that in place"
    return f"the cache {name!r} changes its type or its layout on the way through {describe(writer)}"
