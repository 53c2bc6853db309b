"""The candidates of a node that is low-bit already: its weight to pack anew, and else the node as it is."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from fuser.contracts.weights import WeightBackend
from fuser.formats import unpack_bits
from fuser.operators.lowbit import matmul_bnb4
from fuser.operators.lowbit.packed import Packed
from fuser.weights.fitting.respelling import ROUNDED
from fuser.weights.planning import Candidate, Decision, Plan, Source
from fuser.weights.reporting import as_found, node_step, stored_step
from matchers.graph.constants import origin
from matchers.graph.dag import Dag, Depends
from matchers.graph.refusals import Refusal
from matchers.lazy.evaluate import slabs
from matchers.lazy.expr import Array, Window
from matchers.weights.blocks import find_blocks
from matchers.weights.consumers.use import Term, Use
from matchers.weights.weight import Match, Weight


class NodeSource(Source):
    def __init__(self, dag: Dag, backend: WeightBackend, packed: Packed) -> None:
        self.node = packed.node
        self._dag, self._backend, self._profile, self._packed = dag, backend, backend.profile, packed

    def candidates(self) -> Iterator[Candidate]:
        packed, is_product = self._packed, self._packed.form.op == "matmul"
        use = Use(
            "matmul" if is_product else "gather",
            packed.input,
            (0,),
            (1,),
            column_axis=-1 if is_product and not packed.stack else None,
            rank=self._dag.rank(packed.input),
            stack=packed.stack,
        )
        as_it_is = Candidate(self.node, packed.output, use, packed, packed)
        if packed.is_bnb4 and matmul_bnb4.is_fast(self._profile, packed.form.dtype):
            yield replace(as_it_is, obstacle=ROUNDED)
            return
        if not packed.plain or packed.form.variable:
            overridable = any(Depends.OVERRIDABLE in self._dag.depends(value) for value in packed.stored)
            variable = (
                "its weight is not constant" + " (--freeze-initializers would make it so)" * overridable
            )
            if not packed.is_bnb4:
                yield replace(as_it_is, obstacle=packed.obstacle or variable)
                return
            # Where it is not fast it expands its weight on every run, so it is packed anew or else left.
            if packed.obstacle:
                along_n = not self.node.attributes.get_int("transB", 1)
                raise Refusal("scales-along-n" if along_n else "irregular-scales", self.node, packed.obstacle)
            raise Refusal("overridable" if overridable else "input-layout", self.node, variable)
        try:
            match = replace(_as_match(packed), stranded=packed.tiled and not self._backend.owns(packed))
        except Refusal as refusal:
            if packed.tiled or packed.is_bnb4:
                raise
            yield replace(as_it_is, obstacle=refusal.message)
            return
        terms = [Term(packed.bias)] if packed.bias is not None and packed.bias_array() is None else []
        if terms and len(self.node.outputs) > 1:
            raise Refusal("input-layout", packed.bias, "the bias of a joint node is not constant")
        stock = self._profile.fallback or self._profile
        cost = stock.cost(packed.form) if packed.editable else None
        yield replace(as_it_is, use=replace(use, terms=terms), weight=match, cost_before=cost)
        yield as_it_is

    def tries_next(self, candidate: Candidate, refusal: Refusal) -> bool:
        """A node that cannot be packed anew may still run as it is, or with another level or bias."""
        if candidate.weight is self._packed or self._packed.tiled or self._packed.is_bnb4:
            return False
        return not (refusal.code == "target" and self._profile.rejects(self._packed.form))

    def verdict(self, plan: Plan | None, refusal: Refusal | None) -> Decision:
        packed = self._packed
        steps = (stored_step(origin(packed.b), self._dag), node_step(self.node, self._dag, packed.output))
        k, n = (packed.k, packed.n) if packed.plain else (None, None)
        found = as_found(steps, k=k, n=n, warnings=(packed.repair.note,) if packed.repair else ())
        return Decision(self.node, found, tuple(map(origin, packed.stored)), plan, refusal, packed)


def _as_match(packed: Packed) -> Match:
    """So that it can go the way of any chain. By the specification, whatever a runtime makes of that."""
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
