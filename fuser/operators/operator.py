"""What the registry holds for one operator."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from fuser.graph.editing import Patch
from fuser.operators.checks import NodeValidator
from fuser.operators.layer import Layer, Results
from fuser.operators.lowbit.expander import Expander
from fuser.operators.lowbit.packed import Packed
from matchers.interface.ports import Ports
from matchers.lazy.expr import Array
from matchers.shapes.call import Call, Rule
from matchers.shapes.facts import Fact

MICROSOFT = "com.microsoft"


@dataclass(frozen=True)
class Operator:
    """An operator that we know the shapes of. Its module also has `emit`, if we write it."""

    domain: str
    name: str
    infer: Rule | None
    """None where onnx knows."""
    ports: Ports = field(default_factory=Ports, kw_only=True, compare=False)
    """Which of its inputs are masks, pasts or indices, by which a model's own inputs are recognised."""

    def describes(self, node: ir.Node) -> bool:
        return (node.domain, node.op_type) == (self.domain, self.name)


@dataclass(frozen=True)
class WeightOperator(Operator):
    """It holds low-bit weights."""

    read: Callable[[NodeValidator], tuple[Packed, ...]]
    """Checks the node, and gives one weight for each output. It reads no big tensor."""
    expand: Callable[[Expander, Patch, Packed], ir.Value]
    """Writes that output in standard operators."""


@dataclass(frozen=True)
class LayerOperator(Operator):
    """It computes a layer of the kind that lists it.

    Ours are the common language. One of ours expands to standard operators, and any other to ours.
    """

    expand: Callable[[Layer], Results]
    """Raises Unreadable for a node that uses what is not covered."""
    emit: Callable[[Layer], Results] | None = None
    """Writes one of our nodes as this operator."""
    takes: Callable[[ir.Node, ir.DataType], bool] = lambda node, dtype: True
    """Whether `emit` can, for that node of ours in that type."""
    since: int | None = None
    """The opset in which ONNX made it a standard operator."""
    earlier_in: str | None = None
    """The runtime that has it in earlier opsets too."""
    release: Callable[[ir.Node], str | None] = lambda node: None
    """The oldest release of the runtime that takes a node, where its attributes ask for a later one."""
    input_axes: tuple[str, ...] = ()
    """For the check of `expand`: each input's axes as letters, with `|` between its forms of different ranks.

    b is the batch, s the queries, n the new keys, p the past, and t all keys. m is as many new keys as
    queries, or none. k may be any size, and `.` is the node's own. Without these, the inputs are rows.
    """
    adjust: Callable[[ir.Node, Mapping[int, Array]], dict[int, Array]] = lambda node, inputs: {}
    """For the same check: the inputs for which noise will not do, such as lengths, by their places."""

    weights: Mapping[int, tuple[int, ...]] = field(default_factory=dict, compare=False)
    """The inputs that hold matrices, each with those of its scales and zero points."""

    def is_standard(self, opset: int) -> bool:
        return self.since is not None and self.since <= opset


@dataclass(frozen=True)
class CompositeOperator(Operator):
    """One of ours that does the work of several others."""

    separate: Callable[[Layer], Results]
    """Writes those others."""


def like_input(call: Call) -> list[Fact]:
    return [Fact(call.input(0).dtype, call.input(0).dims)]
