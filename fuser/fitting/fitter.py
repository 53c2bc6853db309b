"""Fit, pack and prove, for the readers of one stored weight."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fuser.files import Spool
from fuser.fitting.packing import Packing, pack
from fuser.fitting.proof import prove
from fuser.fitting.recipes import Recipe, find_recipes
from fuser.fitting.zeros import without_flat_groups
from fuser.reports.data import Proof
from fuser.targets import Form, Profile
from matchers.refusals import Refusal
from matchers.weight import Match, Weight


class Fitter:
    """With `shared`, equal weights get the same tensors: so a tied embedding reads its head's."""

    def __init__(self, profile: Profile, spool: Spool, *, shared: bool) -> None:
        self.profile = profile
        self._spool = spool
        self._packed: dict[bytes, Packing] | None = {} if shared else None

    def recipes(self, match: Match, wanted: Form) -> list[Recipe]:
        return find_recipes(replace(match, weight=without_flat_groups(match.weight)), wanted, self.profile)

    def fit(self, match: Match, wanted: Form, recipes: Sequence[Recipe] = ()) -> tuple[Packing, Proof]:
        key = b"" if self._packed is None else _digest(match.weight)
        if self._packed and (packing := self._reuse(self._packed.get(key), wanted)):
            try:
                return packing, prove(match, packing)
            except Refusal:
                pass  # This reader's chain rounds differently, and gets tensors of its own.
        weight = without_flat_groups(match.weight)
        # Only the kind of zero point bears on rounding, so one failure rules out all of its kind.
        failed: dict[bool, Refusal] = {}
        for recipe in recipes or self.recipes(match, wanted):
            if (kind := recipe.zeros is None) in failed:
                continue
            packing = pack(weight, recipe, self.profile, self._spool)
            try:
                proof = prove(match, packing)
            except Refusal as refusal:
                failed[kind] = refusal.detached()
                continue
            if self._packed is not None:
                self._packed.setdefault(key, packing)
            return packing, proof
        raise next(iter(failed.values()))

    def _reuse(self, packing: Packing | None, wanted: Form) -> Packing | None:
        if packing is None or (packing.form.op, wanted.op) == ("gather", "matmul"):
            return None
        if packing.layout is not None and packing.form.dtype != wanted.dtype:
            return None
        for bias in (wanted.bias, False):
            form = replace(packing.form, op=wanted.op, accuracy=wanted.accuracy, bias=bias)
            if form.dtype in (wanted.dtype, "float32") and self.profile.rejects(form) is None:
                return replace(packing, form=form)
        return None


def _digest(weight: Weight) -> bytes:
    digest = hashlib.sha256(repr((weight.n, weight.k, weight.bits, weight.group)).encode())
    for array in (weight.codes, weight.scale, weight.zero, weight.offset, weight.order):
        digest.update(b"-" if array is None else np.ascontiguousarray(array).data)
    return digest.digest()
