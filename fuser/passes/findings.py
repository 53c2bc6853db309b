"""What the passes leave for the report, which is built when the last of them has run."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from fuser.results.report import Step, WeightReport


@dataclass(frozen=True)
class WeightOutcome:
    report: WeightReport
    """All but its `result`, which later passes may still change."""
    nodes: Sequence[ir.Node]
    """Those that were written for the weight, or else the one that reads it."""
    gives: Step | None
    """The type and shape of what the written nodes give. None if none were written."""


@dataclass
class Findings:
    notes: list[str] = field(default_factory=list)
    weights: list[WeightOutcome] = field(default_factory=list)
    versions: list[str] = field(default_factory=list)
    """For each node that needs one, the oldest release of the target's runtime that runs it."""
    heirs: dict[ir.Node, ir.Node] = field(default_factory=dict)
    """For a node that a pass merged into another, that other."""
    moves: defaultdict[ir.Node, list[str]] = field(default_factory=lambda: defaultdict(list))

    def merged(self, node: ir.Node, heir: ir.Node, move: str) -> None:
        self.heirs[node] = heir
        self.moves[node].append(move)

    def follow(self, node: ir.Node) -> tuple[ir.Node, list[str]]:
        """The node that does this one's work now, and how it came to."""
        moves: list[str] = []
        while node in self.heirs:
            moves += self.moves[node]
            node = self.heirs[node]
        return node, moves
