"""The weights that a runtime multiplies as integers already, and whether onnxruntime can overflow on them.

Without VNNI, x86 multiplies unsigned by signed bytes with an instruction that adds each two neighbouring
products in 16 bits, and saturates. Any other mix of types takes a path that is exact.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np
import onnx_ir as ir

from matchers.graph.dag import CODE_TYPES, Dag, sole_reader
from matchers.graph.refusals import Refusal
from matchers.lazy.cone import Cone
from matchers.lazy.evaluate import slabs
from matchers.lazy.expr import Array, Shape

_INT8, _UINT8 = ir.DataType.INT8, ir.DataType.UINT8
_MICROSOFT = "com.microsoft"

# For each operator, the inputs that may hold a weight's codes.
INTEGER_OPERATORS = {
    ("", "MatMulInteger"): (1, 0),
    ("", "ConvInteger"): (1,),
    ("", "QLinearMatMul"): (3, 0),
    ("", "QLinearConv"): (3,),
    (_MICROSOFT, "QLinearConv"): (3,),
    (_MICROSOFT, "QGemm"): (3, 0),
    (_MICROSOFT, "MatMulIntegerToFloat"): (1, 0),
    (_MICROSOFT, "DynamicQuantizeMatMul"): (1,),
    (_MICROSOFT, "DynamicQuantizeLSTM"): (1, 2),
    (_MICROSOFT, "QAttention"): (1,),
    (_MICROSOFT, "QEmbedLayerNormalization"): (2, 3, 4),
    (_MICROSOFT, "QMoE"): (2, 5, 8),
}
_NO_BYTE_PRODUCT = ("QEmbedLayerNormalization", "QMoE")
LARGEST_PAIR = 128
"""Of the sum of two signed neighbours. 255 * 128 and 128 * 256 are the largest products that 16 bits hold."""


def pair_sums(rows: Array) -> Array:
    """The magnitude of the sum of each two neighbours that the kernel adds."""
    wide = rows.astype(np.promote_types(rows.dtype, np.int16), copy=False)
    return np.asarray(np.abs(wide[:, :-1:2] + wide[:, 1::2]))


@dataclass(frozen=True)
class IntegerWeight:
    node: ir.Node
    codes: ir.Value
    partner: ir.DataType | None
    """The type of the integers that the codes are multiplied by."""
    is_left: bool = False
    """The weight is the left operand."""

    @property
    def bits(self) -> int:
        return self.node.attributes.get_int("expert_weight_bits", 4) if self.node.op_type == "QMoE" else 8

    def matrix(self, shape: Shape) -> tuple[int, int]:
        """K and N. The columns of stacked matrices count together."""
        axes = self._summed_axes(len(shape))
        k = prod(shape[axis] for axis in axes)
        return k * 8 // (self.bits or 8), prod(size for axis, size in enumerate(shape) if axis not in axes)

    def saturating_share(self, cone: Cone) -> float:
        """The share of the pairs along K that overflow if both their activations are as large as can be."""
        # ConvInteger alone hands its weight to the kernel as the left operand.
        is_left = self.is_left or self.node.op_type == "ConvInteger"
        try:
            expr = cone.lower()
            types = (expr.dtype, self.partner) if is_left else (self.partner, expr.dtype)
            if types != (_UINT8, _INT8) or self.node.op_type in _NO_BYTE_PRODUCT or not expr.size:
                return 0.0
            if self._is_depthwise(expr.shape):
                return 0.0
            codes = cone.evaluator.whole(expr)
        except Refusal:
            return 0.0
        axes, (k, n) = self._summed_axes(codes.ndim), self.matrix(expr.shape)
        columns = np.moveaxis(codes, axes, range(-len(axes), 0))[(None,) * (codes.ndim == len(axes))]
        limit, over = LARGEST_PAIR * (1 + is_left), 0
        for window in slabs(len(columns), codes.size // len(columns)):
            over += int(np.count_nonzero(pair_sums(window.of(columns).reshape(-1, k)) > limit))
        return over / max(n * (k // 2), 1)

    def _summed_axes(self, rank: int) -> tuple[int, ...]:
        """In the order in which the kernel walks them."""
        op, attributes = self.node.op_type, self.node.attributes
        if op == "ConvInteger":
            return tuple(range(1, rank))
        if op.endswith("Conv"):
            return (*range(2, rank), 1)
        is_turned = bool(attributes.get_int("transA" if self.is_left else "transB", 0))
        return (max(rank - 1 if op in _NO_BYTE_PRODUCT or is_turned != self.is_left else rank - 2, 0),)

    def _is_depthwise(self, shape: Shape) -> bool:
        group = self.node.attributes.get_int("group", 1)
        return self.node.op_type.endswith("Conv") and shape[:2] == (group, 1)


def integer_weights(dag: Dag, node: ir.Node) -> Iterator[IntegerWeight]:
    places = INTEGER_OPERATORS.get((node.domain, node.op_type), ())
    for place in places:
        codes = node.inputs[place] if place < len(node.inputs) else None
        if (
            codes is None
            or not dag.is_stored(codes)
            or dag.dtype(codes) not in CODE_TYPES
            or not dag.rank(codes)
        ):
            continue
        other = node.inputs[0 if place else places[0]]
        partner = (
            _UINT8 if node.op_type.startswith("Dynamic") else None if other is None else dag.dtype(other)
        )
        yield IntegerWeight(node, codes, partner, is_left=not place)
    if (codes := _between_quantizers(dag, node)) is not None:
        yield IntegerWeight(node, codes, _UINT8)  # On x86, onnxruntime makes signed activations unsigned.


def _between_quantizers(dag: Dag, node: ir.Node) -> ir.Value | None:
    """The codes of a Conv that runtimes load as a QLinearConv, since all that it reads and gives is bytes."""
    if node.op_type != "Conv" or node.domain or len(node.inputs) < 2:
        return None
    x, codes = (_dequantized_bytes(dag, value) for value in node.inputs[:2])
    after = sole_reader(node.outputs[0])
    if after is not None and after.op_type in ("Relu", "Clip"):
        after = sole_reader(after.outputs[0])
    if x is None or codes is None or after is None or after.op_type != "QuantizeLinear":
        return None
    return codes if dag.is_stored(codes) and not dag.is_stored(x) and (dag.rank(codes) or 0) > 2 else None


def _dequantized_bytes(dag: Dag, value: ir.Value | None) -> ir.Value | None:
    node = None if value is None else value.producer()
    if node is None or node.op_type != "DequantizeLinear" or node.attributes.get_int("block_size"):
        return None
    codes = node.inputs[0]
    return codes if codes is not None and dag.dtype(codes) in (_INT8, _UINT8) else None
