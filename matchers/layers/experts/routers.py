"""Where a block of experts may begin: the ids that a router gives, and the rows that they are for."""

import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir

from matchers.graph.ops import (
    CASTS,
    CHOOSERS,
    COPIES,
    GATHERS,
    MEASURES,
    MOVES,
    REPEATS,
    SAME_ORDER,
    op_of,
    operands,
)
from matchers.graph.regions import MOST_NODES
from matchers.layers.activation.curves import Curve
from matchers.layers.analysis import Analysis, behind
from matchers.shapes import sizes
from matchers.shapes.sizes import Size

MOST_EXPERTS = 1 << 12
PRODUCTS = frozenset({"MatMul", "Gemm", "Einsum"})
_CARRIERS = MOVES | GATHERS | COPIES
_MOST_STEPS = 64


class LowBit(NamedTuple):
    """A node that multiplies its first input by a matrix for each output, or by those that `picks` names."""

    k: int
    widths: tuple[int, ...]
    has_bias: bool
    matrices: int = 1
    picks: ir.Value | None = None


Products = Callable[[ir.Node], LowBit | None]


class FusedNodes(NamedTuple):
    """What the nodes that are not standard compute."""

    product: Products
    activation: Callable[[ir.Node], tuple[Curve, int] | None]
    """With its `halves`."""
    holds_experts: Callable[[ir.Node], bool]


@dataclass(frozen=True)
class Router:
    anchor: ir.Node
    ids: ir.Value
    tokens: Size
    chosen: int
    """For each token."""
    experts: int
    is_bounded: bool = True
    """Every id is an expert's. Otherwise their number is a guess from the nodes that read the ids."""
    may_repeat: bool = True

    def may_weigh(self, analysis: Analysis, value: ir.Value) -> bool:
        """Whether the tensor has a number for each id, or for each token and expert."""
        dims = analysis.dims(value)
        return dims is not None and sizes.product(dims) in (
            sizes.multiply(self.tokens, each) for each in (self.chosen, self.experts)
        )


def is_list_of_ids(value: ir.Value) -> bool:
    """Whether an input of the graph is declared as some ids for each token."""
    is_typed = value.dtype in (ir.DataType.INT64, ir.DataType.INT32) and not value.is_initializer()
    return is_typed and value.shape is not None and len(value.shape) > 1 and isinstance(value.shape[-1], int)


def router_at(analysis: Analysis, node: ir.Node) -> Router | None:
    """The anchor is the node that gives the ids, or the first to read them if they are an input."""
    op, ids = op_of(node), node.outputs[-1]
    if op in CHOOSERS:
        scores, axis = operands(node)[0], node.attributes.get_int("axis", -1 if op == "TopK" else 0)
        dims = analysis.dims(scores)
        if not dims or axis not in (-1, len(dims) - 1) or not analysis.is_activation(scores):
            return None
        chosen, experts = 1 if op == "ArgMax" else (analysis.dims(ids) or [None])[-1], dims[-1]
        if not (isinstance(chosen, int) and isinstance(experts, int) and 0 < chosen <= experts):
            return None
        return Router(node, ids, sizes.product(dims[:-1]), chosen, experts, may_repeat=False)
    if op == "Concat":
        sources = [behind(x, SAME_ORDER) for x in operands(node)]
        makers = [x.producer() for x in sources if op_of(x.producer()) in CHOOSERS]
        routers = [router_at(analysis, maker) for maker in makers if maker]
        if [router and router.ids for router in routers] == sources:
            joined = _listing(analysis, node, ids, max(router.experts for router in routers if router))
            apart = all(set(sources[:i]) <= set(_ruled_out(analysis, x)) for i, x in enumerate(makers) if x)
            return joined and replace(joined, may_repeat=not apart)
    # Some models look the ids up by token.
    is_lookup = op == "Gather" and analysis.dag.is_constant(table := operands(node)[0])
    if is_lookup and len(analysis.dims(table) or ()) == 2 and analysis.dtype(table) == ir.DataType.INT64:
        return _listing(analysis, node, ids)
    for ids in operands(node):
        if ids.is_graph_input() and is_list_of_ids(ids):
            readers = (x for x in ids.consumers() if x in analysis.dag.graph)
            if min(readers, key=analysis.dag.position) is node:
                return _listing(analysis, node, ids)
    return None


def _ruled_out(analysis: Analysis, chooser: ir.Node) -> Iterator[ir.Value]:
    """The earlier ids whose scores are set to -inf before it chooses again, as in a sparse mixer."""
    node, takes_largest = operands(chooser)[0].producer(), chooser.attributes.get_int("largest", 1) != 0
    while takes_largest and node is not None and op_of(node) == "ScatterElements":
        scores, ids, fill = operands(node)
        is_last = node.attributes.get_int("axis", 0) in (-1, len(analysis.dims(scores) or ()) - 1)
        is_set = node.attributes.get_string("reduction", "none") == "none"
        if not (is_last and is_set and analysis.scalar(behind(fill, REPEATS)) == -math.inf):
            return
        yield ids
        node = scores.producer()


def _listing(analysis: Analysis, anchor: ir.Node, ids: ir.Value, experts: int = 0) -> Router | None:
    dims = analysis.dims(ids)
    if not dims or not isinstance(dims[-1], int) or dims[-1] < 1:
        return None
    return Router(anchor, ids, sizes.product(dims[:-1]), dims[-1], experts, is_bounded=experts > 0)


def beginnings(analysis: Analysis, router: Router, fused: FusedNodes) -> Iterator[tuple[Router, ir.Value]]:
    """With each tensor that may be the input. There is none if the ids serve a router or a fused node."""
    low_bit = fused.product

    def is_product(node: ir.Node) -> bool:
        return op_of(node) in PRODUCTS or low_bit(node) is not None

    nodes = _after(analysis, router.ids, lambda node: not is_product(node), MOST_NODES)
    later = (each for node in nodes if node is not router.anchor and (each := router_at(analysis, node)))
    if any(map(fused.holds_experts, nodes)) or any(x.is_bounded and x.chosen != x.experts for x in later):
        return
    if not router.is_bounded:
        router = replace(router, experts=_experts_met(analysis, router.ids, low_bit))
    if not 1 < router.experts <= MOST_EXPERTS:
        return
    reached = {value for node in nodes for value in node.outputs}
    widths = {(analysis.dims(x) or [0])[-1] for x in reached if analysis.is_activation(x)}
    tried = set[ir.Value]()
    for met in (x for node in nodes for x in operands(node) if x not in reached and x not in tried):
        for x in _sources(analysis, router, met, is_product):
            if x not in tried and x not in reached and _feeds_experts(analysis, x, is_product, low_bit):
                is_used = any(map(is_product, nodes)) or analysis.known_dims(x, router.anchor)[-1] in widths
                if is_used and (router.is_bounded or router.ids not in analysis.dag.leaves(x)):
                    yield router, x
            tried.add(x)
        tried.add(met)


def _after(
    analysis: Analysis, start: ir.Value, passes: Callable[[ir.Node], bool], most: int
) -> list[ir.Node]:
    """The first nodes that read its elements, through those that pass them on."""
    dag, found, seen, values = analysis.dag, list[ir.Node](), set[ir.Node](), [start]
    queue: list[tuple[int, ir.Node]] = []
    while len(found) < most:
        for node in (node for value in values for node in value.consumers() if node in dag.graph):
            if node not in seen and node.outputs and op_of(node) not in MEASURES:
                seen.add(node)
                heapq.heappush(queue, (dag.position(node), node))
        if not queue:
            break
        found.append(node := heapq.heappop(queue)[1])
        values = list(node.outputs) if passes(node) else []
    return found


def _experts_met(analysis: Analysis, ids: ir.Value, low_bit: Products) -> int:
    """By the numbers that the ids are compared with, and the lengths of the axes that they index."""
    counts: list[object] = []
    for node in _after(analysis, ids, lambda x: not analysis.is_activation(x.outputs[0]), MOST_EXPERTS):
        op, dims = op_of(node), analysis.dims(operands(node)[0]) or ()
        if op in ("Equal", "OneHot", "Clip", "Min"):
            given = (analysis.constant(x, MOST_EXPERTS) for x in operands(node)[: 2 if op == "OneHot" else 3])
            counts += (int(x.max()) + (op != "OneHot") for x in given if x is not None and x.size)
        elif op == "ScatterElements" or (op in GATHERS and analysis.dag.is_constant(operands(node)[0])):
            counts += dims[node.attributes.get_int("axis", 0) :][:1]
        elif stack := low_bit(node):
            counts.append(stack.matrices)
    return max((count for count in counts if isinstance(count, int)), default=0)


def _sources(
    analysis: Analysis, router: Router, met: ir.Value, is_product: Callable[[ir.Node], bool]
) -> Iterator[ir.Value]:
    """The tokens' rows that are moved into the value, or into a product at most two before it."""
    if not analysis.is_activation(met):
        return
    read, pending, seen = [met], [(met, 0)], {met}
    for value, products in pending:
        if (node := value.producer()) is not None and products < 2 and len(seen) < _MOST_STEPS:
            fresh = [x for x in operands(node) if analysis.is_activation(x) and x not in seen]
            read += fresh * is_product(node)
            pending += ((x, products + is_product(node)) for x in fresh)
            seen.update(fresh)
    for value in read:
        chain = [value]
        while (
            (node := chain[-1].producer()) and op_of(node) in _CARRIERS - CASTS and len(chain) < _MOST_STEPS
        ):
            chain.append(operands(node)[0])
        rows = [x for x in chain if _has_rows(analysis, router, x)]
        yield from rows[-1:]


def _has_rows(analysis: Analysis, router: Router, value: ir.Value) -> bool:
    dims = analysis.dims(value)
    return bool(dims and isinstance(dims[-1], int) and sizes.product(dims[:-1]) == router.tokens)


def _feeds_experts(
    analysis: Analysis, x: ir.Value, is_product: Callable[[ir.Node], bool], low_bit: Products
) -> bool:
    """Whether its rows come to several products, or to one with several matrices."""

    def is_stacked(node: ir.Node) -> bool:
        if stack := low_bit(node):
            return stack.matrices * len(stack.widths) > 1
        return (
            all(len(analysis.dims(each) or ()) > 2 for each in operands(node)[:2]) or op_of(node) == "Einsum"
        )

    nodes = _after(analysis, x, lambda node: op_of(node) in _CARRIERS | {"Mul", "Where"}, MOST_NODES)
    products = list(filter(is_product, nodes))
    return len(products) > 1 or any(map(is_stacked, products))
