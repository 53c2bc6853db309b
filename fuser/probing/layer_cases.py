"""Which layers the probe tries. Every operator of the registry that we write is among them."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fuser.registry import KINDS
from fuser.targets import LayerForm

WRITTEN = {operator.name: operator for kind in KINDS for operator in kind.stock if operator.emit is not None}
KIND_OF = {
    name: kind
    for kind in KINDS
    for name in (*(operator.name for operator in kind.stock if operator.emit), *kind.probe.standard)
}
"""By each name under which a profile may let a layer be written."""
_DTYPES = ("float32", "float16")


def base_layer(operator: str, dtype: str) -> LayerForm:
    """The plainest layer for which the operator is written."""
    return LayerForm(operator, dtype, KIND_OF[operator].probe.required.get(operator, frozenset()))


def base_layers() -> list[LayerForm]:
    return [base_layer(name, dtype) for name in KIND_OF for dtype in _DTYPES]


def layer_variations(base: LayerForm) -> Iterator[LayerForm]:
    """The base with one more trait."""
    return (_with(base, [trait]) for trait in KIND_OF[base.operator].probe.traits)


def layer_mixtures(base: LayerForm, working: Sequence[LayerForm], count: int) -> Iterator[LayerForm]:
    """The layer of a usual decoder, and others. Each mixes traits that work alone."""
    cases = KIND_OF[base.operator].probe
    traits = [trait for trait in cases.traits if _with(base, [trait]) in working]
    yield _with(base, [trait for trait in cases.usual if trait in traits])
    yield from (
        _with(base, [trait, other]) for other in cases.beside_each if other in traits for trait in traits
    )
    rng = random.Random(f"{base.operator} {base.dtype}")
    for _ in range(count):
        yield _with(base, [trait for trait in traits if rng.random() < 0.5])


def with_many_queries(base: LayerForm) -> LayerForm:
    return _with(base, KIND_OF[base.operator].probe.long_input)


def without(form: LayerForm, trait: str) -> LayerForm:
    """The form less one trait, unless its operator or another of its traits calls for that."""
    return _with(base_layer(form.operator, form.dtype), sorted(form.traits - {trait}))


def _with(base: LayerForm, traits: Sequence[str]) -> LayerForm:
    implied = KIND_OF[base.operator].probe.implied
    return replace(base, traits=base.traits.union(traits, (implied[x] for x in traits if x in implied)))
