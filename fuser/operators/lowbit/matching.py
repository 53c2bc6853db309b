"""An existing node's weight, in the matchers' terms, so that it can go the way of any chain."""

from collections.abc import Callable

import numpy as np

from fuser.bitpack import unpack_bits
from fuser.operators.lowbit.packed import Packed
from matchers.graph.refusals import Refusal
from matchers.lazy.evaluate import slabs
from matchers.lazy.expr import Array, Window
from matchers.weights.blocks import find_blocks
from matchers.weights.weight import Match, Weight


def as_match(packed: Packed) -> Match:
    """By the operator's specification, whatever a runtime makes of it."""
    form, n, k = packed.form, packed.n, packed.k
    arrays = packed.arrays()
    b, scales, g_idx = arrays.b, arrays.scales.astype(np.float32), arrays.g_idx
    table = None if packed.codebook is None else np.array(packed.codebook, np.float32)
    zeros = arrays.unpacked_zero_points(form, has_codebook=table is not None).astype(np.float32, order="C")
    if not (np.isfinite(scales).all() and np.isfinite(zeros).all()):
        raise Refusal("not-finite", packed.node, "a scale or zero point is NaN or Inf")
    block_of = np.arange(k) // form.block_size if g_idx is None else g_idx

    def stored_codes(window: Window) -> Array:
        return unpack_bits(window.of(b), form.bits).reshape(window.stop - window.start, -1)[:, :k]

    def by_column(values: Array) -> Callable[[Window], Array]:
        return lambda window: np.take(window.of(values), block_of, axis=1)

    def original(window: Window) -> Array:
        levels = stored_codes(window) if table is None else np.take(table, stored_codes(window))
        return np.asarray((levels - by_column(zeros)(window)) * by_column(scales)(window))

    group, order, parameters = form.block_size, None, [scales, zeros]
    if g_idx is not None:
        blocks = find_blocks([by_column(scales), by_column(zeros)], n, k)
        if blocks is None:
            raise Refusal("irregular-scales", packed.g_idx, "g_idx does not form equal groups along K")
        group, order, parameters = blocks.group, blocks.order, list(blocks.parameters)
    codes = np.empty((n, k), np.uint8)
    for window in slabs(n, k):
        window.of(codes)[...] = stored_codes(window)[:, slice(None) if order is None else order]
    weight = Weight(codes, form.bits, group, parameters[0], parameters[1], order=order, table=table)
    return Match(weight, packed.dtype, packed.dtype, original)
