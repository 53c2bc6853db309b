"""Fit, pack and prove, for the readers of one stored weight."""

import hashlib
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from fuser.contracts.weights import Packing, WeightBackend
from fuser.formats import unpack_bits
from fuser.results.report import Proof
from fuser.storage.spool import Spool
from fuser.targets import Form
from fuser.weights.fitting.recipes import Recipe, find_recipes, pack
from fuser.weights.fitting.respelling import in_best_width, without_flat_groups
from matchers.graph.refusals import Refusal
from matchers.lazy.evaluate import slabs
from matchers.lazy.expr import Array, Window
from matchers.weights.weight import EPSILON, EPSILONS, Match, Weight, per_column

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
    splits: bool = True
    """Codes may be split into planes. An expert's may not, as its block could then not become one node."""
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
        if weight.table is None:
            weight = in_best_width(without_flat_groups(weight), self.backend.profile.matmul.bits)
        return replace(match, weight=weight)

    def _recipes(self, match: Match, wanted: Form) -> list[Recipe]:
        recipes = find_recipes(match, wanted, self.backend)
        if not self.splits:
            recipes = sorted(recipes, key=lambda recipe: recipe.planes)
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


def prove(match: Match, packing: Packing) -> Proof:
    """Decodes the packed bytes. Refuses unless each element is the chain's own, or off by rounding only."""
    decode = _decoder(packing)
    proof: Proof = "bit-exact"
    used = np.flatnonzero(packing.columns < packing.k)
    if not np.array_equal(np.sort(packing.columns[used]), np.arange(packing.k)):
        raise Refusal("proof-failed", None, "the packed columns are not the weight's, each once")
    in_order = np.array_equal(packing.columns[: packing.k], np.arange(packing.k))
    epsilon = EPSILON[match.precision]
    for window in slabs(packing.n, packing.node_k):
        with np.errstate(all="ignore"):
            ours, theirs = decode(window), match.original(window)
            ours, theirs = (
                (ours[:, : packing.k], theirs)
                if in_order
                else (ours[:, used], theirs[:, packing.columns[used]])
            )
            if packing.factor is not None:
                ours = ours * packing.factor[packing.columns[used]]
            if match.dtype == match.precision == ir.DataType.FLOAT and _same(ours, theirs):
                continue
            # What the consumer saw. Where it was float16 on the way, so is this.
            theirs = theirs.astype(match.precision.numpy(), copy=False)
            if _same(ours.astype(match.dtype.numpy(), copy=False), theirs):
                continue
            proof = "rounding"
            theirs = theirs.astype(np.float32, copy=False)
            starts = np.flatnonzero(np.diff(used // packing.stride, prepend=-1))
            largest = np.maximum.reduceat(np.abs(theirs), starts, axis=1)
            error = np.maximum.reduceat(np.abs(ours - theirs), starts, axis=1)
            if not (close := (error <= EPSILONS * epsilon * largest) & np.isfinite(largest)).all():
                row, block = np.argwhere(~close)[0]
                where = f"column {window.start + row}, block {block}"
                message = f"it would be off by {error[row, block]:.3g} in {where}, whose largest is"
                raise Refusal("proof-failed", None, f"{message} {largest[row, block]:.3g}")
    return proof


def _same(ours: Array, theirs: Array) -> bool:
    if ours.dtype.itemsize == theirs.dtype.itemsize == 2:
        ours, theirs = ours.astype(np.float32), theirs.astype(np.float32)
    # Equal infinities are no proof: the kernel would not overflow where the chain did.
    return bool((ours == theirs).all() and np.isfinite(ours).all())


def _decoder(packing: Packing) -> Callable[[Window], Array]:
    """Rows of the weight in the node's column order, from the stored tensors alone."""
    form, codebook, width = packing.form, packing.codebook, len(packing.columns)
    read = packing.storage.reader(packing)
    correction = None if packing.correction is None else packing.correction.numpy().T
    # A sum of two parts is rounded once, as the chain's one product is.
    wide = np.float64 if packing.planes or correction is not None else np.float32

    def decode(window: Window) -> Array:
        count, arrays = window.stop - window.start, read(window)
        codes = unpack_bits(arrays.b, form.bits).reshape(count, packing.blocks, -1)
        values: Array = codes.astype(wide) if codebook is None else np.take(np.array(codebook, wide), codes)
        values -= arrays.unpacked_zero_points(form, has_codebook=codebook is not None).astype(wide)[..., None]
        values *= arrays.scales.astype(wide)[..., None]
        matrix = values.reshape(count, -1)
        matrix = matrix[:, :width] + matrix[:, width:] if packing.planes else matrix[:, :width]
        if correction is not None:
            matrix += per_column(window.of(correction), packing.stride, width)
        return matrix.astype(np.float32, copy=False)

    return decode
