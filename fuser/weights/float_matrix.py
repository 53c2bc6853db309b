"""A matrix that is stored as floats, judged by its first rows and columns without reading all of it."""

import numpy as np
import onnx_ir as ir

from fuser.storage.tensors import payload_of
from matchers.graph.constants import stored_tensor
from matchers.graph.refusals import Refusal
from matchers.lazy.cone import Cone
from matchers.lazy.expr import Array, Stored, Window
from matchers.weights.chain import Chain, check_constant, simplest_use
from matchers.weights.consumers import use_of
from matchers.weights.consumers.use import Site, Use
from matchers.weights.folded.groups import MANY_ROWS, may_have_grids
from matchers.weights.folded.recovery import is_large_enough
from matchers.weights.matrix_kinds import MatrixKinds
from matchers.weights.weight import EPSILON

# Up to here, reading a tensor whole is as quick.
_WHOLE_BYTES = 1 << 20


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
    """Whichever way a matrix is stored, its corner lies in its first rows.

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
