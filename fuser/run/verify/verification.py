"""`verify`: the original, unoptimized, against the result as it will be deployed."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fuser.results.runs import Distance, Verification
from fuser.run.inputs.feeds import Feeder
from fuser.run.inputs.given import Inputs, InputShapes
from fuser.run.measured import MeasuredModel
from fuser.run.verify.encoders import take_samples
from fuser.run.verify.modes import DEPLOYED
from fuser.run.verify.pair import ModelPair
from fuser.run.verify.tolerances import check_limits, choose_tolerance, coarsest_accuracy, coarsest_type
from fuser.run.verify.verdicts import judge
from matchers.graph.constants import stored_tensor
from matchers.graph.scopes import all_nodes
from matchers.lazy.elementwise import FLOAT_TYPES
from matchers.lazy.expr import Array

FEWER_FLOATS = (
    "the result has fewer float matrices than the original; if they were quantized it cannot match, "
    "and `fuse --quantize --check` compares it with the quantized weights"
)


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
    others: Sequence[Path], a: Any, b: Any, *, rtol: float | None, atol: float | None, **given: Any
) -> Verification:
    """`others` are the models beside `a` in its folder, which may compute some of its inputs."""
    check_limits(rtol, atol)
    with _pair(others, a, b, **given) as pair:
        original, result = pair.original, pair.result
        dtype = coarsest_type(original, pair.convention.cache_types)
        accuracy = coarsest_accuracy(original.model, result.model)
        at_exact = None if accuracy == "exact" else choose_tolerance(dtype, "exact", rtol, atol)
        tolerance, runs = choose_tolerance(dtype, accuracy, rtol, atol), (f.describe() for f in pair.feeds)
        found = Verification(False, "", (), tolerance, tuple(runs), tolerance_at_exact=at_exact)
        found = judge(pair, found, limits_given=rtol is not None or atol is not None)
        if found.outputs and not found.passed and _float_elements(result) < _float_elements(original):
            pair.note(FEWER_FLOATS)
            found = replace(found, distances=_distances(pair))
        return replace(found, notes=tuple(pair.notes))


def measure(
    others: Sequence[Path], a: Any, b: Any, input_shapes: InputShapes | None, inputs: Inputs | None
) -> tuple[Distance, ...]:
    """How far `b` is from the float model `a`, with no verdict."""
    with _pair(others, a, b, input_shapes=input_shapes, inputs=inputs) as pair:
        return _distances(pair)


@contextmanager
def _pair(others: Sequence[Path], a: Any, b: Any, **given: Any) -> Iterator[ModelPair]:
    """`given` are the user's shapes and arrays, as Feeder takes them."""
    with tempfile.TemporaryDirectory(prefix="onnx-fuser-") as folder:
        original = MeasuredModel(a, "the original", Path(folder, "a.onnx"))
        result = MeasuredModel(b, "the result", Path(folder, "b.onnx"))
        feeder = Feeder(original, **given)
        notes = take_samples(feeder, others)
        pair = ModelPair(original, result, feeder)
        pair.notes[:0] = notes
        yield pair


def _float_elements(measured: MeasuredModel) -> int:
    """Of the stored float matrices."""
    read = {value for node in all_nodes(measured.model) for value in node.inputs[:2] if value is not None}
    tensors = filter(None, map(stored_tensor, read))
    return sum(each.size for each in tensors if each.dtype in FLOAT_TYPES and len(each.shape) > 1)


def _distances(pair: ModelPair) -> tuple[Distance, ...]:
    """In the measures of quantizers, over the runs without padding, for each float output but the caches."""
    expected = pair.outputs(pair.original, pair.reference(exact=False))
    actual = pair.outputs(pair.result, DEPLOYED)
    runs = zip(pair.feeds, expected, actual, strict=True)
    plain = [(want, got) for feed, want, got in runs if feed.variation.padding is None]
    found = []
    for name in expected[0]:
        pairs = [(want[name], got[name]) for want, got in plain if _are_rows(want[name], got.get(name))]
        if pairs and (pairs[0][0].ndim < 4 or len(expected[0]) == 1):
            measure = _of_logits if name in pair.feeder.interface.scores else _of_embeddings
            figures = np.concatenate([measure(*_rows(*both)) for both in pairs], axis=1)
            if figures.size and measure is _of_logits:
                found.append(Distance(name, float(figures[0].mean()), float(figures[1].mean())))
            elif figures.size:
                found.append(Distance(name, cosine=float(figures[0].mean())))
    return tuple(found)


def _are_rows(want: object, got: object) -> bool:
    if not (isinstance(want, np.ndarray) and isinstance(got, np.ndarray)):
        return False
    return want.shape == got.shape and want.dtype.kind == "f" and want.ndim > 0 and want.shape[-1] > 1


def _rows(want: Array, got: Array) -> tuple[Array, Array]:
    """Those in which the original promises something. A hidden entry counts as very unlikely."""
    want, got = (np.maximum(x.reshape(-1, x.shape[-1]), -1e30, dtype=np.float64) for x in (want, got))
    kept = np.isfinite(want).all(axis=1)
    return want[kept], got[kept]


def _of_logits(want: Array, got: Array) -> Array:
    def logarithms(logits: Array) -> Array:
        shifted = logits - logits.max(axis=1, keepdims=True)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))

    p, q = logarithms(want), logarithms(got)
    return np.stack([(np.exp(p) * (p - q)).sum(axis=1), want.argmax(axis=1) == got.argmax(axis=1)])


def _of_embeddings(want: Array, got: Array) -> Array:
    lengths = np.linalg.norm(want, axis=1) * np.linalg.norm(got, axis=1)
    return np.asarray((want * got).sum(axis=1)[lengths != 0] / lengths[lengths != 0])[None]
