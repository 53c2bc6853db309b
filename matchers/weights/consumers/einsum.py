"""An Einsum that is a matrix product: every axis of the weight is summed over (K) or new (N).

bsd,dhe->bshe  ->  Reshape(product(X, W as [d, h*e]))

An axis that the weight, the activations and the result all have makes the weight a stack, and so do the
axes of the indices that pick it.
"""

from math import prod

from matchers.graph.dag import Dag
from matchers.graph.refusals import Refusal
from matchers.graph.schemas import parse_einsum
from matchers.lazy.expr import Shape
from matchers.weights.consumers.use import Link, Site, Stack, Use, link, on_axes, routed, transposed

# Stands for "...", once per axis where their number is known. The axes keep their order.
_DOTS = "."


def match_einsum(site: Site, shape: Shape, dag: Dag) -> Use:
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
        return _stacked(site, shape, dag, refusal)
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


def _stacked(site: Site, shape: Shape, dag: Dag, refusal: Refusal) -> Use:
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
