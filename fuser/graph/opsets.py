"""Raises a model's opset as far as 21, converting each node whose meaning changed on the way.

onnx's own converter works on a whole serialized model: it drops metadata, and cannot take one over 2 GB.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from fuser.errors import FuserError
from fuser.graph.editing import Editor, Patch
from matchers.graph.ops import REDUCES, describe
from matchers.graph.scopes import all_nodes

OLDEST = 7
"""Older opsets broadcast by other rules."""


class _Unconvertible(Exception):
    pass


def raise_opset(model: ir.Model, target: int, advice: str = "") -> None:
    """The model has no functions."""
    nodes = [node for node in all_nodes(model) if node.domain == ""]
    current = model.opset_imports.get("", target) if nodes else target
    prefix = f"cannot raise the opset from {current} to {target}"
    if current < OLDEST:
        raise FuserError(f"{prefix}: opsets before {OLDEST} are not converted")
    model.opset_imports[""] = target
    model.ir_version = max(
        model.ir_version, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", target)])
    )
    editor = Editor(model)
    for node in nodes:
        try:
            for version, convert in CHANGES.get(node.op_type, {}).items():
                if current < version <= target:
                    convert(editor.at(node), node)
        except _Unconvertible as error:
            raise FuserError(f"{prefix}: {describe(node)} {error}{advice}") from None


def _take(node: ir.Node, name: str) -> Any:
    attr = node.attributes.pop(name, None)
    return None if attr is None else attr.value


def _append(node: ir.Node, values: Sequence[ir.Value | None]) -> None:
    inputs = [*node.inputs, *values]
    while inputs and inputs[-1] is None:
        inputs.pop()
    node.resize_inputs(len(inputs))
    for place, value in enumerate(inputs):
        node.replace_input_with(place, value)


def _to_inputs(names: Sequence[str], patch: Patch, node: ir.Node) -> None:
    """Integer attributes that became inputs. An empty list meant the same as none."""
    lists = [np.atleast_1d([] if (value := _take(node, name)) is None else value).tolist() for name in names]
    _append(node, [patch.ints(values) if values else None for values in lists])


def _scalar_like(patch: Patch, node: ir.Node, value: float | None) -> ir.Value | None:
    """A float attribute as an input of the data's type."""
    if value is None:
        return None
    scalar, data = patch.constant("scalar", np.array(value, np.float32)), node.inputs[0]
    assert data is not None
    if data.dtype is not None:
        return scalar if data.dtype == ir.DataType.FLOAT else patch.cast(scalar, data.dtype)
    if patch.opset < 15:
        raise _Unconvertible("has an input of unknown type")
    return patch.op("CastLike", scalar, data)


def _clip(patch: Patch, node: ir.Node) -> None:
    _append(node, [_scalar_like(patch, node, _take(node, name)) for name in ("min", "max")])


def _pad(patch: Patch, node: ir.Node) -> None:
    _to_inputs(["pads"], patch, node)
    _append(node, [_scalar_like(patch, node, _take(node, "value") or None)])


def _softmax(patch: Patch, node: ir.Node) -> None:
    """It used to work on all axes from `axis` on, flattened."""
    axis, data = node.attributes.get_int("axis", 1), node.inputs[0]
    assert data is not None
    node.attributes["axis"] = ir.AttrInt64("axis", -1)
    if axis == -1 or (data.shape is not None and axis == len(data.shape) - 1):
        return
    flat = patch.op(node.op_type, patch.op("Flatten", data, axis=axis), axis=-1)
    shape = patch.op("Shape", data)
    node.op_type = "Reshape"
    node.attributes.clear()
    if patch.opset >= 14:
        node.attributes["allowzero"] = ir.AttrInt64("allowzero", 1)
    node.replace_input_with(0, flat)
    _append(node, [shape])


def _split_evenly(_: Patch, node: ir.Node) -> None:
    if len(node.inputs) < 2 or node.inputs[1] is None:
        node.attributes["num_outputs"] = ir.AttrInt64("num_outputs", len(node.outputs))


def _dropout_mask(_: Patch, node: ir.Node) -> None:
    if any(mask.uses() or mask.is_graph_output() for mask in node.outputs[1:]):
        raise _Unconvertible("has a mask, whose type changed in opset 10")
    node.resize_outputs(1)


def _dropout_ratio(_: Patch, node: ir.Node) -> None:
    _take(node, "ratio")  # It only ever applied in training mode, which is off.


def _batch_norm_spatial(_: Patch, node: ir.Node) -> None:
    if _take(node, "spatial") == 0:
        raise _Unconvertible("has spatial=0, which opset 9 removed")


def _batch_norm_outputs(_: Patch, node: ir.Node) -> None:
    if any(output.name for output in node.outputs[1:]):
        raise _Unconvertible("has training outputs, which changed in opset 14")


def _resize_mode(_: Patch, node: ir.Node) -> None:
    if node.attributes.get_string("coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        raise _Unconvertible("uses tf_half_pixel_for_nn, which opset 13 removed")


def _scatter(_: Patch, node: ir.Node) -> None:
    node.op_type = "ScatterElements"


def _roi_align(_: Patch, node: ir.Node) -> None:
    node.attributes.add(ir.AttrString("coordinate_transformation_mode", "output_half_pixel"))


def _grid_sample(_: Patch, node: ir.Node) -> None:
    mode = node.attributes.get_string("mode", "bilinear")
    node.attributes.add(ir.AttrString("mode", mode.removeprefix("bi")))


def _dft(patch: Patch, node: ir.Node) -> None:
    axis = _take(node, "axis")
    axis_input = patch.constant("axis", np.array(1 if axis is None else axis, np.int64))
    _append(node, [None] * (2 - len(node.inputs)) + [axis_input])


def _refuse(_: Patch, node: ir.Node) -> None:
    raise _Unconvertible("means something else in the newer opset")


_axes = partial(_to_inputs, ["axes"])

CHANGES: dict[str, dict[int, Callable[[Patch, ir.Node], None]]] = {
    **{op: {18: _axes} for op in REDUCES - {"ReduceSum"}},
    **{op: {13: _axes} for op in ("ReduceSum", "Squeeze", "Unsqueeze")},
    **{op: {13: _softmax} for op in ("Softmax", "LogSoftmax", "Hardmax")},
    "BatchNormalization": {9: _batch_norm_spatial, 14: _batch_norm_outputs},
    "Clip": {11: _clip},
    "DFT": {20: _dft},
    "Dropout": {10: _dropout_mask, 12: _dropout_ratio},
    "GridSample": {20: _grid_sample},
    "GroupNormalization": {21: _refuse},
    "OneHot": {11: _refuse},
    "Pad": {11: _pad},
    "Resize": {11: _refuse, 13: _resize_mode},
    "RoiAlign": {16: _roi_align},
    "Scan": {9: _refuse},
    "Scatter": {11: _scatter},
    "Slice": {10: partial(_to_inputs, ["starts", "ends", "axes"])},
    "Split": {13: partial(_to_inputs, ["split"]), 18: _split_evenly},
    "TopK": {10: partial(_to_inputs, ["k"])},
    "Upsample": {9: _refuse, 10: _refuse},
}
"""For each operator, the opsets that changed it, oldest first. Every other change only added to it."""
