"""Runs a small MoE or QMoE beside its conversion, as their routing is not what their description says.

It has the node's own routing and activation. Some experts tie, and one is idle.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from fuser.formats import pack_bits
from fuser.graph.editing import Editor
from fuser.layers.experts.matrices import Matrices
from fuser.layers.experts.stock import reading
from fuser.operators.layer import FLOAT, Layer, replace_layers
from fuser.passes.layers.conversion_check import Verdicts
from fuser.passes.layers.excerpts import ORDINARY, Excerpt, compare
from fuser.registry import ordinary_shapes
from matchers.lazy.expr import Array

_ROWS, _WIDTH, _INNER, _SPARE_EXPERTS, _OPSET = 12, 16, 32, 3, 21
_KEPT = ("k", "normalize_routing_weights", "activation", "swiglu")
"""How the names of the attributes begin that are not about the codes."""


def routing_agrees(layer: Layer, verdicts: Verdicts) -> bool | None:
    """None if onnxruntime does not run it on floats. `verdicts` keeps those of earlier nodes."""
    if not reading.has_usual_kernel(layer):
        return None
    node, is_weighted = layer.node, layer.optional(reading.ROUTER_WEIGHTS) is not None
    settings = tuple((name, x.value) for name, x in node.attributes.items() if name.startswith(_KEPT))
    if (key := (node.op_type, settings, is_weighted)) not in verdicts:
        verdicts[key] = _verdict(layer, dict(settings), is_weighted)
    return verdicts[key]


def _verdict(layer: Layer, settings: dict[str, object], is_weighted: bool) -> bool | None:
    random, count = np.random.default_rng(0), layer.setting("k", 1) + _SPARE_EXPERTS
    feed: dict[int, Array] = {0: random.normal(size=(_ROWS, _WIDTH)).astype(np.float32)}
    for place in (reading.LOGITS, *[reading.ROUTER_WEIGHTS] * is_weighted):
        feed[place] = random.integers(-1, 3, (_ROWS, count)).astype(np.float32)
    feed[reading.LOGITS][:, 0] = -9
    first = _INNER * (1 + (settings.get("activation_type") == "swiglu"))
    stored: dict[int, Array] = {}
    for places, shape in zip(
        reading.PLACES[layer.node.op_type], ((first, _WIDTH), (_WIDTH, _INNER)), strict=False
    ):
        codes = random.integers(0, 16, (count, *shape), np.uint8)
        stored[places.bias] = random.normal(size=codes.shape[:2]).astype(np.float32)
        if places.scales is None:
            stored[places.weight] = codes.astype(np.float32) / 8 - 1
        else:
            stored |= {
                places.weight: pack_bits(codes, 4),
                places.scales: np.full(codes.shape[:2], 0.125, np.float32),
            }

    def alone() -> Excerpt:
        fed = {place: ir.val(f"x{place}", FLOAT, ir.Shape(x.shape)) for place, x in feed.items()}
        given = fed | {place: ir.val(f"x{place}", const_value=ir.tensor(x)) for place, x in stored.items()}
        inputs, y = [*map(given.get, range(max(given) + 1))], ir.val("y")
        node = ir.node(layer.node.op_type, inputs, settings, domain=layer.node.domain, outputs=[y])  # type: ignore[arg-type]
        return Excerpt([node], fed, [y], _OPSET)

    converted = alone()
    editor, (node,) = Editor(converted.model), converted.model.graph
    copy = Layer(node, editor.at(node), ordinary_shapes(converted.model))
    floats = {place: _as_floats(each) for place, each in reading.stacks(copy).items()}
    replace_layers(editor, [(copy, reading.emit(copy, floats).outputs)], ())
    verdict = compare(alone(), converted, [(ORDINARY, feed)])
    return None if verdict is not None and verdict.code == "cannot-run" else verdict is None


def _as_floats(matrices: Matrices) -> Matrices:
    return replace(matrices, coding=None, each=matrices.floats)
