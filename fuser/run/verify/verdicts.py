"""From the runs of two models to "passed", "failed" or "inconclusive"."""

from dataclasses import replace

from fuser.errors import FuserError
from fuser.results.verification import Comparison, Tolerance, Verification
from fuser.run.engine import EngineError
from fuser.run.inputs.given import ADVICE
from fuser.run.isolation import Crash
from fuser.run.verify import summaries
from fuser.run.verify.comparing import all_pass
from fuser.run.verify.doubts import compare_as_deployed, own_unsteadiness
from fuser.run.verify.evidence import has_nan, is_constant, is_empty
from fuser.run.verify.tolerances import SPARE_ROWS
from fuser.run.verify.tracing import trace
from fuser.run.verify.trial import Trial


def judge(trial: Trial, found: Verification, *, limits_given: bool) -> Verification:
    at_exact = found.tolerance_at_exact
    try:
        if at_exact:
            found = replace(found, outputs_at_exact=compare_as_deployed(trial, at_exact, exact=True))
        found = replace(found, outputs=compare_as_deployed(trial, found.tolerance, exact=False))
    except (EngineError, Crash) as error:
        return replace(found, summary=f"the result is unusable: {error}")

    # Rounding noise would blur the search for a cause, so a failure at exact is the one to follow.
    if at_exact and not all_pass(found.outputs_at_exact):
        found = _mismatch(trial, found, found.outputs_at_exact, at_exact, limits_given=limits_given)
        if not all_pass(found.outputs_at_exact):
            return found
    if at_exact and not limits_given:
        found = replace(found, outputs=tuple(_choices_excused(trial, each) for each in found.outputs))
    if not all_pass(found.outputs):
        found = _mismatch(trial, found, found.outputs, found.tolerance, limits_given=limits_given)
    return _match(trial, found) if all_pass(found.outputs) else found


def _choices_excused(trial: Trial, output: Comparison) -> Comparison:
    """Rounded activations reorder values that nearly tie, so indices are judged only in the exact run."""
    if not (output.problem or "").startswith("differs in"):
        return output
    trial.note(f"with rounded activations, output {output.name!r} {output.problem}; without, in none")
    return replace(output, problem=None)


def _mismatch(
    trial: Trial,
    found: Verification,
    outputs: tuple[Comparison, ...],
    limit: Tolerance,
    *,
    limits_given: bool,
) -> Verification:
    exact = limit is found.tolerance_at_exact
    failed = [output for output in outputs if not output.passed]
    traced = trace(trial, limit, exact=exact)
    summary = summaries.mismatch(failed, limit, traced.divergence)
    found = replace(found, summary=summary, first_divergence=traced.divergence)
    if traced.divergence:
        return found
    own = own_unsteadiness(trial, failed, limit, exact=exact)
    if own is None:
        return found
    excuse = summaries.own_distance(own)
    if limits_given:  # a limit that the user set is a requirement, whatever keeps the model from it
        trial.note(excuse)
        return found
    if limit.accuracy != "exact" and found.tolerance_at_exact:
        traced = trace(trial, found.tolerance_at_exact, exact=True)
    if traced.matches and not limit.spare_rows:
        # Every node is right on every row, and the original is as unsteady. A few such rows decide nothing.
        lenient = replace(limit, spare_rows=SPARE_ROWS)
        if all_pass(most := compare_as_deployed(trial, lenient, exact=exact)):
            trial.note(f"a few rows are further off, but {excuse}, and node by node the models match")
            if exact:
                return replace(
                    found, outputs_at_exact=most, tolerance_at_exact=lenient, matches_node_by_node=True
                )
            return replace(found, outputs=most, tolerance=lenient, matches_node_by_node=True)
    return _inconclusive(found, f"{summary}, but {excuse}", matches=traced.matches)


def _match(trial: Trial, found: Verification) -> Verification:
    """The outputs agree. That counts only as far as they depend on the inputs."""
    runs = trial.outputs(trial.original, trial.reference(exact=False))
    if all(is_empty(output) for run in runs for output in run.values()):
        raise FuserError(
            f"every output is empty on the inputs {found.runs[0]}, so they prove nothing {ADVICE}"
        )
    if any(has_nan(output) for run in runs for output in run.values()):
        trial.note("the original gives NaN in places, and those are not compared")
    passed = replace(found, passed=True, summary=summaries.match(found))
    constant = [name for name in runs[0] if is_constant([run[name] for run in runs])]
    if not constant or not trial.feeds[0].arrays or trial.original.is_same_as(trial.result):
        return passed
    exact = found.tolerance_at_exact is not None
    traced = trace(trial, found.tolerance_at_exact or found.tolerance, exact=exact)
    if len(constant) < len(runs[0]) and not traced.divergence:
        return passed
    summary = f"output {constant[0]!r} is constant or NaN on these inputs, so it proves nothing {ADVICE}"
    return _inconclusive(replace(found, first_divergence=traced.divergence), summary, matches=traced.matches)


def _inconclusive(found: Verification, summary: str, *, matches: bool) -> Verification:
    nodes = "node by node, the models match" if matches else "nor do the models match node by node"
    return replace(found, summary=f"{summary}; {nodes}", inconclusive=True, matches_node_by_node=matches)
