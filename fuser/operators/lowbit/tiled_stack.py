"""ai.fuser TiledStackMatMul(A, W, indices): MatMul(A, Gather(stack, indices)).

W is one tiled weight of N columns, which are `matrices` matrices side by side.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from fuser.formats import DOMAIN
from fuser.formats.tiled import TileLayout
from fuser.graph.editing import Patch, data_type
from fuser.operators.checks import NodeValidator
from fuser.operators.lowbit.expansion.expander import Expander
from fuser.operators.lowbit.gather_block_quantized import INDEX_TYPES
from fuser.operators.lowbit.packed import Packed
from fuser.operators.lowbit.tiled import FLOATS, members_of, read_layout, read_widths, tiled_form
from fuser.operators.lowbit.tiled_matmul import read_accuracy
from fuser.operators.operator import WeightOperator
from fuser.targets import Form
from matchers.graph.constants import constant_tensor
from matchers.interface.ports import Ports
from matchers.lazy.expr import Shape
from matchers.shapes.call import Call
from matchers.shapes.facts import Fact
from matchers.weights.consumers.use import Stack


def read(check: NodeValidator) -> tuple[Packed, ...]:
    check.arity(3)
    layout, widths, count = read_layout(check), read_widths(check), check.size("matrices")
    if len(widths) != 1 or widths[0] % count:
        check.fail("attribute N", f"one multiple of matrices={count}", widths)
    a, blob, indices = check.required(0, "A"), check.required(1, "W"), check.required(2, "indices")
    check.activations(a, layout.k)
    if check.rank(a) == 1:
        check.fail_input("A", a, f"shape [..., M, {layout.k}]", "a vector")
    check.typed("indices", indices, INDEX_TYPES)
    dtype = check.typed("A", a, FLOATS)
    form = replace(tiled_form("matmul", layout, dtype, blob), accuracy=read_accuracy(check))
    (packed,) = members_of(check, layout, widths, form, a, blob)
    unknown = None if dtype else "the type of its activations cannot be inferred"
    stack = Stack(count, _picks(indices, count), met=None if (dims := check.dims(a)) is None else dims[:-2])
    return (replace(packed, stack=stack, obstacle=packed.obstacle or unknown),)


def _picks(indices: ir.Value, count: int) -> ir.Value | Shape:
    tensor = constant_tensor(indices)
    if tensor is None or tensor.size != count or (tensor.numpy().ravel() != np.arange(count)).any():
        return indices
    return tuple(tensor.shape.numpy())


def emit(
    patch: Patch, inputs: Sequence[ir.Value], layout: TileLayout, columns: int, count: int, form: Form
) -> ir.Node:
    attributes = {**layout.attributes(), "N": [columns], "matrices": count, "accuracy": form.accuracy}
    node = patch.node(OPERATOR.name, inputs, attributes, domain=DOMAIN)
    # onnxruntime infers no type for this operator where the indices are a scalar, or of unknown rank.
    node.outputs[0].dtype = data_type(form.dtype)
    return node


def infer(call: Call) -> list[Fact]:
    a, indices, count = call.input(0), call.input(2).dims, call.attrs["matrices"]
    if a.dims is None or len(a.dims) < 2 or indices is None or count < 1:
        return [Fact(a.dtype)]
    return [Fact(a.dtype, (*call.broadcast(a.dims[:-2], indices), a.dims[-2], call.attrs["N"][0] // count))]


def expand(expander: Expander, patch: Patch, packed: Packed) -> ir.Value:
    assert packed.stack is not None
    count, picks = packed.stack.count, packed.stack.picks
    batch = [count] if isinstance(picks, ir.Value) else picks
    stack = patch.reshape(expander.rows(patch, packed), [*batch, packed.n // count, packed.k])
    stack = patch.op("Transpose", stack, perm=[*range(len(batch)), len(batch) + 1, len(batch)])
    picked = patch.op("Gather", stack, picks) if isinstance(picks, ir.Value) else stack
    node = patch.node("MatMul", [packed.input, picked], {})
    patch.inherit(node)
    return node.outputs[0]


OPERATOR = WeightOperator(
    DOMAIN,
    "TiledStackMatMul",
    infer,
    read,
    expand,
    ports=Ports(indices={2: lambda node, _: node.attributes.get_int("matrices")}),
)
