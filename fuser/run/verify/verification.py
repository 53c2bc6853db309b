"""`verify`: the original, unoptimized, against the result as it will be deployed."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from fuser.results.runs import Distance, Verification
from fuser.run.inputs.feeds import Feeder
from fuser.run.inputs.given import Inputs, InputShapes
from fuser.run.measured import MeasuredModel
from fuser.run.verify.distances import FEWER_FLOATS, distances, float_elements
from fuser.run.verify.encoders import take_samples
from fuser.run.verify.pair import ModelPair
from fuser.run.verify.tolerances import check_limits, choose_tolerance, coarsest_accuracy, coarsest_type
from fuser.run.verify.verdicts import judge


def verify(
    a: Any,
    b: Any,
    *,
    input_shapes: InputShapes | None = None,
    inputs: Inputs | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Verification:
    """Compare `b` with the original `a`; each is a path, a ModelProto or an onnx-ir model.

    A mismatch, or a `b` that onnxruntime refuses, is a result. Bad input, which includes an `a` that
    does not run, raises FuserError.
    """
    return verify_among((), a, b, input_shapes=input_shapes, inputs=inputs, rtol=rtol, atol=atol)


def verify_among(
    others: Sequence[Path],
    a: Any,
    b: Any,
    *,
    input_shapes: InputShapes | None,
    inputs: Inputs | None,
    rtol: float | None,
    atol: float | None,
) -> Verification:
    """`others` are the models beside `a` in its folder, which may compute some of its inputs."""
    check_limits(rtol, atol)
    with _pair(others, a, b, input_shapes, inputs) as pair:
        original, result = pair.original, pair.result
        dtype = coarsest_type(original, pair.convention.cache_types)
        accuracy = coarsest_accuracy(original.model, result.model)
        at_exact = None if accuracy == "exact" else choose_tolerance(dtype, "exact", rtol, atol)
        tolerance, runs = choose_tolerance(dtype, accuracy, rtol, atol), (f.describe() for f in pair.feeds)
        found = Verification(False, "", (), tolerance, tuple(runs), tolerance_at_exact=at_exact)
        found = judge(pair, found, limits_given=rtol is not None or atol is not None)
        if found.outputs and not found.passed and float_elements(result) < float_elements(original):
            pair.note(FEWER_FLOATS)
            found = replace(found, distances=distances(pair))
        return replace(found, notes=tuple(pair.notes))


def measure(
    others: Sequence[Path], a: Any, b: Any, input_shapes: InputShapes | None, inputs: Inputs | None
) -> tuple[Distance, ...]:
    """How far `b` is from the float model `a`, with no verdict."""
    with _pair(others, a, b, input_shapes, inputs) as pair:
        return distances(pair)


@contextmanager
def _pair(
    others: Sequence[Path], a: Any, b: Any, input_shapes: InputShapes | None, inputs: Inputs | None
) -> Iterator[ModelPair]:
    with tempfile.TemporaryDirectory(prefix="onnx-fuser-") as folder:
        original = MeasuredModel(a, "the original", Path(folder, "a.onnx"))
        result = MeasuredModel(b, "the result", Path(folder, "b.onnx"))
        feeder = Feeder(original, input_shapes, inputs)
        notes = take_samples(feeder, others)
        pair = ModelPair(original, result, feeder)
        pair.notes[:0] = notes
        yield pair
