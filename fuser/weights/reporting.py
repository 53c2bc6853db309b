"""Derives each weight's entry of the report from what was decided for it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from fuser.report.phrases import activations
from fuser.results.report import Reason, WeightReport
from fuser.targets import Form, load_profile
from fuser.weights.advice import advice
from fuser.weights.decision import Context, Decision, Plan
from fuser.weights.fitting.packing import Packing
from fuser.weights.stored_bytes import stored_sizes
from matchers.graph.naming import name_of

_ZERO_POINTS: dict[str, Literal["none", "integer", "float"]] = {
    "none": "none",
    "packed": "integer",
    "float": "float",
}


def weight_reports(decisions: Sequence[Decision], context: Context) -> list[WeightReport]:
    return [
        replace(_report(decision, context), bytes_before=before, bytes_after=after, shared=shared)
        for decision, (before, after, shared) in zip(decisions, stored_sizes(decisions), strict=True)
    ]


def _report(decision: Decision, context: Context) -> WeightReport:
    origin, plan, node = decision.origin, decision.plan, decision.node
    report = WeightReport(origin.steps[0].name, name_of(node), node.op_type, "left", origin.steps)
    report = replace(report, k=origin.k, n=origin.n, bits=origin.bits, block_size=origin.group)
    report = replace(report, from_float=origin.from_float, error=origin.error)
    if plan is None:
        refusal = decision.refusal
        assert refusal is not None
        at, remedy = name_of(refusal.at or node), advice(refusal.code, origin.steps[-2])
        reason = Reason(refusal.code, at, refusal.message, remedy)
        report = replace(report, reason=reason)
        return report if origin.existing is None else _with_form(report, origin.existing.form)
    report = replace(_with_form(report, plan.form), warnings=tuple(_warnings(decision, plan, context)))
    if decision.keeps:
        return replace(report, status="kept")
    packing = plan.weight if isinstance(plan.weight, Packing) else None
    return replace(
        report,
        status="fused" if origin.existing is None else "rewritten",
        proof=plan.proof,
        bits=plan.form.bits * (2 if packing and packing.planes else 1),
        moves=(*(packing.moves if packing else ()), *_moves(decision, plan)),
    )


def _with_form(report: WeightReport, form: Form) -> WeightReport:
    accuracy = form.accuracy if form.op == "matmul" else None
    zero_point = _ZERO_POINTS[form.zero_point]
    return replace(
        report, bits=form.bits, block_size=form.block_size, zero_point=zero_point, accuracy=accuracy
    )


def _moves(decision: Decision, plan: Plan) -> list[str]:
    """The moves that concern the node's surroundings, and not the packing."""
    form, existing = plan.form, decision.origin.existing
    had_bias = existing is not None and existing.form.bias
    moves = {
        f"computed in {form.dtype}": form.dtype != plan.dtype,
        "scale folded into the weight's own": plan.epilogue.scale is not None,
        "bias folded in": plan.epilogue.folds_bias and form.bias,
        "bias kept as a separate Add": (plan.epilogue.folds_bias or had_bias) and not form.bias,
    }
    return [move for move, made in moves.items() if made]


def _warnings(decision: Decision, plan: Plan, context: Context) -> Iterator[str]:
    profile, existing, form = context.profile, decision.origin.existing, plan.form
    yield from decision.origin.damage
    had = existing.form.accuracy if existing else "exact"
    if had != form.accuracy and had not in profile.accuracies and not context.accuracy:
        yield f"float activations from now on, since {profile.name} has no {had} mode"
    if plan.profile is not profile:
        yield f"it stays on onnxruntime's own operator, since {plan.obstacle}"
    if form.accuracy != plan.accuracy:
        why = plan.profile.rejects(replace(form, accuracy=plan.accuracy)) or plan.obstacle
        yield f"{activations(form.accuracy)} activations, and not {activations(plan.accuracy)}: {why}"
    if existing and decision.writes and not existing.tiled and existing.codebook is None:
        for why in load_profile("onnxruntime").wrong_results(existing.form):
            yield f"results follow the operator's specification now; onnxruntime can compute otherwise: {why}"
