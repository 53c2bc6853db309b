"""Low-bit weights in the operators of onnxruntime: MatMulNBits, GatherBlockQuantized and MatMulBnb4."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from fuser.backends.stock.integers import has_integer_product
from fuser.backends.stock.stacks import multiply_each, multiply_routed
from fuser.contracts.weights import ByteGrid, Codebook, Packing, Storage, WeightBackend
from fuser.graph.editing import Patch
from fuser.graph.grouping import GROUPING_OPSET
from fuser.kernels.tiled import holds
from fuser.operators.lowbit import gather_block_quantized, matmul_bnb4, matmul_nbits
from fuser.operators.lowbit.matmul_bnb4 import CODEBOOKS, swap_nibbles
from fuser.operators.lowbit.packed import Arrays, Packed, spooled
from fuser.operators.row_products import LONGEST_ROW
from fuser.storage.spool import Spool
from fuser.targets import Form
from fuser.weights.fitting.respelling import as_integers, coarsest_grid, recoded, stepped
from fuser.weights.writing import multiply
from matchers.graph.refusals import Refusal
from matchers.lazy.expr import Array, Window
from matchers.weights.consumers.use import Stack, Use
from matchers.weights.row_products import MIXER
from matchers.weights.weight import Floats, Match, Weight

# Starting a node takes onnxruntime as long as dequantizing this many weights. For a few nodes it is noise.
_WEIGHTS_PER_NODE, _FEW_NODES = 1024, 8
# onnxruntime's int8 products on many rows, but for those of 4 bits in blocks of 32 or more.
_SLOW_ROWS = 1.4
# With fewer columns or rows, the nodes around an integer product take most of what it gains.
_NARROWEST_IN_COLUMNS = 128


class StockWeights(WeightBackend):
    codebook_in_whole_blocks = True  # In MatMulBnb4 the blocks of one row would run on into the next.

    def owns(self, packed: Packed) -> bool:
        return not packed.tiled

    def keeps_exactly(self, values: Array, dtype: str) -> bool:
        return dtype == "float32" or holds(dtype, values)

    def respell_codebook(self, match: Match, wanted: Form) -> Weight:
        """As MatMulBnb4's only where that is fast, or the weight could not run at all otherwise."""
        weight, profile = match.weight, self.profile
        assert weight.table is not None
        if (grid := coarsest_grid(weight.table)) and grid.span < 256:
            return as_integers(stepped(weight, grid))
        book = next((book for book in CODEBOOKS if np.isin(weight.table, book).all()), None)
        has_bnb4 = book and wanted.op == "matmul" and profile.operator("MatMulBnb4", "float32")
        if book and has_bnb4 and (match.stranded or matmul_bnb4.is_fast(profile, "float32")):
            places = np.array([book.index(level) for level in weight.table], np.uint8)
            return replace(weight, codes=recoded(weight.codes, places), table=np.array(book, np.float32))
        kernel = (
            f"{profile.name}'s MatMulBnb4 expands the weight on every run"
            if has_bnb4
            else f"{profile.name} is not known to have an operator for them"
        )
        remedy = "; `unfuse` writes it in standard operators" * match.stranded
        message = f"8-bit integers cannot hold its codebook's levels, and {kernel}{remedy}"
        raise Refusal("codebook", match.table_at, message)

    def codebook_form(self, wanted: Form, levels: Codebook | Floats) -> Form:
        return replace(wanted, dtype="float32", accuracy="exact", bias=False)

    def describe_codebook(self, form: Form) -> str:
        is_slow = not matmul_bnb4.is_fast(self.profile, form.dtype)
        return "as MatMulBnb4" + ", which expands it on every run" * is_slow

    def fit_stack(self, stack: Stack, weight: Weight, opset: int, *, required: bool) -> str:
        name, size = self.profile.name, weight.n // stack.count * weight.k
        if size < _WEIGHTS_PER_NODE and stack.count > _FEW_NODES and not required:
            message = f"{name} needs a node for each of its {stack.count} matrices"
            raise Refusal(
                "target", None, f"{message}, which for {size} weights each is slower than the original"
            )
        is_routed = isinstance(stack.picks, ir.Value)
        if is_routed and self.profile.runtime != "onnxruntime":
            message = f"{name} is not known to run a product on the rows that a router picks"
            raise Refusal("target", None, f"{message}, which may be none")
        if is_routed and opset < GROUPING_OPSET:
            message = f"sorting the rows by expert takes opset {GROUPING_OPSET}, and the model's is {opset}"
            raise Refusal("target", None, message)
        return f"a stack of {stack.count} matrices as a node each"

    def store(self, arrays: Arrays, form: Form, k: int, codebook: Codebook | None, spool: Spool) -> Storage:
        b, scales, zero_points, _ = arrays
        if codebook is not None:
            return _Bnb4([spooled(spool, part.ravel()) for part in (swap_nibbles(b), scales)], spool)
        parts = [b, scales.astype(form.dtype)]
        if zero_points is not None:
            parts.append(zero_points.astype(form.dtype) if form.zero_point == "float" else zero_points)
        if form.op == "gather":
            parts[0] = b.reshape(len(b), -1)  # GatherBlockQuantized takes matrices only.
        else:
            ranks = (3, self.profile.scales_ranks[0], self.profile.zero_point_ranks[0])
            parts = [part.ravel() if rank == 1 else part for part, rank in zip(parts, ranks, strict=False)]
        return _Blocks([spooled(spool, part) for part in parts], spool)

    def fastest_grid(self, use: Use, n: int, k: int, dtype: ir.DataType, *, decodes: bool) -> ByteGrid:
        is_plain = dtype == ir.DataType.FLOAT and use.rank and not (use.stack or use.windows)
        fits = min(n, k) >= _NARROWEST_IN_COLUMNS and k <= LONGEST_ROW and k % len(MIXER) == 0
        is_faster = has_integer_product(self.profile) and not decodes
        return "columns" if is_plain and fits and is_faster else "blocks"

    def cost_of_many_rows(self, form: Form) -> float:
        is_slow = form.accuracy == "int8" and (form.bits != 4 or form.block_size < 32)
        return _SLOW_ROWS if is_slow and self.is_timed else 1.0


@dataclass(frozen=True, eq=False)
class _Blocks(Storage):
    """MatMulNBits' B, scales and any zero points, which GatherBlockQuantized can read too."""

    spool: Spool
    _matrices: dict[int, list[Packing]] = field(default_factory=dict)
    """Of a stack, by their number. Readers that share the stack share them."""

    def reader(self, packing: Packing) -> Callable[[Window], Arrays]:
        parts = [tensor.numpy().reshape(packing.n, -1) for tensor in self.tensors]
        return lambda window: Arrays(*(window.of(part) for part in parts))

    def serves(self, own: Form, wanted: Form) -> bool:
        return own.dtype in (wanted.dtype, "float32")

    def multiply(self, patch: Patch, a: ir.Value, packing: Packing, bias: ir.Value | None) -> ir.Node:
        inputs = [a, *self._constants(patch), None, bias]
        return matmul_nbits.emit(patch, inputs, packing.form, packing.node_k, packing.n, packing.level)

    def multiply_stack(
        self, patch: Patch, x: ir.Value, rank: int | None, packing: Packing, stack: Stack
    ) -> ir.Value:
        count, picks = stack.count, stack.picks
        if count not in self._matrices:
            self._matrices[count] = self._taken_apart(packing, count)

        def product(rows: ir.Value, index: int) -> ir.Value:
            matrix = replace(self._matrices[count][index], form=packing.form, level=packing.level)
            return multiply(patch, rows, 2 if isinstance(picks, ir.Value) else None, matrix, None)

        if not isinstance(picks, ir.Value):
            return multiply_each(patch, x, stack.met, picks, product)
        return multiply_routed(patch, x, picks, count, (len(packing.columns), packing.n // count), product)

    def look_up(self, patch: Patch, indices: ir.Value, packing: Packing) -> tuple[ir.Node, int]:
        b, scales, zero_points = self._constants(patch, rows=packing.n)
        node = gather_block_quantized.emit(patch, [b, indices, scales, zero_points], packing.form)
        return node, packing.blocks * packing.form.block_size

    def _constants(self, patch: Patch, rows: int | None = None) -> list[ir.Value | None]:
        """With `rows`, as matrices: a tied head stores them in MatMulNBits' ranks."""
        values: list[ir.Value | None] = [None] * 3
        for place, tensor in enumerate(self.tensors):
            value = values[place] = patch.constant(("weight", "scales", "zero_points")[place], tensor)
            if rows and len(tensor.shape) != 2:
                values[place] = patch.reshape(value, [rows, tensor.size // rows])
        return values

    def _taken_apart(self, packing: Packing, count: int) -> list[Packing]:
        def pieces(tensor: ir.TensorProtocol, axis: int = 0) -> list[ir.TensorProtocol]:
            return [spooled(self.spool, array) for array in np.split(tensor.numpy(), count, axis)]

        storages = [type(self)(each, self.spool) for each in zip(*map(pieces, self.tensors), strict=True)]
        corrections = [None] * count if packing.correction is None else pieces(packing.correction, 1)
        return [
            replace(packing, n=packing.n // count, storage=storage, correction=correction)
            for storage, correction in zip(storages, corrections, strict=True)
        ]


class _Bnb4(_Blocks):
    """The inputs of MatMulBnb4: flat, and with the high nibble first."""

    def reader(self, packing: Packing) -> Callable[[Window], Arrays]:
        b, scales = (tensor.numpy().reshape(packing.n, -1) for tensor in self.tensors)
        return lambda window: Arrays(swap_nibbles(window.of(b)), window.of(scales))

    def serves(self, own: Form, wanted: Form) -> bool:
        return wanted.op == "matmul"

    def multiply(self, patch: Patch, a: ir.Value, packing: Packing, bias: ir.Value | None) -> ir.Node:
        assert packing.codebook is not None
        inputs, block_size = [a, *self._constants(patch)[:2]], packing.form.block_size
        return matmul_bnb4.emit(patch, inputs, packing.codebook, block_size, packing.node_k, packing.n)
