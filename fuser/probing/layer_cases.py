"""Which layers the probe tries. Every operator of the registry that we write is among them."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fuser.formats import DOMAIN
from fuser.operators.operator import LayerOperator
from fuser.registry import OPERATORS
from fuser.targets import STANDARD_ATTENTION, LayerForm
from fuser.targets.forms import TRAITS

WRITTEN = {
    operator.name: operator
    for operator in OPERATORS.values()
    if isinstance(operator, LayerOperator) and operator.domain != DOMAIN and operator.emit is not None
}
_DTYPES = ("float32", "float16")
_BY_KIND = {
    "attention": tuple(trait for trait in TRAITS if trait not in ("shared_cache", "many_queries")),
    "rotary": ("interleaved", "partial", "odd_size"),
    "norm": ("bias", "odd_size"),
    "activation": (),
}
_IMPLIED = {
    "head_bias": "bias",
    "guard": "keep",
    "window": "causal",
    "interleaved": "rotary",
    "partial": "rotary",
}
_SHARING = frozenset({"cache", "shared_cache", "causal"})
_DECODER = ("grouped", "cache", "bias", "rotary")


def kind_of(operator: str) -> str:
    return "attention" if operator == STANDARD_ATTENTION else WRITTEN[operator].kind


def base_layer(operator: str, dtype: str) -> LayerForm:
    """The plainest layer for which the operator is written."""
    return LayerForm(operator, dtype, _SHARING if operator == "GroupQueryAttention" else frozenset())


def base_layers() -> list[LayerForm]:
    return [base_layer(name, dtype) for name in (*WRITTEN, STANDARD_ATTENTION) for dtype in _DTYPES]


def layer_variations(base: LayerForm) -> Iterator[LayerForm]:
    """The base with one more trait."""
    return (_with(base, [trait]) for trait in _BY_KIND[kind_of(base.operator)])


def layer_mixtures(base: LayerForm, working: Sequence[LayerForm], count: int) -> Iterator[LayerForm]:
    """The layer of a usual decoder, and others. Each mixes traits that work alone."""
    traits = [trait for trait in _BY_KIND[kind_of(base.operator)] if _with(base, [trait]) in working]
    yield _with(base, [trait for trait in _DECODER if trait in traits])
    # A trait may select another kernel, and kernels differ most on a row that sees no key.
    yield from (_with(base, [trait, "guard"]) for trait in traits if "guard" in traits)
    rng = random.Random(f"{base.operator} {base.dtype}")
    for _ in range(count):
        yield _with(base, [trait for trait in traits if rng.random() < 0.5])


def with_many_queries(base: LayerForm) -> LayerForm:
    return _with(base, ["many_queries"] if kind_of(base.operator) == "attention" else [])


def without(form: LayerForm, trait: str) -> LayerForm:
    """The form less one trait, unless its operator or another of its traits calls for that."""
    return _with(base_layer(form.operator, form.dtype), sorted(form.traits - {trait}))


def _with(base: LayerForm, traits: Sequence[str]) -> LayerForm:
    implied = [
        _IMPLIED[trait] for trait in traits if trait in _IMPLIED and kind_of(base.operator) == "attention"
    ]
    return replace(base, traits=base.traits.union(traits, implied))
