"""The candidates of one node that reads a float matrix: the codes it was folded from, or its rounding."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from fuser.contracts.outcomes import FloatWeight, Quantization, Rounded
from fuser.storage.tensors import payload_of
from fuser.weights.planning import Candidate, Decision, Plan, Source, Verdict
from fuser.weights.reporting import as_found, chain_steps, codes_of
from matchers.graph.constants import stored_tensor
from matchers.graph.refusals import Refusal
from matchers.lazy.cone import Cone
from matchers.lazy.expr import Array, Stored, Window
from matchers.weights.chain import Chain, check_constant, simplest_use
from matchers.weights.consumers.operators import use_of
from matchers.weights.consumers.use import Site, Use
from matchers.weights.matrix_kinds import MatrixKinds
from matchers.weights.recovery import MANY_ROWS, is_large_enough, may_have_grids, recovered
from matchers.weights.weight import EPSILON, Match

# Up to here, reading a tensor whole is as quick.
_WHOLE_BYTES = 1 << 20


class FloatSource(Source):
    """A float matrix that stays float is no low-bit weight, so the report gets no refusal from here."""

    def __init__(
        self, site: Site, cone: Cone, kinds: MatrixKinds, quantization: Quantization | None, *, recover: bool
    ) -> None:
        self._site, self.cone, self._kinds = site, cone, kinds
        self._quantization, self._recover = quantization, recover
        self._decision: Decision | None = None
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
        if plan is not None and self._decision is not None:
            return replace(self._decision, plan=plan)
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
        found = as_found(chain_steps(self.cone, node), k=weight.k, n=weight.n, bits=weight.bits)
        error, reference = (rounded.error, rounded.reference) if rounded else (None, None)
        found = replace(found, from_float="quantized" if rounded else "recovered", error=error)
        self._decision = Decision(node, found, tuple(self.cone.leaves), None, reference=reference)
        cost = None if use.kind == "gather" or self._site.route else 1.0
        return Candidate(node, node.outputs[0], use, match, cost_before=cost)


class FloatMatrix:
    """Raises a Refusal unless the site reads a constant matrix in a way that has a low-bit form."""

    def __init__(self, site: Site, cone: Cone, kinds: MatrixKinds) -> None:
        use = use_of(site, cone)
        check_constant(cone)
        self.site, self.use = site, simplest_use(cone, use)
        self.chain = chain = Chain(cone, self.use)
        self.n, self.k, self.dtype = chain.n, chain.k, chain.root.dtype
        if self.dtype == ir.DataType.DOUBLE:
            raise Refusal("unsupported-type", None, "no low-bit operator computes in float64")
        self._corner = _corner(cone, self.use)
        self.kind = kinds.of(site, self.n, self._corner)

    def may_be_folded(self) -> bool:
        """Whether it looks like a low-bit weight that was dequantized before it was stored."""
        worth_a_look = self.kind not in ("factors", "indices") and is_large_enough(self.n, self.k)
        return worth_a_look and may_have_grids(self._corner, EPSILON[self.dtype])


def _corner(cone: Cone, use: Use) -> Array:
    """The first rows and columns. Whichever way a matrix is stored, those lie in its first rows.

    What is not read counts as zero. That lies on every grid, so it never rules a matrix out.
    """
    chain = Chain(cone.with_leaves({value: _start(leaf) for value, leaf in cone.leaves.items()}), use)
    return np.asarray(chain.original(Window(0, 0, min(chain.n, MANY_ROWS)))[:, :MANY_ROWS], np.float32)


def _start(leaf: Stored) -> Stored:
    tensor = None if leaf.value is None else stored_tensor(leaf.value)
    if tensor is None or len(leaf.shape) < 2 or tensor.dtype.bitwidth < 16 or tensor.nbytes <= _WHOLE_BYTES:
        return leaf
    dtype, width = leaf.dtype.numpy(), next(dim for dim in reversed(leaf.shape) if dim > 1)

    def read() -> Array:
        start = np.frombuffer(payload_of(tensor).start(MANY_ROWS * width * dtype.itemsize), dtype)
        # Pages of zeros take no memory until they are written.
        whole = np.zeros(leaf.size, dtype)
        whole[: len(start)] = start
        return whole.reshape(leaf.shape)

    return Stored(read, leaf.shape, leaf.dtype, leaf.value)
