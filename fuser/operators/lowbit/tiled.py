"""Our operators with a tiled weight W.

TiledMatMulNBits(A, W, bias?)    one output for each weight in W
TiledStackMatMul(A, W, indices)  MatMul(A, Gather(stack, indices)), for `matrices` matrices side by side in W
TiledGather(W, indices)          the rows of W
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np
import onnx_ir as ir

from fuser.errors import FuserError
from fuser.formats import ACCURACIES, DOMAIN
from fuser.graph.editing import Patch, data_type
from fuser.kernels.tiled import CODE_NORM, LARGEST_CODE_NORM, TileLayout
from fuser.operators.checks import NodeValidator, listed
from fuser.operators.lowbit.expander import Expander
from fuser.operators.lowbit.gather_block_quantized import INDEX_TYPES
from fuser.operators.lowbit.matmul_nbits import product_fact
from fuser.operators.lowbit.packed import (
    DTYPE_NAMES,
    ZERO_OUTSIDE,
    Arrays,
    Packed,
    gives_zeros_outside,
    with_blocks,
)
from fuser.operators.operator import WeightOperator
from fuser.targets.schema import PARTS, Form
from matchers.graph.constants import constant_tensor, elements
from matchers.graph.ops import describe
from matchers.interface.ports import Ports
from matchers.shapes.call import Call
from matchers.shapes.facts import Fact, dtype_numbered
from matchers.weights.consumers.use import Stack

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)


def _read_matmul(check: NodeValidator) -> tuple[Packed, ...]:
    layout, widths = _layout(check)
    check.arity(3, outputs=len(widths))
    a, blob, bias = check.required(0, "A"), check.required(1, "W"), check.optional(2)
    check.activations(a, layout.k)
    dtype = check.typed("A", a, _FLOATS)
    if bias is not None:
        dtype = check.typed("bias", bias, [dtype] if dtype else _FLOATS) or dtype
        check.shaped("bias", bias, [sum(widths)])
    return _weights(check, layout, widths, a, blob, dtype, _accuracy(check), bias)


def _read_stack(check: NodeValidator) -> tuple[Packed, ...]:
    check.arity(3)
    (layout, widths), count = _layout(check), check.size("matrices")
    if len(widths) != 1 or widths[0] % count:
        check.fail("attribute N", f"one multiple of matrices={count}", widths)
    a, blob, indices = check.required(0, "A"), check.required(1, "W"), check.required(2, "indices")
    check.activations(a, layout.k)
    if check.rank(a) == 1:
        check.fail_input("A", a, f"shape [..., M, {layout.k}]", "a vector")
    check.typed("indices", indices, INDEX_TYPES)
    (packed,) = _weights(check, layout, widths, a, blob, check.typed("A", a, _FLOATS), _accuracy(check))
    stack = Stack(count, indices, met=None if (dims := check.dims(a)) is None else dims[:-2])
    tensor = constant_tensor(indices)
    if tensor is not None and tensor.size == count and (tensor.numpy().ravel() == np.arange(count)).all():
        stack = replace(stack, picks=tuple(tensor.shape.numpy()))
    return (replace(packed, stack=stack),)


def _read_gather(check: NodeValidator) -> tuple[Packed, ...]:
    check.arity(2)
    layout, widths = _layout(check)
    if len(widths) != 1:
        check.fail("attribute N", "one number of rows", widths)
    blob, indices = check.required(0, "W"), check.required(1, "indices")
    check.typed("indices", indices, INDEX_TYPES)
    if (number := check.integer("output_type", int(ir.DataType.FLOAT))) not in _FLOATS:
        check.fail("attribute output_type", "1 (float32) or 10 (float16)", number)
    if (flag := check.integer(ZERO_OUTSIDE, 0)) not in (0, 1):
        check.fail(f"attribute {ZERO_OUTSIDE}", "0 or 1", flag)
    return _weights(check, layout, widths, indices, blob, ir.DataType(number))


def layout_of(node: ir.Node) -> TileLayout:
    given = {name: attr.value for name, attr in node.attributes.items()}
    try:
        return TileLayout.from_attributes(
            {n: list(x) if isinstance(x, tuple) else x for n, x in given.items()}
        )
    except FuserError as error:
        raise FuserError(f"{describe(node)}: {error}") from None


def _layout(check: NodeValidator) -> tuple[TileLayout, list[int]]:
    """With the number of columns of each weight."""
    layout = layout_of(check.node)
    if CODE_NORM in check.node.attributes:
        norm, most = check.size(CODE_NORM), LARGEST_CODE_NORM
        if norm > most or layout.bits != 8 or layout.block_size < 32:
            check.fail(f"attribute {CODE_NORM}", f"at most {most}, for 8 bits in blocks of 32 or more", norm)
    attr = check.node.attributes.get("N")
    if attr is None or attr.type != ir.AttributeType.INTS or min(attr.value or [0]) < 1:
        check.fail("attribute N", "a list of sizes of 1 or more", repr(attr.value) if attr else "none")
    return layout, list(attr.as_ints())


def _accuracy(check: NodeValidator) -> str:
    attr = check.node.attributes.get("accuracy")
    if (accuracy := "exact" if attr is None else attr.value) not in ACCURACIES:
        check.fail("attribute accuracy", listed(ACCURACIES), repr(accuracy))
    return str(accuracy)


def _weights(
    check: NodeValidator,
    layout: TileLayout,
    widths: list[int],
    source: ir.Value,
    blob: ir.Value,
    dtype: ir.DataType | None,
    accuracy: str = "exact",
    bias: ir.Value | None = None,
) -> tuple[Packed, ...]:
    """The blob holds the outputs' weights one after another, each padded to whole tiles."""
    starts, columns = [0, *accumulate(layout.nbytes(n) for n in widths)], [0, *accumulate(widths)]
    check.typed("W", blob, [ir.DataType.UINT8])
    check.shaped("W", blob, [starts[-1]])
    op, name = "gather" if GATHER.describes(check.node) else "matmul", DTYPE_NAMES[dtype or ir.DataType.FLOAT]
    variable = frozenset(PARTS if constant_tensor(blob) is None else ())
    form = Form(op, layout.bits, 0, name, layout.zero_point, accuracy, bias is not None, variable=variable)
    unknown = None if dtype else "the type of its activations cannot be inferred"
    return tuple(
        Packed(
            node=check.node,
            output=output,
            input=source,
            form=with_blocks(form, layout.k, layout.block_size),
            k=layout.k,
            n=widths[place],
            b=blob,
            load=partial(_load, layout, starts[place]),
            bias=bias,
            obstacle="its tiled weight is not constant" if variable else unknown,
            first_column=columns[place],
            codebook=layout.codebook,
        )
        for place, output in enumerate(check.node.outputs)
    )


def _load(layout: TileLayout, start: int, packed: Packed) -> Arrays:
    return Arrays(*layout.unpack(elements(packed.b)[start : start + layout.nbytes(packed.n)], packed.n))


def emit(
    patch: Patch,
    operator: WeightOperator,
    inputs: Sequence[ir.Value | None],
    layout: TileLayout,
    n: int,
    form: Form,
    **more: int,
) -> ir.Node:
    """With one weight of `n` columns. An index that is out of range does what it did in the replaced node."""
    attributes = {**layout.attributes(), "N": [n], **more}
    if operator is GATHER:
        attributes["output_type"] = int(data_type(form.dtype))
        attributes |= {ZERO_OUTSIDE: 1} if gives_zeros_outside(patch.anchor) else {}
    else:
        attributes["accuracy"] = form.accuracy
    node = patch.node(operator.name, inputs, attributes, domain=DOMAIN)
    if operator is not MATMUL:
        # onnxruntime infers no type where the indices are a scalar, or of unknown rank.
        node.outputs[0].dtype = data_type(form.dtype)
    return node


def infer_matmul(call: Call) -> list[Fact]:
    return [product_fact(call, call.input(0).dtype, call.attrs.get("K"), n) for n in call.attrs["N"]]


def _infer_stack(call: Call) -> list[Fact]:
    a, indices, count = call.input(0), call.input(2).dims, call.attrs["matrices"]
    if a.dims is None or len(a.dims) < 2 or indices is None or count < 1:
        return [Fact(a.dtype)]
    return [Fact(a.dtype, (*call.broadcast(a.dims[:-2], indices), a.dims[-2], call.attrs["N"][0] // count))]


def _infer_gather(call: Call) -> list[Fact]:
    indices, k = call.input(1).dims, call.attrs.get("K")
    dims = None if indices is None else (*indices, k if isinstance(k, int) and k >= 0 else None)
    return [Fact(dtype_numbered(call.attrs.get("output_type")), dims)]


MATMUL = WeightOperator(DOMAIN, "TiledMatMulNBits", infer_matmul, _read_matmul, Expander.product)
STACK = WeightOperator(
    DOMAIN,
    "TiledStackMatMul",
    _infer_stack,
    _read_stack,
    Expander.stack,
    ports=Ports(indices={2: lambda node, _: node.attributes.get_int("matrices")}),
)
GATHER = WeightOperator(
    DOMAIN,
    "TiledGather",
    _infer_gather,
    _read_gather,
    Expander.lookup,
    ports=Ports(indices={1: lambda node, _: next(iter(node.attributes.get_ints("N", ())), None)}),
)
