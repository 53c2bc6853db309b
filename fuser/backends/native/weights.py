"""Low-bit weights as one tiled tensor each, for our own operators."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from fuser.contracts.weights import ByteGrid, Codebook, Packing, Storage, WeightBackend
from fuser.graph.editing import Patch
from fuser.kernels.tiled import (
    CODE_NORM,
    LARGEST_LEVEL,
    TileLayout,
    code_norm,
    has_integer_modes,
    narrowest,
)
from fuser.operators.lowbit import tiled
from fuser.operators.lowbit.packed import Arrays, Packed, spooled
from fuser.storage.spool import Spool
from fuser.targets import Form
from fuser.weights.fitting.respelling import Grid, as_integers, coarsest_grid, stepped
from fuser.weights.writing import for_planes, group_sums, result_of
from matchers.lazy.expr import Array, Window
from matchers.weights.consumers.use import Stack, Use
from matchers.weights.weight import Floats, Match, Weight

# These follow from the race against float products in the benchmarks.
_MANY_ROWS = {"exact": 0.85, "int16": 0.55, "int8": 0.33}
_SMALL_NORM = 192


class NativeWeights(WeightBackend):
    codebook_in_whole_blocks = False

    def owns(self, packed: Packed) -> bool:
        return packed.tiled

    def keeps_exactly(self, values: Array, dtype: str) -> bool:
        return True  # A tiled weight has a type of its own for them.

    def respell_codebook(self, match: Match, wanted: Form) -> Weight:
        """With whole levels where it can be, for the integer modes."""
        weight = match.weight
        assert weight.table is not None
        if grid := coarsest_grid(weight.table):
            if grid.span < 16:
                return as_integers(stepped(weight, grid))
            # A step that is no power of two rounds the scales, which only an integer mode is worth.
            worth_it = wanted.accuracy != "exact" or math.frexp(grid.step)[0] == 0.5
            if worth_it and has_integer_modes(grid.levels):
                return stepped(weight, grid)
        # Levels far from 1 would overflow or underflow in sums that are scaled only afterwards.
        largest = float(np.abs(weight.table).max())
        if 1 / LARGEST_LEVEL <= largest <= LARGEST_LEVEL:
            return weight
        step = 2.0 ** math.frexp(largest)[1]
        return stepped(weight, Grid((weight.table.astype(np.float64) / step).astype(np.float32), step))

    def codebook_form(self, wanted: Form, levels: Codebook | Floats) -> Form:
        return wanted if has_integer_modes(levels) else replace(wanted, accuracy="exact")

    def describe_codebook(self, form: Form) -> str:
        return "a codebook of 16 levels"

    def fit_stack(self, stack: Stack, weight: Weight, opset: int, *, required: bool) -> str:
        return f"a stack of {stack.count} matrices"

    def store(self, arrays: Arrays, form: Form, k: int, codebook: Codebook | None, spool: Spool) -> Storage:
        b, scales, zero_points, _ = arrays
        floats = [scales] if zero_points is None or form.zero_point != "float" else [scales, zero_points]
        layout = TileLayout(k, form.bits, form.block_size, form.zero_point, narrowest(*floats), codebook)
        return _Tiles([spooled(spool, layout.pack(b, scales, zero_points))], layout, _claims(b, form, k))

    def fastest_grid(self, use: Use, n: int, k: int, dtype: ir.DataType, *, decodes: bool) -> ByteGrid:
        return "long sums"

    def cost_of_many_rows(self, form: Form) -> float:
        return _MANY_ROWS[form.accuracy]


def _claims(b: Array, form: Form, k: int) -> dict[str, int]:
    """A norm lets the kernels round activations more coarsely, so short blocks claim only a small one."""
    if (form.op, form.bits, form.accuracy) != ("matmul", 8, "int8") or form.block_size < 32:
        return {}
    norm = code_norm(b.reshape(len(b), -1)[:, :k])
    return {CODE_NORM: norm} if form.block_size > 32 or norm <= _SMALL_NORM else {}


@dataclass(frozen=True, eq=False)
class _Tiles(Storage):
    layout: TileLayout
    claims: dict[str, int]
    """Attributes of a product that describe the codes."""

    def reader(self, packing: Packing) -> Callable[[Window], Arrays]:
        layout, blob = self.layout, self.tensors[0].numpy()

        def read(window: Window) -> Arrays:
            tiles = blob[layout.nbytes(window.start) : layout.nbytes(window.stop)]
            return Arrays(*layout.unpack(tiles, window.stop - window.start))

        return read

    def serves(self, own: Form, wanted: Form) -> bool:
        return own.dtype == wanted.dtype

    def multiply(self, patch: Patch, a: ir.Value, packing: Packing, bias: ir.Value | None) -> ir.Node:
        inputs = [a, patch.constant("weight", self.tensors[0]), bias]
        return tiled.emit(patch, tiled.MATMUL, inputs, self.layout, packing.n, packing.form, **self.claims)

    def multiply_stack(
        self, patch: Patch, x: ir.Value, rank: int | None, packing: Packing, stack: Stack
    ) -> ir.Value:
        count, picks = stack.count, stack.picks
        if not isinstance(picks, ir.Value):
            picks = patch.constant("indices", np.arange(count, dtype=np.int64).reshape(picks))
        inputs = [for_planes(patch, x, packing), patch.constant("weight", self.tensors[0]), picks]
        node = tiled.emit(
            patch, tiled.STACK, inputs, self.layout, packing.n, packing.form, matrices=count, **self.claims
        )
        y = result_of(patch, node)
        if packing.correction is None:
            return y
        each = np.stack(np.split(packing.correction.numpy(), count, axis=1))
        picked = patch.op("Gather", patch.constant("correction", each), picks)
        extra = patch.op("MatMul", group_sums(patch, x, rank, packing), picked)
        return patch.op("Add", y, patch.retype(extra, "float32", packing.form.dtype))

    def look_up(self, patch: Patch, indices: ir.Value, packing: Packing) -> tuple[ir.Node, int]:
        inputs = [patch.constant("weight", self.tensors[0]), indices]
        return tiled.emit(patch, tiled.GATHER, inputs, self.layout, packing.n, packing.form), packing.node_k
