"""One weight as one node reads it. Dequantize chains and existing low-bit nodes both give this."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Protocol

import onnx_ir as ir

from fuser.registry import Packed
from fuser.results.report import Step
from matchers.graph.refusals import Refusal
from matchers.graph.scopes import all_nodes
from matchers.weights.consumers.use import Use
from matchers.weights.inputs import FedWeight
from matchers.weights.weight import Match


@dataclass(frozen=True, eq=False)
class Candidate:
    node: ir.Node
    output: ir.Value
    use: Use
    dtype: ir.DataType
    """Of the activations."""
    weight: Match | FedWeight | Packed
    """A Match has values, and is packed anew. The other two are wired to the tensors that the model has."""
    existing: Packed | None = None
    """The node's weight as it stands, if the node is low-bit already."""
    obstacle: str | None = None
    """Why a wired weight cannot be packed anew, where that is known in advance."""
    cost_before: float | None = None
    """The time that the node takes now at one row, in the profile's unit, where that is known."""


NodeKey = tuple[str, str | None, int]


def node_keys(model: ir.Model) -> dict[ir.Node, NodeKey]:
    """What each node is known by in another copy of its model. Names that branches share count up."""
    keys: dict[ir.Node, NodeKey] = {}
    seen: Counter[tuple[str, str | None]] = Counter()
    for node in all_nodes(model):
        name = node.op_type, node.outputs[0].name if node.outputs else None
        keys[node] = (*name, seen[name])
        seen[name] += 1
    return keys


@dataclass(frozen=True, eq=False)
class StandIn:
    """A quantized matrix as floats, and the input that it is for."""

    reader: NodeKey
    index: int
    tensor: ir.TensorProtocol
    picker: NodeKey | None = None
    """For a stack, the Gather whose indices pick from it."""


@dataclass(frozen=True, eq=False)
class Origin:
    """What a weight was before the run, as far as it could be read. It holds no array."""

    steps: tuple[Step, ...]
    stored: tuple[ir.Value, ...]
    k: int | None
    n: int | None
    bits: int | None
    group: int | None
    existing: Packed | None = None
    damage: tuple[str, ...] = ()
    from_float: Literal["recovered", "quantized"] | None = None
    error: float | None = None
    stand_in: StandIn | None = None


class Source(Protocol):
    """A chain or an existing node."""

    node: ir.Node

    def candidates(self) -> Iterator[Candidate]:
        """The ways to read the weight, the best first. Raises a Refusal if there is none."""

    def has_other_way(self, candidate: Candidate, refusal: Refusal) -> bool:
        """Whether the next candidate is worth trying after this refusal."""

    def origin(self, refusal: Refusal | None) -> Origin | None:
        """None if what the node reads has turned out not to be a low-bit weight."""
