"""Seeded values for a model's inputs that it can be expected to run on."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fuser.errors import FuserError
from fuser.runtime.engine import Arrays
from fuser.runtime.inputs.equations import Equations
from fuser.runtime.inputs.given import Given, Inputs, InputShapes, read_given
from fuser.runtime.inputs.roles import describe_inputs
from fuser.runtime.inputs.sizes import Sizes, resolve
from fuser.runtime.inputs.specs import PADDED_ROLES, Role
from fuser.runtime.inputs.values import PADDINGS, Variation, make_values
from fuser.runtime.subjects import Subject

_PLAIN = Variation()


@dataclass(frozen=True)
class Feed:
    sizes: Sizes
    arrays: Arrays
    variation: Variation = _PLAIN
    remarks: tuple[str, ...] = ()  # what the shapes do not show
    capacity: int | None = None  # past and present are one buffer of this many tokens, for a model that can

    def describe(self) -> str:
        """The first few shapes, as --input-shapes takes them."""
        shapes = [f"{name}:{','.join(map(str, array.shape))}" for name, array in self.arrays.items()]
        text = " ".join(shapes[:3] + ["..."] * (len(shapes) > 3)) or "no inputs"
        remarks = [*self.remarks, *[f"shared cache of {self.capacity}"] * (self.capacity is not None)]
        return f"{text} ({'; '.join(remarks)})" if remarks else text


class Feeder:
    """Makes feeds for one model, around the shapes and arrays that the user gave."""

    def __init__(
        self, subject: Subject, input_shapes: InputShapes | None = None, inputs: Inputs | None = None
    ) -> None:
        self.specs = describe_inputs(subject)
        self.given = read_given(self.specs, input_shapes, inputs)
        self._equations = Equations(subject)
        for spec in self.specs:
            if spec.dtype in (None, ir.DataType.STRING) and not spec.optional:
                raise FuserError(
                    f"input {spec.name!r} is not a tensor of numbers, so the model cannot be run here"
                )
        made_up = [spec for spec in self.specs if not spec.optional and spec.name not in self.given.arrays]
        self.switches = [spec.name for spec in made_up if spec.role is Role.SWITCH]
        self.can_pad = any(spec.role in PADDED_ROLES or spec.pad is not None for spec in made_up)

    def fit(self, wanted: Sizes) -> Sizes:
        """The nearest sizes that the model and the given shapes allow."""
        return resolve(self.specs, self._equations, wanted, self.given.shapes)[0]

    def feed(self, wanted: Sizes, variation: Variation = _PLAIN, given: Given | None = None) -> Feed:
        """The given arrays, and made-up ones for the other inputs that have no default."""
        given = given or self.given
        sizes, shapes = resolve(self.specs, self._equations, wanted, given.shapes)
        arrays = {}
        for spec in self.specs:
            if spec.name in given.arrays:
                arrays[spec.name] = given.arrays[spec.name]
            elif spec.name in shapes and spec.dtype is not None:
                shape = shapes[spec.name]
                try:
                    values = make_values(spec, spec.dtype, shape, sizes, variation)
                    arrays[spec.name] = np.broadcast_to(values, shape).astype(spec.dtype.numpy(), "C")
                except (MemoryError, ValueError):
                    raise FuserError(f"cannot make input {spec.name!r} of shape {list(shape)}") from None
        return Feed(sizes, arrays, variation, _remarks(sizes, variation))


def _remarks(sizes: Sizes, variation: Variation) -> tuple[str, ...]:
    remarks = [f"{name} on" for name in sorted(variation.switched_on)]
    if variation.padding is not None:
        kinds = (PADDINGS * 2)[variation.padding :][: min(sizes.batch, len(PADDINGS))]
        remarks.insert(0, f"padding: {', '.join(kinds)}")
    return tuple(remarks)
