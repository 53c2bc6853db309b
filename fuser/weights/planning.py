"""The one way from a source to a decision: fold what follows, fit it to the target, and prove it.

It runs on any thread, before the graph is touched.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_ir as ir

from fuser.contracts.backend import Backend
from fuser.contracts.outcomes import FloatWeight, QuantizedMatrix, Spared
from fuser.contracts.passes import Job
from fuser.contracts.weights import Packing, WeightBackend
from fuser.layers.windows import CONV, WINDOWS
from fuser.operators.lowbit.packed import DTYPE_NAMES, Packed
from fuser.results.report import Proof, WeightReport
from fuser.targets import Form
from fuser.weights.fitting.fitter import Fitter
from fuser.weights.fitting.recipes import Recipe
from fuser.weights.fitting.respelling import ROUNDED
from fuser.weights.wired import fit_wired, ranks_fit
from matchers.graph.dag import Dag
from matchers.graph.refusals import Refusal
from matchers.weights.consumers.use import Use, on_axes
from matchers.weights.epilogue import Epilogue, find_epilogue
from matchers.weights.inputs import FedWeight
from matchers.weights.matrix_kinds import MatrixKinds, has_outliers
from matchers.weights.weight import Match

# The nodes written around a fused one take their pads and slices as inputs.
OLDEST_OPSET = 11
# A node that the target runs is repacked for speed only if that takes it under this share of its time.
WORTH_REPACKING = 0.7


@dataclass(frozen=True, eq=False)
class Candidate:
    node: ir.Node
    output: ir.Value
    use: Use
    weight: Match | FedWeight | Packed
    """A Match has values, and is packed anew. The other two are wired to the tensors that the model has."""
    existing: Packed | None = None
    """The node's weight as it stands, if the node is low-bit already."""
    obstacle: str | None = None
    """Why a wired weight cannot be packed anew, where that is known in advance."""
    cost_before: float | None = None
    """The time that the node takes now at one row, in the profile's unit, where that is known."""
    keeps_scales: bool = False
    """No factor is folded into them, as they would then need more bytes than were counted."""


@dataclass(frozen=True, eq=False)
class Plan:
    """How one output of one node is computed from now on."""

    use: Use
    epilogue: Epilogue
    dtype: str
    """Of the activations."""
    accuracy: str
    """What was aimed at. The form has what the target allows."""
    form: Form
    backend: Backend
    """The one that allows the form: the target's own, or its fallback."""
    weight: Packing | FedWeight | Packed | None
    """What is written. None if the node stays as it is."""
    proof: Proof | None = None
    level: int = 0
    """The `accuracy_level` of an existing node, which the new one keeps."""
    obstacle: str | None = None
    """Why the weight was not packed anew, or lacks the accuracy that was aimed at."""
    cost_before: float | None = None

    @property
    def packing(self) -> Packing | None:
        return self.weight if isinstance(self.weight, Packing) else None

    @property
    def cost(self) -> float:
        """The time at one row, in the profile's unit."""
        return self.packing.cost if self.packing else self.backend.profile.cost(self.form)


@dataclass(frozen=True, eq=False)
class Decision:
    """It has either a plan or a refusal."""

    node: ir.Node
    found: WeightReport
    """What the weight was before the run, as far as it could be read."""
    stored: Sequence[ir.Value]
    plan: Plan | None
    refusal: Refusal | None = None
    existing: Packed | None = None
    reference: QuantizedMatrix | None = None

    @property
    def writes(self) -> bool:
        return self.plan is not None and self.plan.weight is not None

    @property
    def keeps(self) -> bool:
        return self.plan is not None and self.plan.weight is None


Verdict = Decision | FloatWeight | Spared
"""For a matrix that stays float, that is the matrix or, under `--quantize`, why it was spared."""


class Source(ABC):
    """What a weight is read from: a dequantize chain, a low-bit node, or a float matrix."""

    @abstractmethod
    def candidates(self) -> Iterator[Candidate]:
        """The ways to read the weight, the best first. Raises a Refusal if there is none."""

    def tries_next(self, candidate: Candidate, refusal: Refusal) -> bool:
        """Whether the next candidate is worth trying. Each is a guess that only the proof shows wrong."""
        return refusal.code == "proof-failed"

    @abstractmethod
    def verdict(self, plan: Plan | None, refusal: Refusal | None) -> Verdict | None:
        """None if what the node reads has turned out to be no weight."""


@dataclass(frozen=True)
class Planner:
    """With `force`, an existing node is packed anew even if it could be kept."""

    job: Job
    dag: Dag
    kinds: MatrixKinds
    fitter: Fitter
    force: bool

    def decide(self, source: Source) -> Verdict | None:
        plan, refusal = None, None
        try:
            plan = self._first_plan(source)
        except Refusal as raised:
            refusal = raised.detached()
        return source.verdict(plan, refusal)

    def _first_plan(self, source: Source) -> Plan:
        first: Refusal | None = None
        for candidate in source.candidates():
            try:
                return self._plan(replace(candidate, obstacle=first.message) if first else candidate)
            except Refusal as refusal:
                if not source.tries_next(candidate, refusal):
                    raise
                first = first or refusal.detached()
        assert first is not None
        raise first

    def _plan(self, candidate: Candidate) -> Plan:
        weight, existing, backend = candidate.weight, candidate.existing, self.job.backend
        epilogue, accuracy = self._epilogue(candidate), self._accuracy(candidate)
        dtype = DTYPE_NAMES[weight.dtype]
        if dtype == "float64" and not isinstance(weight, Packed):
            raise Refusal("unsupported-type", None, "no low-bit operator computes in float64")
        if (windows := candidate.use.windows) and not self.job.profile.operator(CONV.name, dtype):
            kernel = "x".join(map(str, windows.kernel_shape))
            message = f"the Conv is not pointwise: its kernel is {kernel}, which only --target fuser takes"
            raise Refusal("unsupported-consumer", candidate.node, message)
        # Gemm rounds once, after its factors. In float16 the bare product could overflow before them.
        inner = "float32" if dtype == "float16" and epilogue.scales_later else dtype
        # Fitting chooses the bits, the block size and the zero point.
        wanted = Form(candidate.use.kind, 0, 0, inner, "none", accuracy, bias=epilogue.bias is not None)
        use = candidate.use if isinstance(weight, Packed) else self._with_rows(candidate.use)
        level = candidate.node.attributes.get_int("accuracy_level", 0) if existing else 0
        # Levels 2 and 3 count as exact, but let a runtime compute in 16 bits, which `--accuracy` forbids.
        loses_level = bool(self.job.accuracy) and level in (2, 3)
        level = 0 if self.job.accuracy else level
        plan = partial(Plan, use, epilogue, dtype, accuracy, level=level, obstacle=candidate.obstacle)
        if not isinstance(weight, Match):
            form, backend = fit_wired(weight, wanted, backend, candidate.obstacle)
            if isinstance(weight, FedWeight):
                self._check_opset()
                return plan(form, backend, weight, "sampled")
            changes = form != weight.form or loses_level or not ranks_fit(weight, backend.profile)
            return plan(form, backend, weight if weight.editable and changes else None)
        match = epilogue.applied_to(weight)
        recipes = self.fitter.recipes(match, wanted) if existing else []
        if match.weight.table is not None:
            plan = partial(plan, obstacle=ROUNDED)
        may_stay = existing and epilogue.output is existing.output and not (loses_level or self.force)
        if existing and may_stay and _is_good(existing, recipes[0], backend.weights):
            return plan(existing.form, backend, None)
        self._check_opset()
        moves = []
        if stack := use.stack:
            required = existing is not None  # A node that the target does not run has to go, at any price.
            how = backend.weights.fit_stack(stack, match.weight, self.dag.opset, required=required)
            moves.append(how + ", of which only the picked ones are read" * isinstance(stack.picks, ir.Value))
        packing, proof = self.fitter.fit(match, wanted, recipes)
        packing = replace(packing, moves=(*packing.moves, *moves), level=level)
        return plan(packing.form, backend, packing, proof, cost_before=candidate.cost_before)

    def _with_rows(self, use: Use) -> Use:
        """Some runtimes miscompute a scalar index, or activations that are one bare vector.

        x -> Unsqueeze -> the low-bit node -> Squeeze
        """
        is_product = use.kind == "matmul"
        support = self.job.profile.matmul if is_product else self.job.profile.gather
        if support is None or not support.needs_row_axis or use.stack or (use.rank or 0) > is_product:
            return use
        return replace(
            use,
            before=(*use.before, *on_axes("Unsqueeze", [0], self.dag)),
            after=(*on_axes("Squeeze", [0], self.dag), *use.after),
            rank=None if use.rank is None else use.rank + 1,
        )

    def _epilogue(self, candidate: Candidate) -> Epilogue:
        weight, existing = candidate.weight, candidate.existing
        if isinstance(weight, Packed):
            return Epilogue(None, None, (), candidate.output)
        scalable = None
        # Where other nodes read the same codes, scales of its own would copy them.
        if (
            isinstance(weight, Match)
            and not candidate.keeps_scales
            and (not self.fitter.shared if existing else self.fitter.may_scale(weight.weight, candidate.node))
        ):
            scalable = weight
        own = None if existing is None else existing.bias_array()
        return find_epilogue(
            self.dag,
            candidate.use,
            candidate.output,
            weight.n if isinstance(weight, FedWeight) else weight.weight.n,
            scalable,
            bias=None if own is None else own.astype(np.float32),
            takes_bias=existing is None or self.job.profile.matmul.bias,
        )

    def _accuracy(self, candidate: Candidate) -> str:
        """An existing node keeps its own, unless another was asked for or the target lacks it."""
        own = "exact" if candidate.existing is None else candidate.existing.form.accuracy
        if candidate.use.kind == "matmul" and (asked := self.job.accuracy):
            return "int16" if asked == "int8" and self._needs_finer_rows(candidate) else asked
        return own if own in self.job.profile.accuracies else "exact"

    def _needs_finer_rows(self, candidate: Candidate) -> bool:
        use, weight = candidate.use, candidate.weight
        source, matrix = use.input.producer(), weight.weight if isinstance(weight, Match) else weight
        # Filters respond to the small differences between neighbours, which int8 would round away.
        if use.windows is not None or (source is not None and WINDOWS.describes(source)):
            return True
        # An outlier sets the scale of its neighbours, and a head passes their errors straight to the logits.
        is_head = "int16" in self.job.profile.accuracies and self.kinds.is_head(candidate.node, matrix.n)
        return is_head and has_outliers(self.dag, use.input, matrix.k)

    def _check_opset(self) -> None:
        if (opset := self.dag.opset) < OLDEST_OPSET:
            message = f"the model's opset is {opset}; convert it to {OLDEST_OPSET} or later first"
            raise Refusal("target", None, message)


def _is_good(packed: Packed, best: Recipe, backend: WeightBackend) -> bool:
    """Whether the target runs the node as it is, as accurately as the best form and not much slower."""
    form, profile = packed.form, backend.profile
    runs = backend.owns(packed) and profile.rejects(form) is None and ranks_fit(packed, profile)
    alike = not form.g_idx and best.form.accuracy == form.accuracy
    return runs and alike and best.cost > WORTH_REPACKING * profile.cost(form)
