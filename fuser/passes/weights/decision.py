"""What is decided for one weight, on any thread, before the graph is touched."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from fuser.graph.editing import Patch
from fuser.passes.weights.writing.rewriter import Fusion
from fuser.results.report import WeightReport
from fuser.storage.spool import Spool
from fuser.targets import Profile
from matchers.graph.dag import Dag


@dataclass(frozen=True)
class Context:
    dag: Dag
    profile: Profile
    accuracy: str | None
    spool: Spool


@dataclass(frozen=True, eq=False)
class Decision:
    node: ir.Node
    report: WeightReport
    fusion: Fusion | None = None
    mend: Callable[[Patch], ir.Value] | None = None
    """For an existing node that cannot be repacked: writes it anew on the same inputs."""
    version: str | None = None
    costs: tuple[float, float] | None = None
    """Time at one row before and after, in the profile's unit, where both are known."""
