"""Runs a node that is fused already beside its conversion, on seeded inputs, before it is converted.

A copy of the node stands in a model of its own, with few tokens and with noise for its weights. So the check
costs the same for any fixed batch and length, and nodes that differ only in their weights are run once.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from fuser.graph.editing import Editor
from fuser.operators.layer import Layer, Unreadable, replace_layers
from fuser.operators.operator import LayerOperator
from fuser.passes.layers.excerpts import ORDINARY, Excerpt, compare
from matchers.lazy.expr import Array

# The sizes of the axes that `LayerOperator.input_axes` names, and how large the values are.
_TRIALS = (
    ({"b": 3, "s": 5, "n": 5, "m": 5, "p": 0}, 1.0),
    ({"b": 3, "s": 1, "n": 1, "m": 1, "p": 6}, 2.0),
    ({"b": 1, "s": 4, "n": 7, "m": 4, "p": 3}, 1 / 64),
    ({"b": 1, "s": 3, "n": 2, "m": 0, "p": 5}, 1.0),
    ({"b": 1, "s": 1, "n": 3, "m": 1, "p": 0}, 1.0),
)
_FREE_SIZE, _LARGEST = 16, 1 << 26
# Every onnxruntime that can be installed beside this package loads a model of this opset.
_NEWEST_OPSET = 25


class _Input(NamedTuple):
    dtype: ir.DataType
    dims: tuple[int | str, ...]
    """A size, or the letter of an open one."""


_Inputs = tuple[_Input | None, ...]
Verdicts = dict[object, bool | None]


def conversion_agrees(layer: Layer, operator: LayerOperator, verdicts: Verdicts) -> bool | None:
    """None if onnxruntime does not run the node itself. `verdicts` keeps those of earlier nodes."""
    if (inputs := _inputs(layer, operator)) is None:
        return None
    node = layer.node
    outputs = tuple((bool(value.name), layer.is_read(index)) for index, value in enumerate(node.outputs))
    settings = tuple((name, repr(attr.value)) for name, attr in node.attributes.items())
    if (key := (operator, settings, inputs, outputs)) not in verdicts:
        verdicts[key] = _verdict(layer, operator, inputs)
    return verdicts[key]


def _inputs(layer: Layer, operator: LayerOperator) -> _Inputs | None:
    found: list[_Input | None] = []
    first: dict[str, object] = {"t": None}  # The size that each letter has where it comes first.
    for index, value in enumerate(layer.node.inputs):
        fact = layer.fact(index)
        if value is None:
            found.append(None)
            continue
        if fact.dtype is None or fact.dims is None:
            return None
        forms = operator.input_axes[index].split("|") if operator.input_axes else ()
        rank = len(fact.dims)
        letters = next((form for form in forms if len(form) == rank), "bs.".rjust(rank, "b")[-rank:])
        dims: list[int | str] = []
        for letter, size in zip(letters, fact.dims, strict=False):
            if letter == ".":
                dims.append(size if isinstance(size, int) else "k")
            elif first.setdefault(letter, size) != 1 and size == 1:
                dims.append(1)
            else:
                dims.append("s" if letter == "n" and size == first.get("s") else letter)
        found.append(_Input(fact.dtype, tuple(dims)))
    return tuple(found)


def _verdict(layer: Layer, operator: LayerOperator, inputs: _Inputs) -> bool | None:
    converted = _alone(layer, inputs)
    editor, (node,) = Editor(converted.model), converted.model.graph
    # With all that is known of the real inputs, the copy is converted in the same way.
    facts = {value: layer.fact(index) for index, value in converted.fed.items()}
    copy = Layer(node, editor.at(node), replace(layer.shapes, facts=facts))
    try:
        replace_layers(editor, [(copy, operator.expand(copy))], ())
    except Unreadable:
        return False
    verdict = compare(
        _alone(layer, inputs), converted, ((ORDINARY, x) for x in _feeds(layer.node, operator, inputs))
    )
    return None if verdict is not None and verdict.code == "cannot-run" else verdict is None


def _alone(layer: Layer, inputs: _Inputs) -> Excerpt:
    node = layer.node
    fed = {index: ir.val(f"x{index}", x.dtype, ir.Shape(x.dims)) for index, x in enumerate(inputs) if x}
    outputs = [ir.Value(name=value.name and f"y{index}") for index, value in enumerate(node.outputs)]
    read = [value for index, value in enumerate(outputs) if layer.is_read(index)]
    copy = ir.Node(
        node.domain, node.op_type, map(fed.get, range(len(inputs))), node.attributes.values(), outputs=outputs
    )
    return Excerpt([copy], fed, read, min(layer.patch.opset, _NEWEST_OPSET))


def _feeds(node: ir.Node, operator: LayerOperator, inputs: _Inputs) -> Iterator[dict[int, Array]]:
    given = {index: each for index, each in enumerate(inputs) if each is not None}
    letters = {size for each in given.values() for size in each.dims}
    new = next((letter for letter in "nm" if letter in letters), "s")
    # onnxruntime shares no row of a mask between queries: 1.32 refuses that, and 1.24 reads past its end.
    one_query = any(each.dims[-2:] == (1, "t") for each in given.values())
    for seed, (chosen, amplitude) in enumerate(_TRIALS):
        if one_query and chosen["s"] > 1:
            continue
        sizes = chosen | {"t": chosen[new] + chosen["p"] * ("p" in letters)}
        if any(prod(_shape(each, sizes)) > _LARGEST for each in given.values()):
            continue
        random = np.random.default_rng(seed)
        arrays = {index: _noise(random, each, sizes, amplitude) for index, each in given.items()}
        yield arrays | operator.adjust(node, arrays)


def _shape(each: _Input, sizes: Mapping[str, int]) -> list[int]:
    return [size if isinstance(size, int) else sizes.get(size, _FREE_SIZE) for size in each.dims]


def _noise(random: np.random.Generator, each: _Input, sizes: Mapping[str, int], amplitude: float) -> Array:
    """Floats are eighths, whose products are exact, so that both sides round a masked score alike."""
    shape, dtype = _shape(each, sizes), each.dtype.numpy()
    if dtype.kind in "iu":
        array = np.asarray(random.integers(0, 4, shape, dtype))
        array.reshape(-1)[:1] = 0  # A mask pads its first row on the left.
        return array
    amplitude = amplitude if each.dtype == ir.DataType.FLOAT else min(amplitude, 0.5)
    array = np.asarray(random.integers(-8, 9, shape, np.int8) * np.float32(amplitude / 8))
    if each.dims[-1:] != ("t",):
        return array.astype(dtype)
    # Each row sees its first key and its own, as releases disagree on a row that sees none.
    rows, keys = (1, *shape)[-2:]
    seen = (random.random(shape) < 0.6) | np.eye(rows, keys, keys - rows, bool).reshape(shape[-2:])
    seen[..., 0] = True
    return seen if dtype.kind == "b" else np.where(seen, array, -np.inf).astype(dtype)
