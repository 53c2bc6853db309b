"""The candidates of one node that reads a float matrix: the codes it was folded from, or its rounding."""

from collections.abc import Iterator

from fuser.contracts.outcomes import FloatWeight, Quantization, Rounded
from fuser.weights.float_matrix import FloatMatrix
from fuser.weights.listing import chain_steps, codes_of
from fuser.weights.plan import Candidate, Decision, Origin, Plan, Source, Verdict
from matchers.graph.constants import stored_tensor
from matchers.graph.refusals import Refusal
from matchers.lazy.cone import Cone
from matchers.weights.consumers.use import Site, Use
from matchers.weights.folded.recovery import recovered
from matchers.weights.matrix_kinds import MatrixKinds
from matchers.weights.weight import Match


class FloatSource(Source):
    """A float matrix that stays float is no low-bit weight, so the report gets no refusal from here."""

    def __init__(
        self, site: Site, cone: Cone, kinds: MatrixKinds, quantization: Quantization | None, *, recover: bool
    ) -> None:
        self._site, self.cone, self._kinds = site, cone, kinds
        self._quantization, self._recover = quantization, recover
        self._origin: Origin | None = None
        self._left: FloatWeight | None = None

    def candidates(self) -> Iterator[Candidate]:
        site, quantization = self._site, self._quantization
        rounded = None if quantization is None else quantization.rounded.get(site)
        if rounded is None and self._recover:
            yield from self._recovered()
        if quantization is None:
            raise Refusal("non-linear", None, "its values lie on no grid")
        if isinstance(rounded := rounded or quantization.round_late(site), Refusal):
            raise rounded.detached()
        weight, dtype = rounded.load(), self.cone.lower().dtype
        yield self._candidate(rounded.use, Match(weight, dtype, dtype, weight.dequantized), rounded)

    def verdict(self, plan: Plan | None, refusal: Refusal | None) -> Verdict | None:
        if plan is not None and self._origin is not None:
            return Decision(self._site.node, self._origin, plan, None)
        if self._quantization is None:
            return self._left
        shape = self.cone.dag.shape(self._site.weight)
        return refusal if shape is not None and sum(dim != 1 for dim in shape) > 1 else None

    def _recovered(self) -> Iterator[Candidate]:
        matrix = FloatMatrix(self._site, self.cone, self._kinds)
        if matrix.may_be_folded():
            matrix.chain.check_batch()
            rows, dtype = matrix.chain.original, matrix.dtype
            for weight in recovered(rows, matrix.n, matrix.k, dtype):
                yield self._candidate(matrix.use, Match(weight, dtype, dtype, rows), None)
        if (tensor := stored_tensor(codes_of(self.cone))) is not None:
            self._left = FloatWeight(tensor, matrix.kind, matrix.n, matrix.k)

    def _candidate(self, use: Use, match: Match, rounded: Rounded | None) -> Candidate:
        node, weight = self._site.node, match.weight
        shape = (weight.k, weight.n, weight.bits, weight.group)
        steps, leaves = chain_steps(self.cone, node), tuple(self.cone.leaves)
        self._origin = Origin(steps, leaves, *shape, recovered=rounded is None, rounded=rounded)
        cost = None if use.kind == "gather" or self._site.route else 1.0
        return Candidate(node, node.outputs[0], use, match.dtype, match, cost_before=cost)
