"""What the terminal and the HTML page share for a folder of models."""

from collections import Counter
from dataclasses import replace
from pathlib import PurePath

from fuser.results.folder import FolderReport
from fuser.results.report import Report


def name_in(folder: FolderReport, model: Report) -> str:
    path = PurePath(model.source or "")
    return (path.relative_to(folder.source) if path.is_relative_to(folder.source) else path).as_posix()


def total(folder: FolderReport) -> Report:
    """The folder's models as one, for the figures that add up."""
    models = folder.models
    first = models[0] if models else Report(None, None, "", None, (), {}, {}, 0, 0)
    return replace(
        first,
        source=folder.source,
        output=folder.output,
        weights=tuple(weight for model in models for weight in model.weights),
        layers=tuple(layer for model in models for layer in model.layers),
        operators_before=sum((Counter(model.operators_before) for model in models), Counter()),
        operators_after=sum((Counter(model.operators_after) for model in models), Counter()),
        bytes_before=sum(model.bytes_before for model in models),
        bytes_after=sum(model.bytes_after for model in models),
        runtime_version=None,
        notes=folder.notes,
    )
