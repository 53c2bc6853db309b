"""Our node with products of their own for each expert, which get only the rows that chose it.

sort the choices -> Split -> gate and up -> Concat -> activation -> Split -> down -> Concat -> put back
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from fuser.graph.grouping import GROUPING_OPSET, Groups
from fuser.layers.experts import operator as experts
from fuser.layers.experts.matrices import Matrices
from fuser.layers.experts.stock.choices import Choices, biases, keeps_scales
from fuser.operators.checks import type_name
from fuser.operators.layer import Layer, Results
from fuser.operators.lowbit import matmul_nbits
from fuser.operators.lowbit.packed import spooled, with_blocks
from fuser.storage.spool import Spool
from fuser.targets import Form, Profile
from matchers.lazy.expr import Array


def form_of(matrices: Matrices, dtype: ir.DataType) -> Form | None:
    """None for floats."""
    if (coding := matrices.coding) is None:
        return None
    form = Form("matmul", coding.bits, 0, type_name(dtype), coding.zero_point, coding.accuracy)
    return with_blocks(form, matrices.k, coding.block_size)


def runs_on(profile: Profile, mlps: experts.Mlps, dtype: ir.DataType, opset: int) -> bool:
    """No other runtime is known to run a product on a number of rows that may be none."""
    if profile.runtime != "onnxruntime" or opset < GROUPING_OPSET:
        return False
    forms = filter(None, (form_of(each.in_whole_bits(), dtype) for each in (mlps.gate, mlps.down)))
    has_codebook = any(each.coding and each.coding.codebook for each in (mlps.gate, mlps.down))
    return keeps_scales(mlps, dtype) and not has_codebook and not any(map(profile.rejects, forms))


def write(layer: Layer, profile: Profile, spool: Spool) -> Results:
    patch, dtype, mlps = layer.patch, layer.dtype, experts.read(layer.node).in_whole_bits()
    choices = Choices.of(layer, mlps)
    groups = Groups.by(patch, choices.ids, mlps.gate.count)

    def stored(role: str, arrays: Sequence[Array]) -> ir.Value | None:
        """The rows of gate, and then those of up."""
        if not arrays or arrays[0] is None:
            return None
        joint = np.concatenate(arrays)
        joint = joint if joint.dtype == np.uint8 else joint.astype(dtype.numpy(), copy=False)
        return patch.constant(role, spooled(spool, joint))

    def linear(x: ir.Value, parts: Sequence[Matrices]) -> ir.Value:
        form, n, k = form_of(parts[0], dtype), sum(part.n for part in parts), parts[0].k
        matrices, added = zip(*(part.each() for part in parts), strict=True), biases(parts, dtype)

        def product(rows: ir.Value, index: int) -> ir.Value:
            bias = stored("bias", [each[index] for each in added])
            if form is None:
                return patch.op("Gemm", rows, stored("weight", next(matrices)), bias, transB=1)
            inputs = map(stored, ("weight", "scales", "zero_points"), zip(*next(matrices), strict=True))
            return matmul_nbits.emit(patch, [rows, *inputs, None, bias], form, k, n).outputs[0]

        return groups.multiply(x, product)

    first = linear(groups.sort(choices.rows()), choices.first)
    gate, up = patch.split(first, [mlps.gate.n] * 2) if mlps.up else (first, None)
    return [choices.summed(groups.unsort(linear(experts.gated(layer, gate, up, profile), [mlps.down])))]
