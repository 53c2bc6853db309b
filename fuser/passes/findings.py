"""What the passes leave for the report, which is built when the last of them has run."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from fuser.results.report import LayerReport, Step, WeightReport
from fuser.targets import Form
from fuser.weights.candidate import StandIn


@dataclass(frozen=True)
class Kernel:
    """How the target runs a low-bit product. A cost is the time at one row, in the profile's unit."""

    form: Form
    bits: int
    """Of the weight itself, whose codes the form may widen or split."""
    cost: float
    cost_before: float | None
    only_exact: bool
    """Its codebook cannot be multiplied in integers."""


@dataclass(frozen=True)
class Folded:
    """A float matrix of low-bit values that stays float, since the target would run that form slower."""

    tensor: ir.TensorProtocol = field(compare=False)
    form: Form
    bits: int
    """Of its own codes."""
    padding: float
    """The columns that its blocks take for each of its own."""


@dataclass(frozen=True)
class Cache:
    """The keys and values that a decoder's fused attentions keep."""

    elements: int
    """For each token."""
    is_float32: bool
    is_shared: bool
    """Past and present may be one buffer already."""
    can_share: bool


@dataclass(frozen=True)
class WeightOutcome:
    report: WeightReport
    """All but its `result`, which later passes may still change."""
    nodes: Sequence[ir.Node]
    """Those that were written for the weight, or else the one that reads it."""
    gives: Step | None
    """The type and shape of what the written nodes give. None if none were written."""
    kernel: Kernel | None = None
    stored: Sequence[ir.Value] = ()
    """What a chain that was left is computed from."""


@dataclass(frozen=True)
class LayerOutcome:
    report: LayerReport
    """All but its `operator`, which later passes may still change."""
    was: str | None = None
    """The operator, if the layer was one node in the input already."""


@dataclass
class Findings:
    notes: list[str] = field(default_factory=list)
    weights: list[WeightOutcome] = field(default_factory=list)
    stand_ins: list[StandIn] = field(default_factory=list)
    """In a checked run, the matrices that were quantized."""
    layers: dict[ir.Node, LayerOutcome] = field(default_factory=dict)
    """By the node that computes the layer, or by its anchor where it stays spelled out."""
    quantizable: list[tuple[ir.TensorProtocol, int]] = field(default_factory=list)
    """Without `--quantize`, each float matrix that it would take, with the bits that int4 would give it."""
    folded: list[Folded] = field(default_factory=list)
    cache: Cache | None = None
    versions: list[str] = field(default_factory=list)
    """For each node that needs one, the oldest release of the target's runtime that runs it."""
    heirs: dict[ir.Node, ir.Node] = field(default_factory=dict)
    """For a node that a pass merged into another, that other."""
    parts: dict[ir.Node, str] = field(default_factory=dict)
    """The nodes that came from taking another apart, with that one's operator."""
    _kinds: dict[ir.Node, str] = field(default_factory=dict)
    moves: defaultdict[ir.Node, list[str]] = field(default_factory=lambda: defaultdict(list))

    def opened(self, node: ir.Node, ours: ir.Node, kind: str) -> None:
        """`ours` stands for a layer that has its entry under `node`. They may be the same."""
        if ours is not node:
            self.heirs[node] = ours
        self._kinds[ours] = kind

    def merged(self, node: ir.Node, heir: ir.Node, move: str) -> None:
        self.heirs[node] = heir
        self.moves[node].append(move)

    def replace_layers(self, nodes: Sequence[ir.Node], heir: ir.Node, report: LayerReport) -> None:
        """A region became one node. A layer of that kind that was in it already keeps its own entry."""
        self.heirs.update(dict.fromkeys(nodes, heir))
        if not any(self._kinds.get(node) == report.kind for node in nodes):
            self.layers[heir] = LayerOutcome(report)

    def follow(self, node: ir.Node) -> tuple[ir.Node, list[str]]:
        """The node that does this one's work now, and how it came to."""
        moves: list[str] = []
        while node in self.heirs:
            moves += self.moves[node]
            node = self.heirs[node]
        return node, moves
