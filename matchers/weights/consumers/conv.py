"""A pointwise Conv is a matrix product over the channels.

Conv(X [B, C, ...], W [N, C, 1, ...])  ->  channels_first(product(channels_last(X), W))
"""

from matchers.graph.dag import Dag
from matchers.lazy.expr import Shape
from matchers.weights.consumers.use import Link, Site, Term, Use, link, transposed

_END = 2**63 - 1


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
