"""Edits that leave a decoder as one graph, which serves the prompt and every step."""

from collections.abc import Collection, Iterator
from math import inf

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import IdentityEliminationPass, RemoveUnusedNodesPass

from fuser.graph.editing import Editor
from fuser.graph.inlining import take_branch
from fuser.registry import interface_of
from matchers.graph.ops import op_of
from matchers.interface.flow import CARRIERS, Flow, multiplies
from matchers.interface.inputs import InputKind


def keep_branch(model: ir.Model, *, with_past: bool) -> None:
    """Of a merged decoder. Any other stays as it is."""
    names = ("then_branch", "else_branch")[:: 1 if with_past else -1]
    for switch in interface_of(model).of_kind(InputKind.BRANCH):
        for node in [node for node in switch.value.consumers() if op_of(node) == "If"]:
            take_branch(Editor(model), node, *(node.attributes[name].as_graph() for name in names))
        IdentityEliminationPass()(model)


def drop_ends(model: ir.Model, outputs: Collection[ir.Value | None], inputs: Collection[ir.Value]) -> None:
    """Drops the outputs, and then those of the inputs that nothing reads."""
    graph = model.graph
    for value in [value for value in graph.outputs if value in outputs]:
        graph.outputs.remove(value)
    RemoveUnusedNodesPass()(model)
    for value in [value for value in graph.inputs if value in inputs and not value.uses()]:
        graph.inputs.remove(value)


def stop_copying(model: ir.Model) -> None:
    """Drops the outputs that only repeat cross-attention's caches. In a branch they become empty."""
    found, editor, outputs = interface_of(model), Editor(model), []
    for cross in (each.value for each in found.inputs if each.is_cross):
        for copy in (x for x in found.flow.copies(cross, {"Identity"}) if x.is_graph_output()):
            if copy.graph is model.graph:
                outputs.append(copy)
            elif (node := copy.producer()) is not None and cross.dtype is not None:
                heads, size = (found.flow.size(cross, axis) or 1 for axis in (1, 3))
                empty = np.zeros((0, heads, 1, size), cross.dtype.numpy())
                node.replace_input_with(0, editor.constant("no_cache", empty))
                copy.shape = None
    drop_ends(model, outputs, ())


def declare_as(step: ir.Model, first: ir.Model) -> None:
    """A decoder that was traced for a step may declare one token, in any of its values."""
    for value in (value for node in step.graph.all_nodes() for value in node.outputs):
        value.shape = value.shape if value.is_graph_output() else None
    declared = {value.name: value.shape for value in (*first.graph.inputs, *first.graph.outputs)}
    found = interface_of(step)
    for end in filter(None, (found.logits, *(x.value for x in found.inputs if x.per_step and not x.state))):
        end.shape = declared.get(end.name, end.shape)


def hide_later_tokens(model: ir.Model) -> None:
    """A decoder that was traced for one token may have no causal mask, as that would hide nothing."""
    found = interface_of(model)
    caches, tokens = [x for x in found.states if x.is_cache], found.of_kind(InputKind.TOKENS)
    if not caches or not tokens or caches[0].axis is None:
        return
    editor = Editor(model)
    patch = editor.at(model.graph[0])
    past, new = patch.size(caches[0].past, caches[0].axis), patch.size(tokens[0].value, 1)
    places = patch.unsqueeze(patch.op("Add", patch.count(new), past), [1])
    hidden = patch.op("Greater", patch.count(patch.op("Add", past, new)), places)
    readers = (node for cache in caches for node, _ in found.flow.readers(cache.past, CARRIERS | {"Concat"}))
    for softmax in dict.fromkeys(x for node in readers for x in _softmaxes_after(node, found.flow)):
        patch, scores = editor.at(softmax), softmax.inputs[0]
        lowest = patch.scalar(-inf, found.flow.shapes.fact(scores).dtype or ir.DataType.FLOAT)
        softmax.replace_input_with(0, patch.op("Where", hidden, lowest, scores))


def _softmaxes_after(node: ir.Node, flow: Flow) -> Iterator[ir.Node]:
    """With no other product on the way."""
    found = [node]
    for each in found:
        for reader, _ in flow.uses(each.outputs[0]):
            if op_of(reader) == "Softmax":
                yield reader
            elif not multiplies(reader) and reader not in found:
                found.append(reader)
