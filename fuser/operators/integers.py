"""Gives a dynamically or statically quantized model float activations. Its weights keep their codes.

First each integer operator is spelled as DequantizeLinear -> its float counterpart -> QuantizeLinear. Then
the pairs on activations go, whether they were written here or by a quantizer.
"""

from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from fuser.formats import FLOAT_ACTIVATIONS
from fuser.graph.editing import Editor, Patch, drop_unused_imports, remove_dead
from fuser.operators.operator import MICROSOFT
from matchers.graph.dag import Dag
from matchers.graph.ops import MEASURES, op_of, operand, operands
from matchers.lazy.cone import constant_array
from matchers.lazy.elementwise import FLOAT
from matchers.lazy.expr import Array
from matchers.weights.activation_codes import DEQUANTIZE, Range, Rounding, clips, pair_of, rounding_of
from matchers.weights.integer_products import IntegerProduct, input_at, integer_parts, may_round

# onnxruntime's QLinear operators that take each operand's codes, scale and zero point, and then the result's.
_IN_TRIPLES = ("Add", "Mul", "Sigmoid", "LeakyRelu", "Softmax")
_LARGEST_VECTOR = 1 << 20


@dataclass(frozen=True)
class Dequantized:
    products: int
    """With a weight."""
    clips: int
    """The ranges that were kept."""


def dequantize_activations(model: ir.Model, dag_of: Callable[[ir.Model], Dag]) -> Dequantized | None:
    """None if the model has no such product, and is as it was."""
    if not may_round(model):
        return None
    dag = dag_of(model)
    if not (parts := integer_parts(dag)).count:
        return None
    editor, inside = Editor(model), set(parts.nodes)
    patches = {each.output: _product(editor, each) for each in parts.products}
    for node in dag.ordered(parts.nodes):
        if node.domain == MICROSOFT and (spelled := _other(editor.at(node), dag, node)):
            patches[node.outputs[0]] = spelled
    for old, (patch, results) in patches.items():
        inside.update(patch.nodes)
        for before, after in zip((old, *patch.anchor.outputs[1:]), results, strict=False):
            patch.replace(before, after)
    remove_dead((), patches)
    kept = _drop_pairs(editor, dag_of(model), inside)
    drop_unused_imports(model, [MICROSOFT])
    model.metadata_props[FLOAT_ACTIVATIONS] = "1"
    return Dequantized(parts.count, kept)


Written = tuple[Patch, list[ir.Value]]


def _product(editor: Editor, found: IntegerProduct) -> Written:
    node, spelling = found.node, found.spelling
    patch = editor.at(found.output.producer() or node)
    patch.stem = editor.at(node).stem
    a, b = (
        each.value if each.scale is None else patch.op("DequantizeLinear", each.value, each.scale, each.zero)
        for each in found.operands
    )
    if found.weight is not None:
        weight = _weight(patch, (a, b)[found.weight], found.scale, found.zero)
        a, b = (a, weight) if found.weight else (weight, b)
    bias = patch.constant("bias", found.bias) if isinstance(found.bias, np.ndarray) else found.bias
    attributes: dict[str, Any] = dict(node.attributes)
    if spelling.op == "Attention":
        inputs = [a, b, bias, operand(node, 5), operand(node, 8)]
        new = patch.node("Attention", inputs, attributes, domain=MICROSOFT, outputs=len(node.outputs))
        patch.inherit(new)
        return patch, list(new.outputs)
    y = patch.node(spelling.op, [a, b], {k: v for k, v in attributes.items() if k != "alpha"}).outputs[0]
    if found.weight is None and found.scale != 1:
        y = patch.op("Mul", y, patch.constant("factor", found.scale))
    y = y if bias is None else patch.op("Add", y, bias)
    if (alpha := node.attributes.get_float("alpha", 1.0)) != 1:
        y = patch.op("Mul", y, patch.scalar(alpha))
    if (scale := input_at(node, spelling.result)) is not None:
        y = patch.op("QuantizeLinear", y, scale, operand(node, spelling.result + 1))
    return patch, [y]


def _weight(patch: Patch, codes: ir.Value, scale: Array, zero: Array) -> ir.Value:
    """No DequantizeLinear: it has no axis before opset 13, and a runtime would never fold it."""
    levels = patch.cast(codes, FLOAT)
    levels = patch.op("Sub", levels, patch.constant("zero_point", zero)) if zero.any() else levels
    return patch.op("Mul", levels, patch.constant("scale", scale))


def _other(patch: Patch, dag: Dag, node: ir.Node) -> Written | None:
    """For the operators that work on codes between the products."""
    op, inputs = node.op_type.removeprefix("QLinear"), [*node.inputs, None]
    attributes: dict[str, Any] = {k: v for k, v in node.attributes.items() if k != "opset"}

    def floats(start: int, count: int) -> list[ir.Value]:
        return [patch.op("DequantizeLinear", *inputs[start + 3 * n :][:3]) for n in range(count)]

    if op == "QEmbedLayerNormalization":
        tables = [
            inputs[at] and patch.op("DequantizeLinear", inputs[at], *inputs[at + 6 :: 5][:2])
            for at in range(2, 7)
        ]
        arguments = [*inputs[:2], *tables, inputs[7]]
        new = patch.node(op[1:], arguments, attributes, domain=MICROSOFT, outputs=len(node.outputs))
        return patch, list(new.outputs)
    if op == "Concat":
        values, grid = floats(2, len(node.inputs) // 3), inputs[:2]
    elif op == "Where":
        values, grid = [operands(node)[0], *floats(1, 2)], inputs[7:9]
    elif op in _IN_TRIPLES:
        if op == "Softmax":
            # Its axis means what it did in the opset that it names. The last one means the same in all.
            axis, rank = node.attributes.get_int("axis", -1), dag.rank(operands(node)[0]) or 0
            if axis not in (-1, rank - 1) and (node.attributes.get_int("opset", 0) < 13) != (dag.opset < 13):
                return None
            attributes["axis"] = axis
        count = 1 + (op in ("Add", "Mul"))
        values, grid = floats(0, count), inputs[3 * count :][:2]
    else:
        return None
    if grid[1] is None:
        grid[1] = patch.scalar(0, dag.dtype(operands(node)[0]) or ir.DataType.UINT8)
    return patch, [patch.op("QuantizeLinear", patch.node(op, values, attributes).outputs[0], *grid)]


def _drop_pairs(editor: Editor, dag: Dag, inside: Set[ir.Node]) -> int:
    """Says how many of them leave a clip. Dequantized biases, gains and numbers become plain floats."""
    nodes = dag.ordered(node for node in inside if node in dag.graph)
    pairs = {node: found for node in nodes if (found := pair_of(dag, node)) and found.quantizer in inside}
    dropped = {found.quantizer for found in pairs.values()}
    measures = {
        node: found
        for node in dag.ordered(dag.graph)
        if op_of(node) in MEASURES and (found := rounding_of(dag, operands(node)[0]))
        if found.quantizer in dropped
    }
    sources = dict.fromkeys(x.producer() for node in nodes for x in operands(node))
    vectors = {node: array for node in sources if node and (array := _vector(dag, node)) is not None}
    floats = _Floats(editor, clips(dag))
    for node, array in vectors.items():
        _replace(editor.at(node), editor.at(node).constant("floats", array))
    for node, rounding in pairs.items():
        _replace(editor.at(node), floats.of(rounding))
    unread = [operands(node)[0] for node in measures]
    for node, rounding in measures.items():
        node.replace_input_with(0, floats.of(rounding))
    remove_dead([*vectors, *pairs], unread)
    return len(dropped & floats.clips.keys())


def _vector(dag: Dag, node: ir.Node) -> Array | None:
    shape = dag.shape(node.outputs[0]) if op_of(node) in DEQUANTIZE else None
    if shape is None or sum(size != 1 for size in shape) > 1 or dag.dtype(node.outputs[0]) != FLOAT:
        return None
    array = constant_array(dag, node.outputs[0], _LARGEST_VECTOR)
    return None if array is None else np.array(array, np.float32)


def _replace(patch: Patch, new: ir.Value) -> None:
    old = patch.anchor.outputs[0]
    if old.is_graph_output():
        patch.replace(old, patch.op("Identity", new))
    else:
        old.replace_all_uses_with(new)


class _Floats:
    """The floats that codes stand for. Each node that moves codes gets one twin that moves floats."""

    def __init__(self, editor: Editor, clips: dict[ir.Node, Range]) -> None:
        self._editor, self.clips = editor, clips
        self._twins: dict[ir.Value, ir.Value] = {}

    def of(self, rounding: Rounding) -> ir.Value:
        quantizer, twins = rounding.quantizer, self._twins
        codes, value = quantizer.outputs[0], operands(quantizer)[0]
        if quantizer in self.clips and codes not in twins:
            patch = self._editor.at(quantizer)
            twins[codes] = patch.op("Clip", value, *map(patch.scalar, self.clips[quantizer]))
        value = twins.get(codes, value)
        for codes in rounding.carried:
            if codes not in twins and (node := codes.producer()) is not None:
                inputs, count = [value, *node.inputs[1:]], len(node.outputs)
                twin = self._editor.at(node).node(node.op_type, inputs, node.attributes, outputs=count)
                twins.update(zip(node.outputs, twin.outputs, strict=True))
            value = twins[codes]
        return value
