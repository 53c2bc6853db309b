"""An embedding: Gather of the rows (or columns) of a matrix, by indices that come at run time."""

from matchers.graph.dag import CODE_TYPES, Dag
from matchers.lazy.expr import Shape
from matchers.weights.consumers.use import Site, Use, transposed


def match_gather(site: Site, shape: Shape, dag: Dag) -> Use:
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
