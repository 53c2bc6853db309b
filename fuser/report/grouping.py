"""Gather a model's repeated layers, so that a report shows each kind of chain once."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TypeVar

from fuser.results.report import LayerReport, Matrix, Step, WeightReport

T = TypeVar("T")
Weights = tuple[WeightReport, ...]
Layers = tuple[LayerReport, ...]

_NUMBER = re.compile(r"(\d+)")
_ORDER = ("left", "fused", "rewritten", "kept")


@dataclass(frozen=True)
class WeightGroup:
    """Weights of one shape. In `name`, a `*` stands for the numbers in which their names differ."""

    name: str
    weights: Weights


@dataclass(frozen=True)
class MatrixGroup:
    """Those of one type and shape that the same operators read."""

    name: str
    members: tuple[Matrix, ...]

    @property
    def bytes(self) -> int:
        return sum(matrix.bytes for matrix in self.members)

    @property
    def tensor(self) -> str:
        return f"{self.members[0].dtype}[{','.join(map(str, self.members[0].shape))}]"

    @property
    def readers(self) -> str:
        return ", ".join(self.members[0].readers) or "nothing"


def by_chain(weights: Iterable[WeightReport]) -> list[Weights]:
    """Weights whose operators, types and outcome are the same, whatever their shapes. Refusals first."""

    def kind(weight: WeightReport) -> Hashable:
        before, after = ((step.op, step.dtype) for step in weight.chain), (step.op for step in weight.result)
        form = weight.bits, weight.zero_point, weight.proof, weight.accuracy, weight.moves
        fate = weight.status, weight.from_float, weight.integer_kernel
        return fate, tuple(before), tuple(after), form, _cause(weight), fault_index(weight)

    return sorted(_group(weights, kind), key=lambda group: _ORDER.index(group[0].status))


def by_reason(weights: Iterable[WeightReport]) -> list[Weights]:
    """The weights that were left, by cause, the most frequent first."""
    return sorted(_group((weight for weight in weights if weight.reason), _cause), key=len, reverse=True)


def by_warning(weights: Iterable[WeightReport]) -> list[tuple[str, Weights]]:
    """Each warning as its first weight has it, and all the weights that have one like it."""
    pairs = ((warning, weight) for weight in weights for warning in weight.warnings)
    groups = _group(pairs, lambda pair: _masked(pair[0]).replace("0.0", "0"))
    return [(group[0][0], tuple(weight for _, weight in group)) for group in groups]


def by_name(weights: Sequence[WeightReport], most: int) -> list[WeightGroup]:
    """By name and shape, or by shape alone where that would give more than `most` rows."""
    groups = _group(weights, lambda weight: (_masked(weight.name), weight.k, weight.n, weight.block_size))
    if len(groups) > most:
        groups = _group(weights, lambda weight: (weight.k, weight.n, weight.block_size))
    return [WeightGroup(common_name(group), group) for group in groups]


def by_shape(matrices: Iterable[Matrix]) -> list[MatrixGroup]:
    """The most bytes first."""
    groups = _group(matrices, lambda matrix: (matrix.dtype, matrix.shape, matrix.readers))
    named = (MatrixGroup(common_pattern([each.name for each in group]), group) for group in groups)
    return sorted(named, key=lambda group: -group.bytes)


def by_outcome(layers: Iterable[LayerReport], kinds: Sequence[str]) -> list[Layers]:
    """Layers that are alike and fared alike. Those that were left come first."""
    groups = _group(layers, lambda x: (x.kind, x.status, x.description, x.operator, _cause(x)))
    return sorted(groups, key=lambda group: (_ORDER.index(group[0].status), kinds.index(group[0].kind)))


def common_name(weights: Sequence[WeightReport]) -> str:
    return common_pattern([weight.name for weight in weights])


def common_pattern(names: Sequence[str]) -> str:
    if len({_masked(name) for name in names}) > 1:
        return f"{names[0]}, ..."
    pieces = zip(*(_NUMBER.split(name) for name in names), strict=True)
    return "".join(piece[0] if len(set(piece)) == 1 else "*" for piece in pieces)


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
    """Messages quote names and sizes, which differ between layers that fail alike."""
    if item.reason is None:
        return None
    return item.reason.code, _masked(re.sub(r"(?<!\w)'[^']*'", "''", item.reason.message))


def _masked(text: str) -> str:
    return _NUMBER.sub("0", text)


def _group(items: Iterable[T], key: Callable[[T], Hashable]) -> list[tuple[T, ...]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return [tuple(group) for group in groups.values()]
