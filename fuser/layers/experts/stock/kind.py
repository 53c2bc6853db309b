"""What the kind does on a target that lacks our kernel, and what the probe tries of that."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from fuser.contracts.outcomes import FloatWeight
from fuser.contracts.passes import Job
from fuser.formats import pack_bits
from fuser.graph.editing import data_type
from fuser.layers.experts import operator as experts
from fuser.layers.experts.matrices import Coding, Matrices
from fuser.layers.experts.stock import grouped, moe
from fuser.layers.kind import LayerKind, LayerSample, ProbeCases, present
from fuser.operators.layer import Layer, Results
from fuser.operators.lowbit.packed import Arrays
from matchers.graph.constants import constant_tensor
from matchers.graph.ops import op_of, operand
from matchers.layers.activation.curves import Curve
from matchers.layers.experts.mlps import Gating
from matchers.shapes.inference import Shapes
from matchers.shapes.sizes import Dim

_COUNT, _CHOSEN, _WIDTH, _INNER, _BLOCK = 5, 2, 64, 96, 32


def _samples(sample: LayerSample) -> Iterator[ir.Node]:
    """Ids repeat, one expert is idle, and weights have either sign."""
    random = np.random.default_rng(0)

    def matrices(n: int, k: int) -> Matrices:
        bias = random.normal(size=(_COUNT, n)).astype(sample.form.dtype) if sample.has("bias") else None
        if sample.form.operator == moe.FLOATS.name:
            floats = random.normal(size=(_COUNT, n, k)) / math.sqrt(k)
            return Matrices.of_floats(lambda: floats, _COUNT, n, k, bias)
        shape, has_zeros = (_COUNT * n, k // _BLOCK), sample.has("zero_points")
        arrays = Arrays(
            random.integers(0, 256, (*shape, _BLOCK // 2), np.uint8),
            random.integers(1, 8, shape).astype(np.float32) / 256,
            pack_bits(random.integers(6, 10, shape, np.uint8), 4) if has_zeros else None,
        )
        coding = Coding(
            4, _BLOCK, "packed" if has_zeros else "none", "int8" if sample.has("int8") else "exact"
        )
        return Matrices.of_codes(lambda: arrays, _COUNT, n, k, coding, bias)

    up, gating = None if sample.has("ungated") else matrices(_INNER, _WIDTH), Gating(Curve("silu"))
    if sample.has("clamped") and up:
        gating = Gating(Curve("silu", 1.702), -math.inf, 1, -1, 1, 1)
    mlps = experts.Mlps(matrices(_INNER, _WIDTH), up, matrices(_WIDTH, _INNER), gating)
    x, weights = (
        sample.noise(name, "batch", "tokens", n) for name, n in (("x", _WIDTH), ("weights", _CHOSEN))
    )
    chosen = [random.integers(1, _COUNT, feed["weights"].shape) for feed in sample.feeds]
    ids = sample.input("ids", ("batch", "tokens", _CHOSEN), chosen)
    yield experts.emit(sample.patch, x, ids, weights, mlps, data_type(sample.form.dtype))


class StockExperts(LayerKind):
    operator = experts.OPERATOR
    stock = (moe.FLOATS, moe.CODES)
    probe = ProbeCases(
        _samples,
        ("bias", "ungated", "clamped", "zero_points", "int8"),
        usual=("bias", "clamped"),
        long_input=("many_queries",),
        foreign={moe.FLOATS.name: ("zero_points", "int8")},
    )

    def traits(self, node: ir.Node, shapes: Shapes, tokens: Dim = None) -> frozenset[str]:
        gate, up, down, gating, _ = experts.read(node)
        codings = list(filter(None, (gate.coding, down.coding)))
        return present(
            many_queries=True,
            bias=any(each and each.bias is not None for each in (gate, up, down)),
            ungated=up is None,
            clamped=math.isfinite(gating.gate_max),
            zero_points=any(each.zero_point != "none" for each in codings),
            int8=any(each.accuracy == "int8" for each in codings),
        )

    def has_form(self, job: Job, node: ir.Node, shapes: Shapes, dtype: ir.DataType, opset: int) -> bool:
        """Whether the target can run a node of ours so that an idle expert is never read."""
        offered = self.operators_for(job.backend.layers, node, dtype, opset, self.traits(node, shapes))
        return bool(offered) or grouped.runs_on(job.profile, experts.read(node), dtype, opset)

    def write_standard(self, job: Job, layer: Layer) -> Results | None:
        runs = grouped.runs_on(job.profile, experts.read(layer.node), layer.dtype, layer.patch.opset)
        return grouped.write(layer, job.profile, job.spool) if runs else None

    def float_weights(self, nodes: Iterable[ir.Node]) -> Iterator[FloatWeight]:
        for node in nodes:
            holder = next((each for each in (self.operator, *self.stock) if each.describes(node)), None)
            for place in holder.weights if holder else [1] * (op_of(node) == "Gemm"):
                tensor = None if (value := operand(node, place)) is None else constant_tensor(value)
                if tensor is not None and tensor.dtype.is_floating_point():
                    k = tensor.shape.numpy()[-1]
                    yield FloatWeight(tensor, "projection", tensor.size // max(k, 1), k)
