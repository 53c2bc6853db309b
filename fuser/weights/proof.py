"""Decodes the packed bytes, and compares the whole weight with what the chain's own operators give."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from fuser.contracts.weights import Packing
from fuser.formats import unpack_bits
from fuser.results.report import Proof
from matchers.graph.refusals import Refusal
from matchers.lazy.evaluate import slabs
from matchers.lazy.expr import Array, Window
from matchers.weights.weight import EPSILON, EPSILONS, Match, per_column


def prove(match: Match, packing: Packing) -> Proof:
    """Raises a Refusal unless every element is equal, or off by rounding only."""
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
