"""Edits that stay outside the model until they are accepted."""

import onnx_ir as ir

from fuser.graph.editing import Editor, Patch


class DraftPatch(Patch):
    """New nodes that read the model's values, but lie in no graph. It must be accepted or discarded."""

    def add(self, node: ir.Node) -> None:
        self.nodes.append(node)

    def accept(self) -> Patch:
        """Puts the nodes into the graph. The patch that it gives goes on writing there."""
        patch = Patch(self.editor, self.anchor)
        for node in self.nodes:
            patch.add(node)
        return patch

    def discard(self) -> None:
        """No value has these nodes among its readers afterwards."""
        for node in self.nodes:
            for index in range(len(node.inputs)):
                node.replace_input_with(index, None)


class DraftEditor(Editor):
    """Gives names that are free in the model, and adds neither nodes nor constants to it by itself."""

    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        self._store = ir.Graph([], [], nodes=[])

    def at(self, node: ir.Node) -> DraftPatch:
        return DraftPatch(self, node)

    def accept_constants(self) -> None:
        """Moves those that are read into the model. Call it once every patch is accepted or discarded."""
        stored = list(self._store.initializers.values())
        self._store.initializers.clear()
        self._store = self.model.graph
        for value in stored:
            if value.uses():
                self._store.register_initializer(value)
