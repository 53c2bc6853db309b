"""Small subgraphs that work on the last axis of a tensor whose rank may be unknown."""

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from fuser.graph.editing import Patch


def leading_shape(patch: Patch, shape: ir.Value, dropped: int, tail: list[int]) -> ir.Value:
    """`shape[:-dropped] + tail`"""
    return patch.op("Concat", patch.slice(shape, 0, 0, -dropped), patch.ints(tail), axis=0)


def regroup(patch: Patch, value: ir.Value, rank: int | None, dropped: int, tail: list[int]) -> ir.Value:
    """Reshape the last `dropped` axes to `tail`."""
    if rank is not None:
        return patch.reshape(value, [*[0] * (rank - dropped), *tail])
    return patch.op("Reshape", value, leading_shape(patch, patch.op("Shape", value), dropped, tail))


def pad_last(patch: Patch, value: ir.Value, rank: int | None, count: int) -> ir.Value:
    """Append `count` zeros."""
    if not count:
        return value
    if rank is not None:
        return patch.op("Pad", value, patch.ints([*[0] * (2 * rank - 1), count]))
    zeros = patch.op("Mul", patch.op("Shape", value), patch.ints([0]))
    return patch.op("Pad", value, leading_shape(patch, patch.op("Concat", zeros, zeros, axis=0), 1, [count]))


def take_last(patch: Patch, value: ir.Value, width: int, indices: NDArray[np.int64]) -> ir.Value:
    """`value[..., indices]`, where the last axis is `width` long."""
    if not np.array_equal(indices, np.arange(len(indices))):
        # Gather along the last axis copies element by element, but one row is small beside the weight.
        return patch.op("Gather", value, patch.constant("columns", indices.astype(np.int32)), axis=-1)
    return value if len(indices) == width else patch.slice(value, -1, 0, len(indices))


def sum_last(patch: Patch, value: ir.Value) -> ir.Value:
    return patch.with_axes("ReduceSum", value, [-1], keepdims=0)
