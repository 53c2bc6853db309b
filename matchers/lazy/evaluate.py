"""Computes lazy tensors, whole or by window."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from math import prod

import numpy as np
import onnx_ir as ir

from matchers.graph.refusals import Refusal
from matchers.lazy.expr import (
    Array,
    Broadcast,
    Concat,
    Expr,
    Layout,
    Lookup,
    Map,
    Need,
    Reshape,
    Take,
    Window,
    compact,
    walk,
)

HALF_TYPES = frozenset({ir.DataType.FLOAT16, ir.DataType.BFLOAT16})

# Elements per slab: large enough to hide Python's overhead, small enough to stay in the cache.
SLAB_ELEMENTS = 1 << 19

# No dequantization is this deep, and Python's recursion is limited.
_DEEPEST = 64

# What numpy raises for operands that an operator does not allow.
BAD_OPERANDS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError)


def slabs(rows: int, columns: int) -> Iterator[Window]:
    """Windows over the rows of a matrix. Each but the last is a multiple of 32 rows: whole tiles."""
    step = max(32, SLAB_ELEMENTS // max(columns, 1) // 32 * 32)
    return (Window(0, start, min(start + step, rows)) for start in range(0, rows, step))


class Evaluator:
    """Keeps what had to be computed whole (stored tensors above all) from one window to the next."""

    def __init__(self) -> None:
        self._whole: dict[Expr, Array] = {}
        self._unrounded: set[Expr] = set()
        """The kept results in which some 16-bit float was not rounded. They hold for one weight only."""

    def keeping(self, is_wanted: Callable[[Expr], bool]) -> "Evaluator":
        """Another evaluator, which starts with some of the results that this one has kept."""
        other = Evaluator()
        other._whole = {
            x: array for x, array in self._whole.items() if is_wanted(x) and x not in self._unrounded
        }
        return other

    def whole(self, expr: Expr) -> Array:
        if expr not in self._whole:
            self._run_and_keep(expr, frozenset())
        return self._whole[expr]

    def window(self, expr: Expr, window: Window, unrounded: frozenset[Expr] = frozenset()) -> Array:
        """The results of the 16-bit float operators in `unrounded` stay in float32."""
        return self._run((expr, window), unrounded)

    def _run(self, goal: Need, unrounded: frozenset[Expr]) -> Array:
        tasks = self._schedule(goal)
        readers = Counter(need for needs in tasks.values() for need in needs or ())
        results: dict[Need, Array] = {}
        for task, needs in tasks.items():
            expr, window = task
            if needs is None:
                whole = self._whole[expr] if expr in self._whole else self._run_and_keep(expr, unrounded)
                results[task] = window.of(whole) if window else whole
                continue
            results[task] = _compute(expr, [results[need] for need in needs], window, expr in unrounded)
            for need in needs:
                readers[need] -= 1
                if not readers[need]:
                    del results[need]
        return results[goal]

    def _run_and_keep(self, expr: Expr, unrounded: frozenset[Expr]) -> Array:
        self._whole[expr] = self._run((expr, None), unrounded)
        if (unrounded or self._unrounded) and any(
            x in self._unrounded or (x in unrounded and x.dtype in HALF_TYPES) for x in walk(expr)
        ):
            self._unrounded.add(expr)
        return self._whole[expr]

    def _schedule(self, goal: Need) -> dict[Need, Sequence[Need] | None]:
        """Tasks in running order, with what each needs. None stands for a cut from the kept whole."""
        tasks: dict[Need, Sequence[Need] | None] = {}
        planned: dict[Need, Sequence[Need] | None] = {}
        stack = [goal]
        while stack:
            task = stack[-1]
            if task in planned:
                tasks.setdefault(stack.pop(), planned[task])
                continue
            expr, window = task
            needs: Sequence[Need] | None = None
            if window is not None:
                needs = expr.needs(window) if expr.size else None
            elif goal[1] is None and expr not in self._whole and (expr.inputs or task == goal):
                needs = [(operand, None) for operand in expr.inputs]
            planned[task] = needs
            stack.extend(need for need in needs or () if need not in planned)
        return tasks


def _compute(expr: Expr, args: Sequence[Array], window: Window | None, unrounded: bool) -> Array:
    try:
        with np.errstate(all="ignore"):
            result = expr.compute(args, window)
            if isinstance(expr, Map) and expr.dtype in HALF_TYPES and not unrounded:
                return np.broadcast_to(compact(result).astype(expr.dtype.numpy(), copy=False), result.shape)
            return result
    except BAD_OPERANDS as error:
        raise Refusal("cannot-evaluate", expr.node, f"it cannot be computed: {error}") from error


def take(data: Expr, axis: int, indices: range | Array) -> Expr:
    """As `Take`, but one matrix of a large stack is computed from its own part of the stored tensors alone.

    A window cuts one axis. So a slab of one matrix would otherwise take that slab of all the others too.
    """
    if len(indices) != 1 or len(data.shape) < 3 or data.size <= SLAB_ELEMENTS:
        return Take(data, axis, indices)
    return _narrowed(data, Window(axis, int(indices[0]), int(indices[0]) + 1))


def rows_of(stack: Expr, width: int) -> Expr:
    """As a Reshape to [-1, width], of which a slab computes no whole large matrix."""
    count, rows = stack.shape[0], stack.size // width
    if stack.size <= count * SLAB_ELEMENTS or rows <= count:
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
