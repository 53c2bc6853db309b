"""Follows a recipe: from a weight to the tensors that its node reads."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from fuser.bitpack import pack_bits
from fuser.formats.bnb4 import swap_nibbles
from fuser.formats.tiled import TileLayout, narrowest
from fuser.storage.spool import Spool
from fuser.targets import Form, Profile
from fuser.weights.fitting.codebooks import has_fast_bnb4
from fuser.weights.fitting.recipes import Recipe, round_up
from fuser.weights.fitting.zeros import float_zeros
from matchers.lazy.evaluate import slabs
from matchers.lazy.expr import Array
from matchers.weights.weight import Floats, Weight, per_column

_FACTOR = "a factor per input channel moved off the weight"


@dataclass(frozen=True, eq=False)
class Packing:
    """A packed weight. It holds no large array: the tensors are in the spool."""

    form: Form
    n: int
    k: int
    """Of the weight."""
    columns: NDArray[np.int64]
    """For each column of one plane of the node, the weight's column. `k` marks padding."""
    planes: bool
    stride: int
    cost: float
    moves: tuple[str, ...]
    b: ir.TensorProtocol
    """With a layout, the whole tiled weight."""
    layout: TileLayout | None = None
    scales: ir.TensorProtocol | None = None
    zero_points: ir.TensorProtocol | None = None
    correction: ir.TensorProtocol | None = None
    """[groups, n], float32: what each group of `stride` columns adds to each of its weights."""
    codebook: tuple[float, ...] | None = None
    factor: Floats | None = None
    """[k]: what the activations, or an embedding's rows, are multiplied by."""

    def with_factor(self, factor: Floats | None) -> "Packing":
        """Readers with different factors can share the tensors."""
        moves = [move for move in self.moves if move != _FACTOR] + [_FACTOR] * (factor is not None)
        return replace(self, factor=factor, moves=tuple(moves))

    @property
    def is_bnb4(self) -> bool:
        """If so, the tensors are MatMulBnb4's."""
        return self.codebook is not None and self.layout is None

    @property
    def arrangement(self) -> tuple[bytes, bytes]:
        """Equal for two weights that need the same done to their activations."""
        return self.columns.tobytes(), b"" if self.factor is None else self.factor.tobytes()

    @property
    def node_k(self) -> int:
        return len(self.columns) * (1 + self.planes)

    @property
    def blocks(self) -> int:
        return -(-self.node_k // self.form.block_size)

    @property
    def tensors(self) -> list[ir.TensorProtocol]:
        return [x for x in (self.b, self.scales, self.zero_points, self.correction) if x is not None]


def pack(weight: Weight, recipe: Recipe, profile: Profile, spool: Spool) -> Packing:
    def store(array: Array, rank: int | None = None) -> ir.TensorProtocol:
        return spool.add(
            array, ir.DataType.from_numpy(array.dtype), (array.size,) if rank == 1 else array.shape
        )

    form, places = recipe.form, _places(weight, recipe)
    columns = np.full(recipe.k, weight.k)
    columns[places] = np.arange(weight.k) if weight.order is None else weight.order
    b = _codes(weight, recipe, places)
    scales, zero_points = _parameters(weight, recipe)
    moves = _moves(weight, recipe, profile)
    codebook = None if weight.table is None else tuple(weight.table.tolist())

    def packing(b: Array, layout: TileLayout | None = None) -> Packing:
        residue = None if recipe.zeros is None else recipe.zeros.residue
        correction = (
            None if residue is None else store(_widened(residue, -(-recipe.k // recipe.stride), "constant").T)
        )
        shape = (form, weight.n, weight.k, columns, recipe.planes, recipe.stride)
        return Packing(*shape, recipe.cost, moves, store(b), layout, correction=correction, codebook=codebook)

    floats = [scales] if zero_points is None or form.zero_point != "float" else [scales, zero_points]
    if profile.tiled:
        k = recipe.k * (1 + recipe.planes)
        layout = TileLayout(k, form.bits, form.block_size, form.zero_point, narrowest(*floats), codebook)
        return packing(layout.pack(b, scales, zero_points), layout)
    if codebook is not None:
        return replace(packing(swap_nibbles(b).ravel()), scales=store(scales, 1))
    if zero_points is not None and form.zero_point == "float":
        zero_points = zero_points.astype(form.dtype)
    # GatherBlockQuantized takes matrices only.
    is_matmul = form.op == "matmul"
    ranks = (profile.scales_ranks[0], profile.zero_point_ranks[0]) if is_matmul else (2, 2)
    return replace(
        packing(b if is_matmul else b.reshape(weight.n, -1)),
        scales=store(scales.astype(form.dtype), ranks[0]),
        zero_points=None if zero_points is None else store(zero_points, ranks[1]),
    )


def _places(weight: Weight, recipe: Recipe) -> NDArray[np.int64]:
    """The node's column for each column of the codes."""
    group, within = np.divmod(np.arange(weight.k), weight.group)
    return np.asarray(group * recipe.stride + within)


def _codes(weight: Weight, recipe: Recipe, places: NDArray[np.int64]) -> NDArray[np.uint8]:
    bits, block = recipe.form.bits, recipe.form.block_size
    width = round_up(recipe.k, block)
    shift = None if recipe.zeros is None else recipe.zeros.shift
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
    if recipe.zeros is None:
        return scales, per_block(float_zeros(weight))
    zeros = per_block(recipe.zeros.zero)
    if recipe.planes:
        scales, zeros = np.hstack([scales * 16, scales]), np.hstack([zeros >> 4, zeros & 15])
    return scales, None if form.zero_point == "none" else pack_bits(zeros, form.bits)


def _widened(values: Array, columns: int, mode: Literal["constant", "edge"]) -> Array:
    """With columns for a last block that is only padding."""
    spare = columns - values.shape[1]
    return np.pad(values, [(0, 0), (0, spare)], mode) if spare else values


def _moves(weight: Weight, recipe: Recipe, profile: Profile) -> tuple[str, ...]:
    form, single, zeros = recipe.form, weight.group >= weight.k, recipe.zeros
    spelled_out = zeros is not None and not recipe.planes and zeros.is_symmetric(form.bits)
    is_bnb4 = weight.table is not None and not profile.tiled
    moves = {
        "a codebook of 16 levels": weight.table is not None and profile.tiled,
        "as MatMulBnb4": is_bnb4 and has_fast_bnb4(profile, form.dtype),
        "as MatMulBnb4, which expands it on every run": is_bnb4 and not has_fast_bnb4(profile, form.dtype),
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
