"""`verify`: the original, unoptimized, against the result as it will be deployed.

A difference from the reference counts against the result only if the original does not show it too.
"""

import math
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fuser.errors import FuserError
from fuser.results.runs import Comparison, Distance, Divergence, Tolerance, Verification, worst
from fuser.run.engine import EngineError
from fuser.run.generation import EncoderDecoder, in_folder, is_folder
from fuser.run.inputs.feeds import Feeder
from fuser.run.inputs.given import ADVICE, Inputs, InputShapes
from fuser.run.isolation import Crash
from fuser.run.measured import MeasuredModel
from fuser.run.verify.comparing import (
    SPARE_ROWS,
    all_pass,
    choose_tolerance,
    distance,
    is_constant,
)
from fuser.run.verify.folders import FolderPair, Samples
from fuser.run.verify.modes import DEPLOYED
from fuser.run.verify.pair import UNROUNDED, Compared, ModelPair
from fuser.run.verify.tracing import trace
from matchers.graph.constants import stored_tensor
from matchers.graph.scopes import all_nodes
from matchers.lazy.elementwise import FLOAT_TYPES

AnyPair = Compared[Any, Any]

# Two samples of the same noise differ in size. An error this many times the original's own is no longer it.
_MOST_OVER_OWN = 4
# A few rows decide how far a chaotic model moves, so one sample of that can be far too small.
_DRAWS = 3
# Rounding can change values, and a length that the model computes. It cannot drop an output or retype it.
_ROUNDING_CAN_CAUSE = ("is off", "differs in", "has the shape")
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

    Two folders of an encoder-decoder are compared as wholes, and the given inputs are the encoder's.

    A mismatch, or a `b` that onnxruntime refuses, is a result. Bad input, which includes an `a` that
    does not run, raises FuserError.
    """
    if not is_folder(a) and not is_folder(b):
        return verify_on(Samples(), a, b, input_shapes=input_shapes, inputs=inputs, rtol=rtol, atol=atol)
    _check_limits(rtol, atol)
    with tempfile.TemporaryDirectory(prefix="onnx-fuser-") as scratch:
        originals, found = in_folder(a, Path(scratch), input_shapes=input_shapes, inputs=inputs), []
        for result in in_folder(b, Path(scratch)):
            original = next((x for x in originals if x.pair.step == result.pair.step), originals[0])
            pair = FolderPair(original, result)
            pair.notes.insert(0, f"{' + '.join(result.models)} against {' + '.join(original.models)}")
            found.append(judge(pair, rtol, atol))
    return min(found, key=lambda each: (each.passed, each.inconclusive))


def verify_on(
    samples: Samples, a: Any, b: Any, *, rtol: float | None, atol: float | None, **given: Any
) -> Verification:
    _check_limits(rtol, atol)
    with _pair(samples, a, b, as_it_is=False, **given) as pair:
        found = judge(pair, rtol, atol)
    if UNROUNDED in found.notes and found.outputs:
        with suppress(FuserError):  # onnxruntime lacks some integer kernels
            return replace(found, distances=measure(samples, a, b, **given))
    return found


def _check_limits(rtol: float | None, atol: float | None) -> None:
    for name, limit in (("rtol", rtol), ("atol", atol)):
        if limit is not None and not 0 <= limit < math.inf:
            raise FuserError(f"{name} must be a finite number, zero or more, not {limit}")


def judge(pair: AnyPair, rtol: float | None, atol: float | None) -> Verification:
    tolerance = choose_tolerance(pair.dtype, pair.accuracy, rtol, atol)
    at_exact = None if pair.accuracy == "exact" else choose_tolerance(pair.dtype, "exact", rtol, atol)
    runs = tuple(feed.describe() for feed in pair.feeds)
    found = Verification(False, "", (), tolerance, runs, tolerance_at_exact=at_exact)
    found = _judge(pair, found, limits_given=rtol is not None or atol is not None)
    if found.outputs and not found.passed and _float_elements(pair.result) < _float_elements(pair.original):
        pair.note(FEWER_FLOATS)
        found = replace(found, distances=distances(pair))
    return replace(found, notes=tuple(pair.notes))


def measure(
    samples: Samples, a: Any, b: Any, input_shapes: InputShapes | None, inputs: Inputs | None
) -> tuple[Distance, ...]:
    """How far `b` is from `a`, with no verdict."""
    with _pair(samples, a, b, as_it_is=True, input_shapes=input_shapes, inputs=inputs) as pair:
        return distances(pair)


@contextmanager
def _pair(samples: Samples, a: Any, b: Any, *, as_it_is: bool, **given: Any) -> Iterator[ModelPair]:
    """`given` are the user's shapes and arrays, as Feeder takes them."""
    with tempfile.TemporaryDirectory(prefix="onnx-fuser-") as folder:
        original = MeasuredModel(a, "the original", Path(folder, "a.onnx"))
        result = MeasuredModel(b, "the result", Path(folder, "b.onnx"))
        reference = original if as_it_is else original.as_reference_for([result])
        feeder = Feeder(reference, **given)
        feeder.samples = samples.arrays
        pair = ModelPair(reference, result, feeder)
        pair.notes[:0] = [UNROUNDED] * (reference is not original)
        pair.notes[:0] = samples.notes if samples.arrays.keys() - feeder.given.arrays else ()
        yield pair


def _float_elements(measured: MeasuredModel | EncoderDecoder) -> int:
    """Of the stored float matrices."""
    if isinstance(measured, EncoderDecoder):
        return _float_elements(measured.models[measured.pair.encoder])  # a decoder may have lost a branch
    read = {value for node in all_nodes(measured.model) for value in node.inputs[:2] if value is not None}
    tensors = filter(None, map(stored_tensor, read))
    return sum(each.size for each in tensors if each.dtype in FLOAT_TYPES and len(each.shape) > 1)


def distances(pair: AnyPair) -> tuple[Distance, ...]:
    """Over the runs without padding, for each float output but the caches."""
    expected = pair.outputs(pair.original, pair.reference(exact=False))
    actual = pair.outputs(pair.result, DEPLOYED)
    runs = zip(pair.feeds, expected, actual, strict=True)
    plain = [(want, got) for feed, want, got in runs if feed.variation.padding is None]
    found = []
    for name in expected[0]:
        pairs = [
            (a, b)
            for a, b in ((want[name], got.get(name)) for want, got in plain)
            if isinstance(a, np.ndarray) and isinstance(b, np.ndarray)
            if a.shape == b.shape and a.dtype.kind == "f" and a.ndim > 0 and a.shape[-1] > 1
        ]
        if pairs and (pairs[0][0].ndim < 4 or len(expected[0]) == 1):
            found.append(distance(name, pairs, is_logits=name in pair.scores))
    return tuple(filter(None, found))


def _judge(pair: AnyPair, found: Verification, *, limits_given: bool) -> Verification:
    at_exact = found.tolerance_at_exact
    try:
        if at_exact:
            found = replace(found, outputs_at_exact=_compare_as_deployed(pair, at_exact, exact=True))
        found = replace(found, outputs=_compare_as_deployed(pair, found.tolerance, exact=False))
    except (EngineError, Crash) as error:
        return replace(found, summary=f"the result is unusable: {error}")

    # Rounding noise would blur the search for a cause, so a failure at exact is the one to follow.
    if at_exact and not all_pass(found.outputs_at_exact):
        found = _mismatch(pair, found, exact=True, limits_given=limits_given)
        if not all_pass(found.outputs_at_exact):
            return found
    if at_exact and not limits_given:
        found = replace(found, outputs=tuple(_choices_excused(pair, each) for each in found.outputs))
    if not all_pass(found.outputs):
        found = _mismatch(pair, found, exact=False, limits_given=limits_given)
    return _match(pair, found) if all_pass(found.outputs) else found


def _choices_excused(pair: AnyPair, output: Comparison) -> Comparison:
    """Rounded activations reorder values that nearly tie, so indices are judged only in the exact run."""
    if not (output.problem or "").startswith("differs in"):
        return output
    pair.note(f"with rounded activations, output {output.name!r} {output.problem}; without, in none")
    return replace(output, problem=None)


def _mismatch(pair: AnyPair, found: Verification, *, exact: bool, limits_given: bool) -> Verification:
    limit = (exact and found.tolerance_at_exact) or found.tolerance
    failed = [output for output in (found.outputs_at_exact if exact else found.outputs) if not output.passed]
    traced = trace(pair, limit, exact=exact)
    summary = _mismatch_summary(failed, limit, traced.divergence)
    found = replace(found, summary=summary, first_divergence=traced.divergence)
    if traced.divergence:
        return found
    own = _own_instability(pair, failed, limit, exact=exact)
    if own is None:
        return found
    change = own.problem if own.relative_error is None else f"moves by {own.relative_error:.2g} of its size"
    excuse = f"the original's own {own.name!r} {change} when it is only optimized or rounded otherwise"
    if limits_given:  # a limit that the user set is a requirement, whatever keeps the model from it
        pair.note(excuse)
        return found
    if limit.accuracy != "exact" and found.tolerance_at_exact:
        traced = trace(pair, found.tolerance_at_exact, exact=True)
    if traced.matches and not limit.spare_rows:
        # Every node is right on every row, and the original is as unsteady. A few such rows decide nothing.
        lenient = replace(limit, spare_rows=SPARE_ROWS)
        if all_pass(most := _compare_as_deployed(pair, lenient, exact=exact)):
            pair.note(f"a few rows are further off, but {excuse}, and node by node the models match")
            found = replace(found, matches_node_by_node=True)
            if exact:
                return replace(found, outputs_at_exact=most, tolerance_at_exact=lenient)
            return replace(found, outputs=most, tolerance=lenient)
    return _inconclusive(found, f"{summary}, but {excuse}", matches=traced.matches)


def _match(pair: AnyPair, found: Verification) -> Verification:
    """The outputs agree. That counts only as far as they depend on the inputs."""
    runs = pair.outputs(pair.original, pair.reference(exact=False))
    outputs = [output for run in runs for output in run.values()]
    if all(isinstance(x, np.ndarray) and not x.size for x in outputs):
        raise FuserError(
            f"every output is empty on the inputs {found.runs[0]}, so they prove nothing {ADVICE}"
        )
    if any(isinstance(x, np.ndarray) and (x != x).any() for x in outputs):
        pair.note("the original gives NaN in places, and those are not compared")
    passed = replace(found, passed=True, summary=_match_summary(found))
    constant = [name for name in runs[0] if is_constant([run[name] for run in runs])]
    if not constant or (
        isinstance(pair, ModelPair) and (not pair.feeds[0].arrays or pair.original.is_same_as(pair.result))
    ):
        return passed
    exact = found.tolerance_at_exact is not None
    traced = trace(pair, found.tolerance_at_exact or found.tolerance, exact=exact)
    if len(constant) < len(runs[0]) and not traced.divergence:
        return passed
    summary = f"output {constant[0]!r} is constant or NaN on these inputs, so it proves nothing {ADVICE}"
    return _inconclusive(replace(found, first_divergence=traced.divergence), summary, matches=traced.matches)


def _inconclusive(found: Verification, summary: str, *, matches: bool | None) -> Verification:
    if matches is not None:
        summary += "; node by node, the models match" if matches else "; nor do the models match node by node"
    return replace(found, summary=summary, inconclusive=True, matches_node_by_node=matches)


def _compare_as_deployed(pair: AnyPair, tolerance: Tolerance, *, exact: bool) -> tuple[Comparison, ...]:
    """The deployed result against the reference. Raises EngineError if onnxruntime refuses only the result.

    What onnxruntime does to both models alike is not held against the result. It must then match the
    original twice: as deployed, and when it is run as the reference was.
    """
    deployed, reference = replace(DEPLOYED, exact=exact), pair.reference(exact=exact)
    expected = pair.outputs(pair.original, reference)
    try:
        actual = pair.outputs(pair.result, deployed)
    except EngineError as error:
        try:
            pair.outputs(pair.original, deployed)
        except FuserError as own:
            if _without_names(str(own)) != _without_names(str(error)):
                raise error from None
        else:
            raise
        pair.note(f"neither model can be deployed as it is, so both were run as the reference: {error}")
        return pair.compare(expected, pair.outputs(pair.result, reference), tolerance)
    found = pair.compare(expected, actual, tolerance)
    if all_pass(found):
        return found
    try:
        alike = pair.compare(pair.outputs(pair.original, deployed), actual, tolerance)
        if not all_pass(alike):
            return found
        if not all_pass(pair.compare(expected, pair.outputs(pair.result, reference), tolerance)):
            return found
    except FuserError:
        return found
    first = next(each for each in found if not each.passed)
    pair.note(
        f"deploying changes both models alike (output {first.name!r} {first.problem}), "
        "so the table compares the result with the deployed original"
    )
    return alike


def _without_names(message: str) -> str:
    """Fusing renames nodes, and the message is cut after so many characters."""
    return re.sub(r"""'[^']*'|"[^"]*"|\S+\.onnx|\d+""", "", message)[:200]


def _own_instability(
    pair: AnyPair, failed: list[Comparison], tolerance: Tolerance, *, exact: bool
) -> Comparison | None:
    """How far the original's output moves when it is optimized, or its products round otherwise.

    It is the first of the failed outputs, and None unless all of them move about as far as they failed by.
    """
    reference = pair.reference(exact=exact)
    expected, found = pair.outputs(pair.original, reference), []
    modes = [replace(reference, optimize=True)] * (not reference.evaluator)
    modes += [replace(reference, nudged=pair.dtype, draw=draw) for draw in range(_DRAWS)]
    for mode in modes:
        try:
            found.append(pair.compare(expected, pair.outputs(pair.original, mode), tolerance))
        except FuserError:
            continue
        own = {each[0].name: worst(each) for each in zip(*found, strict=True)}
        if all(_explains(own.get(output.name), output) for output in failed):
            return own[failed[0].name]
    return None


def _explains(own: Comparison | None, failed: Comparison) -> bool:
    if own is None or not (failed.problem or "").startswith(_ROUNDING_CAN_CAUSE):
        return False
    if own.relative_error is None or failed.relative_error is None:
        return not own.passed
    return failed.relative_error <= _MOST_OVER_OWN * own.relative_error


def _match_summary(found: Verification) -> str:
    count = "the output matches" if len(found.outputs) == 1 else f"all {len(found.outputs)} outputs match"
    error, error_at_exact = (
        max((output.relative_error or 0.0 for output in outputs), default=0.0)
        for outputs in (found.outputs, found.outputs_at_exact)
    )
    both = f" at {found.tolerance.accuracy}, {error_at_exact:.2g} at exact" if found.outputs_at_exact else ""
    return f"{count}: relative error {error:.2g}{both}"


def _mismatch_summary(failed: list[Comparison], tolerance: Tolerance, divergence: Divergence | None) -> str:
    first, *others = failed
    text = f"at {tolerance.accuracy}, output {first.name!r} {first.problem}"
    if others:
        text += f" (and {len(others)} more)"
    if divergence:
        text += f"; the first fused node that diverges is {divergence.node!r}"
        text += ", whose input differs already" * divergence.input_differs
    return text
