"""The cos and sin tables of a rotary. Their values stay outside the fused node, however they are computed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from matchers.graph.ops import op_of, operands
from matchers.layers.activation.curves import OPERATORS
from matchers.layers.analysis import Analysis
from matchers.layers.named_axes import Atom, NamedTensor, broadcast, flat, new_axis, step_back
from matchers.lazy.expr import Array

_POINTWISE = OPERATORS.keys() | {"Cos", "Sin"}
_DEEPEST = 24
_LARGEST_TABLE = 1 << 25


@dataclass(frozen=True, eq=False)
class Table:
    """`concat(parts)[..., entries] * signs`"""

    parts: Sequence[tuple[ir.Value, int]]
    """Each with the number of its last axes that are taken as one. The axes before are the same in all."""
    entries: Array
    signs: Array
    repeats: bool = False
    """The value has each entry twice, and only the first of each is taken."""


def halved(analysis: Analysis, table: Table, interleaved: bool) -> Table | None:
    """One entry for each pair, if both members of a pair are sure to have the same."""
    entries, signs = (
        x.reshape(-1, 2).T if interleaved else x.reshape(2, -1) for x in (table.entries, table.signs)
    )
    if not np.array_equal(*signs) or not (np.array_equal(*entries) or _repeats(analysis, table, interleaved)):
        return None
    return replace(table, entries=entries[0], signs=signs[0], repeats=not np.array_equal(*entries))


def _repeats(analysis: Analysis, table: Table, interleaved: bool) -> bool:
    (value, tail), *others = table.parts
    dims, width = analysis.dims(value), len(table.entries)
    if not dims or others or tail != 1 or not np.array_equal(table.entries, np.arange(dims[-1])):
        return False
    member, pairs = Atom(2), new_axis(width // 2)
    last = (*pairs, member) if interleaved else (member, *pairs)
    return _is_even_along(
        analysis, NamedTensor(value, [*map(new_axis, dims[:-1]), last]), member, _DEEPEST, {}
    )


def _is_even_along(
    analysis: Analysis, tensor: NamedTensor, atom: Atom, depth: int, seen: dict[object, bool]
) -> bool:
    """Whether the value is the same all along an atom, for all inputs."""
    atoms = tensor.atoms
    if atom not in atoms:
        return True
    key = tensor.value, tuple(atoms[: atoms.index(atom)])
    if key not in seen:
        if (array := analysis.constant(tensor.value, _LARGEST_TABLE)) is not None:
            lanes = np.moveaxis(array.reshape([each.size for each in atoms]), atoms.index(atom), 0)
            seen[key] = bool(np.array_equal(lanes[0], lanes[1]))
        else:
            sources = _sources(analysis, tensor, atom) if depth else None
            seen[key] = sources is not None and all(
                _is_even_along(analysis, x, atom, depth - 1, seen) for x in sources
            )
    return seen[key]


def _sources(analysis: Analysis, tensor: NamedTensor, atom: Atom) -> list[NamedTensor] | None:
    """The inputs of the value's node, if that treats all places along the atom alike."""
    if (moved := step_back(analysis, tensor)) is not None:
        return [moved]
    node = tensor.value.producer()
    if node is None:
        return None
    op, inputs = op_of(node), operands(node)
    if op in _POINTWISE:
        views = [broadcast(tensor.view, analysis.dims(value)) for value in inputs]
        return [NamedTensor(*pair) for pair in zip(inputs, views, strict=True)] if None not in views else None  # type: ignore[arg-type]
    # Rows that are picked from a table, by position. The atom must lie on an axis after theirs.
    dims = analysis.dims(inputs[0]) if inputs else None
    if dims is None or op not in ("Gather", "Slice"):
        return None
    cut = [node.attributes.get_int("axis", 0)] if op == "Gather" else analysis.ints(node, 3)
    kept = len(dims) - 1 - max(axis % len(dims) for axis in cut) if cut else 0
    if not kept or atom not in flat(*tensor.view[-kept:]):
        return None
    return [NamedTensor(inputs[0], [*map(new_axis, dims[:-kept]), *tensor.view[-kept:]])]
