"""Known exporter faults. The file's own arithmetic is kept, but its owner should know."""

from collections.abc import Iterator

import numpy as np

from matchers.lazy.cone import Cone
from matchers.lazy.expr import Array, Expr, Map, Window, walk

# Enough words to meet a negative one, and few enough to cost nothing.
_SAMPLE_ELEMENTS = 1 << 16


def exporter_damage(cone: Cone) -> Iterator[str]:
    if any(_is_truncating_shift(expr, cone) for expr in walk(cone.lower())):
        yield (
            "a right shift was exported as a truncating Div of negative words, so the file computes other "
            "codes than the model it came from; its own results are kept (export with dynamo=True to mend it)"
        )


def _is_truncating_shift(expr: Expr, cone: Cone) -> bool:
    if not (
        isinstance(expr, Map) and expr.op == "Div" and expr.dtype.is_integer() and expr.dtype.is_signed()
    ):
        return False
    if expr.fed or not expr.shape or not expr.size or expr.node is None:
        return False
    # A correct floor division goes on to subtract from the quotient, or to choose by its sign.
    if any(reader.op_type in ("Sub", "Where", "Mul") for reader in expr.node.outputs[0].consumers()):
        return False

    def truncated(words: Array, divisors: Array) -> Array:
        is_shift = (divisors > 0) & (divisors & (divisors - 1) == 0)
        return np.asarray(is_shift & (words < 0) & (words & (divisors - 1) != 0))

    rows = max(1, _SAMPLE_ELEMENTS * expr.shape[0] // expr.size)
    test = Map("Test", truncated, expr.inputs, expr.dtype)
    return bool(cone.evaluator.window(test, Window(0, 0, min(rows, expr.shape[0]))).any())
