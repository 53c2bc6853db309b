"""The shapes of the operators that compute: elementwise ones, products, and those that slide a window.

Runtimes and onnx's own inference round windows and steps differently at the edges. There a size is disputed.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from matchers.graph.ops import BROADCASTS
from matchers.graph.schemas import parse_einsum
from matchers.shapes import sizes
from matchers.shapes.call import Call, Unknown
from matchers.shapes.facts import Dims
from matchers.shapes.sizes import Dim

_POOLS = ("MaxPool", "AveragePool", "LpPool")


def _elementwise(call: Call) -> list[Dims]:
    if "broadcast" in call.attrs:  # Before opset 7.
        return [call.dims()]
    return [call.broadcast(*map(call.dims, range(len(call.inputs))))]


def _matmul(call: Call) -> list[Dims]:
    a, b = call.dims(0), call.dims(1)
    call.same(a[-1], b[-min(len(b), 2)])
    return [(*call.broadcast(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:])]


def _gemm(call: Call) -> list[Dims]:
    (m, k), (depth, n) = (
        call.dims(index)[:: -1 if call.attrs.get(flag) else 1]
        for index, flag in enumerate(("transA", "transB"))
    )
    call.same(k, depth)
    return [(m, n)]


def _einsum(call: Call) -> list[Dims]:
    shapes = [call.dims(index) for index in range(len(call.inputs))]
    terms, output = parse_einsum(call.attrs["equation"], [len(dims) for dims in shapes])
    found: dict[str, Dim] = {}
    for term, dims in zip(terms, shapes, strict=True):
        for label, size in zip(term, dims, strict=True):
            (found[label],) = call.broadcast([found.get(label, 1)], [size])
    return [tuple(found[label] for label in output)]


def _constant_of_shape(call: Call) -> list[Dims]:
    return [tuple(size if sizes.never_negative(size) else None for size in call.items(0) or ())]


def _agreed(call: Call, answers: Iterable[int]) -> Dim:
    first, *others = set(answers)
    return call.disputed() if others else first


def _window(call: Call) -> list[Dims]:
    """A convolution or a pooling."""
    (batch, channels, *space), attrs = call.dims(), call.attrs
    kernel = attrs.get("kernel_shape") or call.dims(1)[2:]
    if call.op not in _POOLS:
        call.same(channels, sizes.multiply(call.dims(1)[1], attrs.get("group", 1)))
        channels = call.dims(1)[0]
    return [(batch, channels, *convolved(call, space, kernel))] * call.outputs


def convolved(call: Call, lengths: Sequence[Dim], kernel: Sequence[Dim]) -> list[Dim]:
    """The number of windows along each axis."""
    space, attrs = list(lengths), call.attrs
    rank, mode = len(space), attrs.get("auto_pad", "NOTSET")
    pads = (mode == "NOTSET" and attrs.get("pads")) or [0] * 2 * rank
    strides, dilations = (attrs.get(name) or [1] * rank for name in ("strides", "dilations"))
    for axis, (length, stride) in enumerate(zip(space, strides, strict=True)):
        reach = sizes.multiply(sizes.subtract(kernel[axis], 1), dilations[axis])
        lost = 0 if mode.startswith("SAME") else sizes.subtract(reach, pads[axis] + pads[rank + axis])
        covered = sizes.add(sizes.subtract(length, lost), stride - 1)
        if call.op not in _POOLS:
            if not sizes.never_negative(covered):
                call.usually_not_negative(sizes.subtract(covered, stride))
            space[axis] = sizes.quotient(covered, stride)
        elif mode.startswith("SAME") and dilations[axis] > 1:
            space[axis] = call.disputed()  # onnxruntime pads as if there were no dilation.
        elif attrs.get("ceil_mode") and stride > 1:
            space[axis] = _rounded_up(call, covered, stride, sizes.add(length, pads[axis]))
        else:
            space[axis] = _rounded_down(call, covered, stride, lost)
    return space


def _rounded_down(call: Call, covered: Dim, stride: int, lost: Dim) -> Dim:
    """Where the input is a little shorter than the window, onnxruntime gives one window and the spec none."""
    if isinstance(covered, int):
        return covered // stride if covered >= stride else call.disputed()
    if stride == 1 or sizes.at_most(lost, 0):
        return sizes.quotient(covered, stride)
    count = sizes.quotient(covered, stride)
    short = sizes.least(1, sizes.not_below_zero(covered))
    return call.if_empty(sizes.not_below_zero(sizes.subtract(covered, stride - 1)), short, count)


def _rounded_up(call: Call, covered: Dim, stride: int, end: Dim) -> Dim:
    """Before opset 22, onnx counts a last window that starts past the input's end. Runtimes drop it."""
    if not isinstance(covered, int) or not isinstance(end, int):
        return None
    count = -(-covered // stride)
    padded_freely = call.attrs.get("auto_pad", "NOTSET") != "NOTSET" and covered % stride
    return call.disputed() if covered < stride or padded_freely or (count - 1) * stride >= end else count


def _conv_transpose(call: Call) -> list[Dims]:
    """With SAME, onnxruntime does not pad outwards, as a stride wider than the kernel would need."""
    (batch, _, *space), (_, channels, *kernel), attrs = call.dims(), call.dims(1), call.attrs
    pairs = zip(kernel, attrs.get("strides") or (), strict=False)
    wide = any(attrs.get("output_padding", ())) or not all(sizes.at_most(step, size) for size, step in pairs)
    if not (wide and attrs.get("auto_pad", "").startswith("SAME")):
        raise Unknown
    return [(batch, sizes.multiply(channels, attrs.get("group", 1)), *(call.disputed() for _ in space))]


def _resize(call: Call) -> list[Dims]:
    dims, attrs = list(call.dims()), call.attrs
    axes = normalize_axis_tuple(attrs.get("axes") or list(range(len(dims))), len(dims))
    if call.has(3) and (wanted := call.items(3)):
        stretched = attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
        for axis, size in zip(axes, wanted, strict=True):
            dims[axis] = size if stretched and sizes.never_negative(size) else None
        return [tuple(dims)]
    # The spec scales only the region that is cropped, and onnxruntime the whole.
    cropped = attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    for axis, scale in zip(axes, call.items(2 if len(call.inputs) > 2 else 1, "scales") or (), strict=True):
        if scale is None or cropped:
            dims[axis] = None
        elif isinstance(size := dims[axis], int):
            # 5 * 1.4 is rounded down to 7 in float32, and to 6 where the product is a double.
            dims[axis] = _agreed(call, (int(kind(size) * kind(scale)) for kind in (np.float32, float)))
        else:
            dims[axis] = sizes.multiply(size, int(scale)) if scale.is_integer() else None
    return [tuple(dims)]


def _range(call: Call) -> list[Dims]:
    start, limit, step = ((call.items(index) or [None])[0] for index in range(3))
    if all(isinstance(item, float) for item in (start, limit, step)):
        short = np.float32(limit) - np.float32(start)
        counts = (limit - start) / step, float(short) / step, short / np.float32(step)
        return [(_agreed(call, (max(0, math.ceil(count)) for count in counts)),)]
    if not isinstance(step, int) or not step:
        return [(None,)]
    span = sizes.not_below_zero(sizes.subtract(limit, start) if step > 0 else sizes.subtract(start, limit))
    return [(sizes.quotient(sizes.add(span, abs(step) - 1), abs(step)),)]


COMPUTE_RULES: dict[str, Callable[[Call], list[Dims]]] = {
    **dict.fromkeys(BROADCASTS, _elementwise),
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Einsum": _einsum,
    "ConstantOfShape": _constant_of_shape,
    **dict.fromkeys(("Conv", *_POOLS), _window),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "ConvTranspose": _conv_transpose,
    "Range": _range,
}
