"""com.microsoft MatMulNBits(A, B, scales, zero_points?, g_idx?, bias?)."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from fuser.errors import FuserError
from fuser.formats import INT8_LEVEL, pack_bits, unpack_bits
from fuser.graph.editing import Patch
from fuser.operators.checks import NodeValidator
from fuser.operators.lowbit.expander import Expander
from fuser.operators.lowbit.packed import DTYPE_NAMES, Arrays, Packed, Repair, variable_parts, with_blocks
from fuser.operators.operator import MICROSOFT, WeightOperator
from fuser.targets.schema import Form
from matchers.graph.constants import constant_tensor, elements, fixed_array, origin
from matchers.interface.ports import Ports
from matchers.lazy.expr import Array
from matchers.shapes.call import Call
from matchers.shapes.facts import Fact

OMITTED = "its weight is empty, which stands for an omitted projection"


def read(check: NodeValidator) -> tuple[Packed, ...]:
    check.arity(6)
    k, n, bits, block_size = check.size("K"), check.size("N"), check.bits(), check.block_size()
    level = check.integer("accuracy_level", 0, within=range(5))
    a, b, scales = check.required(0, "A"), check.required(1, "B"), check.required(2, "scales")
    zero_points, g_idx, bias = check.optional(3), check.optional(4), check.optional(5)

    check.activations(a, k)
    check.typed("B", b, [ir.DataType.UINT8])
    dtype = check.typed("A", a, DTYPE_NAMES)
    dtype = check.typed("scales", scales, [dtype] if dtype else DTYPE_NAMES) or dtype
    floats = [dtype] if dtype else list(DTYPE_NAMES)
    if bias is not None:
        check.typed("bias", bias, floats)
        check.shaped("bias", bias, [n])
    zero_point = "none"
    zero_type: ir.DataType | None = ir.DataType.UINT8
    if zero_points is not None:
        zero_type = check.typed("zero_points", zero_points, [ir.DataType.UINT8, *floats])
        zero_point = "packed" if zero_type == ir.DataType.UINT8 else "float"

    obstacle = None
    if check.integer("weight_prepacked", 0):
        obstacle = "its weight is prepacked in a layout of the CUDA provider"
    elif 0 in (check.dims(b) or ()):
        obstacle = OMITTED
    elif dtype is None or zero_type is None:
        obstacle = "the types of its inputs cannot be inferred"

    form = Form(
        op="matmul",
        bits=bits,
        block_size=block_size,
        dtype=DTYPE_NAMES[dtype or ir.DataType.FLOAT],
        zero_point=zero_point,
        accuracy="int8" if level == INT8_LEVEL else "exact",
        bias=bias is not None,
        row_axis=check.has_rank_above(a, 1),
        g_idx=g_idx is not None,
        # Runtimes prepack only what is constant as it stands, so scales behind a Reshape count as variable.
        variable=variable_parts(b=origin(b), scales=scales, zero_points=zero_points, g_idx=g_idx),
    )
    weight = (check.node, check.node.outputs[0], a, with_blocks(form, k, block_size), k, n, b, _load)
    ranks = check.rank(scales), check.rank(zero_points)
    packed = Packed(*weight, scales, zero_points, g_idx, bias, *ranks, obstacle)
    if packed.plain:
        _check_shapes(check, packed, scales)
        packed = replace(packed, repair=_check_zero_points(check, packed))
    return (packed,)


def _check_shapes(check: NodeValidator, packed: Packed, scales: ir.Value) -> None:
    n, blocks, form = packed.n, packed.blocks, packed.form
    check.shaped("B", packed.b, [n, blocks, form.block_size * form.bits // 8])
    _check_rows(check, "scales", scales, n, blocks)
    if packed.g_idx is not None:
        check.typed("g_idx", packed.g_idx, [ir.DataType.INT32])
        check.shaped("g_idx", packed.g_idx, [packed.k], [blocks * form.block_size])
        if (groups := fixed_array(packed.g_idx)) is not None:
            groups = groups[: packed.k]
            if (stray := groups[(groups < 0) | (groups >= blocks)]).size:
                check.fail_input("g_idx", packed.g_idx, f"values from 0 to {blocks - 1}", stray[0])


def _check_zero_points(check: NodeValidator, packed: Packed) -> Repair | None:
    """A wrong shape is an error, unless the zero points are constant and can be read in only one way."""
    n, blocks, form, value = packed.n, packed.blocks, packed.form, packed.zero_points
    if value is None:
        return None
    width = -(-blocks * form.bits // 8) if form.zero_point == "packed" else blocks
    try:
        _check_rows(check, "zero_points", value, n, width)
    except FuserError:
        tensor = constant_tensor(value)
        if tensor is None or (repair := _repaired(tensor.numpy(), n, blocks, form.bits)) is None:
            raise
        return repair
    return None


def _repaired(stored: Array, n: int, blocks: int, bits: int) -> Repair | None:
    """For zero points in a shape that the operator lacks. None unless all readings that fit agree."""
    readings = list(_readings(stored, n, blocks, bits))
    if not readings or any(not np.array_equal(rows, readings[0][1], equal_nan=True) for _, rows in readings):
        return None
    reading, rows = readings[0]
    rows = pack_bits(rows, bits) if stored.dtype == np.uint8 else rows
    found = f"its zero points have shape {list(stored.shape)}, and not {list(rows.shape)}"
    return Repair(rows, f"{found}; they were read as {reading}, since nothing else fits")


def _readings(stored: Array, n: int, blocks: int, bits: int) -> Iterator[tuple[str, Array]]:
    """Each gives [n, blocks], unpacked."""
    axes = [dim for dim in stored.shape if dim != 1]

    def as_rows(width: int) -> bool:
        """A matrix of other sizes may be transposed, or only mislabelled, and nothing tells which."""
        return stored.size == n * width and (len(axes) < 2 or axes == [n, width])

    if stored.dtype != np.uint8:
        if as_rows(blocks):
            yield "one for each block", stored.reshape(n, blocks)
        return
    if as_rows(-(-blocks * bits // 8)):
        yield "packed rows", unpack_bits(stored.reshape(n, -1), bits)[:, :blocks]
    # Only empty high bits above used low ones show this. Zeros alone could be packed for other blocks.
    if as_rows(blocks) and 0 < int(stored.max()) < 2**bits:
        yield "one in each byte", stored.reshape(n, blocks)
    if len(axes) < 2 and stored.size == -(-n * blocks * bits // 8):
        unpadded = unpack_bits(stored.ravel(), bits)[: n * blocks]
        yield "packed with no padding between rows", unpadded.reshape(n, blocks)


def _check_rows(check: NodeValidator, role: str, value: ir.Value, n: int, width: int) -> None:
    # onnxruntime refuses [n, width, 1], but it means the same, and fitting repairs it.
    if check.dims(value) != (n, width, 1):
        check.shaped(role, value, [n, width], [n * width])


def _load(packed: Packed) -> Arrays:
    n = packed.n
    zeros = None if packed.zero_points is None else elements(packed.zero_points)
    zeros = packed.repair.zero_points if packed.repair else zeros
    return Arrays(
        elements(packed.b).reshape(n, packed.blocks, -1),
        elements(packed.scales).reshape(n, -1),
        None if zeros is None else zeros.reshape(n, -1),
        None if packed.g_idx is None else elements(packed.g_idx)[: packed.k].astype(np.int32),
    )


def emit(
    patch: Patch, inputs: Sequence[ir.Value | None], form: Form, k: int, n: int, level: int = 0
) -> ir.Node:
    """`level` is an existing node's own, which for exact may be any of 0 to 3."""
    level = INT8_LEVEL if form.accuracy == "int8" else level % INT8_LEVEL
    attributes = {"K": k, "N": n, "bits": form.bits, "block_size": form.block_size}
    if level:
        attributes["accuracy_level"] = level
    return patch.node(OPERATOR.name, inputs, attributes, domain=MICROSOFT)


def infer(call: Call) -> list[Fact]:
    dtype = call.input(0).dtype or call.input(2).dtype
    return [product_fact(call, dtype, call.attrs.get("K"), call.attrs.get("N"))]


def product_fact(call: Call, dtype: ir.DataType | None, k: object, n: object) -> Fact:
    """[..., K] -> [..., N], for any low-bit product."""
    if not (dims := call.input(0).dims):
        return Fact(dtype)
    if not isinstance(dims[-1], int) and isinstance(k, int):
        call.same(dims[-1], k)
    return Fact(dtype, (*dims[:-1], n if isinstance(n, int) and n >= 0 else None))


OPERATOR = WeightOperator(MICROSOFT, "MatMulNBits", infer, read, Expander.product, ports=Ports(scales=2))
