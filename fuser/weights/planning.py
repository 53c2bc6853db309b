"""The one way from a candidate to a plan: fold what follows it, fit it to the target, and prove it."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fuser.operators.lowbit.packed import DTYPE_NAMES
from fuser.registry import Packed
from fuser.targets import Form, Profile
from fuser.weights.candidate import Candidate, Source
from fuser.weights.decision import Context, Decision, Plan
from fuser.weights.fitting.codebooks import ROUNDED
from fuser.weights.fitting.fitter import Fitter
from fuser.weights.fitting.wired import fit_wired, ranks_fit
from fuser.weights.row_axis import with_rows
from fuser.weights.stacks import check_stack, stack_moves
from matchers.graph.refusals import Refusal
from matchers.weights.epilogue import Epilogue, find_epilogue
from matchers.weights.inputs import FedWeight
from matchers.weights.weight import Match

# The nodes written around a fused one take their pads and slices as inputs.
OLDEST_OPSET = 11
# A node that the target runs is repacked for speed only if that takes it under this share of its time.
WORTH_REPACKING = 0.7


@dataclass(frozen=True)
class Planner:
    """With `force`, an existing node is packed anew even if it could be kept."""

    context: Context
    fitter: Fitter
    force: bool

    def decide(self, source: Source) -> Decision | None:
        """None if the source holds no low-bit weight after all."""
        plan, refusal = None, None
        try:
            plan = self._first_plan(source)
        except Refusal as raised:
            refusal = raised.detached()
        origin = source.origin(refusal)
        return None if origin is None else Decision(source.node, origin, plan, refusal)

    def _first_plan(self, source: Source) -> Plan:
        first: Refusal | None = None
        for candidate in source.candidates():
            try:
                return self._plan(replace(candidate, obstacle=first.message) if first else candidate)
            except Refusal as refusal:
                if not source.has_other_way(candidate, refusal):
                    raise
                first = first or refusal.detached()
        assert first is not None
        raise first

    def _plan(self, candidate: Candidate) -> Plan:
        weight, existing, profile = candidate.weight, candidate.existing, self.context.profile
        epilogue, accuracy = self._epilogue(candidate), self._accuracy(candidate)
        dtype = DTYPE_NAMES[candidate.dtype]
        # Gemm rounds once, after its factors. In float16 the bare product could overflow before them.
        inner = "float32" if dtype == "float16" and epilogue.scales_later else dtype
        # Fitting chooses the bits, the block size and the zero point.
        wanted = Form(candidate.use.kind, 0, 0, inner, "none", accuracy, bias=epilogue.bias is not None)
        use = candidate.use if isinstance(weight, Packed) else with_rows(candidate.use, self.context)
        level = candidate.node.attributes.get_int("accuracy_level", 0) if existing else 0
        # Levels 2 and 3 count as exact, but let a runtime compute in 16 bits, which `--accuracy` forbids.
        loses_level = bool(self.context.accuracy) and level in (2, 3)
        level = 0 if self.context.accuracy else level
        plan = partial(Plan, use, epilogue, dtype, accuracy, level=level, obstacle=candidate.obstacle)
        if isinstance(weight, Match):
            match = epilogue.applied_to(weight)
            recipes = self.fitter.recipes(match, wanted) if existing else []
            if match.weight.table is not None:
                plan = partial(plan, obstacle=ROUNDED)
            same = (
                existing
                and epilogue.output is existing.output
                and recipes[0].form.accuracy == existing.form.accuracy
            )
            if (
                existing
                and same
                and not (loses_level or self.force)
                and _is_good(existing, recipes[0].cost, profile)
            ):
                return plan(existing.form, profile, None)
            self._check_opset()
            check_stack(candidate, match.weight, self.context)
            packing, proof = self.fitter.fit(match, wanted, recipes)
            packing = replace(packing, moves=(*packing.moves, *stack_moves(use.stack, profile)))
            return plan(packing.form, profile, packing, proof, cost_before=candidate.cost_before)
        form, profile = fit_wired(weight, wanted, profile, candidate.obstacle)
        if isinstance(weight, FedWeight):
            self._check_opset()
            return plan(form, profile, weight, "sampled")
        changes = weight.editable and (form != weight.form or loses_level or not ranks_fit(weight, profile))
        return plan(form, profile, weight if changes else None)

    def _epilogue(self, candidate: Candidate) -> Epilogue:
        weight, existing = candidate.weight, candidate.existing
        if isinstance(weight, Packed):
            return Epilogue(None, None, (), candidate.output)
        scalable = None
        # Where other nodes read the same codes, scales of its own would copy them.
        if isinstance(weight, Match) and (
            not self.fitter.shared if existing else self.fitter.may_scale(weight.weight, candidate.node)
        ):
            scalable = weight
        own = None if existing is None else existing.bias_array()
        return find_epilogue(
            self.context.dag,
            candidate.use,
            candidate.output,
            weight.n if isinstance(weight, FedWeight) else weight.weight.n,
            scalable,
            bias=None if own is None else own.astype(np.float32),
            takes_bias=existing is None or self.context.profile.matmul.bias,
        )

    def _accuracy(self, candidate: Candidate) -> str:
        """An existing node keeps its own, unless another was asked for or the target lacks it."""
        own = "exact" if candidate.existing is None else candidate.existing.form.accuracy
        if candidate.use.kind == "matmul" and self.context.accuracy:
            return self.context.accuracy
        return own if own in self.context.profile.accuracies else "exact"

    def _check_opset(self) -> None:
        if (opset := self.context.dag.opset) < OLDEST_OPSET:
            message = f"the model's opset is {opset}; convert it to {OLDEST_OPSET} or later first"
            raise Refusal("target", None, message)


def _is_good(packed: Packed, best_cost: float, profile: Profile) -> bool:
    """Whether the target runs the node as it is, and not much slower than the best form."""
    form = packed.form
    runs = packed.tiled == profile.tiled and profile.rejects(form) is None and ranks_fit(packed, profile)
    return runs and not form.g_idx and best_cost > WORTH_REPACKING * profile.cost(form)
