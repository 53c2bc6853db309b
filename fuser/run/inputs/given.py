"""The shapes and arrays that the user gives, checked against the model's inputs."""

import difflib
import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fuser.errors import FuserError
from fuser.run.engine import Arrays
from matchers.interface.description import Interface
from matchers.interface.inputs import Input

ADVICE = "(choose others with --input-shapes or --inputs)"

Shape = tuple[int, ...]
InputShapes = Mapping[str, Sequence[int]]
Inputs = Mapping[str, ArrayLike] | str | os.PathLike[str]


@dataclass(frozen=True)
class Given:
    shapes: dict[str, Shape] = field(default_factory=dict)  # those of the arrays too
    arrays: Arrays = field(default_factory=dict)


def read_given(interface: Interface, input_shapes: InputShapes | None, inputs: Inputs | None) -> Given:
    by_name = {spec.name: spec for spec in interface.inputs}
    if not isinstance(input_shapes, Mapping | None):
        raise FuserError(f"input_shapes must map names to shapes, like {{'x': (1, 8)}}, not {input_shapes!r}")
    shapes: dict[str, Shape] = {}
    for name, sizes in (input_shapes or {}).items():
        try:
            shapes[name] = tuple(map(operator.index, sizes))
        except TypeError:
            raise FuserError(f"the shape of input {name!r} must be whole numbers, not {sizes!r}") from None
    arrays = read_arrays({} if inputs is None else inputs)
    for name, array in arrays.items():
        if shapes.setdefault(name, array.shape) != array.shape:
            raise FuserError(f"input {name!r} is given as {list(shapes[name])} and as {list(array.shape)}")
    for name, shape in shapes.items():
        if name not in by_name:
            near = difflib.get_close_matches(name, by_name, n=4, cutoff=0)
            raise FuserError(
                f"the model has no input {name!r}; it has {', '.join(map(repr, near)) or 'none'}"
            )
        _check_shape(by_name[name], shape)
    return Given(shapes, {name: _converted(by_name[name], array) for name, array in arrays.items()})


def read_arrays(given: Inputs) -> Arrays:
    if isinstance(given, Mapping):
        try:
            return {name: np.asarray(array) for name, array in given.items()}
        except ValueError as error:
            raise FuserError(f"an input is not a rectangular array: {error}") from None
    if not isinstance(given, str | os.PathLike):
        raise FuserError(f"inputs must map names to arrays, or name an .npz file, not {given!r}")
    try:
        with Path(given).open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return {name: np.asarray(archive[name]) for name in archive.files}
    except OSError as error:
        raise FuserError(f"cannot read {os.fspath(given)}: {error.strerror or error}") from None
    except Exception as error:  # each decompressor, and the parser of an array's header, has its own errors
        cause = " ".join(str(error).split()) or type(error).__name__
        if "allow_pickle" in cause:
            cause = "loading an array of objects could run code; save strings as numpy.array(texts, str)"
        raise FuserError(f"{os.fspath(given)} is not an .npz file of plain arrays: {cause}") from None


def _check_shape(spec: Input, shape: Shape) -> None:
    dims = (None,) * len(shape) if spec.dims is None else spec.dims
    if len(dims) != len(shape) or any(
        size < 0 or (isinstance(dim, int) and dim != size) for dim, size in zip(dims, shape, strict=True)
    ):
        declared = ", ".join("?" if dim is None else str(dim) for dim in dims)
        raise FuserError(f"input {spec.name!r} has the shape [{declared}], which {list(shape)} does not fit")


def _converted(spec: Input, array: NDArray[Any]) -> NDArray[Any]:
    """In the input's own type. Floats may round, as numpy's default float64 has to; integers must survive."""
    if spec.dtype is not None and spec.dtype.is_string() and array.dtype.kind in "OSTU":
        return _text(spec.name, array)
    if spec.dtype is None or array.dtype == spec.dtype.numpy():
        return array
    if array.dtype.kind in "biuf" and not spec.dtype.is_string():
        with np.errstate(all="ignore"):
            converted = array.astype(spec.dtype.numpy())
        if spec.dtype.is_floating_point() or np.array_equal(converted.astype(array.dtype), array):
            return converted
    raise FuserError(
        f"input {spec.name!r} is {spec.dtype.name.lower()}, which cannot hold the given {array.dtype}"
    )


def _text(name: str, array: NDArray[Any]) -> NDArray[Any]:
    try:
        items = [item if isinstance(item, str) else str(item, "utf-8") for item in array.ravel().tolist()]
    except (TypeError, UnicodeDecodeError) as error:
        raise FuserError(f"input {name!r} takes strings, or bytes in UTF-8: {error}") from None
    return np.array(items, object).reshape(array.shape)
