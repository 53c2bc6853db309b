"""The scales and biases per column that follow a product, and fold into it.

(X @ W) * c + b  ->  X @ (W * c) + b, with b as the fused node's bias
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from matchers.graph.dag import Dag, sole_reader
from matchers.lazy.cone import constant_array
from matchers.lazy.expr import Array, Window
from matchers.weights.consumers.use import Term, Use
from matchers.weights.weight import Floats, Match

# A later step undoes an earlier one if it shrinks the bias, or grows a small scale, by more than these.
_CANCELLING = 16
_UNDERFLOWING = 256
_FOLDED_TYPES = ("float32", "float16", "bfloat16")


@dataclass(frozen=True, eq=False)
class Epilogue:
    scale: Floats | None
    bias: Floats | None
    terms: Sequence[Term]
    """The consumer's own terms that did not fold."""
    output: ir.Value
    """The value that the fused node stands in for."""
    folds_bias: bool = False
    """Whether the bias holds more than the node's own."""

    @property
    def scales_later(self) -> bool:
        """Whether a factor of the consumer's own, such as Gemm's `alpha` or `beta`, did not fold."""
        return any(term.factor != 1 for term in self.terms)

    def applied_to(self, match: Match) -> Match:
        if self.scale is None:
            return match
        column, weight = self.scale[:, None], match.weight

        def original(window: Window) -> Array:
            return np.asarray(match.original(window) * window.of(column))

        offset = None if weight.offset is None else weight.offset * column
        return replace(
            match, weight=replace(weight, scale=weight.scale * column, offset=offset), original=original
        )


def find_epilogue(
    dag: Dag,
    use: Use,
    output: ir.Value,
    n: int,
    match: Match | None,
    *,
    bias: Floats | None,
    takes_bias: bool,
) -> Epilogue:
    """Fold as far as nothing is lost. Without a match there are no scales to fold into.

    `bias` is the one that an existing node has already.
    """
    dtype = (dag.dtype(output) or ir.DataType.FLOAT).numpy()
    folded = Epilogue(None, bias, use.terms, output)
    # What was folded before the first bias and the first scale, to fall back on if a later step undoes one.
    before_first = {False: folded, True: folded}
    largest_bias = None if bias is None else np.abs(bias)
    for step in _column_steps(dag, use, output, n):
        scale, bias = folded.scale, folded.bias
        if (scale is None) if step.is_scale else not folded.folds_bias:
            before_first[step.is_scale] = folded
        with np.errstate(all="ignore"):
            if step.is_scale:
                undoes = scale is not None and _undoes_scale(scale, step.column)
                scale = step.column if scale is None else scale * step.column
                if not undoes and (match is None or not _scales_hold(match, scale)):
                    break
                if bias is not None and largest_bias is not None:
                    bias, largest_bias = bias * step.column, largest_bias * np.abs(step.column)
            elif takes_bias:
                bias = step.column if bias is None else bias + step.column
                largest_bias = np.maximum(np.abs(bias), 0 if largest_bias is None else largest_bias)
                undoes = _undoes_bias(largest_bias, bias)
            else:
                break
            if undoes:
                return before_first[step.is_scale]
            if bias is not None and not np.isfinite(bias.astype(dtype)).all():
                break
        folded = Epilogue(scale, bias, folded.terms[1:], step.output, folded.folds_bias or not step.is_scale)
    return folded


def _undoes_bias(largest: Floats, total: Floats) -> bool:
    """`(y + c) - c` rounds y to the precision of c, so it is not y.

    Two ordinary biases cancel in a few columns by chance. There the other columns give the measure.
    """
    usual = min(float(np.median(np.abs(total))), 1.0)
    return bool((largest > _CANCELLING * np.maximum(np.abs(total), usual)).any())


def _undoes_scale(earlier: Floats, factor: Floats) -> bool:
    """`(y * tiny) / tiny` rounds y, or flushes it to zero, where the product underflows."""
    return bool(((np.abs(earlier) < 1 / _UNDERFLOWING) & (np.abs(factor) > _UNDERFLOWING)).any())


def _scales_hold(match: Match, column: Floats) -> bool:
    """float32 scales may round. Narrower ones would lose more than the product's own Mul does."""
    exact = match.weight.scale.astype(np.float64) * column[:, None]
    error = np.abs(exact.astype(np.float32).astype(match.dtype.numpy()).astype(np.float64) - exact)
    return bool((error <= np.abs(exact) * 2.0**-24).all()) and bool(np.isfinite(exact).all())


class _ColumnStep(NamedTuple):
    is_scale: bool
    column: Floats
    output: ir.Value


def _column_steps(dag: Dag, use: Use, output: ir.Value, n: int) -> Iterator[_ColumnStep]:
    """What scales or shifts each output column of the product by a constant, in order."""
    if use.column_axis is None:
        return
    for term in use.terms:
        column = (
            np.ones(n, np.float32) if term.operand is None else _column(dag, use, term.operand, n, term.shape)
        )
        if column is None:
            return
        yield _ColumnStep(term.operand is None, column * np.float32(term.factor), output)
    while (node := sole_reader(output)) is not None and not node.domain and len(node.inputs) == 2:
        first = node.inputs[0] is output
        other = node.inputs[1 if first else 0]
        if other is None or not (
            node.op_type in ("Add", "Mul") or (first and node.op_type in ("Sub", "Div"))
        ):
            return
        if (column := _column(dag, use, other, n)) is None or (node.op_type == "Div" and not column.all()):
            return
        if node.op_type in ("Sub", "Div"):
            column = -column if node.op_type == "Sub" else np.reciprocal(column)
        output = node.outputs[0]
        yield _ColumnStep(node.op_type in ("Mul", "Div"), column, output)


def _column(
    dag: Dag, use: Use, value: ir.Value, n: int, shape: tuple[int, ...] | None = None
) -> Floats | None:
    """A constant as one number per output column, if it varies along N alone and adds no axis."""
    assert use.column_axis is not None
    array = constant_array(dag, value, most=n)
    if array is None or array.dtype.name not in _FOLDED_TYPES or array.size not in (1, n):
        return None
    shape = shape or array.shape
    if len(shape) > (use.rank or 1):
        return None
    if array.size > 1 and (len(shape) < -use.column_axis or shape[use.column_axis] != n):
        return None
    return np.broadcast_to(array.ravel(), n).astype(np.float32)
