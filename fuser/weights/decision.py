"""What is decided for one weight, on any thread, before the graph is touched."""

from dataclasses import dataclass, field
from functools import cached_property

import onnx_ir as ir

from fuser.registry import Packed
from fuser.results.report import Proof
from fuser.storage.spool import Spool
from fuser.targets import Form, Profile
from fuser.weights.candidate import Origin
from fuser.weights.fitting.packing import Packing
from fuser.weights.floats.policy import FloatPolicy
from matchers.graph.dag import Dag
from matchers.graph.refusals import Refusal
from matchers.weights.consumers.use import Use
from matchers.weights.epilogue import Epilogue
from matchers.weights.inputs import FedWeight
from matchers.weights.routes import Route, find_routes


@dataclass(frozen=True)
class Context:
    dag: Dag
    profile: Profile
    accuracy: str | None
    spool: Spool
    floats: FloatPolicy = field(default_factory=FloatPolicy)

    @cached_property
    def routes(self) -> dict[ir.Value, Route]:
        return find_routes(self.dag)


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
    profile: Profile
    """The one that allows the form: the target's own, or its fallback."""
    weight: Packing | FedWeight | Packed | None
    """What is written. None if the node stays as it is."""
    proof: Proof | None = None
    level: int = 0
    """The `accuracy_level` of an existing node, which the new one keeps."""
    obstacle: str | None = None
    """Why the weight was not packed anew, or lacks the accuracy that was aimed at."""
    cost_before: float | None = None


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
