"""The `attention` pass."""

import onnx_ir as ir

from fuser.graph.arranging import Unavailable
from fuser.layers.attention import operator as attention
from fuser.layers.attention.core import core_of
from fuser.layers.attention.draft import draft_attention
from fuser.layers.attention.inputs import Broadcasts, has_finite_scores
from fuser.layers.attention.signature import Settings
from fuser.layers.rotary import operator as rotary
from fuser.operators.checks import type_name
from fuser.passes.layers.base import Draft, LayerPass
from fuser.targets import STANDARD_ATTENTION, LayerForm
from matchers.graph.refusals import Refusal
from matchers.layers import named_axes as axes
from matchers.layers.analysis import Analysis
from matchers.layers.attention.core import Select
from matchers.layers.attention.match import Attention, attentions_around
from matchers.layers.attention.softmax import follows_a_product, softmax_ending_at
from matchers.layers.attention.spelled import spelled_core


class FuseAttentions(LayerPass):
    name = "attention"
    hints = frozenset({"Softmax", "Exp", attention.OPERATOR.name})

    def is_anchor(self, analysis: Analysis, node: ir.Node) -> bool:
        softmax = softmax_ending_at(analysis, node)
        return attention.OPERATOR.describes(node) or (
            softmax is not None and follows_a_product(analysis, softmax)
        )

    def draft(self, analysis: Analysis, anchor: ir.Node) -> Draft | None:
        softmax = softmax_ending_at(analysis, anchor)
        core = core_of(analysis, anchor) if softmax is None else spelled_core(analysis, softmax)
        if core is None:
            return None
        # The test of causality for a shared cache on a stock target needs masks as long as the keys.
        crops = self.job.profile.tiled or not self.job.shared_cache
        for found in attentions_around(analysis, core, self._is_rotary):
            if not analysis.claimed.isdisjoint(found.region.outputs) or not self._suits_the_target(found):
                continue
            if softmax is None and not (found.repeats or found.cache or found.rotation):
                return None
            try:
                patch = self.patch(analysis, found.region)
                broadcasts = Broadcasts(
                    analysis, patch, found, self._checker.open_sizes, native=self.job.profile.tiled
                )
                strict = self._hides_anything(analysis, anchor, found)
                draft = draft_attention(analysis, patch, found, broadcasts, crops=crops, strict=strict)
            except Unavailable:
                continue
            # Standard operators would spell a rotary out, which is better left as a node of its own.
            if not found.rotation or self.job.shared_cache or self.has_operator(analysis, draft):
                self._repeats = found.repeats
                return draft
        raise Refusal(
            "unknown-shape", anchor, "the sizes that its reshapes need cannot be read from its inputs"
        )

    def require_gain(self, analysis: Analysis, anchor: ir.Node, draft: Draft) -> None:
        dtype = analysis.dtype(draft.region.outputs[0])
        spelled = not attention.OPERATOR.describes(anchor)
        # In a row that sees no key, the rounding of the sum of a mask and a bias decides the result.
        if draft.widened and spelled and not self.job.profile.tiled and not self.job.shared_cache:
            raise self.no_faster_form(anchor)
        leaner = (
            self._repeats
            and dtype
            and self.job.profile.allows(
                LayerForm(STANDARD_ATTENTION, type_name(dtype), draft.traits(analysis))
            )
        )
        if not leaner and not self.job.shared_cache and spelled:
            super().require_gain(analysis, anchor, draft)

    def _hides_anything(self, analysis: Analysis, anchor: ir.Node, found: Attention) -> bool:
        """Whether the node must hide even a score that is Inf or NaN. Stock operators only add a mask."""
        if attention.OPERATOR.describes(anchor):
            return bool(Settings.of(anchor).strict_keep)
        if self.job.profile.tiled or not any(isinstance(x, Select) for x in found.core.maskings):
            return True
        return not self.job.shared_cache and not has_finite_scores(analysis, found)

    def _is_rotary(self, node: ir.Node) -> bool:
        return rotary.OPERATOR.describes(node) and "rotary" not in self.job.skip

    def _suits_the_target(self, found: Attention) -> bool:
        """onnxruntime's attentions keep a cache in one layout and one head size. Any other stays outside."""
        if found.cache is None or self.job.profile.tiled:
            return True
        return not found.cache.tokens_first and axes.length(found.roles.features) == axes.length(
            found.roles.value_features
        )
