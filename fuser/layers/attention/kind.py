"""Attention as a kind of layer."""

from dataclasses import replace

import onnx_ir as ir

from fuser.contracts.passes import Job
from fuser.errors import FuserError
from fuser.graph.arranging import Unavailable
from fuser.layers.attention import operator as attention
from fuser.layers.attention.draft import draft_attention
from fuser.layers.attention.inputs import has_finite_scores
from fuser.layers.attention.samples import CASES
from fuser.layers.attention.signature import AttentionLayer, In, Settings
from fuser.layers.attention.stock import (
    fallback,
    group_query_attention,
    multi_head_attention,
    standard_attention,
)
from fuser.layers.kind import FEW_QUERIES, Draft, Drafting, LayerKind, is_odd_size, present
from fuser.layers.rotary.kind import RotaryKind, rotary_traits
from fuser.operators.checks import type_name
from fuser.operators.layer import FLOAT, Layer, Results, Unreadable
from fuser.operators.operator import LayerOperator
from fuser.targets import STANDARD_ATTENTION, LayerForm, Profile
from matchers.graph.constants import constant_tensor
from matchers.graph.ops import REPEATS, op_of, operand, operands
from matchers.graph.refusals import Refusal
from matchers.layers.analysis import Analysis, behind
from matchers.layers.attention.core import Bias, Core, Masking, Select, side_input
from matchers.layers.attention.match import Attention, attentions_around
from matchers.layers.attention.softmax import follows_a_product, softmax_ending_at
from matchers.layers.attention.spelled import spelled_core
from matchers.layers.named_axes import Axis, NamedTensor, flat, length, new_axis
from matchers.shapes import sizes
from matchers.shapes.inference import Shapes
from matchers.shapes.sizes import Dim


class AttentionKind(LayerKind):
    name = noun = "attention"
    stage = "stateful"
    operator = attention.OPERATOR
    stock = (
        multi_head_attention.OPERATOR,
        group_query_attention.OPERATOR,
        multi_head_attention.PROJECTING,
        standard_attention.OPERATOR,
    )
    unread = frozenset(
        {"DecoderAttention", "DecoderMaskedMultiHeadAttention", "DecoderMaskedSelfAttention", "QAttention"}
        | {"LongformerAttention", "PackedAttention", "PackedMultiHeadAttention", "PagedAttention"}
        | {"QOrderedAttention", "SparseAttention"}
    )
    signs = frozenset({"Softmax", "Exp"})
    needs = signs | {operator.name}
    probe = CASES

    def is_anchor(self, analysis: Analysis, node: ir.Node) -> bool:
        softmax = softmax_ending_at(analysis, node)
        return self.operator.describes(node) or (softmax is not None and follows_a_product(analysis, softmax))

    def draft(self, drafting: Drafting, anchor: ir.Node) -> Draft | None:
        analysis, job = drafting.analysis, drafting.job
        softmax = softmax_ending_at(analysis, anchor)
        core = _core_of(analysis, anchor) if softmax is None else spelled_core(analysis, softmax)
        if core is None:
            return None

        def is_rotary(node: ir.Node) -> bool:
            return RotaryKind.operator.describes(node) and RotaryKind.name not in job.skip

        for found in attentions_around(analysis, core, is_rotary, drafting.claimed):
            if any(x in drafting.claimed for x in found.region.outputs) or not _cache_fits(job, found):
                continue
            if softmax is None and not (found.repeats or found.cache or found.rotation):
                return None
            try:
                draft = draft_attention(drafting, found, strict=_hides_anything(drafting, anchor, found))
            except Unavailable:
                continue
            tokens = length(found.axes.tokens)
            has_operator = bool(self.offered(drafting, found.region, draft.node, tokens))
            # Standard operators would spell a rotary out, which is better left as a node of its own.
            if found.rotation and not job.shared_cache and not has_operator:
                continue
            traits = self.traits(draft.node, analysis.ordinary, tokens)
            standard = LayerForm(STANDARD_ATTENTION, type_name(found.dtype or FLOAT), traits)
            is_leaner = found.repeats and job.profile.allows(standard)
            is_faster = draft.is_faster and (has_operator or is_leaner)
            # A node of ours only gains by growing, and only a fused node can share its cache.
            return replace(draft, is_faster=is_faster or softmax is None or job.shared_cache)
        message = "the sizes that its reshapes need cannot be read from its inputs"
        raise Refusal("unknown-shape", anchor, message)

    def traits(self, node: ir.Node, shapes: Shapes, tokens: Dim = None) -> frozenset[str]:
        dims = [shapes.fact(operand(node, index)).dims or () for index in In]
        tokens = dims[In.QUERY][-2] if dims[In.QUERY] else tokens
        settings = Settings.of(node)
        widths = [
            own[-1] // (settings.kv_heads if len(own) == 3 else 1)
            for own in (dims[In.KEY], dims[In.VALUE])
            if own and isinstance(own[-1], int)
        ]
        of_rotary = rotary_traits(settings.pairing, widths[0] if widths else None)
        found = present(
            many_queries=not isinstance(tokens, int) or tokens * settings.group > FEW_QUERIES,
            grouped=settings.group > 1,
            cache=operand(node, In.PAST_KEY),
            shared_cache=operand(node, In.PAST_LENGTHS),
            bias=operand(node, In.BIAS),
            head_bias=any(len(own) == 4 and own[1] != 1 for own in (dims[In.BIAS], dims[In.KEEP])),
            keep=operand(node, In.KEEP),
            guard=settings.guard,
            softcap=settings.softcap,
            sinks=operand(node, In.SINKS),
            causal=settings.causal,
            window=settings.window,
            by_heads=len(dims[In.KEY]) == len(dims[In.VALUE]) == 4,
            two_sizes=len(set(widths)) > 1,
            rotary=settings.rotary_width,
            odd_size=any(map(is_odd_size, widths)),
        )
        return found | of_rotary if settings.rotary_width else found

    def suits(self, profile: Profile, operator: LayerOperator, node: ir.Node, dtype: ir.DataType) -> bool:
        falls_back = operator.emit is not None and fallback.is_needed(node, profile)
        return operator.takes(node, dtype) and (not falls_back or fallback.is_possible(node, profile))

    def write(self, job: Job, layer: Layer, operator: LayerOperator) -> Results:
        assert operator.emit is not None
        if layer.optional(In.BEAMS) or layer.fact(In.KEY).dtype not in (None, layer.fact(In.QUERY).dtype):
            raise Unreadable("it has beams, or keys of another type than its queries")
        if layer.fact(In.PAST_KEY).dtype == ir.DataType.INT8:
            raise Unreadable("its cache is int8")
        if layer.optional(In.TOKENS):
            raise Unreadable("its tokens are packed")
        try:
            if fallback.is_needed(layer.node, job.profile):
                return fallback.with_fallback(AttentionLayer.of(layer), operator.emit, job.profile)
            if operator is group_query_attention.OPERATOR:
                return group_query_attention.emit(layer, job.profile)
            return operator.emit(layer)
        except Unreadable as error:
            if job.shared_cache and layer.optional(In.PAST_LENGTHS):
                raise FuserError(f"--shared-cache cannot be applied: {error}") from None
            raise

    def unwrap(self, job: Job, model: ir.Model) -> bool:
        return attention.is_kept(job) and fallback.take_fallbacks(model)

    def reason_to_keep(self, job: Job, layer: Layer, operator: LayerOperator) -> Refusal | None:
        reason, is_kept = super().reason_to_keep(job, layer, operator), attention.is_kept(job)
        projects = multi_head_attention.PROJECTING.describes(layer.node)
        loses = projects and (layer.optional(4) or (layer.setting("unidirectional", 0) and not is_kept))
        if loses and not job.quantizes and constant_tensor(layer.input(1)) is not None:
            cost = "copy its cache" if layer.optional(4) else "need a mask"
            return Refusal("float-weights", None, f"its parts would {cost}, which only low-bit weights repay")
        if reason is None or is_kept:
            return reason
        is_standard = standard_attention.OPERATOR.describes(layer.node)
        if job.shared_cache and is_standard and layer.optional(4):
            return None  # Only an opened node can share its cache.
        spells_out = job.profile.operator(STANDARD_ATTENTION, type_name(layer.dtype)) is not None
        keys = layer.optional(1) or layer.input(0)
        before = behind(keys, {"Reshape"}, 1)
        repeats_keys = before is not keys and op_of(before.producer()) in REPEATS
        return None if spells_out and (projects or (is_standard and repeats_keys)) else reason


def _hides_anything(drafting: Drafting, anchor: ir.Node, found: Attention) -> bool:
    """Whether the node must hide even a score that is Inf or NaN. Stock operators only add a mask."""
    if attention.OPERATOR.describes(anchor):
        return bool(Settings.of(anchor).strict_keep)
    if attention.is_kept(drafting.job) or not any(isinstance(x, Select) for x in found.core.maskings):
        return True
    return not drafting.job.shared_cache and not has_finite_scores(drafting.analysis, found)


def _cache_fits(job: Job, found: Attention) -> bool:
    """onnxruntime's attentions keep a cache in one layout and one head size. Any other stays outside."""
    if found.cache is None or attention.is_kept(job):
        return True
    if found.cache.places is not None:
        return job.shared_cache  # None of them takes a static one, so its attention is written in full.
    return not found.cache.tokens_first and length(found.axes.features) == length(found.axes.value_features)


def _core_of(analysis: Analysis, node: ir.Node) -> Core | None:
    """A node of ours as the core of a match, so that it can take over more of what lies around it.

    None for one that has its cache or its rotary inside already, or whose mask counts positions.
    """
    settings = Settings.of(node)
    if len(node.inputs) > In.KEEP + 1 or settings.crop or settings.keep_first or settings.causal:
        return None
    values = operands(node)[:3]
    if analysis.dtype(values[0]) != analysis.dtype(values[1]):
        return None
    query, key, value = (analysis.known_dims(each, node) for each in values)
    widths = [
        dims[-1] if len(dims) == 4 else sizes.ratio(dims[-1], settings.kv_heads) for dims in (key, value)
    ]
    if widths[0] is None or widths[1] is None or not query[0] == key[0] == value[0]:
        return None
    batch, kv_heads, group, tokens, keys, features, value_features = map(
        new_axis, (query[0], settings.kv_heads, settings.group, query[-2], key[-2], widths[0], widths[1])
    )
    heads = flat(kv_heads, group)

    def named(value: ir.Value, own: Axis, positions: Axis, last: Axis) -> NamedTensor:
        by_heads = len(analysis.known_dims(value, node)) == 4
        return NamedTensor(
            value, (batch, own, positions, last) if by_heads else (batch, positions, (*own, *last))
        )

    maskings: list[Masking] = []
    scores = batch, heads, tokens, keys
    if (bias := operand(node, In.BIAS)) is not None:
        maskings.append(Bias(side_input(analysis, bias, scores, node, keys)))
    if (keep := operand(node, In.KEEP)) is not None:
        maskings.append(Select(side_input(analysis, keep, scores, node, keys), True, settings.fill))
    return Core(
        [node],
        named(values[0], heads, tokens, features),
        named(values[1], kv_heads, keys, features),
        named(values[2], kv_heads, keys, value_features),
        named(node.outputs[0], heads, tokens, value_features),
        keys,
        features,
        settings.scale,
        settings.softcap,
        maskings,
        guard=bool(settings.guard),
    )
