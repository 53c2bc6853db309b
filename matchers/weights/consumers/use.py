"""How a node uses its weight, said in terms of one product: [..., K] x [K, N] -> [..., N]."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from matchers.graph.dag import Dag
from matchers.graph.refusals import Refusal
from matchers.lazy.cone import Cone
from matchers.lazy.expr import Array, Shape
from matchers.weights.routes import Route, RoutedCone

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
    route: Route | None = None
    """How indices pick the node's input at run time. `weight` is then the stored stack that they index."""

    def cone(self, dag: Dag, sample: Callable[[ir.Value], Array] | None = None) -> Cone:
        """The weight, in the shape that the consumer's matcher is given."""
        return Cone(dag, self.weight, sample) if self.route is None else RoutedCone(dag, self.route, sample)

    @property
    def is_lookup(self) -> bool:
        return self.node.op_type == "Gather"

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


class Windows(NamedTuple):
    """As the attributes of a Conv. [B, ..., C] becomes [B, ..., taps * C], with a row for each window."""

    kernel_shape: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[int]


def link(op: str, *operands: Sequence[int] | int) -> Link:
    return Link(op, [np.array(operand, np.int64) for operand in operands])


def on_axes(op: Literal["Squeeze", "Unsqueeze"], axes: Sequence[int], dag: Dag) -> tuple[Link, ...]:
    if not axes:
        return ()
    return (link(op, axes) if dag.opset >= 13 else Link(op, (), {"axes": list(axes)}),)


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
class Stack:
    """N is `count` matrices side by side, and the product is `MatMul(input, Gather(matrices, picks))`."""

    count: int
    picks: ir.Value | Shape
    """Indices that come at run time, or the shape in which all the matrices stand, in order."""
    links: Sequence[Link] = ()
    """What is applied to such indices first."""
    met: Sequence[object] | None = None
    """The batch axes of the activations as the product takes them, where their number is known."""


def routed(route: Route, spare: int, dag: Dag) -> Stack:
    """With `spare` axes of 1 after those of the indices."""
    extra = spare - route.nested
    links = on_axes("Unsqueeze" if extra > 0 else "Squeeze", range(-abs(extra), 0), dag)
    return Stack(route.count, route.indices, links)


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
    stack: Stack | None = None
    if_repeated: "Use | None" = None
    """A better use, which holds only if all the matrices of the stack are equal."""
    windows: Windows | None = None
    """Of a convolution. They are taken after `before`, and are the rows of the product."""
