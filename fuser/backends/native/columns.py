"""Our operators read their columns from a wider tensor, so a Split before them would only copy."""

from itertools import accumulate

import onnx_ir as ir

from fuser.contracts.outcomes import PassResult
from fuser.contracts.passes import Pass
from fuser.graph.editing import remove_dead
from fuser.layers.convolution import operator as convolution
from fuser.layers.recurrence import operator as recurrence
from fuser.layers.recurrence.signature import STARTS
from fuser.registry import infer_shapes
from matchers.graph.ops import op_of
from matchers.graph.scopes import all_nodes


class TakeSplits(Pass):
    def run(self, model: ir.Model) -> PassResult:
        splits = [node for node in all_nodes(model) if op_of(node) == "Split" and _is_needless(node)]
        if not splits:
            return PassResult()
        shapes = infer_shapes(model)
        for split in splits:
            widths = [(shapes.fact(piece).dims or [None])[-1] for piece in split.outputs]
            fixed = [width for width in widths if isinstance(width, int)]
            for piece, offset in zip(split.outputs, accumulate([0, *fixed]), strict=False):
                for reader, slot in list(piece.uses()) if fixed == widths else ():
                    for name in _starts(reader, slot):
                        reader.attributes.add(ir.AttrInt64(name, reader.attributes.get_int(name, 0) + offset))
                    reader.replace_input_with(slot, split.inputs[0])
        remove_dead(splits)
        return PassResult(any(split.graph is None for split in splits))


def _is_needless(split: ir.Node) -> bool:
    uses = [use for piece in split.outputs for use in piece.uses()]
    is_given = any(piece.is_graph_output() for piece in split.outputs)
    return (
        split.attributes.get_int("axis", 0) in (-1, 2) and not is_given and all(_starts(*use) for use in uses)
    )


def _starts(node: ir.Node, slot: int) -> list[str]:
    """The attributes that count the columns of an input, which is [batch, tokens, columns]."""
    if recurrence.OPERATOR.describes(node):
        return [name for index, name in STARTS.items() if index == slot]
    if convolution.OPERATOR.describes(node) and slot == convolution.X:
        return ["start", *(name for name in ("before", "after") if name in node.attributes)]
    return []
