"""Follows a recipe: from a weight to the tensors that its node reads."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fuser.contracts.weights import Packing, WeightBackend
from fuser.formats import pack_bits
from fuser.operators.lowbit.packed import Arrays, spooled
from fuser.storage.spool import Spool
from fuser.weights.fitting.recipes import Recipe, round_up
from fuser.weights.fitting.respelling import float_zero_points
from matchers.lazy.evaluate import slabs
from matchers.lazy.expr import Array
from matchers.weights.weight import Weight, per_column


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
