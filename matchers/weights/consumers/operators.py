"""The operators that can read a weight. A new one is a function here and a line in the table.

X @ W  ->  product(X, W)
W @ X  ->  product(X^T, W^T)^T
Conv(X [B, C, ...], W [N, C, ...])  ->  channels_first(product(windows(channels_last(X)), W))
bsd,dhe->bshe  ->  Reshape(product(X, W as [d, h*e]))

A weight with batch axes, or one that indices pick, is a stack.
"""

from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import NamedTuple

import onnx_ir as ir

from matchers.graph.dag import CODE_TYPES, Dag
from matchers.graph.ops import RESHAPES
from matchers.graph.refusals import Refusal
from matchers.graph.schemas import parse_einsum
from matchers.lazy.cone import Cone
from matchers.lazy.expr import Shape
from matchers.weights.consumers.use import (
    OUTPUT,
    Link,
    Site,
    Stack,
    Term,
    Use,
    Windows,
    link,
    on_axes,
    routed,
    transposed,
)

_END = 2**63 - 1
_FARTHEST = 1 << 16
# With this many filters, a product gains more than a Transpose on each side of it costs.
_WIDE, _SOON = 256, 8
_IN_A_FRONT_END = RESHAPES | {"Conv", "Mul", "Gelu", "Relu", "Activation"}
# Stands for "...", once per axis where their number is known. The axes keep their order.
_DOTS = "."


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
    windows = None if set(shape[2:]) == {1} else _windows(site, shape)
    if attrs.get_int("group", 1) != 1:
        raise site.unsupported("the Conv is grouped")
    spatial = list(range(2, rank))
    before: list[Link] = []
    # A kernel of 1 never gets padding from auto_pad.
    if not windows and any(pads := attrs.get_ints("pads", ())):
        before.append(link("Pad", [0, 0, *pads[: rank - 2], 0, 0, *pads[rank - 2 :]]))
    if not windows and set(strides := attrs.get_ints("strides", ())) - {1}:
        if attrs.get_string("auto_pad", "").startswith("SAME"):
            raise site.unsupported("runtimes disagree on a pointwise Conv with both strides and auto_pad")
        before.append(link("Slice", [0] * len(spatial), [_END] * len(spatial), spatial, strides))
    bias = site.node.inputs[2] if len(site.node.inputs) > 2 else None
    return Use(
        "matmul",
        site.other,
        (0,),
        (*spatial, 1) if windows else (1,),
        before=(*before, *transposed([0, *spatial, 1])),
        after=transposed([0, rank - 1, *range(1, rank - 1)]),
        terms=[] if bias is None else [Term(bias, shape=(shape[0], *[1] * len(spatial)))],
        column_axis=1 - rank,
        rank=rank,
        windows=windows,
    )


def _windows(site: Site, shape: Shape) -> Windows:
    """Along one axis, or as the patches of an image. Runtimes have good kernels for the other Convs."""
    attrs, kernel = site.node.attributes, list(shape[2:])
    strides, dilations = (
        list(attrs.get_ints(name, ()) or [1] * len(kernel)) for name in ("strides", "dilations")
    )
    pads, mode = (
        list(attrs.get_ints("pads", ()) or [0] * 2 * len(kernel)),
        attrs.get_string("auto_pad", "NOTSET"),
    )
    if len(kernel) != 1 and (strides != kernel or not 0 < len(kernel) <= 3):
        raise site.unsupported(f"the Conv is not pointwise: its kernel is {'x'.join(map(str, kernel))}")
    if mode.startswith("SAME") and strides == dilations == [1]:
        pads = sorted([(kernel[0] - 1) // 2, kernel[0] // 2], reverse=mode == "SAME_LOWER")
    elif mode != "NOTSET" and (mode != "VALID" or any(pads)):
        raise site.unsupported(f"the Conv's auto_pad is {mode}, and it has strides, dilations or pads")
    found = Windows(kernel, strides, dilations, pads)
    fits = list(map(len, found)) == [len(kernel) * count for count in (1, 1, 1, 2)]
    if not fits or min(strides + dilations) < 1 or min(pads) < 0 or max(map(max, found)) > _FARTHEST:
        raise site.unsupported("the Conv's strides, dilations or pads are out of range")
    # Such a Conv is often a Fourier transform, whose faint bands would drown in rounding.
    if len(kernel) == shape[1] == 1 and attrs.get_int("group", 1) == 1:
        raise site.unsupported("the Conv reads a signal of one channel")
    if shape[0] < _WIDE and attrs.get_int("group", 1) == 1 and not _is_transposed_soon(site.node):
        raise site.unsupported(
            "the Conv is narrow, so putting its channels last would cost more than it gains"
        )
    return found


def _is_transposed_soon(conv: ir.Node) -> bool:
    """As a front end's result is, when it becomes tokens. The product then saves that Transpose."""
    front = {conv}
    for _ in range(_SOON):
        readers = {node for each in front for value in each.outputs for node in value.consumers()}
        if any(node.op_type == "Transpose" for node in readers):
            return True
        front = {node for node in readers if node.op_type in _IN_A_FRONT_END}
    return False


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


def match_einsum(site: Site, shape: Shape, dag: Dag) -> Use:
    """Every axis of the weight is summed over (K) or new (N). One that all three terms have makes a stack."""
    equation = site.node.attributes.get_string("equation", "").replace(" ", "").replace("...", _DOTS)
    left, arrow, output = equation.partition("->")
    terms = left.split(",")
    refusal = site.unsupported(f"the Einsum {equation.replace(_DOTS, '...')!r} is not a matrix product")
    if len(terms) != 2 or len(site.node.inputs) != 2:
        raise refusal
    weight, data = terms[site.index].replace(_DOTS, ""), terms[1 - site.index]
    if not arrow:
        output = "".join(sorted(x for x in set(left) - {","} if x == _DOTS or left.count(x) == 1))
    unused = {_DOTS} if len(weight) == len(shape) else set()
    if site.route is not None or set(terms[site.index]) & set(data) & set(output) - unused:
        return _stacked_einsum(site, shape, dag, refusal)
    summed = [label for label in data if label in weight]
    new = [label for label in output if label in weight]
    free = [label for label in data if label not in weight]
    repeats = any(len(set(term)) != len(term) for term in (weight, data, output))
    if repeats or len(weight) != len(shape) or sorted(summed + new) != sorted(weight):
        raise refusal
    if not summed or sorted(free + new) != sorted(output):
        raise refusal

    k_axes, n_axes = (tuple(weight.index(label) for label in labels) for labels in (summed, new))
    direct = list(data) == free + summed and list(output) == free + new and len(summed) == len(new) == 1
    if direct and dag.rank(site.other) is None:
        return Use("matmul", site.other, n_axes, k_axes)
    dots = site.rank_of_other(dag) - len(data) + 1 if _DOTS in data else 0

    def spelled(labels: list[str] | str) -> list[str]:
        return [x for label in labels for x in (map(str, range(dots)) if label == _DOTS else [label])]

    data_axes, free_axes, output_axes = spelled(data), spelled(free), spelled(output)
    sizes = dict(zip(data_axes, dag.shape(site.other) or (), strict=False))
    if any((sizes.get(label) == 1) != (shape[axis] == 1) for label, axis in zip(summed, k_axes, strict=True)):
        raise refusal  # Einsum broadcasts an axis of 1, on either side, and a matrix product does not.
    before = transposed([data_axes.index(label) for label in free_axes + summed])
    if len(summed) > 1:
        before += (link("Reshape", [*[0] * len(free_axes), prod(shape[axis] for axis in k_axes)]),)
    after = transposed([(free_axes + new).index(label) for label in output_axes])
    if len(new) != 1:
        after = (link("Reshape", [*[0] * len(free_axes), *(shape[axis] for axis in n_axes)]), *after)
    column_axis = output_axes.index(new[0]) - len(output_axes) if len(new) == 1 else None
    return Use("matmul", site.other, n_axes, k_axes, before, after, (), column_axis, len(free_axes) + 1)


def _stacked_einsum(site: Site, shape: Shape, dag: Dag, refusal: Refusal) -> Use:
    """The activations become [stack axes, free axes, K], with at least one free axis."""
    route, rank = site.route, site.rank_of_other(dag)
    lead, tail = (0, shape) if route is None else (route.rank, shape[1:])
    ranks = [rank, rank]
    ranks[site.index] = lead + len(tail)
    terms, output = parse_einsum(site.node.attributes.get_string("equation", ""), ranks)
    weight, data = terms[site.index], terms[1 - site.index]
    if [len(term) for term in terms] != ranks or any(len(set(x)) != len(x) for x in (*terms, output)):
        raise refusal
    own, sizes = weight[lead:], dict(zip(data, dag.shape(site.other) or (), strict=False))
    axis_of = {label: axis for axis, label in enumerate(own, len(shape) - len(tail))}
    batch = [label for label in own if label in data and label in output]
    if route is not None and batch:
        raise Refusal("batched", site.node, "each index picks several matrices, and not one")
    stacked = [*weight[:lead], *batch]
    summed = [label for label in data if label in own and label not in output]
    new = [label for label in output if label in own and label not in data]
    free = [label for label in data if label not in weight]
    if (
        not (summed and new)
        or sorted(batch + summed + new) != sorted(own)
        or sorted(stacked + free + new) != sorted(output)
    ):
        raise refusal
    if any((sizes.get(label) == 1) != (shape[axis_of[label]] == 1) for label in summed):
        raise refusal  # Einsum broadcasts an axis of 1, on either side, and a matrix product does not.

    k_axes, n_axes, batch_axes = (tuple(map(axis_of.__getitem__, labels)) for labels in (summed, new, batch))
    rows = free or [""]
    leading = [*stacked, *rows]
    before = transposed([data.index(label) for label in leading + summed if label in data])
    before += on_axes("Unsqueeze", [axis for axis, label in enumerate(leading) if label not in data], dag)
    if len(summed) > 1:
        before += (link("Reshape", [*[0] * len(leading), prod(shape[axis] for axis in k_axes)]),)
    after: tuple[Link, ...] = () if free else on_axes("Squeeze", [len(stacked)], dag)
    if len(new) > 1:
        after += (link("Reshape", [*[0] * len(stacked + free), *(shape[axis] for axis in n_axes)]),)
    after += transposed([(stacked + free + new).index(label) for label in output])
    if route is None:
        picks = (*(shape[axis] for axis in batch_axes), *[1] * (len(rows) - 1))
        stack = Stack(prod(picks), picks, met=[sizes.get(label) for label in leading[:-1]])
    else:
        stack, batch_axes = routed(route, len(rows) - 1, dag), (0,)
    n_axes = (*batch_axes, *n_axes)
    return Use("matmul", site.other, n_axes, k_axes, before, after, (), None, len(leading) + 1, stack=stack)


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
