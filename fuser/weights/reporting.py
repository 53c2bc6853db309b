"""Derives each weight's entry of the report from what was decided for it."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import onnx_ir as ir

from fuser.contracts.passes import Job
from fuser.report.phrases import activations
from fuser.results.report import Reason, Step, WeightReport
from fuser.targets import Form, load_profile
from fuser.weights.plan import Decision, Plan
from matchers.graph.constants import stored_tensor
from matchers.graph.ops import name_of
from matchers.graph.refusals import Code
from matchers.weights.inputs import FedWeight, Feed

_ZERO_POINTS: dict[str, Literal["none", "integer", "float"]] = {
    "none": "none",
    "packed": "integer",
    "float": "float",
}


_ADVICE: dict[Code, str] = {
    "overridable": "Pass --freeze-initializers, or export without keep_initializers_as_inputs.",
    "non-linear": "Apply that step before quantizing, so that the stored codes include it.",
    "float-delta": "Merge the delta before quantizing, or keep it as a MatMul of its own, as LoRA allows.",
    "codebook": "Use --target fuser, which takes up to 16 levels, or quantize to evenly spaced integers.",
    "float-codes": "Quantize to an integer type, or to float4.",
    "scales-along-n": "Quantize with groups along the input features (K), which the product sums over.",
    "irregular-scales": "Quantize in equal groups of 16 or more along the input features (K).",
    "too-wide": "Quantize to 8 bits or fewer.",
    "not-finite": "Check the quantizer's calibration: the original computes NaN or Inf here too.",
    "batched": "Store the stack in the model, and let each index pick one matrix of it.",
    "unknown-rank": "Declare the shapes of the model's inputs; their sizes may be symbolic.",
    "unsupported-consumer": "Only a matrix product, a pointwise Conv and a Gather of a matrix have a low-bit "
    "form. For any other reader the weight is best left as it is.",
    "unsupported-type": "Export with float32, float16 or bfloat16 activations.",
    "cannot-evaluate": "Fold that node to a constant in the exporter, or spell it with standard operators.",
    "too-large": "Check the node's shape input; if it is meant, store the tensor rather than compute it.",
    "input-layout": "Store the weight in the model, or feed it in the fused operator's own layout.",
    "target": "Choose another --target or --runtime-version; `onnx-fuser targets` shows what each takes.",
    "proof-failed": "Remove the step that rounds, overflows or wraps the weight, such as a narrowing Cast.",
}

Tensors = Mapping[Hashable, int]
"""The bytes of each tensor, by its identity."""


def weight_reports(decisions: Sequence[Decision], job: Job) -> list[WeightReport]:
    return [
        replace(_report(decision, job), bytes_before=before, bytes_after=after, shared=shared)
        for decision, (before, after, shared) in zip(decisions, _stored_bytes(decisions), strict=True)
    ]


def _report(decision: Decision, job: Job) -> WeightReport:
    origin, plan, node = decision.origin, decision.plan, decision.node
    report = WeightReport(origin.steps[0].name, name_of(node), node.op_type, "left", origin.steps)
    report = replace(report, k=origin.k, n=origin.n, bits=origin.bits, block_size=origin.group)
    if origin.rounded:
        report = replace(report, from_float="quantized", error=origin.rounded.error)
    elif origin.recovered:
        report = replace(report, from_float="recovered")
    if plan is None:
        refusal = decision.refusal
        assert refusal is not None
        at, remedy = name_of(refusal.at or node), _advice(refusal.code, origin.steps[-2])
        reason = Reason(refusal.code, at, refusal.message, remedy)
        report = replace(report, reason=reason)
        return report if origin.existing is None else _with_form(report, origin.existing.form)
    report = replace(_with_form(report, plan.form), warnings=tuple(_warnings(decision, plan, job)))
    if decision.keeps:
        return replace(report, status="kept")
    packing = plan.packing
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


def _warnings(decision: Decision, plan: Plan, job: Job) -> Iterator[str]:
    profile, existing, form = job.profile, decision.origin.existing, plan.form
    yield from decision.origin.damage
    had = existing.form.accuracy if existing else "exact"
    if had != form.accuracy and had not in profile.accuracies and not job.accuracy:
        yield f"float activations from now on, since {profile.name} has no {had} mode"
    if plan.backend is not job.backend:
        yield f"it stays on onnxruntime's own operator, since {plan.obstacle}"
    if form.accuracy != plan.accuracy:
        why = plan.backend.profile.rejects(replace(form, accuracy=plan.accuracy)) or plan.obstacle
        yield f"{activations(form.accuracy)} activations, and not {activations(plan.accuracy)}: {why}"
    if existing and decision.writes and not existing.tiled and existing.codebook is None:
        for why in load_profile("onnxruntime").wrong_results(existing.form):
            yield f"results follow the operator's specification now; onnxruntime can compute otherwise: {why}"


def _advice(code: Code, weight: Step) -> str:
    """`weight` is the step whose result the reader takes."""
    if code == "unsupported-consumer" and "int" in (weight.dtype or ""):
        return "Dequantize the weight first, and read it with a matrix product, a pointwise Conv or a Gather."
    return _ADVICE[code]


def _stored_bytes(decisions: Sequence[Decision]) -> list[tuple[int, int, bool]]:
    """For each weight its bytes before and after, and whether others read its largest tensor too.

    A tensor with several readers is divided among them.
    """
    weights = [(decision.origin.k or 0) * (decision.origin.n or 0) for decision in decisions]
    read = [_stored(decision.origin.stored) for decision in decisions]
    before, after = _divided(read, weights), _divided([_after(decision) for decision in decisions], weights)
    largest = [max(tensors, key=tensors.__getitem__, default=None) for tensors in read]
    return [
        (sum(old.values()), sum(new.values()), key is not None and old[key] < tensors[key])
        for old, new, key, tensors in zip(before, after, largest, read, strict=True)
    ]


def _stored(values: Iterable[ir.Value]) -> Tensors:
    return {value: tensor.nbytes for value in values if (tensor := stored_tensor(value)) is not None}


def _after(decision: Decision) -> Tensors:
    plan = decision.plan
    if plan is not None and plan.packing:
        return {id(tensor): tensor.nbytes for tensor in plan.packing.tensors}
    if plan is not None and isinstance(weight := plan.weight, FedWeight):
        parts = [weight.codes, weight.scale, *[weight.zero] * (plan.form.zero_point != "none")]
        return {id(part): part.nbytes for part in parts if not isinstance(part, Feed)}
    return _stored(decision.origin.stored)


def _divided(read: Sequence[Tensors], weights: Sequence[int]) -> list[dict[Hashable, int]]:
    """In proportion to the readers' elements where all are known, and else equally. No byte is lost."""
    readers: defaultdict[Hashable, list[int]] = defaultdict(list)
    for reader, tensors in enumerate(read):
        for key in tensors:
            readers[key].append(reader)
    shares: list[dict[Hashable, int]] = [{} for _ in read]
    for key, group in readers.items():
        parts = [weights[reader] for reader in group]
        parts = parts if all(parts) else [1] * len(group)
        size, total = read[group[0]][key], sum(parts)
        for reader, part in zip(group, parts, strict=True):
            shares[reader][key] = size * part // total
            size, total = size - shares[reader][key], total - part
    return shares
