"""Tests on probabilities that change nothing but a NaN, such as `Where(IsNaN(p), 0, p)` and `nan_to_num`."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import onnx_ir as ir

from matchers.graph.regions import Region
from matchers.layers.activation.curves import OPERATORS
from matchers.layers.analysis import Analysis, op_of, operands
from matchers.lazy.expr import Array

_TESTS: dict[str, Callable[..., Array]] = {
    **{op: OPERATORS[op] for op in ("Where", "Greater", "Less", "Identity")},
    "IsNaN": np.isnan,
    "IsInf": np.isinf,
    "Equal": np.equal,
    "Not": np.logical_not,
    "And": np.logical_and,
}
# No comparison with a number between 0 and 1 is followed, so these stand for all probabilities.
_SAMPLES = np.array([np.nan, 0, 0.25, 0.5, 1])


def guard_after(analysis: Analysis, probabilities: ir.Value) -> Region | None:
    """The nodes that set the NaN of a row that sees no key to 0."""
    known = analysis.sweep(probabilities.graph, probabilities, _SAMPLES, partial(_step, analysis))
    for value in reversed(known):
        if analysis.dims(value) == analysis.dims(probabilities) and np.array_equal(
            known[value], np.nan_to_num(_SAMPLES)
        ):
            return analysis.region(known, probabilities, value)
    return None


def _step(analysis: Analysis, node: ir.Node, known: Mapping[ir.Value, Array]) -> list[Array] | None:
    op, inputs = op_of(node), operands(node)
    if op == "Cast" and (
        analysis.hands_on(node) or analysis.dtype(node.outputs[0]) == analysis.dtype(inputs[0])
    ):
        op = "Identity"
    numbers = (
        {value: analysis.scalar(value) for value in inputs if value not in known} if op in _TESTS else {}
    )
    if op not in _TESTS or any(number is None or 0 < number < 1 for number in numbers.values()):
        return None
    result = _TESTS[op](*(known.get(value, numbers.get(value)) for value in inputs))
    return None if op == "IsInf" and result.any() else [result]  # Its attributes are not looked at.
