"""From the runs of two models to "passed", "failed" or "inconclusive".

A difference from the reference counts against the result only if the original does not show it too.
"""

import re
from dataclasses import replace

from fuser.errors import FuserError
from fuser.results.runs import Comparison, Divergence, Tolerance, Verification, worst
from fuser.run.engine import EngineError
from fuser.run.inputs.given import ADVICE
from fuser.run.isolation import Crash
from fuser.run.verify.comparing import all_pass, has_nan, is_constant, is_empty
from fuser.run.verify.modes import DEPLOYED
from fuser.run.verify.pair import ModelPair
from fuser.run.verify.tolerances import SPARE_ROWS, coarsest_type
from fuser.run.verify.tracing import trace

# Two samples of the same noise differ in size. An error this many times the original's own is no longer it.
_MOST_OVER_OWN = 4
# A few rows decide how far a chaotic model moves, so one sample of that can be far too small.
_DRAWS = 3
# Rounding can change values, and a length that the model computes. It cannot drop an output or retype it.
_ROUNDING_CAN_CAUSE = ("is off", "differs in", "has the shape")


def judge(pair: ModelPair, found: Verification, *, limits_given: bool) -> Verification:
    at_exact = found.tolerance_at_exact
    try:
        if at_exact:
            found = replace(found, outputs_at_exact=_compare_as_deployed(pair, at_exact, exact=True))
        found = replace(found, outputs=_compare_as_deployed(pair, found.tolerance, exact=False))
    except (EngineError, Crash) as error:
        return replace(found, summary=f"the result is unusable: {error}")

    # Rounding noise would blur the search for a cause, so a failure at exact is the one to follow.
    if at_exact and not all_pass(found.outputs_at_exact):
        found = _mismatch(pair, found, found.outputs_at_exact, at_exact, limits_given=limits_given)
        if not all_pass(found.outputs_at_exact):
            return found
    if at_exact and not limits_given:
        found = replace(found, outputs=tuple(_choices_excused(pair, each) for each in found.outputs))
    if not all_pass(found.outputs):
        found = _mismatch(pair, found, found.outputs, found.tolerance, limits_given=limits_given)
    return _match(pair, found) if all_pass(found.outputs) else found


def _choices_excused(pair: ModelPair, output: Comparison) -> Comparison:
    """Rounded activations reorder values that nearly tie, so indices are judged only in the exact run."""
    if not (output.problem or "").startswith("differs in"):
        return output
    pair.note(f"with rounded activations, output {output.name!r} {output.problem}; without, in none")
    return replace(output, problem=None)


def _mismatch(
    pair: ModelPair,
    found: Verification,
    outputs: tuple[Comparison, ...],
    limit: Tolerance,
    *,
    limits_given: bool,
) -> Verification:
    exact = limit is found.tolerance_at_exact
    failed = [output for output in outputs if not output.passed]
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
            if exact:
                return replace(
                    found, outputs_at_exact=most, tolerance_at_exact=lenient, matches_node_by_node=True
                )
            return replace(found, outputs=most, tolerance=lenient, matches_node_by_node=True)
    return _inconclusive(found, f"{summary}, but {excuse}", matches=traced.matches)


def _match(pair: ModelPair, found: Verification) -> Verification:
    """The outputs agree. That counts only as far as they depend on the inputs."""
    runs = pair.outputs(pair.original, pair.reference(exact=False))
    if all(is_empty(output) for run in runs for output in run.values()):
        raise FuserError(
            f"every output is empty on the inputs {found.runs[0]}, so they prove nothing {ADVICE}"
        )
    if any(has_nan(output) for run in runs for output in run.values()):
        pair.note("the original gives NaN in places, and those are not compared")
    passed = replace(found, passed=True, summary=_match_summary(found))
    constant = [name for name in runs[0] if is_constant([run[name] for run in runs])]
    if not constant or not pair.feeds[0].arrays or pair.original.is_same_as(pair.result):
        return passed
    exact = found.tolerance_at_exact is not None
    traced = trace(pair, found.tolerance_at_exact or found.tolerance, exact=exact)
    if len(constant) < len(runs[0]) and not traced.divergence:
        return passed
    summary = f"output {constant[0]!r} is constant or NaN on these inputs, so it proves nothing {ADVICE}"
    return _inconclusive(replace(found, first_divergence=traced.divergence), summary, matches=traced.matches)


def _inconclusive(found: Verification, summary: str, *, matches: bool) -> Verification:
    nodes = "node by node, the models match" if matches else "nor do the models match node by node"
    return replace(found, summary=f"{summary}; {nodes}", inconclusive=True, matches_node_by_node=matches)


def _compare_as_deployed(pair: ModelPair, tolerance: Tolerance, *, exact: bool) -> tuple[Comparison, ...]:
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
    pair: ModelPair, failed: list[Comparison], tolerance: Tolerance, *, exact: bool
) -> Comparison | None:
    """How far the original's output moves when it is optimized, or its products round otherwise.

    It is the first of the failed outputs, and None unless all of them move about as far as they failed by.
    """
    reference = pair.reference(exact=exact)
    expected, found = pair.outputs(pair.original, reference), []
    dtype = coarsest_type(pair.original, pair.convention.cache_types)
    modes = [replace(reference, optimize=True)] * (not reference.evaluator)
    modes += [replace(reference, nudged=dtype, draw=draw) for draw in range(_DRAWS)]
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
