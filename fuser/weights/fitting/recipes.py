"""The ways to write one weight for one target, cheapest first."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import log2, sqrt
from typing import NamedTuple

import numpy as np

from fuser.contracts.weights import WeightBackend
from fuser.formats import BITS
from fuser.targets import Form, Profile
from fuser.weights.fitting.respelling import (
    IntegerZeroPoints,
    codebook_zero_points,
    float_zero_points,
    integer_zero_points,
)
from matchers.graph.refusals import Refusal
from matchers.weights.weight import EPSILON, Match

# In the profile's unit, a float32 MatMul's time. They rank recipes whose kernels cost about the same.
_DRAWBACK = 0.02
_OTHER_TYPE = 0.5
_TIE = 0.001


@dataclass(frozen=True, eq=False)
class Recipe:
    form: Form
    """Of the node. Its type is float32 where the activations' own would round a scale."""
    zero_points: IntegerZeroPoints | None
    """None for float zero points. A residue becomes a small product over the activations' group sums."""
    stride: int
    """Columns of the node per group of the weight. More than the group where that is padded to blocks."""
    k: int
    """Columns of the node, in one plane."""
    planes: bool = False
    """8-bit codes as two 4-bit planes along K, the high one first, against the activations twice."""
    cost: float = 0.0
    """Time at one row, in the profile's unit."""
    rank: float = 0.0

    @property
    def is_corrected(self) -> bool:
        return self.zero_points is not None and self.zero_points.residue is not None


class _Encoding(NamedTuple):
    """The part of a recipe that does not depend on the block size."""

    form: Form
    zero_points: IntegerZeroPoints | None
    penalty: float
    planes: bool = False


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def block_choices(profile: Profile, group: int, k: int) -> list[tuple[int, float]]:
    """Block sizes that can hold groups of `group`, each with a small penalty for straying from the ideal."""
    single = group >= k
    ideal = min(profile.preferred_block_size, max(16, 1 << (k - 1).bit_length())) if single else group
    sizes = [size for size in profile.block_sizes if single or group % size == 0]
    sizes = sizes or [size for size in profile.block_sizes if round_up(group, size) <= 2 * group]
    return [(size, _TIE * abs(log2(size / ideal))) for size in sizes]


def find_recipes(match: Match, wanted: Form, backend: WeightBackend) -> list[Recipe]:
    """`wanted` gives the operator, the accuracy and whether there is a bias. Raises if nothing fits."""
    profile = backend.profile
    recipes = sorted(_candidates(match, wanted, backend), key=lambda recipe: recipe.rank)
    allowed = [recipe for recipe in recipes if profile.rejects(recipe.form) is None]
    if not recipes:
        raise Refusal("target", None, f"{profile.name} has no block size for groups of {match.weight.group}")
    if not allowed:
        raise Refusal("target", None, str(profile.rejects(recipes[0].form)))
    return allowed


def _candidates(match: Match, wanted: Form, backend: WeightBackend) -> Iterator[Recipe]:
    weight, profile = match.weight, backend.profile
    groups = weight.scale.shape[1]
    blocks = block_choices(profile, weight.group, weight.k)
    encodings = (_encodings if weight.table is None else _codebook_encodings)(match, wanted, backend)
    whole_blocks = weight.table is not None and backend.codebook_in_whole_blocks
    for (form, zeros, penalty, planes), (block, strayed) in product(encodings, blocks):
        stride = round_up(min(weight.group, weight.k), block)
        k = (groups - 1) * stride + weight.k - (groups - 1) * weight.group
        whole = round_up(k, block)
        # Two planes always have an even number of blocks between them.
        lengths = (whole,) if planes or whole_blocks else dict.fromkeys((k, whole, round_up(k, 2 * block)))
        for columns, bias in product(lengths, {form.bias, False}):
            padded = round_up(columns, block)
            odd = not planes and padded // block % 2 == 1
            node = replace(form, block_size=block, bias=bias, partial_block=columns != padded, odd_blocks=odd)
            recipe = Recipe(node, zeros, stride, columns, planes)
            drawbacks = (columns != weight.k) + (bias != wanted.bias) + planes + 3 * recipe.is_corrected
            cost = (
                profile.cost(node) * padded / weight.k * (1 + planes)
                + recipe.is_corrected * groups / weight.k
            )
            # Costs are measured on cached weights, and wider codes also take bandwidth.
            widening = sqrt(max(1, node.bits / weight.bits))
            rank = cost * widening + _DRAWBACK * drawbacks + penalty + strayed
            yield replace(recipe, cost=cost, rank=rank)


def _codebook_encodings(match: Match, wanted: Form, backend: WeightBackend) -> Iterator[_Encoding]:
    assert match.weight.table is not None
    nearest = backend.codebook_form(replace(wanted, bits=4, zero_point="none"), match.weight.table)
    for dtype in dict.fromkeys((nearest.dtype, "float32")):
        penalty = _OTHER_TYPE * (dtype != wanted.dtype)
        yield _Encoding(replace(nearest, dtype=dtype), codebook_zero_points(match.weight), penalty)


def _encodings(match: Match, wanted: Form, backend: WeightBackend) -> Iterator[_Encoding]:
    """For every width and type that loses nothing."""
    weight, own, profile = match.weight, wanted.dtype, backend.profile
    epsilon = EPSILON[match.precision]
    floats = float_zero_points(weight)
    for dtype in dict.fromkeys((own, "float32")):
        penalty = _OTHER_TYPE * (dtype != own)
        if not backend.keeps_exactly(weight.scale, dtype):
            continue
        fitted = False
        for bits in BITS:
            form = replace(wanted, bits=bits, dtype=dtype)
            # Finding zero points for a wider type takes a pass over the codes, and 8 bits are never faster.
            if bits < weight.bits or (bits == 8 and fitted):
                continue
            zeros = integer_zero_points(weight, bits, epsilon)
            if zeros.is_symmetric(bits):
                yield _Encoding(replace(form, zero_point="none"), zeros, penalty)
            elif "packed" not in profile.matmul.zero_points:
                centred = integer_zero_points(weight, bits, epsilon, centred=True)
                yield _Encoding(replace(form, zero_point="none"), centred, penalty)
            yield _Encoding(replace(form, zero_point="packed"), zeros, penalty + _TIE)
            if weight.bits == 8 and wanted.op == "matmul" and backend.keeps_exactly(weight.scale * 16, dtype):
                yield _Encoding(replace(form, bits=4, zero_point="packed"), zeros, penalty, planes=True)
            if np.isfinite(floats).all() and backend.keeps_exactly(floats, dtype):
                yield _Encoding(replace(form, zero_point="float"), None, penalty + 2 * _TIE)
            plainest = replace(form, block_size=profile.block_sizes[0], zero_point="packed", bias=False)
            fitted |= zeros.residue is None and profile.rejects(plainest) is None
