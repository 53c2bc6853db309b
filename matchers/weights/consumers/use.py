"""How a node uses its weight, said in terms of one product: [..., K] x [K, N] -> [..., N]."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import onnx_ir as ir

from matchers.graph.dag import Dag
from matchers.graph.refusals import Refusal
from matchers.lazy.expr import Array, Shape

# As a Site's index: the node gives the weight, and it leaves the graph as an output.
OUTPUT = -1


@dataclass(frozen=True)
class Site:
    """A node, and which of its inputs does not depend on activations."""

    node: ir.Node
    index: int
    weight: ir.Value
    batch: ir.Value | None = None
    """The shape to which an Expand takes the weight on its way to the node, if known only at run time."""
    is_consumer: bool = False
    """Whether the node is one that can read a weight at this input."""
    is_float: bool = False
    """Whether it is known that no codes lead to the weight."""

    @property
    def other(self) -> ir.Value:
        value = self.node.inputs[1 - self.index]
        assert value is not None
        return value

    def rank_of_other(self, dag: Dag) -> int:
        rank = dag.rank(self.other)
        if rank is None:
            raise Refusal(
                "unknown-rank", self.node, f"the rank of its input {self.other.name!r} is not known"
            )
        return rank

    def unsupported(self, message: str) -> Refusal:
        return Refusal("unsupported-consumer", self.node, message)


@dataclass(frozen=True, eq=False)
class Link:
    """A standard operator to apply to the activations or to the product, with its further inputs."""

    op: str
    operands: Sequence[Array] = ()
    attributes: Mapping[str, object] = field(default_factory=dict)


def link(op: str, *operands: Sequence[int] | int) -> Link:
    return Link(op, [np.array(operand, np.int64) for operand in operands])


def transposed(perm: Sequence[int]) -> tuple[Link, ...]:
    return () if list(perm) == sorted(perm) else (Link("Transpose", (), {"perm": list(perm)}),)


@dataclass(frozen=True, eq=False)
class Term:
    """`result * factor`, or `result + operand * factor`: a step of the node itself, after the product."""

    operand: ir.Value | None
    factor: float = 1.0
    shape: Shape | None = None
    """What the operand is reshaped to, so that it broadcasts along N."""


@dataclass(frozen=True, eq=False)
class Use:
    """The node computes `terms(after(product(before(input), weight)))`.

    For a "gather" the product is a lookup: input [...] of row numbers -> [..., K].
    Axes of the weight that are neither N nor K must only repeat it.
    """

    kind: Literal["matmul", "gather"]
    input: ir.Value
    n_axes: Shape
    k_axes: Shape
    before: Sequence[Link] = ()
    after: Sequence[Link] = ()
    terms: Sequence[Term] = ()
    column_axis: int | None = -1
    """Where N lies in the node's output, from the end. None if it is not one axis."""
    rank: int | None = None
    """Of the activations as the product takes them."""
    batch: ir.Value | None = None
    """A weight's run-time shape, to whose leading axes the result is broadcast last."""
