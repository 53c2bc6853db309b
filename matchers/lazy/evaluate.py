"""Computes lazy tensors, whole or by window."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from matchers.graph.refusals import Refusal
from matchers.lazy.expr import Array, Expr, Map, Need, Window, compact, walk

HALF_TYPES = frozenset({ir.DataType.FLOAT16, ir.DataType.BFLOAT16})

# Elements per slab: large enough to hide Python's overhead, small enough to stay in the cache.
SLAB_ELEMENTS = 1 << 19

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
