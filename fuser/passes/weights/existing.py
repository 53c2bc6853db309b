"""Decides for a node that is low-bit already: keep it, repack it, or mend what can be mended in place."""

from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from fuser.formats import DOMAIN
from fuser.graph.editing import Patch
from fuser.operators import Packed
from fuser.operators.lowbit.matching import as_match
from fuser.passes.weights import describe
from fuser.passes.weights.chains import asked_form, check_opset
from fuser.passes.weights.decision import Context, Decision
from fuser.passes.weights.fitting.fitter import Fitter
from fuser.passes.weights.writing.product import matmul_nbits
from fuser.passes.weights.writing.rewriter import Fusion
from fuser.results.report import WeightReport
from fuser.targets import Form, Profile, load_profile
from matchers.graph.constants import fixed_array, origin
from matchers.graph.dag import Depends
from matchers.graph.naming import name_of
from matchers.graph.refusals import Refusal
from matchers.weights.consumers.use import Term, Use
from matchers.weights.epilogue import Epilogue, find_epilogue

# A node that the target runs is repacked for speed only if that takes it under this share of its time.
WORTH_REPACKING = 0.7


def decide_existing(context: Context, packed: Packed, fitter: Fitter, *, force: bool) -> Decision:
    """With `force`, it is repacked even if it could be kept."""
    report, profile = _as_it_is(context, packed), context.profile
    try:
        if packed.plain and not packed.form.variable:
            try:
                return _repack(context, packed, fitter, report, force)
            except Refusal as refusal:
                if packed.node.domain == DOMAIN or (
                    refusal.code == "target" and profile.rejects(packed.form)
                ):
                    raise
                return _mend(context, packed, report, refusal.message)
        return _mend(context, packed, report, packed.obstacle or _why_variable(context, packed))
    except Refusal as refusal:
        return Decision(packed.node, describe.left(report, refusal))


def _as_it_is(context: Context, packed: Packed) -> WeightReport:
    node, codes = packed.node, origin(packed.b)
    size = describe.bytes_of(map(origin, packed.stored))
    if len(node.outputs) > 1:
        size = size * packed.n // sum(node.attributes["N"].as_ints())
    chain = (describe.stored_step(codes, context.dag), describe.node_step(node, context.dag, packed.output))
    report = WeightReport(
        name_of(codes),
        name_of(node),
        node.op_type,
        "kept",
        chain,
        bytes_before=size,
        bytes_after=size,
    )
    report = describe.with_form(report, packed.form)
    return replace(report, k=packed.k, n=packed.n) if packed.plain else report


def _why_variable(context: Context, packed: Packed) -> str:
    overridable = any(Depends.OVERRIDABLE in context.dag.depends(value) for value in packed.stored)
    return "its weight is not constant" + " (--freeze-initializers would make it so)" * overridable


def _accuracy(context: Context, packed: Packed) -> tuple[str, tuple[str, ...]]:
    """An existing node keeps its level, unless another was asked for or the target lacks it."""
    own, profile = packed.form.accuracy, context.profile
    if packed.form.op == "matmul" and context.accuracy:
        return context.accuracy, ()
    if own not in profile.accuracies:
        return "exact", (f"exact from now on, since {profile.name} has no {own} mode",)
    return own, ()


def _level(context: Context, packed: Packed) -> int:
    """The node's own accuracy level, unless an accuracy was asked for."""
    return 0 if context.accuracy else packed.node.attributes.get_int("accuracy_level", 0)


def _keeps_level(context: Context, packed: Packed) -> bool:
    """Levels 2 and 3 count as exact, but let a runtime compute in 16 bits, which `--accuracy` forbids."""
    return not context.accuracy or packed.node.attributes.get_int("accuracy_level", 0) not in (2, 3)


def _corrections(packed: Packed) -> tuple[str, ...]:
    stock = load_profile("onnxruntime")
    faults = [
        fault for fault in stock.matmul.wrong if packed.form.op == "matmul" and fault.when.holds(packed.form)
    ]
    return tuple(
        f"results follow the operator's specification now; onnxruntime can compute otherwise: {fault.why}"
        for fault in faults
        if packed.node.domain != DOMAIN
    )


def _ranks_fit(packed: Packed, profile: Profile) -> bool:
    return packed.form.op == "gather" or (
        packed.scales_rank in (None, *profile.scales_ranks)
        and packed.zero_point_rank in (None, *profile.zero_point_ranks)
    )


def _repack(context: Context, packed: Packed, fitter: Fitter, report: WeightReport, force: bool) -> Decision:
    dag, profile, form, node = context.dag, context.profile, packed.form, packed.node
    match, own_bias = as_match(packed), packed.bias_array()
    is_matmul = form.op == "matmul"
    terms = [Term(packed.bias)] if packed.bias is not None and own_bias is None else []
    use = Use(
        "matmul" if is_matmul else "gather",
        packed.input,
        (0,),
        (1,),
        terms=terms,
        rank=dag.rank(packed.input),
    )
    if terms and len(node.outputs) > 1:
        raise Refusal("input-layout", packed.bias, "the bias of a joint node is not constant")
    following = Epilogue(None, None, terms, packed.output)
    if is_matmul:
        # Other nodes read the same codes, and scales of its own would copy them.
        scalable = None if fitter.shared else match
        following = find_epilogue(dag, use, packed.output, packed.n, scalable, takes_bias=profile.matmul.bias)
    epilogue = following
    if own_bias is not None:
        bias = own_bias.astype(np.float32) * (1 if following.scale is None else following.scale)
        epilogue = replace(following, bias=bias if following.bias is None else bias + following.bias)
    match = epilogue.applied_to(match)
    accuracy, warnings = _accuracy(context, packed)
    wanted = asked_form(form.op, packed.dtype, accuracy, epilogue)
    recipes = fitter.recipes(match, wanted)
    suits = (
        (node.domain == DOMAIN) == profile.tiled
        and profile.rejects(form) is None
        and _ranks_fit(packed, profile)
    )
    same_level = accuracy == form.accuracy and _keeps_level(context, packed)
    unchanged = following.output is packed.output and same_level and not form.g_idx
    if suits and unchanged and not force and recipes[0].cost > WORTH_REPACKING * profile.cost(form):
        return Decision(node, report, version=profile.version_needed(form))
    check_opset(dag.opset)
    packing, proof = fitter.fit(match, wanted, recipes)
    report = describe.with_packing(report, packing)
    report = describe.with_moves(
        report, packing.form, form.dtype, epilogue.scale is not None, following.bias is not None
    )
    report = replace(report, status="rewritten", proof=proof, warnings=(*warnings, *_corrections(packed)))
    stock = profile.fallback or profile
    return Decision(
        node,
        report,
        Fusion(node, use, epilogue, form.dtype, packing.form, packing, _level(context, packed)),
        version=profile.version_needed(packing.form),
        costs=(stock.cost(form), packing.cost) if is_matmul and node.domain != DOMAIN else None,
    )


def _mend(context: Context, packed: Packed, report: WeightReport, obstacle: str) -> Decision:
    """The weight's bytes stay as they are. The level, the bias and the ranks can still change."""
    node, form, asked = packed.node, packed.form, context.profile
    if node.domain == DOMAIN:
        if not asked.tiled:
            raise Refusal("target", None, f"only the fuser target runs it, and {obstacle}")
        stays = context.accuracy not in (None, form.accuracy) and form.op == "matmul"
        return Decision(
            node, replace(report, warnings=(f"it stays {form.accuracy}, since {obstacle}",) * stays)
        )
    profile = asked.fallback or asked
    accuracy, warnings = _accuracy(context, packed)
    warnings += (f"it is not tiled, since {obstacle}",) * asked.tiled
    editable = packed.plain and form.op == "matmul"
    options = [
        replace(form, accuracy=level, bias=bias)
        for level in (accuracy, "exact")
        for bias in (form.bias, False)
    ]
    chosen = next(
        (option for option in (options if editable else [form]) if profile.rejects(option) is None), None
    )
    if chosen is None:
        raise Refusal("target", None, f"{profile.rejects(options[-1] if editable else form)}, and {obstacle}")
    if chosen.accuracy != accuracy:
        why = profile.rejects(replace(chosen, accuracy=accuracy)) or obstacle
        warnings += (f"{chosen.accuracy}, and not {accuracy}: {why}",)
    decision = Decision(node, replace(report, warnings=warnings), version=profile.version_needed(chosen))
    if not editable or (chosen == form and _ranks_fit(packed, profile) and _keeps_level(context, packed)):
        return decision
    report = describe.with_moves(
        describe.with_form(report, chosen), chosen, form.dtype, False, form.bias != chosen.bias
    )
    report = replace(report, status="rewritten", warnings=(*warnings, *_corrections(packed)))
    mend = partial(_write_again, packed, chosen, profile, _level(context, packed))
    return replace(decision, report=report, mend=mend)


def _write_again(packed: Packed, form: Form, profile: Profile, level: int, patch: Patch) -> ir.Value:
    inputs = [*packed.node.inputs, None, None, None][:6]
    ranked = (
        (2, packed.scales_rank, profile.scales_ranks),
        (3, packed.zero_point_rank, profile.zero_point_ranks),
    )
    for index, rank, allowed in ranked:
        if (value := inputs[index]) is not None and rank not in (None, *allowed):
            shape = [packed.n, -1] if allowed[0] == 2 else [-1]
            # Behind a Reshape a constant is one no longer, and `form` would not be what is written.
            array = fixed_array(value)
            inputs[index] = (
                patch.reshape(value, shape) if array is None else patch.constant("rows", array.reshape(shape))
            )
    y = matmul_nbits(patch, inputs if form.bias else inputs[:5], form, packed.k, packed.n, level)
    return y if form.bias or inputs[5] is None else patch.op("Add", y, inputs[5])
