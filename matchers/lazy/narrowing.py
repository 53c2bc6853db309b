"""One matrix of a large stack, computed from its own part of the stored tensors alone.

A window cuts one axis. So a slab of one matrix would otherwise take that slab of all the others too.
"""

from functools import cache
from math import prod

from matchers.lazy import evaluate
from matchers.lazy.expr import Array, Broadcast, Concat, Expr, Layout, Lookup, Map, Reshape, Take, Window

# No dequantization is this deep, and Python's recursion is limited.
_DEEPEST = 64


def take(data: Expr, axis: int, indices: range | Array) -> Expr:
    """As `Take`."""
    if len(indices) != 1 or len(data.shape) < 3 or data.size <= evaluate.SLAB_ELEMENTS:
        return Take(data, axis, indices)
    return _narrowed(data, Window(axis, int(indices[0]), int(indices[0]) + 1))


def rows_of(stack: Expr, width: int) -> Expr:
    """As a Reshape to [-1, width], of which a slab computes no whole large matrix."""
    count, rows = stack.shape[0], stack.size // width
    if stack.size <= count * evaluate.SLAB_ELEMENTS or rows <= count:
        return Reshape(stack, (rows, width))
    parts = (_narrowed(stack, Window(0, index, index + 1)) for index in range(count))
    return Concat([rows_of(Reshape(part, part.shape[1:]), width) for part in parts], 0)


def _narrowed(root: Expr, wanted: Window) -> Expr:
    @cache
    def cut(expr: Expr, window: Window | None, depth: int) -> Expr:
        if window is None or window.shape(expr.shape) == expr.shape:
            return expr
        needs = expr.needs(window) if depth < _DEEPEST else None
        result = needs and _rebuilt(expr, [cut(*need, depth + 1) for need in needs], window)
        if not result:
            return Take(expr, window.axis, range(window.start, window.stop))
        result.node = expr.node
        return result

    return cut(root, wanted, 0)


def _rebuilt(expr: Expr, parts: list[Expr], window: Window) -> Expr | None:
    """A window of `expr`, from those of its inputs that it needs. None if they hold more than that."""
    shape = window.shape(expr.shape)
    if isinstance(expr, Map):
        return Map(expr.op, expr.function, parts, expr.dtype)
    if isinstance(expr, Lookup):
        return Lookup(*parts)
    if isinstance(expr, Broadcast):
        return Broadcast(parts[0], shape)
    if isinstance(expr, Reshape) or (isinstance(expr, Take) and expr.axis == window.axis):
        in_order = isinstance(expr, Reshape) or isinstance(expr.indices, range) or shape[window.axis] == 1
        return Reshape(parts[0], shape) if in_order and parts[0].size == prod(shape) else None
    return expr.applied_to(parts) if isinstance(expr, Layout) else None
