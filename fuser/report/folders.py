"""What the terminal and the HTML page share for a folder of models."""

from collections import Counter
from dataclasses import astuple, replace
from pathlib import PurePath

from fuser.report import phrases
from fuser.results.report import FolderReport, Omission, Report, Storage

_OMISSIONS: dict[Omission, str] = {
    "checkpoint": "the checkpoint's own weights",
    "stale-data": "data that no model reads",
    "library": "our library, which no model here needs",
    "hidden": "hidden",
    "link": "links back to a folder above",
}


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
        storage=Storage(
            *map(sum, zip(*(astuple(model.storage or Storage()) for model in models), strict=True))
        ),
        matrices=tuple(matrix for model in models for matrix in model.matrices),
        suggestions=(),
        library=None,
    )


def loading(folder: FolderReport) -> list[tuple[str, str, bool]]:
    """How to load the largest model that has our operators, with the copy of the library beside it."""
    needy = [model for model in folder.models if model.library]
    if not needy:
        return []
    model = max(needy, key=lambda each: each.bytes_after)
    beside = (
        PurePath(model.output or "").with_name(PurePath(model.library or "").name) if model.output else None
    )
    copies = {PurePath(folder.output or "", name) for name in folder.copied}
    lines = phrases.loading(model, str(beside) if beside in copies else None)
    if any(path.name == "genai_config.json" for path in copies):
        lines.insert(0, ("genai", "onnxruntime-genai finds it through genai_config.json", False))
    return lines


def left_out(folder: FolderReport) -> list[str]:
    """A line for each reason, with every name."""
    groups = {why: [x for x in folder.left_out if folder.left_out[x] == why] for why in _OMISSIONS}
    return [f"{_OMISSIONS[why]}: {', '.join(names)}" for why, names in groups.items() if names]
