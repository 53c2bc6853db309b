"""Fuses a loaded model in place, and reports."""

from collections import Counter

import onnx_ir as ir

from fuser.graph.editing import constant_initializers, unlist_initializers
from fuser.io import Source
from fuser.operators import read_all
from fuser.passes.inline import inline_weight_functions
from fuser.passes.weights.applying import apply_all
from fuser.passes.weights.deciding import decide_all
from fuser.passes.weights.decision import Context
from fuser.passes.weights.notes import runtime_version, speed_notes, version_notes
from fuser.progress import Progress
from fuser.results.report import Report
from fuser.storage.spool import Spool
from fuser.storage.tensors import stored_bytes
from fuser.targets import Profile
from matchers.graph.dag import Dag
from matchers.graph.scopes import all_nodes
from matchers.shapes.inference import infer_types


def run(
    source: Source,
    profile: Profile,
    spool: Spool,
    *,
    accuracy: str | None,
    freeze: bool,
    progress: Progress | None,
) -> Report:
    model, notes = source.model, list(source.notes)
    operators_before, bytes_before = _operators(model), stored_bytes(model)
    with constant_initializers(model):
        if freeze and (frozen := unlist_initializers(model)):
            notes.append(f"initializers that are graph inputs no longer: {frozen}")
        if inlined := inline_weight_functions(model):
            notes.append(
                f"local functions inlined, as they hold or read low-bit weights: {', '.join(inlined)}"
            )
        types = infer_types(model)
        context = Context(Dag(model, types), profile, accuracy, spool)
        decisions = decide_all(context, read_all(model, types, source.path), progress)
        weights = apply_all(context, decisions)
    return Report(
        source=None if source.path is None else str(source.path),
        output=None,
        target=profile.name,
        accuracy=accuracy,
        weights=tuple(weights),
        operators_before=operators_before,
        operators_after=_operators(model),
        bytes_before=bytes_before,
        bytes_after=stored_bytes(model),
        runtime_version=runtime_version(decisions, profile),
        notes=(*notes, *version_notes(decisions, profile), *speed_notes(decisions, profile)),
    )


def _operators(model: ir.Model) -> dict[str, int]:
    return dict(sorted(Counter(node.op_type for node in all_nodes(model)).items()))
