"""Keeps a model loading although a branch cannot run at the sizes that folding brings to light.

torch writes `x.squeeze(axis)` as an If that squeezes only if the size is 1. A runtime that knows the size
to be 4 refuses the whole model for the branch that is never taken.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from fuser.graph.editing import Editor
from fuser.graph.inlining import take_branch
from matchers.graph.scopes import all_graphs, all_nodes, bodies
from matchers.layers.analysis import op_of, operands
from matchers.shapes.inference import Shapes


def sources_of(model: ir.Model, nodes: Sequence[ir.Node]) -> set[ir.Node]:
    """The nodes, and all that they are computed from, through branches and loops."""
    found: set[ir.Node] = set()
    pending: list[ir.Node | None] = list(nodes)
    owners = {
        x: node for node in (all_nodes(model) if nodes else ()) for body in bodies(node) for x in body.inputs
    }
    while pending:
        if (node := pending.pop()) is None or node in found:
            continue
        found.add(node)
        for value in (*operands(node), *(y for body in bodies(node) for y in body.outputs)):
            pending.append(value.producer() or owners.get(value))
    return found


def drop_failing_branches(editor: Editor, shapes: Shapes) -> bool:
    """An If whose condition is known gives way to its taken branch, if the other holds a disputed node."""
    disputed, names = set(shapes.disputed), Counter[str | None]()
    # Inner ones first, so that each is still in its place when its turn comes.
    for node in reversed(list(all_nodes(editor.model))) if disputed else ():
        if op_of(node) != "If" or not (condition := shapes.fact(node.inputs[0])).is_constant:
            continue
        taken, other = (node.attributes[name].as_graph() for name in ("then_branch", "else_branch"))
        if not condition.array().all():
            taken, other = other, taken
        if not disputed.isdisjoint(other.all_nodes()):
            names = names or Counter(x.name for graph in all_graphs(editor.model) for x in _named(graph))
            for each in (each for each in _named(taken) if each.name and names[each.name] > 1):
                each.name = editor.fresh(each.name or "")
            take_branch(editor, node, taken, other)
    return bool(names)


def _named(graph: ir.Graph) -> Iterator[ir.Node | ir.Value]:
    yield from (*graph.inputs, *graph.initializers.values())
    for node in graph:
        yield node
        yield from node.outputs
