"""Turns a MatMulNBits of mixed activations into onnxruntime's integer product, and back. No weight changes.

On many rows that product takes less than half the time. It stands in a model only after the last of the
passes that know products, so they all see MatMulNBits.
"""

from math import gcd

import numpy as np
import onnx_ir as ir

from fuser.graph.editing import Editor, Patch, remove_dead
from fuser.operators.lowbit import matmul_nbits
from fuser.operators.lowbit.packed import Packed, spooled
from fuser.operators.operator import MICROSOFT
from fuser.storage.spool import Spool
from fuser.targets import Form
from matchers.graph.scopes import all_nodes
from matchers.lazy.expr import Array
from matchers.weights.integer_kernels import LARGEST_PAIR, pair_sums
from matchers.weights.row_products import LEAST_SIZE, OPERATOR, STEP, ZERO, match_row_product

# The sum of so many products of a byte and half the largest pair fits in 32 bits.
LONGEST_ROW = 1 << 16
_LONGEST_BLOCK = 128


def as_columns(packed: Packed) -> tuple[Array, Array] | None:
    """Signed codes [k, n] and a scale for each column, if every processor multiplies them exactly."""
    form = packed.form
    if (form.bits, form.dtype, form.zero_point, form.accuracy) != (8, "float32", "none", "int8"):
        return None
    if not packed.plain or form.variable or form.g_idx or packed.k > LONGEST_ROW:
        return None
    arrays = packed.arrays()
    codes = (arrays.b.reshape(packed.n, -1)[:, : packed.k] ^ ZERO).view(np.int8)
    if (arrays.scales != arrays.scales[:, :1]).any() or pair_sums(codes).max() > LARGEST_PAIR:
        return None
    return np.ascontiguousarray(codes.T), arrays.scales[:, 0].copy()


def round_rows(patch: Patch, x: ir.Value, rank: int) -> tuple[ir.Value, ir.Value]:
    """The bytes, and each row's size. onnxruntime gives each of these nodes all its threads."""
    # onnxruntime 1.24 does not reduce an empty tensor along an axis that is counted from the end.
    highest, lowest = (patch.with_axes(op, x, [rank - 1]) for op in ("ReduceMax", "ReduceMin"))
    size = patch.op("Max", highest, patch.op("Neg", lowest), patch.constant("least", LEAST_SIZE))
    grid = patch.constant("step", STEP), patch.constant("zero_point", ZERO)
    return patch.op("QuantizeLinear", patch.op("Div", x, size), *grid), size


def multiply_rows(
    patch: Patch, spool: Spool, rows: tuple[ir.Value, ir.Value], columns: tuple[Array, Array]
) -> tuple[ir.Node, ir.Value]:
    """Gives the integer product's node, and the result in floats."""
    (rounded, size), (codes, scales) = rows, (spooled(spool, array) for array in columns)
    inputs = [rounded, patch.constant("weight", codes), patch.constant("step", STEP)]
    inputs += [patch.constant("scales", scales), patch.constant("zero_point", ZERO)]
    node = patch.node(OPERATOR, inputs, {}, domain=MICROSOFT)
    return node, patch.op("Mul", node.outputs[0], size)


def open_row_products(model: ir.Model, spool: Spool) -> bool:
    """Makes a MatMulNBits of each, and says whether there was one."""
    found = {node: product for node in all_nodes(model) if (product := match_row_product(node))}
    if not found:
        return False
    editor = Editor(model)
    for node, product in found.items():
        patch, (k, n) = Patch(editor, product.output.producer() or node), product.codes.shape.numpy()
        patch.stem, block = editor.at(node).stem, gcd(k, _LONGEST_BLOCK)
        codes = np.ascontiguousarray(product.codes.numpy().T).view(np.uint8) ^ ZERO
        scales = np.repeat(product.scales.numpy()[:, None], k // block, axis=1)
        stored = {"weight": codes.reshape(n, -1, block), "scales": scales}
        inputs = [patch.constant(role, spooled(spool, array)) for role, array in stored.items()]
        form = Form("matmul", 8, block, "float32", "none", "int8")
        new = matmul_nbits.emit(patch, [product.input, *inputs, None, None, product.bias], form, k, n)
        editor.at(node).inherit(new)
        patch.replace(product.output, new.outputs[0])
    remove_dead((), [product.output for product in found.values()])
    return True
