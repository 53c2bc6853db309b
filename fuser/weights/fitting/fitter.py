"""Fit, pack and prove, for the readers of one stored weight."""

import hashlib
from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace

import numpy as np

from fuser.contracts.weights import Packing, WeightBackend
from fuser.results.report import Proof
from fuser.storage.spool import Spool
from fuser.targets import Form
from fuser.weights.fitting.packing import pack
from fuser.weights.fitting.recipes import Recipe, find_recipes
from fuser.weights.fitting.respelling import without_flat_groups
from fuser.weights.proof import prove
from matchers.graph.refusals import Refusal
from matchers.weights.weight import Match, Weight

# A tied head takes a form that its embedding can read too, at up to this many times its best time.
WORTH_TYING = 1.6


@dataclass(frozen=True)
class Fitter:
    backend: WeightBackend
    spool: Spool
    shared: bool
    """There are several readers. Equal weights get the same tensors, so a tied embedding reads its head's."""
    tied: bool
    """One of them is an embedding."""
    unscaled: Set[bytes]
    """An earlier fitter's `repeated()`."""
    _packed: dict[bytes, Packing] = field(default_factory=dict)
    _readers: dict[bytes, set[object]] = field(default_factory=dict)

    def may_scale(self, weight: Weight, reader: object) -> bool:
        """A scale folded into one reader's weight would make it a second copy of the others'."""
        if not self.shared:
            return True
        key = _digest(weight)
        self._readers.setdefault(key, set()).add(reader)
        return key not in self.unscaled

    def repeated(self) -> set[bytes]:
        """The weights for which more than one reader has asked `may_scale`."""
        return {key for key, readers in self._readers.items() if len(readers) > 1}

    def recipes(self, match: Match, wanted: Form) -> list[Recipe]:
        return self._recipes(self._spelled(match, wanted), _typed(match, wanted))

    def _spelled(self, match: Match, wanted: Form) -> Match:
        weight = match.weight if match.weight.table is None else self.backend.respell_codebook(match, wanted)
        return replace(match, weight=weight if weight.table is not None else without_flat_groups(weight))

    def _recipes(self, match: Match, wanted: Form) -> list[Recipe]:
        recipes = find_recipes(match, wanted, self.backend)
        if not self.tied or wanted.op == "gather":
            return recipes

        def is_for_head_only(recipe: Recipe) -> bool:
            lookup = replace(recipe.form, op="gather", accuracy="exact", bias=False)
            # A partial block gives the two nodes different lengths of row, and a later `fuse` two weights.
            ragged = lookup.partial_block
            slow = recipe.cost > WORTH_TYING * recipes[0].cost
            return ragged or slow or self.backend.profile.rejects(lookup) is not None

        return sorted(recipes, key=is_for_head_only)

    def fit(self, match: Match, wanted: Form, recipes: Sequence[Recipe] = ()) -> tuple[Packing, Proof]:
        key, wanted = _digest(match.weight) if self.shared else b"", _typed(match, wanted)
        if packing := self._reuse(self._packed.get(key), wanted):
            packing = packing.with_factor(match.factor)
            try:
                return packing, prove(match, packing)
            except Refusal:
                pass  # This reader's chain rounds differently, and gets tensors of its own.
        spelled = self._spelled(match, wanted)
        # Only the kind of zero point bears on rounding, so one failure rules out all of its kind.
        failed: dict[bool, Refusal] = {}
        for recipe in recipes or self._recipes(spelled, wanted):
            if (kind := recipe.zero_points is None) in failed:
                continue
            packing = pack(spelled.weight, recipe, self.backend, self.spool)
            if match.weight.table is not None and spelled.weight.table is None:
                move = f"a codebook as {spelled.weight.bits}-bit integers"
                packing = replace(packing, moves=(move, *packing.moves))
            packing = packing.with_factor(match.factor)
            try:
                proof = prove(match, packing)
            except Refusal as refusal:
                failed[kind] = refusal.detached()
                continue
            if self.shared:
                self._packed.setdefault(key, packing)
            return packing, proof
        raise next(iter(failed.values()))

    def _reuse(self, packing: Packing | None, wanted: Form) -> Packing | None:
        if packing is None or (packing.form.op, wanted.op) == ("gather", "matmul"):
            return None
        if not packing.storage.serves(packing.form, wanted):
            return None
        if packing.codebook is not None:
            wanted = self.backend.codebook_form(wanted, packing.codebook)
        for bias in (wanted.bias, False):
            form = replace(packing.form, op=wanted.op, accuracy=wanted.accuracy, bias=bias)
            if self.backend.profile.rejects(form) is None:
                return replace(packing, form=form)
        return None


def _typed(match: Match, wanted: Form) -> Form:
    """In 16 bits, activations times a factor could overflow or vanish where their product does not."""
    return wanted if match.factor is None else replace(wanted, dtype="float32")


def _digest(weight: Weight) -> bytes:
    digest = hashlib.sha256(repr((weight.n, weight.k, weight.bits, weight.group)).encode())
    for array in (weight.codes, weight.scale, weight.zero, weight.offset, weight.order, weight.table):
        digest.update(b"-" if array is None else np.ascontiguousarray(array).data)
    return digest.digest()
