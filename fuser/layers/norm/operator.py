"""ai.fuser Norm(X, gain?, bias?, residual?) -> Y, sum?"""

from dataclasses import asdict

import onnx_ir as ir

from fuser.formats import DOMAIN
from fuser.graph.editing import Patch
from fuser.operators.layer import Layer, Results, setting, without_defaults
from fuser.operators.operator import LayerOperator, like_input
from matchers.layers.norm.moments import Divisor

_DEFAULTS = {"centred": 0, "epsilon": 0.0, "offset": 0.0, "floor": 0.0}


def emit(patch: Patch, inputs: list[ir.Value | None], divisor: Divisor, *, outputs: int = 1) -> ir.Node:
    attrs = without_defaults(_DEFAULTS, **asdict(divisor) | {"centred": int(divisor.centred)})
    return patch.node(OPERATOR.name, inputs, attrs, domain=DOMAIN, outputs=outputs)


def read(node: ir.Node) -> Divisor:
    centred, *numbers = (setting(node, name, default) for name, default in _DEFAULTS.items())
    return Divisor(bool(centred), *numbers)


def with_residual(layer: Layer) -> ir.Value:
    residual = layer.optional(3)
    return layer.input(0) if residual is None else layer.patch.op("Add", layer.input(0), residual)


def expand(layer: Layer) -> Results:
    patch, divisor, total = layer.patch, read(layer.node), with_residual(layer)
    x = patch.retype(total, layer.dtype, ir.DataType.FLOAT)
    if divisor.centred:
        x = patch.op("Sub", x, patch.with_axes("ReduceMean", x, [-1]))
    variance = patch.with_axes("ReduceMean", patch.op("Pow", x, patch.scalar(2)), [-1])
    root = patch.op("Sqrt", patch.op("Add", variance, patch.scalar(divisor.epsilon)))
    for op, number in (("Add", divisor.offset), ("Max", divisor.floor)):
        root = patch.op(op, root, patch.scalar(number)) if number else root
    y = patch.op("Div", x, root)
    for op, index in (("Mul", 1), ("Add", 2)):
        y = patch.op(op, y, layer.input(index)) if layer.optional(index) else y
    return [layer.narrow(y), total]


OPERATOR = LayerOperator(DOMAIN, "Norm", lambda call: like_input(call) * 2, "norm", expand)
