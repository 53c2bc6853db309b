"""Of the stock operators only GroupQueryAttention writes a cache in place, so its limits are ours."""

from collections.abc import Sequence

import onnx_ir as ir

from fuser.backends.stock.layers import StockLayers
from fuser.contracts.backend import CacheBackend, CannotShare
from fuser.graph.editing import set_inputs
from fuser.layers.attention.kind import AttentionKind
from fuser.layers.attention.signature import In, Settings
from fuser.layers.attention.stock import group_query_attention
from fuser.layers.attention.stock.parts import masks_can_be_added
from fuser.operators.checks import type_name
from fuser.passes.decoding.attentions import mask_of
from fuser.results.report import Caution
from fuser.targets import LayerForm
from fuser.targets.versions import is_newer
from matchers.graph.ops import describe, name_of, operand, operands
from matchers.interface.description import Interface
from matchers.interface.states import StateKind
from matchers.layers.analysis import Analysis
from matchers.masks.proofs import causal


class StockCaches(CacheBackend):
    converts_caches = lends_caches = False
    sharing_notes = (
        Caution(
            "with --shared-cache on this target, several tokens after a past are an error in a batch "
            "above 1, and padded positions may hold other values; --target fuser has neither limit"
        ),
    )

    def why_not(self, interface: Interface) -> str | None:
        growing = [state.past for state in interface.states if state.kind is StateKind.GROWING]
        name, flow = group_query_attention.OPERATOR.name, interface.flow
        traits = frozenset({"cache", "shared_cache", "causal", "many_queries"})
        forms = (LayerForm(name, type_name(past.dtype or ir.DataType.FLOAT), traits) for past in growing)
        if not all(map(self.profile.allows, forms)):
            return f"{self.profile.name} has no attention that is known to write a prompt's cache in place"
        sizes = [flow.size(past, -1) or 0 for past in growing]  # A layer's key is followed by its value.
        fits = sizes[::2] == sizes[1::2] and not any(size % 8 for size in sizes)
        return None if fits else group_query_attention.HEAD_SIZES

    def could_share(self, analysis: Analysis, node: ir.Node) -> bool:
        """It has one head size, a multiple of 8, and only masks that can be added."""
        heads, dtype = Settings.of(node).kv_heads, analysis.dtype(node.outputs[0]) or ir.DataType.FLOAT
        shapes = (analysis.dims(operand(node, index) or node.outputs[0]) for index in (In.KEY, In.VALUE))
        sizes = {x[-1] // (heads if len(x) == 3 else 1) for x in shapes if x and isinstance(x[-1], int)}
        fits = len(sizes) == 1 and sizes.pop() % 8 == 0
        return fits and analysis.dtype(node.outputs[1]) in (None, dtype) and masks_can_be_added(node, dtype)

    def prepare_sharing(self, analysis: Analysis, mask: ir.Value | None, nodes: Sequence[ir.Node]) -> None:
        """It hides later keys whatever the mask says, unless it is told not to."""
        profile, since = self.profile, group_query_attention.BIDIRECTIONAL_SINCE
        proved = causal(analysis.ordinary, mask, [mask_of(analysis, node) for node in nodes])
        orders = {}
        for node, is_causal in zip(nodes, proved, strict=True):
            if is_causal or Settings.of(node).causal:
                orders[node] = ir.AttrInt64("causal", 1)
            elif profile.name == "onnxruntime" and not is_newer(since, profile.release):
                orders[node] = ir.AttrInt64("bidirectional", 1)
            else:
                hides = f"the attention of {profile.name} hides those"
                if profile.name == "onnxruntime":
                    hides = f"onnxruntime hides those before {since}"
                raise CannotShare(
                    f"the mask of {describe(node)} may let a token see later ones, and {hides}; "
                    "--target fuser does not"
                )
        for node, order in orders.items():
            self._rehearse(analysis, node, order)
        for node, order in orders.items():
            node.attributes[order.name] = order

    def _rehearse(self, analysis: Analysis, node: ir.Node, order: ir.Attr) -> None:
        """Checks a node outside the graph, which is as this one will be once it has its lengths."""
        attributes = {**node.attributes, order.name: order}
        twin = ir.Node(node.domain, node.op_type, node.inputs, attributes, name=name_of(node))
        set_inputs(twin, dict.fromkeys((In.PAST_LENGTHS, In.TOTAL_LENGTH), ir.Value()))
        try:
            self.check_shared(analysis, twin)
        finally:
            twin.resize_inputs(0)
        if not self.could_share(analysis, node):
            raise CannotShare(group_query_attention.HEAD_SIZES)

    def check_shared(self, analysis: Analysis, node: ir.Node) -> None:
        profile, dtype = self.profile, analysis.dtype(operands(node)[In.QUERY]) or ir.DataType.FLOAT
        traits = AttentionKind().traits(node, analysis.ordinary)
        if fault := profile.fault(LayerForm(group_query_attention.OPERATOR.name, type_name(dtype), traits)):
            raise CannotShare(f"it takes GroupQueryAttention, which fails on {profile.name}: {fault.why}")
        if not AttentionKind().operators_for(StockLayers(profile), node, dtype, analysis.dag.opset, traits):
            raise CannotShare(
                f"{profile.name} has no attention that does what {describe(node)} does in place"
            )

    def check_static(self, node: ir.Node) -> None:
        if self.profile.name != "onnxruntime":
            raise CannotShare(
                f"{describe(node)} scatters into a static cache, which {self.profile.name} is not known to "
                "do in place; --target onnxruntime and --target fuser do"
            )

    def notes_on_shared(self, nodes: Sequence[ir.Node]) -> Sequence[str]:
        if all(Settings.of(node).causal for node in nodes):
            return ()
        return (
            "the cache was shared for --target fuser, and this target copies it on every run; "
            "fuse the original with --shared-cache instead",
        )
