"""Seeded values for a model's inputs that it can be expected to run on."""

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from fuser.errors import FuserError
from fuser.runtime.engine import Arrays
from fuser.runtime.inputs.given import Given, Shape
from fuser.runtime.inputs.roles import InputSpec, Role, is_decoder
from fuser.runtime.inputs.sizes import Sizes, resolve


@dataclass(frozen=True)
class Feed:
    sizes: Sizes
    arrays: Arrays

    def describe(self) -> str:
        """The first few shapes, as --input-shapes takes them."""
        shapes = [f"{name}:{','.join(map(str, array.shape))}" for name, array in self.arrays.items()]
        return " ".join(shapes[:3] + ["..."] * (len(shapes) > 3)) or "no inputs"


def make_feed(specs: list[InputSpec], wanted: Sizes, given: Given) -> Feed:
    """The given arrays, and made-up ones for the other inputs that have no default."""
    for spec in specs:
        if spec.dtype in (None, ir.DataType.STRING) and not spec.optional:
            raise FuserError(
                f"input {spec.name!r} is not a tensor of numbers, so the model cannot be run here"
            )
    sizes, shapes = resolve(specs, wanted, given.shapes)
    # A merged decoder takes its cache branch when it has a past. Other switches are on when one is wanted.
    branch = (sizes if is_decoder(specs) else wanted).past > 0
    arrays = {}
    for spec in specs:
        if spec.name in given.arrays:
            arrays[spec.name] = given.arrays[spec.name]
        elif spec.name in shapes and spec.dtype is not None:
            try:
                values = _values(spec, spec.dtype, shapes[spec.name], sizes, branch)
                arrays[spec.name] = np.broadcast_to(values, shapes[spec.name]).astype(spec.dtype.numpy(), "C")
            except (MemoryError, ValueError):
                raise FuserError(
                    f"cannot make input {spec.name!r} of shape {list(shapes[spec.name])}"
                ) from None
    return Feed(sizes, arrays)


def _values(spec: InputSpec, dtype: ir.DataType, shape: Shape, sizes: Sizes, branch: bool) -> Any:
    # Seeded by name: an input has the same values in every model and whatever the others are.
    random = np.random.default_rng(zlib.crc32(spec.name.encode()))
    if spec.role is Role.BRANCH:
        return branch
    if spec.role is Role.MASK and len(shape) == 4:
        return _causal_mask(dtype, *shape[-2:])
    if "mask" in spec.name.lower():
        return 1
    if spec.role is Role.POSITIONS:
        return np.minimum(sizes.past + np.arange(shape[-1]), (spec.rows or 2**31) - 1)
    if spec.role is Role.SCALES:
        return random.uniform(0.005, 0.02, shape)
    if spec.role is Role.CODES:
        words = np.dtype(f"u{max(dtype.bitwidth // 8, 1)}")  # the cast to the input's type wraps around
        return random.integers(0, 2**dtype.bitwidth, shape, words)
    if dtype.is_floating_point():
        return random.standard_normal(shape, np.float32)
    if spec.name.startswith("token_type") and not spec.rows:
        return 0
    if spec.rows:
        return random.integers(0, spec.rows, shape)
    return random.integers(0, 2, shape) if len(shape) > 1 else 1  # a lone integer is a count or a length


def _causal_mask(dtype: ir.DataType, new: int, total: int) -> NDArray[Any]:
    visible = np.tri(new, total, total - new, dtype=bool)
    return np.where(visible, 0.0, float(dtype.min)) if dtype.is_floating_point() else visible
