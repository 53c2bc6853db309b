"""What a pass returns. The report is built from the results of all passes, in their order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import onnx_ir as ir

from fuser.formats import Scheme
from fuser.results.report import LayerReport, Step, WeightReport
from fuser.targets import Form
from matchers.graph.refusals import Refusal
from matchers.weights.consumers.use import Site, Use
from matchers.weights.matrix_kinds import MatrixKind
from matchers.weights.sites import WeightSites
from matchers.weights.weight import Weight

NodeKey = tuple[str, str | None, int]
"""What a node is known by in another copy of its model."""


@dataclass(frozen=True, eq=False)
class QuantizedMatrix:
    """A quantized matrix as floats, and the input that it is for."""

    reader: NodeKey
    index: int
    tensor: ir.TensorProtocol
    picker: NodeKey | None = None
    """For a stack, the Gather whose indices pick from it."""


@dataclass(frozen=True, eq=False)
class Rounded:
    """A float matrix in low bits."""

    use: Use
    load: Callable[[], Weight]
    """Reads it from the spool."""
    block: int
    error: float
    """The norm of the difference, over the matrix's own."""
    reference: QuantizedMatrix | None
    """In a checked run."""
    loss_share: float | None = None


@dataclass(frozen=True)
class Choice:
    """How a float matrix is to be rounded, by calibration or under a budget of bits."""

    scheme: Scheme
    load: Callable[[], Weight] | None = None
    """Reads it from the spool, if it has been rounded with samples already."""
    error: float = 0.0
    loss_share: float | None = None


@dataclass(frozen=True)
class Quantization:
    """What quantizing hands to the weights' pass, which packs it for the target."""

    sites: WeightSites
    rounded: Mapping[Site, Rounded | Refusal]
    """For each plain float matrix, its codes or why it is spared."""
    round_late: Callable[[Site], Rounded]
    """For one that seemed to hold low-bit values, and turns out not to. It raises a Refusal to spare it."""
    has_budget: bool


@dataclass(frozen=True)
class FloatWeight:
    """A matrix that stays float."""

    tensor: ir.TensorProtocol = field(compare=False)
    kind: MatrixKind
    n: int
    k: int
    folded: tuple[Form, float] | None = None
    """For low-bit values that would run slower: their form, and how much padding widens them."""


@dataclass(frozen=True, eq=False)
class Spared:
    """A matrix that quantizing leaves float, as one node reads it."""

    tensors: Sequence[ir.TensorProtocol]
    reason: str


@dataclass(frozen=True)
class Cache:
    """The keys and values that a decoder's fused attentions keep."""

    is_float32: bool
    can_share: bool
    """`--shared-cache` is not in force, and would work."""


@dataclass(frozen=True)
class WeightOutcome:
    report: WeightReport
    """All but its `result`, which later passes may still change."""
    nodes: Sequence[ir.Node]
    """Those that were written for the weight, or else the one that reads it."""
    gives: Step | None
    """The type and shape of what the written nodes give. None if none were written."""
    stored: Sequence[ir.Value] = ()
    """What a chain that was left is computed from."""
    form: Form | None = None
    """Of the low-bit node that runs it, if one does."""
    cost: float | None = None
    cost_before: float | None = None
    """A cost is the time at one row, in the profile's unit."""


@dataclass(frozen=True)
class LayerOutcome:
    report: LayerReport
    """All but its `operator`, which later passes may still change."""
    was: str | None = None
    """The operator, if the layer was one node in the input already."""


@dataclass(frozen=True)
class PassResult:
    """What one pass did, or several in a row. It keeps read-only copies of its lists and dicts."""

    changed: bool = False
    notes: Sequence[str] = ()
    weights: Sequence[WeightOutcome] = ()
    layers: Mapping[ir.Node, LayerOutcome] = field(default_factory=dict)
    """By the node that computes the layer, or by its anchor where it stays spelled out."""
    replaced_by: Mapping[ir.Node, ir.Node] = field(default_factory=dict)
    """For a node that is gone, the one that took over its work."""
    merged: Mapping[ir.Node, str] = field(default_factory=dict)
    """For a replaced product that now shares a node with other work, how the report says so."""
    separated_from: Mapping[ir.Node, str] = field(default_factory=dict)
    """The nodes that came from taking another apart, with that one's operator."""
    versions: Sequence[str] = ()
    """For each node that needs one, the oldest release of the target's runtime that runs it."""
    quantized: Sequence[QuantizedMatrix] = ()
    """In a checked run, the matrices that were quantized."""
    choices: Mapping[tuple[ir.Node, int], Choice] = field(default_factory=dict)
    """By the node and the input that read the matrix."""
    quantization: Quantization | None = None
    floats: Sequence[FloatWeight] = ()
    """Without `--quantize`."""
    spared: Sequence[Spared] = ()
    cache: Cache | None = None
    could_skip_padding: bool = False
    """`--skip-padding` is not in force, and would work."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """The options that `--fast` stood for and that do not apply, each with its reason."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, list | dict):
                frozen = tuple(value) if isinstance(value, list) else MappingProxyType(dict(value))
                object.__setattr__(self, name, frozen)

    def then(self, later: "PassResult") -> "PassResult":
        """The result of both. Where they speak of the same node, the later one holds."""
        return PassResult(**{name: _both(own, getattr(later, name)) for name, own in vars(self).items()})

    def follow(self, node: ir.Node) -> tuple[ir.Node, list[str]]:
        """The node that does this one's work now, and the merges on the way there."""
        merges = []
        while node in self.replaced_by:
            if node in self.merged:
                merges.append(self.merged[node])
            node = self.replaced_by[node]
        return node, merges


def _both(first: Any, later: Any) -> Any:
    if isinstance(first, Mapping):
        return {**first, **later}
    return [*first, *later] if isinstance(first, Sequence) else later or first
