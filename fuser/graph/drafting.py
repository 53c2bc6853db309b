"""Edits that stay outside the model until they are accepted."""

import onnx_ir as ir

from fuser.graph.editing import Editor, Patch


class DraftPatch(Patch):
    """New nodes that read the model's values, but lie in no graph."""

    def add(self, node: ir.Node) -> None:
        self.nodes.append(node)

    def accept(self) -> Patch:
        """Puts the nodes into the graph. The patch that it gives goes on writing there."""
        patch = Patch(self.editor, self.anchor)
        for node in self.nodes:
            patch.add(node)
        return patch


class DraftEditor(Editor):
    """Gives names that are free in the model, and adds neither nodes nor constants to it by itself."""

    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        self._store = ir.Graph([], [], nodes=[])
        self._patches: list[DraftPatch] = []

    def at(self, node: ir.Node) -> DraftPatch:
        self._patches.append(DraftPatch(self, node))
        return self._patches[-1]

    def discard(self, *, but: DraftPatch | None = None) -> None:
        """Gives up the patches since the last call that were not accepted, so that they read no value."""
        for node in (node for patch in self._patches if patch is not but for node in patch.nodes):
            for index in range(len(node.inputs)) if node.graph is None else ():
                node.replace_input_with(index, None)
        self._patches.clear()

    def finish(self) -> None:
        """Discards what is left, and moves the constants that the accepted patches read into the model."""
        self.discard()
        stored = list(self._store.initializers.values())
        self._store.initializers.clear()
        self._store = self.model.graph
        for value in stored:
            if value.uses():
                self._store.register_initializer(value)
