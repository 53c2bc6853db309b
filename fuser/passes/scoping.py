"""The `scopes` pass: renames each value of a body whose name hides an outer value that the body reads.

A body may reuse a name from outside. Once a pass makes it read the outer value of that name, the file could
no longer tell the two apart.
"""

from collections import ChainMap
from collections.abc import Iterator

import onnx_ir as ir

from fuser.graph.editing import Editor
from fuser.passes.base import Pass
from matchers.graph.scopes import bodies
from matchers.layers.analysis import operands


class RenameHidingValues(Pass):
    name = "scopes"

    def run(self, model: ir.Model) -> bool:
        hiding = dict.fromkeys(
            value for node in model.graph for body in bodies(node) for value in _hiding(body, ChainMap())
        )
        if not hiding:
            return False
        editor = Editor(model)
        for value in hiding:
            value.name = editor.fresh(f"{value.name}/inner")
        return True


def _hiding(body: ir.Graph, around: ChainMap[str | None, ir.Value]) -> Iterator[ir.Value]:
    own = (*body.inputs, *body.initializers.values(), *(y for node in body for y in node.outputs))
    scopes = around.new_child({value.name: value for value in own})
    for node in body:
        for value in operands(node):
            for scope in scopes.maps:
                if (namesake := scope.get(value.name)) is value:
                    break
                if namesake is not None:
                    yield namesake
        for inner in bodies(node):
            yield from _hiding(inner, scopes)
