"""`--shared-cache`: past and present may be one buffer, into which the new keys and values are written.

The buffer's length is then a capacity. The past's length is that of the mask less that of the new
tokens, and whatever read it from the cache's shape reads that instead.
"""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from fuser.contracts.backend import CannotShare
from fuser.contracts.outcomes import Cache, PassResult
from fuser.contracts.passes import Pass
from fuser.errors import FuserError
from fuser.formats import SHARED_CACHE
from fuser.graph.editing import Editor, Patch, data_type, remove_dead
from fuser.layers.attention import operator as attention
from fuser.layers.attention.signature import In, Settings
from fuser.layers.attention.stock import group_query_attention
from fuser.operators.operator import LayerOperator
from fuser.passes.decoding.attentions import Axis, length_axes
from fuser.passes.decoding.padding import give_one_type, leave_out_padding
from fuser.registry import analyse, interface_of, kind_of, operator_of
from matchers.graph.ops import describe, operand
from matchers.graph.regions import reads_only_shape
from matchers.graph.scopes import all_nodes
from matchers.interface.flow import is_float
from matchers.layers.analysis import Analysis

_PASTS = In.PAST_KEY, In.PAST_VALUE


class ShareCache(Pass):
    def run(self, model: ir.Model) -> PassResult:
        job, nodes, backend = self.job, all_nodes(model), self.job.backend.caches
        ours = [node for node in nodes if attention.OPERATOR.describes(node) and operand(node, In.PAST_KEY)]
        stock = [node for node in nodes if group_query_attention.OPERATOR.describes(node)]
        growing = [node for node in ours if operand(node, In.PAST_LENGTHS) is None]
        notes = [*backend.notes_on_shared([node for node in ours if node not in growing])]
        if not job.shared_cache and not ours:
            return PassResult()
        analysis = analyse(model)
        is_float32 = all(analysis.dtype(_cache_of(node)[0]) == ir.DataType.FLOAT for node in ours)
        if not job.shared_cache:
            can_share = bool(growing) and self._could_share(analysis, ours, stock)
            return PassResult(notes=notes, cache=Cache(is_float32, can_share))
        for reason in self._obstacles(model, ours, stock):
            raise CannotShare.because(reason)
        if job.cache_type is not None and (stock or not backend.converts_caches):
            raise FuserError(
                "--cache-type cannot be applied: only the attention of --target fuser converts its cache"
            )
        interface = interface_of(model)
        if growing:
            lengths = length_axes(analysis, interface, growing)
            backend.prepare_sharing(analysis, lengths[0][0], growing)
        if job.genai and not leave_out_padding(analysis, interface, [*ours, *stock]):
            notes.append(
                "the model takes no position_ids, so in a batch of genai the padding after a short prompt "
                "may count as distance; give it one prompt at a time"
            )
        if growing:
            self._share(analyse(model), growing, lengths)
        for value in (value for node in ours for value in _cache_of(node)):
            if job.cache_type is not None:
                value.type = ir.TensorType(data_type(job.cache_type))
        if job.genai:
            give_one_type(model, interface)
        model.metadata_props[SHARED_CACHE] = "1"
        return PassResult(
            True, [*notes, *backend.sharing_notes], cache=Cache(is_float32, False) if ours else None
        )

    def _could_share(self, analysis: Analysis, ours: Sequence[ir.Node], stock: Sequence[ir.Node]) -> bool:
        """All that can be told without changing the model."""
        if any(self._obstacles(analysis.dag.model, ours, stock)):
            return False
        try:
            length_axes(analysis, interface_of(analysis.dag.model), ours)
        except CannotShare:
            return False
        return all(self.job.backend.caches.could_share(analysis, node) for node in ours)

    def _obstacles(self, model: ir.Model, ours: Sequence[ir.Node], stock: Sequence[ir.Node]) -> Iterator[str]:
        """Every cache must lie inside an attention, or part of the model would read past its length."""
        for report in (each.report for each in self.earlier.layers.values() if each.was is None):
            if report.kind == "attention" and report.reason:
                yield f"the attention at {report.node!r} is not fused, as {report.reason.message}"
        if not ours and not stock:
            yield "no attention of the model has a cache that grows by a Concat of its past and its new keys"
        for node in ours:
            if node.graph is not model.graph:
                yield f"{describe(node)} is inside a branch or a loop; export the decoder without merging"
            for index, value in enumerate(_cache_of(node)):
                if not (value.is_graph_input() if index < len(_PASTS) else value.is_graph_output()):
                    yield f"the cache {value.name!r} is not an input or an output of the model"
                for other in (x for x in value.consumers() if x is not node and not reads_only_shape(x)):
                    yield f"the cache {value.name!r} is also read by {describe(other)}"
        shared = {value for node in (*ours, *stock) for value in node.inputs}
        for value in (x for x in model.graph.inputs if x not in shared):
            for node in value.consumers():
                if node.op_type == "Concat" and is_float(value) and len(value.shape or ()) > 2:
                    yield f"{value.name!r} is joined by {describe(node)}, outside a fused attention"
                if _gives_a_cache(node):
                    yield f"{describe(node)} lengthens {value.name!r}, and cannot do that in place"

    def _share(self, analysis: Analysis, nodes: Sequence[ir.Node], lengths: Sequence[Axis]) -> None:
        editor = Editor(analysis.dag.model)
        patch = editor.at(analysis.dag.model.graph[0])
        total, new = (patch.size(*axis) for axis in lengths)
        past = patch.op("Sub", total, new)
        stale = []
        for node in nodes:
            settings = Settings.of(node)
            for value, length in zip(_cache_of(node), (past, past, total, total), strict=True):
                for reader in [x for x in value.consumers() if reads_only_shape(x)]:
                    _answer(editor.at(reader), reader, 2 - settings.tokens_first, length)
                    stale.append(reader)
            node.resize_inputs(len(In))
            node.replace_input_with(In.PAST_LENGTHS, past)
            node.replace_input_with(In.TOTAL_LENGTH, total)
            self.job.backend.caches.check_shared(analysis, node)
        remove_dead(stale)


def _gives_a_cache(node: ir.Node) -> bool:
    operator = operator_of(node)
    is_attention = isinstance(operator, LayerOperator) and kind_of(operator).name == "attention"
    return is_attention and any(value.is_graph_output() for value in node.outputs[1:])


def _cache_of(node: ir.Node) -> list[ir.Value]:
    """The two pasts, and the two presents."""
    return [*filter(None, (operand(node, index) for index in _PASTS)), *node.outputs[1:]]


def _answer(patch: Patch, reader: ir.Node, axis: int, length: ir.Value) -> None:
    """The Shape of a cache, with the length that is in use in the place of its capacity."""
    cache = reader.inputs[0]
    assert cache is not None
    axes = range(4)[reader.attributes.get_int("start", 0) : reader.attributes.get_int("end")]
    if axis in axes:
        sizes = [length if each == axis else patch.size(cache, each) for each in axes]
        patch.replace(reader.outputs[0], patch.op("Concat", *sizes, axis=0))
