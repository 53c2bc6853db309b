"""An Einsum that is a matrix product: every axis of the weight is summed over (K) or new (N).

bsd,dhe->bshe  ->  Reshape(product(X, W as [d, h*e]))
"""

from math import prod

from matchers.graph.dag import Dag
from matchers.lazy.expr import Shape
from matchers.weights.consumers.use import Site, Use, link, transposed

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
