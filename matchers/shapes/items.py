"""Follows the small integer tensors from which a graph computes its shapes. Some items may be unknown."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from matchers.shapes.facts import INTEGERS, MOST_ITEMS, Dim, Fact

_RESHAPES = ("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten")
_ARITHMETIC: dict[str, Callable[[int, int], int | None]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": lambda a, b: a // b if a >= 0 and b > 0 else None,
    "Equal": operator.eq,
}
_RANGES = {
    ir.DataType.INT64: range(-(1 << 63), 1 << 63),
    ir.DataType.INT32: range(-(1 << 31), 1 << 31),
    ir.DataType.BOOL: range(2),
}


def with_items(op: str, attrs: Mapping[str, Any], inputs: Sequence[Fact | None], output: Fact) -> Fact:
    """The output of a standard node, with its items where they follow from the inputs."""
    dims = output.dims
    if output.dtype not in INTEGERS or dims is None or len(dims) > 1 or not inputs or inputs[0] is None:
        return output
    size = dims[0] if dims else 1
    if not isinstance(size, int) or size > MOST_ITEMS:
        return output
    try:
        items = _items(op, attrs, inputs[0], inputs[1:], size)
    except (IndexError, TypeError, ValueError):
        return output  # The node is invalid, and a runtime will say so.
    if items is None or len(items) != size:
        return output
    # What would wrap around is unknown, and only int64 is sure to hold a named size.
    fits = _RANGES[output.dtype]
    named = output.dtype == ir.DataType.INT64
    return output._replace(
        items=tuple(
            x if (isinstance(x, int) and x in fits) or (named and isinstance(x, str)) else None for x in items
        )
    )


def _items(
    op: str, attrs: Mapping[str, Any], first: Fact, rest: Sequence[Fact | None], size: int
) -> Sequence[Any] | None:
    if op == "Shape":
        return None if first.dims is None else first.dims[attrs.get("start", 0) : attrs.get("end")]
    if op == "ConstantOfShape":
        return attrs["value"].numpy().reshape(-1).tolist() * size if "value" in attrs else None
    if first.items is None or first.dtype not in INTEGERS:
        return None
    if op in _RESHAPES:
        return first.items
    if op == "Slice":
        return _slice(first.items, rest)
    others = [fact for fact in rest if fact is not None and fact.items is not None]
    if len(others) != len(rest):
        return None
    if op == "Concat":
        return [item for fact in (first, *others) for item in fact.items or ()]
    if op == "Gather":
        return [first.items[index] for index in others[0].array().flat]
    if op == "Where":
        rows = np.broadcast(first.array(), others[0].array(), others[1].array())
        return [None if pick is None else a if pick else b for pick, a, b in rows]
    if op in _ARITHMETIC:
        pairs = np.broadcast(first.array(), others[0].array())
        return [
            _ARITHMETIC[op](a, b) if isinstance(a, int) and isinstance(b, int) else None for a, b in pairs
        ]
    return None


def _slice(items: Sequence[Any], rest: Sequence[Fact | None]) -> Sequence[Any] | None:
    if any(fact is not None and not fact.is_constant for fact in rest):
        return None
    start, end, _, step = [fact.array().item() if fact else None for fact in (*rest, None, None)][:4]
    # Python and ONNX clamp the start of a backward slice differently.
    return items[start:end:step] if step is None or step > 0 else None


def dims_from_shape_input(op: str, inputs: Sequence[Fact | None]) -> tuple[Dim, ...] | None:
    """The output's dimensions, from a shape input that is known only in part."""
    shape = inputs[-1] if inputs else None
    if shape is None or shape.dims is None or len(shape.dims) != 1:
        return None
    rank = shape.dims[0]
    if not isinstance(rank, int) or rank > MOST_ITEMS:
        return None
    items = shape.items or (None,) * rank
    # In a Reshape 0 and -1 are not sizes.
    dims = tuple(x if isinstance(x, str) or (isinstance(x, int) and x > 0) else None for x in items)
    if op != "Expand":
        return dims
    if inputs[0] is None or inputs[0].dims is None:
        return None
    own = inputs[0].dims
    rank = max(rank, len(own))
    padded = ((1,) * (rank - len(side)) + side for side in (own, dims))
    return tuple(_broadcast(a, b) for a, b in zip(*padded, strict=True))


def _broadcast(a: Dim, b: Dim) -> Dim:
    if a == 1 or a == b:
        return b
    if b == 1:
        return a
    return next((dim for dim in (a, b) if isinstance(dim, int)), None)
