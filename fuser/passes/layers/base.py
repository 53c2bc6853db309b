"""What the four layer passes share: find, write our operator beside the region, check, and replace."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import ClassVar

import onnx_ir as ir

from fuser.graph.arranging import SizeWriter, Unavailable, broadcast_length
from fuser.graph.editing import Editor, Patch, remove_dead
from fuser.layers.attention.stock.fallback import FALLBACK
from fuser.layers.traits import traits_of
from fuser.passes.base import Pass
from fuser.passes.findings import LayerOutcome
from fuser.passes.layers.checking import RegionCheck, Sampling
from fuser.passes.layers.choosing import operators_for
from fuser.registry import analyse
from fuser.results.report import Kind, LayerReport, Reason, Status
from matchers.graph.naming import name_of
from matchers.graph.refusals import Code, Refusal
from matchers.graph.regions import Region, reads_only_shape
from matchers.graph.scopes import all_nodes
from matchers.layers.analysis import FLOATS, Analysis
from matchers.shapes.sizes import Dim

# The nodes that are written around a fused one take their slices and pads as inputs.
OLDEST_OPSET = 11

_ADVICE: dict[Code, str] = {
    "other-operator": "Move that step out of the layer, or leave it: the rest of the model is fused all "
    "the same.",
    "other-axis": "Nothing, if that axis is meant: only the usual one has a fused form.",
    "other-function": "Nothing, if that function is meant: only the usual ones have a fused form.",
    "read-outside": "Export without that output or reader, such as output_attentions.",
    "unknown-shape": "Declare the shapes of the model's inputs; their sizes may be symbolic.",
    "unsupported-type": "Export in float32 or float16.",
    "too-large": "Export with an open number of tokens, so that the layer can be checked on a few.",
    "target": "Use --target fuser, which has an operator for every layer that is recognised.",
    "cannot-run": "Nothing, if the model runs: only a layer that can be run on made-up inputs is replaced.",
    "check-failed": "Leave it as it is, and please report the model: the layer was misread.",
}


@dataclass(frozen=True)
class Draft:
    """A replacement that is written beside its region, and that nothing reads yet."""

    region: Region
    node: ir.Node
    """Our operator."""
    results: Sequence[ir.Value]
    sources: Sequence[ir.Value]
    """The inputs whose shapes settle all those inside the region."""
    description: str
    sampling: Mapping[ir.Value, Sampling] = field(default_factory=dict)
    context: Sequence[ir.Node] = ()
    """Nodes before the region that the replacement does without. The check runs them with the region."""
    widened: bool = False
    """Our operator takes an input in float32 that a stock one would take rounded to float16."""
    tokens: Dim = None
    """The number of an attention's queries."""

    def traits(self, analysis: Analysis) -> frozenset[str]:
        return traits_of(self.node, analysis.ordinary, self.tokens)


class LayerPass(Pass):
    name: ClassVar[Kind]
    hints: ClassVar[frozenset[str]]
    """A model without any of these operators has nothing to find."""

    @abstractmethod
    def is_anchor(self, analysis: Analysis, node: ir.Node) -> bool:
        """Whether a layer of this kind may lie around the node."""

    @abstractmethod
    def draft(self, analysis: Analysis, anchor: ir.Node) -> Draft | None:
        """Writes the replacement through `self.patch`.

        None if there is no layer. Raises a Refusal to leave one.
        """

    def patch(self, analysis: Analysis, region: Region) -> Patch:
        """For the nodes that take a region's place."""
        last, dtype = region.outputs[0].producer(), analysis.dtype(region.outputs[0])
        assert last is not None
        if dtype not in FLOATS:
            raise Refusal(
                "unsupported-type",
                last,
                f"it computes in {dtype.name.lower() if dtype else 'an unknown type'}",
            )
        if analysis.dag.opset < OLDEST_OPSET:
            raise Refusal(
                "target",
                last,
                f"the model's opset is {analysis.dag.opset}; convert it to {OLDEST_OPSET} or later first",
            )
        self._patches.append(self._editor.at(last))
        return self._patches[-1]

    def has_operator(self, analysis: Analysis, draft: Draft) -> bool:
        dtype = analysis.dtype(draft.region.outputs[0])
        return dtype is not None and bool(
            operators_for(draft.node, dtype, self.job.profile, analysis.dag.opset, draft.traits(analysis))
        )

    def no_faster_form(self, anchor: ir.Node) -> Refusal:
        return Refusal(
            "target", anchor, f"{self.job.profile.name} has no faster form of it that gives the same results"
        )

    def run(self, model: ir.Model) -> bool:
        nodes = all_nodes(model)
        if all(node.op_type not in self.hints for node in nodes):
            return False
        analysis = analyse(model)
        self._editor, self._checker = Editor(model), RegionCheck(analysis)
        self._patches: list[Patch] = []
        imports = set(model.opset_imports)
        nodes = [node for node in nodes if node.outputs and node.graph and node.graph.name != FALLBACK]
        anchors = [node for node in nodes if self.is_anchor(analysis, node)]
        drafts = list(self._drafts(analysis, anchors))
        # Nothing is replaced until all is matched, since the analysis describes the model as it was.
        stale = [node for _, draft in drafts for node in self._answer_shapes(analysis, draft)]
        for anchor, draft in drafts:
            self._replace(anchor, draft)
        written = [node for patch in self._patches for node in patch.nodes]
        remove_dead(
            [*written, *stale, *(node for _, draft in drafts for node in draft.region.nodes)],
            self._editor.constants(),
        )
        # A reader of a further output, such as a cache, may have come before the fused node.
        for graph in {x.node.graph: None for _, x in drafts if any(y.uses() for y in x.results[1:])}:
            assert graph is not None
            graph.sort()
        if not drafts:
            for domain in set(model.opset_imports) - imports:
                del model.opset_imports[domain]
        return bool(drafts)

    def _drafts(self, analysis: Analysis, anchors: Sequence[ir.Node]) -> Iterator[tuple[ir.Node, Draft]]:
        findings = self.job.findings
        covered: set[ir.Node] = set()
        misses: dict[ir.Node, tuple[Refusal, str]] = {}
        for anchor in anchors:
            if anchor in covered:
                continue
            description = ""
            try:
                if (draft := self.draft(analysis, anchor)) is None or not analysis.claimed.isdisjoint(
                    draft.region.outputs
                ):
                    continue
                covered.update(draft.region.nodes)
                description = draft.description
                self.require_gain(analysis, anchor, draft)
                draft = self._checked(analysis, anchor, draft)
            except Refusal as miss:
                misses[anchor] = Refusal(miss.code, miss.at, miss.message), description
                continue
            analysis.claimed.update(draft.region.outputs)
            for node in draft.region.nodes:
                misses.pop(node, None)
            yield anchor, draft
        for anchor, (found, description) in misses.items():
            if anchor not in findings.layers:
                reason = Reason(found.code, name_of(found.at or anchor), found.message, _ADVICE[found.code])
                status: Status = "kept" if found.code == "target" and description else "left"
                findings.layers[anchor] = LayerOutcome(
                    LayerReport(self.name, name_of(anchor), status, description, reason=reason)
                )

    def _checked(self, analysis: Analysis, anchor: ir.Node, draft: Draft) -> Draft:
        """The draft, or a smaller region's if only that holds at all sizes. Raises the first refusal."""
        try:
            return self._check(analysis, anchor, draft)
        except Refusal as miss:
            cautious = replace(analysis, cautious=True)
            with suppress(Refusal):
                if miss.code == "unknown-shape" and (smaller := self.draft(cautious, anchor)) is not None:
                    self.require_gain(cautious, anchor, smaller)
                    return self._check(cautious, anchor, smaller)
            raise

    def _check(self, analysis: Analysis, anchor: ir.Node, draft: Draft) -> Draft:
        region = Region(analysis.dag.ordered({*draft.region.nodes, *draft.context}), draft.region.outputs)
        self._checker.check(region, self._patches[-1].nodes, draft.results, draft.sampling, anchor)
        return draft

    def require_gain(self, analysis: Analysis, anchor: ir.Node, draft: Draft) -> None:
        """Raises a Refusal unless the target has something faster than the region."""
        if not self.has_operator(analysis, draft):
            raise self.no_faster_form(anchor)

    def _answer_shapes(self, analysis: Analysis, draft: Draft) -> Iterator[ir.Node]:
        """A Shape of a value inside the region would keep that alive.

        It is answered from the region's inputs.
        """
        for value in draft.region.values:
            for reader in [x for x in value.consumers() if reads_only_shape(x) and x in analysis.dag.graph]:
                dims, patch = analysis.dims(value), self._editor.at(reader)
                if value is draft.region.outputs[0] or dims is None or reader.outputs[0].is_graph_output():
                    continue
                # An input that is an earlier answer is unknown to the analysis.
                inputs = (x for x in (*draft.sources, *draft.region.inputs) if x in analysis.exact.facts)
                earlier = [x for x in inputs if analysis.position(x) < analysis.dag.position(reader)]
                sizes = SizeWriter(
                    patch, [(x, analysis.dims(x) or ()) for x in earlier if x in draft.sources]
                )
                self._patches.append(patch)
                span = slice(reader.attributes.get_int("start", 0), reader.attributes.get_int("end"))
                answer = []
                for axis in range(len(dims))[span]:
                    deciding = self._checker.open_sizes.deciding(value, axis, earlier, draft.region)
                    lengths = [patch.size(*each) for each in deciding]
                    answer.append(broadcast_length(patch, lengths) if lengths else dims[axis])
                try:
                    reader.outputs[0].replace_all_uses_with(sizes.shape(answer))
                except Unavailable:
                    continue
                yield reader

    def _replace(self, anchor: ir.Node, draft: Draft) -> None:
        findings, region = self.job.findings, draft.region
        report = LayerReport(
            self.name, name_of(anchor), "fused", draft.description, len(region.nodes), proof="sampled"
        )
        patch = self._editor.at(anchor)
        patch.inherit(draft.node)
        for old, new in zip(region.outputs, draft.results, strict=True):
            patch.replace(old, new)
        findings.replace_layers(region.nodes, draft.node, report)
