"""What a matrix does in its model, as far as that bears on how finely it must be stored."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import onnx_ir as ir

from matchers.graph.constants import stored_tensor
from matchers.graph.dag import Dag
from matchers.graph.ops import ARITHMETIC, CASTS, CHOOSERS, GATHERS, MOVES
from matchers.graph.scopes import bodies
from matchers.lazy.expr import Array
from matchers.weights.consumers.use import Site
from matchers.weights.experts import expert_nodes

MatrixKind = Literal[
    "projection",
    "convolution",
    "embedding",
    "head",
    "router",
    "biases",
    "factors",
    "indices",
    "scores",
    "sinusoids",
]
"""`convolution` is the kernel of a Conv that is not pointwise.
`biases` is a table with a row for each expert, which a router's choice looks up.
`factors` is a table whose rows multiply the activations, as the sines and cosines of positions do.
`indices` is one whose rows are cast to integers, and `scores` one whose rows are added to those of a Softmax.
`sinusoids` is known by its values, however it is read: the tables of a rotary or of fixed positions, and the
matrices of a Fourier or cosine transform."""

_CARRYING = MOVES | CASTS | {"Neg", "Where"}
_BIASING = _CARRYING | {"Add", "Sub", "Max"}
# What may stand between a product and the logits, or the choice of experts, that it gives.
_ON_SCORES = _CARRYING | ARITHMETIC | {"Tanh", "Sigmoid", "Softmax", "LogSoftmax"}
# And between a norm and the product that reads it.
_AFTER_A_GAIN = MOVES | GATHERS | CASTS | ARITHMETIC
_CHOOSING = CHOOSERS | {"MoE", "QMoE"}
_MOST_EXPERTS = 1024
_DEEPEST = 12
# Times the median. The last norms of SmolLM2 and Whisper stay under 5, and those of GPT-2 and T5 exceed 13.
_OUTLYING_GAIN = 8
# Rounding to bfloat16 stays under this.
_SINUSOID_NOISE = 0.005


class MatrixKinds:
    def __init__(self, dag: Dag, sites: Sequence[Site]) -> None:
        self._dag = dag
        branches = ((node, body) for node in dag.graph if node.op_type == "If" for body in bodies(node))
        self._given_as = {
            inner: outer
            for node, body in branches
            for inner, outer in zip(body.outputs, node.outputs, strict=False)
        }
        lookups = [site for site in sites if site.is_lookup]
        self._rows = {value for site in lookups for value in self._reached(site.node, _CARRYING)}
        tables = (dag.shape(site.weight) for site in lookups)
        self._vocabularies = {shape[0] for shape in tables if shape}
        inputs = (value for site in sites if site.is_consumer for value in site.node.inputs if value)
        self.of_experts = expert_nodes(dag)
        self._before_a_weight = set(dag.cone(*inputs))

    def is_last(self, node: ir.Node) -> bool:
        """Whether no other weight comes after it."""
        return node not in self._before_a_weight

    def is_head(self, node: ir.Node, n: int) -> bool:
        if not self.is_last(node):
            return False
        names = [y.name or "" for y in self._reached(node, _ON_SCORES) if y.is_graph_output()]
        return bool(names and n in self._vocabularies) or any("logits" in name for name in names)

    def of(self, site: Site, n: int, corner: Array) -> MatrixKind:
        """`corner` is the matrix's first rows and columns."""
        node = site.node
        if any(_holds_sinusoids(lines[:, ::step]) for lines in (corner, corner.T) for step in (1, 2)):
            return "sinusoids"
        if site.is_lookup:
            uses = [use for value in self._reached(node, _CARRYING) for use in value.uses()]
            if any(_makes_integers(self._dag, reader) for reader, _ in uses):
                return "indices"
            if n <= _MOST_EXPERTS and node in self.of_experts:
                return "biases"
            sums = [
                y for reader, _ in uses if reader.op_type == "Add" for y in self._reached(reader, _BIASING)
            ]
            if any(reader.op_type == "Softmax" for y in sums for reader in y.consumers()):
                return "scores"
            return "factors" if any(self._multiplies(*use) for use in uses) else "embedding"
        if node.op_type == "Conv" and any(size != 1 for size in (self._dag.shape(site.weight) or ())[2:]):
            return "convolution"
        if self.is_head(node, n):
            return "head"
        later = self._reached(node, _ON_SCORES)
        chooses = any(each.op_type in _CHOOSING for y in later for each in y.consumers())
        # A residual's Add also leads on to the next router, but only through a norm or a product.
        return "router" if chooses and n <= _MOST_EXPERTS else "projection"

    def _reached(self, start: ir.Node, through: frozenset[str]) -> set[ir.Value]:
        """The node's result, and what that becomes within a few of these operators and out of a branch."""
        seen, front = set(start.outputs), set(start.outputs)
        for _ in range(_DEEPEST):
            readers = {node for value in front for node in value.consumers() if node.op_type in through}
            outer = {self._given_as[value] for value in front if value in self._given_as}
            front = outer.union(*(node.outputs for node in readers)) - seen
            seen |= front
        return seen

    def _multiplies(self, node: ir.Node, index: int) -> bool:
        # A fused node takes its tables after the features that they turn.
        if "Rotary" in node.op_type or "Attention" in node.op_type:
            return index >= (1 if "Rotary" in node.op_type else 3)
        varying = [value for value in node.inputs if value and not self._dag.is_stored(value)]
        # A norm squares the rows of an embedding, and a recommender multiplies those of two.
        by_activations = len(varying) == 2 and not self._rows.issuperset(varying)
        return node.op_type == "Mul" and by_activations and self._by_head(node)

    def _by_head(self, node: ir.Node) -> bool:
        """An embedding may be multiplied by a mask, which has no features."""
        shapes = [self._dag.shape(value) for value in node.inputs if value]
        return not any(shape is not None and (not shape or shape[-1] == 1) for shape in shapes)


def has_outliers(dag: Dag, x: ir.Value, k: int) -> bool:
    """Whether the gain of the norm before `x` makes a few of its `k` features far larger than the rest."""
    for _ in range(_DEEPEST):
        if (node := x.producer()) is None:
            break
        operands = list(dag.operands(node))
        if node.op_type == "Mul" or "Norm" in node.op_type:
            # Every norm takes its gain before its bias.
            for tensor in map(stored_tensor, dag.leaves(*filter(dag.is_stored, operands))):
                if tensor is not None and tensor.dtype.is_floating_point() and tensor.size == k > 1:
                    gain = np.abs(tensor.numpy().astype(np.float64))
                    return bool(gain.max() > _OUTLYING_GAIN * np.median(gain))
        varying = [each for each in operands if not dag.is_stored(each)]
        if node.op_type not in _AFTER_A_GAIN or not varying:
            break
        x = varying[0]
    return False


def _makes_integers(dag: Dag, node: ir.Node) -> bool:
    dtype = dag.dtype(node.outputs[0]) if node.op_type in CASTS else None
    return dtype is not None and dtype.is_integer()


def _holds_sinusoids(lines: Array) -> bool:
    """Whether each row samples one. `x[i]^2 - x[i-1] * x[i+1]` is then the same all along it."""
    x = lines.astype(np.float64)
    a, b, c, d = x[:, :-3], x[:, 1:-2], x[:, 2:-1], x[:, 3:]
    with np.errstate(all="ignore"):
        power = a * a + b * b + c * c + d * d
        steady = np.abs(b * b - a * c - (c * c - b * d)) < _SINUSOID_NOISE * power
        # The rows of an embedding's unused tokens repeat, which is steady too.
        moving = (a - d) ** 2 + (b - c) ** 2 > _SINUSOID_NOISE * power
    # Not all, since the cosines and the sines may follow each other in one row.
    return bool(steady.sum() > 0.8 * np.count_nonzero(power) and steady[moving].sum() > 0.5 * moving.sum())
