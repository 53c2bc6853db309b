"""The operators that can read a weight. A new one is a function here and a line in the table.

X @ W  ->  product(X, W)
W @ X  ->  product(X^T, W^T)^T
Conv(X [B, C, ...], W [N, C, 1, ...])  ->  channels_first(product(channels_last(X), W))

A weight with batch axes, or one that indices pick, is a stack.
"""

from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import NamedTuple

from matchers.graph.dag import CODE_TYPES, Dag
from matchers.graph.refusals import Refusal
from matchers.lazy.cone import Cone
from matchers.lazy.expr import Shape
from matchers.weights.consumers.einsum import match_einsum
from matchers.weights.consumers.use import (
    OUTPUT,
    Link,
    Site,
    Stack,
    Term,
    Use,
    link,
    on_axes,
    routed,
    transposed,
)

_END = 2**63 - 1


def match_matmul(site: Site, shape: Shape, dag: Dag) -> Use:
    if (route := site.route) is not None:
        spare = route.tail[:-2]
        if prod(spare) != 1:
            raise Refusal("batched", site.node, "each index picks several matrices, and not one")
        return _stacked(site, shape, routed(route, len(spare), dag), route.rank + len(spare), dag)
    single, batch = _single(site, shape, dag), shape[:-2]
    if prod(batch) <= 1:
        return single
    return replace(_stacked(site, shape, Stack(prod(batch), batch), len(batch), dag), if_repeated=single)


def _last_two_swapped(rank: int) -> list[int]:
    return [*range(rank - 2), *reversed(range(max(rank - 2, 0), rank))]


def _swap(rank: int) -> tuple[Link, ...]:
    return transposed(_last_two_swapped(rank))


def _stacked(site: Site, shape: Shape, stack: Stack, batch_rank: int, dag: Dag) -> Use:
    last, on_right, rank = len(shape) - 1, site.index == 1, site.rank_of_other(dag)
    before: tuple[Link, ...] = ()
    after: tuple[Link, ...] = ()
    if rank == 1:
        before, after, rank = on_axes("Unsqueeze", [0], dag), on_axes("Squeeze", [batch_rank], dag), 2
    elif not on_right:
        before, after = _swap(rank), _swap(max(rank, batch_rank + 2))
    n_axis, k_axis = (last, last - 1) if on_right else (last - 1, last)
    n_axes, stack = (*range(last - 1), n_axis), replace(stack, met=list(dag.shape(site.other) or ())[:-2])
    return Use("matmul", site.other, n_axes, (k_axis,), before, after, (), None, rank, site.batch, stack)


def _single(site: Site, shape: Shape, dag: Dag) -> Use:
    if not shape:
        raise site.unsupported("the weight is a scalar")
    last, on_right, vector = len(shape) - 1, site.index == 1, len(shape) == 1
    batched = len(shape) > 2 or site.batch is not None
    rank = site.rank_of_other(dag) if batched or not on_right else dag.rank(site.other)
    swap: tuple[Link, ...] = ()
    if not on_right and rank is not None and rank > 1:
        swap = _swap(rank)
    if site.batch is not None and (vector or 1 in shape[-2:] or rank == 1):
        raise Refusal(
            "batched", site.node, "the weight is expanded to a shape that is known only at run time"
        )
    if vector:
        squeeze = Link("Gather", link("Gather", 0).operands, {"axis": -1})
        return Use("matmul", site.other, (), (0,), swap, (squeeze,), column_axis=None, rank=rank)
    after = swap
    if len(shape) > 2 and rank is not None and (rank < len(shape) or set(shape[:-2]) != {1}):
        after += (link("Expand", [*shape[:-2], *[1] * min(rank, 2)]),)
    n_axis, k_axis = (last, last - 1) if on_right else (last - 1, last)
    use = Use("matmul", site.other, (n_axis,), (k_axis,), swap, after, rank=rank, batch=site.batch)
    return replace(use, column_axis=-2) if swap else use


def match_gemm(site: Site, shape: Shape, dag: Dag) -> Use:
    if site.route is None:
        return _gemm(site, shape)
    if site.route.rank:
        raise site.unsupported("Gemm takes a matrix, and the indices pick several")
    use = _gemm(site, shape[1:])
    n_axes, k_axes = (0, use.n_axes[0] + 1), (use.k_axes[0] + 1,)
    return replace(use, n_axes=n_axes, k_axes=k_axes, column_axis=None, stack=routed(site.route, 0, dag))


def _gemm(site: Site, shape: Shape) -> Use:
    if len(shape) != 2:
        raise site.unsupported(f"Gemm takes a matrix, and the weight has rank {len(shape)}")
    attrs, on_right = site.node.attributes, site.index == 1
    flipped = [bool(attrs.get_int(name, 0)) for name in ("transA", "transB")]
    # A is [M, K] and B is [K, N] unless flipped; the product wants K last in the activations.
    k_axis = int(on_right == flipped[site.index])
    swap = transposed([1, 0])
    alpha, beta = attrs.get_float("alpha", 1.0), attrs.get_float("beta", 1.0)
    terms = [] if alpha == 1 else [Term(None, alpha)]
    if beta and len(site.node.inputs) > 2 and site.node.inputs[2] is not None:
        terms.append(Term(site.node.inputs[2], beta))
    return Use(
        "matmul",
        site.other,
        (1 - k_axis,),
        (k_axis,),
        before=swap if on_right == flipped[1 - site.index] else (),
        after=() if on_right else swap,
        terms=terms,
        column_axis=-1 if on_right else -2,
        rank=2,
    )


def match_fused_matmul(site: Site, shape: Shape, dag: Dag) -> Use:
    """onnxruntime's MatMul that also transposes its operands, and scales its result."""
    attrs = site.node.attributes
    if attrs.get_int("transBatchA", 0) or attrs.get_int("transBatchB", 0):
        raise site.unsupported("the FusedMatMul moves its batch axes")
    flags = [bool(attrs.get_int(name, 0)) for name in ("transA", "transB")]
    # A vector is never transposed.
    axes = _last_two_swapped(len(shape)) if flags[site.index] else list(range(len(shape)))
    before = _swap(site.rank_of_other(dag)) if flags[1 - site.index] else ()
    alpha = attrs.get_float("alpha", 1.0)

    def restated(use: Use) -> Use:
        return replace(
            use,
            n_axes=tuple(axes[axis] for axis in use.n_axes),
            k_axes=tuple(axes[axis] for axis in use.k_axes),
            before=(*before, *use.before),
            terms=[] if alpha == 1 else [Term(None, alpha)],
            if_repeated=use.if_repeated and restated(use.if_repeated),
        )

    return restated(match_matmul(site, tuple(shape[axis] for axis in axes), dag))


def match_conv(site: Site, shape: Shape, dag: Dag) -> Use:
    attrs, rank = site.node.attributes, len(shape)
    if set(shape[2:]) != {1}:
        raise site.unsupported(f"the Conv is not pointwise: its kernel is {'x'.join(map(str, shape[2:]))}")
    if attrs.get_int("group", 1) != 1:
        raise site.unsupported("the Conv is grouped")
    spatial = list(range(2, rank))
    before: list[Link] = []
    # A kernel of 1 never gets padding from auto_pad.
    if any(pads := attrs.get_ints("pads", ())):
        before.append(link("Pad", [0, 0, *pads[: rank - 2], 0, 0, *pads[rank - 2 :]]))
    if set(strides := attrs.get_ints("strides", ())) - {1}:
        if attrs.get_string("auto_pad", "").startswith("SAME"):
            raise site.unsupported("runtimes disagree on a pointwise Conv with both strides and auto_pad")
        before.append(link("Slice", [0] * len(spatial), [_END] * len(spatial), spatial, strides))
    bias = site.node.inputs[2] if len(site.node.inputs) > 2 else None
    return Use(
        "matmul",
        site.other,
        (0,),
        (1,),
        before=(*before, *transposed([0, *spatial, 1])),
        after=transposed([0, rank - 1, *range(1, rank - 1)]),
        terms=[] if bias is None else [Term(bias, shape=(shape[0], *shape[2:]))],
        column_axis=1 - rank,
        rank=rank,
    )


def match_gather(site: Site, shape: Shape, dag: Dag) -> Use:
    """An embedding: the rows (or columns) of a matrix, by indices that come at run time."""
    if dag.dtype(site.weight) in CODE_TYPES:
        raise site.unsupported(
            "the Gather takes its codes, and what follows is no dequantization of each row alone"
        )
    axis = site.node.attributes.get_int("axis", 0)
    if len(shape) != 2 or not -2 <= axis < 2:
        raise site.unsupported(f"the Gather takes axis {axis} of a table of rank {len(shape)}, not a matrix")
    if axis % 2 == 0:
        return Use("gather", site.other, (0,), (1,), column_axis=None, rank=dag.rank(site.other))
    rank = site.rank_of_other(dag)
    return Use("gather", site.other, (1,), (0,), (), transposed([rank, *range(rank)]), (), None, rank)


class Consumer(NamedTuple):
    match: Callable[[Site, Shape, Dag], Use]
    """Given the weight's shape, says how the node uses it, or raises a Refusal."""
    weight_inputs: tuple[int, ...]
    """Which of the first two inputs may be the weight, the usual one first."""


# By domain and operator.
CONSUMERS = {
    ("", "MatMul"): Consumer(match_matmul, (1, 0)),
    ("", "Gemm"): Consumer(match_gemm, (1, 0)),
    ("com.microsoft", "FusedMatMul"): Consumer(match_fused_matmul, (1, 0)),
    ("", "Einsum"): Consumer(match_einsum, (1, 0)),
    ("", "Conv"): Consumer(match_conv, (1,)),
    ("", "Gather"): Consumer(match_gather, (0,)),
}


def use_of(site: Site, cone: Cone) -> Use:
    shape = cone.lower().shape
    if site.index == OUTPUT:
        raise site.unsupported("the dequantized weight is an output of its graph")
    if not site.is_consumer:
        raise site.unsupported(f"it is read by {site.node.op_type}, as input {site.index}")
    return CONSUMERS[site.node.domain, site.node.op_type].match(site, shape, cone.dag)
