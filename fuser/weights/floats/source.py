"""The candidates of one node that reads a float matrix."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from fuser.weights.candidate import Candidate, Origin, StandIn
from fuser.weights.chains import ChainSource
from fuser.weights.decision import Context
from fuser.weights.floats.corner import corner
from fuser.weights.floats.policy import bits_for
from fuser.weights.floats.rounding import dequantizer, quantized
from fuser.weights.steps import chain_steps, codes_of
from matchers.graph.constants import stored_tensor
from matchers.graph.refusals import Refusal
from matchers.lazy.expr import Shape, Window
from matchers.weights.chain import Chain
from matchers.weights.consumers.use import Site, Use
from matchers.weights.folded.groups import may_have_grids
from matchers.weights.folded.recovery import is_large_enough, recovered
from matchers.weights.matrix_kinds import MatrixKind, MatrixKinds
from matchers.weights.weight import EPSILON, Match


class FloatSource(ChainSource):
    """A float matrix that stays float is no low-bit weight, so the report gets no refusal from here."""

    def __init__(self, context: Context, roles: MatrixKinds, site: Site) -> None:
        super().__init__(context.dag, context.profile, site)
        self._context, self._roles = context, roles
        self._found: Origin | None = None

    def candidates(self) -> Iterator[Candidate]:
        use, policy = self._use(), self._context.floats
        self._check_constant()
        use = self._simplest(use)
        chain = Chain(self.cone, use)
        n, k, dtype = chain.n, chain.k, chain.root.dtype
        if dtype == ir.DataType.DOUBLE:
            raise Refusal("unsupported-type", None, "no low-bit operator computes in float64")
        first = corner(self._site, self.cone, use)
        role = self._roles.of(self._site, n, first)
        worth_a_look = policy.recover and role not in ("factors", "indices") and is_large_enough(n, k)
        if worth_a_look and may_have_grids(first, EPSILON[dtype]):
            chain.check_batch()
            for weight in recovered(chain.original, n, k, dtype):
                match = Match(weight, dtype, dtype, chain.original)
                self._found = replace(self._origin(match), from_float="recovered")
                yield self._candidate(use, match)
        if policy.quantize is None:
            if (
                not policy.reason_to_spare(role, n, k)
                and (tensor := stored_tensor(codes_of(self.cone))) is not None
            ):
                policy.untouched.append((tensor, bits_for(role, "int4")))
            raise Refusal("non-linear", None, "its values lie on no grid")
        yield self._candidate(use, self._quantized(chain, use, role))

    def origin(self, refusal: Refusal | None) -> Origin | None:
        if refusal is not None and self._context.floats.quantize and self._is_a_matrix():
            self._context.floats.spared[self.node] = _in_general(refusal)
        return self._found if refusal is None else None

    def _quantized(self, chain: Chain, use: Use, role: MatrixKind) -> Match:
        policy, dtype = self._context.floats, chain.root.dtype
        if reason := policy.reason_to_spare(role, chain.n, chain.k):
            raise Refusal("target", None, reason)
        chain.check_batch()
        bits, half = bits_for(role, policy.quantize), dtype == ir.DataType.FLOAT16
        if (result := quantized(chain.original, chain.n, chain.k, bits, half=half)) is None:
            raise Refusal("not-finite", None, "it holds NaN or Inf")
        match = Match(result[0], dtype, dtype, dequantizer(result[0]))
        stand_in = self._stand_in(match, use, chain.root.shape) if policy.keys else None
        self._found = replace(self._origin(match), from_float="quantized", error=result[1], stand_in=stand_in)
        return match

    def _stand_in(self, match: Match, use: Use, shape: Shape) -> StandIn:
        axes = (*use.n_axes, *use.k_axes)
        matrix = match.original(Window(0, 0, match.weight.n)).astype(match.dtype.numpy())
        moved = matrix.reshape([shape[axis] for axis in axes]).transpose(np.argsort(axes))
        repeats = tuple(axis for axis in range(len(shape)) if axis not in axes)
        tensor = self._context.spool.add(
            np.broadcast_to(np.expand_dims(moved, repeats), shape), match.dtype, shape
        )
        site, reader, index = self._site, self.node, self._site.index
        if site.batch is not None and (carried := reader.inputs[index]) is not None:
            reader, index = carried.producer() or reader, 0
        keys = self._context.floats.keys
        picker = None if site.route is None else keys[next(iter(site.route.nodes))]
        return StandIn(keys[reader], index, tensor, picker)

    def _origin(self, match: Match) -> Origin:
        weight, steps = match.weight, chain_steps(self.cone, self.node)
        return Origin(steps, tuple(self.cone.leaves), weight.k, weight.n, weight.bits, weight.group)

    def _candidate(self, use: Use, match: Match) -> Candidate:
        cost = None if use.kind == "gather" or self._site.route else 1.0
        return Candidate(self.node, self.node.outputs[0], use, match.dtype, match, cost_before=cost)

    def _is_a_matrix(self) -> bool:
        shape = self._dag.shape(self._site.weight)
        return shape is not None and sum(dim != 1 for dim in shape) > 1


def _in_general(refusal: Refusal) -> str:
    """The reason without the names and sizes of one matrix, so that many share a note."""
    if refusal.code == "overridable":
        return "a caller may override an initializer that is a graph input; pass --freeze-initializers"
    return refusal.message.partition(": its kernel")[0]
