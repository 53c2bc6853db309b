"""One weight of an existing low-bit node, whichever operator holds it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from fuser.formats import DOMAIN, pack_bits, unpack_bits, whole_bits
from fuser.graph.editing import data_type
from fuser.storage.spool import Spool
from fuser.targets.schema import Form
from matchers.graph.constants import constant_tensor, fixed_array
from matchers.weights.consumers.use import Stack

DTYPE_NAMES = {
    ir.DataType.FLOAT: "float32",
    ir.DataType.FLOAT16: "float16",
    ir.DataType.BFLOAT16: "bfloat16",
    ir.DataType.DOUBLE: "float64",
}


ZERO_OUTSIDE = "zero_outside"
"""The attribute with which TiledGather does what GatherBlockQuantized always does."""


def gives_zeros_outside(node: ir.Node) -> bool:
    """Whether the node looks rows up, and gives zeros for an index that is out of range."""
    return node.op_type == "GatherBlockQuantized" or node.attributes.get_int(ZERO_OUTSIDE, 0) == 1


def with_blocks(form: Form, k: int, block_size: int) -> Form:
    blocks = -(-k // block_size)
    return replace(form, block_size=block_size, partial_block=k % block_size != 0, odd_blocks=blocks % 2 == 1)


def variable_parts(**parts: ir.Value | None) -> frozenset[str]:
    return frozenset(part for part, x in parts.items() if x is not None and constant_tensor(x) is None)


def spooled(spool: Spool, array: NDArray[Any]) -> ir.TensorProtocol:
    return spool.add(array, ir.DataType.from_numpy(array.dtype), array.shape)


class Arrays(NamedTuple):
    """A weight with MatMulNBits' layouts and meaning."""

    b: NDArray[np.uint8]
    """[n, blocks, bytes per block]"""
    scales: NDArray[Any]
    """[n, blocks]"""
    zero_points: NDArray[Any] | None = None
    """None for 2**(bits-1); uint8 [n, ceil(blocks * bits / 8)]; or float [n, blocks]"""
    g_idx: NDArray[np.int32] | None = None
    """[k]: the block whose scale and zero point each column takes"""

    def unpacked_zero_points(self, form: Form, *, has_codebook: bool) -> NDArray[Any]:
        """[n, blocks], with the default spelled out."""
        if self.zero_points is None:
            return np.broadcast_to(0 if has_codebook else 2 ** (form.bits - 1), self.scales.shape)
        if form.zero_point == "packed":
            return unpack_bits(self.zero_points, form.bits)[:, : self.scales.shape[1]]
        return self.zero_points

    def in_whole_bits(self, bits: int) -> "Arrays":
        """The same weight, which has codes of `bits`, in a width that stock operators take."""
        if (wide := whole_bits(bits)) == bits:
            return self
        codes, zeros = unpack_bits(self.b, bits), self.zero_points
        if zeros is None:
            codes += 2 ** (wide - 1) - 2 ** (bits - 1)
        elif zeros.dtype == np.uint8:
            zeros = pack_bits(unpack_bits(zeros, bits)[:, : self.scales.shape[1]], wide)
        return self._replace(b=pack_bits(codes, wide), zero_points=zeros)


class Repair(NamedTuple):
    zero_points: NDArray[Any]
    """[n, width], as the operator takes them."""
    note: str


@dataclass(frozen=True)
class Packed:
    node: ir.Node
    output: ir.Value
    input: ir.Value
    """The activations, or the indices."""
    form: Form
    k: int
    n: int
    b: ir.Value
    """For a tiled operator, the one tensor that holds codes, scales and zero points."""
    load: Callable[["Packed"], Arrays] = field(repr=False, compare=False)
    scales: ir.Value | None = None
    zero_points: ir.Value | None = None
    g_idx: ir.Value | None = None
    bias: ir.Value | None = None
    scales_rank: int | None = None
    """None where the input is absent, or its rank is not known."""
    zero_point_rank: int | None = None
    obstacle: str | None = None
    """Why the node, though valid, cannot be seen as [n, k] codes in blocks along k."""
    first_column: int = 0
    """Where this output's part of the bias starts, in a node with several outputs."""
    stack: Stack | None = None
    """How the `n` columns are divided into matrices, and which of them the node takes."""
    codebook: tuple[float, ...] | None = None
    """The level that each code stands for, where that is not the code less a zero point."""
    repair: Repair | None = field(default=None, compare=False)
    """What takes the place of `zero_points`, if their shape is wrong."""

    @property
    def stored(self) -> tuple[ir.Value, ...]:
        """The node's inputs that hold the weight."""
        return tuple(x for x in (self.b, self.scales, self.zero_points, self.g_idx) if x is not None)

    @property
    def tiled(self) -> bool:
        return self.node.domain == DOMAIN

    @property
    def is_bnb4(self) -> bool:
        return self.codebook is not None and not self.tiled

    @property
    def plain(self) -> bool:
        return self.obstacle is None

    @property
    def editable(self) -> bool:
        """Whether its level, its bias and its ranks can change while its tensors stay."""
        return self.plain and self.form.op == "matmul" and not self.tiled and self.codebook is None

    @property
    def blocks(self) -> int:
        return -(-self.k // self.form.block_size)

    @property
    def dtype(self) -> ir.DataType:
        return data_type(self.form.dtype)

    def arrays(self) -> Arrays:
        """Read the weight. Only for a plain node whose `form.variable` is empty."""
        assert self.plain and not self.form.variable
        return self.load(self)

    def in_whole_bits(self) -> "Packed":
        form = replace(self.form, bits=whole_bits(self.form.bits))
        return replace(self, form=form, load=lambda _: self.arrays().in_whole_bits(self.form.bits))

    def bias_array(self) -> NDArray[Any] | None:
        """This output's bias; None if there is none, or it is not constant."""
        bias = None if self.bias is None else fixed_array(self.bias)
        return None if bias is None else bias[self.first_column : self.first_column + self.n]
