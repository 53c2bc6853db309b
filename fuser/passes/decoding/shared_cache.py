"""`--shared-cache`: past and present may be one buffer, into which the new keys and values are written.

The buffer's length is then a capacity. The past's length is that of `attention_mask` less that of the new
tokens, and whatever read it from the cache's shape reads that instead.
"""

from collections.abc import Sequence

import onnx_ir as ir

from fuser.errors import FuserError
from fuser.formats import SHARED_CACHE
from fuser.graph.editing import Editor, Patch, data_type, remove_dead
from fuser.layers.attention import operator as attention
from fuser.layers.attention.kind import AttentionKind
from fuser.layers.attention.signature import In, Settings
from fuser.layers.attention.stock import group_query_attention
from fuser.layers.attention.stock.parts import masks_can_be_added
from fuser.operators.checks import type_name
from fuser.operators.layer import given
from fuser.operators.operator import LayerOperator
from fuser.passes.base import Pass
from fuser.passes.decoding.genai import give_one_type, leave_out_padding
from fuser.passes.decoding.lengths import mask_axis, refuse, token_axis
from fuser.passes.decoding.masks import mask_of
from fuser.passes.findings import Cache
from fuser.registry import analyse, operator_of
from fuser.targets import LayerForm
from fuser.targets.versions import is_newer
from matchers.graph.naming import describe
from matchers.graph.regions import reads_only_shape
from matchers.graph.scopes import all_nodes
from matchers.layers.analysis import Analysis
from matchers.masks.proofs import causal

_PASTS = In.PAST_KEY, In.PAST_VALUE


class ShareCache(Pass):
    name = "cache"

    def run(self, model: ir.Model) -> bool:
        job, nodes = self.job, all_nodes(model)
        ours = [node for node in nodes if attention.OPERATOR.describes(node) and given(node, In.PAST_KEY)]
        stock = [node for node in nodes if group_query_attention.OPERATOR.describes(node)]
        growing = [node for node in ours if given(node, In.PAST_LENGTHS) is None]
        if ours:
            job.findings.cache = self._survey(model, ours, stock, is_shared=job.shared_cache or not growing)
        if not job.profile.tiled and any(not Settings.of(x).causal for x in ours if x not in growing):
            job.findings.notes.append(
                "the cache was shared for --target fuser, and this target copies it on every run; "
                "fuse the original with --shared-cache instead"
            )
        if not job.shared_cache:
            return False
        self._check_coverage(model, ours, stock)
        analysis = analyse(model)
        lengths = [mask_axis(analysis, growing), token_axis(analysis, growing)] if growing else []
        if growing and not job.profile.tiled:
            self._settle_causality(analysis, lengths[0][0], growing)
        if job.genai and not leave_out_padding(analysis, [*ours, *stock]):
            job.findings.notes.append(
                "the model takes no position_ids, so in a batch of genai the padding after a short prompt "
                "may count as distance; give it one prompt at a time"
            )
        if growing:
            self._share(analyse(model), growing, lengths)
        for value in (value for node in ours for value in _cache_of(node)):
            if job.cache_type is not None:
                value.type = ir.TensorType(data_type(job.cache_type))
        if not job.profile.tiled:
            job.findings.notes.append(
                "with a shared cache on this target, positions that are padding may hold other finite "
                "values than in the original, and a batch above 1 takes several tokens at once only "
                "without a past"
            )
        if job.genai:
            give_one_type(model)
        model.metadata_props[SHARED_CACHE] = "1"
        return True

    def _survey(
        self, model: ir.Model, ours: Sequence[ir.Node], stock: Sequence[ir.Node], *, is_shared: bool
    ) -> Cache:
        analysis = analyse(model)
        elements = sum(Settings.of(node).kv_heads * sum(_head_sizes(analysis, node)) for node in ours)
        is_float32 = all(analysis.dtype(_cache_of(node)[0]) == ir.DataType.FLOAT for node in ours)
        return Cache(
            elements, is_float32, is_shared, not is_shared and self._could_share(analysis, ours, stock)
        )

    def _could_share(self, analysis: Analysis, ours: Sequence[ir.Node], stock: Sequence[ir.Node]) -> bool:
        """All that can be told without changing the model."""
        try:
            self._check_coverage(analysis.dag.model, ours, stock)
            mask_axis(analysis, ours)
            token_axis(analysis, ours)
        except FuserError:
            return False
        return self.job.profile.tiled or all(_suits_the_stock_operator(analysis, node) for node in ours)

    def _check_coverage(self, model: ir.Model, ours: Sequence[ir.Node], stock: Sequence[ir.Node]) -> None:
        """Every cache must lie inside an attention, or part of the model would read past its length."""
        for outcome in self.job.findings.layers.values():
            if (
                outcome.report.kind == "attention"
                and outcome.was is None
                and (reason := outcome.report.reason)
            ):
                refuse(f"the attention at {outcome.report.node!r} is not fused, as {reason.message}")
        if not ours and not stock:
            refuse(
                "no attention of the model has a cache that grows by a Concat of its past and its new keys"
            )
        if self.job.cache_type is not None and (stock or not self.job.profile.tiled):
            raise FuserError(
                "--cache-type cannot be applied: only the attention of --target fuser converts its cache"
            )
        for node in ours:
            if node.graph is not model.graph:
                refuse(f"{describe(node)} is inside a branch or a loop; export the decoder without merging")
            pasts, presents = _cache_of(node)[:2], _cache_of(node)[2:]
            for value in (*pasts, *presents):
                if not (value.is_graph_input() if value in pasts else value.is_graph_output()):
                    refuse(f"the cache {value.name!r} is not an input or an output of the model")
                if other := next(
                    (x for x in value.consumers() if x is not node and not reads_only_shape(x)), None
                ):
                    refuse(f"the cache {value.name!r} is also read by {describe(other)}")
        shared = {value for node in (*ours, *stock) for value in node.inputs}
        for value in (x for x in model.graph.inputs if x not in shared):
            for node in value.consumers():
                if (
                    node.op_type == "Concat"
                    and value.dtype
                    and value.dtype.is_floating_point()
                    and len(value.shape or ()) > 2
                ):
                    refuse(f"{value.name!r} is joined by {describe(node)}, outside a fused attention")
                if _gives_a_cache(node):
                    refuse(f"{describe(node)} lengthens {value.name!r}, and cannot do that in place")

    def _settle_causality(self, analysis: Analysis, padding: ir.Value, nodes: Sequence[ir.Node]) -> None:
        """GroupQueryAttention hides later keys whatever the mask says, unless it is told not to."""
        profile, since = self.job.profile, group_query_attention.BIDIRECTIONAL_SINCE
        proved = causal(analysis.ordinary, padding, [mask_of(analysis, node) for node in nodes])
        for node, is_causal in zip(nodes, proved, strict=True):
            if is_causal or Settings.of(node).causal:
                node.attributes["causal"] = ir.AttrInt64("causal", 1)
                continue
            reason = f"the mask of {describe(node)} may let a token see later ones"
            if profile.name != "onnxruntime":
                refuse(f"{reason}, and the attention of {profile.name} hides those; --target fuser does not")
            if is_newer(since, profile.release):
                refuse(f"{reason}, and onnxruntime hides those before {since}; --target fuser does not")
            node.attributes["bidirectional"] = ir.AttrInt64("bidirectional", 1)

    def _share(
        self, analysis: Analysis, nodes: Sequence[ir.Node], lengths: Sequence[tuple[ir.Value, int]]
    ) -> None:
        """`lengths` has the axes of the inputs that are as long as all keys, and as the new ones."""
        editor, profile = Editor(analysis.dag.model), self.job.profile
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
            if not profile.tiled:
                dtype = analysis.dtype(node.outputs[0]) or ir.DataType.FLOAT
                traits = AttentionKind().traits(node, analysis.ordinary)
                if fault := profile.fault(
                    LayerForm(group_query_attention.OPERATOR.name, type_name(dtype), traits)
                ):
                    refuse(f"it takes GroupQueryAttention, which fails on {profile.name}: {fault.why}")
                if not AttentionKind().operators_for(
                    self.job.backend.layers, node, dtype, patch.opset, traits
                ):
                    refuse(f"{profile.name} has no attention that does what {describe(node)} does in place")
        remove_dead(stale)


def _gives_a_cache(node: ir.Node) -> bool:
    operator = operator_of(node)
    is_attention = isinstance(operator, LayerOperator) and operator.kind == "attention"
    return is_attention and any(value.is_graph_output() for value in node.outputs[1:])


def _head_sizes(analysis: Analysis, node: ir.Node) -> list[int]:
    """Of the keys and of the values, where they are known."""
    shapes = (analysis.dims(given(node, index) or node.outputs[0]) or () for index in (In.KEY, In.VALUE))
    heads = Settings.of(node).kv_heads
    return [x[-1] // (heads if len(x) == 3 else 1) for x in shapes if x and isinstance(x[-1], int)]


def _suits_the_stock_operator(analysis: Analysis, node: ir.Node) -> bool:
    """GroupQueryAttention has one head size, a multiple of 8, and only masks that can be added."""
    sizes, dtype = set(_head_sizes(analysis, node)), analysis.dtype(node.outputs[0]) or ir.DataType.FLOAT
    return len(sizes) == 1 and sizes.pop() % 8 == 0 and masks_can_be_added(node, dtype)


def _cache_of(node: ir.Node) -> list[ir.Value]:
    """The two pasts, and the two presents."""
    return [*filter(None, (given(node, index) for index in _PASTS)), *node.outputs[1:]]


def _answer(patch: Patch, reader: ir.Node, axis: int, length: ir.Value) -> None:
    """The Shape of a cache, with the length that is in use in the place of its capacity."""
    cache = reader.inputs[0]
    assert cache is not None
    axes = range(4)[reader.attributes.get_int("start", 0) : reader.attributes.get_int("end")]
    if axis in axes:
        sizes = [length if each == axis else patch.size(cache, each) for each in axes]
        patch.replace(reader.outputs[0], patch.op("Concat", *sizes, axis=0))
