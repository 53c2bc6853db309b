"""One stack of an expert block goes the way of any weight: it is rounded if asked, fitted and proved."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_ir as ir

from fuser.contracts.outcomes import Choice, NodeKey, QuantizedMatrix
from fuser.contracts.passes import Job
from fuser.contracts.weights import Packing
from fuser.formats import DOMAIN, Scheme
from fuser.layers.experts.matrices import Coding, Matrices
from fuser.layers.experts.stacks import Stack
from fuser.layers.experts.stock.grouped import form_of
from fuser.operators.checks import type_name
from fuser.operators.layer import Layer, Unreadable
from fuser.operators.lowbit.packed import Arrays, Packed
from fuser.quantize.quantizing import stacked, usual_choice
from fuser.quantize.rounding import quantized
from fuser.quantize.sparing import why_block_is_kept, why_spared
from fuser.targets import Form
from fuser.weights.deciding import for_each_tensor
from fuser.weights.fitting.fitter import Fitter
from fuser.weights.planning import Decision, Plan
from fuser.weights.reporting import as_found, node_step, stored_step
from fuser.weights.sources import as_match
from matchers.graph.constants import origin
from matchers.graph.dag import Dag
from matchers.graph.refusals import Refusal
from matchers.lazy.expr import Window
from matchers.weights.consumers.use import Use
from matchers.weights.epilogue import Epilogue
from matchers.weights.weight import Match, Weight

Fitted = tuple[Matrices, Decision | None]
"""With the decision for the report, if it is low-bit."""


@dataclass(frozen=True, eq=False)
class Held:
    """A stack, and the inputs of its node that hold it, the codes or the floats first."""

    layer: Layer
    dtype: ir.DataType
    places: Sequence[int]
    matrices: Matrices

    def is_rounded_by(self, job: Job) -> bool:
        matrices = self.matrices
        is_spared = why_block_is_kept(job, self.layer.node) or why_spared(
            "projection", matrices.n, matrices.k
        )
        return job.quantizes and not matrices.coding and not is_spared


@dataclass(frozen=True)
class StackFitter:
    job: Job
    dag: Dag
    choices: Mapping[tuple[ir.Node, int], Choice]
    keys: Mapping[ir.Node, NodeKey] | None
    """Of all nodes, where a rounded stack is also to be kept as floats, for a check against it."""

    def kept(self, held: Held) -> Decision | None:
        """For the report, of a low-bit stack that stays in our node."""
        form = form_of(held.matrices, held.dtype)
        return None if form is None else self._decision(held, form, form.accuracy)

    def fit_all(self, stacks: Sequence[Held]) -> dict[Held, Fitted | Refusal]:
        """On several threads."""
        readers: defaultdict[ir.Value, list[Held]] = defaultdict(list)
        for held in stacks:
            readers[origin(held.layer.input(held.places[0]))].append(held)

        def attempt(held: Held) -> tuple[Held, Fitted | Refusal]:
            try:
                return held, self._fit(held)
            except Refusal as refusal:
                return held, refusal.detached()

        quiet = replace(self.job, progress=None)
        return dict(for_each_tensor(lambda group: list(map(attempt, group)), readers, quiet, "rounding"))

    def _fit(self, held: Held) -> Fitted:
        """Floats that are not to be rounded stay as they are. Raises a Refusal."""
        job, matrices, dtype = self.job, held.matrices, held.dtype
        choice = self.choices.get((held.layer.node, held.places[0])) or usual_choice("projection", job)
        if (form := form_of(matrices, dtype)) is not None:
            match, error = _decoded(held, form), None
        elif held.is_rounded_by(job):
            weight, error = (
                (choice.load(), choice.error) if choice.load else _rounded(matrices, choice.scheme, dtype)
            )
            match = Match(weight, dtype, dtype, weight.dequantized)
        else:
            return matrices, None
        accuracy = job.accuracy or (
            form.accuracy if form and form.accuracy in job.profile.accuracies else "exact"
        )
        fitter = Fitter(job.backend.weights, job.spool, shared=False, tied=False, unscaled=set())
        wanted = Form("matmul", 0, 0, type_name(dtype), "none", accuracy)
        # Nothing can be done to the activations between two products of a block.
        recipes = [
            x for x in fitter.recipes(match, wanted) if x.k == matrices.k and not (x.planes or x.is_corrected)
        ]
        if not (recipes := [x for x in recipes if x.form.dtype == wanted.dtype]):
            raise Unreadable(
                f"{job.profile.name} has no product that takes its weights as they are", "target"
            )
        packing, proof = fitter.fit(match, wanted, recipes)
        fitted = _matrices(packing, matrices)
        packing = replace(packing, moves=(*packing.moves, f"a stack of {matrices.count} matrices"))
        decision = self._decision(held, packing.form, accuracy)
        decision = replace(
            decision, plan=decision.plan and replace(decision.plan, weight=packing, proof=proof)
        )
        if form is not None:
            return fitted, decision
        found = replace(decision.found, from_float="quantized", error=error, loss_share=choice.loss_share)
        return fitted, replace(decision, found=found, reference=self._reference(held, fitted))

    def _decision(self, held: Held, form: Form, accuracy: str) -> Decision:
        node, matrices = held.layer.node, held.matrices
        stored = [origin(value) for value in filter(None, map(held.layer.optional, held.places))]
        steps = stored_step(stored[0], self.dag), node_step(node, self.dag)
        use, epilogue = (
            Use("matmul", held.layer.input(0), (0,), (1,)),
            Epilogue(None, None, (), node.outputs[0]),
        )
        plan = Plan(use, epilogue, form.dtype, accuracy, form, self.job.backend, None)
        return Decision(node, as_found(steps, k=matrices.k, n=matrices.count * matrices.n), stored, plan)

    def _reference(self, held: Held, fitted: Matrices) -> QuantizedMatrix | None:
        if self.keys is None:
            return None
        node, dtype, place = held.layer.node, held.dtype, held.places[0]
        if node.domain == DOMAIN:
            floats = replace(fitted, coding=None, each=fitted.floats)
            tensor = Stack(fitted.count, fitted.n, fitted.k).tensor(floats, dtype)
        else:
            shape = [held.layer.size(place, axis) for axis in range(3)]
            tensor = self.job.spool.add((x.astype(dtype.numpy()) for x in fitted.floats()), dtype, shape)
        return QuantizedMatrix(self.keys[node], place, tensor)


def _decoded(held: Held, form: Form) -> Match:
    matrices, node = held.matrices, held.layer.node
    assert matrices.coding is not None

    def load(_: Packed) -> Arrays:
        b, scales, zeros = list(zip(*matrices.each(), strict=True))[:3]
        return Arrays(
            np.concatenate(b), np.concatenate(scales), None if zeros[0] is None else np.concatenate(zeros)
        )

    weight = form, matrices.k, matrices.count * matrices.n, held.layer.input(held.places[0]), load
    return as_match(
        Packed(node, node.outputs[0], held.layer.input(0), *weight, codebook=matrices.coding.codebook)
    )


def _rounded(matrices: Matrices, scheme: Scheme, dtype: ir.DataType) -> tuple[Weight, float]:
    """One expert at a time."""
    parts, half = [], dtype == ir.DataType.FLOAT16
    for matrix in matrices.floats():
        rows = partial(Window.of, array=matrix)
        if (part := quantized(rows, matrices.n, matrices.k, scheme, half=half)) is None:
            raise Unreadable("its weights hold NaN or Inf", "not-finite")
        parts.append(part)
    return stacked(parts)


def _matrices(packing: Packing, like: Matrices) -> Matrices:
    """They are read from the tensors that were proved."""
    form, rows = packing.form, Window(0, 0, packing.n)

    def load() -> Arrays:
        arrays = packing.storage.reader(packing)(rows)
        return arrays._replace(b=arrays.b.reshape(packing.n, packing.blocks, -1))

    coding = Coding(form.bits, form.block_size, form.zero_point, form.accuracy, packing.codebook)
    return Matrices.of_codes(load, like.count, like.n, like.k, coding, like.bias)
