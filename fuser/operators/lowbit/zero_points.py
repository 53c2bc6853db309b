"""Reads the zero points of a MatMulNBits that a quantizer stored in a shape that the operator lacks."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fuser.bitpack import pack_bits, unpack_bits


class Repair(NamedTuple):
    zero_points: NDArray[Any]
    """[n, width], as the operator takes them."""
    note: str


def repaired(stored: NDArray[Any], n: int, blocks: int, bits: int) -> Repair | None:
    """None unless there is a reading that fits, and all that fit give the same zero points."""
    readings = list(_readings(stored, n, blocks, bits))
    if not readings or any(not np.array_equal(rows, readings[0][1], equal_nan=True) for _, rows in readings):
        return None
    reading, rows = readings[0]
    rows = pack_bits(rows, bits) if stored.dtype == np.uint8 else rows
    found = f"its zero points have shape {list(stored.shape)}, and not {list(rows.shape)}"
    return Repair(rows, f"{found}; they were read as {reading}, since nothing else fits")


def _readings(stored: NDArray[Any], n: int, blocks: int, bits: int) -> Iterator[tuple[str, NDArray[Any]]]:
    """Each gives [n, blocks], unpacked."""
    axes = [dim for dim in stored.shape if dim != 1]

    def as_rows(width: int) -> bool:
        """A matrix of other sizes may be transposed, or only mislabelled, and nothing tells which."""
        return stored.size == n * width and (len(axes) < 2 or axes == [n, width])

    if stored.dtype != np.uint8:
        if as_rows(blocks):
            yield "one for each block", stored.reshape(n, blocks)
        return
    if as_rows(-(-blocks * bits // 8)):
        yield "packed rows", unpack_bits(stored.reshape(n, -1), bits)[:, :blocks]
    # Only empty high bits above used low ones show this. Zeros alone could be packed for other blocks.
    if as_rows(blocks) and 0 < int(stored.max()) < 2**bits:
        yield "one in each byte", stored.reshape(n, blocks)
    if len(axes) < 2 and stored.size == -(-n * blocks * bits // 8):
        unpadded = unpack_bits(stored.ravel(), bits)[: n * blocks]
        yield "packed with no padding between rows", unpadded.reshape(n, blocks)
