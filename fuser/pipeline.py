"""The passes of `fuse`, in order."""

from collections.abc import Iterable

import onnx_ir as ir

from fuser.accounting.building import first_report, last_report
from fuser.backends.native.combining import SeparateNodes
from fuser.contracts.backend import Backend
from fuser.contracts.outcomes import PassResult
from fuser.contracts.passes import Job, PassFactory
from fuser.errors import FuserError, did_you_mean
from fuser.graph.editing import constant_initializers, tidy
from fuser.passes.decoding.last_logits import KeepLastLogits
from fuser.passes.decoding.shared_cache import ShareCache
from fuser.passes.exposing import FreezeInitializers, InlineFunctions
from fuser.passes.joining import JoinProducts
from fuser.passes.layers.fusing import passes_of
from fuser.passes.layers.lowering import LowerLayers
from fuser.passes.layers.opening import OpenLayers
from fuser.passes.leftovers import ReleaseChains, UnflattenProducts
from fuser.passes.naming import RenameHidingValues, rename_unequal_sizes
from fuser.passes.shapes.sweep import FoldShapes
from fuser.quantize.quantizing import QuantizeFloats
from fuser.registry import KINDS, OPERATORS
from fuser.results.report import Report
from fuser.weights.fusing import FuseWeights

OPENING = (FreezeInitializers, InlineFunctions, SeparateNodes, OpenLayers, FoldShapes)
"""The passes that bring the weights into view."""
LAYERS = ("shapes", *(kind.name for kind in KINDS))
"""The passes for which the word `layers` stands. `recover`, in the weights' pass, can be skipped too."""


def passes(backend: Backend) -> list[PassFactory]:
    return [
        *OPENING,
        QuantizeFloats,
        FuseWeights,
        ReleaseChains,
        *passes_of("parts"),
        FoldShapes,  # The rotaries of queries and keys now read the same tables.
        *passes_of("stateful"),
        ShareCache,
        FoldShapes,
        UnflattenProducts,
        *passes_of("rows"),
        KeepLastLogits,
        JoinProducts,
        *backend.before_lowering,
        LowerLayers,
        *backend.after_lowering,
        FoldShapes,
        RenameHidingValues,
    ]


def run(model: ir.Model, job: Job) -> Report:
    """Changes the model in place."""
    before = first_report(model, job)
    with constant_initializers(model):
        settled: set[PassFactory] = set()  # The passes that have run since the model last changed.
        changed = False
        for kind in passes(job.backend):
            step = kind(job, job.findings.result())
            if (step.group or step.name) not in job.skip and kind not in settled:
                result = step.run(model)
                result = PassResult(result) if isinstance(result, bool) else result
                job.findings.absorb(result)
                modified = result.changed
                settled, changed = {kind} if modified else settled | {kind}, changed or modified
        if changed:
            rename_unequal_sizes(model)
    tidy(model, OPERATORS)
    return last_report(before, model, job, job.findings.result())


def skipped(names: str | Iterable[str]) -> frozenset[str]:
    """The passes that `--skip` names, in a list or separated by commas."""
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(item, str) for item in listed):
        raise FuserError(f"skip takes the names of passes, not {names!r}")
    words = {word.strip() for item in listed for word in item.split(",")} - {""}
    known = (*LAYERS, "layers", "recover")
    for word in sorted(words - set(known)):
        raise FuserError(f"--skip: {word!r} is not one of {', '.join(known)}{did_you_mean(word, known)}")
    return frozenset((words - {"layers"}).union(LAYERS if "layers" in words else ()))
