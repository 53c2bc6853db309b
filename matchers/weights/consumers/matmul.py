"""MatMul and Gemm, with the weight on either side.

X @ W  ->  product(X, W)
W @ X  ->  product(X^T, W^T)^T
"""

from matchers.graph.dag import Dag
from matchers.graph.refusals import Refusal
from matchers.lazy.expr import Shape
from matchers.weights.consumers.use import Link, Site, Term, Use, link, transposed


def match_matmul(site: Site, shape: Shape, dag: Dag) -> Use:
    if not shape:
        raise site.unsupported("the weight is a scalar")
    last, on_right, vector = len(shape) - 1, site.index == 1, len(shape) == 1
    batched = len(shape) > 2 or site.batch is not None
    rank = site.rank_of_other(dag) if batched or not on_right else dag.rank(site.other)
    swap: tuple[Link, ...] = ()
    if not on_right and rank is not None and rank > 1:
        swap = transposed([*range(rank - 2), rank - 1, rank - 2])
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
    return Use(
        "matmul",
        site.other,
        (n_axis,),
        (k_axis,),
        swap,
        after,
        column_axis=-2 if swap else -1,
        rank=rank,
        batch=site.batch,
    )


def match_gemm(site: Site, shape: Shape, dag: Dag) -> Use:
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
