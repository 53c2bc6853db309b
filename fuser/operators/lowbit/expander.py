"""Chooses the chain for each weight, and puts it in the node's place.

MatMulNBits(A, ...)                 ->  MatMul(A, weight) [-> Add(bias)]
GatherBlockQuantized(..., indices)  ->  Gather(weight, indices), with zeros for an index out of range
"""

from collections.abc import Callable, Hashable

import onnx_ir as ir

from fuser.errors import FuserError
from fuser.graph.editing import Editor, Patch
from fuser.operators.checks import NodeValidator
from fuser.operators.lowbit import chains
from fuser.operators.lowbit.chains import Geometry, geometry
from fuser.operators.lowbit.packed import Packed, gives_zeros_outside
from fuser.storage.spool import Spool
from matchers.graph.constants import constant_tensor
from matchers.graph.dag import Types
from matchers.graph.ops import describe

QDQ_OPSET = 21
INT64 = ir.DataType.INT64


def check_supported(packed: Packed, types: Types) -> None:
    if packed.plain:
        return
    check = NodeValidator(packed.node, types)
    if packed.is_bnb4 and any(map(check.dtype, (packed.input, packed.stored[1]))):
        return
    is_table = packed.form.op == "gather" and not packed.tiled and isinstance(geometry(check), Geometry)
    if is_table and check.dtype(check.required(2, "scales")):
        return
    raise FuserError(f"cannot unfuse {describe(packed.node)}: {packed.obstacle}")


def opset_needed(packed: Packed, types: Types, style: str) -> int:
    nibble_inputs = NodeValidator(packed.node, types).dtype(packed.b) != ir.DataType.UINT8 and any(
        constant_tensor(value) is None for value in (packed.b, packed.zero_points) if value is not None
    )
    if style == "qdq" or nibble_inputs:
        return QDQ_OPSET
    # 16 brought bfloat16 to Where, and 13 to the rest; 11, negative indices; 10, Mod and Slice's inputs.
    if packed.form.dtype == "bfloat16":
        return 16 if packed.form.op == "gather" else 13
    return 11 if packed.form.op == "gather" else 10


class Expander:
    """Remembers the tensors that it stores, for the next node that reads the same weight."""

    def __init__(self, editor: Editor, spool: Spool, types: Types, style: str) -> None:
        self._editor = editor
        self._spool = spool
        self._types = types
        self._qdq = style == "qdq"
        self._stored: dict[Hashable, chains.Operands] = {}

    def product(self, patch: Patch, packed: Packed) -> ir.Value:
        product = chains.named(patch, packed, self._matmul(patch, packed))
        bias = _bias(patch, packed)
        return product if bias is None else patch.op("Add", product, bias)

    def lookup(self, patch: Patch, packed: Packed) -> ir.Value:
        table, axis, rank = self._table(patch, packed)
        if not gives_zeros_outside(packed.node):
            return chains.named(patch, packed, patch.op("Gather", table, packed.input, axis=axis))
        indices = patch.retype(
            packed.input, NodeValidator(packed.node, self._types).dtype(packed.input), INT64
        )
        below, above, zero = (patch.scalar(number, INT64) for number in (-packed.n - 1, packed.n, 0))
        inside = patch.op("And", patch.op("Greater", indices, below), patch.op("Less", indices, above))
        rows = patch.op("Gather", table, patch.op("Where", inside, indices, zero), axis=axis)
        inside = patch.unsqueeze(inside, range(axis + 1 - rank, 0)) if axis + 1 < rank else inside
        return patch.op("Where", inside, chains.named(patch, packed, rows), patch.scalar(0, packed.dtype))

    def stack(self, patch: Patch, packed: Packed) -> ir.Value:
        assert packed.stack is not None
        count, picks = packed.stack.count, packed.stack.picks
        batch = [count] if isinstance(picks, ir.Value) else picks
        stack = patch.reshape(self._weight(patch, packed, 1)[0], [*batch, packed.n // count, packed.k])
        stack = patch.op("Transpose", stack, perm=[*range(len(batch)), len(batch) + 1, len(batch)])
        picked = patch.op("Gather", stack, picks) if isinstance(picks, ir.Value) else stack
        return chains.named(patch, packed, patch.op("MatMul", packed.input, picked))

    def _matmul(self, patch: Patch, packed: Packed) -> ir.Value:
        # [K, N] straight into MatMul is what runtimes match. But onnxruntime fails to load that
        # in a subgraph whose weights are in the outer graph, so there it is [N, K] and a Transpose.
        direct = packed.node.graph is self._editor.model.graph and self._is_typed(packed)
        weight, order = self._weight(patch, packed, 0 if direct else 1)
        weight = weight if direct else patch.op("Transpose", weight, perm=[1, 0])
        source = packed.input if order is None else patch.op("Gather", packed.input, order, axis=-1)
        return patch.op("MatMul", source, weight)

    def _table(self, patch: Patch, packed: Packed) -> tuple[ir.Value, int, int]:
        """As floats, with the axis that is indexed and the number of axes."""
        if packed.plain and (not packed.form.variable or self._has_matmul_layout(packed)):
            return self._weight(patch, packed, 1)[0], 0, 2
        shape = geometry(NodeValidator(packed.node, self._types))
        assert isinstance(shape, Geometry)
        return chains.dequantize_table(patch, packed, shape, self._qdq), shape.gather_axis, len(shape.dims)

    def _weight(self, patch: Patch, packed: Packed, k_axis: int) -> tuple[ir.Value, ir.Value | None]:
        """As floats, and the order of its K columns if they were sorted. Only typed codes can be [k, n]."""
        packed = packed.in_whole_bits()
        if self._is_typed(packed):
            x = self._once(packed, k_axis, lambda: chains.store_typed(patch, self._spool, packed, k_axis))
            block, count = packed.form.block_size, packed.n * packed.blocks
            weight = chains.dequantize_linear(patch, x.b, x.scales, x.zero_points, k_axis, block, count)
            return patch.retype(weight, x.dtype, packed.dtype), x.order
        if self._has_matmul_layout(packed):
            assert packed.scales is not None
            repaired = packed.repair and patch.constant("zero_points", packed.repair.zero_points)
            x = chains.Operands(packed.b, packed.scales, repaired or packed.zero_points, packed.dtype)
        else:
            x = self._once(packed, None, lambda: chains.store(patch, self._spool, packed))
        return chains.dequantize(patch, packed, x, self._takes_qdq(packed)), None

    def _is_typed(self, packed: Packed) -> bool:
        return self._takes_qdq(packed) and chains.has_typed_codes(packed)

    def _takes_qdq(self, packed: Packed) -> bool:
        """In a subgraph, onnxruntime fuses a product that has one scale, and drops its zero point."""
        nested = packed.node.graph is not self._editor.model.graph
        return self._qdq and not (nested and packed.form.op == "matmul" and packed.n * packed.blocks == 1)

    def _has_matmul_layout(self, packed: Packed) -> bool:
        """Whether the node's own inputs can feed the unpack chain, so that nothing is read or copied."""
        if packed.tiled:
            return False
        in_bytes = NodeValidator(packed.node, self._types).dtype(packed.b) == ir.DataType.UINT8
        return packed.form.op == "matmul" or (in_bytes and not packed.form.partial_block)

    def _once(
        self, packed: Packed, layout: int | None, store: Callable[[], chains.Operands]
    ) -> chains.Operands:
        """Nodes that shared their stored tensors share the new ones."""
        form = packed.form
        key = (packed.stored, packed.first_column, packed.n, packed.k, form.bits, form.block_size, form.dtype)
        if (key, layout) not in self._stored:
            self._stored[key, layout] = store()
        return self._stored[key, layout]


def _bias(patch: Patch, packed: Packed) -> ir.Value | None:
    if packed.bias is None or len(packed.node.outputs) == 1:
        return packed.bias
    if (own := packed.bias_array()) is not None:
        return patch.constant("bias", own.copy())
    return patch.slice(packed.bias, 0, packed.first_column, packed.first_column + packed.n)
