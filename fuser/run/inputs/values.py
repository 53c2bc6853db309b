"""Seeded values for one input, by its kind."""

import math
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from fuser.run.inputs.given import Shape
from fuser.run.inputs.sizing import StepSizes
from matchers.interface.inputs import Input, InputKind

PADDINGS = ("left", "right", "holes")


@dataclass(frozen=True)
class Variation:
    """What tells apart two feeds of the same sizes."""

    seed: int = 0
    padding: int | None = None  # the first row has this one of PADDINGS, and each further row the next
    switched_on: frozenset[str] = frozenset()
    to_come: int = 0  # this is the prompt for a step of so many tokens, and is padded as that step's past is
    past_on_left: bool = False  # whatever padding a past has comes before its tokens


def make_values(spec: Input, dtype: ir.DataType, shape: Shape, sizes: StepSizes, variation: Variation) -> Any:
    """Something that broadcasts to `shape`."""
    # Seeded by name: an input has the same values in every model and whatever the others are.
    random = np.random.default_rng([zlib.crc32(spec.name.encode()), variation.seed])
    match spec.kind:
        case InputKind.BRANCH:
            return sizes.past > 0
        case InputKind.SWITCH:
            return spec.name in variation.switched_on
        case InputKind.MASK:
            return _mask(spec, dtype, shape, sizes, variation, random)
        case InputKind.POSITIONS:
            return np.minimum(_positions(shape, sizes, variation), (spec.rows or 2**31) - 1)
        case InputKind.LENGTHS | InputKind.LAST_KEYS:
            lengths = real_tokens(math.prod(shape), sizes.total, sizes, variation).sum(-1)
            lengths[:1] = sizes.total  # a graph may take the padded length from the longest row
            return lengths.reshape(shape) - (spec.kind is InputKind.LAST_KEYS)
        case InputKind.TOTAL:
            return sizes.total
        case InputKind.PAST:
            return sizes.past
        case InputKind.SCALES:
            return random.uniform(0.005, 0.02, shape)
        case InputKind.CODES:
            words = np.dtype(f"u{max(dtype.bitwidth // 8, 1)}")  # the cast to the input's type wraps around
            return random.integers(0, 2**dtype.bitwidth, shape, words)
    if dtype.is_string():
        return random.integers(0, 10, shape).astype(str)  # text that a Cast can read too
    if dtype.is_floating_point():
        # A lone float is a speed, a temperature or a scale, and those are positive.
        lone = all(dim == 1 for dim in spec.dims or ()) and math.prod(shape) == 1
        return random.uniform(0.8, 1.25) if lone else random.standard_normal(shape, np.float32)
    if spec.rows:
        tokens = random.integers(0, spec.rows, shape)
        padded = spec.pad is not None and len(shape) == 2
        return (
            np.where(real_tokens(shape[0], shape[1], sizes, variation), tokens, spec.pad or 0)
            if padded
            else tokens
        )
    if spec.name.startswith("token_type"):
        return 0
    if len(shape) > 1 or dtype == ir.DataType.BOOL:
        return random.integers(0, 2, shape)
    return 1  # a lone integer is a count or a length


def real_tokens(rows: int, length: int, sizes: StepSizes, variation: Variation) -> NDArray[np.bool_]:
    """False where a token is padding. Every row keeps at least one token."""
    if variation.padding is None:
        return np.ones((rows, length), bool)
    real = np.ones((rows, length + variation.to_come), bool)
    past = length if variation.to_come else sizes.past
    # GroupQueryAttention subtracts the new tokens from a row's real ones, which must not go below zero.
    most = min(real.shape[1] // 2, (past or length) - 1)
    for row in range(rows if most > 0 else 0):
        count = max(most - row % 3, 1)
        match PADDINGS[(variation.padding + row) % len(PADDINGS)]:
            case "left":
                real[row, :count] = False
            case "right":
                real[row, -count:] = False
            case "holes":
                real[row, 1 : 2 * count : 2] = False
    if variation.past_on_left:
        real[:, :past] = np.sort(real[:, :past])
    return real[:, :length]


def _positions(shape: Shape, sizes: StepSizes, variation: Variation) -> NDArray[Any]:
    """As in generation, padding takes up no position."""
    rows = shape[-2] if len(shape) > 1 else 1
    real = real_tokens(rows, sizes.past + shape[-1], sizes, variation if len(shape) > 1 else Variation())
    positions: NDArray[Any] = np.maximum(real.cumsum(-1) - 1, 0)
    return positions[:, sizes.past :].reshape(shape[-2:])


def _mask(
    spec: Input,
    dtype: ir.DataType,
    shape: Shape,
    sizes: StepSizes,
    variation: Variation,
    random: np.random.Generator,
) -> NDArray[Any]:
    masking, padded = spec.masking, variation.padding is not None
    spare = max(shape[-1] - sizes.total, 0) if spec.masks_buffer else 0
    rows, shape = shape[0] if len(shape) > 1 else 1, (*shape[:-1], shape[-1] - spare)
    seen = real_tokens(rows, shape[-1], sizes, variation)
    seen = seen.reshape(shape[:-1][:1] + (1,) * (len(shape) - 2) + shape[-1:])
    if len(shape) > 2 and not masking.attends:
        seen = random.random(shape) < 0.7
    elif len(shape) > 2:
        # A mask for each query is causal as a rule, but nothing says that it must be.
        new, total = shape[-2:]
        own = np.eye(new, total, total - new, dtype=bool)
        causal = np.tri(new, total, total - new, dtype=bool)
        seen = seen & (own | (random.random(shape) < 0.8)) if padded else causal
    seen = np.pad(seen, [(0, 0)] * (seen.ndim - 1) + [(0, spare)])
    if masking.hidden > -math.inf:
        return np.where(seen, masking.shown, masking.hidden)
    return np.where(seen, random.standard_normal((*shape[:-1], seen.shape[-1])) * padded, float(dtype.min))
