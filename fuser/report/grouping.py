"""Gather a model's repeated layers, so that a report shows each kind once, and a folder's models."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import astuple, replace
from itertools import groupby
from typing import TypeVar

from fuser.results.report import FolderReport, LayerReport, Matrix, Report, Step, Storage, WeightReport

T = TypeVar("T")
Weights = tuple[WeightReport, ...]
Layers = tuple[LayerReport, ...]
Matrices = tuple[Matrix, ...]

_NUMBER = re.compile(r"(\d+)")
_ORDER = ("left", "fused", "rewritten", "kept")


def by_chain(weights: Iterable[WeightReport]) -> list[Weights]:
    """Weights whose operators, types and outcome are the same, whatever their shapes. Refusals first."""

    def kind(weight: WeightReport) -> Hashable:
        before, after = ((step.op, step.dtype) for step in weight.chain), (step.op for step in weight.result)
        # The shares of the loss give each one's width, and a mix of widths would split every kind.
        coding = (weight.bits, weight.zero_point) if weight.loss_share is None else None
        form = coding, weight.proof, weight.accuracy, weight.moves
        fate = weight.status, weight.from_float, weight.integer_kernel
        return fate, tuple(before), tuple(after), form, _cause(weight), fault_index(weight)

    return sorted(_group(weights, kind), key=lambda group: _ORDER.index(group[0].status))


def by_reason(weights: Iterable[WeightReport]) -> list[Weights]:
    """The weights that were left, by cause, the most frequent first."""
    return sorted(_group((weight for weight in weights if weight.reason), _cause), key=len, reverse=True)


def by_warning(weights: Iterable[WeightReport]) -> list[tuple[str, Weights]]:
    """Each warning as its first weight has it, and all the weights that have one like it."""
    pairs = ((warning, weight) for weight in weights for warning in weight.warnings)
    return _alike(pairs)


def by_note(report: Report | FolderReport) -> list[tuple[str, tuple[Report | None, ...]]]:
    """Each note as it is first worded, and the model of each one like it. A folder's own have None."""
    own = [(note, None) for note in report.notes] if isinstance(report, FolderReport) else []
    return _alike([*own, *((note, model) for model in models(report) for note in model.notes)])


def by_name(weights: Sequence[WeightReport], most: int) -> list[Weights]:
    """By name and shape, or by shape alone where that would give more than `most` rows."""
    groups = _group(weights, lambda weight: (_masked(weight.name), weight.k, weight.n, weight.block_size))
    if len(groups) > most:
        groups = _group(weights, lambda weight: (weight.k, weight.n, weight.block_size))
    return groups


def by_shape(matrices: Iterable[Matrix]) -> list[Matrices]:
    """The most bytes first."""
    groups = _group(matrices, lambda matrix: (matrix.dtype, matrix.shape, matrix.readers, matrix.reason))
    return sorted(groups, key=lambda group: -sum(matrix.bytes for matrix in group))


def by_outcome(layers: Iterable[LayerReport], kinds: Sequence[str]) -> list[Layers]:
    """Layers that are alike and fared alike. Those that were left come first."""
    groups = _group(layers, lambda x: (x.kind, x.status, x.description, x.operator, _cause(x)))
    return sorted(groups, key=lambda group: (_ORDER.index(group[0].status), kinds.index(group[0].kind)))


def common_name(group: Weights | Layers | Matrices) -> str:
    """A `*` stands for the numbers in which their names differ."""
    names = [each.node if isinstance(each, LayerReport) else each.name for each in group]
    if len({_masked(name) for name in names}) > 1:
        return f"{names[0]}, ..."
    pieces = zip(*(_NUMBER.split(name) for name in names), strict=True)
    return "".join(piece[0] if len(set(piece)) == 1 else "*" for piece in pieces)


def models(report: Report | FolderReport) -> tuple[Report, ...]:
    return (report,) if isinstance(report, Report) else report.models


def total(folder: Report | FolderReport) -> Report:
    """A folder's models as one, for the figures that add up."""
    if isinstance(folder, Report):
        return folder
    models = folder.models
    first = models[0] if models else Report(None, None, "", None, (), {}, {}, 0, 0)
    needs = [model.runtime_version for model in models if model.runtime_version]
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
        runtime_version=max(needs, key=lambda need: [*map(int, _NUMBER.findall(need))], default=None),
        notes=folder.notes,
        storage=Storage(
            *map(sum, zip(*(astuple(model.storage or Storage()) for model in models), strict=True))
        ),
        matrices=tuple(matrix for model in models for matrix in model.matrices),
        suggestions=(),
        library=next((model.library for model in models if model.library), None),
        calibration=next((model.calibration for model in models if model.calibration), None),
        loss=None,
        fast=tuple(dict.fromkeys(flag for model in models for flag in model.fast)),
    )


def fault_index(weight: WeightReport) -> int | None:
    """The place in the chain of the step at fault, if it is on the chain."""
    if weight.reason is None or not weight.reason.node:
        return None
    return next((i for i, step in enumerate(weight.chain) if step.name == weight.reason.node), None)


def abridged(steps: Sequence[Step], fault: int | None, most: int) -> list[tuple[Step, bool] | int]:
    """Each step to show, with whether it is at fault, and the length of each run that is left out.

    The ends always stay: they say how the codes are stored, and how they are scaled and read.
    """
    middle = range(most // 3, len(steps) - (most - most // 3))
    shown: list[tuple[Step, bool] | int] = []
    for is_hidden, places in groupby(range(len(steps)), lambda place: place in middle and place != fault):
        run = [(steps[place], place == fault) for place in places]
        shown += [len(run)] if is_hidden and len(run) > 1 else run
    return shown


def _cause(item: WeightReport | LayerReport) -> Hashable:
    return item.reason and (item.reason.code, _gist(item.reason.message))


def _alike(pairs: Iterable[tuple[str, T]]) -> list[tuple[str, tuple[T, ...]]]:
    groups = _group(pairs, lambda pair: _gist(pair[0]))
    return [(group[0][0], tuple(item for _, item in group)) for group in groups]


def _gist(message: str) -> str:
    """Messages quote names and sizes, which differ between layers that fare alike."""
    return _masked(re.sub(r"(?<!\w)'[^']*'", "''", message)).replace("0.0", "0")


def _masked(text: str) -> str:
    return _NUMBER.sub("0", text)


def _group(items: Iterable[T], key: Callable[[T], Hashable]) -> list[tuple[T, ...]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return [tuple(group) for group in groups.values()]
