"""Chooses the form of a node whose weight comes, in part or whole, from graph inputs."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fuser.formats.tiled import holds
from fuser.operators.lowbit.packed import DTYPE_NAMES
from fuser.passes.weights.fitting.recipes import block_choices, round_up
from fuser.targets import Form, Profile
from matchers.graph.refusals import Refusal
from matchers.weights.inputs import FedWeight, Feed


def fit_inputs(weight: FedWeight, wanted: Form, profile: Profile) -> Form:
    """The form nearest to the inputs' own: any other is repacked on every run."""
    parts = {"b": weight.codes, "scales": weight.scale, "zero_points": weight.zero}
    variable = frozenset(name for name, part in parts.items() if isinstance(part, Feed))
    base = replace(wanted, bits=weight.bits, variable=variable)
    if base.dtype == "float64":
        raise Refusal("unsupported-type", None, "no low-bit operator computes in float64")
    forms = [
        replace(
            base,
            block_size=block,
            partial_block=weight.k % block != 0,
            zero_point=zero,
            dtype=dtype,
            bias=bias,
            accuracy=accuracy,
        )
        for accuracy in dict.fromkeys((wanted.accuracy, "exact"))
        for block in _blocks(weight, profile)
        for zero in _zero_points(weight)
        for dtype in _types(weight, zero)
        for bias in dict.fromkeys((wanted.bias, False))
    ]
    if not forms:
        raise Refusal("input-layout", None, f"groups of {weight.group} in a graph input fit no block size")
    for form in forms:
        if profile.rejects(form) is None:
            return form
    raise Refusal("target", None, str(profile.rejects(forms[-1])))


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


def _types(weight: FedWeight, zero_point: str) -> Iterator[str]:
    own = DTYPE_NAMES[weight.dtype]
    floats = [weight.scale, weight.zero] if zero_point == "float" else [weight.scale]
    if all(
        (part.bits is not None or (part.value.dtype == weight.dtype and not part.shift))
        if isinstance(part, Feed)
        else holds(own, part)
        for part in floats
    ):
        yield own
    yield "float32"
