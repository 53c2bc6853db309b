"""The passes of `fuse`, in order."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import onnx_ir as ir

from fuser.accounting.building import first_report, last_report
from fuser.backends.native.combining import SeparateNodes
from fuser.contracts.backend import LayerBackend
from fuser.contracts.outcomes import PassResult
from fuser.contracts.passes import Job, PassFactory
from fuser.errors import FuserError, did_you_mean
from fuser.graph.editing import constant_initializers, tidy
from fuser.passes.convolutions import CancelTransposes, TakeWindows
from fuser.passes.decoding.beams import EncodeOnce, JoinBeams
from fuser.passes.decoding.last_logits import KeepLastLogits
from fuser.passes.decoding.narrowing import NarrowCross, NarrowOutputs
from fuser.passes.decoding.shared_cache import ShareCache
from fuser.passes.decoding.speech import CountPositions, GuardBuffers
from fuser.passes.decoding.states import GuardStates
from fuser.passes.decoding.writers import TakeCaches
from fuser.passes.experts.opening import OpenExperts
from fuser.passes.exposing import FreezeInitializers, InlineFunctions
from fuser.passes.integers import OpenIntegers
from fuser.passes.layers.converting import LowerLayers, OpenLayers
from fuser.passes.layers.fusing import passes_of
from fuser.passes.layers.latents import OpenLatents, TakeLatents
from fuser.passes.layers.masks import OpenMasks, TabulateMasks
from fuser.passes.layers.rotaries import TakeRotaries
from fuser.passes.layers.rounding import RoundAttentions
from fuser.passes.naming import DeclareScans, RenameHidingValues, RenameUnequalSizes
from fuser.passes.padding.skipping import SkipPadding
from fuser.passes.products import JoinProducts, ReleaseChains, UnflattenProducts
from fuser.passes.screening import ScreenOptions
from fuser.passes.shapes.sweep import FoldShapes
from fuser.quantize.calibration.calibrating import Calibrate
from fuser.quantize.quantizing import QuantizeFloats
from fuser.registry import KINDS, OPERATORS
from fuser.results.report import Report
from fuser.weights.fusing import FuseWeights
from matchers.weights.naming import NamedMatrices

OPENING = (
    FreezeInitializers,
    InlineFunctions,
    SeparateNodes,
    ScreenOptions,
    OpenIntegers,
    OpenLatents,
    OpenMasks,
    OpenLayers,
    FoldShapes,
)
"""The passes that bring the weights into view."""
LAYERS = ("shapes", *(kind.name for kind in KINDS))
"""The passes for which the word `layers` stands. `recover`, in the weights' pass, can be skipped too."""


def passes(backend: LayerBackend) -> list[PassFactory]:
    return [
        *OPENING,
        CountPositions,
        Calibrate,
        OpenExperts,
        QuantizeFloats,
        FuseWeights,
        ReleaseChains,
        *passes_of("parts"),
        FoldShapes,  # The rotaries of queries and keys now read the same tables.
        *passes_of("stateful"),
        TakeLatents,
        TakeCaches,
        TakeRotaries,
        TabulateMasks,
        ShareCache,
        FoldShapes,
        UnflattenProducts,
        *passes_of("rows"),
        KeepLastLogits,
        SkipPadding,
        CancelTransposes,
        TakeWindows,
        JoinProducts,
        *backend.before_lowering,
        LowerLayers,
        *backend.after_lowering,
        FoldShapes,
        GuardBuffers,
        GuardStates,
        NarrowOutputs,
        NarrowCross,
        JoinBeams,
        EncodeOnce,
        RoundAttentions,
        RenameHidingValues,
        RenameUnequalSizes,
        DeclareScans,
    ]


def apply(factories: Iterable[PassFactory], model: ir.Model, job: Job, done: PassResult) -> PassResult:
    """Runs those that are not skipped, and adds their results to `done`."""
    settled: set[PassFactory] = set()  # The passes that have run since the model last changed.
    for factory in factories:
        if factory not in settled and (step := factory(job, done)).group not in job.skip:
            result = step.run(model)
            settled, done = {factory} if result.changed else settled | {factory}, done.then(result)
            job = job.without(result.left_out) if result.left_out else job
    return done


def run(model: ir.Model, job: Job, notes: Sequence[str]) -> tuple[Report, PassResult]:
    """Changes the model in place. `notes` are those from reading it."""
    before, job = first_report(model, job), replace(job, kept=NamedMatrices(job.keep_float, model))
    with constant_initializers(model):
        done = apply(passes(job.backend.layers), model, job, PassResult(notes=notes))
    tidy(model, OPERATORS)
    return last_report(before, model, job.without(done.left_out), done), done


def words_of(given: str | Iterable[str], rule: str) -> tuple[str, ...]:
    """From a list, or separated by commas. `rule` is for the error about anything else."""
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(item, str) for item in listed):
        raise FuserError(f"{rule}, not {given!r}")
    return tuple(dict.fromkeys(filter(None, (word.strip() for item in listed for word in item.split(",")))))


def skipped(names: str | Iterable[str]) -> frozenset[str]:
    """The passes that `--skip` names."""
    words = set(words_of(names, "skip takes the names of passes"))
    known = (*LAYERS, "layers", "recover")
    for word in sorted(words - set(known)):
        raise FuserError(f"--skip: {word!r} is not one of {', '.join(known)}{did_you_mean(word, known)}")
    return frozenset((words - {"layers"}).union(LAYERS if "layers" in words else ()))
