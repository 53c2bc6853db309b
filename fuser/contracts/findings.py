"""The mutable record of the passes that do not return a `PassResult` yet."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from fuser.contracts.outcomes import (
    Cache,
    FloatWeight,
    Folded,
    LayerOutcome,
    PassResult,
    Quantization,
    QuantizedMatrix,
    WeightOutcome,
)
from fuser.results.report import LayerReport

_NAMES = {"stand_ins": "quantized", "heirs": "replaced_by", "parts": "separated_from", "moves": "merged"}


@dataclass
class Findings:
    notes: list[str] = field(default_factory=list)
    weights: list[WeightOutcome] = field(default_factory=list)
    stand_ins: list[QuantizedMatrix] = field(default_factory=list)
    """In a checked run, the matrices that were quantized."""
    layers: dict[ir.Node, LayerOutcome] = field(default_factory=dict)
    """By the node that computes the layer, or by its anchor where it stays spelled out."""
    quantization: Quantization | None = None
    floats: list[FloatWeight] = field(default_factory=list)
    folded: list[Folded] = field(default_factory=list)
    cache: Cache | None = None
    versions: list[str] = field(default_factory=list)
    """For each node that needs one, the oldest release of the target's runtime that runs it."""
    heirs: dict[ir.Node, ir.Node] = field(default_factory=dict)
    """For a node that a pass merged into another, that other."""
    parts: dict[ir.Node, str] = field(default_factory=dict)
    """The nodes that came from taking another apart, with that one's operator."""
    _kinds: dict[ir.Node, str] = field(default_factory=dict)
    moves: dict[ir.Node, str] = field(default_factory=dict)

    def opened(self, node: ir.Node, ours: ir.Node, kind: str) -> None:
        """`ours` stands for a layer that has its entry under `node`. They may be the same."""
        if ours is not node:
            self.heirs[node] = ours
        self._kinds[ours] = kind

    def merged(self, node: ir.Node, heir: ir.Node, move: str) -> None:
        self.heirs[node] = heir
        self.moves[node] = move

    def replace_layers(self, nodes: Sequence[ir.Node], heir: ir.Node, report: LayerReport) -> None:
        """A region became one node. A layer of that kind that was in it already keeps its own entry."""
        self.heirs.update(dict.fromkeys(nodes, heir))
        if not any(self._kinds.get(node) == report.kind for node in nodes):
            self.layers[heir] = LayerOutcome(report)

    def result(self) -> PassResult:
        return PassResult(**{_NAMES.get(name, name): x for name, x in vars(self).items() if name != "_kinds"})

    def absorb(self, result: PassResult) -> None:
        total = self.result().then(result)
        for name, old in vars(self).items():
            if name != "_kinds":
                new = getattr(total, _NAMES.get(name, name))
                setattr(self, name, new if name in ("cache", "quantization") else type(old)(new))
