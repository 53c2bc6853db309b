"""The ways to write one weight for one target, cheapest first, and the tensors that each gives."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import log2, sqrt
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fuser.contracts.weights import Packing, WeightBackend
from fuser.formats import ALL_BITS, BITS, pack_bits
from fuser.operators.lowbit.packed import Arrays, spooled
from fuser.storage.spool import Spool
from fuser.targets import Form, Profile
from fuser.weights.fitting.respelling import (
    IntegerZeroPoints,
    codebook_zero_points,
    float_zero_points,
    integer_zero_points,
)
from matchers.graph.refusals import Refusal
from matchers.lazy.evaluate import slabs
from matchers.lazy.expr import Array
from matchers.weights.weight import EPSILON, Match, Weight, per_column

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
    sizes = [size for size, _ in block_choices(profile, weight.group, weight.k)]
    for dtype in dict.fromkeys((own, "float32")):
        penalty = _OTHER_TYPE * (dtype != own)
        if not backend.keeps_exactly(weight.scale, dtype):
            continue
        fitted = False
        for bits in BITS if weight.bits in BITS else ALL_BITS:
            form = replace(wanted, bits=bits, dtype=dtype)
            # Finding zero points for a wider type takes a pass over the codes, and only 4 bits may be faster.
            if bits < weight.bits or (bits > 4 and fitted):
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
            plainest = (replace(form, block_size=size, zero_point="packed", bias=False) for size in sizes)
            fitted |= zeros.residue is None and not all(map(profile.rejects, plainest))


def pack(weight: Weight, recipe: Recipe, backend: WeightBackend, spool: Spool) -> Packing:
    form, places = recipe.form, _places(weight, recipe)
    columns = np.full(recipe.k, weight.k)
    columns[places] = np.arange(weight.k) if weight.order is None else weight.order
    codebook = None if weight.table is None else tuple(weight.table.tolist())
    arrays = Arrays(_codes(weight, recipe, places), *_parameters(weight, recipe))
    storage = backend.store(arrays, form, recipe.k * (1 + recipe.planes), codebook, spool)
    correction = None
    if recipe.zero_points is not None and recipe.zero_points.residue is not None:
        correction = spooled(
            spool, _widened(recipe.zero_points.residue, -(-recipe.k // recipe.stride), "constant").T
        )
    moves = (*([backend.describe_codebook(form)] if codebook else []), *_moves(weight, recipe))
    shape = (weight.n, weight.k, columns, recipe.planes, recipe.stride)
    return Packing(form, *shape, recipe.cost, moves, storage, correction, codebook)


def _places(weight: Weight, recipe: Recipe) -> NDArray[np.int64]:
    """The node's column for each column of the codes."""
    group, within = np.divmod(np.arange(weight.k), weight.group)
    return np.asarray(group * recipe.stride + within)


def _codes(weight: Weight, recipe: Recipe, places: NDArray[np.int64]) -> NDArray[np.uint8]:
    bits, block = recipe.form.bits, recipe.form.block_size
    width = round_up(recipe.k, block)
    shift = None if recipe.zero_points is None else recipe.zero_points.shift
    packed = np.empty((weight.n, width * (1 + recipe.planes) * bits // 8), np.uint8)
    for window in slabs(weight.n, width):
        codes = window.of(weight.codes)
        if shift is not None:
            codes = codes + per_column(window.of(shift).astype(np.uint8), weight.group, weight.k)
        if width != weight.k:
            spread = np.zeros((len(codes), width), np.uint8)
            spread[:, places if places[-1] >= weight.k else slice(weight.k)] = codes
            codes = spread
        window.of(packed)[...] = pack_bits(
            np.hstack([codes >> 4, codes & 15]) if recipe.planes else codes, bits
        )
    return packed.reshape(weight.n, -1, block * bits // 8)


def _parameters(weight: Weight, recipe: Recipe) -> tuple[Array, Array | None]:
    """Scales, and zero points as the node takes them, one per block."""
    form = recipe.form
    blocks = -(-recipe.k // form.block_size)

    def per_block(values: Array) -> Array:
        repeats = recipe.stride // form.block_size
        return _widened(values if repeats == 1 else per_column(values, repeats, blocks), blocks, "edge")

    scales = per_block(weight.scale)
    if recipe.zero_points is None:
        return scales, per_block(float_zero_points(weight))
    zeros = per_block(recipe.zero_points.zero)
    if recipe.planes:
        scales, zeros = np.hstack([scales * 16, scales]), np.hstack([zeros >> 4, zeros & 15])
    return scales, None if form.zero_point == "none" else pack_bits(zeros, form.bits)


def _widened(values: Array, columns: int, mode: Literal["constant", "edge"]) -> Array:
    """With columns for a last block that is only padding."""
    spare = columns - values.shape[1]
    return np.pad(values, [(0, 0), (0, spare)], mode) if spare else values


def _moves(weight: Weight, recipe: Recipe) -> tuple[str, ...]:
    form, single, zeros = recipe.form, weight.group >= weight.k, recipe.zero_points
    spelled_out = zeros is not None and not recipe.planes and zeros.is_symmetric(form.bits)
    moves = {
        "inputs reordered so that each scale's group is contiguous": weight.order is not None,
        f"{weight.bits}-bit codes stored in {form.bits} bits": form.bits > weight.bits,
        "8-bit codes split into two 4-bit halves, which run faster": recipe.planes,
        f"each column's scale repeated for blocks of {form.block_size}": single
        and weight.k > form.block_size,
        f"groups of {weight.group} split into blocks of {form.block_size}": not single
        and recipe.stride == weight.group != form.block_size,
        f"groups of {weight.group} padded with zeros to {recipe.stride}": not single
        and recipe.stride != weight.group,
        f"inputs padded with zeros to {recipe.k}": recipe.k > weight.k
        and (single or recipe.stride == weight.group),
        "zero points made integers, with a small MatMul for the rest": recipe.is_corrected
        and weight.table is None,
        "offsets added by a small MatMul": recipe.is_corrected and weight.table is not None,
        "default zero point stored explicitly": spelled_out and form.zero_point == "packed",
    }
    return tuple(move for move, made in moves.items() if made)
