"""Caches that a standard operator writes, and that the match of an attention did not reach."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from fuser.contracts.outcomes import PassResult
from fuser.contracts.passes import Pass
from fuser.graph.editing import Editor, Patch, remove_dead
from fuser.layers.attention import operator as attention
from fuser.layers.attention.signature import In, Settings
from fuser.registry import analyse, interface_of
from matchers.graph.ops import op_of, operand, operands
from matchers.graph.regions import reads_only_shape
from matchers.graph.scopes import all_nodes
from matchers.layers.analysis import FLOATS, Analysis


class TakeCaches(Pass):
    """An attention takes over its two TensorScatter nodes.

    For `--shared-cache`, two Concats become an attention without queries, which only writes. A cache needs
    that where other nodes lie between it and its attention.
    """

    group = "attention"

    def run(self, model: ir.Model) -> PassResult:
        if not attention.is_kept(self.job):
            return PassResult()
        readers = [
            node for node in all_nodes(model) if attention.OPERATOR.describes(node) and _scatters(node)
        ]
        wants_joins = self.job.shared_cache and not self.job.genai
        joins = [x for value in model.graph.inputs for x in value.consumers() if op_of(x) == "Concat"]
        if not readers and not (wants_joins and joins):
            return PassResult()
        analysis, editor, pairs = analyse(model), Editor(model), list[Sequence[ir.Node]]()
        if wants_joins:
            joins = [x.writer for x in interface_of(model).states if x.writer and x.writer in joins]
            pairs = [x for x in zip(joins[::2], joins[1::2], strict=False) if _grow_alike(analysis, x)]
        for pair in pairs:
            _write_alone(analysis, editor, pair)
        firsts = [node for node in readers if _can_take(analysis, node)]
        replaced_by = {node: _take(analysis, editor.at(node), node) for node in firsts}
        notes = ["a cache that no attention reads as it is gets written in place, and copied to be read"]
        return PassResult(bool(pairs or firsts), notes * bool(pairs), replaced_by=replaced_by)


def _scatters(node: ir.Node) -> list[ir.Node]:
    """Those that give the attention its keys and its values, if both do."""
    found = [value.producer() for value in operands(node)[In.KEY : In.VALUE + 1]]
    scatters = [x for x in found if x is not None and op_of(x) == "TensorScatter" and x.graph is node.graph]
    return scatters if len(set(scatters)) == 2 else []


def _can_take(analysis: Analysis, node: ir.Node) -> bool:
    scatters, settings, position = _scatters(node), Settings.of(node), analysis.dag.position
    if len(node.inputs) > In.KEEP + 1 or settings.causal or settings.broadcast:
        return False
    forms = {(operand(x, 2), len(analysis.dims(x.outputs[0]) or ())) for x in scatters}
    (starts, rank), *others = forms
    readers = (x for scatter in scatters for x in scatter.outputs[0].consumers() if not reads_only_shape(x))
    return (
        starts is not None
        and rank in (3, 4)
        and not others
        and all(x.attributes.get_int("axis", -2) % rank == rank - 2 for x in scatters)
        and all(x.attributes.get_string("mode", "linear") == "linear" for x in scatters)
        and all(x.graph is node.graph and position(x) >= position(node) for x in readers)
    )


def _take(analysis: Analysis, patch: Patch, node: ir.Node) -> ir.Node:
    scatters = _scatters(node)
    (past_key, key, starts), (past_value, value, _) = map(operands, scatters)
    rank = len(analysis.dims(key) or ())
    places = patch.op("Add", patch.unsqueeze(starts, [1]), patch.count(patch.size(key, rank - 2)))
    inputs: dict[In, ir.Value | None] = {index: operand(node, index) for index in In}
    inputs |= {
        In.KEY: key,
        In.VALUE: value,
        In.PAST_KEY: past_key,
        In.PAST_VALUE: past_value,
        In.PLACES: places,
    }
    new = attention.emit(patch, inputs, replace(Settings.of(node), tokens_first=int(rank == 3)))
    for scatter in scatters:
        for reader in filter(reads_only_shape, scatter.outputs[0].consumers()):
            reader.replace_input_with(0, scatter.inputs[0])
    patch.inherit(new)
    for old, result in zip((node, *scatters), new.outputs, strict=True):
        patch.replace(old.outputs[0], result)
    remove_dead([*scatters, node])
    return new


def _grow_alike(analysis: Analysis, pair: Sequence[ir.Node]) -> bool:
    """Whether both lengthen [batch, heads, tokens, size] alike, and neither is read before both can run."""
    if any(len(x.inputs) != 2 or x.attributes.get_int("axis") not in (2, -2) for x in pair):
        return False
    news = [operands(node)[1] for node in pair]
    key, value = (analysis.dims(x) or () for x in news)
    readers = [x for node in pair for x in node.outputs[0].consumers()]
    return (
        len(key) == len(value) == 4
        and key[:3] == value[:3]
        and isinstance(key[1], int)
        and analysis.dtype(news[0]) == analysis.dtype(news[1]) in FLOATS
        and all(x.graph is analysis.dag.model.graph for x in (*pair, *readers))
        and all(analysis.dag.position(x) > max(map(analysis.position, news)) for x in readers)
    )


def _write_alone(analysis: Analysis, editor: Editor, pair: Sequence[ir.Node]) -> None:
    (past_key, key), (past_value, value) = map(operands, pair)
    later = (x for node in pair for x in (node, *node.outputs[0].consumers()))
    ready = max(map(analysis.position, (key, value)))
    patch = editor.at(analysis.dag.ordered(x for x in later if analysis.dag.position(x) > ready)[0])
    heads = int((analysis.dims(key) or ())[1])
    inputs = {In.QUERY: patch.slice(key, 2, 0, 0), In.KEY: key, In.VALUE: value}
    inputs |= {In.PAST_KEY: past_key, In.PAST_VALUE: past_value}
    node = attention.emit(patch, inputs, Settings(heads, heads, 1.0))
    for old, present in zip(pair, node.outputs[1:], strict=True):
        patch.replace(old.outputs[0], present)
    remove_dead(pair)
