"""Each weight's entry of the report: its chain as it was found, and what was decided for it."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from fuser.contracts.passes import Job
from fuser.operators.checks import type_name
from fuser.report.phrases import activations
from fuser.results.report import Reason, Step, WeightReport
from fuser.storage.tensors import stored_size
from fuser.targets import Form, load_profile
from fuser.weights.planning import Decision, Plan
from matchers.graph.constants import stored_tensor
from matchers.graph.dag import Dag
from matchers.graph.ops import name_of
from matchers.graph.refusals import Code
from matchers.graph.scopes import all_nodes
from matchers.lazy.cone import Cone
from matchers.weights.diagnosis import stored_codes
from matchers.weights.inputs import FedWeight, Feed
from matchers.weights.integer_kernels import IntegerWeight, integer_weights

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
    "form, and with --target fuser a Conv along one axis or over patches. "
    "For any other reader the weight is best left as it is.",
    "unsupported-type": "Export with float32, float16 or bfloat16 activations.",
    "cannot-evaluate": "Fold that node to a constant in the exporter, or spell it with standard operators.",
    "too-large": "Check the node's shape input; if it is meant, store the tensor rather than compute it.",
    "input-layout": "Store the weight in the model, or feed it in the fused operator's own layout.",
    "target": "Choose another --target or --runtime-version; `onnx-fuser targets` shows what each takes.",
    "proof-failed": "Remove the step that rounds, overflows or wraps the weight, such as a narrowing Cast.",
}

Tensors = Mapping[Hashable, int]
"""The bytes of each tensor, by its identity."""
_SATURATES = (
    "on x86 processors without VNNI (AVX2 only), onnxruntime's 16-bit sums can saturate on {share} of this "
    "weight's pairs of values, and the results are then wrong; {remedy}"
)
_FOR_SIGNED = "quantize with reduce_range=True, or to uint8 weights"
_FOR_UNSIGNED = "quantize the activations to uint8 too"


def weight_reports(decisions: Sequence[Decision], job: Job) -> list[WeightReport]:
    return [
        replace(_report(decision, job), **stored)
        for decision, stored in zip(decisions, _storage(decisions), strict=True)
    ]


def _report(decision: Decision, job: Job) -> WeightReport:
    report, plan, existing = decision.found, decision.plan, decision.existing
    if plan is None:
        refusal = decision.refusal
        assert refusal is not None
        at, remedy = name_of(refusal.at or decision.node), _advice(refusal.code, report.chain[-2])
        report = replace(report, reason=Reason(refusal.code, at, refusal.message, remedy), warnings=())
        return report if existing is None else _with_form(report, existing.form)
    report = replace(_with_form(report, plan.form), warnings=tuple(_warnings(decision, plan, job)))
    if decision.keeps:
        return replace(report, status="kept")
    packing = plan.packing
    return replace(
        report,
        status="fused" if existing is None else "rewritten",
        proof=plan.proof,
        bits=plan.form.bits * (2 if packing and packing.planes else 1),
        moves=(*(packing.moves if packing else ()), *_moves(decision, plan)),
    )


def _with_form(report: WeightReport, form: Form) -> WeightReport:
    accuracy = form.accuracy if form.op == "matmul" else None
    zero_point: Any = "integer" if form.zero_point == "packed" else form.zero_point
    return replace(
        report, bits=form.bits, block_size=form.block_size, zero_point=zero_point, accuracy=accuracy
    )


def _moves(decision: Decision, plan: Plan) -> list[str]:
    """The moves that concern the node's surroundings, and not the packing."""
    form, existing = plan.form, decision.existing
    had_bias = existing is not None and existing.form.bias
    moves = {
        f"computed in {form.dtype}": form.dtype != plan.dtype,
        "scale folded into the weight's own": plan.epilogue.scale is not None,
        "bias folded in": plan.epilogue.folds_bias and form.bias,
        "bias kept as a separate Add": (plan.epilogue.folds_bias or had_bias) and not form.bias,
    }
    return [move for move, made in moves.items() if made]


def _warnings(decision: Decision, plan: Plan, job: Job) -> Iterator[str]:
    profile, existing, form = job.profile, decision.existing, plan.form
    yield from decision.found.warnings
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


def _storage(decisions: Sequence[Decision]) -> list[dict[str, Any]]:
    """For each weight its bytes before and after, its values, and whether others read its largest tensor too.

    A tensor with several readers is divided among them.
    """
    weights = [(decision.found.k or 0) * (decision.found.n or 0) for decision in decisions]
    read, written = [_stored(decision.stored) for decision in decisions], list(map(_after, decisions))
    before, after = _divided(read, weights), _divided(written, weights)
    return [
        {
            "bytes_before": sum(before[place].values()),
            "bytes_after": sum(after[place].values()),
            "values": round(count * _part(after[place], written[place])),
            "shared": _part(before[place], read[place]) < 1,
        }
        for place, count in enumerate(weights)
    ]


def _part(own: Tensors, whole: Tensors) -> float:
    """A reader's part of its largest tensor."""
    key = max(whole, key=whole.__getitem__, default=None)
    return own[key] / whole[key] if whole.get(key) else 1.0


def _stored(values: Iterable[ir.Value]) -> Tensors:
    return {value: tensor.nbytes for value in values if (tensor := stored_tensor(value)) is not None}


def _after(decision: Decision) -> Tensors:
    plan = decision.plan
    if plan is not None and plan.packing:
        return {id(tensor): tensor.nbytes for tensor in plan.packing.tensors}
    if plan is not None and isinstance(weight := plan.weight, FedWeight):
        parts = [weight.codes, weight.scale, *[weight.zero] * (plan.form.zero_point != "none")]
        return {id(part): part.nbytes for part in parts if not isinstance(part, Feed)}
    return _stored(decision.stored)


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


def as_found(chain: tuple[Step, ...], **known: Any) -> WeightReport:
    """The entry of a weight for which nothing is decided yet."""
    return WeightReport(chain[0].name, chain[-1].name, chain[-1].op, "left", chain, **known)


def _step(op: str, name: str, value: ir.Value, dag: Dag, cone: Cone | None = None) -> Step:
    if cone is not None and (expr := cone.exprs.get(value)) is not None:
        return Step(op, name, type_name(expr.dtype), expr.shape)
    dtype, shape = dag.dtype(value), dag.shape(value)
    dims = None if shape is None else tuple(dim if isinstance(dim, int) else dim.value for dim in shape)
    return Step(op, name, None if dtype is None else type_name(dtype), dims)


def stored_step(value: ir.Value, dag: Dag) -> Step:
    op = "Input" if value.is_graph_input() and not value.is_initializer() else "Initializer"
    return _step(op, name_of(value), value, dag)


def node_step(node: ir.Node, dag: Dag, output: ir.Value | None = None) -> Step:
    if not node.outputs:
        return Step(node.op_type, name_of(node), None, None)
    return _step(node.op_type, name_of(node), output or node.outputs[0], dag)


def codes_of(cone: Cone) -> ir.Value:
    """The stored tensor that names a weight."""
    root = cone.exprs.get(cone.value)
    leaf = None if root is None else stored_codes(root) or root.source
    if leaf is not None and leaf.value is not None:
        return leaf.value
    # Shapes and indices are int64.
    ranks = {value: (x.dtype != ir.DataType.INT64, x.capacity) for value, x in cone.leaves.items()}
    return max(ranks, key=ranks.__getitem__, default=cone.value)


def chain_steps(cone: Cone, consumer: ir.Node, culprit: ir.Node | ir.Value | None = None) -> tuple[Step, ...]:
    """From the stored codes to the consumer, with the node at fault even if it lies on a side branch."""
    dag, codes = cone.dag, codes_of(cone)
    reached: set[object] = {codes}
    shown = []
    for node in cone.nodes:
        on_the_way = any(value in reached or (value and value.producer() in reached) for value in node.inputs)
        if on_the_way:
            reached.add(node)
        if (on_the_way or node is culprit) and node is not consumer:
            shown.append(node)
    steps = [_step(node.op_type, name_of(node), node.outputs[0], dag, cone) for node in shown]
    return (stored_step(codes, dag), *steps, node_step(consumer, dag))


def integer_reports(dag: Dag, *, on_x86: bool) -> dict[ir.Node, list[WeightReport]]:
    """The weights on a runtime's own integer kernels, which are kept.

    With `on_x86`, the values are read, to warn of those on which onnxruntime can overflow there.
    """
    weights = [weight for node in all_nodes(dag.model) for weight in integer_weights(dag, node)]
    stored = [codes_of(Cone(dag, weight.codes)) for weight in weights]
    readers = Counter(stored)
    found: dict[ir.Node, list[WeightReport]] = {}
    for weight, codes in zip(weights, stored, strict=True):
        tensor = stored_tensor(codes)
        size = 0 if tensor is None else stored_size(tensor) // readers[codes]
        report = _integer_report(dag, weight, on_x86)
        report = replace(report, bytes_before=size, bytes_after=size, shared=readers[codes] > 1)
        found.setdefault(weight.node, []).append(report)
    return found


def _integer_report(dag: Dag, weight: IntegerWeight, on_x86: bool) -> WeightReport:
    node, cone, shape = weight.node, Cone(dag, weight.codes), dag.shape(weight.codes)
    k, n = weight.matrix(shape.numpy()) if shape is not None and shape.is_static() else (None, None)
    warnings = []
    if on_x86 and (share := weight.saturating_share(cone)):
        remedy = _FOR_SIGNED if dag.dtype(weight.codes) == ir.DataType.INT8 else _FOR_UNSIGNED
        warnings.append(_SATURATES.format(share=f"{max(100 * share, 0.001):.2g}%", remedy=remedy))
    found = as_found(chain_steps(cone, node), k=k, n=n, bits=weight.bits, warnings=tuple(warnings))
    return replace(found, status="kept", integer_kernel=True)
