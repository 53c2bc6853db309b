"""When the result differs from the reference: is that the result's fault, or does the original do it too?"""

import re
from dataclasses import replace

from fuser.errors import FuserError
from fuser.results.verification import Comparison, Tolerance, worst
from fuser.run.engine import EngineError
from fuser.run.verify.comparing import all_pass
from fuser.run.verify.tolerances import coarsest_type
from fuser.run.verify.trial import Trial
from fuser.run.verify.ways import DEPLOYED

# Two samples of the same noise differ in size. An error this many times the original's own is no longer it.
_MOST_OVER_OWN = 4
# A few rows decide how far a chaotic model moves, so one sample of that can be far too small.
_DRAWS = 3
# Rounding can change values, and a length that the model computes. It cannot drop an output or retype it.
_ROUNDING_CAN_CAUSE = ("is off", "differs in", "has the shape")


def compare_as_deployed(trial: Trial, tolerance: Tolerance, *, exact: bool) -> tuple[Comparison, ...]:
    """The deployed result against the reference. Raises EngineError if onnxruntime refuses only the result.

    What onnxruntime does to both models alike is not held against the result. It must then match the
    original twice: as deployed, and when it is run as the reference was.
    """
    deployed, reference = replace(DEPLOYED, exact=exact), trial.reference(exact=exact)
    expected = trial.outputs(trial.original, reference)
    try:
        actual = trial.outputs(trial.result, deployed)
    except EngineError as error:
        if not _refuses_original_alike(trial, error, exact=exact):
            raise
        trial.note(f"neither model can be deployed as it is, so both were run as the reference: {error}")
        return trial.compare(expected, trial.outputs(trial.result, reference), tolerance)
    found = trial.compare(expected, actual, tolerance)
    if all_pass(found):
        return found
    try:
        alike = trial.compare(trial.outputs(trial.original, deployed), actual, tolerance)
        if not all_pass(alike):
            return found
        if not all_pass(trial.compare(expected, trial.outputs(trial.result, reference), tolerance)):
            return found
    except FuserError:
        return found
    first = next(each for each in found if not each.passed)
    trial.note(
        f"deploying changes both models alike (output {first.name!r} {first.problem}), "
        "so the table compares the result with the deployed original"
    )
    return alike


def _refuses_original_alike(trial: Trial, error: EngineError, *, exact: bool) -> bool:
    try:
        trial.outputs(trial.original, replace(DEPLOYED, exact=exact))
    except FuserError as own:
        return _without_names(str(own)) == _without_names(str(error))
    return False


def _without_names(message: str) -> str:
    """Fusing renames nodes, and the message is cut after so many characters."""
    return re.sub(r"""'[^']*'|"[^"]*"|\S+\.onnx|\d+""", "", message)[:200]


def own_unsteadiness(
    trial: Trial, failed: list[Comparison], tolerance: Tolerance, *, exact: bool
) -> Comparison | None:
    """How far the original's output moves when it is optimized, or its products round otherwise.

    It is the first of the failed outputs, and None unless all of them move about as far as they failed by.
    """
    reference = trial.reference(exact=exact)
    expected, found = trial.outputs(trial.original, reference), []
    dtype = coarsest_type(trial.original, trial.contract.cache_types)
    ways = [replace(reference, optimize=True)] * (not reference.evaluator)
    ways += [replace(reference, nudged=dtype, draw=draw) for draw in range(_DRAWS)]
    for way in ways:
        try:
            found.append(trial.compare(expected, trial.outputs(trial.original, way), tolerance))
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
