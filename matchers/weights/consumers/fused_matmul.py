"""onnxruntime's FusedMatMul: a MatMul that also transposes its operands, and scales its result."""

from dataclasses import replace

from matchers.graph.dag import Dag
from matchers.lazy.expr import Shape
from matchers.weights.consumers.matmul import match_matmul
from matchers.weights.consumers.use import Site, Term, Use, transposed


def match_fused_matmul(site: Site, shape: Shape, dag: Dag) -> Use:
    attrs = site.node.attributes
    if attrs.get_int("transBatchA", 0) or attrs.get_int("transBatchB", 0):
        raise site.unsupported("the FusedMatMul moves its batch axes")
    flags = [bool(attrs.get_int(name, 0)) for name in ("transA", "transB")]
    # A vector is never transposed.
    axes = _last_two_swapped(len(shape)) if flags[site.index] else list(range(len(shape)))
    before = transposed(_last_two_swapped(site.rank_of_other(dag))) if flags[1 - site.index] else ()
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


def _last_two_swapped(rank: int) -> list[int]:
    return [*range(rank - 2), *reversed(range(max(rank - 2, 0), rank))]
