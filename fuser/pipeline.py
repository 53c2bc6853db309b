"""The passes of `fuse`, in order."""

from collections.abc import Iterable

import onnx_ir as ir

from fuser.errors import FuserError
from fuser.graph.editing import constant_initializers
from fuser.passes.base import Job, Pass
from fuser.passes.freeze import FreezeInitializers
from fuser.passes.inline import InlineFunctions
from fuser.passes.release import ReleaseChains
from fuser.passes.reporting import first_report, last_report
from fuser.passes.siblings import JoinSiblings
from fuser.passes.weights.fusing import FuseWeights
from fuser.results.report import Report
from fuser.targets.toml_tables import suggestion

PASSES: tuple[type[Pass], ...] = (
    FreezeInitializers,
    InlineFunctions,
    FuseWeights,
    ReleaseChains,
    JoinSiblings,
)
LAYERS = ("shapes", "norm", "activation", "rotary", "attention")
"""The passes that can be skipped. The word `layers` stands for them all."""


def run(model: ir.Model, job: Job) -> Report:
    """Changes the model in place."""
    before = first_report(model, job)
    with constant_initializers(model):
        for kind in PASSES:
            if kind.name not in job.skip:
                kind(job)(model)
    return last_report(before, model, job)


def skipped(names: str | Iterable[str]) -> frozenset[str]:
    """The passes that `--skip` names, in a list or separated by commas."""
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(item, str) for item in listed):
        raise FuserError(f"skip takes the names of passes, not {names!r}")
    words = {word.strip() for item in listed for word in item.split(",")} - {""}
    known = (*LAYERS, "layers")
    for word in sorted(words - set(known)):
        raise FuserError(f"--skip: {word!r} is not one of {', '.join(known)}{suggestion(word, known)}")
    return frozenset(LAYERS if "layers" in words else words)
