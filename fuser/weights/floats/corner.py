"""The first rows and columns of a stored matrix, without reading all of it."""

import numpy as np

from fuser.storage.tensors import payload_of
from matchers.graph.constants import stored_tensor
from matchers.lazy.cone import Cone
from matchers.lazy.expr import Array, Stored, Window
from matchers.weights.chain import Chain
from matchers.weights.consumers.use import Site, Use
from matchers.weights.folded.groups import MANY_ROWS

# Up to here, reading a tensor whole is as quick.
_WHOLE_BYTES = 1 << 20


def corner(site: Site, cone: Cone, use: Use) -> Array:
    """Whichever way a matrix is stored, its corner lies in its first rows.

    What is not read counts as zero. That lies on every grid, so it never rules a matrix out.
    """
    start = site.cone(cone.dag)
    start.leaves = {value: _start(leaf) for value, leaf in cone.leaves.items()}
    chain = Chain(start, use)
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
