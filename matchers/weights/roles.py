"""What a matrix does in its model, as far as that bears on how finely it must be stored."""

from collections.abc import Iterator, Sequence
from typing import Literal

import onnx_ir as ir

from matchers.graph.dag import Dag
from matchers.weights.consumers.use import Site

Role = Literal["projection", "embedding", "head", "router", "factors", "indices"]
"""`factors` is a table whose rows multiply the activations, as the sines and cosines of positions do.
`indices` is one whose rows are cast to integers."""

_MOVES = frozenset(
    {"Cast", "CastLike", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand"}
    | {"Tile", "Slice", "Split", "Concat"}
)
# What may stand between a product and the logits, or the choice of experts, that it gives.
_ON_SCORES = _MOVES | {"Add", "Sub", "Mul", "Div", "Tanh", "Where", "Sigmoid", "Softmax", "LogSoftmax"}
_CHOOSING = frozenset({"TopK", "ArgMax", "MoE", "QMoE"})
_MOST_EXPERTS = 1024
_DEEPEST = 12


class Roles:
    def __init__(self, dag: Dag, sites: Sequence[Site]) -> None:
        self._dag = dag
        lookups = [site for site in sites if site.node.op_type == "Gather"]
        self._rows = {site.node for site in lookups}
        self._rows.update(x for site in lookups for x in _readers(site.node, _MOVES) if x.op_type in _MOVES)
        tables = (dag.shape(site.weight) for site in lookups)
        self._vocabularies = {shape[0] for shape in tables if shape}
        inputs = (value for site in sites if site.is_consumer for value in site.node.inputs if value)
        self._before_a_weight = set(dag.cone(*inputs))

    def is_last(self, site: Site) -> bool:
        """Whether no other weight comes after it."""
        return site.node not in self._before_a_weight

    def of(self, site: Site, n: int) -> Role:
        node = site.node
        if node.op_type == "Gather":
            readers = list(_readers(node, _MOVES))
            if any(_makes_integers(self._dag, each) for each in readers):
                return "indices"
            return "factors" if any(map(self._multiplies, readers)) else "embedding"
        later = [node, *_readers(node, _ON_SCORES)]
        if self.is_last(site):
            names = [y.name or "" for each in later for y in each.outputs if y.is_graph_output()]
            if (names and n in self._vocabularies) or any("logits" in name for name in names):
                return "head"
        chooses = any(each.op_type in _CHOOSING for each in later) and n <= _MOST_EXPERTS
        # A residual's Add also leads on to the next router, but only through a norm or a product.
        return "router" if chooses else "projection"

    def _multiplies(self, node: ir.Node) -> bool:
        varying = [value for value in node.inputs if value and not self._dag.is_stored(value)]
        # A norm squares the rows of an embedding, and a recommender multiplies those of two.
        by_activations = len(varying) == 2 and any(value.producer() not in self._rows for value in varying)
        return "Rotary" in node.op_type or (node.op_type == "Mul" and by_activations and self._by_head(node))

    def _by_head(self, node: ir.Node) -> bool:
        """An embedding may be multiplied by a mask, which has no features."""
        shapes = [self._dag.shape(value) for value in node.inputs if value]
        return not any(shape is not None and (not shape or shape[-1] == 1) for shape in shapes)


def _makes_integers(dag: Dag, node: ir.Node) -> bool:
    dtype = dag.dtype(node.outputs[0]) if node.op_type in ("Cast", "CastLike") else None
    return dtype is not None and dtype.is_integer()


def _readers(start: ir.Node, through: frozenset[str]) -> Iterator[ir.Node]:
    """The nodes that the result reaches within a few of these operators."""
    seen, front = {start}, [start]
    for _ in range(_DEEPEST):
        found = [reader for node in front for reader in node.successors() if reader not in seen]
        seen.update(found)
        yield from found
        front = [node for node in dict.fromkeys(found) if node.op_type in through]
