"""From a source to a decision: what is learnt of one weight, on any thread, before the graph is touched."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from fuser.contracts.backend import Backend
from fuser.contracts.outcomes import FloatWeight, Rounded
from fuser.contracts.weights import Packing
from fuser.operators.lowbit.packed import Packed
from fuser.results.report import Proof, Step
from fuser.targets import Form
from matchers.graph.refusals import Refusal
from matchers.weights.consumers.use import Use
from matchers.weights.epilogue import Epilogue
from matchers.weights.inputs import FedWeight
from matchers.weights.weight import Match


@dataclass(frozen=True, eq=False)
class Candidate:
    node: ir.Node
    output: ir.Value
    use: Use
    dtype: ir.DataType
    """Of the activations."""
    weight: Match | FedWeight | Packed
    """A Match has values, and is packed anew. The other two are wired to the tensors that the model has."""
    existing: Packed | None = None
    """The node's weight as it stands, if the node is low-bit already."""
    obstacle: str | None = None
    """Why a wired weight cannot be packed anew, where that is known in advance."""
    cost_before: float | None = None
    """The time that the node takes now at one row, in the profile's unit, where that is known."""


@dataclass(frozen=True, eq=False)
class Origin:
    """What a weight was before the run, as far as it could be read. It holds no array."""

    steps: tuple[Step, ...]
    stored: tuple[ir.Value, ...]
    k: int | None = None
    n: int | None = None
    bits: int | None = None
    group: int | None = None
    existing: Packed | None = None
    damage: tuple[str, ...] = ()
    recovered: bool = False
    """Whether it was a float matrix with low-bit values."""
    rounded: Rounded | None = None


@dataclass(frozen=True, eq=False)
class Plan:
    """How one output of one node is computed from now on."""

    use: Use
    epilogue: Epilogue
    dtype: str
    """Of the activations."""
    accuracy: str
    """What was aimed at. The form has what the target allows."""
    form: Form
    backend: Backend
    """The one that allows the form: the target's own, or its fallback."""
    weight: Packing | FedWeight | Packed | None
    """What is written. None if the node stays as it is."""
    proof: Proof | None = None
    level: int = 0
    """The `accuracy_level` of an existing node, which the new one keeps."""
    obstacle: str | None = None
    """Why the weight was not packed anew, or lacks the accuracy that was aimed at."""
    cost_before: float | None = None

    @property
    def packing(self) -> Packing | None:
        return self.weight if isinstance(self.weight, Packing) else None

    @property
    def cost(self) -> float:
        """The time at one row, in the profile's unit."""
        return self.packing.cost if self.packing else self.backend.profile.cost(self.form)


@dataclass(frozen=True, eq=False)
class Decision:
    """It has either a plan or a refusal."""

    node: ir.Node
    origin: Origin
    plan: Plan | None
    refusal: Refusal | None

    @property
    def writes(self) -> bool:
        return self.plan is not None and self.plan.weight is not None

    @property
    def keeps(self) -> bool:
        return self.plan is not None and self.plan.weight is None


Verdict = Decision | FloatWeight | Refusal
"""For a matrix that stays float, that is the matrix or, under `--quantize`, why it was spared."""


class Source(ABC):
    """What a weight is read from: a dequantize chain, a low-bit node, or a float matrix."""

    @abstractmethod
    def candidates(self) -> Iterator[Candidate]:
        """The ways to read the weight, the best first. Raises a Refusal if there is none."""

    def tries_next(self, candidate: Candidate, refusal: Refusal) -> bool:
        """Whether the next candidate is worth trying. Each is a guess that only the proof shows wrong."""
        return refusal.code == "proof-failed"

    @abstractmethod
    def verdict(self, plan: Plan | None, refusal: Refusal | None) -> Verdict | None:
        """None if what the node reads has turned out to be no weight."""
