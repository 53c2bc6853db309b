"""Follows the small integer tensors from which a graph computes its shapes. Some items may be unknown.

A truth is a size that is 0 or 1.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from matchers.graph.ops import SAME_ORDER
from matchers.shapes import sizes
from matchers.shapes.call import Call, Unknown
from matchers.shapes.facts import INTEGERS, MOST_ITEMS, Fact
from matchers.shapes.sizes import Dim

_RANGES = {
    ir.DataType.INT64: range(-(1 << 63), 1 << 63),
    ir.DataType.INT32: range(-(1 << 31), 1 << 31),
    ir.DataType.BOOL: range(2),
}
_PAIRED = ("Reshape", "Slice", "Transpose")
"""torch puts a Pad's sizes in order as a matrix of pairs, with these."""


def _less(a: Dim, b: Dim) -> bool | None:
    return True if sizes.at_most(sizes.add(a, 1), b) else False if sizes.at_most(b, a) else None


def _negated(truth: Dim) -> Dim:
    return sizes.subtract(1, truth)


def _magnitude(a: Dim) -> Dim:
    return sizes.add(sizes.not_below_zero(a), sizes.not_below_zero(sizes.subtract(0, a)))


def _sign(a: Dim) -> Dim:
    return (a > 0) - (a < 0) if isinstance(a, int) else sizes.least(1, a) if sizes.never_negative(a) else None


def _equal(a: Dim, b: Dim) -> Dim:
    if b == 1 and isinstance(a, sizes.Least) and 1 in a.args:
        return a
    return True if a == b else False if _less(a, b) or _less(b, a) else None


def _divide(a: Dim, b: Dim) -> Dim:
    return sizes.quotient(a, b) if sizes.never_negative(a) and sizes.never_negative(b) else None


def _shortfall(a: Dim, b: Dim) -> Dim:
    """`-n % b`, also spelled `(b - n % b) % b`, which pads n up to a multiple of b."""
    if a is None or isinstance(a, int) or not isinstance(b, int) or b < 1:
        return None
    size = sizes.plain(-sum(times * term for term, times in a.as_coefficients_dict().items() if times % b))
    return sizes.subtract(sizes.multiply(_divide(sizes.add(size, b - 1), b), b), size)


def _smaller(a: Dim, b: Dim) -> Dim:
    if sizes.never_negative(a) and sizes.never_negative(b):
        return sizes.least(a, b)
    return a if sizes.at_most(a, b) else b if sizes.at_most(b, a) else None


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": sizes.add,
    "Sub": sizes.subtract,
    "Mul": sizes.multiply,
    "Div": _divide,
    "Mod": lambda a, b: sizes.subtract(a, sizes.multiply(_divide(a, b), b)),
    "Neg": lambda a: sizes.subtract(0, a),
    "Abs": _magnitude,
    "Sign": _sign,
    "Min": lambda *items: reduce(_smaller, items),
    "Max": lambda *items: reduce(
        lambda a, b: sizes.add(b, sizes.not_below_zero(sizes.subtract(a, b))), items
    ),
    "Equal": _equal,
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "LessOrEqual": lambda a, b: _negated(_less(b, a)),
    "GreaterOrEqual": lambda a, b: _negated(_less(a, b)),
    "Not": _negated,
}


def with_items(call: Call, output: Fact, earlier: Sequence[Fact]) -> Fact:
    """The output of a standard node, with its items where they follow from the inputs.

    `earlier` are the outputs before it.
    """
    dims = output.dims
    if (
        output.dtype not in INTEGERS
        or dims is None
        or len(dims) > 1 + (call.op in _PAIRED)
        or not call.has(0)
    ):
        return output
    count = sizes.product(dims)
    if not isinstance(count, int) or count > MOST_ITEMS:
        return output
    try:
        items = _items(call, count, earlier)
    except (Unknown, TypeError, ValueError):
        return output
    except IndexError:
        call.disputed()  # An invalid node is for a runtime to report, if a run comes to it.
        return output
    if items is None or len(items) != count or (count and all(item is None for item in items)):
        return output
    # What would wrap around is unknown. Open sizes are taken to fit int32, in which TensorFlow computes them.
    kept = ((int(x) if x in _RANGES[output.dtype] else None) if isinstance(x, int) else x for x in items)
    return output._replace(items=tuple(kept))


def _array(call: Call) -> NDArray[Any]:
    """The items of the first input, in its shape."""
    return np.array(call.items(0), object).reshape([int(size or 0) for size in call.dims()])


def _sliced(call: Call) -> list[Any]:
    array = _array(call)
    starts, ends, axes, steps = (call.ints(index) or () for index in range(1, 5))
    index = [slice(None)] * array.ndim
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        # Python and ONNX clamp the start of a backward slice differently.
        index[axis] = slice(max(start, -array.shape[axis]), end, step)
    return list(array[tuple(index)].flat)


def _items(call: Call, count: int, earlier: Sequence[Fact]) -> Sequence[Any] | None:
    op, attrs = call.op, call.attrs
    if op == "Shape":
        return call.dims()[attrs.get("start", 0) : attrs.get("end")]
    if op == "Size":
        return [sizes.product(call.dims())]
    if op == "ConstantOfShape":
        return attrs["value"].numpy().reshape(-1).tolist() * count if "value" in attrs else None
    if call.input(0).dtype not in INTEGERS or (op not in _PAIRED and len(call.dims()) > 1):
        return None
    first = call.items(0) or ()
    if op == "Cast" and attrs["to"] == ir.DataType.BOOL != call.input(0).dtype:
        return [_sign(_magnitude(item)) for item in first]
    if op in SAME_ORDER or op == "Cast":
        return first
    if op == "Sign" and call.ordinary:
        return [1 if sizes.symbols_of(x) and sizes.never_negative(x) else _sign(x) for x in first]
    if op == "Expand":
        return list(first) * (count if len(first) == 1 else 1)
    if op == "ReduceProd":
        return None if attrs.get("noop_with_empty_axes") else [sizes.product(first)]
    if op == "ReduceMax" and count == 1:
        return [max(call.ints(0) or ())]
    if op == "Split":
        return first[sum((part.dims or ())[0] for part in earlier) :][:count]  # type: ignore[misc]
    if op == "Slice":
        return _sliced(call) if call.has(1) else None
    if op == "Transpose":
        return list(_array(call).transpose(attrs.get("perm")).flat)
    if op == "Gather":
        return [first[index] for index in call.ints(1) or ()]
    if op == "ScatterElements" and attrs.get("reduction", "none") == "none":  # torch's index_copy
        changed = list(first)
        for index, item in zip(call.ints(1) or (), call.items(2) or (), strict=True):
            changed[index] = item
        return changed
    operands = [call.items(index) or () for index in range(len(call.inputs))]
    if op == "Concat":
        return [item for operand in operands for item in operand]
    for item in first if op == "Div" else ():
        call.usually_not_negative(item)
    if op not in ("Where", "And") and op not in _ELEMENTWISE:
        return None
    columns = zip(*(np.broadcast_to(np.array(operand, object), count) for operand in operands), strict=True)
    if op == "Where":
        return [
            a if a == b else (a if pick else b) if isinstance(pick, int) else None for pick, a, b in columns
        ]
    if op == "Mod" and not attrs.get("fmod"):
        return [_shortfall(a, b) if _divide(a, b) is None else _ELEMENTWISE[op](a, b) for a, b in columns]
    if op == "And":
        # torch rounds a quotient down by subtracting "the size is not positive, and leaves a remainder".
        return [0 if call.zeros.implies(_negated(a), b) else sizes.multiply(a, b) for a, b in columns]
    return [None if any(item is None for item in column) else _ELEMENTWISE[op](*column) for column in columns]
