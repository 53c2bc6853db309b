"""Chooses the form of a node that reads tensors as the model has them: graph inputs, or its own."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from fuser.contracts.backend import Backend
from fuser.kernels.tiled import holds
from fuser.operators.lowbit.packed import Packed, with_blocks
from fuser.targets import Form, Profile
from fuser.weights.fitting.recipes import block_choices, round_up
from matchers.graph.refusals import Refusal
from matchers.weights.inputs import FedWeight, Feed


def fit_wired(
    weight: FedWeight | Packed, wanted: Form, target: Backend, obstacle: str | None
) -> tuple[Form, Backend]:
    """The first form that is allowed, and by which backend. Tiling needs values, so it falls back."""
    if isinstance(weight, Packed) and weight.tiled:
        if not target.weights.owns(weight):
            raise Refusal("target", None, f"only the fuser target runs it, and {obstacle}")
        return weight.form, target
    backend = target.fallback or target
    profile = backend.profile
    forms = _node_forms(weight, wanted) if isinstance(weight, Packed) else _fed_forms(weight, wanted, profile)
    for form in forms:
        if profile.rejects(form) is None:
            return form, backend
    raise Refusal("target", None, f"{profile.rejects(forms[-1])}, and {obstacle}")


def ranks_fit(packed: Packed, profile: Profile) -> bool:
    if packed.repair:
        return False
    return packed.form.op == "gather" or (
        packed.scales_rank in (None, *profile.scales_ranks)
        and packed.zero_point_rank in (None, *profile.zero_point_ranks)
    )


def _node_forms(packed: Packed, wanted: Form) -> list[Form]:
    """The weight's bytes stay as they are, but the level and the place of the bias can change."""
    form = packed.form
    if not packed.editable:
        return [form]
    options = product((wanted.accuracy, "exact"), (form.bias, False))
    return [replace(form, accuracy=accuracy, bias=bias) for accuracy, bias in options]


def _fed_forms(weight: FedWeight, wanted: Form, profile: Profile) -> list[Form]:
    """Those nearest to the inputs' own come first, since any other is repacked on every run."""
    parts = {"b": weight.codes, "scales": weight.scale, "zero_points": weight.zero}
    variable = frozenset(name for name, part in parts.items() if isinstance(part, Feed))
    base = replace(wanted, bits=weight.bits, variable=variable)
    forms = [
        replace(with_blocks(base, weight.k, block), zero_point=zero, dtype=dtype, bias=bias, accuracy=mode)
        for mode in dict.fromkeys((wanted.accuracy, "exact"))
        for block in _blocks(weight, profile)
        for zero in _zero_points(weight)
        for dtype in _types(weight, wanted.dtype, zero)
        for bias in dict.fromkeys((wanted.bias, False))
    ]
    if not forms:
        raise Refusal("input-layout", None, f"groups of {weight.group} in a graph input fit no block size")
    return forms


def _blocks(weight: FedWeight, profile: Profile) -> list[int]:
    stored = weight.codes.columns if isinstance(weight.codes, Feed) else weight.k
    choices = block_choices(profile, weight.group, weight.k)
    usable = [choice for choice in choices if weight.group >= weight.k or weight.group % choice[0] == 0]
    ranked = sorted(
        usable, key=lambda c: (weight.group >= weight.k and round_up(weight.k, c[0]) != stored, c[1])
    )
    return [size for size, _ in ranked]


def _zero_points(weight: FedWeight) -> Iterator[str]:
    zero = weight.zero
    if isinstance(zero, Feed):
        if zero.bits is not None and 0 <= zero.shift <= 2**weight.bits - 2**zero.bits:
            yield "packed"
    else:
        if (zero == 2 ** (weight.bits - 1)).all():
            yield "none"
        if np.isin(zero, np.arange(2**weight.bits)).all():
            yield "packed"
    yield "float"


def _types(weight: FedWeight, own: str, zero_point: str) -> Iterator[str]:
    floats = [weight.scale, weight.zero] if zero_point == "float" else [weight.scale]
    if all(
        (part.bits is not None or (part.value.dtype == weight.dtype and not part.shift))
        if isinstance(part, Feed)
        else holds(own, part)
        for part in floats
    ):
        yield own
    yield "float32"
