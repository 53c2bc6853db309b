"""Which atoms are the batch, the heads, the tokens and the features.

Whether an atom is in the queries, the keys or both settles what it does. Batch against heads, and tokens
against the heads of a group, is a free choice: any gives the same result, and the natural one moves no data.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from matchers.layers.attention.core import Core
from matchers.layers.named_axes import Atom, Axis, Placed, View, flat


@dataclass(frozen=True)
class Roles:
    batch: Axis
    kv_heads: Axis
    group: Axis
    """The query heads that read one key head."""
    tokens: Axis
    features: Axis
    value_features: Axis

    @property
    def heads(self) -> Axis:
        return (*self.kv_heads, *self.group)

    def queries(self) -> list[View]:
        return _layouts(self.batch, self.heads, self.tokens, self.features)

    def keys(self, positions: Axis) -> list[View]:
        return _layouts(self.batch, self.kv_heads, positions, self.features)

    def values(self, positions: Axis) -> list[View]:
        return _layouts(self.batch, self.kv_heads, positions, self.value_features)

    def result(self) -> View:
        return _layouts(self.batch, self.heads, self.tokens, self.value_features)[0]


def _layouts(batch: Axis, heads: Axis, positions: Axis, features: Axis) -> list[View]:
    """The two in which a fused node takes an operand."""
    return [(batch, positions, (*heads, *features)), (batch, heads, positions, features)]


def find_roles(
    core: Core,
    queries: Sequence[Placed],
    keys: Sequence[Placed],
    values: Sequence[Placed],
    results: Sequence[Placed],
) -> Roles:
    """Each sequence follows one tensor away from the core."""
    summed = set(flat(core.features))
    scored = {*core.query.atoms, *core.key.atoms}
    in_keys = {*keys[-1].atoms, *values[-1].atoms}
    order = dict.fromkeys([*queries[-1].atoms, *keys[-1].atoms, *core.result.atoms, *flat(core.features)])
    features = [atom for atom in order if atom in summed]
    value_features = [
        atom
        for atom in dict.fromkeys([*values[-1].atoms, *core.result.atoms])
        if atom in core.result.atoms and atom not in scored
    ]
    outer = [atom for atom in order if atom in scored and atom in core.result.atoms]
    shared, own = [atom for atom in outer if atom in in_keys], [atom for atom in outer if atom not in in_keys]

    every_axis = [flat(axis) for placed in (*queries, *keys, *values, *results) for axis in placed.view]

    def beside(others: Sequence[Atom], among: Sequence[Atom]) -> list[Atom]:
        """Those of a fixed size that share an axis with one of the others, in any of the tensors."""
        near = {atom for axis in every_axis if not set(axis).isdisjoint(others) for atom in axis}
        return [atom for atom in among if atom in near and isinstance(atom.size, int)]

    leading = flat(*keys[-1].view[:1])
    inner = [*features, *value_features]
    kv_heads = beside(inner, shared) or [x for x in shared if isinstance(x.size, int) and x not in leading]
    group = (
        beside(inner, own)
        or beside(kv_heads, own)
        or [
            atom
            for atom in own[:-1]
            if isinstance(atom.size, int) and atom not in flat(*queries[-1].view[:1])
        ]
    )
    batch = [atom for atom in shared if atom not in kv_heads]
    return Roles(
        batch, kv_heads, group, [atom for atom in own if atom not in group], features, value_features
    )
